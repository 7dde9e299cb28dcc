"""Which operations have saved a tensor by the time that it is changed in place."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torchwise.flow.autograd import graph, leaves, nodes
from torchwise.flow.autograd.leaves import Change
from torchwise.flow.control import timeline
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.derived import is_derived
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Item, Op, Param, Read
from torchwise.flow.resolve import constants, layers, roles, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.pytorch.saving import LAYERS, Saves

_NORMALISERS = frozenset({"softmax", "log_softmax", "sigmoid", "Softmax", "LogSoftmax", "Sigmoid"})
_REORDERING = ("transpose", "permute", "rearrange", "T", "mT")


class Saver(NamedTuple):
    node: Ref
    #: Presumed where it may have saved a copy, or where we only infer that it is recorded.
    certainty: Certainty


def activation_change(ref: Ref) -> Change | None:
    """For `F.relu(x, inplace=True)`, and the call of a layer that was built with that flag."""
    call = ref.value
    if not (isinstance(call, Call) and call.args):
        return None
    name = callee_name(call)
    makers = [ref] if name.startswith("torch.nn.functional.") else () if name else layers.called_objects(ref)
    return Change(call, call.args[0]) if makers and all(map(_is_in_place_activation, makers)) else None


def overwritten_stages(sequential: Call) -> Iterator[tuple[Call, Call]]:
    """Each layer of a Sequential that saves its result, with the next one if that works in place on it."""
    has_weights = False
    for stage, following in pairwise(sequential.args):
        layer = layers.layer_of(Ref(stage))
        has_weights |= layer is not None and layer.has_weights
        keeps_result = LAYERS.get(callee_name(stage).removeprefix("torch.nn."), Saves.NOTHING) & Saves.RESULT
        if has_weights and keeps_result and _is_in_place_activation(Ref(following)):
            assert isinstance(stage, Call) and isinstance(following, Call)
            yield stage, following


def savers(change: Change, where: Ref) -> Iterator[Saver]:
    """The operations that hold on to the changed tensor, or to the tensor that it is a view of."""
    step = where.at(change.step)
    for ref in _same_storage(where.at(change.target), step):
        if nodes.saves(ref) & Saves.RESULT and ref in sources.upstream(ref):
            yield from _recorded(ref, is_exact=not nodes.may_save_copies(ref))
        if isinstance(ref.value, Definition):
            # A read in the next turn of a loop comes after the change.
            for read in (each for each in ref.value.reads if ref.value not in each.carried):
                yield from _saved_by_reader(ref.at(read), step)


def _is_in_place_activation(maker: Ref) -> bool:
    call = maker.value
    if not (isinstance(call, Call) and callee_name(call).startswith("torch.nn.")):
        return False
    if "dropout" in call.name.lower() and not _drops(maker, call):
        return False
    flag = call.argument(0 if call.name == "ReLU" else None, "inplace")
    return flag is not None and constants.truth(maker.at(flag)) is True


def _drops(maker: Ref, dropout: Call) -> bool:
    """At rate 0 it leaves its input alone."""
    rate = dropout.argument(int(dropout.name.islower()), "p")
    return rate is None or constants.truth(maker.at(rate)) is True


def _same_storage(target: Ref, step: Ref) -> Iterator[Ref]:
    """Back from the target, as long as there is one way. It ends at an earlier change, which is the one to blame."""
    ref, seen = target, set()
    while ref not in seen:
        seen.add(ref)
        yield ref
        value = ref.value
        earlier = [each for each in sources.upstream(ref) if each.value not in getattr(value, "carried", ())]
        if isinstance(value, Read) and (own := [each for each in value.definitions if each]):
            earlier = [ref.at(each) for each in own] if None not in value.definitions[:1] else earlier
        if len(earlier) != 1 or (isinstance(value, Param) and not (ref.frame and ref.frame.call)):
            return
        is_earlier_change = leaves.change_at(value) is not None and value is not step.value
        ref = earlier[0] if earlier[0] != ref else ref if is_earlier_change else leaves.viewed(ref) or ref


def _saved_by_reader(ref: Ref, step: Ref) -> Iterator[Saver]:
    """`ref` is the changed tensor or a view of it."""
    value = ref.value
    if len(getattr(value, "definitions", (None,))) > 1 and not isinstance(value.parent, Item):
        return
    for use in uses.consumers(value):
        node = ref.at(
            use.parent if isinstance(use, Attr) and isinstance(use.parent, Call) and use.parent.func is use else use
        )
        if node == step or not timeline.runs_before(node, step):
            continue
        if isinstance(use, Definition):
            yield from (
                each for read in use.reads if read.order > use.order for each in _saved_by_reader(ref.at(read), step)
            )
        elif leaves.viewed(node) == ref and not leaves.change_at(node.value):
            yield from _saved_by_reader(node, step)
        elif isinstance(node.value, Call | Op):
            yield from _saved_argument(node, ref)


def _saved_argument(node: Ref, tensor: Ref) -> Iterator[Saver]:
    if (isinstance(node.value, Op) and node.value.in_place) or activation_change(node):
        return
    inner = _first_stage(node)
    saved, given = nodes.saves(inner), nodes.arguments(node)
    if tensor not in given[:2]:
        return
    position = given.index(tensor)
    is_exact = not nodes.may_save_copies(node) and not _may_copy_input(inner, tensor)
    if (saved & Saves.INPUT and position == 0) or (saved & (Saves.DIVISOR | Saves.TARGET) and position == 1):
        yield from _recorded(inner, is_exact=is_exact)
    elif saved & (Saves.FACTORS | Saves.DIVISOR) and len(given) > 1 and nodes.is_recording(node):
        other = given[1 - position]
        if graph.requires_grad(other) and graph.is_attached(node):
            yield Saver(node, proven_if(is_exact))
        elif _is_prediction(other):
            yield Saver(node, Certainty.PRESUMED)


def _first_stage(node: Ref) -> Ref:
    """The layer that gets the argument of a Sequential's call."""
    stage = node
    for last in layers.sequential_result(node)[:1] if isinstance(node.value, Call) else ():
        stage = last
        while (given := sources.upstream(nodes.arguments(stage)[0])[0]) and is_derived(given.value):
            if not isinstance(given.value, Call):
                break
            stage = given
    return node if activation_change(stage) else stage


def _recorded(node: Ref, *, is_exact: bool) -> Iterator[Saver]:
    if nodes.is_recorded(node):
        yield Saver(node, proven_if(is_exact))
    elif nodes.is_recording(node) and graph.graph(node).state is graph.State.UNKNOWN and _is_prediction(node):
        yield Saver(node, Certainty.PRESUMED)


def _may_copy_input(node: Ref, tensor: Ref) -> bool:
    """Linear copies a batch of sequences that is not contiguous, and a convolution pads into a copy."""
    made = layers.called_objects(node)
    if any("padding_mode" in getattr(each.value, "keywords", ()) for each in made):
        return True
    is_linear = any(callee_name(each) == "torch.nn.Linear" for each in made)
    is_given = any(isinstance(each.value, Param) for each in sources.local_sources(tensor))
    return is_linear and (is_given or any(map(node.value.function.mentions, _REORDERING)))


@fact(on_cycle=False)
def _is_prediction(ref: Ref) -> bool:
    """It comes from a softmax or sigmoid of what a `forward` is given, which is a model's output."""
    if not roles.is_on_forward_path(ref.value.function):
        return False
    made = sources.local_sources(ref)
    if len(made) != 1 or graph.graph(made[0]).state is not graph.State.UNKNOWN:
        return False
    given = nodes.inputs(made[0]).refs
    layer = layers.called_layer(made[0])
    if (layer.name.rpartition(".")[2] if layer else getattr(made[0].value, "name", "")) in _NORMALISERS and given:
        return all(isinstance(each.value, Param) for each in sources.local_sources(given[0]))
    return any(_is_prediction(each) for each in given if not isinstance(each.value, Const))
