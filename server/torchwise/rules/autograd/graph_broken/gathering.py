"""Tensors that are collected from all ranks, and come back without their graphs."""

from __future__ import annotations

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Definition, Item, Store, Value
from torchwise.flow.resolve import library_objects, objects
from torchwise.spec.frameworks import GATHER_NAMES, gather
from torchwise.spec.tables.operations import TENSOR_METHODS


def gathered(source: Ref) -> tuple[Ref, Ref] | None:
    """For the result of a gather, or the list or buffer that one fills: that call, and the tensor that it takes."""
    value = source.value
    if isinstance(value, Call) and value.arguments and _is_gather(source, fills=False):
        return source, source.at(value.arguments[0])
    for call in (each.parent for each in _reads(value)) if isinstance(value, Call | Collection) else ():
        if (
            isinstance(call, Call)
            and len(call.args) > 1
            and call.args[0] in _reads(value)
            and _is_gather(source.at(call), fills=True)
        ):
            return source.at(call), source.at(call.args[1])
    return None


def put_back(source: Ref) -> list[Ref]:
    """What is stored into it, as in `parts[rank] = own`."""
    stores = (each.parent.parent for each in _reads(source.value) if isinstance(each.parent, Item))
    return [
        source.at(each.value) for each in stores if isinstance(each, Store) and each.target.base in _reads(source.value)
    ]


def may_be_operation(call: Call) -> bool:
    """What a gather returns is not known to be a Tensor, so near one a method's name has to do."""
    is_method = call.name in TENSOR_METHODS and call.receiver is not None and not objects.is_self(call.receiver)
    return is_method and any(map(call.function.mentions, GATHER_NAMES))


def _reads(value: Value) -> list[Value]:
    return list(value.parent.reads) if isinstance(value.parent, Definition) else []


def _is_gather(call: Ref, *, fills: bool) -> bool:
    found = gather(library_objects.api_name(call)) if getattr(call.value, "name", "") in GATHER_NAMES else None
    return (
        found is not None
        and found.fills is fills
        and not (found.unless and library_objects.is_on(call, found.unless) is not False)
    )
