from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torchwise.fixes import statements
from torchwise.fixes.expressions import operand_text
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import roles
from torchwise.flow.training import ownership, repetition
from torchwise.flow.training.events import Action, Event, event, events_beside, is_enabled
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.ERROR, on={"step"}, fixes=["insert"])
def scaler_missing_update(call: Call) -> Iterator[Finding]:
    """`scaler.step(optimizer)` runs again with no `scaler.update()` in between.

    ## Why it matters
    A `GradScaler` allows one step for each optimizer between two updates, so the second raises `RuntimeError`.
    A CUDA scaler disables itself on a machine without a GPU, and the fault stays hidden there.

    ## Example
    ```python
    scaler = torch.amp.GradScaler()
    for batch in loader:
        optimizer.zero_grad()
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)
    ```

    ## Instead
    ```python
    scaler = torch.amp.GradScaler()
    for batch in loader:
        optimizer.zero_grad()
        scaler.scale(model(batch).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    ```
    With several optimizers, update once, after the last of them has stepped.

    ## Fix
    Inserts `scaler.update()` after the step. It is unsafe, because the scale then changes as training goes on.

    ## When to ignore
    When the scaler is always disabled. Where a setting decides that, the finding is only a warning.
    """
    found = event(call) if call.arguments else None
    if not (found and found.scaler) or roles.is_test(call.function) or roles.expects_failure(call):
        return
    for step, watch in repetition.turns(call, Action.UPDATE):
        assert step.scaler is not None
        repeat = repetition.repeat_without(
            Action.UPDATE, step, step.at, watch._replace(accepts=partial(_is_rival, step))
        )
        if repeat is None or is_enabled(step.scaler) is False or _has_later_step(step, repeat.earlier):
            continue
        is_certain = is_enabled(step.scaler) and not (
            repeat.is_presumed or repeat.skipped or conditions.may_be_caught(call)
        )
        yield Finding(
            call,
            f"{quote(call)} runs again before any `update()`, so an enabled scaler raises RuntimeError",
            related=[
                Related(repeat.earlier.at, "The optimizer has stepped here already"),
                Related(
                    repeat.skipped.at if repeat.skipped else None,
                    "This update is skipped on some turns",
                    is_witness=False,
                ),
            ],
            fixes=[unsafe("insert", "Update the scaler", None if repeat.skipped else _insert(step, repeat.earlier))],
            certainty=proven_if(is_certain),
        )
        return


def _is_rival(earlier: Event, step: Event) -> bool:
    return bool(earlier.scaler and step.scaler and ownership.is_same(earlier.scaler, step.scaler))


def _has_later_step(step: Event, earlier: Event) -> bool:
    """One update after the last optimizer serves them all, so that step gets the finding."""
    call = step.at.value
    later = (each for each in events_beside(step.at, Action.STEP) if each.at.value.order > call.order)
    is_next_turn = earlier.at.value.order >= call.order
    return is_next_turn and any(_is_rival(each, step) and each.at.value.block is call.block for each in later)


def _insert(step: Event, earlier: Event) -> Changes:
    assert step.scaler is not None
    if nesting.site_beside(earlier.at, step.at) != earlier.at or not earlier.at.value.is_discarded:
        return None
    anchor = earlier.at.value if earlier.at.value.order < step.at.value.order else step.at.value
    if step.subject and anchor.loops() and repetition.varies(step.subject, step.at.at(anchor.loops()[0])):
        anchor = anchor.loops()[0]
    others = [
        each for each in events_beside(step.at, Action.STEP) if _is_rival(each, step) and each not in (step, earlier)
    ]
    if any(each.at.value.order > anchor.order for each in others):
        return None
    return statements.insert_below(anchor.statement, f"{operand_text(step.scaler.value)}.update()")
