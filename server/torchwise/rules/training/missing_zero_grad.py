from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import statements, training
from torchwise.fixes.fix import unsafe
from torchwise.flow import objects, roles, sources
from torchwise.flow.definitions import Function
from torchwise.flow.inquiry import Ref
from torchwise.flow.names import callee_name
from torchwise.flow.training import nesting, ownership, repetition
from torchwise.flow.training.events import Action, Event, action, events_beside
from torchwise.flow.training.order import Watch
from torchwise.flow.values import Call, Defined
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING, on={"step", "optimizer_step"}, fixes=["insert"])
def missing_zero_grad(call: Call) -> Iterator[Finding]:
    """Backward and step repeat, and nothing clears the optimizer's gradients in between.

    ## Why it matters
    `backward()` adds to `.grad`, and `step()` leaves it as it is. Without a clearing, each step applies the sum of the
    gradients of all batches so far. Nothing raises; the model trains badly or diverges.

    ## Example
    ```python
    for inputs, targets in loader:
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    ```

    ## Instead
    ```python
    for inputs, targets in loader:
        loss = F.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    ```
    Clearing at the top of the loop, before `backward()` or after `step()` gives the same weights.

    ## Fix
    Inserts `zero_grad()` before the backward pass, or after the step where gradients are accumulated. It is unsafe
    because it changes what the model learns.

    ## When to ignore
    When the optimizer clears the gradients in its own `step`, or a hook does.
    """
    if action(call) is not Action.STEP or roles.is_test(call.function):
        return
    for step, watch in repetition.turns(call):
        closure = call.argument(0, "closure") if call.name == "step" and not step.scaler else None
        if finding := _in_closure(step, step.at.at(closure)) if closure else _between_steps(step, watch):
            yield finding
            return


def _between_steps(step: Event, watch: Watch) -> Finding | None:
    before = watch.last(step.at, Action.BACKWARD, Action.OVERWRITE)
    backwards = before.only(Action.BACKWARD)
    if not backwards or step.subject is None or any(_is_engine(each, step.subject) for each in backwards):
        return None
    repeats = [repetition.repeat_without(Action.CLEAR, step, each.at, watch) for each in backwards]
    if not all(repeats) or repeats[0] is None or _is_cleared_late(step, watch):
        return None
    backward, skipped = min(backwards, key=lambda each: each.at.value.order), repeats[0].skipped
    is_here = backward.at.value.function is step.at.value.function
    when = "on some turns" if skipped else "between calls" if repeats[0].is_presumed else "between steps"
    return Finding(
        backward.at if is_here else step.at,
        f"The gradients of {quote(step.subject)} are not cleared {when}, so its steps also apply earlier batches",
        related=[
            Related(step.at, "The step leaves the gradients as they are"),
            Related(backward.at, "This adds to the old gradients"),
            Related(skipped.at if skipped else None, "This clearing is skipped on some turns"),
        ],
        fixes=[unsafe("insert", "Clear the gradients", training.insert_clearing(step, backward))],
    )


def _is_engine(backward: Event, optimizer: Ref) -> bool:
    return backward.agent is not None and ownership.is_same(backward.agent, optimizer)


def _is_cleared_late(step: Event, watch: Watch) -> bool:
    clearings = watch.last(step.at, Action.BACKWARD, Action.CLEAR).of(Action.CLEAR)
    return any(
        nesting.runs_before(each.at, step.at) and not nesting.extra_guards(each.at, step.at) for each in clearings
    )


def _in_closure(step: Event, closure: Ref) -> Finding | None:
    made = [each.value for each in sources.sources(closure)]
    function = made[0].target if len(made) == 1 and isinstance(made[0], Defined) else None
    if (
        not isinstance(function, Function)
        or step.subject is None
        or function.module is not closure.value.function.module
    ):
        return None
    watch, end = Watch(step.subject), Ref(function.body.exit)
    backwards = watch.last(end, Action.BACKWARD).only(Action.BACKWARD)
    if not backwards or watch.last(end, Action.CLEAR, Action.OVERWRITE).events:
        return None
    # L-BFGS runs the closure many times in one step. The others run it once, so a clearing outside will do.
    is_lbfgs = {callee_name(each) for each in objects.objects(step.subject)} == {"torch.optim.LBFGS"}
    if not is_lbfgs and (not step.at.value.loops() or events_beside(step.at, Action.CLEAR, Action.OVERWRITE)):
        return None
    first = backwards[0].at.value
    is_here = first.function is function and function.parent is step.at.value.function
    is_only = (
        is_here and sum(action(each) is Action.BACKWARD for each in function.body.calls) == 1 and not first.loops()
    )
    inserted = statements.insert_above(first.statement, training.clearing_text(step.subject)) if is_only else None
    return Finding(
        first if is_here else step.at,
        f"The closure does not clear the gradients of {quote(step.subject)}, so each run adds to the last",
        related=[Related(step.at, "The step runs the closure"), Related(first, "This adds to the old gradients")],
        fixes=[unsafe("insert", "Clear the gradients", inserted)],
    )
