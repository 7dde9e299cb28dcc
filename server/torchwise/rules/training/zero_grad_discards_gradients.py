from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import statements, training
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Handler
from torchwise.flow.resolve import constants, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership
from torchwise.flow.training.events import Action, Event, closure_of, event, events_beside
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind


@rule(Severity.WARNING, on={"zero_grad"}, fixes=["move"], yields_to=["step-without-backward"])
def zero_grad_discards_gradients(call: Call) -> Iterator[Finding]:
    """Gradients are cleared after a backward pass, before the step that should apply them.

    ## Why it matters
    Between `backward()` and `step()`, `zero_grad()` leaves the step nothing to apply, and the model does not learn.
    In a loop that accumulates gradients, clearing on every turn leaves only the last batch of each group.

    ## Example
    ```python
    for inputs, targets in loader:
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.zero_grad()
        optimizer.step()
    ```

    ## Instead
    ```python
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    ```

    ## Fix
    Moves the clearing before the backward pass, or after the step where gradients are accumulated. It is unsafe
    because it changes what the model learns.

    ## When to ignore
    When the step is meant to change nothing, as when it only creates the optimizer's state.
    """
    if (
        event(call)
        and not roles.is_test(call.function)
        and not any(isinstance(each, Handler) for each in call.blocks())
    ):
        # Without a loop, a caller may be the one that accumulates.
        clearings = filter(None, map(event, nesting.activations(call, nesting.loops_around)))
        yield from islice(filter(None, map(_judge, clearings)), 1)


def _judge(clearing: Event) -> Finding | None:
    loops = nesting.loops_around(clearing.at)
    everything = Gradients(None, loops[-1] if loops else None)
    pending = everything.last(clearing.at, Action.BACKWARD, Action.STEP).of(Action.BACKWARD)
    ahead = everything.next(clearing.at, Action.BACKWARD)
    if not pending and ahead.only(Action.BACKWARD) and not ahead.is_open:
        return None
    concerned = everything._replace(accepts=lambda each: _is_cleared_for(clearing, each))
    if step := next(iter(concerned.next(clearing.at, Action.STEP).of(Action.STEP)), None):
        watch = everything._replace(optimizer=step.subject)
        if backward := _emptied(clearing, step, watch):
            message = f"{quote(clearing.at)} clears the gradients before {quote(step.at)} has applied them"
            return _finding(clearing, backward, step, message)
        if backward := _cut_short(clearing, step, watch, pending):
            message = (
                f"{quote(clearing.at)} drops the gradients accumulated so far; the step sees only the last backward"
            )
            return _finding(clearing, backward, step, message)
    return None


def _is_cleared_for(clearing: Event, step: Event) -> bool:
    verdict = ownership.covers(clearing.subject, step.subject)
    if verdict is not None or clearing.subject is None or step.subject is None:
        return bool(verdict)
    # Where we cannot see the optimizer made, the only clearing beside the only step is the one for it.
    is_sole = len(events_beside(clearing.at, Action.CLEAR)) == 1 and events_beside(clearing.at, Action.STEP) == [step]
    is_unknown = not ownership.weights_of(step.subject).holders
    return is_sole and is_unknown and kinds.kind(clearing.subject) is Kind.MODULE


def _emptied(clearing: Event, step: Event, watch: Gradients) -> Event | None:
    """The backward pass whose gradients never reach the step."""
    before = watch.last(step.at, Action.BACKWARD, Action.OVERWRITE, Action.CLEAR, first_turn=True)
    if before.only(Action.CLEAR) != [clearing] or conditions.extra_guards(clearing.at, step.at):
        return None
    if closure_of(step):
        return None  # the closure runs a backward pass of its own
    is_refilled = watch.next(clearing.at, Action.BACKWARD, Action.STEP).of(Action.BACKWARD)
    if is_refilled and not conditions.extra_guards(step.at, clearing.at):
        return None
    lost = watch.last(clearing.at, Action.BACKWARD, Action.STEP, first_turn=True).only(Action.BACKWARD)
    return lost[0] if lost else None


def _cut_short(clearing: Event, step: Event, watch: Gradients, pending: list[Event]) -> Event | None:
    """A backward pass that is cleared away to make room for the next, with no step of any optimizer between."""
    last = watch.last(step.at, Action.BACKWARD, Action.OVERWRITE, Action.CLEAR, first_turn=True).only(Action.BACKWARD)
    if not (pending and last) or any(_uses_gradients(each.at) for each in (*pending, *last, step)):
        return None
    if any(each.agent for each in pending) and not _periodic(step, last[0]):
        return None  # a framework decides when the clearing takes effect
    is_unseen = watch.last(clearing.at, Action.BACKWARD, Action.STEP).of(Action.UNSEEN)
    if is_unseen or conditions.extra_guards(clearing.at, last[0].at):
        return None
    repeated = next((each for each in pending if each in last), None)
    if repeated:
        if not all(nesting.is_inside(clearing.at, loop) for loop in nesting.loops_around(repeated.at)[:1]):
            return None  # a new epoch drops what is left of the last accumulation
        is_inner = any(not nesting.is_inside(step.at, loop) for loop in nesting.loops_around(clearing.at)[:1])
        return repeated if is_inner or _periodic(step, repeated) else None
    suite = clearing.at.value.statement.siblings
    is_straight = all(each.at.value.statement.siblings is suite for each in (*pending, *last))
    is_earlier = pending[0].at.value.order < clearing.at.value.order and not _is_made_after(step, pending[0])
    return pending[0] if is_straight and is_earlier and len(events_beside(step.at, Action.STEP)) == 1 else None


def _is_made_after(step: Event, backward: Event) -> bool:
    """A backward pass from before the optimizer existed was not meant for its step."""
    earlier = backward.at.value
    made = [each.value for each in objects.objects(step.subject) if callee_name(each)] if step.subject else []
    return any(each.function is earlier.function and each.order > earlier.order for each in made)


def _periodic(step: Event, backward: Event) -> bool:
    guards = [each for each in conditions.extra_guards(step.at, backward.at) if nesting.is_periodic(each)]
    periods = [constants.constant(period) for guard in guards if (period := nesting.period(guard))]
    return bool(guards) and not any(each and each.value == 1 for each in periods)


def _uses_gradients(ref: Ref) -> bool:
    """They may be wanted for their own sake, as in an attack or an estimate of importance."""
    return any(site.value.function.body.reads_of("grad") for site in nesting.sites(ref))


def _finding(clearing: Event, backward: Event, step: Event, message: str) -> Finding:
    site = nesting.site_beside(clearing.at, step.at)
    is_local = site is not None and site.value.function.module is clearing.at.value.function.module
    return Finding(
        site if site and is_local else clearing.at,
        message,
        related=[Related(backward.at, "The gradients are computed here"), Related(step.at, "The step runs here")],
        fixes=[unsafe("move", "Move the clearing", _move(clearing, backward, step) if site == clearing.at else None)],
    )


def _move(clearing: Event, backward: Event, step: Event) -> Changes:
    call = clearing.at.value
    if not call.is_discarded:
        return None
    first = training.first_backward(step, backward)
    if first and training.is_available(call, first) and not conditions.extra_guards(clearing.at, backward.at):
        return statements.move(call.statement, above=first)
    if _uses_gradients(step.at) or len(events_beside(step.at, Action.STEP)) > 1:
        return None
    return statements.move(call.statement, below=step.at.value.statement)
