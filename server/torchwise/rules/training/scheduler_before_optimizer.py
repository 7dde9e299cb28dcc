from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import statements, training
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Return
from torchwise.flow.resolve import objects, roles
from torchwise.flow.training import repetition, schedules
from torchwise.flow.training.events import Action, Event, action, event, events_beside
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING, on={"step"}, fixes=["move"])
def scheduler_before_optimizer(call: Call) -> Iterator[Finding]:
    """The learning-rate scheduler steps before the optimizer's first step.

    ## Why it matters
    A scheduler sets the first rate when it is built. Stepping it first skips that rate, and brings the rest of the
    schedule forward by one step. Before torch 1.1 this order was the right one, so older code often has it.

    ## Example
    ```python
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10)
    for epoch in range(30):
        scheduler.step()
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    ```

    ## Instead
    ```python
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10)
    for epoch in range(30):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        scheduler.step()
    ```

    ## Fix
    Moves the call below the optimizer's step. It is unsafe because it changes the learning rates.

    ## When to ignore
    When you skip the first rate on purpose, as with a warm-up that starts at zero.
    """
    if call.arguments or action(call) is not Action.SCHEDULE or roles.is_test(call.function):
        return
    if roles.is_framework_method(call.function) and not call.loops():
        return
    for schedule in filter(None, map(event, nesting.activations(call, _is_decided))):
        if step := _later_step(schedule):
            yield Finding(
                call,
                f"{quote(call)} runs before the optimizer's first step, so the first learning rate is skipped",
                related=[Related(step.at, "The optimizer steps here")],
                fixes=[unsafe("move", "Step the scheduler after the optimizer", _move(schedule, step))],
            )
            return


def _is_decided(ref: Ref) -> bool:
    """No caller can change the answer: a step comes first, or the scheduler is made here."""
    schedule = event(ref)
    if schedule is None or schedule.subject is None:
        return True
    outermost = nesting.sites(ref)[-1]
    if any(each.at.value.order < outermost.value.order for each in events_beside(outermost, Action.STEP)):
        return True
    return all(
        isinstance(made.value, Call) and nesting.site_beside(made, outermost)
        for made in objects.objects(schedule.subject)
    )


def _later_step(schedule: Event) -> Event | None:
    assert schedule.subject is not None
    watch = Gradients(schedules.optimizer_of(schedule.subject))
    before = watch.last(schedule.at, Action.STEP, first_turn=True)
    made = objects.objects(schedule.subject)
    if any(map(schedules.is_resumed, made)) or not all(_precedes(each, made) for each in before.events):
        return None
    loop = next(
        (each for each in nesting.loops_around(schedule.at) if not repetition.varies(schedule.subject, each)), None
    )
    for step in watch._replace(loop=loop).next(schedule.at, Action.STEP).of(Action.STEP):
        if any(not _is_setting(guard, loop) for guard in conditions.extra_guards(schedule.at, step.at)):
            continue
        if loop is None and not _is_routine(schedule, made):
            continue
        if timeline.is_before(schedule.at, step.at):
            return step
    return None


def _precedes(earlier: Event, made: Sequence[Ref]) -> bool:
    """Code that we cannot see got the optimizer before the scheduler was made, or in order to make it."""
    return earlier.action is Action.UNSEEN and (
        earlier.at in made or all(timeline.is_before(earlier.at, each) for each in made)
    )


def _is_setting(guard: Ref, loop: Ref | None) -> bool:
    """A setting, such as `if scheduler is not None`, and no test of the turn, such as `if epoch > 0`."""
    parts = list(nesting.test_of(guard).value.walk())
    is_comparison = any(getattr(each, "operator", "") in (">", ">=", "<", "<=", "!=", "%") for each in parts)
    is_varying = loop is not None and any(repetition.varies(guard.at(each), loop) for each in parts)
    return not (is_comparison or is_varying or nesting.is_periodic(guard))


def _is_routine(schedule: Event, made: Sequence[Ref]) -> bool:
    """Outside any loop, a single step that only sets the schedule going is deliberate."""
    outermost = nesting.sites(schedule.at)[-1]
    is_made_here = any(isinstance(each.value, Call) and nesting.site_beside(each, outermost) for each in made)
    return (
        not (is_made_here or outermost.value.function.is_module_level)
        and len(events_beside(schedule.at, Action.SCHEDULE)) == 1
    )


def _move(schedule: Event, step: Event) -> Changes:
    moved, site = training.whole_statement(schedule.at.value), nesting.site_beside(step.at, schedule.at)
    if moved is None or site is None:
        return None
    anchor = next((each for each in site.value.statement.lineage() if each.siblings is moved.siblings), None)
    if anchor is None or any(isinstance(each, Return) for each in anchor.walk()):
        return None
    following = anchor.siblings[anchor.siblings.index(anchor) + 1 :][:1]
    if following and any(action(site.at(each)) is Action.UPDATE for each in following[0].values):
        anchor = following[0]
    return statements.move(moved, below=anchor)
