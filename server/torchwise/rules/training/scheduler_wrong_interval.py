from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import kinds, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import hooked_schedules, loaders, ownership, repetition, schedules
from torchwise.flow.training.events import Action, Event, action, event, events_in
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.training_stack import SCHEDULER_NAMES

_DECAYS_IN_STAGES = ("torch.optim.lr_scheduler.StepLR", "torch.optim.lr_scheduler.MultiStepLR")
#: A rate that is cut by less than this at a time may be meant to decay smoothly, batch by batch.
_GENTLE_DECAY = 0.5


@rule(Severity.WARNING, on={"step", *SCHEDULER_NAMES})
def scheduler_wrong_interval(call: Call) -> Iterator[Finding]:
    """A schedule is sized in batches and stepped once an epoch, or sized in epochs and stepped on every batch.

    ## Why it matters
    A scheduler only counts the calls of its `step`. Stepped too seldom, it never leaves its warm-up. Stepped too often,
    it runs through the whole schedule in the first epoch.

    Lightning steps what `configure_optimizers` returns once an epoch, unless it comes as
    `{"scheduler": scheduler, "interval": "step"}`.

    ## Example
    ```python
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=10, steps_per_epoch=len(loader))
    for epoch in range(10):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        scheduler.step()
    ```

    ## Instead
    ```python
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, epochs=10, steps_per_epoch=len(loader))
    for epoch in range(10):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            scheduler.step()
    ```

    ## When to ignore
    When an epoch has a single batch, or the rate is meant to cycle within each epoch.
    """
    if call.name != "step":
        yield from _by_framework(call)
        return
    if call.arguments or action(call) is not Action.SCHEDULE or roles.is_test(call.function):
        return
    found = nesting.activations(call, lambda each: len(nesting.loops_around(each)) > 1)
    yield from islice(filter(None, map(_judge, filter(None, map(event, found)))), 1)


def _by_framework(call: Call) -> Iterator[Finding]:
    handed = hooked_schedules.handed_over(Ref(call))
    unit = hooked_schedules.unit_of(Ref(call)) if handed else None
    if handed and unit and unit != handed.interval:
        harm = {
            "step": 'in batches but stepped once an epoch, so it barely advances; return it with `"interval": "step"`',
            "epoch": "in epochs but stepped on every batch, so it ends far too early",
        }
        related = [Related(handed.at, f"It is returned with the interval `{handed.interval}`")]
        yield Finding(call.func, f"{quote(call.func)} is sized {harm[unit]}", related)


def _judge(schedule: Event) -> Finding | None:
    assert schedule.subject is not None
    made = objects.objects(schedule.subject)
    lengths = [length for each in made if (length := schedules.length_of(each))]
    loops = [each for each in nesting.loops_around(schedule.at) if not repetition.varies(schedule.subject, each)]
    if not loops or not made or len(lengths) < len(made):
        return None
    optimizer = schedules.optimizer_of(schedule.subject)
    steps = [
        each
        for each in events_in(loops[0], Action.STEP)
        if not (optimizer and each.subject and ownership.are_separate(optimizer, each.subject))
    ]
    if not steps or not schedules.is_unconditional(schedule.at, schedule.subject, steps[0].at):
        return None
    inner = [_innermost_loop(each) for each in steps]
    related = [Related(lengths[0], "The schedule is sized here")]
    if loops[0] not in inner and inner[0] and not _is_stepped_in(inner[0], schedule.subject):
        if not all(schedules.counts_batches(each, inner[0]) for each in lengths):
            return None
        message = f"{quote(schedule.subject)} is sized in batches but stepped once an epoch, so it barely advances"
        return Finding(schedule.at, message, related)
    if len(loops) < 2 or loops[0] not in inner or not loaders.runs_over_batches(loops[0]):
        return None
    if all(_is_sized_in_epochs(*pair, loops[0], loops[1]) for pair in zip(made, lengths, strict=True)):
        message = f"{quote(schedule.subject)} is sized in epochs but stepped on every batch, so it ends far too early"
        return Finding(schedule.at, message, related)
    return None


def _innermost_loop(step: Event) -> Ref | None:
    loops = nesting.loops_around(step.at)
    return next((each for each in loops if not (step.subject and repetition.varies(step.subject, each))), None)


def _is_stepped_in(loop: Ref, scheduler: Ref) -> bool:
    return any(each.subject and ownership.is_same(each.subject, scheduler) for each in events_in(loop, Action.SCHEDULE))


def _is_sized_in_epochs(made: Ref, length: Ref, batch_loop: Ref, epoch_loop: Ref) -> bool:
    name = callee_name(made)
    if name.endswith(("WarmRestarts", "CyclicLR")) or schedules.counts_batches(length, batch_loop):
        return False
    assert isinstance(made.value, Call)
    if "steps_per_epoch" in made.value.keywords:
        return False
    if schedules.counts_turns(length, epoch_loop):
        return True
    stage, epochs = schedules.literal_number(length), schedules.literal_turns(epoch_loop)
    gamma = made.value.argument(2, "gamma")
    decay = schedules.literal_number(made.at(gamma)) if gamma else 0.1
    is_steep = name in _DECAYS_IN_STAGES and decay is not None and decay <= _GENTLE_DECAY
    batches = loaders.iterated(batch_loop)
    is_loader = batches is not None and kinds.kind(batches) is Kind.LOADER
    return is_steep and is_loader and stage is not None and epochs is not None and stage < epochs
