"""Optimizer steps that fall between a forward pass and its backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd import ancestry, backward_passes, graph, nodes
from torchwise.flow.autograd.ancestry import History
from torchwise.flow.autograd.backward_passes import Pass, Shared
from torchwise.flow.control import nesting, timeline
from torchwise.flow.control.versions import torch_version
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.derived import is_derived
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import constants, objects
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, ownership
from torchwise.flow.training.events import Action, Event
from torchwise.spec.pytorch.saving import Saves

#: Before this, torch's optimizers wrote through `.data`.
_NOTICED_SINCE = (1, 5)


class Stale(NamedTuple):
    """`step` has changed the weight that a node saved."""

    shared: Shared
    step: Ref
    certainty: Certainty


def stale_weights(found: Pass) -> Stale | None:
    if torch_version() < _NOTICED_SINCE or not (found.retains or backward_passes.may_follow_another(found)):
        return None
    steps = steps_around(found.ref)
    return next(_in_one_turn(found, steps), None) or next(_on_later_turns(found, steps), None)


def steps_around(ref: Ref) -> list[Event]:
    found = (events.event(call) for call in timeline.calls_around(ref) if getattr(call.value, "name", "") == "step")
    return [each for each in found if each and each.action is Action.STEP]


def changes_weights_between(first: Ref, second: Ref) -> bool:
    return any(getattr(call.value, "name", "") == "step" for call in timeline.calls_between(first, second))


def changed_by(step: Event, found: History) -> Iterator[Stale]:
    """The nodes whose saved weight the step's optimizer owns."""
    optimizer = step.subject
    if optimizer is None or not found:
        return
    holders = ownership.weights_of(optimizer).holders
    for node, certainty in found.items() if holders else ():
        if len(node) == 1 and certainty >= Certainty.PRESUMED and _saves_weight(node[0]) and _is_held(node[0], holders):
            is_seen = certainty is Certainty.PROVEN and not nodes.is_unseen_module_call(node[0])
            is_plain = _counts_changes(optimizer) and not nodes.may_save_copies(node[0])
            yield Stale(Shared(node, certainty), step.at, proven_if(is_seen and is_plain))


def _in_one_turn(found: Pass, steps: list[Event]) -> Iterator[Stale]:
    for step in steps:
        if not timeline.runs_before(step.at, found.ref):
            continue
        every = backward_passes.reached(found).items()
        older = {node: each for node, each in every if all(timeline.is_before(option, step.at) for option in node)}
        yield from (stale for stale in changed_by(step, older) if _has_gradient(stale, step))


def _on_later_turns(found: Pass, steps: list[Event]) -> Iterator[Stale]:
    for loop in backward_passes.repeating_loops(found) if found.retains else ():
        for step in steps:
            if loop in nesting.loops_around(step.at) and timeline.runs_before(found.ref, step.at):
                yield from changed_by(step, backward_passes.computed_before(found, loop))


def _has_gradient(stale: Stale, step: Event) -> bool:
    """An earlier pass has reached the same layer. A step leaves a weight without a gradient alone."""
    node = stale.shared.node[0]
    layer = nodes.called_modules(node)[0]
    for earlier in backward_passes.passes_around(step.at):
        is_whole = earlier.fills_gradients and earlier.inputs is None
        if is_whole and timeline.is_before(earlier.ref, step.at) and not _is_cleared_between(earlier.ref, step):
            for other, *_ in ancestry.history(earlier.loss):
                modules = nodes.called_modules(other) if nodes.saves(other) == nodes.saves(node) else []
                if modules and objects.may_be_same(modules[0], layer):
                    return True
    return False


def _is_cleared_between(start: Ref, step: Event) -> bool:
    found = filter(None, map(events.event, timeline.calls_between(start, step.at)))
    clearings = (each for each in found if each.action is Action.CLEAR)
    return any(ownership.covers(each.subject, step.subject) is not False for each in clearings)


def _saves_weight(node: Ref) -> bool:
    saved = nodes.saves(node)
    if not (saved & (Saves.WEIGHT | Saves.WEIGHT_ALWAYS) or nodes.is_unseen_module_call(node)):
        return False
    if not nodes.is_recorded(node) or not nodes.has_trained_weight(node):
        return False
    return not saved & Saves.WEIGHT or any(map(graph.requires_grad, nodes.arguments(node)))


def _is_held(node: Ref, holders: Sequence[Ref]) -> bool:
    """The layer is a holder or a part of one. A model that is only called by a holder's `forward` need not be."""
    layer, *outer = nodes.called_modules(node)
    own = [layer, *outer[: int(is_derived(node.value))]]
    return any(objects.is_part_of(each, holder) for each in (*own, *_owners(own[-1], outer)) for holder in holders)


def _owners(part: Ref, outer: list[Ref]) -> Iterator[Ref]:
    """The Modules around a layer, as long as each is reached through the `self` of the next."""
    for module in outer:
        if objects.is_part_of(part, module):
            yield module
            part = module


def _counts_changes(optimizer: Ref) -> bool:
    """It is one of torch's own, and not fused."""
    for made in objects.objects(optimizer):
        call = made.value
        if not (isinstance(call, Call) and callee_name(call).startswith("torch.optim.")):
            return False
        if "fused" in call.keywords and constants.truth(made.at(call.keywords["fused"])) is not False:
            return False
    return True
