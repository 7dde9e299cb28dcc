"""In a Module, what is computed from the input by code that we cannot see is taken to stay beside the input."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.devices import meetings, placement
from torchwise.flow.devices.device import Devices, Where, has_cpu, presumed
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Attr, Call, Definition, Element, Part, Read, Value
from torchwise.flow.resolve import kinds, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind

_LEAVES_DEVICE = frozenset({"cpu", "numpy", "tolist", "item"})
_MEASURES = frozenset({"shape", "size", "dim", "ndim", "dtype", "numel"})


def devices_or_presumed(ref: Ref) -> Devices:
    found = placement.devices(ref)
    is_lost = found and all(each.where is Where.UNKNOWN for each in found)
    if not (
        is_lost and roles.is_on_forward_path(ref.value.function) and kinds.kind(ref) in (Kind.TENSOR, Kind.UNKNOWN)
    ):
        return found
    return presumed(_of_ingredients(ref)) or found


def _of_ingredients(ref: Ref) -> Devices:
    queue, seen = [ref.value], {ref.value}
    found: Devices = ()
    for value in queue:
        current().spend()
        held = placement.devices(ref.at(value))
        if has_cpu(held) or (isinstance(value, Call) and value.name in _LEAVES_DEVICE):
            return ()
        known = tuple(each for each in held if each.is_elsewhere)
        if known and (meetings.is_tensor_on(ref.at(value), known) or kinds.is_module(ref.at(value))):
            found = found or known
        else:
            fresh = [each for each in _ingredients(value) if each not in seen]
            seen.update(fresh)
            queue += fresh
    return found


def _ingredients(value: Value) -> Sequence[Value]:
    if isinstance(value, Definition):
        return [value.value]
    if isinstance(value, Part | Element):
        return [value.base]
    if isinstance(value, Attr) and (value.name in _MEASURES or not isinstance(value.parent, Call)):
        return [value.base] if value.name == "device" else []
    if isinstance(value, Read) and any(value.definitions):
        return [each for each in value.definitions if each]
    if isinstance(value, Attr) and objects.is_self(value.base):
        return []
    return [] if callee_name(value) == "len" else value.children()
