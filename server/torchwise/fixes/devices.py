"""Spells a device at a given place, and puts a new tensor on it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes
from torchwise.flow.devices import meetings, placement
from torchwise.flow.devices.device import Device, Devices, Where, off_cpu
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Item, Name, Param, Read, Value
from torchwise.flow.resolve import attributes, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, outer_definitions
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import FACTORIES


def make_on(maker: Call, device: str) -> Changes:
    if callee_name(maker) in FACTORIES:
        return expressions.set_keyword(maker, "device", device)
    return expressions.append(maker, f".to({device})")


def spell_device(other: Ref, found: Devices, where: Value) -> str | None:
    """An expression that gives the device of `other`, and can be written at `where`."""
    for device in found:
        if device.where is Where.NAMED and (text := spell_named(device, where)):
            return text
    subjects = {each.subject for each in found}
    nearby = (each for each in (*where.walk(), *other.value.walk()) if isinstance(each, Read))
    alike = (each for each in nearby if subjects & {device.subject for device in off_cpu(placement.devices(each))})
    return tensor_device(alike, where) or input_device(where, subjects) or _weights_device(other, where)


def spell_named(device: Device, where: Value) -> str | None:
    """The device expression as written, or an earlier name for it that is in scope."""
    for each in sources.trail(device.subject) if device.subject else ():
        value = each.value
        if isinstance(value, Const) and each == device.subject:
            return value.text
        if isinstance(value, Name | Attr) and is_in_scope(value, where):
            return value.path
        if not isinstance(value, Read | Definition | Param) or (each != device.subject and _has_rivals(each)):
            return None
    return None


def input_device(where: Value, preferred: Iterable[Ref | None] = ()) -> str | None:
    """`x.device`, for a tensor argument of the function around `where`."""
    function = where.function
    wanted = [each.value for each in preferred if each]
    params = [each for each in function.body.params if not (each.default or each.is_receiver or each.star)]
    usable = [each for each in params if each in wanted]
    if roles.module_class(function) or not wanted:
        usable += params
    reads = (read for each in usable if isinstance(each.parent, Definition) for read in each.parent.reads)
    return tensor_device(reads, where) or _operand_device(wanted, where)


def _operand_device(followed: Iterable[Value], where: Value) -> str | None:
    """An argument that the other operand is computed from is a tensor, unless something shows otherwise."""
    for param in followed:
        if isinstance(param, Param) and isinstance(binding := param.parent, Definition) and not param.is_receiver:
            is_plain = param.function is where.function and not param.default and kinds.kind(binding) is Kind.UNKNOWN
            if is_plain and any(is_in_scope(read, where) and len(read.definitions) == 1 for read in binding.reads):
                return f"{param.name}.device" if meetings.is_tensor_input(param) else None
    return None


def tensor_device(reads: Iterable[Read], where: Value) -> str | None:
    usable = (each for each in reads if is_in_scope(each, where) and kinds.is_tensor(each))
    return next((f"{each.path}.device" for each in usable), None)


def is_in_scope(read: Read, where: Value) -> bool:
    """Written at `where`, its path would mean the same object."""
    if read.path is None or (isinstance(read, Item) and read.function is not where.function):
        return False
    if isinstance(read, Attr | Item):
        is_set_later = any(each and each.order > where.order for each in read.definitions)
        if is_set_later and read.function is where.function:
            return False
        return isinstance(read.base, Read) and is_in_scope(read.base, where)
    assert isinstance(read, Name)
    if objects.is_self(read):
        same_class = attributes.enclosing_class(read.function) is attributes.enclosing_class(where.function)
        is_bound = any(each.name == read.name for each in where.function.body.params[:1])
        return same_class and is_bound and (read.function is where.function or where.function.name != "__init__")
    definitions = [each for each in read.definitions if each] or outer_definitions(read)
    return bool(definitions) and all(_reaches(each, definitions, where) for each in definitions)


def _reaches(definition: Definition, alternatives: Iterable[Definition], where: Value) -> bool:
    function = where.function
    rivals = function.body.bindings_of(definition.path or "")
    if definition.function is not function:
        return not rivals and definition.function in _outer_scopes(where)
    is_replaced = any(definition.order < each.order < where.order and each not in alternatives for each in rivals)
    is_certain = len(list(alternatives)) > 1 or set(definition.guards()) <= set(where.guards())
    return definition.order < where.order and is_certain and not is_replaced


def _outer_scopes(where: Value) -> Iterator[object]:
    scope = where.function.parent
    while scope:
        yield scope
        scope = scope.parent


def _has_rivals(ref: Ref) -> bool:
    return len(sources.upstream(ref)) > 1


def _weights_device(module: Ref, where: Value) -> str | None:
    read = module.value
    if not (isinstance(read, Read) and is_in_scope(read, where)):
        return None
    makers = objects.prototypes(module)
    return f"next({read.path}.parameters()).device" if makers and all(map(meetings.has_weights, makers)) else None
