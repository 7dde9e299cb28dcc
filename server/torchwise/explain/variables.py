"""What the analysis knows of a variable, with links to the lines that made it so."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.explain import shapes
from torchwise.explain.markdown import Text, code
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.devices import Device, Gpu, Where, device_of, module_moves
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Param, Read, Value
from torchwise.flow.models import modes
from torchwise.flow.resolve import kinds, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Instance
from torchwise.flow.tensors.tracing.runs import observe
from torchwise.flow.tensors.tracing.script import outermost
from torchwise.spec.kinds import Kind
from torchwise.spec.shapes.abstract import Tensor
from torchwise.syntax.units import Place

_TORCH_KINDS = {
    Kind.TENSOR,
    Kind.MODULE,
    Kind.OPTIMIZER,
    Kind.SCHEDULER,
    Kind.SCALER,
    Kind.LOADER,
    Kind.SAMPLER,
    Kind.DEVICE,
}
_GRAPHS = {
    State.NONE: "carries no graph",
    State.LEAF: "is a leaf that requires grad",
    State.ATTACHED: "carries an autograd graph",
}
_MODES = {
    modes.Mode.TRAIN: "is in training mode",
    modes.Mode.EVAL: "is in evaluation mode",
    modes.Mode.MIXED: "is in training mode on some paths, and in evaluation mode on others",
}


def describe(value: Value, name: str) -> Text | None:
    kind = kinds.kind(value)
    if kind is Kind.NUMBER:
        origin = next((each for each in sources.local_sources(value) if _is_item(each)), None)
        return [f"{code(name)}: **Python number**, with no device and no graph", *_since(origin)] if origin else None
    machine, traced = trace(value) if kind in (Kind.TENSOR, Kind.MODULE, Kind.ARRAY, Kind.UNKNOWN) else (None, None)
    if isinstance(traced, Tensor):
        if traced.is_array:
            return (
                [f"{code(name)}: **NumPy array**{shapes.tensor_phrase(traced)}"] if shapes.has_shape(traced) else None
            )
        kind = Kind.TENSOR
    elif isinstance(traced, Instance) and traced.is_module:
        kind = Kind.MODULE
    if kind not in _TORCH_KINDS:
        return None
    detail = shapes.tensor_phrase(traced) if isinstance(traced, Tensor) else _class_name(value, kind)
    text: list[str | Place] = [f"{code(name)}: **{kind.value}**{detail}\n"]
    for fact, origin in _facts(value, kind):
        text += [f"\n- {fact}", *_since(origin)]
    if isinstance(traced, Tensor) and (note := shapes.batch_note(traced)):
        text.append(f"\n- {note}")
    elif machine and isinstance(traced, Instance):
        machine.epoch = outermost(value).values[0].order if value.function.is_module_level else machine.epoch
        text += (f"\n- {fact}" for fact in shapes.module_facts(machine, traced))
    return text


def trace(value: Value) -> tuple[Machine, object]:
    function = value.function
    is_top = function.is_module_level
    machine = observe(function.module, [outermost(value)] if is_top else [], [] if is_top else [function])
    return machine, (machine.seen or {}).get(value)


def device_phrase(device: Device) -> str | None:
    """Completes "it is ..."."""
    subject = device.subject.value if device.subject else None
    if device.where is Where.CPU:
        return "on the CPU"
    if device.where is Where.FOLLOWS and subject:
        return f"on the device of {code(subject.name if isinstance(subject, Param) else subject.text)}"
    if device.where is not Where.NAMED or subject is None:
        return None
    if isinstance(subject, Call) and subject.name == "cuda":
        return "on a GPU" if device.gpu is Gpu.CERTAIN else "on a GPU, where there is one"
    is_chosen_later = device.gpu is Gpu.POSSIBLE and not isinstance(subject, Const)
    return f"on {code(subject.text)}{', which may be a GPU' if is_chosen_later else ''}"


def _facts(value: Value, kind: Kind) -> Iterator[tuple[str, Ref | None]]:
    if kind not in (Kind.TENSOR, Kind.MODULE):
        made = [each for each in objects.objects(value) if isinstance(each.value, Call)]
        yield from [("is made", made[0])] if len(made) == 1 else ()
        return
    device = _device_of_module(value) if kind is Kind.MODULE else device_of(value)
    is_itself = device.subject is not None and device.subject in sources.local_sources(value)
    if (phrase := device_phrase(device)) and not (device.where is Where.FOLLOWS and is_itself):
        yield f"is {phrase}", device.origin
    if kind is Kind.TENSOR and (found := graph(value)).state in _GRAPHS:
        yield _GRAPHS[found.state], found.origin
    if kind is Kind.MODULE and (mode := modes.mode_of(value)).mode in _MODES:
        yield _MODES[mode.mode], mode.origin


def _device_of_module(value: Value) -> Device:
    """A Module moves in place, so a later move says nothing of this line."""
    placed = module_moves.last_placed(Ref(value)).state if isinstance(value, Read) else None
    return placed[0] if placed and len(placed) == 1 else device_of(value)


def _class_name(value: Value, kind: Kind) -> str:
    if kind is Kind.TENSOR:
        return ""
    made = objects.prototypes(value)
    names = {cls.name if (cls := objects.class_of(each)) else callee_name(each).rpartition(".")[2] for each in made}
    name = names.pop() if len(names) == 1 else ""
    return f" {code(name)}" if name[:1].isupper() and name != kind.value else ""


def _is_item(source: Ref) -> bool:
    call = source.value
    return isinstance(call, Call) and call.name == "item" and kinds.operation(source) is not None


def _since(origin: Ref | None) -> Text:
    return [" (", origin.value.place, ")"] if origin else []
