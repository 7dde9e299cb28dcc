from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import no_grad
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import graph, leaves, nodes
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.autograd.leaves import Change, Leaf
from torchwise.flow.control import conditions
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Op, Store, Value
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.resolve import callers, classes, roles
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.saving import MUTATORS

_SHOW_A_LEAF = {"grad", "requires_grad", "weight", "bias", *leaves.LEAF_MAKERS}
_PLAIN_DECORATORS = frozenset({"staticmethod", "classmethod", "property", "override", "enable_grad"})


@rule(Severity.ERROR, needs={*_SHOW_A_LEAF, *MUTATORS, "forward"}, fixes=["no-grad"])
def inplace_on_leaf(step: Op | Call | Store) -> Iterator[Finding]:
    """A leaf that requires grad, or a view of one, is changed in place while autograd is on.

    ## Why it matters
    Autograd cannot record a change to the tensor that it differentiates by, so it raises "a leaf Variable that requires
    grad is being used in an in-place operation". Updating, initialising and clamping weights belong under `no_grad`.

    ## Example
    ```python
    layer = nn.Linear(4, 4)
    layer.weight.clamp_(-1, 1)
    ```

    ## Instead
    ```python
    layer = nn.Linear(4, 4)
    with torch.no_grad():
        layer.weight.clamp_(-1, 1)
    ```

    ## Fix
    Puts the statement under `torch.no_grad()`, which is unsafe. It is not offered where the written value has a graph
    of its own, which would be lost: compute a new tensor there instead.

    ## When to ignore
    It is a warning where the model or the function's callers are out of sight. Ignore that if the weights are frozen
    there, or the callers switch autograd off.
    """
    change = leaves.change_at(step)
    if change is None or leaves.is_python_value(change):
        return
    uses_gradient = _uses_own_gradient(change)
    if not (uses_gradient or leaves.may_be_leaf(change.target)) or not nodes.is_recording(Ref(step)):
        return
    target = Ref(change.target)
    leaf = leaves.leaf_behind(target) or (_assumed_leaf(target) if uses_gradient else None)
    if leaf is None or _follows_another(change) or conditions.is_failure_expected(Ref(step)):
        return
    if (
        grad_mode(step).mode is not Mode.ON
        or not conditions.may_run(Ref(step))
        or _may_run_without_autograd(step.function)
    ):
        return
    yield Finding(
        step.statement if isinstance(step, Store) else step,
        f"{quote(change.target)} is a leaf that requires grad, or a view of one, so changing it in place raises; "
        "do that under `torch.no_grad()`",
        [Related(leaf.origin, "The leaf")],
        [_fix(change)],
        certainty=min(leaf.certainty, proven_if(_is_known_to_run(step.function))),
    )


def _uses_own_gradient(change: Change) -> bool:
    path = getattr(change.target, "path", None)
    parts = change.step.statement.values
    return path is not None and any(isinstance(each, Attr) and each.path == f"{path}.grad" for each in parts)


def _assumed_leaf(target: Ref) -> Leaf | None:
    """In `p -= lr * p.grad`, only a leaf has a gradient to use."""
    is_open = graph.graph(target).state in (graph.State.UNKNOWN, graph.State.LEAF)
    is_torch = target.value.function.module.mentioning("torch")
    return Leaf(target, proven_if(leaves.is_listed_parameter(target))) if is_open and is_torch else None


def _follows_another(change: Change) -> bool:
    """In `p.mul_(a).add_(b)` the first call fails."""
    return isinstance(change.target, Call) and change.target.name in MUTATORS


def _may_run_without_autograd(function: Function) -> bool:
    """A decorator, or the library that calls it back, may switch autograd off."""
    if function.is_module_level:
        return False
    if any(getattr(each, "name", "") not in _PLAIN_DECORATORS for each in function.body.decorators):
        return True
    known = callers.callers(function)
    if known.frames or _is_called_by_torch(function):
        return False
    return not (known.is_complete or _is_applied(function)) or _has_foreign_base(function)


def _has_foreign_base(function: Function) -> bool:
    bases = classes.library_bases(function.owner) if function.owner else []
    return any(base != "object" and not base.startswith(("torch.nn.", "torch.optim.")) for base in bases)


def _is_called_by_torch(function: Function) -> bool:
    if function.name == "step" and function.owner:
        return classes.instance_kind(function.owner) is Kind.OPTIMIZER
    return function.name == "__init__" or (function.name == "forward" and roles.module_class(function) is not None)


def _is_applied(function: Function) -> bool:
    """It is given to `Module.apply`."""
    return any(getattr(each.value, "name", "") == "apply" for each in callers.callers(function).indirect)


def _is_known_to_run(function: Function) -> bool:
    """With autograd on: a function that nobody is seen to call may be meant for a caller that switches it off."""
    return (
        function.is_module_level
        or _is_called_by_torch(function)
        or bool(callers.callers(function).frames)
        or _is_applied(function)
    )


def _fix(change: Change) -> Fix | None:
    step, statement = change.step, change.step.statement
    is_alone = isinstance(statement.node, cst.Expr | cst.AugAssign) or isinstance(step, Store)
    if not is_alone or any(graph.is_attached(each) and _is_computed_by_model(each) for each in _written(change)):
        return None
    if isinstance(step, Op) and roles.is_on_forward_path(step.function):
        return None  # `x += y` there means a new tensor, not a lasting change to the weight
    return unsafe("no-grad", "Do it under `torch.no_grad()`", no_grad.wrap(statement, statement).changes)


def _written(change: Change) -> list[Value]:
    step = change.step
    return step.arguments if isinstance(step, Call) else [step.value if isinstance(step, Store) else step.operands[1]]


def _is_computed_by_model(value: Value) -> bool:
    """Its graph starts at a model's output. An average of weights needs none."""
    origin = graph.graph(value).origin
    return origin is not None and called_module(origin) is not None
