"""Whether a tensor carries an autograd graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from torchwise.flow import constants, kinds, layers, sources
from torchwise.flow.grad_mode import Mode, grad_mode
from torchwise.flow.inquiry import Ref, fact
from torchwise.flow.names import callee_name
from torchwise.flow.values import Attr, Call, Collection, Const, Definition, Element, Item, Op, Part
from torchwise.spec.kinds import Kind
from torchwise.spec.names import LAYER_TENSORS
from torchwise.spec.operations import TENSOR_METHODS

_DIFFERENTIABLE = frozenset({"+", "-", "*", "/", "@", "**"})


class State(enum.IntEnum):
    """Ordered so that the highest wins where paths or operands meet."""

    NONE = 0
    UNKNOWN = 1
    LEAF = 2  # requires grad, and was not computed from anything that does
    ATTACHED = 3


class Graph(NamedTuple):
    state: State
    #: Where the graph starts, or where it was cut.
    origin: Ref | None = None


_NONE, _UNKNOWN = Graph(State.NONE), Graph(State.UNKNOWN)


@fact(on_cycle=_NONE)
def graph(ref: Ref) -> Graph:
    """`ATTACHED` if the value, or something that it contains, has a graph on some path."""
    found = _highest(_made(each) if each == ref else graph(each) for each in sources.upstream(ref))
    if isinstance(ref.value, Definition) and found.state < State.LEAF and _is_backpropagated(ref.value):
        return Graph(State.ATTACHED, ref)
    return found


def is_attached(ref: Ref) -> bool:
    return graph(ref).state is State.ATTACHED


def _highest(options: Iterable[Graph]) -> Graph:
    return max(options, key=lambda each: each.state, default=_NONE)


def _is_backpropagated(definition: Definition) -> bool:
    return any(isinstance(read.parent, Attr) and read.parent.name == "backward" for read in definition.reads)


def _made(ref: Ref) -> Graph:
    value = ref.value
    if isinstance(value, Call):
        return _call(ref, value)
    if isinstance(value, Op):
        return _computed(ref, map(ref.at, value.operands)) if value.operator in _DIFFERENTIABLE else _NONE
    if isinstance(value, Collection):
        return _highest(graph(ref.at(item)) for item in value.items)
    if isinstance(value, Attr):
        if value.name in ("data", "grad", "shape", "device", "dtype", "indices"):
            return Graph(State.NONE, ref)
        if value.name in LAYER_TENSORS and kinds.is_tensor(ref):
            return Graph(State.LEAF if value.name in ("weight", "bias") else State.NONE, ref)
        return _computed(ref, [ref.at(value.base)]) if value.name in ("T", "values", "loss", "logits") else _UNKNOWN
    if isinstance(value, Item | Part | Element):
        if isinstance(value.base, Call) and value.base.name == "parameters":
            return Graph(State.LEAF, ref)
        return _NONE if kinds.batch_loader(ref) else _computed(ref, [ref.at(value.base)])
    return _NONE if isinstance(value, Const) else _UNKNOWN


def _call(ref: Ref, call: Call) -> Graph:
    name, wanted = callee_name(call), call.keywords.get("requires_grad")
    if name == "torch.nn.Parameter" or wanted or call.name == "requires_grad_":
        verdict = constants.truth(ref.at(wanted)) if wanted else True
        return Graph(State.UNKNOWN if verdict is None else State.LEAF if verdict else State.NONE, ref)
    row = kinds.operation(ref) or (TENSOR_METHODS.get(call.name) if call.receiver and not name else None)
    if row:
        inputs = [call.receiver] if call.receiver and not name else []
        return _computed(ref, map(ref.at, [*inputs, *call.args])) if row.keeps_graph else Graph(State.NONE, ref)
    layer = layers.called_layer(ref)
    if layer and not layer.has_weights:
        return _computed(ref, map(ref.at, call.args))
    if layer or (not name and kinds.is_module(ref.at(call.func))):
        return _recorded(ref, Graph(State.ATTACHED, ref))
    return _NONE if kinds.kind(ref) in (Kind.NUMBER, Kind.ARRAY, Kind.STRING) else _UNKNOWN


def _computed(ref: Ref, inputs: Iterable[Ref]) -> Graph:
    found = _highest(map(graph, inputs))
    return found if found.state is State.NONE else _recorded(ref, found)


def _recorded(ref: Ref, found: Graph) -> Graph:
    mode = grad_mode(ref).mode
    if mode is Mode.OFF:
        return Graph(State.NONE, ref)
    return _UNKNOWN if State.UNKNOWN is found.state or mode is Mode.UNKNOWN else Graph(State.ATTACHED, found.origin)
