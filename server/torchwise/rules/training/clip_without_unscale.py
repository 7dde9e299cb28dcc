from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import statements, training
from torchwise.fixes.expressions import operand_text
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.values import Call
from torchwise.flow.training import clipping, ownership
from torchwise.flow.training.events import Action, Event, events_beside, is_enabled, occurrences
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.training import CLIPPING_NAMES


@rule(Severity.WARNING, on=CLIPPING_NAMES, fixes=["insert", "move"])
def clip_without_unscale(call: Call) -> Iterator[Finding]:
    """Gradients are clipped while a `GradScaler` still has them scaled.

    ## Why it matters
    `scaler.scale(loss)` multiplies the gradients by a factor that starts at 65,536. Clipping cuts them down to the
    limit, and `scaler.step` then divides them by that factor, so that they end up far smaller than the limit.

    ## Example
    ```python
    scaler = torch.amp.GradScaler()
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    ```

    ## Instead
    ```python
    scaler = torch.amp.GradScaler()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    ```

    ## Fix
    Inserts `scaler.unscale_(optimizer)`, or moves a later one up. It is unsafe because it changes what the model
    learns. There is none where the clipping runs more often than the step, since a second `unscale_` raises.

    ## When to ignore
    When the scaler is always disabled.
    """
    if clipping.limits(call):
        clips = (each for each in occurrences(call, Action.BACKWARD, Action.UNSCALE) if not each.agent)
        yield from islice(filter(None, map(_judge, clips)), 1)


def _judge(clip: Event) -> Finding | None:
    watch = Gradients(accepts=lambda each: _may_concern(each, clip))
    nearest = watch.last(clip.at, Action.BACKWARD, first_turn=True).of(Action.BACKWARD)
    scaled = next((each for each in nearest if each.scaler and is_enabled(each.scaler) is not False), None)
    if scaled is None or clipping.minds_scale(clip.at):
        return None
    watch = watch._replace(scaler=scaled.scaler)
    actions = Action.BACKWARD, Action.UNSCALE, Action.STEP, Action.CLIP, Action.OVERWRITE
    if scaled not in watch.last(clip.at, *actions, first_turn=True).only(Action.BACKWARD):
        return None
    assert scaled.scaler is not None
    following = watch.next(clip.at, Action.UNSCALE, Action.STEP).events
    if following and clip.at.value.guards() and not any(each.scaler for each in following):
        return None  # the branch without a scaler
    return Finding(
        clip.at,
        f"The gradients are clipped while {quote(scaled.scaler)} still has them scaled, so the step gets far less",
        related=[Related(scaled.at, "They are scaled here")],
        fixes=[_fix(clip, scaled, [each for each in following if each.scaler])],
    )


def _may_concern(found: Event, clip: Event) -> bool:
    if found.action is Action.CLIP:
        return found.at.value is not clip.at.value and not _are_for_two_optimizers(found, clip)
    is_per_optimizer = found.action in (Action.STEP, Action.UNSCALE)
    return not is_per_optimizer or ownership.updates(found.subject, clip.subject) is not False


def _are_for_two_optimizers(first: Event, second: Event) -> bool:
    optimizers = [each.subject for each in events_beside(second.at, Action.STEP)]
    return any(
        ownership.updates(each, first.subject) is False and ownership.updates(each, second.subject)
        for each in optimizers
    )


def _fix(clip: Event, scaled: Event, following: list[Event]) -> Fix | None:
    if len(following) != 1 or nesting.site_beside(following[0].at, clip.at) != following[0].at:
        return None
    (later,), statement = following, clip.at.value.statement
    assert later.scaler is not None
    if later.subject is None or not all(
        training.is_available(each.value, statement) for each in (later.scaler, later.subject)
    ):
        return None
    is_as_often = not conditions.extra_guards(later.at, clip.at) and clip.at.value.loops() == later.at.value.loops()
    steps = [each for each in events_beside(clip.at, Action.STEP) if _may_concern(each, clip)]
    is_for_one = ownership.updates(later.subject, clip.subject) or not any(
        each.subject and ownership.are_separate(each.subject, later.subject)
        for each in steps
        if _share_backward(each, scaled)
    )
    if not (is_as_often and is_for_one) or conditions.extra_guards(scaled.at, clip.at):
        return None
    if later.action is Action.UNSCALE:
        is_level = not conditions.extra_guards(clip.at, later.at)
        moved = statements.move(later.at.value.statement, above=statement) if is_level else None
        return unsafe("move", "Unscale the gradients first", moved)
    if _may_unscale_unseen(clip):
        return None
    text = f"{operand_text(later.scaler.value)}.unscale_({later.subject.value.text})"
    return unsafe("insert", "Unscale the gradients first", statements.insert_above(statement, text))


def _share_backward(step: Event, backward: Event) -> bool:
    return backward in Gradients().last(step.at, Action.BACKWARD, first_turn=True).events


def _may_unscale_unseen(clip: Event) -> bool:
    """A second `unscale_` would raise, and a closure or a callback may hold the first."""
    root = clip.at.value.function.root
    inner = (each for each in root.with_nested() if each is not clip.at.value.function)
    return root.mentions("unscale_") and any(each.body.reads_of("unscale_") for each in inner)
