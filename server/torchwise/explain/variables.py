"""What the analysis knows of a variable, with links to the lines that made it so."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.explain.markdown import Text, code
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.devices import Device, Gpu, Where, device_of
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Param, Value
from torchwise.flow.models import modes
from torchwise.flow.resolve import kinds, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import shapes
from torchwise.spec.kinds import Kind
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
    if kind not in _TORCH_KINDS:
        return None
    text: list[str | Place] = [f"{code(name)}: **{kind.value}**{_detail(value, kind)}\n"]
    for fact, origin in _facts(value, kind):
        text += [f"\n- {fact}", *_since(origin)]
    return text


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
    device = device_of(value)
    is_itself = device.subject is not None and device.subject in sources.local_sources(value)
    if (phrase := device_phrase(device)) and not (device.where is Where.FOLLOWS and is_itself):
        yield f"is {phrase}", device.origin
    if kind is Kind.TENSOR and (found := graph(value)).state in _GRAPHS:
        yield _GRAPHS[found.state], found.origin
    if kind is Kind.MODULE and (mode := modes.mode_of(value)).mode in _MODES:
        yield _MODES[mode.mode], mode.origin


def _detail(value: Value, kind: Kind) -> str:
    if kind is Kind.TENSOR:
        shape = shapes.shape(value)
        sizes = ", ".join("?" if size is None else str(size) for size in shape or ())
        return "" if shape is None else f" of shape ({sizes})" if shape else " with no dimensions"
    made = objects.prototypes(value)
    names = {cls.name if (cls := objects.class_of(each)) else callee_name(each).rpartition(".")[2] for each in made}
    name = names.pop() if len(names) == 1 else ""
    return f" {code(name)}" if name[:1].isupper() and name != kind.value else ""


def _is_item(source: Ref) -> bool:
    call = source.value
    return isinstance(call, Call) and call.name == "item" and kinds.operation(source) is not None


def _since(origin: Ref | None) -> Text:
    return [" (", origin.value.place, ")"] if origin else []
