from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import leaves, nodes
from torchwise.flow.autograd.lineage import lineage
from torchwise.flow.control import conditions
from torchwise.flow.devices import placement, resolution, targets
from torchwise.flow.devices.device import Where, has_cpu
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Collection, Const, Definition, Item, Op, Store, Value
from torchwise.flow.resolve import callers, constants, kinds, objects, roles, sources, uses
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.resolve.uses import Use
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import DIFFERENTIABLE_OPERATORS
from torchwise.spec.tables.operations import TENSOR_METHODS, Result

#: These return the leaf itself when it is a float32 tensor on the CPU, as it usually is.
_MOSTLY_IDLE = frozenset({"float", "cpu", "contiguous", "flatten"})
_CASTS = {"double": "float64", "half": "float16", "bfloat16": "bfloat16"}
_MOVES = frozenset({"to", "cuda", "type", "type_as", *_CASTS})


@rule(Severity.WARNING, needs={"Parameter", "requires_grad", "requires_grad_"}, fixes=["wrap-last", "new-leaf"])
def non_leaf_parameter(call: Call) -> Iterator[Finding]:
    """A tensor that should be trained is the result of an operation on a leaf.

    ## Why it matters
    Gradients collect in leaves. Moving, casting, scaling or reshaping a leaf gives a tensor with a graph: a Module
    neither trains nor saves it, an optimizer refuses it, and its `.grad` stays None. `.to(device)` returns the leaf
    itself while the device is the CPU, so the fault shows only on a GPU.

    ## Example
    ```python
    class Scale(nn.Module):
        def __init__(self, device):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8)).to(device)
    ```

    ## Instead
    ```python
    class Scale(nn.Module):
        def __init__(self, device):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8).to(device))
    ```

    ## Fix
    Makes the result the leaf. It is unsafe, since the tensor starts to train. There is no fix where the result is later
    replaced, or changed in place with autograd on.

    ## When to ignore
    When the tensor is meant to stay fixed. A buffer says so more clearly.
    """
    if call.name not in ("Parameter", "requires_grad_") and "requires_grad" not in call.keywords:
        return
    results = list(_results(call))
    if not results or not (leaves.makes_leaf(Ref(call)) or _makes_leaf_of_unknown(call)):
        return
    for result, is_direct in results:
        if harm := _harm(call, result, is_direct):
            where, consequence = harm
            yield Finding(
                result,
                f"{quote(result)} is computed from a leaf and is not one itself, so {consequence}",
                [Related(where, "Needs a leaf"), Related(None if is_direct else call, "The leaf")],
                [_fix(call, result) if is_direct and not _is_changed_later(result) else None],
            )


def _makes_leaf_of_unknown(call: Call) -> bool:
    return call.name == "requires_grad_" and not call.arguments and kinds.is_tensor(call.receiver or call)


def _results(leaf: Call) -> Iterator[tuple[Value, bool]]:
    """What is computed from the leaf in one expression and then kept, and whether that expression makes the leaf."""
    holder = leaf.parent
    reads = [each for each in holder.reads if each.definitions == (holder,)] if isinstance(holder, Definition) else []
    for start in (leaf, *reads):
        result, is_new = start, False
        while (following := _applied_to(result)) is not None:
            result, is_new = following, is_new or _makes_new_tensor(following, leaf)
        is_kept = isinstance(result.parent, Definition | Collection | Call)
        is_repeated = len(result.loops()) > len(leaf.loops())
        if is_new and is_kept and not is_repeated and nodes.is_recording(Ref(result)):
            yield result, start is leaf


def _applied_to(value: Value) -> Call | Op | None:
    use = value.parent
    if isinstance(use, Op):
        return use if use.operator in DIFFERENTIABLE_OPERATORS and not use.in_place else None
    call = use.parent if isinstance(use, Attr) else None
    row = TENSOR_METHODS.get(call.name) if isinstance(call, Call) and call.func is use else None
    return call if isinstance(call, Call) and row and row.keeps_graph and row.returns_tensor else None


def _makes_new_tensor(step: Call | Op, leaf: Call) -> bool:
    if isinstance(step, Op):
        return True
    if step.name in _MOSTLY_IDLE or TENSOR_METHODS[step.name].result is Result.IN_PLACE:
        return False
    if step.name not in _MOVES - {"type_as"}:
        return True
    return not all(_is_there_already(each, step) for each in callers.contexts(Ref(leaf)))


def _is_there_already(leaf: Ref, move: Call) -> bool:
    """The leaf is made from something that has been put where it is now sent."""
    data = leaf.value.argument(0, "data") if isinstance(leaf.value, Call) and leaf.frame else None
    placed = resolution.resolved(placement.devices(leaf.at(data))) if data and targets.is_move(move) else ()
    if not has_cpu(placed) and any(each.where is Where.NAMED for each in placed):
        return True
    made = list(lineage([leaf]))
    if move.name == "cuda":
        return any(isinstance(each.value, Call) and _places(each.value) for each in made)
    if move.name in _CASTS:
        return any(getattr(each.value, "name", "") in (move.name, _CASTS[move.name]) for each in made)
    return all(_is_default(goal) or any(_is_same(leaf.at(goal), each) for each in made) for goal in move.arguments)


def _places(call: Call) -> bool:
    return call.name in _MOVES - {*_CASTS} or "device" in call.keywords


def _is_same(goal: Ref, other: Ref) -> bool:
    wanted = goal.value
    if isinstance(wanted, Attr) and wanted.name in ("device", "dtype") and not objects.is_self(wanted.base):
        return constants.is_same_expression(wanted, other.value) or objects.may_be_same(goal.at(wanted.base), other)
    spellings = (each.value for each in (goal, *sources.local_sources(goal)))
    return any(constants.is_same_expression(each, other.value) for each in spellings)


def _is_default(argument: Value) -> bool:
    return all(_names_default(each) for each in sources.sources(argument))


def _names_default(source: Ref) -> bool:
    value = source.value
    if isinstance(value, Call) and callee_name(value) == "torch.device" and value.args:
        return all(map(_names_default, sources.sources(source.at(value.args[0]))))
    if isinstance(value, Const):
        return value.value in ("cpu", None, True, False)
    return qualified_name(value) in ("torch.float", "torch.float32", "torch.FloatTensor")


def _harm(leaf: Call, result: Value, is_direct: bool) -> tuple[Value | None, str] | None:
    holder = result.parent
    is_attribute = isinstance(holder, Store) and isinstance(holder.target, Attr)
    if is_attribute and isinstance(holder, Store) and _is_only_home(leaf, is_direct):
        owner = holder.target.base
        if kinds.is_module(owner) and not roles.is_on_forward_path(holder.function):
            return None, f"{quote(holder.target)} is not a parameter, and is neither trained nor saved"
    if conditions.is_failure_expected(Ref(result)):
        return None
    found = uses.follow(result).uses
    if optimizer := next(filter(None, map(_optimizer, found)), None):
        return optimizer, "the optimizer refuses it"
    names = {use.consumer.name: use.consumer for use in found if isinstance(use.consumer, Attr) and not use.wrapping}
    needed = names.get("grad")
    is_used = needed is not None and isinstance(needed.parent, Op | Attr) and not _is_compared(needed)
    return (needed, "its `.grad` stays None") if is_used and "retain_grad" not in names else None


def _is_only_home(leaf: Call, is_direct: bool) -> bool:
    """The Parameter itself is kept nowhere."""
    if callee_name(leaf) != leaves.PARAMETER:
        return False
    return is_direct or (isinstance(leaf.parent, Binding) and not any(map(_is_kept, leaf.parent.reads)))


def _is_kept(read: Value) -> bool:
    use = read.parent
    is_passed = isinstance(use, Call) and not callee_name(use).startswith("torch.nn.init.")
    return is_passed or isinstance(use, Definition | Collection)


def _is_compared(read: Attr) -> bool:
    return isinstance(read.parent, Op) and read.parent.operator not in DIFFERENTIABLE_OPERATORS


def _optimizer(use: Use) -> Call | None:
    call = use.passed_to
    is_listed = call and use.wrapping and use.ref.value is call.argument(0, "params")
    return call if call and is_listed and kinds.kind(use.ref.at(call)) is Kind.OPTIMIZER else None


def _is_changed_later(result: Value) -> bool:
    """A leaf refuses a change in place, and a Parameter's attribute refuses a plain tensor."""
    home, owner = result.parent, result.function.owner
    stores = (store for method in (owner.methods if owner else ()) for store in method.body.stores)
    if isinstance(home, Store) and any(
        each.path == home.path and each.function is not home.function for each in stores
    ):
        return True
    found = uses.follow(result).uses
    steps = (step for use in found for step in (use.consumer, use.consumer.parent))
    changes = (leaves.change_at(step) for step in steps if isinstance(step, Op | Call | Store))
    changed = {use.ref.value for use in found}
    targets = ((each, each.target.base if isinstance(each.target, Item) else each.target) for each in changes if each)
    return any(target in changed and nodes.is_recording(Ref(each.step)) for each, target in targets)


def _fix(leaf: Call, result: Value) -> Fix | None:
    whole, made = result.place, leaf.place
    if callee_name(leaf) != leaves.PARAMETER:
        renewed = expressions.append(result, ".detach().requires_grad_()")
        if flag := leaf.keywords.get("requires_grad"):
            parts = expressions.remove_argument(leaf, flag), expressions.append(result, ".requires_grad_()")
            return unsafe("new-leaf", "Make the result the leaf", *parts)
        return unsafe("new-leaf", "Make the result the leaf", renewed)
    data = leaf.argument(0, "data")
    if data is None or expressions.with_parentheses(leaf) != made:
        return None
    before, after = whole._replace(end=made.start), whole._replace(start=made.end)
    if not after.text.startswith(".") or before.text or not isinstance(result, Call):
        inner = f"{before.text}{expressions.operand_text(data)}{after.text}"
        moved = expressions.replace(data, inner)
    else:
        moved = expressions.append(data, after.text)
    removed = [expressions.replace(each, "") for each in (before, after) if each.text]
    return unsafe("wrap-last", "Wrap the result in the Parameter", moved, *removed)
