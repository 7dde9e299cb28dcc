"""Whether code that follows its arguments will ever be given GPU tensors."""

from __future__ import annotations

from torchwise.flow.devices import device_tests
from torchwise.flow.devices.clashes import Clash
from torchwise.flow.devices.device import Device, Devices, Gpu, Where
from torchwise.flow.devices.resolution import resolved
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.values import Attr, Binding, Call, Const, Op, Param, Value
from torchwise.flow.resolve import attributes, callers, classes, kinds, roles

_SETUP_WORDS = ("init", "reset", "build", "load", "setup", "state_dict", "export", "onnx")


def exposed_in(clash: Clash) -> Device | None:
    """Like `exposed`, unless the other operand shows signs of being on the CPU too."""
    found, maker = clash.elsewhere, clash.cpu.origin
    is_alike = any(
        each.is_cpu and each.origin and maker and each.origin.value is maker.value for each in resolved(found)
    )
    is_wrapped = clash.calls_other and any(each.moves_inputs for each in resolved(found))
    return None if is_alike or is_wrapped or any(map(_is_read_as_array, found)) else exposed(found)


def exposed(found: Devices) -> Device | None:
    """A device that one of `found` resolves to, if it is a named one or that of a Module at work."""
    passed = resolved(found)
    reached = [each for each in passed if each.where is Where.NAMED or is_module_bound(each)]
    if not reached and all(each.gpu is not Gpu.NO for each in passed):
        reached = [each for each in found if _is_generic_helper(each)]
    return max(reached, key=lambda each: each.gpu, default=None)


def is_module_bound(device: Device) -> bool:
    """It is the device of a Module, or of what that is called with, and the Module may be moved anywhere."""
    if device.where is not Where.FOLLOWS or device.subject is None:
        return False
    function = device.subject.value.function
    cls = roles.module_class(function)
    if cls is None or device_tests.is_cpu_program(cls):
        return False
    if roles.is_on_forward_path(function):
        return True
    if not classes.method(classes.lineage(cls), "forward") and _is_graph_transform(cls):
        return False
    builds_batches = any(method.mentions("collate_fn") for method in cls.methods)
    return not builds_batches and not any(word in function.name for word in _SETUP_WORDS)


def _is_graph_transform(cls: Class) -> bool:
    """With no `forward`, it only borrows the message passing, to prepare samples."""
    return any(base.endswith("MessagePassing") for base in classes.library_bases(cls))


def is_data_code(function: Function) -> bool:
    """It prepares samples, which is done on the CPU."""
    cls = attributes.enclosing_class(function)
    if cls is None or classes.is_module_class(cls):
        return False
    is_dataset = any("Dataset" in base or "DataModule" in base for base in classes.library_bases(cls))
    return is_dataset or classes.method(classes.lineage(cls), "__getitem__") is not None


def _is_generic_helper(device: Device) -> bool:
    """We cannot see what it is given, but its file is written for more than the CPU."""
    if device.subject is None or device.where is not Where.FOLLOWS:
        return False
    function = device.subject.value.function
    if isinstance(binding := device.subject.value.parent, Binding) and kinds.is_module(binding):
        return False  # a dummy input is often sent through a Module before it is moved
    if isinstance(binding, Binding) and all(map(_is_used_as_number, binding.reads)):
        return False
    if function.mentions("numpy") or not function.module.mentioning("device"):
        return False
    if not function.mentions("device") and (function.body.is_generator or function.mentions("backward")):
        return False  # it makes batches or trains, and would speak of a device if it used one
    if function.owner and (roles.module_class(function) or is_data_code(function) or not function.mentions("device")):
        return False
    return not any(each.call and is_data_code(each.call.function) for each in callers.callers(function).frames)


def _is_used_as_number(read: Value) -> bool:
    return isinstance(read.parent, Op) and any(isinstance(each, Const) for each in read.parent.operands)


def _is_read_as_array(device: Device) -> bool:
    """Its function calls `.numpy()` on the argument, so it expects CPU tensors."""
    param = device.subject.value if device.subject else None
    reads = getattr(param.parent, "reads", ()) if isinstance(param, Param) else ()
    return any(
        isinstance(read.parent, Attr) and read.parent.name == "numpy" and isinstance(read.parent.parent, Call)
        for read in reads
    )
