"""What comes out of lists, tuples, dicts, generators and the builtins that wrap them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from torchwise.flow.ir.derived import element_of, part_of
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Choice,
    Collection,
    Const,
    Definition,
    Element,
    Item,
    Op,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import attributes, calls, classes, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.library_results import PROGRESS_BARS
from torchwise.spec.pytorch.modules import TABLE_PACKAGES

#: Keys of `select`: an element met by iterating, and one under an index that we do not know.
ITERATED: Hashable = ("iterated",)
ANY_KEY: Hashable = ("any",)

_LISTS = {"list", "tuple", "set", "collections.deque", "torch.nn.ModuleList", "torch.nn.ParameterList"}
_DICTS = {"dict", "collections.OrderedDict", "collections.defaultdict", "torch.nn.ModuleDict", "torch.nn.ParameterDict"}

#: Yield the elements of their first argument.
ITERATION_WRAPPERS = frozenset(
    {"iter", "sorted", "reversed", "itertools.cycle", "itertools.islice", *PROGRESS_BARS, *_LISTS}
)


class Entry(NamedTuple):
    """Something put into a container, by the step or literal `where`."""

    key: Hashable
    value: Ref
    where: Value


def selected(ref: Ref) -> Sequence[Ref]:
    """The upstream of an `Item`, a `Part` or an `Element`."""
    value = ref.value
    assert isinstance(value, Item | Part | Element)
    if isinstance(value, Item):
        if isinstance(value.index, Collection) or is_slice(value.index):
            return (ref,)
        key = value.index.value if isinstance(value.index, Const) else ANY_KEY
    elif isinstance(value, Part):
        if value.index is None:
            return (ref,)
        key = value.index
    else:
        key = ITERATED
    found: list[Ref] = []
    for source in sources.sources(ref.at(value.base)):
        held = select((source, key))
        found += (ref,) if held is None else held
    return list(dict.fromkeys(found)) or (ref,)


def next_result(ref: Ref) -> Sequence[Ref]:
    """The upstream of `next(iterator)`, `mapping.get(key)` and `stack.pop()`. Empty for other calls."""
    call = ref.value
    assert isinstance(call, Call)
    if call.name == "next" and call.args and callee_name(call) == "next":
        return (element_of(ref.at(call.args[0])),)
    if call.name in ("next", "__next__") and call.receiver and not call.arguments:
        iterator = ref.at(call.receiver)
        is_builtin = all(callee_name(each) == "iter" for each in sources.local_sources(iterator))
        return (element_of(iterator),) if is_builtin else ()
    if call.name in ("get", "pop") and call.receiver:
        key = call.args[0].value if call.args and isinstance(call.args[0], Const) else ANY_KEY
        held = [select((source, key)) for source in sources.local_sources(ref.at(call.receiver))]
        return [each for found in held for each in found or (ref,)] if any(held) else ()
    return ()


@remembered(on_cycle=())
def select(subject: tuple[Ref, Hashable]) -> Sequence[Ref] | None:
    """What one source holds under a key or position. None if it is no container that we know."""
    source, key = subject
    value = source.value
    if isinstance(value, Const) and value.value is None:
        return ()
    if isinstance(value, Collection) or callee_name(value) in _LISTS | _DICTS:
        return _from_entries(source, key)
    if isinstance(value, Op) and value.operator in ("+", "*"):
        return _gathered([each for part in value.operands for each in sources.local_sources(source.at(part))], ITERATED)
    if isinstance(value, Item) and is_slice(value.index):
        return _gathered(sources.local_sources(source.at(value.base)), ANY_KEY)
    if isinstance(value, Element) and isinstance(key, int):
        return _from_pair(source, value, key)
    if isinstance(value, Call) and callee_name(value) == layers.SEQUENTIAL and (chain := layers.stages(source)):
        is_exact = isinstance(key, int) and not value.has_unpacking and -len(chain) <= key < len(chain)
        return [chain[key]] if is_exact and isinstance(key, int) else chain
    return _from_call(source, value, key) if isinstance(value, Call) else None


@fact(on_cycle=())
def entries(source: Ref) -> Sequence[Entry]:
    """What a container's literal or constructor puts into it, then what is added under the names that hold it."""
    found = list(_initial_entries(source))
    for read in _holders(source):
        found += _additions(read)
    return found


def is_mapping(source: Ref) -> bool:
    value = source.value
    return value.form == "dict" if isinstance(value, Collection) else callee_name(value) in _DICTS


def takes_only_numbers(step: Ref) -> bool:
    """It writes into a NumPy array, which keeps the numbers and not the object."""
    store = step.value
    if not (isinstance(store, Store) and isinstance(store.target, Item)):
        return False
    holder = store.target.base
    while isinstance(holder, Item) and kinds.kind(step.at(holder.base)) is Kind.ARRAY:
        holder = holder.base
    if kinds.kind(step.at(holder)) is not Kind.ARRAY:
        return False
    made = (each.value for each in sources.local_sources(step.at(holder)))
    return not any(_names_objects(each) for call in made if isinstance(call, Call) for each in call.arguments)


def may_be_column(ref: Ref) -> bool:
    """`table["name"]` gives a column, whatever number or list was assigned to it."""
    item = ref.value
    assert isinstance(item, Item)
    if not any(map(item.function.module.mentioning, TABLE_PACKAGES)):
        return False
    stored = {kinds.kind(ref.at(each.value)) for each in item.definitions if each}
    is_spread = not stored.isdisjoint((Kind.NUMBER, Kind.STRING, Kind.CONTAINER, Kind.ARRAY, Kind.NONE))
    return is_spread and kinds.kind(ref.at(item.base)) in (Kind.OTHER, Kind.UNKNOWN)


def _names_objects(dtype: Value) -> bool:
    return getattr(dtype, "name", getattr(dtype, "value", None)) in ("object", "object_", "O")


def is_slice(index: Value) -> bool:
    return isinstance(index.node, cst.Slice)


def _gathered(holders: Sequence[Ref], key: Hashable) -> Sequence[Ref] | None:
    return list(dict.fromkeys(each for holder in holders for each in select((holder, key)) or ())) or None


def _from_entries(source: Ref, key: Hashable) -> Sequence[Ref] | None:
    held, value = entries(source), source.value
    if is_mapping(source):
        if key is ITERATED:
            return None
        return [entry.value for entry in held if key is ANY_KEY or entry.key in (key, ANY_KEY)] or None
    if isinstance(key, int) and isinstance(value, Collection) and value.is_exact:
        if len(held) == len(value.items):
            return [held[key].value] if -len(held) <= key < len(held) else ()
        if 0 <= key < len(value.items):
            return [entry.value for entry in held if entry.key == key or isinstance(entry.where, Store)]
    return [entry.value for entry in held] or None


def _from_call(source: Ref, call: Call, key: Hashable) -> Sequence[Ref] | None:
    name = callee_name(call)
    if name in ITERATION_WRAPPERS and call.args:
        return (element_of(source.at(call.args[0])),)
    if name == "itertools.chain":
        return [element_of(source.at(argument)) for argument in call.args]
    if (key is ITERATED and name in ("enumerate", "zip")) or (call.name == "items" and not call.args):
        return (element_of(source),)
    if call.name in ("values", "copy") and call.receiver and not name:
        return _gathered(sources.sources(source.at(call.receiver)), ANY_KEY if call.name == "values" else key)
    if name:
        return None
    if isinstance(key, int) and 0 <= key < len(fields := attributes.record_fields(source, objects.class_of(source))):
        return attributes.attribute_of((source, fields[key])) or None
    return (calls.yielded(source) or None) if key is ITERATED else None


def _from_pair(source: Ref, element: Element, position: int) -> Sequence[Ref] | None:
    """One position of what `enumerate`, `zip` or `items` yields."""
    call = element.base
    if not isinstance(call, Call):
        return None
    name = callee_name(call)
    if name == "enumerate" and position == 1 and call.args:
        return (element_of(source.at(call.args[0])),)
    if name == "zip" and position >= 0 and (argument := call.argument(position)):
        return (element_of(source.at(argument)),)
    if call.name == "items" and call.receiver and position == 1:
        return _gathered(sources.sources(source.at(call.receiver)), ANY_KEY) or (part_of(source, 1),)
    return (part_of(source, position),) if name == "enumerate" else None


def _initial_entries(source: Ref) -> Iterator[Entry]:
    value = source.value
    if isinstance(value, Collection):
        for index, item in enumerate(value.items):
            key: Hashable = index if value.is_exact else ANY_KEY
            if value.keys:
                key = written.value if isinstance(written := value.keys[index], Const) else ANY_KEY
            yield Entry(key, source.at(item), value)
    elif isinstance(value, Call) and callee_name(value) != "collections.defaultdict":
        yield from _poured(source.at(value.args[0]), value, is_mapping(source)) if value.args else ()
        if is_mapping(source):
            yield from (Entry(key, source.at(item), value) for key, item in value.keywords.items() if key != "**")


def _poured(other: Ref, where: Value, into_mapping: bool) -> Iterator[Entry]:
    if not into_mapping:
        yield Entry(ANY_KEY, element_of(other), where)
        return
    for source in sources.local_sources(other):
        if is_mapping(source):
            yield from entries(source)
        else:
            yield Entry(ANY_KEY, part_of(element_of(source), 1), where)


def _holders(source: Ref) -> Iterator[Ref]:
    """The reads of the name or attribute that a new container is assigned to."""
    holder = source.value.parent
    if not isinstance(holder, Definition):
        return
    yield from (source.at(read) for read in holder.reads)
    if isinstance(holder, Store) and isinstance(holder.target, Attr) and objects.is_self(holder.target.base):
        owner, receiver = attributes.enclosing_class(holder.function), source.frame and source.frame.receiver
        for read in attributes.self_reads(classes.lineage(owner), holder.target.name) if owner else ():
            if read.function is not holder.function:
                is_bound = receiver and read.function.owner
                yield Ref(read, calls.enter(read.function, None, None, receiver) if is_bound and receiver else None)


def _additions(ref: Ref) -> Iterator[Entry]:
    use = ref.value.parent
    if isinstance(use, Choice) and ref.value is not use.test:
        yield from _additions(ref.at(use))
        return
    step = use.parent if isinstance(use, Read) else None
    if isinstance(use, Item) and use.base is ref.value and isinstance(step, Store) and step.target is use:
        yield Entry(use.index.value if isinstance(use.index, Const) else ANY_KEY, ref.at(step.value), step)
    elif isinstance(use, Attr) and isinstance(step, Call) and step.func is use and step.args:
        if use.name in ("append", "appendleft", "add", "insert", "setdefault"):
            yield Entry(ANY_KEY, ref.at(step.args[-1]), step)
        elif use.name in ("extend", "update"):
            yield from _poured(ref.at(step.args[0]), step, use.name == "update")
