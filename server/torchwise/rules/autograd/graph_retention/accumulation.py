"""Steps that add a value to a total or a collection, and whether the total outlives the value's graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd.fate import Fate, fate
from torchwise.flow.autograd.grad_mode import Mode, local_grad_mode
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.control import nesting
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Collection,
    Definition,
    Element,
    Item,
    Loop,
    Name,
    Op,
    Param,
    Read,
    Store,
    Value,
)
from torchwise.flow.models.model_calls import called_module, may_be_model_call, model_call_of
from torchwise.flow.resolve import calls, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, outer_definitions
from torchwise.flow.training import events
from torchwise.spec.pytorch.autograd import DIFFERENTIABLE_OPERATORS, LIBRARY_METERS

_APPENDING = frozenset({"append", "appendleft", "extend", "insert"})
_JOINING = frozenset({"torch.cat", "torch.concat", "torch.vstack", "torch.hstack"})


class Accumulation(NamedTuple):
    step: Value
    holder: Value
    added: Value
    #: For a call of a meter or a helper: the step inside it that does the adding, and what that adds.
    inner: Ref | None = None
    inner_added: Ref | None = None


class Retention(NamedTuple):
    accumulation: Accumulation
    #: The forward pass, the leaf or the loss that the graph comes from.
    origin: Ref
    #: The backward pass that frees the graph's saved tensors, if one does.
    backward: Ref | None
    #: Of the total.
    fate: Fate


@remembered(on_cycle=None)
def retention(step: Call | Definition) -> Retention | None:
    """The step adds an attached tensor to something that outlives its iteration, and that is never differentiated."""
    if step.function.name == "__init__" or step.function.body_of:
        return None
    if not _may_meet_graph(step.function):
        return None
    for each in [*_accumulations(step), *_delegations(step)]:
        loops = [loop for loop in step.loops() if _outlives(each, loop)]
        may_pile_up = (loops and any(map(may_be_model_call, loops[-1].contents()))) or _is_lasting(each)
        if may_pile_up and (found := _retained(each, loops)):
            return None if _follows_another(each) else found
    return None


@remembered(on_cycle=True)
def _may_meet_graph(function: Function) -> bool:
    """It may run a model or a backward pass. What a forward pass collects is for its caller to differentiate."""
    if function.name == "forward" or roles.is_on_forward_path(function):
        return False
    return any(map(may_be_model_call, function.body.calls))


def _follows_another(accumulation: Accumulation) -> bool:
    """What it adds is a total that already keeps graphs, such as an epoch's loss."""
    pending = [Ref(accumulation.added)]
    for ref in pending:
        for each in sources.trail(ref, into_callers=False):
            step = each.value
            if isinstance(step, Definition) and any(_accumulations(step)) and retention(step):
                return True
            parts = step.operands if isinstance(step, Op) else step.items if isinstance(step, Collection) else ()
            pending += [part for part in map(each.at, parts) if part not in pending]
    return False


def _accumulations(step: Value) -> Iterator[Accumulation]:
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
    terms = list(_terms(value))
    holder = next((each for each in terms if _reads_target(each, target)), None) if len(terms) > 1 else None
    if holder:
        yield from (Accumulation(step, holder, each) for each in terms if not _mentions(each, holder))
    elif isinstance(step, Store) and isinstance(step.target, Item) and step.loops():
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


def _delegations(step: Value) -> Iterator[Accumulation]:
    """`meter.update(loss)` and `record(history, loss)`."""
    if not (isinstance(step, Call) and step.is_discarded and step.arguments) or callee_name(step):
        return
    if not (step.loops() or step.function.mentions("backward")):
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
    found = (each for step in steps for each in _accumulations(step))
    return [each for each in found if not _is_keyed(each) and (_is_lasting(each) or _parameter_of(each.holder))]


def _outer_holder(holder: Value, frame: Frame, call: Call) -> Value | None:
    param = _parameter_of(holder)
    if param is None:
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


def _outlives(accumulation: Accumulation, loop: Loop) -> bool:
    """No turn of the loop starts with a new holder, and each adds to it instead of overwriting the same keys."""
    for read in _chain(accumulation.holder):
        if isinstance(read, Read) and all(each and loop.holds(each) for each in read.definitions):
            return False
    if _is_keyed(accumulation) and not _depends_on_turn(accumulation.step, loop):
        return False
    return not _is_emptied(accumulation, [each for each in loop.contents() if each.block is loop])


def _depends_on_turn(step: Value, loop: Loop) -> bool:
    assert isinstance(step, Store)
    assert isinstance(step.target, Item)
    for read in step.target.index.walk():
        for definition in getattr(read, "carried", ()) + getattr(read, "definitions", ()):
            is_set_by_loop = definition and definition.loops()[:1] == [loop]
            if is_set_by_loop and (definition.statement is loop.statement or isinstance(definition.value, Op)):
                return True
    return False


def _is_emptied(accumulation: Accumulation, steps: Sequence[Value]) -> bool:
    path = getattr(accumulation.holder, "path", None)
    return path is not None and any(_empties(step, path) for step in steps if step is not accumulation.step)


def _empties(step: Value, path: str) -> bool:
    if isinstance(step, Call):
        is_clearing = step.name in ("clear", "reset", "pop", "popleft", "zero_")
        return is_clearing and getattr(step.receiver, "path", None) == path
    if not (isinstance(step, Definition) and step.path == path):
        return False
    return not any(getattr(each, "path", None) == path for each in step.value.walk())


def _is_lasting(accumulation: Accumulation) -> bool:
    """The holder is an attribute of `self` or a global, which this call neither makes nor empties."""
    chain, function = _chain(accumulation.holder), accumulation.step.function
    root = chain[-1]
    if function.is_module_level or not isinstance(root, Name) or _is_keyed(accumulation):
        return False
    if not (objects.is_self(root) or (None in root.definitions and outer_definitions(root))):
        return False
    is_made_here = any(isinstance(read, Attr | Item) and None not in read.definitions for read in chain)
    return not is_made_here and not _is_emptied(accumulation, [each for each in function.body.values if not each.block])


def _retained(accumulation: Accumulation, loops: Sequence[Loop]) -> Retention | None:
    step = accumulation.step
    if _is_bounded(accumulation.holder):
        return None
    if _is_copied_without_graph(accumulation):
        return None
    found = graph(accumulation.added)
    if found.state is not State.ATTACHED or found.origin is None:
        return None
    origin = model_call_of(found.origin)
    origin = origin.at(origin.value.function.body.values[origin.value.order])  # a Sequential's call, not its stage's
    site = nesting.sites(origin)[-1].value
    is_given = site.function is not step.function and any(map(_is_from_parameter, accumulation.added.walk()))
    future = fate(accumulation.inner_added or accumulation.added)
    if future.needs_graph or (is_given and not loops) or roles.is_test(step.function):
        return None
    backward = fate(origin).backward
    if backward is None:
        is_repeated = called_module(origin) and any(loop.holds(site) for loop in loops)
        is_known = future.uses and future.is_never_differentiated and not (future.stores and _is_lasting(accumulation))
        is_cause = is_repeated and is_known and not _is_recurrent(accumulation.added)
        return Retention(accumulation, origin, None, future) if is_cause else None
    if _is_lasting(accumulation) or any(_runs_backward(loop, backward) for loop in loops):
        return Retention(accumulation, origin, backward, future)
    return None


def _is_recurrent(added: Value) -> bool:
    """It is the state that the next turn starts from, so its graph lives on whoever else keeps it."""
    made = filter(None, getattr(added, "definitions", ()))
    return any(each in read.carried and read.statement is each.statement for each in made for read in each.reads)


def _is_copied_without_graph(accumulation: Accumulation) -> bool:
    """With autograd off or through `.data`, a sum or a write takes only the numbers. A list still takes the object."""
    holders = _chain(accumulation.holder)
    if any(isinstance(each, Attr) and each.name == "data" and not objects.is_self(each.base) for each in holders):
        return isinstance(accumulation.step, Definition)
    mode = local_grad_mode(accumulation.step)
    if mode is None or mode.mode is Mode.ON or not isinstance(accumulation.step, Definition):
        return False
    return not _is_keyed(accumulation) or kinds.is_tensor(accumulation.holder)


def _runs_backward(loop: Loop, backward: Ref) -> bool:
    return nesting.is_inside(backward, Ref(loop)) or bool(events.events_in(loop, events.Action.BACKWARD))


def _is_from_parameter(value: Value) -> bool:
    found = sources.local_sources(value) if isinstance(value, Name) and not objects.is_self(value) else ()
    return any(isinstance(each.value, Param | Element) for each in found)


def _is_bounded(holder: Value) -> bool:
    """A deque with a `maxlen` lets old entries go."""
    return any("maxlen" in getattr(each.value, "keywords", ()) for each in sources.local_sources(holder))
