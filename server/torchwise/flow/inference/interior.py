"""What the code that a call runs does with autograd, beside computing its result."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.flow import calls, classes, constants, layers, objects
from torchwise.flow.definitions import Function
from torchwise.flow.fate import fate, is_differentiation
from torchwise.flow.grad_mode import Mode, local_grad_mode
from torchwise.flow.inquiry import Frame, Ref, fact
from torchwise.flow.names import callee_name, is_defined_in_project
from torchwise.flow.values import Attr, Call, Const
from torchwise.spec.operations import TENSOR_METHODS

_MAX_FUNCTIONS = 40


class Interior(NamedTuple):
    #: It differentiates, or leaves a tensor on an attribute for others to differentiate.
    needs_graph: bool = False
    #: It gives a Transformer a padding mask. Without autograd, torch then returns zeros at the padded places.
    masks_padding: bool = False
    is_complete: bool = True


@fact(on_cycle=Interior())
def interior(ref: Ref) -> Interior:
    pending, visited = [ref], set[Function]()
    masks_padding = False
    for step in pending:
        call = step.value
        assert isinstance(call, Call)
        if step.frame and constants.is_dead(step):
            continue
        if is_differentiation(call) and not _enables_grad(step, ref):
            return Interior(needs_graph=True)
        masks_padding |= _masks_padding(step, call)
        for frame in _entered(step, call):
            if frame.function in visited:
                continue
            if len(visited) == _MAX_FUNCTIONS or frame.function.body.is_broken:
                return Interior(masks_padding=masks_padding, is_complete=False)
            visited.add(frame.function)
            if _leaves_graph_behind(frame):
                return Interior(needs_graph=True)
            pending += (Ref(each, frame) for each in frame.function.body.calls)
            pending += (Ref(each) for inner in list(frame.function.with_nested())[1:] for each in inner.body.calls)
    return Interior(masks_padding=masks_padding)


def _entered(step: Ref, call: Call) -> list[Frame]:
    is_tensor_method = call.receiver and call.name in TENSOR_METHODS and not is_defined_in_project(call.name)
    if callee_name(call) or is_tensor_method:
        return []
    stages = (each for called in layers.called_objects(step) if layers.layer_of(called) for each in _stages(called))
    forwards = (calls.enter(function, None, None, stage) for stage in stages for function in _forwards(stage))
    return [frame for frame in (*calls.callees(step), *forwards) if frame.function.name != "__init__"]


def _stages(called: Ref) -> list[Ref]:
    if callee_name(called) != layers.SEQUENTIAL:
        return []
    return [each for stage in layers.stages(called) for each in objects.prototypes(stage)]


def _forwards(stage: Ref) -> list[Function]:
    cls = objects.class_of(stage)
    forward = classes.method(classes.lineage(cls), "forward") if cls else None
    return [forward] if forward else []


def _enables_grad(step: Ref, outer: Ref) -> bool:
    found = local_grad_mode(step) if step != outer else None
    return found is not None and found.mode is Mode.ON


def _masks_padding(step: Ref, call: Call) -> bool:
    if "src_key_padding_mask" in call.keywords:
        return True
    layer = layers.called_layer(step) if len(call.args) > 2 else None
    return layer is not None and layer.name in ("torch.nn.TransformerEncoder", "torch.nn.Transformer")


def _leaves_graph_behind(frame: Frame) -> bool:
    if frame.function.name != "forward":
        return False
    kept = (each for each in frame.function.body.stores if isinstance(each.target, Attr))
    return any(fate(each.value).backward for each in kept if not isinstance(each.value, Const))
