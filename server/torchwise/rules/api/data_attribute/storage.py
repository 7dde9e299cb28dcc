"""What becomes of a tensor's storage: the uses of the tensor and of its views."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Item, Op, Store, Value
from torchwise.flow.resolve import kinds, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use, Uses
from torchwise.spec.tables.operations import TENSOR_METHODS, Operation, Result

#: These write to their arguments, whatever their names end in.
_WRITING_PACKAGES = ("torch.nn.init.", "torch.distributed.", "torch._foreach_")


def storage_uses(tensor: Value | Ref) -> Uses:
    """Every use of the tensor, and of whatever may share its storage."""
    return uses.follow(tensor, _views)


def is_write(use: Use) -> bool:
    """It changes the tensor's elements in place."""
    consumer, value = use.consumer, use.ref.value
    if isinstance(consumer, Op):
        return consumer.in_place and consumer.operands[0] is value
    if isinstance(consumer, Item):
        return consumer.base is value and not use.wrapping and is_assigned(consumer)
    if call := use.method_call:
        return call.name.endswith("_") and call.name != "requires_grad_"
    if call := use.passed_to:
        if value is call.keywords.get("out") or callee_name(call).startswith(_WRITING_PACKAGES):
            return True
        is_function = call.receiver is None or call.name not in TENSOR_METHODS or bool(callee_name(call))
        return is_function and (call.name.endswith("_") or "inplace" in call.keywords) and value is call.argument(0)
    return False


def is_assigned(read: Attr | Item) -> bool:
    """It is the target of `=`, or of `+=` and its kin."""
    parent = read.parent
    if isinstance(parent, Op):
        return parent.in_place and parent.operands[0] is read
    return isinstance(parent, Store) and parent.target is read


def operation_on(use: Use) -> Operation | None:
    """The torch operation that a use of a tensor is the receiver or an argument of."""
    if call := use.method_call:
        return None if use.wrapping else TENSOR_METHODS.get(call.name)
    call = use.passed_to
    if call is None:
        return None
    is_method = call.receiver is not None and not callee_name(call)
    return TENSOR_METHODS.get(call.name) if is_method else kinds.operation(use.ref.at(call))


def _views(use: Use) -> Iterator[Ref]:
    consumer = use.consumer
    if use.wrapping:
        return
    if (isinstance(consumer, Item) and consumer.base is use.ref.value) or (
        isinstance(consumer, Attr) and consumer.name in ("T", "mT", "data")
    ):
        yield use.ref.at(consumer)
    elif (row := operation_on(use)) and (call := use.method_call or use.passed_to):
        is_input = use.method_call or (callee_name(call) and use.ref.value is call.argument(0))
        if is_input and row.result in (Result.VIEW, Result.IN_PLACE):
            yield use.ref.at(call)
