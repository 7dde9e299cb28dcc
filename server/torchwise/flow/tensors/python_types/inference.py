"""Works a value's type out from where it comes. It stops at a parameter unless the call is given."""

from __future__ import annotations

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, as_ref, fact
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Choice,
    Collection,
    Const,
    Defined,
    Element,
    Imported,
    Item,
    Name,
    Op,
    Param,
    Part,
    Store,
    Value,
)
from torchwise.flow.resolve import objects, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve
from torchwise.flow.tensors.python_types import batches, results
from torchwise.flow.tensors.python_types.typed import Slot, Stacked, Typed, Types, agreed
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import LABELLED_IMAGES, TRANSFORMS
from torchwise.spec.tables.operations import LAYERS, OPERATIONS

_ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "**", "@"})


def type_of(subject: Value | Ref) -> Typed | None:
    found = types(subject)
    return found[0] if found else None


def name_of(subject: Value | Ref) -> str:
    found = types(subject)
    return found[0].name if found else ""


def types(subject: Value | Ref) -> Types:
    """Most names have one assignment, and most of those nothing to tell, so they are skipped without bookkeeping."""
    ref = as_ref(subject)
    value = ref.value
    while type(value) is Name and len(value.definitions) == 1 and not value.carried and (only := value.definitions[0]):
        value = only.value
    if type(value) is Param and ref.frame is None:
        return None
    if type(value) is Const:
        return _literal(ref.at(value), value)
    return _types(ref if value is ref.value else ref.at(value))


def in_slot(slot: Slot) -> Types:
    if isinstance(slot, Stacked):
        return batches.collated(in_slot(slot.sample), slot.loader)
    return types(slot) if isinstance(slot, Ref) else slot and (slot,)


@fact(on_cycle=())
def _types(ref: Ref) -> Types:
    value = ref.value
    if isinstance(value, Call):
        return results.of_call(ref, value)
    if isinstance(value, Element):
        return batches.element(ref.at(value.base), ref)
    if isinstance(value, Part):
        return _part(ref, value)
    if isinstance(value, Item) and not all(value.definitions):
        return None if any(value.definitions) or value.carried else _item(ref, value)
    if isinstance(value, Name | Attr | Imported) and (target := resolve(value)) is not None:
        return _static(ref, target)
    if isinstance(value, Attr) and not all(value.definitions) and not objects.is_self(value.base):
        return None if any(value.definitions) or value.carried else _property(ref, value)
    if isinstance(value, Choice) and value.operator != "if":
        return None
    return agreed(_made(ref) if each == ref else types(each) for each in sources.upstream(ref))


def _literal(ref: Ref, literal: Const) -> Types:
    name = table.LITERALS.get(type(literal.value))
    return (Typed(name, ref),) if name else None


def _made(ref: Ref) -> Types:
    value = ref.value
    if isinstance(value, Collection) and value.form != "set":
        is_fixed = value.form == "tuple" and value.is_exact
        return (Typed(value.form, ref, parts=tuple(map(ref.at, value.items)) if is_fixed else None),)
    if isinstance(value, Op) and value.operator in _ARITHMETIC:
        return _arithmetic(ref, value)
    return _static(ref, value.target) if isinstance(value, Defined) else None


def _static(ref: Ref, target: object) -> Types:
    """A class or function that is named, not called."""
    if isinstance(target, Class):
        return None if target.scope.body.decorators else (Typed(table.CLASS, ref, target),)
    name = qualified_name(ref)
    if name in LAYERS or name in TRANSFORMS:
        return (Typed(table.CLASS, ref),)
    if table.SCALAR_CLASSES.fullmatch(name):
        return (Typed(table.SCALAR_CLASS, ref),)
    is_own = isinstance(target, Function) and not (target.owner or target.body.decorators)
    return (Typed(table.FUNCTION, ref),) if is_own or name in OPERATIONS else None


def _arithmetic(ref: Ref, op: Op) -> Types:
    names = set()
    for operand in op.operands:
        names.add(name := name_of(ref.at(operand)))
        if name not in (table.TENSOR, table.ARRAY, *table.NUMBERS):
            return None
    if others := names - table.NUMBERS:
        return (Typed(others.pop(), ref),) if len(others) == 1 and op.operator != "@" else None
    if op.operator == "**":
        return None
    return (Typed(table.FLOAT if op.operator == "/" or table.FLOAT in names else table.INT, ref),)


def _property(ref: Ref, read: Attr) -> Types:
    if read.name == "saved_tensors" and read.function.name == "backward":
        return (Typed(table.TUPLE, ref),)
    if read.name not in table.PROPERTY_NAMES:
        return None
    name = table.PROPERTIES.get(name_of(ref.at(read.base)), {}).get(read.name)
    return (Typed(name, ref),) if name else None


def _part(ref: Ref, part: Part) -> Types:
    whole = part.base
    if part.index is None:
        return None
    if isinstance(whole, Call) and callee_name(whole) == table.SPLITTER:
        split = whole.argument(part.index // 2) if part.index >= 0 else None
        name = name_of(ref.at(split)) if split else ""
        return (Typed(name, ref),) if name in (table.ARRAY, table.TENSOR, table.FRAME) else None
    if callee_name(whole) == f"{table.DATA}random_split":
        return (Typed(f"{table.DATA}Subset", ref),)
    wholes = types(ref.at(whole))
    if wholes and wholes[0].name == table.DICT and batches.has_string_keys(wholes[0]):
        return (Typed(table.STRING, wholes[0].origin),)
    return _selected(ref, wholes, part.index)


def _item(ref: Ref, item: Item) -> Types:
    base, index = item.base, item.index
    indices = index.items if isinstance(index, Collection) else [index]
    if isinstance(base, Attr) and base.name == "iloc":
        is_block = all(map(is_slice, indices)) and name_of(ref.at(base.base)) == table.FRAME
        return (Typed(table.FRAME, ref),) if is_block else None
    wholes = types(ref.at(base))
    name = wholes[0].name if wholes else ""
    if name == table.FRAME:
        chosen = {table.LIST: table.FRAME, table.STRING: table.SERIES}.get(name_of(ref.at(index)))
        return (Typed(chosen, ref),) if chosen else None
    if name == table.TENSOR or (name == table.ARRAY and any(map(is_slice, indices))):
        return (Typed(name, ref),)
    if wholes and name == table.ARRAY:
        return (Typed(table.ARRAY_ITEM, ref),) if all(map(_holds_numbers, wholes)) else None
    if not wholes or is_slice(index) or _is_refilled(item):
        return None
    if name == table.INSTANCE or name.startswith(table.DATA) or name in LABELLED_IMAGES:
        return agreed(batches.samples(each.origin) for each in wholes)
    return _selected(ref, wholes, index.value) if isinstance(index, Const) and type(index.value) is int else None


def _holds_numbers(array: Typed) -> bool:
    maker = array.origin.value
    is_numeric = getattr(maker, "name", "") in table.NUMERIC_MAKERS or callee_name(maker) in table.SIZE_POSITIONS
    return is_numeric and not maker.function.mentions("object")


def _is_refilled(item: Item) -> bool:
    """As in `batch[index] = convert(batch[index])`."""
    holders = filter(None, getattr(item.base, "definitions", ()))
    takers = (read.parent for each in holders for read in each.reads)
    return any(
        isinstance(each, Item) and isinstance(each.parent, Store) and each.parent.target is each for each in takers
    )


def _selected(ref: Ref, wholes: Types, index: int) -> Types:
    if not wholes:
        return None
    if wholes[0].name in (table.TENSOR, table.SIZE):
        return (Typed(table.TENSOR if wholes[0].name == table.TENSOR else table.INT, ref),)
    if wholes[0].name == table.NAMED:
        return (Typed(table.TENSOR, ref),)
    slots = (
        each.parts[index] if each.parts and -len(each.parts) <= index < len(each.parts) else None for each in wholes
    )
    return agreed(map(in_slot, slots))
