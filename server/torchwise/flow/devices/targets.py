"""What a device expression names, and where a move such as `.to(..)` sends its receiver."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from torchwise.flow.devices import placement
from torchwise.flow.devices.device import UNKNOWN, Devices, Gpu, all_cpu, named, off_cpu, on_cpu
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Entered, Imported, Item, Op, Param, Value
from torchwise.flow.resolve import calls, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.kinds import Kind, is_dtype
from torchwise.spec.names import PARALLEL_WRAPPERS
from torchwise.spec.pytorch.devices import CPU_CONSTRUCTORS, MOVES, names_gpu
from torchwise.spec.topics import Topic, suggests

_DEVICE_KEYS = ("device", "map_location")


def is_move(call: Call) -> bool:
    """It is spelled like a move. `.to(dtype)` is told apart by `destination`."""
    return call.name in MOVES and call.receiver is not None and not callee_name(call)


@fact(on_cycle=UNKNOWN)
def destination(ref: Ref) -> Devices | None:
    """Where `.to()`, `.cuda()`, `.cpu()`, `.type()` or `.type_as()` puts its receiver. None if that stays."""
    call = ref.value
    assert isinstance(call, Call)
    if call.name == "cpu":
        return on_cpu(ref)
    if call.name in ("cuda", "xpu"):
        return named(ref, ref, Gpu.POSSIBLE if call.guards() else Gpu.CERTAIN)
    if "device" in call.keywords:
        return target(ref.at(call.keywords["device"]), ref)
    if call.has_unpacking:
        return UNKNOWN
    if not call.args:
        return UNKNOWN if call.name != "to" else None
    argument = ref.at(call.args[0])
    if _is_dtype(argument):
        return None
    if call.name == "type":
        return legacy_type(argument, ref) or UNKNOWN
    if call.name == "type_as" or (not _owner_of_device(argument) and kinds.is_tensor(argument)):
        return _beside(argument, ref)
    is_device = len(call.args) > 1 or "dtype" in call.keywords or is_device_expression(argument)
    return target(argument, ref) if is_device else UNKNOWN


@fact(on_cycle=False, in_any_run=True)
def is_device_expression(argument: Ref) -> bool:
    """`.to()` also takes a dtype. A device shows itself by where it comes from, by its other uses or by its name."""
    if not kinds.kinds(argument).isdisjoint((Kind.DEVICE, Kind.STRING, Kind.NUMBER)):
        return True
    trail = [each.value for each in sources.trail(argument)]
    if any(suggests(_label(each), Topic.DEVICE) or suggests(_label(each), Topic.SHARDING) for each in trail):
        return True
    given = (
        call.keywords[key]
        for call in argument.value.function.body.calls
        for key in call.keywords
        if key in _DEVICE_KEYS
    )
    is_none = all(isinstance(each.value, Const) for each in sources.local_sources(argument))
    return (
        is_none
        or any(constants.is_same_expression(each, argument.value) for each in given)
        or gpu_chance(argument) is not Gpu.UNKNOWN
    )


def places(value: Value) -> bool:
    """The expression moves something, or makes it on a device."""
    return any(map(_is_placing, value.walk()))


@remembered(on_cycle=False, in_any_run=True)
def may_place(function: Function) -> bool:
    """It or one of its callees may put something on another device than the CPU."""
    for call in (call for inner in function.with_nested() for call in inner.body.calls):
        if is_move(call) and ((found := destination(call)) is None or all_cpu(found)):
            continue
        is_restored = callee_name(call) == "torch.load" and len(call.arguments) < 2
        if (
            _is_placing(call)
            or is_restored
            or any(may_place(each.function) for each in calls.helpers_called(Ref(call)))
        ):
            return True
    return False


def _is_placing(call: Value) -> bool:
    if not isinstance(call, Call):
        return False
    name = callee_name(call)
    return (
        call.name in MOVES or "device" in call.keywords or name in PARALLEL_WRAPPERS or name.startswith("torch.cuda.")
    )


def _label(value: Value) -> str:
    return (
        str(value.index.value)
        if isinstance(value, Item) and isinstance(value.index, Const)
        else getattr(value, "name", "")
    )


def target(expression: Ref, origin: Ref) -> Devices | None:
    """The device that an expression names. None if the expression is None."""
    if owner := _owner_of_device(expression):
        return _beside(owner, origin)
    found = sources.local_sources(expression)
    if all(isinstance(each.value, Const) and each.value.value is None for each in found):
        return UNKNOWN if any(isinstance(each.value, Param) for each in sources.trail(expression)) else None
    if any(isinstance(each.value, Entered) for each in found) or _is_looked_up(found):
        return UNKNOWN
    gpu = gpu_chance(expression)
    if gpu is not Gpu.NO:
        return named(origin, expression, gpu)
    # Other code may assign another device to an attribute, or to a global of another file.
    is_open = any(isinstance(each.value, Attr | Item | Imported) for each in sources.trail(expression))
    return UNKNOWN if is_open else on_cpu(origin)


def legacy_type(expression: Ref, origin: Ref) -> Devices:
    """For `torch.cuda.FloatTensor` and its kin, also behind an alias. Empty for anything else."""
    found = [each.value for each in sources.local_sources(expression)]
    names = [str(each.value) if isinstance(each, Const) else qualified_name(each) for each in found]
    on_gpu = [name.startswith("torch.cuda.") and name.endswith("Tensor") for name in names]
    if any(on_gpu):
        return named(origin, origin, Gpu.CERTAIN if all(on_gpu) else Gpu.POSSIBLE)
    return on_cpu(origin) if names and all(name in CPU_CONSTRUCTORS for name in names) else ()


@fact(on_cycle=Gpu.UNKNOWN)
def gpu_chance(expression: Ref) -> Gpu:
    """Whether a device expression names a GPU."""
    found = {_chance(each) for each in sources.sources(expression) if not constants.is_dead(each)} - {None}
    if len(found) == 1 and (only := found.pop()) is not None:
        return Gpu.UNKNOWN if only is Gpu.NO and _is_setting(expression) else only
    return Gpu.POSSIBLE if found & {Gpu.POSSIBLE, Gpu.CERTAIN} else Gpu.UNKNOWN


def gpu_index(subject: Ref) -> int | None:
    """The number in `"cuda:1"` or `.cuda(1)`, if it is always that."""
    found = sources.local_sources(subject)
    value = found[0].value if len(found) == 1 else None
    if isinstance(value, Call) and len(value.args) == 1 and value.name in ("cuda", "device"):
        return gpu_index(found[0].at(value.args[0]))
    number = str(value.value).removeprefix("cuda:") if isinstance(value, Const) else ""
    return int(number) if number.isdecimal() else None


def _chance(source: Ref) -> Gpu | None:
    value = source.value
    if isinstance(value, Const):
        return None if value.value is None else _literal_chance(value.value)
    if isinstance(value, Call):
        return _call_chance(source, value)
    if isinstance(value, Op):
        return gpu_chance(source.at(value.operands[0])) if value.operator in ("+", "%") else Gpu.UNKNOWN
    if isinstance(value.node, cst.FormattedString):
        first = next(iter(value.node.parts), None)
        return Gpu.CERTAIN if isinstance(first, cst.FormattedStringText) and names_gpu(first.value) else Gpu.UNKNOWN
    options = [each.keywords.get("default") for each in constants.option_declarations(source)]
    return Gpu.POSSIBLE if any(each and gpu_chance(each) >= Gpu.POSSIBLE for each in options) else Gpu.UNKNOWN


def _literal_chance(literal: object) -> Gpu:
    if isinstance(literal, str):
        return Gpu.CERTAIN if names_gpu(literal) else Gpu.NO if literal.startswith("cpu") else Gpu.UNKNOWN
    return Gpu.CERTAIN if type(literal) is int else Gpu.UNKNOWN


def _call_chance(source: Ref, call: Call) -> Gpu:
    name = callee_name(call)
    if name in ("torch.device", "str") and call.arguments:
        return gpu_chance(source.at(call.arguments[0]))
    if call.name == "format" and call.receiver:
        return gpu_chance(source.at(call.receiver))
    return Gpu.POSSIBLE if name.startswith(("torch.cuda.current_device", "torch.accelerator.")) else Gpu.UNKNOWN


def _is_setting(expression: Ref) -> bool:
    """It is "cpu" only by a parameter's default, which is there to be changed."""
    return any(
        isinstance(param := each.value, Param)
        and param.default
        and (param.function.name == "__init__" or not (each.frame and each.frame.call))
        for each in sources.trail(expression)
    )


def _owner_of_device(expression: Ref) -> Ref | None:
    """`x`, for an expression that is `x.device`. A `device` that the project assigns is not among these."""
    found = [
        each
        for each in sources.local_sources(expression)
        if not (isinstance(each.value, Const) and not each.value.value)
    ]
    value = found[0].value if len(found) == 1 else None
    if not (isinstance(value, Attr) and value.name == "device"):
        return None
    owner = found[0].at(value.base)
    if objects.is_self(value.base):
        return owner if roles.module_class(value.function) else None
    is_known = not kinds.kinds(owner).isdisjoint((Kind.TENSOR, Kind.MODULE))
    return owner if is_known or roles.is_on_forward_path(value.function) else None


def _is_looked_up(found: Sequence[Ref]) -> bool:
    """It is the device of one thing or another, as a `device_of(x)` helper returns it."""
    asked = [each for each in found if isinstance(each.value, Attr) and each.value.name == "device"]
    return len(asked) > 1 and all(each in asked or _chance(each) in (None, Gpu.NO, Gpu.UNKNOWN) for each in found)


def _beside(other: Ref, origin: Ref) -> Devices:
    """What joins a tensor that was left on the CPU is no second cause, so it counts as unknown."""
    found = placement.devices(other)
    if all_cpu(found) and not any(each.is_default for each in found):
        return on_cpu(origin)
    known = off_cpu(found)
    return tuple(each._replace(origin=origin, moves_inputs=False, may_be_scalar=False) for each in known) or UNKNOWN


def _is_dtype(argument: Ref) -> bool:
    found = [each.value for each in sources.local_sources(argument)]
    return bool(found) and all(map(_names_dtype, found))


def _names_dtype(value: Value) -> bool:
    if isinstance(value, Param):
        return value.default is not None and is_dtype(qualified_name(value.default))
    if isinstance(value, Attr):
        return value.name == "dtype" or is_dtype(qualified_name(value))
    return qualified_name(value) in ("float", "int", "bool") or callee_name(value) == "torch.get_default_dtype"
