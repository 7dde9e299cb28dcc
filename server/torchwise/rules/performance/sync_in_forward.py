from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.devices import device_of
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import Call, Handler, Op, Value
from torchwise.flow.resolve import callers, kinds, roles, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import CONVERTERS, POINTWISE

_FETCHES = frozenset({"item", "cpu"})


@rule(Severity.HINT, on=_FETCHES, yields_to=["graph-broken", "numpy-on-grad", "numpy-on-cuda"])
def sync_in_forward(call: Call) -> Iterator[Finding]:
    """Every forward pass of a Module fetches a tensor to the CPU, only to compute with it.

    ## Why it matters
    `.item()` and `.cpu()` wait until the GPU has finished all its work. The GPU then stands idle until the
    CPU has queued more. Most arithmetic works just as well on a tensor with no dimensions.

    ## Example
    ```python
    class Scale(nn.Module):
        def forward(self, x):
            return x / x.detach().abs().max().item()
    ```

    ## Instead
    ```python
    class Scale(nn.Module):
        def forward(self, x):
            return x / x.detach().abs().max()
    ```

    ## When to ignore
    When the wait does not matter. Only a value that goes straight back into a computation on tensors is reported: not
    sizes, packed lengths, values for NumPy or a test, nor fetches under a condition.
    """
    fetches = (each for each in call.statement.values if isinstance(each, Call) and each.name in _FETCHES)
    if next(filter(_waits, fetches), None) is call:
        yield Finding(call, f"{quote(call)} makes every forward pass wait for the GPU")


def _waits(call: Call) -> bool:
    tensor = call.receiver
    if tensor is None or call.arguments or _is_conditional(call) or _is_fetched(tensor):
        return False
    if not roles.is_on_forward_path(call.function) or not _runs_every_pass(call.function):
        return False
    return _is_tensor(tensor) and not device_of(tensor).is_cpu and _is_round_trip(call)


def _is_conditional(value: Value) -> bool:
    """An `assert` before it is no condition."""
    guards = (guard for guard in value.guards() if not isinstance(guard.statement.node, cst.Assert))
    is_check = isinstance(value.statement.node, cst.Assert | cst.Raise)
    return is_check or any(guards) or any(isinstance(block, Handler) for block in value.blocks())


def _is_fetched(tensor: Value) -> bool:
    return any(isinstance(each, Call) and each.name in _FETCHES for each in tensor.walk())


@remembered(on_cycle=False, in_any_run=True)
def _runs_every_pass(function: Function) -> bool:
    if function.name == "forward" and function.owner:
        return True
    sites = (frame.call for frame in callers.callers(function).frames if frame.call)
    return any(not _is_conditional(site) and _runs_every_pass(site.function) for site in sites)


def _is_tensor(tensor: Value) -> bool:
    """NumPy has `.item()` too, and a Module has `.cpu()`. What `forward` computes from its inputs is neither."""
    if kinds.is_tensor(tensor):
        return True
    return kinds.kind(tensor) is Kind.UNKNOWN and device_of(tensor).is_elsewhere


def _is_round_trip(call: Call) -> bool:
    """All that is done with the value could be done with the tensor where it was."""
    found = uses.follow(call, _same_number).uses
    ends = [use for use in found if not _same_number(use)]
    return bool(ends) and all(map(_meets_tensor, ends))


def _same_number(use: Use) -> list[Ref]:
    result = use.ref.at(use.method_call or use.consumer)
    is_arithmetic = isinstance(result.value, Op) and not kinds.is_tensor(result)
    is_conversion = callee_name(result) == "float" or getattr(use.method_call, "name", "") in (
        "item",
        "detach",
        "float",
    )
    return [result] if is_arithmetic or is_conversion else []


def _meets_tensor(use: Use) -> bool:
    result = use.ref.at(use.method_call or use.consumer)
    is_sent_back = callee_name(result) in CONVERTERS or getattr(use.method_call, "name", "") in ("to", "cuda")
    return is_sent_back or isinstance(result.value, Op) or getattr(result.value, "name", "").rstrip("_") in POINTWISE
