from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import expressions, statements, training
from torchwise.fixes.fix import Changes, Fix, unsafe
from torchwise.flow.control import nesting, timeline
from torchwise.flow.ir.values import Call
from torchwise.flow.training import clipping, micro_batches, ownership
from torchwise.flow.training.events import Action, Event, action, events_beside, occurrences
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.training import CLIPPING_NAMES
from torchwise.spec.training_stack import STEPPING_FLAG


@rule(Severity.WARNING, on=CLIPPING_NAMES, fixes=["move", "guard"])
def clip_grad_misplaced(call: Call) -> Iterator[Finding]:
    """Gradients are clipped before the backward pass, after the step, or after every micro-batch.

    ## Why it matters
    Clipping changes the gradients that exist when it runs. Before `backward()` the new ones are not there yet, and
    after `step()` they have been applied. Either way the step is not limited, and nothing says so.

    Where gradients are accumulated, clipping each micro-batch shrinks the partial sum again and again, so the last
    batch counts most. With Accelerate, clip under `if accelerator.sync_gradients:`.

    ## Example
    ```python
    for batch in loader:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    ```

    ## Instead
    ```python
    for batch in loader:
        optimizer.zero_grad()
        model(batch).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    ```

    ## Fix
    Moves the call to just before the step, or puts Accelerate's clipping under `sync_gradients`. Both are unsafe
    because they change what the model learns. There is none where the gradients would still be scaled there.

    ## When to ignore
    When the call is only there to measure the norm.
    """
    if clipping.limits(call):
        yield from islice(filter(None, map(_judge, occurrences(call, Action.STEP))), 1)


def _judge(clip: Event) -> Finding | None:
    loops = nesting.loops_around(clip.at)
    watch = Gradients(None, loops[-1] if loops else None, accepts=lambda each: _may_concern(each, clip))
    after = watch.next(clip.at, Action.BACKWARD, Action.STEP, Action.OVERWRITE)
    if after.of(Action.STEP, Action.OVERWRITE):
        return _on_every_micro_batch(clip, watch, after.only(Action.BACKWARD, Action.STEP))
    before = watch.last(clip.at, Action.BACKWARD, Action.STEP, Action.OVERWRITE, first_turn=True)
    if before.of(Action.BACKWARD, Action.UNSEEN, Action.OVERWRITE):
        return None
    if after.only(Action.BACKWARD) and all(timeline.is_before(clip.at, each.at) for each in after.events):
        steps = watch.next(after.events[0].at, Action.STEP).of(Action.STEP)
        is_own_turn = steps and timeline.is_before(clip.at, steps[0].at)
        if is_own_turn and not any(ownership.updates(each.subject, clip.subject) for each in before.events):
            return _finding(
                clip, steps, "before the backward pass", Related(after.events[0].at, "They are computed here")
            )
    if not before.events or clipping.is_measured(clip.at):
        return None
    is_certain = all(ownership.updates(each.subject, clip.subject) for each in before.events)
    if after.of(Action.UNSEEN) and not is_certain:
        return None
    if is_certain or any(action(each) is Action.BACKWARD for each in nesting.steps_of_function(clip.at)):
        return _finding(clip, before.events, "after the step", Related(before.events[0].at, "They are applied here"))
    return None


def _on_every_micro_batch(clip: Event, watch: Gradients, following: list[Event]) -> Finding | None:
    steps = [each for each in following if each.action is Action.STEP]
    is_framework = micro_batches.is_unsynced(clip)
    if not steps or not (is_framework or micro_batches.precedes_more(clip, watch, steps)):
        return None
    moved = _move(clip, steps[0]) if len(steps) == 1 and not is_framework else None
    return Finding(
        clip.at,
        "The gradients are clipped after every micro-batch, not once before the step, which distorts their sum"
        + (f"; clip only if `{STEPPING_FLAG}`" if is_framework else ""),
        related=[Related(steps[0].at, "Only some turns step")],
        fixes=[_guard(clip) if is_framework else unsafe("move", "Clip just before the step", moved)],
    )


def _guard(clip: Event) -> Fix | None:
    statement = clip.at.value.statement
    if clip.agent is None or not clip.at.value.is_discarded:
        return None
    header = f"if {expressions.operand_text(clip.agent.value)}.{STEPPING_FLAG}:"
    return unsafe("guard", "Clip only on the turns that step", statements.wrap_in_block(statement, statement, header))


def _may_concern(found: Event, clip: Event) -> bool:
    return found.action is not Action.STEP or ownership.updates(found.subject, clip.subject) is not False


def _finding(clip: Event, steps: list[Event], when: str, related: Related) -> Finding:
    return Finding(
        clip.at,
        f"The gradients are clipped {when}, so the clipping does not limit {quote(steps[0].at)}",
        related=[related],
        fixes=[unsafe("move", "Clip just before the step", _move(clip, steps[0]) if len(steps) == 1 else None)],
    )


def _move(clip: Event, step: Event) -> Changes:
    call, anchor = clip.at.value, step.at.value.statement
    moved = training.whole_statement(call)
    if moved is None or nesting.site_beside(step.at, clip.at) != step.at:
        return None
    if step.scaler and not Gradients(step.subject).last(step.at, Action.UNSCALE, Action.BACKWARD).only(Action.UNSCALE):
        return None
    others = events_beside(step.at, Action.STEP)
    is_clear = len(others) == 1 or ownership.updates(step.subject, clip.subject)
    is_within = any(each.siblings is moved.siblings for each in anchor.lineage())
    is_ready = all(training.is_available(each, anchor) for each in moved.walk())
    return statements.move(moved, above=anchor) if is_clear and is_within and is_ready else None
