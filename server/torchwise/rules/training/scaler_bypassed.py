from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import expressions, statements, training
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import classes
from torchwise.flow.training import clipping, ownership
from torchwise.flow.training.events import Action, Event, action, events_beside, is_enabled, occurrences
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING, on={"step"}, fixes=["replace", "remove"])
def scaler_bypassed(call: Call) -> Iterator[Finding]:
    """`optimizer.step()` follows a scaled backward pass, instead of or beside `scaler.step(optimizer)`.

    ## Why it matters
    `scaler.step` unscales the gradients, and skips the step if they have overflowed. A direct step applies them up to
    65,536 times too large, infinities included. Beside `scaler.step`, it applies each batch a second time.

    ## Example
    ```python
    scaler = torch.amp.GradScaler()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    optimizer.step()
    ```

    ## Instead
    ```python
    scaler = torch.amp.GradScaler()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    ```

    ## Fix
    Steps through the scaler, or removes the call if the scaler steps this optimizer already. It is unsafe because it
    changes what the model learns.

    ## When to ignore
    When you unscale the gradients and check them for overflow yourself.
    """
    owner = call.function.owner
    is_own_scaler = owner and classes.method(classes.lineage(owner), "scale")
    may_scale = any(map(call.function.module.mentioning, ("scale", "scaler", "GradScaler")))
    if may_scale and not (call.arguments or is_own_scaler) and action(call) is Action.STEP:
        yield from islice(filter(None, map(_judge, occurrences(call, Action.BACKWARD))), 1)


def _judge(step: Event) -> Finding | None:
    watch = Gradients(step.subject)
    backwards = watch.last(step.at, Action.BACKWARD, Action.OVERWRITE, first_turn=True).only(Action.BACKWARD)
    scaled = next((each for each in backwards if each.scaler and is_enabled(each.scaler) is not False), None)
    if scaled is None or clipping.minds_scale(step.at):
        return None
    if not all(map(nesting.is_periodic, conditions.extra_guards(step.at, scaled.at))):
        return None  # it may be the branch without a scaler, or a check for overflow
    watch = watch._replace(scaler=scaled.scaler)
    around = (
        watch.last(step.at, Action.BACKWARD, Action.STEP, first_turn=True),
        watch.next(step.at, Action.BACKWARD, Action.STEP),
    )
    twins = [each for reached in around for each in reached.of(Action.STEP) if each.scaler and _is_twin(each, step)]
    if around[0].of(Action.UNSEEN) or (not twins and _has_own_backward(step)):
        return None
    assert scaled.scaler is not None
    if twins:
        is_spare = not conditions.extra_guards(twins[0].at, step.at) and step.at.value.is_discarded
        return Finding(
            step.at,
            f"{quote(step.at)} steps a second time beside {quote(twins[0].at)}, and without its check for overflow",
            related=[Related(twins[0].at, "The scaler steps this optimizer here")],
            fixes=[
                unsafe(
                    "remove", "Remove the second step", statements.remove(step.at.value.statement) if is_spare else None
                )
            ],
        )
    is_unscaled = watch.last(step.at, Action.BACKWARD, Action.UNSCALE).of(Action.UNSCALE)
    harm = "an overflow reaches the weights" if is_unscaled else "it applies gradients that are still scaled"
    return Finding(
        step.at,
        f"{quote(step.at)} bypasses {quote(scaled.scaler)}, so {harm}",
        related=[Related(scaled.at, "The gradients are scaled here")],
        fixes=[_step_through(step, scaled)],
    )


def _is_twin(other: Event, step: Event) -> bool:
    return bool(other.subject and step.subject and ownership.is_same(other.subject, step.subject))


def _has_own_backward(step: Event) -> bool:
    """An unscaled backward pass came earlier in the same turn, and may be the one for this optimizer."""
    return any(
        each.scaler is None
        and each.at.value.order < step.at.value.order
        and not conditions.extra_guards(each.at, step.at)
        for each in events_beside(step.at, Action.BACKWARD)
    )


def _step_through(step: Event, scaled: Event) -> Fix | None:
    call, scaler = step.at.value, scaled.scaler
    if not (scaler and step.subject and call.is_discarded and training.is_available(scaler.value, call.statement)):
        return None
    steps = events_beside(step.at, Action.STEP)
    updates = [each for each in events_beside(step.at, Action.UPDATE) if each.at.value.order > scaled.at.value.order]
    is_updated_early = any(each.at.value.order < call.order for each in updates)
    if conditions.extra_guards(scaled.at, step.at) or is_updated_early or (not updates and len(steps) > 1):
        return None
    name = expressions.operand_text(scaler.value)
    replaced = expressions.replace(call, f"{name}.step({step.subject.value.text})")
    updated = [] if updates else statements.insert_below(call.statement, f"{name}.update()")
    return unsafe("replace", "Step through the scaler", replaced, updated)
