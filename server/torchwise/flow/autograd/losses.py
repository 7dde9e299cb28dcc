"""What a function's backward passes start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchwise.flow.autograd.fate import is_differentiation
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import remembered
from torchwise.flow.ir.values import Call, Definition, Op, Read, Value
from torchwise.flow.resolve import kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import PASS_NAMES


class Share(NamedTuple):
    """How a value makes up a loss."""

    #: Something is added to it, which may bring the whole graph.
    is_term: bool = False
    #: A mean or sum is taken of it.
    is_reduced: bool = False


def loss_of(backward: Call) -> Value | None:
    """`loss` in `loss.backward()`, `accelerator.backward(loss)` and `autograd.grad(loss, ...)`."""
    if backward.name not in PASS_NAMES or not is_differentiation(backward):
        return None
    if callee_name(backward) or (backward.args and backward.receiver and not kinds.is_tensor(backward.receiver)):
        return backward.argument(0, "outputs")
    return backward.receiver


@remembered(on_cycle={}, in_any_run=True)
def shares(function: Function) -> Mapping[Value, Share]:
    """The values and assignments that the function backpropagates: as they are, scaled, or as terms of a sum."""
    passes = function.body.calls if any(map(function.mentions, PASS_NAMES)) else ()
    found = {loss: Share() for call in passes if (loss := loss_of(call))}
    pending = list(found)
    for value in pending:
        is_sum = isinstance(value, Op) and value.operator in ("+", "-") and len(value.operands) > 1
        is_reduction = isinstance(value, Call) and value.name in ("mean", "sum")
        share = Share(found[value].is_term or is_sum, found[value].is_reduced or is_reduction)
        for part in _parts(value):
            if part not in found or share < found[part]:
                found[part] = share
                pending.append(part)
    return found


def _parts(value: Value) -> Sequence[Value]:
    if isinstance(value, Read):
        return [each for each in value.definitions if each]
    if isinstance(value, Definition):
        return [value.value]
    if isinstance(value, Call):
        if value.name == "scale" or callee_name(value) in ("torch.mean", "torch.sum"):
            return value.args[:1]
        return [value.receiver] if value.receiver and value.name in ("mean", "sum") else ()
    if not isinstance(value, Op):
        return ()
    if value.operator == "*":
        return value.operands if any(kinds.kind(each) is Kind.NUMBER for each in value.operands) else ()
    return value.operands if value.operator in ("+", "-") else value.operands[:1] if value.operator == "/" else ()
