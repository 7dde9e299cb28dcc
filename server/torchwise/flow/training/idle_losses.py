"""Losses that are computed for a training step, and that no backward pass starts from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Definition, Op, Param, Return, Value
from torchwise.flow.resolve import calls
from torchwise.flow.training import hooks, loss_paths, ownership, repetition
from torchwise.flow.training.events import Action, Event, closure_of
from torchwise.flow.training.watch import Gradients, Nearest


class IdleStep(NamedTuple):
    step: Event
    #: The assignment of the loss that was computed for it.
    loss: Ref
    #: What last happened to the gradients.
    before: Nearest


def idle_steps(call: Ref) -> Iterator[IdleStep]:
    """An optimizer's step, for each chain of callers in which it follows a loss but no backward pass."""
    for step, watch, before in _steps_without_gradients(call):
        loss = last_loss(_turn_before(step.at, watch))
        # Unseen code that runs before the loss exists cannot have differentiated it.
        unseen = [each.at for each in before.of(Action.UNSEEN)]
        if loss and not any(_is_between(each, loss, step.at) for each in unseen) and _is_left_out(loss, step):
            yield IdleStep(step, loss, before)


def last_loss(steps: Iterable[Ref]) -> Ref | None:
    """The first of these that assigns a loss, and is no running total."""
    assignments = (each for each in steps if isinstance(each.value, Definition) and not _is_total(each.value))
    return next((each for each in assignments if loss_paths.is_loss(each) or _holds_loss(each)), None)


def _holds_loss(assignment: Ref) -> bool:
    """It is a model's output, whose `loss` is read."""
    assert isinstance(assignment.value, Definition)
    fields = (read.parent for read in assignment.value.reads if isinstance(read.parent, Attr))
    return any(loss_paths.is_loss(assignment.at(each)) for each in fields if each.name == "loss")


def lacks_backward(forward: Ref) -> bool:
    """A pass belongs to a training step whose `backward()` or `return loss` was forgotten."""
    for ref in nesting.activations(forward, nesting.loops_around):
        sites = nesting.sites(ref)
        if any(hooks.returns_no_loss(site.value.function) for site in sites):
            return True
        loops = nesting.loops_around(ref)
        steps = Gradients(None, loops[0] if loops else None).next(ref, Action.STEP, Action.BACKWARD).of(Action.STEP)
        if any(any(_steps_without_gradients(each.at)) for each in steps):
            return True
    return False


def _steps_without_gradients(call: Ref) -> Iterator[tuple[Event, Gradients, Nearest]]:
    """No backward pass that we can see has run for them."""
    for step, watch in repetition.turns(call, Action.CLEAR):
        nearest = watch._replace(optimizer=None).last(step.at, Action.BACKWARD, Action.STEP, Action.CLEAR)
        if step.subject is None or nearest.of(Action.BACKWARD) or closure_of(step) or not conditions.may_run(step.at):
            continue
        others = watch._replace(accepts=partial(_may_serve, step))
        before = others.last(step.at, Action.BACKWARD, Action.OVERWRITE, Action.CLEAR)
        if not before.of(Action.BACKWARD, Action.OVERWRITE) and (before.of(Action.CLEAR) or watch.loop):
            yield step, watch, before


def _turn_before(step: Ref, watch: Gradients) -> Iterator[Ref]:
    """Latest first: what stands before a step in its turn of the loop, in its function and in the callers."""
    for site in nesting.sites(step):
        value, body = site.value, site.value.function.body
        loop = watch.loop.value if watch.loop and nesting.site_beside(watch.loop, site) == watch.loop else None
        start = loop.order if loop else body.near(value).start
        yield from map(site.at, reversed(body.values[start : value.order]))
        if loop:
            return


def _is_between(ref: Ref, first: Ref, last: Ref) -> bool:
    return not (timeline.is_before(ref, first) or timeline.is_before(last, ref))


def _is_total(assignment: Definition) -> bool:
    value = assignment.value
    if not (isinstance(value, Op) and value.operator == "+"):
        return isinstance(value, Param)
    return bool(getattr(value.operands[0], "carried", ())) or (value.in_place and not isinstance(assignment, Binding))


def _is_left_out(loss: Ref, step: Event) -> bool:
    """Nothing differentiates it before the step, here or out of sight."""
    assignment = loss.value
    assert isinstance(assignment, Definition)
    if grad_mode(loss).mode is Mode.OFF or conditions.exclude_each_other(loss, step.at):
        return False
    passes = [each for each, _ in loss_paths.passes_to(loss)]
    if any(frame.function.mentions("backward") for each in passes for frame in calls.callees(each)):
        return False
    found = fate(assignment.value)
    if found.backward:
        return timeline.is_before(Ref(step.at.value), found.backward)
    is_kept = all(isinstance(each.value, Return) for each in found.escapes)
    site = nesting.site_beside(step.at, loss)
    early = (each for each in found.unseen if not (site and timeline.is_before(Ref(site.value), each)))
    is_unseen = any(getattr(each.value, "name", "") != "update" for each in early)
    between = (each.value for each in timeline.calls_between(loss, step.at))
    return is_kept and not (found.is_inspected or is_unseen or any(map(_may_differentiate, between)))


def _may_differentiate(call: Value) -> bool:
    return isinstance(call, Call) and "backward" in call.name.lower()


def _is_for_others(backward: Event, step: Event) -> bool:
    """Another optimizer has stepped on it, and it reaches none of this one's Modules."""
    if backward.action is not Action.BACKWARD or backward.subject is None or step.subject is None:
        return False
    following = Gradients().next(backward.at, Action.STEP).of(Action.STEP)
    owned = ownership.weights_of(step.subject)
    if not (following and owned.is_complete) or any(each.at.value is step.at.value for each in following):
        return False
    modules = [module for each, module in loss_paths.passes_to(backward.subject) if not loss_paths.loss_name(each)]
    return bool(modules) and all(ownership.are_disjoint(each, holder) for each in modules for holder in owned.holders)


def _may_serve(step: Event, found: Event) -> bool:
    return not _is_for_others(found, step)
