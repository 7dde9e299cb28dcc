"""Whether code that follows its arguments will ever be given GPU tensors."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import nesting
from torchwise.flow.devices import module_history, placement, programs, targets
from torchwise.flow.devices.clashes import Clash
from torchwise.flow.devices.device import Device, Devices, Gpu, Where, all_cpu, has_cpu
from torchwise.flow.devices.resolution import resolved
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.values import Attr, Binding, Call, Collection, Const, Op, Param, Read, Value
from torchwise.flow.resolve import activations, attributes, callers, calls, classes, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.spec.pytorch import devices as table
from torchwise.spec.pytorch.library_results import COMPOSE, is_transform
from torchwise.spec.topics import Topic, suggests


def exposed_in(clash: Clash) -> Device | None:
    """Like `exposed`, unless the other operand shows signs of being on the CPU too."""
    found, maker = clash.elsewhere, clash.cpu.origin
    passed = resolved(found)
    is_alike = any(each.is_cpu and each.origin and maker and each.origin.value is maker.value for each in passed)
    is_wrapped = clash.calls_other and any(each.moves_inputs for each in passed)
    is_read_on_host = any(_is_needed_on_host(read) for each in (*found, *passed) for read in _reads_of_argument(each))
    return None if is_alike or is_wrapped or is_read_on_host else exposed(found)


def exposed(found: Devices) -> Device | None:
    """A device that one of `found` resolves to, if it is a named one or that of a Module at work."""
    passed = resolved(found)
    reached = [each for each in passed if each.where is Where.NAMED or _is_module_bound(each)]
    if not reached and all(each.gpu is not Gpu.NO for each in passed):
        reached = [each for each in found if _is_generic_helper(each)]
        reached += (each for device in found for each in chosen_by_constructor(device) if not has_cpu(passed))
    return max(reached, key=lambda each: each.gpu, default=None)


def chosen_by_constructor(device: Device) -> Devices:
    """For the device of `self`: the GPU to which its class moves each new instance."""
    subject = device.subject.value if device.subject and device.where is Where.FOLLOWS else None
    cls = roles.module_class(subject.function) if isinstance(subject, Param) and subject.is_receiver else None
    moves = module_history.moves_when_built(cls) if cls else ()
    if subject is None or not moves or exports(subject.function):
        return ()
    sites = (site.value.function for context in nesting.contexts(subject) for site in nesting.sites(context))
    if any(each.name == "__init__" and each.owner for each in sites):
        return ()  # it may run before the move
    chosen = (each for move in moves for each in targets.destination(Ref(move)) or ())
    return tuple(each for each in chosen if each.where is Where.NAMED and each.gpu >= Gpu.POSSIBLE)


def is_data_code(function: Function) -> bool:
    """It prepares samples, which is done on the CPU."""
    cls = attributes.enclosing_class(function)
    if cls is None:
        return False
    if classes.is_module_class(cls):
        return not roles.is_on_forward_path(function) and any(each.mentions("collate_fn") for each in cls.methods)
    is_dataset = any(map(table.is_data_base, classes.library_bases(cls)))
    return is_dataset or classes.method(classes.lineage(cls), "__getitem__") is not None


@remembered(on_cycle=False, in_any_run=True)
def _is_sample_transform(cls: Class) -> bool:
    """It is only ever built as one in a list of a dataset's transforms."""
    lists = [each.value.parent for each in activations.instances(cls)] if is_mentioned(COMPOSE) else []
    beside = ((*each.items, each.parent or each) if isinstance(each, Collection) else () for each in lists)
    return bool(lists) and all(any(map(is_transform, map(callee_name, each))) for each in beside)


def _is_module_bound(device: Device) -> bool:
    """It is the device of a Module, or of what that is called with, and the Module may be moved anywhere."""
    if device.where is not Where.FOLLOWS or device.subject is None:
        return False
    function = device.subject.value.function
    cls = roles.module_class(function)
    if cls is None or programs.is_cpu_program(cls) or _is_sample_transform(cls):
        return False
    if roles.is_on_forward_path(function):
        return not _is_kept_on_host(device.subject.value)
    has_forward = classes.method(classes.lineage(cls), "forward") is not None
    is_step = not has_forward and any(map(table.is_transform_base, classes.library_bases(cls)))
    return not (is_step or is_data_code(function) or _sets_up(function))


@remembered(on_cycle=False, in_any_run=True)
def _sets_up(function: Function) -> bool:
    """It builds, fills, loads or exports its Module, which is commonly done before the Module is moved."""
    if function.name in table.SETUP_METHODS or suggests(function.name, Topic.LOADING) or exports(function):
        return True
    sites = [frame.call.function for frame in callers.callers(function).frames if frame.call]
    if sites:
        return all(roles.module_class(each) and _sets_up(each) for each in sites)
    is_at_work = function.mentions("backward") or suggests(function.name, Topic.EVALUATION)
    return not (is_at_work or any(each.value for each in function.body.returns))


def exports(function: Function) -> bool:
    """It traces its Module, itself or through a helper. A `forward` only asks whether it is being traced."""
    if roles.is_on_forward_path(function):
        return False
    handing = [call for call in function.body.calls if any(map(objects.is_self, call.arguments))]
    helpers = (frame.function for call in handing for frame in calls.helpers_called(Ref(call)))
    is_traced = any(call.name in table.EXPORTERS for call in handing)
    return is_traced or function.mentions("onnx") or any(each.mentions("onnx") for each in helpers)


def _is_kept_on_host(param: Value) -> bool:
    """Every call that we know gives it a CPU tensor, and not just for a demonstration."""
    frames = activations.activations(param.function) if isinstance(param, Param) else ()
    return isinstance(param, Param) and bool(frames) and all(_gives_host_tensor(param, each) for each in frames)


def _gives_host_tensor(param: Param, frame: Frame) -> bool:
    if frame.call is None:
        return False
    if is_data_code(frame.call.function):
        return True
    given = resolved(placement.devices(Ref(param, frame))) if calls.argument_for(param, frame) else ()
    others = (each for other in param.function.body.params for each in resolved(placement.devices(Ref(other, frame))))
    is_meant = not all(each.is_default for each in given) or any(each.where is Where.NAMED for each in others)
    return all_cpu(given) and is_meant


def _is_generic_helper(device: Device) -> bool:
    """We cannot see what it is given, but its file is written for more than the CPU."""
    subject = device.subject.value if device.subject and device.where is Where.FOLLOWS else None
    if subject is None or isinstance(subject, Attr):
        return False
    function = subject.function
    if isinstance(binding := subject.parent, Binding) and kinds.is_module(binding):
        return False  # a dummy input is often sent through a Module before it is moved
    if isinstance(binding, Binding) and all(map(_is_used_as_number, binding.reads)):
        return False
    if function.mentions("numpy") or not function.module.mentioning("device") or function.name == "<lambda>":
        return False
    if not function.mentions("device") and (
        function.owner or function.body.is_generator or function.mentions("backward")
    ):
        return False  # it keeps state, makes batches or trains, and would speak of a device if it used one
    if roles.module_class(function) or is_data_code(function):
        return False
    known = callers.callers(function)
    is_handed_on = known.escapes and not function.body.decorators  # its arguments are picked by other code
    return not is_handed_on and not any(each.call and is_data_code(each.call.function) for each in known.frames)


def _is_used_as_number(read: Value) -> bool:
    return isinstance(read.parent, Op) and any(isinstance(each, Const) for each in read.parent.operands)


def _reads_of_argument(device: Device) -> Iterator[Read]:
    param = device.subject.value if device.subject else None
    if isinstance(param, Param) and not param.is_receiver and isinstance(param.parent, Binding):
        yield from param.parent.reads


def _is_needed_on_host(read: Read) -> bool:
    """It goes where only a CPU tensor can, or its function fetches it to the device of another."""
    use = read.parent
    if isinstance(use, Call):
        position = table.HOST_LENGTHS.get(callee_name(use))
        return position is not None and read is use.argument(position, "lengths")
    call = use.parent if isinstance(use, Attr) else None
    if not isinstance(call, Call) or call.func is not use:
        return False
    moved = targets.destination(call) if targets.is_move(call) else None
    followed = (each.subject.value for each in moved or () if each.where is Where.FOLLOWS and each.subject)
    return call.name == "numpy" or any(each.parent not in read.definitions for each in followed)
