"""Where a value goes: through names, attributes, containers, arguments and returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Frame, Ref, as_ref, current, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Choice,
    Collection,
    Const,
    Definition,
    Element,
    Item,
    Name,
    Op,
    Param,
    Part,
    Return,
    Store,
    Value,
)
from torchwise.flow.resolve import attributes, callers, calls, classes, kinds, objects, sources
from torchwise.flow.resolve.containers import ANY_KEY, ITERATION_WRAPPERS, is_slice
from torchwise.flow.resolve.names import callee_name, outer_definitions, resolve
from torchwise.spec.tables.operations import TENSOR_METHODS

#: The keys under which a value lies in nested containers, outermost last.
Wrapping = tuple[Hashable, ...]

_ADDERS = frozenset({"append", "appendleft", "add", "insert", "setdefault"})


@dataclass(frozen=True)
class Use:
    """`consumer` takes `ref`, which is the value itself or, with a `wrapping`, a container that holds it."""

    ref: Ref
    consumer: Value
    wrapping: Wrapping = ()

    @property
    def method_call(self) -> Call | None:
        """The call, if this use is `value.method(...)`."""
        call = self.consumer.parent
        return (
            call if isinstance(self.consumer, Attr) and isinstance(call, Call) and call.func is self.consumer else None
        )

    @property
    def passed_to(self) -> Call | None:
        """The call, if this use is an argument of code that is not the project's."""
        consumer = self.consumer
        return consumer if isinstance(consumer, Call) and consumer.func is not self.ref.value else None


@dataclass
class Uses:
    #: Operators, attribute reads, subscripts, conditions, and calls of code that is not the project's.
    uses: list[Use] = field(default_factory=list)
    #: Returns and stores after which we lose sight of the value.
    escapes: list[Ref] = field(default_factory=list)
    #: The assignments, containers, returns and calls that hand the same object on.
    passages: list[Use] = field(default_factory=list)


def follow(
    start: Value | Ref,
    through: Callable[[Use], Iterable[Ref]] = lambda _: (),
    *,
    until: Callable[[], bool] = lambda: False,
    under: Wrapping = (),
) -> Uses:
    """Every use of a value, nearest first. `through` names the results of a use that are to be followed too.

    With `under`, the value is what `start` holds under those keys.
    """
    found = Uses()
    pending: list[tuple[Ref, Wrapping]] = [(as_ref(start), under)]
    seen = set(pending)
    for ref, wrapping in pending:
        if until():
            break
        current().spend()
        later: list[tuple[Ref, Wrapping]] = []
        for consumer in consumers(ref.value):
            use = Use(ref, consumer, wrapping)
            onward = _onward(use, found)
            if onward is None:
                found.uses.append(use)
                onward = [(each, ()) for each in through(use)]
            else:
                found.passages.append(use)
            later += onward
        for each in later:
            if each not in seen and not _is_wrapped_again(*each, seen):
                seen.add(each)
                pending.append(each)
    return found


def _is_wrapped_again(ref: Ref, wrapping: Wrapping, seen: set[tuple[Ref, Wrapping]]) -> bool:
    """A loop that wraps a value anew on each turn would never settle."""
    return any((ref, wrapping[:depth]) in seen for depth in range(len(wrapping) - 1))


def held_in(container: Ref) -> list[Ref]:
    """The reads of a tensor or container under every name that it has."""
    return [read for read, _ in _held_by(container, (), Uses())]


def consumers(value: Value) -> list[Value]:
    """What takes the value directly: its parent, and the other targets of an unpacking or a chained assignment."""
    parent = value.parent
    if not isinstance(parent, Part | Definition):
        return [parent] if parent else []
    if isinstance(parent, Store) and parent.target is value:
        return []
    return [each for each in value.statement.values if value is _taken(each)]


def reads_of(definition: Ref) -> list[Ref]:
    """The reads that an assignment reaches: in its function, in closures, in other methods, in a global's users."""
    step = definition.value
    assert isinstance(step, Definition)
    found = [definition.at(read) for read in step.reads]
    function = step.function
    if isinstance(step, Binding):
        is_global = function.is_module_level or step.name in function.body.shared_names
        roots = function.module.mentioning(step.name) if is_global else [function]
        for inner in (inner for root in roots for inner in root.with_nested() if inner is not function):
            free = (
                read for read in inner.body.reads_of(step.name) if isinstance(read, Name) and None in read.definitions
            )
            found += [Ref(read) for read in free if inner.is_module_level or step in outer_definitions(read)]
    elif isinstance(step, Store) and isinstance(step.target, Attr) and objects.is_self(step.target.base):
        owner = attributes.enclosing_class(function)
        family = [*classes.lineage(owner), *first(Budget.ALTERNATIVES, classes.subclasses(owner))] if owner else []
        reads = attributes.self_reads(family, step.target.name)
        found += [Ref(read) for read in reads if None in read.definitions and read not in step.reads]
    return found


def _taken(value: Value) -> Value | None:
    return value.base if isinstance(value, Part) else value.value if isinstance(value, Definition) else None


_Onward = list[tuple[Ref, Wrapping]]


def _onward(use: Use, found: Uses) -> _Onward | None:
    """Where the same object goes next. None if the use is one to report."""
    ref, consumer, wrapping = use.ref, use.consumer, use.wrapping
    if isinstance(consumer, Definition):
        return _assigned(use, consumer, found)
    if isinstance(consumer, Return):
        return _returned(use, consumer, found)
    if isinstance(consumer, Choice):
        return [(ref.at(consumer), wrapping)]
    if isinstance(consumer, Collection):
        return [(ref.at(consumer), (*wrapping, _key_in(consumer, ref.value)))]
    if isinstance(consumer, Call) and consumer.func is not ref.value:
        return _passed(use, consumer, found)
    return _unwrapped(use) if wrapping else None


def _key_in(collection: Collection, item: Value) -> Hashable:
    if not collection.is_exact or item not in collection.items:
        return ANY_KEY
    index = collection.items.index(item)
    return _key(collection.keys[index]) if collection.keys else index


def _key(index: Value) -> Hashable:
    return index.value if isinstance(index, Const) else ANY_KEY


def _assigned(use: Use, step: Definition, found: Uses) -> _Onward:
    onward = [(read, use.wrapping) for read in _all_reads(use.ref.at(step))]
    if isinstance(step, Store):
        target = step.target
        if isinstance(target, Item):
            onward += _held_by(use.ref.at(target.base), (*use.wrapping, _key(target.index)), found)
        elif not objects.is_self(target.base) or not onward:
            found.escapes.append(use.ref.at(step))
    return onward


def _all_reads(definition: Ref) -> list[Ref]:
    """With `reads_of`, the reads of an attribute from outside its class: `policy.rewards` for `self.rewards`."""
    step, found = definition.value, reads_of(definition)
    if not (isinstance(step, Store) and isinstance(step.target, Attr) and objects.is_self(step.target.base)):
        return found
    owner = attributes.enclosing_class(step.function)
    return [*found, *map(Ref, _outside_reads((owner, step.target.name)))] if owner else found


@remembered(on_cycle=())
def _outside_reads(subject: tuple[Class, str]) -> Sequence[Attr]:
    """Those in the class's own file, and in the file that is being checked."""
    owner, name = subject
    modules = dict.fromkeys([owner.module, current().home])
    return [
        read for module in modules for read in _reads_on_others(module.code, name) if _may_be_instance(read.base, owner)
    ]


@shared(on_cycle=())
def _reads_on_others(code: Function, name: str) -> Sequence[Attr]:
    """Each `something.name` in a file, other than `self.name` and a tensor's method, such as `mask.sum()`."""
    functions = (inner for root in code.module.mentioning(name) for inner in root.with_nested())
    reads = (read for function in functions for read in function.body.reads_of(name))
    if name in TENSOR_METHODS:
        reads = (read for read in reads if not (isinstance(read.parent, Call) and read.parent.func is read))
    return [read for read in reads if isinstance(read, Attr) and not objects.is_self(read.base)]


def _may_be_instance(value: Value, cls: Class) -> bool:
    if resolve(value) is not None:
        return False
    known = objects.classes_of(value)
    if known:
        return any(cls in classes.lineage(each) for each in known)
    return not all(isinstance(each.value, Call | Op | Const) for each in objects.objects(value))


def _held_by(container: Ref, wrapping: Wrapping, found: Uses) -> _Onward:
    """The reads of a container that the value has just been put into."""
    value = container.value
    if isinstance(value, Item):
        return _held_by(container.at(value.base), (*wrapping, _key(value.index)), found)
    if isinstance(value, Call) and value.name in ("setdefault", "get") and value.receiver and value.args:
        return _held_by(container.at(value.receiver), (*wrapping, _key(value.args[0])), found)
    holders = [each for each in sources.trail(container) if isinstance(each.value, Definition)]
    made = [each.value for each in sources.sources(container)]
    is_own = all(isinstance(each, Collection | Call | Op | Const) for each in made)
    if not is_own and (any(isinstance(each, Param | Attr) for each in made) or not kinds.is_tensor(container)):
        found.escapes.append(container)
    return [(read, wrapping) for holder in holders for read in _all_reads(holder)]


def _returned(use: Use, step: Return, found: Uses) -> _Onward:
    wrapping = (*use.wrapping, ANY_KEY) if step.is_yield else use.wrapping
    frame = use.ref.frame
    if frame and frame.call:
        return [(Ref(frame.call, frame.caller), wrapping)]
    known = callers.callers(step.function)
    if not (known.frames and known.is_complete):
        found.escapes.append(use.ref.at(step))
    sites = [Ref(each.call, each.caller) for each in known.frames if each.call]
    return [(site, wrapping) for site in (*sites, *map(Ref, known.possible))]


def _passed(use: Use, call: Call, found: Uses) -> _Onward | None:
    ref, wrapping = use.ref, use.wrapping
    name = callee_name(call)
    if wrapping and (name in ITERATION_WRAPPERS or name in ("dict", "next")) and ref.value is call.argument(0):
        return [(ref.at(call), wrapping[:-1] if name == "next" else wrapping)]
    if wrapping and name in ("enumerate", "zip") and ref.value in call.args:
        position = call.args.index(ref.value) + (name == "enumerate")
        return [(ref.at(call), (*wrapping[:-1], position, ANY_KEY))]
    if name == "dict":
        return [(ref.at(call), (*wrapping, key)) for key, value in call.keywords.items() if value is ref.value]
    if frames := calls.callees(ref.at(call)):
        params = [(_receiving(ref.value, frame), frame) for frame in frames]
        if all(param and not frame.function.body.is_broken for param, frame in params):
            return [
                (Ref(param, frame), (*wrapping, ANY_KEY) if param.star else wrapping)
                for param, frame in params
                if param
            ]
    elif call.receiver and not name and _is_container(ref.at(call.receiver), call):
        if call.name in _ADDERS:
            return _held_by(ref.at(call.receiver), (*wrapping, ANY_KEY), found)
        if wrapping and call.name in ("extend", "update"):
            return _held_by(ref.at(call.receiver), wrapping, found)
    return None


def _receiving(argument: Value, frame: Frame) -> Param | None:
    """The parameter that takes an argument, which may be `*args`."""
    param = calls.parameter_for(argument, frame)
    if param or not frame.call or frame.call.has_unpacking or argument not in frame.call.args:
        return param
    return next((each for each in frame.function.body.params if each.star == "*"), None)


def _is_container(receiver: Ref, call: Call) -> bool:
    if call.name in ("append", "appendleft", "extend"):
        return True
    return call.name in (*_ADDERS, "update") and any(
        isinstance(each.value, Collection) or callee_name(each) in ("dict", "list", "set", "collections.OrderedDict")
        for each in sources.local_sources(receiver)
    )


def _unwrapped(use: Use) -> _Onward | None:
    ref, consumer, wrapping = use.ref, use.consumer, use.wrapping
    if isinstance(consumer, Element) or (isinstance(consumer, Item | Part) and consumer.base is ref.value):
        return list(_selected(ref.at(consumer), wrapping))
    if isinstance(consumer, Op) and consumer.operator in ("+", "*", "|"):
        return [(ref.at(consumer), (*wrapping[:-1], ANY_KEY))]
    if call := use.method_call:
        if call.name in ("values", "copy"):
            return [(ref.at(call), (*wrapping[:-1], ANY_KEY) if call.name == "values" else wrapping)]
        if call.name == "items":
            return [(ref.at(call), (*wrapping[:-1], 1, ANY_KEY))]
        if call.name in ("get", "pop", "popleft"):
            is_other = (
                call.args and ANY_KEY not in (wrapping[-1], _key(call.args[0])) and _key(call.args[0]) != wrapping[-1]
            )
            return [] if is_other and isinstance(wrapping[-1], str) else [(ref.at(call), wrapping[:-1])]
        if call.name in (*_ADDERS, "extend", "update", "keys", "clear"):
            return []
    return None


def _selected(ref: Ref, wrapping: Wrapping) -> Iterator[tuple[Ref, Wrapping]]:
    value, key = ref.value, wrapping[-1]
    if (isinstance(value, Item) and is_slice(value.index)) or (isinstance(value, Part) and value.index is None):
        yield ref, (*wrapping[:-1], ANY_KEY)
        return
    wanted = _key(value.index) if isinstance(value, Item) else value.index if isinstance(value, Part) else ANY_KEY
    is_from_end = isinstance(wanted, int) and wanted < 0
    if ANY_KEY in (key, wanted) or key == wanted or is_from_end:
        yield ref, wrapping[:-1]
