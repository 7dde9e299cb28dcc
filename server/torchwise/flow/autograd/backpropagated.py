"""A value whose origin is unknown has a graph if the program backpropagates it."""

from __future__ import annotations

from collections.abc import Iterable

from torchwise.flow.autograd import graph
from torchwise.flow.autograd.fate import is_differentiation
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Definition, Op, Value
from torchwise.flow.resolve import kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind


def is_backpropagated(ref: Ref, definition: Definition) -> bool:
    """Its own function backpropagates it, perhaps scaled, or as one term of a sum."""
    queue: list[tuple[Value, bool]] = [(read, False) for read in definition.reads]
    for value, is_term in queue:
        use = value.parent
        step = use.parent if isinstance(use, Attr) else use
        is_output = isinstance(step, Call) and is_differentiation(step) and _is_output(value, step)
        if is_output and (not is_term or _takes_graph(ref.at(definition.value))):
            return True
        is_sum = is_term or (isinstance(use, Op) and use.operator in ("+", "-") and len(use.operands) > 1)
        queue += [(each, is_sum) for each in _scaled(ref, value) if (each, is_sum) not in queue]
    return False


def _is_output(value: Value, backward: Call) -> bool:
    """`loss` in `loss.backward(gradient)` or in `accelerator.backward(loss)`."""
    if value is backward.receiver:
        return not backward.args
    return value is backward.argument(0) and not (backward.receiver and kinds.is_tensor(backward.receiver))


def _scaled(ref: Ref, value: Value) -> Iterable[Value]:
    use = value.parent
    if isinstance(use, Definition):
        return use.reads
    if isinstance(use, Attr) and use.name in ("mean", "sum") and use.parent:
        return [use.parent]
    if isinstance(use, Call) and (use.name == "scale" or callee_name(use) in ("torch.mean", "torch.sum")):
        return [use]
    if not isinstance(use, Op):
        return []
    if use.operator == "*":
        return [use] if any(kinds.kind(ref.at(each)) is Kind.NUMBER for each in use.operands) else []
    return [use] if use.operator in ("+", "-") or (use.operator == "/" and value is use.operands[0]) else []


def _takes_graph(ref: Ref) -> bool:
    """It is the result of an unseen criterion, which was given an attached tensor."""
    call = ref.value
    return isinstance(call, Call) and any(graph.is_attached(ref.at(each)) for each in call.arguments)
