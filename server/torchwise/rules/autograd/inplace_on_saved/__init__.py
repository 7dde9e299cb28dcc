from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.autograd import ancestry, backward_passes, leaves
from torchwise.flow.autograd.leaves import Change
from torchwise.flow.control import conditions, timeline
from torchwise.flow.ir import allowance
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.certainty import proven_if as proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Choice, Item, Name, Op, Param, Read, Store, Value
from torchwise.flow.resolve import callers, layers, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.autograd.inplace_on_saved import saved
from torchwise.rules.autograd.inplace_on_saved.saved import Saver
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.saving import MUTATORS, OPERATIONS, VIEWS, Saves
from torchwise.spec.tables.operations import TENSOR_METHODS

_SAVE_RESULT = frozenset(name for name, saves in OPERATIONS.items() if saves & Saves.RESULT)


@rule(
    Severity.ERROR,
    needs={"forward", "backward", "manual_backward", "training_step", "inplace", *_SAVE_RESULT},
    fixes=["out-of-place"],
    yields_to=["inplace-on-leaf"],
)
def inplace_on_saved(step: Op | Call | Store) -> Iterator[Finding]:
    """A tensor that the backward pass needs is changed in place.

    ## Why it matters
    Many operations save a tensor for their gradient: `relu`, `sigmoid` and `exp` their result, a layer its input, a
    product its factors. If that tensor changes before the backward pass, the pass raises "one of the variables needed
    for gradient computation has been modified by an inplace operation", far from the line at fault.

    ## Example
    ```python
    layer, x = nn.Linear(4, 4), torch.rand(8, 4)
    out = torch.relu(layer(x))
    out += x
    out.sum().backward()
    ```

    ## Instead
    ```python
    layer, x = nn.Linear(4, 4), torch.rand(8, 4)
    out = torch.relu(layer(x))
    out = out + x
    out.sum().backward()
    ```

    ## Fix
    Writes the out-of-place form. It is unsafe, since other names for the tensor then keep its old values. Before an
    item assignment, take a `.clone()` yourself.

    ## When to ignore
    It is a warning in a Module's `forward`, where the backward pass is out of sight. Ignore that if the Module is never
    trained.
    """
    if isinstance(step, Call) and step.name == "Sequential" and callee_name(step) == layers.SEQUENTIAL:
        yield from (_stage_finding(*pair) for pair in saved.overwritten_stages(step))
    change = leaves.change_at(step) or _activation(step)
    if change is None or leaves.is_python_value(change) or not _may_be_saved(change.target):
        return
    if not _may_be_differentiated(step.function):
        return
    for where in [Ref(step)] if step.function.owner else allowance.first(Budget.CHAINS, callers.contexts(Ref(step))):
        if not conditions.may_run(where) or conditions.is_failure_expected(where):
            continue
        for saver in saved.savers(change, where):
            if need := _needed_by(saver, where):
                yield _finding(change, saver, *need)
                return


def _activation(step: Value) -> Change | None:
    if not (isinstance(step, Call) and step.args):
        return None
    given = step.args[0]
    makers = [each.value for each in given.definitions if each] if isinstance(given, Name) else [given]
    follows_saver = len(step.args) == 1 and any(getattr(each, "name", "") in _SAVE_RESULT for each in makers)
    is_possible = "inplace" in step.keywords or (follows_saver and step.function.module.mentioning("inplace"))
    return saved.activation_change(Ref(step)) if is_possible else None


def _may_be_differentiated(function: Function) -> bool:
    if function.name in ("forward", "training_step") or function.mentions("backward"):
        return True
    if function.owner is None:
        return bool(function.module.mentioning("backward"))
    is_called = any(each.name == "forward" and each.mentions(function.name) for each in function.owner.methods)
    return is_called and function.name != "__init__"


def _may_be_saved(target: Value) -> bool:
    """A cheap test: a call made the tensor, or an earlier call or operator took it."""
    while isinstance(target, Item):
        target = target.base
    for definition in filter(None, getattr(target, "definitions", ())):
        made = definition.value
        if isinstance(made, Call) and (made.name in _SAVE_RESULT or made.name not in TENSOR_METHODS):
            return True
        if isinstance(made, Read) or (isinstance(made, Call) and made.name in VIEWS):
            return True
        if any(each is not target and each.order <= target.statement.values[-1].order for each in definition.reads):
            return True
    return isinstance(target, Call)


def _needed_by(saver: Saver, change: Ref) -> tuple[Ref, Certainty] | None:
    """The backward pass or the `return` that reaches the saver after the change, and how sure that is to fail."""
    node = (saver.node,)
    for found in backward_passes.passes_around(change):
        if timeline.runs_before(change, found.ref) and (way := backward_passes.reached(found).get(node)):
            return None if conditions.is_failure_expected(found.ref) else (found.ref, way)
    function = change.value.function
    if not (function.name == "training_step" or roles.is_on_forward_path(function)) or _is_mode_tested(change.value):
        return None
    if _refills_cache(change.value):
        return None
    for step in function.body.returns:
        is_reached = step.value and timeline.runs_before(change, change.at(step)) and not _is_mode_tested(step)
        if is_reached and step.value and ancestry.history(change.at(step.value)).get(node):
            return change.at(step), Certainty.PRESUMED
    return None


def _refills_cache(step: Value) -> bool:
    """`state.copy_(new)` on an argument serves step-by-step decoding, which is not trained."""
    given = getattr(step.receiver, "definitions", ()) if isinstance(step, Call) and step.name == "copy_" else ()
    return any(each and isinstance(each.value, Param) for each in given)


def _is_mode_tested(value: Value) -> bool:
    """The branch may be for inference only."""
    tests = (each for guard in value.guards() for each in guard.test.walk())
    return any(getattr(each, "name", "") in ("training", "requires_grad", "is_grad_enabled") for each in tests)


def _finding(change: Change, saver: Saver, need: Ref, certainty: Certainty) -> Finding:
    step = change.step
    return Finding(
        step.statement if isinstance(step, Store) else step,
        f"{quote(change.target)} is changed in place after {quote(saver.node)} has saved it, so backward raises",
        [Related(saver.node, "Saved for backward here"), Related(need, "Needs the old values")],
        [unsafe("out-of-place", "Compute a new tensor instead", _out_of_place(change))],
        certainty=min(certainty, saver.certainty),
    )


def _stage_finding(saver: Call, stage: Call) -> Finding:
    flag = stage.keywords.get("inplace") or stage.args[0]
    return Finding(
        stage,
        f"{quote(stage)} overwrites the result that {quote(saver)} has saved, so backward raises",
        [Related(saver, "Saved for backward here")],
        [unsafe("out-of-place", "Compute a new tensor instead", expressions.remove_argument(stage, flag))],
        certainty=Certainty.PRESUMED,
    )


def _out_of_place(change: Change) -> Changes:
    step, target = change
    if isinstance(step, Call) and "inplace" in step.keywords:
        return None if step.is_discarded else expressions.remove_argument(step, step.keywords["inplace"])
    is_variable = isinstance(target, Name | Attr) and isinstance(target, Read) and any(target.definitions)
    if not is_variable or isinstance(step, Store):
        return None
    if isinstance(step, Op):
        operand = step.operands[1]
        text = expressions.operand_text(operand) if isinstance(operand, Op | Choice) else operand.text
        place = target.place._replace(start=target.place.end, end=step.place.end)
        return expressions.replace(place, f" = {target.text} {step.operator} {text}")
    return _with_twins(step, target) if step.name in MUTATORS else None


def _with_twins(first: Call, target: Value) -> Changes:
    """`x.mul_(a).add_(b)` to `x = x.mul(a).add(b)`."""
    chain = [first]
    while isinstance(use := chain[-1].parent, Attr) and isinstance(use.parent, Call) and use.name in MUTATORS:
        chain.append(use.parent)
    twins = [MUTATORS[each.name] for each in chain]
    if None in twins or not chain[-1].is_discarded:
        return None
    renamed = (expressions.rename(each, twin) for each, twin in zip(chain, twins, strict=True) if twin)
    return [
        *(expressions.insert_before(chain[-1], f"{target.text} = ") or ()),
        *(each for part in renamed for each in part or ()),
    ]
