"""Modules move in place, so their device depends on what has been done to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.control.object_state import Aspect, Change, Reached, Watch
from torchwise.flow.devices import meetings, placement, programs, targets
from torchwise.flow.devices.device import UNKNOWN, Devices, Gpu, Where, all_cpu, has_cpu, named, off_cpu, on_cpu, union
from torchwise.flow.devices.module_history import history
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Element, Item, Name, Part, Read, Store, Value
from torchwise.flow.resolve import attributes, classes, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import MODULE_WRAPPERS, PARALLEL_WRAPPERS, RETURN_THEIR_MODULE
from torchwise.spec.pytorch.devices import MOVES, PLACING_KEYWORDS

_REGISTERED = ("torch.nn.Parameter", "torch.nn.Buffer")


def at_read(ref: Ref, read: Read) -> Devices:
    """The devices of a name or attribute, after what its own function has done to it in place."""
    move = _last_move(ref, read)
    if move and kinds.is_tensor(ref):
        # The result was dropped, and that is the cause of whatever follows.
        stayed = placement.as_assigned(ref, read)
        return on_cpu(move) if all_cpu(stayed) else stayed
    found = _keeping_wrapper(targets.destination(move) or UNKNOWN, ref) if move else placement.as_assigned(ref, read)
    if move:
        is_in_doubt = has_cpu(found) and bool(conditions.extra_guards(move, ref) or not kinds.is_module(ref))
    else:
        is_in_doubt = _may_be_early(ref, read, found)
    # Only a call uses the Module at once. What is handed on may be moved before it is used.
    is_called = isinstance(read.parent, Call) and read.parent.func is read
    if is_called and (is_in_doubt or _gains_layer(read)) and kinds.is_module(ref):
        return _settled(last_placed(ref))
    return UNKNOWN if is_in_doubt else found


def last_placed(module: Ref) -> Reached[Devices]:
    """Exact, but it searches the whole program. `at_read` asks only where the order of moves is in doubt."""
    return Watch(_PLACE, module).last(module)


def of_new_module(ref: Ref) -> Devices:
    """Where a Module is once the program has set it up."""
    call = ref.value
    assert isinstance(call, Call)
    if callee_name(call) in MODULE_WRAPPERS:
        return _wrapped(ref, call)
    if any(_is_set_up(each.value.function) for each in nesting.sites(ref)):
        return UNKNOWN  # it goes where its Module goes, which `of_member` says where it is read
    return _after_history(ref) or _as_built(ref) or UNKNOWN


def of_copied_module(ref: Ref, original: Ref) -> Devices:
    found = _after_history(ref) or placement.devices(original)
    return UNKNOWN if has_cpu(found) and _is_set_up(ref.value.function) else found


def after_move(ref: Ref, receiver: Ref, found: Devices) -> Devices:
    """The result of a move to another device than the CPU."""
    if not any(isinstance(each.value, Call) and kinds.is_module(each) for each in sources.local_sources(receiver)):
        return found
    later = [move for move in history(ref).moves if move.value.function is not ref.value.function]
    is_brought_back = any(has_cpu(targets.destination(move) or ()) for move in later)
    return UNKNOWN if is_brought_back else _keeping_wrapper(found, receiver)


def of_member(owner: Ref, held: Sequence[Ref]) -> Devices:
    """A layer, parameter or buffer goes where its Module goes. Until then it stays where it was put."""
    found = of_output(owner)
    makers = (source.value for each in held for source in sources.local_sources(each))
    return UNKNOWN if any(each.is_default for each in found) and any(map(targets.places, makers)) else found


def of_output(module: Ref) -> Devices:
    return tuple(each._replace(moves_inputs=False) for each in placement.devices(module))


def is_moved_holder(ref: Ref) -> bool:
    """It is no Module, and its own `to()` or `cpu()` has been called, which may have replaced its fields."""
    read = ref.value
    return isinstance(read, Read) and bool(_moves_before(read)) and not kinds.is_module(ref)


@fact(on_cycle=False, in_any_run=True)
def is_registered(held: Ref) -> bool:
    """Assigned to an attribute of a Module, this moves with the Module."""
    calls = (each.value for each in objects.objects(held) if isinstance(each.value, Call))
    is_weight = any(each.name == "register_buffer" or callee_name(each) in _REGISTERED for each in calls)
    return is_weight or kinds.is_module(held)


def _placing(step: Ref) -> Iterator[Change[Devices]]:
    value = step.value
    if isinstance(value, Call) and value.receiver and targets.is_move(value):
        if not value.is_discarded and _is_batch(step.at(value.receiver)):
            return
        if (found := targets.destination(step)) is not None:
            yield Change(None if found == UNKNOWN else found, step.at(value.receiver))
    elif isinstance(value, Store) and _adds_layer(value):
        yield Change(_as_built(step.at(value.value)), step.at(_root(value.target)))


def _is_batch(moved: Ref) -> bool:
    """A loop has handed it out, and nothing shows a Module."""
    is_item = all(isinstance(each.value, Element | Part) for each in sources.local_sources(moved))
    return is_item and not kinds.is_module(moved)


def _as_built(maker: Ref) -> Devices | None:
    call = maker.value
    assert isinstance(call, Call)
    if not PLACING_KEYWORDS.isdisjoint(call.keywords) and (callee_name(call) or "**" not in call.keywords):
        return None
    if cls := objects.class_of(maker):
        is_managed = any(
            not each.startswith(("torch.", "abc.", "typing.", "object")) for each in classes.library_bases(cls)
        )
        if is_managed or any(targets.may_place(frame.function) for frame in attributes.construction(maker)):
            return None
    elif "device" in call.keywords:
        return targets.target(maker.at(call.keywords["device"]), maker)
    elif kind_made_by(callee_name(call)) is not Kind.MODULE or call.name == "load" or targets.places(call):
        return None
    is_given_placed = any(map(_is_placed_part, map(maker.at, call.arguments)))
    return None if is_given_placed or programs.default_may_differ(maker) else on_cpu(maker, is_default=True)


def _is_placed_part(argument: Ref) -> bool:
    """A Module, or a tensor that may become a weight, which is elsewhere already."""
    found = off_cpu(placement.devices(argument))
    return any(each.where is Where.NAMED for each in found) or bool(found and kinds.is_module(argument))


_PLACE = Aspect(_placing, words=MOVES, initial=_as_built)


def _settled(reached: Reached[Devices]) -> Devices:
    """A move to a GPU under a condition has happened."""
    if not reached.certainty:
        return UNKNOWN
    states = [each.state for each in reached.settings if each.state]
    chosen = [state for state in states if not any(each.is_default for each in state)]
    found = union(chosen or states)
    return UNKNOWN if has_cpu(found) and (reached.is_open or not all_cpu(found)) else found


def _after_history(module: Ref) -> Devices:
    """Empty if nothing can have moved it."""
    past = history(module)
    if found := union(targets.destination(move) or () for move in past.moves):
        return found if all_cpu(found) or not has_cpu(found) else UNKNOWN
    return () if past.is_complete else UNKNOWN


def _is_set_up(function: Function) -> bool:
    return roles.module_class(function) is not None and not roles.is_on_forward_path(function)


def _wrapped(ref: Ref, call: Call) -> Devices:
    name, inner = callee_name(call), call.argument(0, "module")
    found = placement.devices(ref.at(inner)) if inner else UNKNOWN
    if name == "torch.compile":
        return found
    placed = off_cpu(found) or (named(ref, ref, Gpu.POSSIBLE) if name == "torch.nn.DataParallel" else UNKNOWN)
    return tuple(each._replace(moves_inputs=True) for each in placed)


def _keeping_wrapper(found: Devices, module: Ref) -> Devices:
    made = sources.sources(module)
    built = filter(objects.class_of, made)
    parts = (each.at(given) for each in built for given in getattr(each.value, "arguments", ()))
    held = chain(made, (each for part in parts for each in sources.local_sources(part)))
    is_parallel = any(callee_name(_unchained(each.value)) in PARALLEL_WRAPPERS for each in held)
    return tuple(each._replace(moves_inputs=True) for each in found) if is_parallel else found


def _unchained(value: Value) -> Value:
    """`net`, for `net.eval().cuda()`."""
    while isinstance(value, Call) and value.name in RETURN_THEIR_MODULE and value.receiver:
        value = value.receiver
    return value


def _moves_before(read: Read) -> list[Call]:
    """Those of the place that is read, since it was assigned."""
    assigned = max((each.order for each in read.definitions if each), default=0)
    calls = read.function.body.calls_in(range(assigned, read.order)) if read.path else ()
    return [each for each in calls if each.name in MOVES and getattr(_unchained(each), "path", None) == read.path]


def _last_move(ref: Ref, read: Read) -> Ref | None:
    """The last move of this name since it was assigned, if that can have acted in place."""
    for call in reversed(_moves_before(read)):
        if _is_statement(call) or kinds.is_module(ref):
            move = ref.at(call)
            is_passed_by = constants.is_dead(move) or conditions.exclude_each_other(call, read)
            if not is_passed_by and targets.destination(move) is not None:
                return move
    return None


def _is_statement(call: Call) -> bool:
    """It is a link in a chain of conversions whose result is dropped."""
    return any(each.is_discarded and _unchained(each) is _unchained(call) for each in call.statement.values)


def _may_be_early(ref: Ref, read: Read, found: Devices) -> bool:
    """Its own function has built it, and the move that we know of may come only later."""
    is_new = isinstance(read, Name) and all(each and isinstance(each.value, Call) for each in read.definitions)
    origins = (each.origin for each in found if each.is_elsewhere and each.origin) if is_new else ()
    moves = (each for each in origins if isinstance(each.value, Call) and targets.is_move(each.value))
    return not read.carried and any(not timeline.is_before(each, ref) and kinds.is_module(ref) for each in moves)


def _gains_layer(read: Read) -> bool:
    """It is read after `model.fc = nn.Linear(..)`."""
    if not isinstance(read, Name):
        return False
    since = max((each.order for each in (*read.definitions, *_moves_before(read)) if each), default=read.order)
    stores = read.function.body.stores_in(range(since, read.order))
    return any(getattr(_root(each.target), "name", "") == read.name and _adds_layer(each) for each in stores)


def _adds_layer(store: Store) -> bool:
    is_outside = not objects.is_self(_root(store.target))
    return is_outside and bool(callee_name(store.value)) and meetings.has_weights(store.value)


def _root(place: Value) -> Value:
    return _root(place.base) if isinstance(place, Attr | Item) else place
