from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.devices import device_tests
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Name, Op, Value
from torchwise.flow.resolve import kinds, roles, sources, uses
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.losses import LOSS_FUNCTIONS

_WITHOUT_WEIGHTS = frozenset({"torch.nn.MSELoss", "torch.nn.L1Loss", "torch.nn.SmoothL1Loss", "torch.nn.KLDivLoss"})
_RESULT_METHODS = frozenset({"backward", "item", "mean", "sum", "detach"})


@rule(Severity.ERROR, fixes=["call-function", "instantiate"])
def loss_class_called(call: Call) -> Iterator[Finding]:
    """A loss class is called with the prediction and the target, as if it were a function.

    ## Why it matters
    That constructs a criterion, and the tensors land in its options. Usually it raises "Boolean value of Tensor with
    more than one value is ambiguous". Otherwise the result is a Module, and `backward()` on it raises.

    ## Example
    ```python
    loss = nn.MSELoss(model(x), y)
    loss.backward()
    ```

    ## Instead
    ```python
    loss = F.mse_loss(model(x), y)
    loss.backward()
    ```

    ## Fix
    Calls the matching function, which is safe where the finding is an error. Where the class is held in a variable, it
    constructs the criterion there, which is unsafe.

    ## When to ignore
    When the arguments really are class weights and a flag. Where we cannot rule that out, this is a warning.
    """
    if len(call.args) < 2 or call.has_unpacking or any(isinstance(each, Const) for each in call.args[:2]):
        return
    classes = _loss_classes(call)
    if not classes or roles.expects_failure(call) or not _is_meant_to_compute(call):
        return
    name = qualified_name(classes[0]).rpartition(".")[2]
    yield Finding(
        call,
        f"{quote(call.func)} is the class `{name}`: this call constructs a criterion, and computes no loss",
        [Related(classes[0], "The class, not an instance of it")],
        [_call_function(call) if classes[0] is call.func else _instantiate(call, classes)],
        certainty=proven_if(kinds.kinds(call.args[1]) == {Kind.TENSOR} or _is_used_as_tensor(call)),
    )


def _loss_classes(call: Call) -> list[Value]:
    """The reads of a loss class that the callee always stands for."""
    name = callee_name(call)
    is_attribute = isinstance(call.func, Attr) and len(call.args) == 2 and call.func.path is not None
    if name not in LOSS_FUNCTIONS and (name or not (is_attribute or isinstance(call.func, Name))):
        return []
    if not name and not _is_used_as_tensor(call):
        return []
    found = [each.value for each in sources.trail(call.func) if qualified_name(each) in LOSS_FUNCTIONS]
    if name:
        stored: list[Value] = [
            each for each in found if isinstance(each, Name | Attr) and isinstance(each.parent, Definition)
        ]
        return stored[-1:] or [call.func]
    ends = [each.value for each in sources.sources(Ref(call.func))]
    return ends if all(each in found for each in ends) else []


def _is_meant_to_compute(call: Call) -> bool:
    """The second option of every loss class is a flag or a number."""
    return _is_used_as_tensor(call) or (not _is_called(call) and any(map(kinds.is_tensor, _evidence(call))))


def _evidence(call: Call) -> list[Value]:
    """A first argument may be a tensor of weights, unless a Module has just computed it."""
    made = [each.value for each in sources.local_sources(call.args[0])]
    is_output = any(isinstance(each, Call) and kinds.is_module(each.func) for each in made)
    return list(call.args[:2] if is_output or callee_name(call) in _WITHOUT_WEIGHTS else call.args[1:2])


def _is_used_as_tensor(call: Call) -> bool:
    reads = call.parent.reads if isinstance(call.parent, Definition) else [call]
    takers = [read.parent for read in reads if not device_tests.is_under_type_test(read)]
    is_computed_with = any(isinstance(each, Op) and each.operator in ("+", "-", "*", "/") for each in takers)
    return is_computed_with or any(isinstance(each, Attr) and each.name in _RESULT_METHODS for each in takers)


def _is_called(call: Call) -> bool:
    return any(isinstance(use.consumer, Call) and not use.passed_to for use in uses.follow(call).uses)


def _call_function(call: Call) -> Fix | None:
    function = spell(LOSS_FUNCTIONS[callee_name(call)], call)
    return safe(
        "call-function", f"Call `{function.text}`", expressions.replace(call.func, function.text), function.changes
    )


def _instantiate(call: Call, classes: list[Value]) -> Fix | None:
    if len(classes) > 1 or call.keywords or not isinstance(holder := classes[0].parent, Definition):
        return None
    is_constructed = any(isinstance(read.parent, Call) and len(read.parent.args) < 2 for read in holder.reads)
    return (
        None
        if is_constructed
        else unsafe("instantiate", "Construct the criterion", expressions.append(classes[0], "()"))
    )
