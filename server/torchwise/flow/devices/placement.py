"""The devices that a value may be on, in terms of its own function's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.devices import device_tests, loader_batches, module_moves, result_devices
from torchwise.flow.devices.device import (
    UNKNOWN,
    Device,
    Devices,
    Gpu,
    Where,
    all_cpu,
    following,
    has_cpu,
    off_cpu,
    presumed,
    union,
    without_cpu,
)
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import (
    Attr,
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
    Read,
    Store,
)
from torchwise.flow.resolve import constants, containers, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.names import LAYER_TENSORS, TENSOR_ATTRIBUTES
from torchwise.spec.pytorch.devices import OUTPUT_FIELDS

_NO_DEVICE = frozenset({"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "training"})
_SAME_DEVICE = TENSOR_ATTRIBUTES | LAYER_TENSORS | OUTPUT_FIELDS | {"module"}


@fact(on_cycle=())
def devices(ref: Ref) -> Devices:
    """Every device that a tensor, a Module or the contents of a container may be on."""
    value = ref.value
    if isinstance(value, Const):
        return ()
    if isinstance(value, Param):
        return _parameter(ref, value)
    if isinstance(value, Read):
        found = module_moves.at_read(ref, value)
        return UNKNOWN if has_cpu(found) and loader_batches.may_be_refilled(ref, value) else found
    if isinstance(value, Call):
        return result_devices.of_call(ref, value)
    if isinstance(value, Op):
        return result_devices.of_operator(ref, value)
    if isinstance(value, Collection):
        return union(devices(entry.value) for entry in containers.entries(ref))
    if isinstance(value, Part | Element):
        return _selection(ref, value)
    found = from_upstream(ref)
    if isinstance(value, Store) and has_cpu(found) and _is_module_attribute(value):
        return tuple(each._replace(held_by=ref) if each.is_cpu else each for each in found)
    return found


def as_assigned(ref: Ref, read: Read) -> Devices:
    """The devices of what a read refers to, before any move in place."""
    if None not in read.definitions or not isinstance(read, Attr | Item):
        return from_upstream(ref)
    return _attribute(ref, read) if isinstance(read, Attr) else _selection(ref, read)


def from_upstream(ref: Ref, own: Devices = UNKNOWN) -> Devices:
    """Joins the alternatives one step back. `own` stands for `ref` itself among them."""
    options = [(each, own if each == ref else devices(each)) for each in sources.upstream(ref)]
    if len(options) == 1:
        return options[0][1]
    options = [option for option in options if not _is_passed_by(option[0])] or options
    if fetched := _fetched_from_gpu(options):
        return fetched
    found = union(option[1] for option in options)
    if isinstance(ref.value, Item | Element) and has_cpu(found) and not all_cpu(found):
        return UNKNOWN  # we cannot tell which entry is read
    moved = [each for each, held in options if held and not has_cpu(held)]
    is_stored = any(isinstance(each.value, Store) and each.value.function is not ref.value.function for each in moved)
    if is_stored and (has_cpu(found) or UNKNOWN[0] in found):
        return union([presumed(off_cpu(without_cpu(found))), UNKNOWN])  # we cannot tell which method ran last
    if not has_cpu(found) or _is_brought_back(ref, options):
        return found
    return without_cpu(found) if any(_supersedes(each, ref) for each in moved) else found


def _is_passed_by(option: Ref) -> bool:
    """A condition around it fails, as `x.is_cuda` does for a tensor that is on the CPU."""
    asked = (test for test, outcome in constants.conditions(option.value) if outcome and isinstance(test, Attr))
    on_gpu = (option.at(each.base) for each in asked if each.name == "is_cuda")
    return constants.is_dead(option) or any(all_cpu(devices(each)) for each in on_gpu)


def _is_fetched(held: Devices) -> bool:
    """It was moved to the CPU, and not merely made there."""
    return all_cpu(held) and not any(each.is_default for each in held)


def _fetched_from_gpu(options: Sequence[tuple[Ref, Devices]]) -> Devices:
    """`x.cpu() if x.is_cuda else x`: the branch for a GPU gives the CPU, and in the others it is there already."""
    fetched = [held for _, held in options if _is_fetched(held)]
    others = [option for option, held in options if not all_cpu(held)]
    return union(fetched) if fetched and others and all(map(device_tests.is_off_gpu, others)) else ()


def is_open(ref: Ref) -> bool:
    """It is a parameter that no call has filled."""
    return isinstance(ref.value, Param) and (ref.frame is None or ref.frame.call is None)


def _is_brought_back(joined: Ref, options: Sequence[tuple[Ref, Devices]]) -> bool:
    """The last word is `if ..: x = x.cpu()`, which may undo an earlier move."""
    ordered = sorted(options, key=lambda option: option[0].value.order)
    last = ordered if isinstance(joined.value, Choice) else ordered[-1:]
    fetched = (option for option, held in last if _is_fetched(held))
    return any(each.value.guards() for each in fetched)


def _supersedes(option: Ref, joined: Ref) -> bool:
    """This alternative is the one that a machine with a GPU takes, or it replaces the others by moved copies."""
    value = option.value
    if device_tests.is_under_device_test(option):
        return True
    if isinstance(joined.value, Read) and value in joined.value.carried:
        return False
    origins = (each.origin for each in devices(option) if each.gpu is Gpu.CERTAIN or each.origin == each.subject)
    if any(
        each and isinstance(each.value, Call) and each.value.block is value.block and value.guards() for each in origins
    ):
        return True  # a branch that names CUDA
    source = value.value if isinstance(value, Definition) else value
    parts = (source.base if isinstance(source, Part) else source).walk()
    return any(isinstance(each, Read) and has_cpu(devices(option.at(each))) for each in parts)


def _parameter(ref: Ref, param: Param) -> Devices:
    frame = ref.frame
    if not param.is_receiver:
        return following(Ref(param)) if is_open(ref) else from_upstream(ref)
    if param.function.name == "__init__":
        return UNKNOWN
    if frame and frame.call is None and frame.receiver and isinstance(frame.receiver.value, Call):
        return devices(frame.receiver)  # a method that we entered for what it assigns on this one object
    if frame is None or frame.call is None:
        return following(Ref(param))
    call = frame.call
    if call.name != param.function.name:
        return devices(Ref(call.func, frame.caller))
    if isinstance(call.receiver, Call) and callee_name(call.receiver) == "super":
        return devices(Ref(call.function.body.params[0], frame.caller))
    return devices(Ref(call.receiver, frame.caller)) if call.receiver else UNKNOWN


def _attribute(ref: Ref, read: Attr) -> Devices:
    if read.name in _NO_DEVICE or qualified_name(read):
        return ()
    base = ref.at(read.base)
    is_own = objects.is_self(read.base)
    if not is_own and read.name in _SAME_DEVICE:
        found = devices(base)
        if read.name in LAYER_TENSORS or kinds.is_tensor(base) or not any(map(_is_followed, found)):
            return found
    if not is_own and _is_argument(base):
        return following(ref)
    held = [each for each in sources.upstream(ref) if each != ref]
    if any(map(module_moves.is_registered, held)) and (
        roles.module_class(read.function) if is_own else kinds.is_module(base)
    ):
        return module_moves.of_member(base, held)
    if held and not is_own and module_moves.is_moved_holder(base):
        return UNKNOWN
    return from_upstream(ref) if held or is_own else _of_unseen_attribute(ref, read)


def _of_unseen_attribute(ref: Ref, read: Attr) -> Devices:
    """A part of a library's Module, or a field of a batch."""
    base = ref.at(read.base)
    found = devices(base)
    if all(each.where is Where.UNKNOWN for each in found):
        return UNKNOWN
    if kinds.is_module(base):
        return presumed(off_cpu(module_moves.of_output(base))) or UNKNOWN
    is_field = isinstance(read.base, Name) and not _is_called(read) and not kinds.is_tensor(base)
    return loader_batches.of_field(found) if is_field else UNKNOWN


def _is_called(read: Attr) -> bool:
    return isinstance(read.parent, Call) and read.parent.func is read


def _selection(ref: Ref, value: Item | Part | Element) -> Devices:
    base = ref.at(value.base)
    if isinstance(value, Part) and objects.unwrapped(ref):
        return UNKNOWN
    if container := _registered_container(ref):
        return devices(container)
    if found := loader_batches.of_batch(ref):
        return found
    if _is_argument(base):
        return result_devices.of_selection(ref, devices(base)) if kinds.is_tensor(base) else following(ref)
    if ref not in sources.upstream(ref):
        return from_upstream(ref)
    return from_upstream(ref, result_devices.of_selection(ref, devices(base)))


def _registered_container(selected: Ref) -> Ref | None:
    """`self.layers`, for a layer that is picked from it by index, by a loop or through `zip`."""
    holder = selected.value
    while isinstance(holder, Item | Part | Element):
        holder = holder.base
    is_wrapped = callee_name(holder) in ("zip", "enumerate", "reversed")
    for read in holder.walk() if is_wrapped else [holder]:
        if isinstance(read, Attr) and objects.is_self(read.base) and roles.module_class(read.function):
            container = selected.at(read)
            is_registered = any(
                module_moves.is_registered(each) for each in sources.upstream(container) if each != container
            )
            if is_registered and not is_wrapped:
                return container if kinds.is_module(container) else None
            if is_registered and module_moves.is_registered(selected):
                return container
    return None


def _is_argument(base: Ref) -> bool:
    """It is an open parameter, or an entry of one, and has not been moved."""
    found = sources.local_sources(base) if isinstance(base.value, Read) else ()
    if len(found) != 1 or not is_open(found[0]) or objects.is_self(base.value):
        return False
    return all(map(_is_followed, devices(base)))


def _is_followed(device: Device) -> bool:
    return device.where is Where.FOLLOWS


def _is_module_attribute(store: Store) -> bool:
    target = store.target
    return isinstance(target, Attr) and objects.is_self(target.base) and roles.module_class(store.function) is not None
