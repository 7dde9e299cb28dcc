"""What is known of the names that assignments and loops bind."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import libcst as cst

from torchwise.explain import shapes
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.devices import Gpu, device_of
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.values import Binding, Name, Value
from torchwise.flow.resolve import kinds, sources
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Instance
from torchwise.spec.kinds import Kind
from torchwise.spec.shapes.abstract import Tensor, Unknown
from torchwise.syntax.units import Place

_BINDING = (cst.Assign, cst.AnnAssign, cst.AugAssign, cst.For)


class Held(NamedTuple):
    """None stands for what is unknown, or differs between runs."""

    kind: str
    shape: list[int | str | None] | None
    dtype: str | None
    device: str | None
    requires_grad: bool | None


def bindings_in(values: Iterable[Value]) -> list[Binding]:
    """Without those of comprehensions. Of two in one statement, as in `_, (h, _) = ..`, the last is what stays."""
    bindings = (each for each in values if isinstance(each, Binding) and isinstance(each.statement.node, _BINDING))
    own = (each for each in bindings if not (each.block and isinstance(each.block.node, cst.CompFor)))
    return list({(each.statement, each.name): each for each in own}.values())


def held_by(binding: Binding, m: Machine) -> Held | None:
    traced = _traced(binding, m)
    if isinstance(traced, Unknown):
        kind = attempt(kinds.kind, binding, Kind.UNKNOWN)
    else:
        kind = Kind.TENSOR if isinstance(traced, Tensor) and not traced.is_array else Kind.OTHER
        kind = Kind.MODULE if isinstance(traced, Instance) and traced.is_module else kind
    if kind not in (Kind.TENSOR, Kind.MODULE):
        return None
    device = attempt(_device, binding, None)
    if kind is Kind.MODULE:
        return Held("module", None, None, device, None)
    x = traced if isinstance(traced, Tensor) else Tensor(is_open=True)
    sizes = [int(each) if isinstance(each, int) else None if str(each) == "?" else str(each) for each in x.shape]
    return Held("tensor", None if x.is_open else sizes, shapes.dtype_of(x), device, attempt(_needs_grad, binding, None))


def shape_hint(binding: Binding, m: Machine) -> tuple[Place, str, str] | None:
    """Where it stands, its label and its tooltip. None if the assignment leaves the shape as it was, or spells it."""
    x, statement = _traced(binding, m), binding.statement
    if not shapes.has_shape(x) or x.rank == 0:
        return None
    is_alone = not isinstance(statement.node, cst.For) and len(bindings_in(statement.values)) == 1
    read = (_traced(each, m) for each in binding.value.walk() if isinstance(each, Name))
    before = next((each for each in read if isinstance(each, Tensor)), None)
    is_spelled_out = x.text[1:-1].rstrip(",") in binding.value.text and before is None
    if is_spelled_out or (before and before.text == x.text):
        return None
    tooltip = ", ".join(filter(None, [f"The shape of {binding.name}", shapes.dtype_of(x)]))
    return statement.place if is_alone else binding.place, x.text, tooltip


def _traced(value: Value, m: Machine) -> Any:
    return (m.seen or {}).get(value, Unknown())


def _device(binding: Binding) -> str | None:
    device = device_of(binding)
    return (
        "cpu" if device.is_cpu else "cuda" if device.gpu is Gpu.CERTAIN and len(sources.sources(binding)) == 1 else None
    )


def _needs_grad(binding: Binding) -> bool | None:
    state = graph(binding).state
    if state is State.NONE:
        return False
    return True if state > State.UNKNOWN and len(sources.sources(binding)) == 1 else None
