"""Modules move in place, so their device depends on what has been done to them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain

from torchwise.flow.devices import device_tests, meetings, placement, targets
from torchwise.flow.devices.device import UNKNOWN, Devices, Gpu, all_cpu, has_cpu, named, off_cpu, on_cpu, union
from torchwise.flow.devices.module_history import history, places
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Branch, Call, Element, Item, Name, Read, Return, Store
from torchwise.flow.resolve import attributes, classes, constants, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.names import MODULE_WRAPPERS, PARALLEL_WRAPPERS, RETURN_THEIR_MODULE
from torchwise.spec.pytorch.devices import MOVES

_REGISTERED = ("torch.nn.Parameter", "torch.nn.Buffer")
_PLACING_KEYWORDS = frozenset(
    {"device_map", "map_location", "quantization_config", "load_in_8bit", "load_in_4bit", "**"}
)


def at_read(ref: Ref, read: Read) -> Devices:
    """The devices of a name or attribute, after what its own function has done to it in place."""
    move = _last_move(ref, read)
    if layer := _layer_added_since(ref, read, move):
        return on_cpu(layer, is_default=True)
    if move:
        return _after_statement(ref, read, move)
    found = placement.as_assigned(ref, read)
    if has_cpu(found) and (_may_be_refilled(read) or _is_handed_on_refilled(ref, read)):
        return UNKNOWN
    is_early = any(each.is_elsewhere and each.origin and _comes_later(each.origin, read) for each in found)
    return UNKNOWN if is_early else found


def of_new_module(ref: Ref) -> Devices:
    """Where a Module is once the program has set it up."""
    call = ref.value
    assert isinstance(call, Call)
    name = callee_name(call)
    if name in MODULE_WRAPPERS:
        return _wrapped(ref, call, name)
    if any(_is_set_up(each.function) for each in device_tests.call_sites(ref)):
        return UNKNOWN  # it goes where its Module goes, which `of_member` says where it is read
    return _after_history(ref) or _as_built(ref, call)


def of_copied_module(ref: Ref, original: Ref) -> Devices:
    found = _after_history(ref) or placement.devices(original)
    return UNKNOWN if has_cpu(found) and _is_set_up(ref.value.function) else found


def _after_history(module: Ref) -> Devices:
    """Empty if nothing can have moved it."""
    past = history(module)
    if found := union(targets.destination(move) or () for move in past.moves):
        return found if all_cpu(found) or not has_cpu(found) else UNKNOWN
    return UNKNOWN if past.is_shared or past.is_split else ()


def after_move(ref: Ref, receiver: Ref, found: Devices) -> Devices:
    """The result of a move to another device than the CPU."""
    if not any(map(_may_build_module, sources.local_sources(receiver))):
        return found
    later = [move for move in history(ref).moves if move.value.function is not ref.value.function]
    if any(has_cpu(targets.destination(move) or ()) for move in later):
        return UNKNOWN
    return _keeping_wrapper(found, receiver)


def of_member(owner: Ref, held: Sequence[Ref]) -> Devices:
    """A layer, parameter or buffer goes where its Module goes. Until then it stays where it was put."""
    found = placement.devices(owner)
    if not any(each.is_default for each in found):
        return tuple(each._replace(moves_inputs=False) for each in found)
    makers = [source for each in held for source in sources.local_sources(each)]
    return UNKNOWN if any(places(each.value) for each in makers) else found


def is_moved_holder(ref: Ref) -> bool:
    """It is no Module, and its own `to()` or `cpu()` has been called, which may have replaced its fields."""
    read = ref.value
    made = _moves_by_path(read.function).get(read.path or "", ()) if isinstance(read, Read) else ()
    return any(each.order < read.order for each in made) and not kinds.is_module(ref)


def of_output(module: Ref) -> Devices:
    return tuple(each._replace(moves_inputs=False) for each in placement.devices(module))


@fact(on_cycle=False)
def is_registered(held: Ref) -> bool:
    """Assigned to an attribute of a Module, this moves with the Module."""
    for each in objects.objects(held):
        value = each.value
        if isinstance(value, Call) and (value.name == "register_buffer" or callee_name(value) in _REGISTERED):
            return True
    return kinds.is_module(held)


def _is_set_up(function: Function) -> bool:
    return roles.module_class(function) is not None and not roles.is_on_forward_path(function)


def _as_built(ref: Ref, call: Call) -> Devices:
    if not _PLACING_KEYWORDS.isdisjoint(call.keywords) and (callee_name(call) or "**" not in call.keywords):
        return UNKNOWN
    if cls := objects.class_of(ref):
        if any(_builds_on_device(frame.function) for frame in attributes.construction(ref)) or _is_managed(cls):
            return UNKNOWN
    elif "device" in call.keywords:
        return targets.target(ref.at(call.keywords["device"]), ref) or UNKNOWN
    elif callee_name(call) == "torch.jit.load" or any(map(places, call.arguments)):
        return UNKNOWN
    given = map(ref.at, call.arguments)
    is_given_placed = any(off_cpu(placement.devices(each)) and kinds.is_module(each) for each in given)
    return UNKNOWN if is_given_placed or device_tests.default_may_differ(ref) else on_cpu(ref, is_default=True)


@remembered(on_cycle=False)
def _builds_on_device(function: Function) -> bool:
    """It builds a layer or a parameter with a device, or hands a device to what it builds, or that does so."""
    for store in function.body.stores:
        if callee_name(store.value) == "torch.nn.Parameter" and places(store.value):
            return True
        part = objects.class_of(store.value)
        constructor = classes.method(classes.lineage(part), "__init__") if part else None
        if constructor and _builds_on_device(constructor):
            return True
        is_given_device = isinstance(store.value, Call) and any(map(device_tests.is_device_test, store.value.arguments))
        if (is_given_device or places(store.value)) and kinds.kind(store.value) in (Kind.MODULE, Kind.UNKNOWN):
            return True
    return any(targets.is_move(call) and call.is_discarded for call in function.body.calls)


def _is_managed(cls: Class) -> bool:
    return any(not base.startswith(("torch.", "abc.", "typing.", "object")) for base in classes.library_bases(cls))


def _wrapped(ref: Ref, call: Call, name: str) -> Devices:
    inner = call.argument(0, "module")
    found = placement.devices(ref.at(inner)) if inner else UNKNOWN
    if name == "torch.compile":
        return found
    placed = off_cpu(found) or (named(ref, ref, Gpu.POSSIBLE) if name == "torch.nn.DataParallel" else UNKNOWN)
    return tuple(each._replace(moves_inputs=True) for each in placed)


def _keeping_wrapper(found: Devices, module: Ref) -> Devices:
    made = sources.sources(module)
    built = filter(objects.class_of, made)
    parts = (each.at(given) for each in built for given in getattr(each.value, "arguments", ()))
    is_parallel = any(map(_is_parallel, chain(made, (each for part in parts for each in sources.local_sources(part)))))
    return tuple(each._replace(moves_inputs=True) for each in found) if is_parallel else found


def _is_parallel(source: Ref) -> bool:
    """A wrapper that scatters its inputs, as in `DataParallel(net)` and `DataParallel(net).cuda()`."""
    call = source.value
    while isinstance(call, Call) and call.name in MOVES and call.receiver:
        call = call.receiver
    return callee_name(call) in PARALLEL_WRAPPERS


def _may_build_module(source: Ref) -> bool:
    return isinstance(source.value, Call) and kinds.is_module(source)


@remembered(on_cycle={})
def _moves_by_path(function: Function) -> dict[str, list[Call]]:
    found: dict[str, list[Call]] = {}
    for call in function.body.calls:
        if call.name in MOVES:
            receiver = call.receiver
            while isinstance(receiver, Call) and receiver.name in RETURN_THEIR_MODULE:
                receiver = receiver.receiver
            if isinstance(receiver, Read) and receiver.path:
                found.setdefault(receiver.path, []).append(call)
    return found


def _last_move(ref: Ref, read: Read) -> Call | None:
    """The last move of this name since it was assigned, if that can have acted in place."""
    assigned = max((each.order for each in read.definitions if each), default=-1)
    for call in reversed(_moves_by_path(read.function).get(read.path or "", ())):
        if assigned < call.order < read.order and not _is_exclusive(call, read):
            acts = _is_statement(call) or kinds.is_module(ref)
            if acts and targets.destination(ref.at(call)) is not None and not constants.is_dead(ref.at(call)):
                return call
    return None


def _layer_added_since(ref: Ref, read: Read, move: Call | None) -> Ref | None:
    """For a call of `model`: a layer that `model.fc = nn.Linear(..)` put in after the model's last move."""
    if not (isinstance(read, Name) and isinstance(read.parent, Call) and read.parent.func is read):
        return None
    since = max((each.order for each in (*read.definitions, move) if each), default=read.order)
    for store in read.function.body.stores:
        is_part = (store.path or "").startswith((f"{read.name}.", f"{read.name}["))
        if is_part and since < store.order < read.order and not store.guards() and not places(store.value):
            layer = ref.at(store.value)
            if callee_name(layer) and meetings.has_weights(layer) and not _may_move_between(store, ref):
                return None if device_tests.default_may_differ(layer) else layer
    return None


def _may_move_between(store: Store, module: Ref) -> bool:
    if any(path.startswith(store.path or "") for path in _moves_by_path(store.function)):
        return True
    pasts = [history(each) for each in objects.objects(module)]
    moved = (move.value for past in pasts for move in past.moves)
    return any(past.is_shared for past in pasts) or any(
        each.function is not store.function or store.order < each.order < module.value.order for each in moved
    )


def _after_statement(ref: Ref, read: Read, move: Call) -> Devices:
    found = targets.destination(ref.at(move)) or UNKNOWN
    if kinds.is_tensor(ref):
        # The result was dropped, and that is the cause of whatever follows.
        stayed = placement.as_assigned(ref, read)
        return on_cpu(ref.at(move)) if all_cpu(stayed) else stayed
    if has_cpu(found):
        is_certain = set(move.guards()) <= set(read.guards()) and kinds.is_module(ref)
        return found if is_certain else UNKNOWN
    return _keeping_wrapper(found, ref)


def _is_statement(call: Call) -> bool:
    while isinstance(call.parent, Attr) and call.parent.name in RETURN_THEIR_MODULE:
        if not isinstance(call.parent.parent, Call):
            break
        call = call.parent.parent
    return call.is_discarded


def _is_exclusive(call: Call, read: Read) -> bool:
    """They stand in the two arms of one `if`."""
    taken = {(guard.test, guard.taken) for guard in read.guards()}
    return any((block.test, not block.taken) in taken for block in call.blocks() if isinstance(block, Branch))


def _comes_later(origin: Ref, read: Read) -> bool:
    """The read's own function makes a move in place only afterwards."""
    move = origin.value
    if not (isinstance(move, Call) and move.name in MOVES) or read.carried or not isinstance(read, Name):
        return False
    is_local = all(read.definitions)
    here = [site for site in device_tests.call_sites(origin) if site.function is read.function]
    return is_local and (any(site.order > read.order for site in here) if here else _is_still_private(read))


def _is_still_private(read: Name) -> bool:
    """Its function has just built the layer, and has handed it to nobody."""
    made = list(filter(None, read.definitions))
    earlier = (other for each in made for other in each.reads if other.order < read.order)
    is_new = all(layers.layer_of(Ref(each.value)) for each in made) and not read.function.is_module_level
    return is_new and all(isinstance(other.parent, Attr) for other in earlier)


def _may_be_refilled(read: Read) -> bool:
    """A batch's entries may have been replaced by moved ones: `batch[key] = ..`, or a helper called for its effect."""
    earlier = (each for definition in read.definitions if definition for each in definition.reads)
    return any(each.order < read.order and _refills(each) and not kinds.is_tensor(each) for each in earlier)


def _is_handed_on_refilled(ref: Ref, read: Read) -> bool:
    """A whole batch is returned or unpacked after `batch["x"] = x`, where `x` need not be on the CPU."""
    if not (isinstance(read.parent, Return | Element) and isinstance(read, Name)) or kinds.is_tensor(ref):
        return False
    entries = (f"{read.name}[", f"{read.name}.")
    stores = (each for each in read.function.body.stores if (each.path or "").startswith(entries))
    return any(not each.is_cpu for store in stores for each in placement.devices(ref.at(store.value)))


def _refills(read: Read) -> bool:
    use = read.parent
    if isinstance(use, Item | Attr):
        return isinstance(step := use.parent, Store) and step.target is use and step.path is None and places(step.value)
    is_effect = isinstance(use, Call) and use.is_discarded and use.func is not read and not callee_name(use)
    return use is not None and is_effect and device_tests.is_device_test(use) and not kinds.is_module(read)
