"""Steps that add a value to a total or a collection, and how long that total lives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd.grad_mode import Mode, local_grad_mode
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Choice,
    Collection,
    Definition,
    Item,
    Loop,
    Name,
    Op,
    Param,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import calls, constants, containers, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name, outer_definitions
from torchwise.spec.pytorch.autograd import DIFFERENTIABLE_OPERATORS, LIBRARY_METERS, LOSS_HOOKS

_APPENDING = frozenset({"append", "appendleft", "extend", "insert"})
_JOINING = frozenset({"torch.cat", "torch.concat", "torch.vstack", "torch.hstack"})


class Accumulation(NamedTuple):
    step: Value
    holder: Value
    added: Value
    #: For a call of a meter or a helper: the step inside it that does the adding, and what that adds.
    inner: Ref | None = None
    inner_added: Ref | None = None


def accumulations(step: Value) -> Iterator[Accumulation]:
    if isinstance(step, Call):
        if step.name in _APPENDING and step.receiver and step.args and not callee_name(step):
            yield Accumulation(step, step.receiver, step.args[-1])
        return
    if not isinstance(step, Definition):
        return
    value = step.value
    if isinstance(value, Op) and value.in_place:
        if value.operator in ("+", "-"):
            yield Accumulation(step, value.operands[0], value.operands[1])
        return
    target = step.target if isinstance(step, Store) else step
    for option in value.options if isinstance(value, Choice) else [value]:
        terms = list(_terms(option))
        if len(terms) > 1 and (holder := next((each for each in terms if _reads_target(each, target)), None)):
            yield from (Accumulation(step, holder, each) for each in terms if not _mentions(each, holder))
            return
    if isinstance(step, Store) and isinstance(step.target, Item) and step.loops():
        yield Accumulation(step, step.target.base, value)


def _terms(value: Value) -> Iterator[Value]:
    if isinstance(value, Op) and value.operator in DIFFERENTIABLE_OPERATORS:
        parts: Sequence[Value] = value.operands
    elif isinstance(value, Call) and value.args and isinstance(value.args[0], Collection):
        parts = value.args[0].items if callee_name(value) in _JOINING else ()
    else:
        parts = ()
    yield from (each for part in parts for each in _terms(part)) if parts else (value,)


def _reads_target(term: Value, target: Value) -> bool:
    if isinstance(target, Binding):
        return isinstance(term, Name) and term.name == target.name
    if isinstance(term, Call) and term.name == "get" and term.receiver and isinstance(target, Item):
        return constants.is_same_expression(term.receiver, target.base)
    return constants.is_same_expression(term, target)


def _mentions(term: Value, holder: Value) -> bool:
    return any(constants.is_same_expression(each, holder) for each in term.walk())


def delegations(step: Value) -> Iterator[Accumulation]:
    """`meter.update(loss)` and `record(history, loss)`."""
    if not (isinstance(step, Call) and step.is_discarded and step.arguments) or callee_name(step):
        return
    if not (step.loops() or step.function.mentions("backward") or step.function.name in LOSS_HOOKS):
        return
    if step.name == "update" and step.receiver and step.args and _is_library_meter(step.receiver):
        yield Accumulation(step, step.receiver, step.args[0])
    for frame in calls.helpers_called(Ref(step)):
        for inner in _lasting_accumulations(frame.function):
            holder, added = _outer_holder(inner.holder, frame, step), Ref(inner.added, frame)
            if holder and (found := graph(added)).state is State.ATTACHED and not constants.is_dead(added):
                given = (each for each in step.arguments if graph(each).origin == found.origin)
                yield from (Accumulation(step, holder, each, Ref(inner.step, frame), added) for each in given)


def _is_library_meter(receiver: Value) -> bool:
    return any(callee_name(each) in LIBRARY_METERS for each in sources.local_sources(receiver))


@remembered(on_cycle=())
def _lasting_accumulations(function: Function) -> Sequence[Accumulation]:
    steps = (each for each in function.body.values if isinstance(each, Call | Definition))
    found = (each for step in steps for each in accumulations(step))
    return [each for each in found if not _is_keyed(each) and (is_lasting(each) or _parameter_of(each.holder))]


def _outer_holder(holder: Value, frame: Frame, call: Call) -> Value | None:
    param = _parameter_of(holder)
    if param is None or (call.receiver and param.is_receiver and objects.is_self(call.receiver)):
        return call.func
    given = call.receiver if param.is_receiver else getattr(calls.argument_for(param, frame), "value", None)
    return given if given and given.function is call.function else None


def _parameter_of(holder: Value) -> Param | None:
    """The parameter whose object is changed. `total += x` on a parameter itself only rebinds it."""
    root = _root(holder)
    is_rebound = root is holder and not isinstance(holder.parent, Attr)
    given = [each.value for each in root.definitions if each] if isinstance(root, Name) and not is_rebound else []
    return given[0] if len(given) == 1 and isinstance(given[0], Param) else None


def _root(holder: Value) -> Value:
    return _chain(holder)[-1]


def _chain(holder: Value) -> list[Value]:
    """`a.b[k]`, `a.b` and `a`."""
    chain = [holder]
    while isinstance(last := chain[-1], Attr | Item | Call):
        chain.append(last.func if isinstance(last, Call) else last.base)
    return chain


def _is_keyed(accumulation: Accumulation) -> bool:
    step = accumulation.step
    return isinstance(step, Store) and isinstance(step.target, Item) and accumulation.holder is step.target.base


def outlives(accumulation: Accumulation, loop: Loop) -> bool:
    """No turn of the loop starts with a new holder, and each adds to it instead of overwriting the same keys."""
    for read in _chain(accumulation.holder):
        if isinstance(read, Read) and read.path and all(each and loop.holds(each) for each in read.definitions):
            return False
    if _is_keyed(accumulation) and not _depends_on_turn(accumulation.step, loop):
        return False
    return not is_emptied(accumulation, [each for each in loop.contents() if each.block is loop])


def _depends_on_turn(step: Value, loop: Loop) -> bool:
    assert isinstance(step, Store)
    assert isinstance(step.target, Item)
    for read in step.target.index.walk():
        for definition in getattr(read, "carried", ()) + getattr(read, "definitions", ()):
            is_set_by_loop = definition and definition.loops()[:1] == [loop]
            if is_set_by_loop and (definition.statement is loop.statement or isinstance(definition.value, Op)):
                return True
    return False


def is_emptied(accumulation: Accumulation, steps: Sequence[Value]) -> bool:
    path = getattr(accumulation.holder, "path", None)
    return path is not None and any(_empties(step, path) for step in steps if step is not accumulation.step)


def _empties(step: Value, path: str) -> bool:
    if isinstance(step, Call):
        is_clearing = step.name in ("clear", "reset", "pop", "popleft", "zero_")
        return is_clearing and getattr(step.receiver, "path", None) == path
    if not (isinstance(step, Definition) and step.path == path):
        return False
    return not any(getattr(each, "path", None) == path for each in step.value.walk())


def is_lasting(accumulation: Accumulation) -> bool:
    """The holder is an attribute of `self` or a global, which this call neither makes nor empties."""
    chain, function = _chain(accumulation.holder), accumulation.step.function
    root = chain[-1]
    if function.is_module_level or not isinstance(root, Name) or _is_keyed(accumulation):
        return False
    if not (objects.is_self(root) or (None in root.definitions and outer_definitions(root))):
        return False
    is_made_here = any(isinstance(read, Attr | Item) and read.path and None not in read.definitions for read in chain)
    return not is_made_here and not is_emptied(accumulation, [each for each in function.body.values if not each.block])


def is_copied_without_graph(accumulation: Accumulation) -> bool:
    """An array, and a sum or a write with autograd off or through `.data`, take only the numbers. A list does not."""
    if containers.takes_only_numbers(accumulation.inner or Ref(accumulation.step)):
        return True
    holders = _chain(accumulation.holder)
    if any(isinstance(each, Attr) and each.name == "data" and not objects.is_self(each.base) for each in holders):
        return isinstance(accumulation.step, Definition)
    mode = local_grad_mode(accumulation.step)
    if mode is None or mode.mode is Mode.ON or not isinstance(accumulation.step, Definition):
        return False
    return not _is_keyed(accumulation) or kinds.is_tensor(accumulation.holder)


def is_bounded(holder: Value) -> bool:
    """A deque with a `maxlen` lets old entries go."""
    return any("maxlen" in getattr(each.value, "keywords", ()) for each in sources.local_sources(holder))
