from __future__ import annotations

import re
from collections.abc import Iterator

from torchwise.fixes import training
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Definition, Loop
from torchwise.flow.resolve import constants, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import handling, loaders, schedules
from torchwise.flow.training.events import Action, Event
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.pytorch.training import is_scheduler_maker, takes_name_first
from torchwise.spec.training_stack import SCHEDULER_NAMES, WARM_UP_NAMES


@rule(Severity.WARNING, on=SCHEDULER_NAMES, fixes=["insert"])
def scheduler_never_stepped(call: Call) -> Iterator[Finding]:
    """A learning-rate scheduler is built for an optimizer that trains, and is never stepped.

    ## Why it matters

    A scheduler sets the first rate when it is built, and changes it only in `step()`. A decay then never happens. A
    warm-up stays at its start, which is a rate of zero for those of transformers and diffusers: nothing is learned.

    ## Example

    ```python
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    ```

    ## Instead

    ```python
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=epochs)
    for epoch in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        scheduler.step()
    ```

    ## Fix

    Inserts the step where the schedule's length shows that it belongs: after each batch, or after each epoch. It is
    unsafe because it changes the learning rates.

    ## When to ignore

    When the schedule is switched off on purpose. A decay whose step is commented out is only a hint.
    """
    name, made = callee_name(call), Ref(call)
    if not (kind_made_by(name) is Kind.SCHEDULER or is_scheduler_maker(name)) or roles.is_test(call.function):
        return
    optimizer = schedules.optimizer_of(made)
    if optimizer is None or not handling.is_never_stepped(made):
        return
    makers = objects.objects(optimizer)
    if makers and all(callee_name(each) and handling.is_never_stepped(each) for each in makers):
        return
    if _is_set_by_hand(call):
        return
    holder = call.parent if isinstance(call.parent, Definition) else None
    steps = Gradients(optimizer).next(made, Action.STEP).of(Action.STEP)
    is_stuck = _starts_at_zero(made, call)
    is_switched_off = holder is not None and not is_stuck and _is_commented_out(holder)
    yield Finding(
        call.func,
        f"{quote(holder or call.func)} is never stepped, so the learning rate stays "
        + ("at 0 and nothing is learned" if is_stuck else "at its first value"),
        related=[Related(each.at, "The optimizer steps here") for each in steps[:1]],
        fixes=[unsafe("insert", "Step the scheduler", _insert(made, holder, steps[0]) if len(steps) == 1 else None)],
        severity=Severity.HINT if is_switched_off else None,
    )


def _is_set_by_hand(call: Call) -> bool:
    """Its file assigns `group["lr"]`, so the rate follows a schedule of its own."""
    functions = (inner for root in call.function.module.mentioning("param_groups") for inner in root.with_nested())
    keys = (getattr(store.target, "index", None) for each in functions for store in each.body.stores)
    return any(getattr(key, "value", None) == "lr" for key in keys)


def _starts_at_zero(made: Ref, call: Call) -> bool:
    warm_up = call.argument(1 + takes_name_first(callee_name(call)), "num_warmup_steps")
    is_named = call.name != "get_scheduler" or _names_warm_up(made, call)
    return (
        call.name in WARM_UP_NAMES
        and is_named
        and warm_up is not None
        and constants.truth(made.at(warm_up)) is not False
    )


def _names_warm_up(made: Ref, call: Call) -> bool:
    given = call.argument(0, "name")
    literal = constants.constant(made.at(given)) if given else None
    return literal is not None and literal.value != "constant"


def _is_commented_out(holder: Definition) -> bool:
    name = re.escape((holder.path or "").rpartition(".")[2])
    units = (unit for root in holder.function.module.mentioning("step") for unit in root.units)
    return any(re.search(rf"#.*{name}\.step\(", unit.text) for unit in units)


def _insert(made: Ref, holder: Definition | None, step: Event) -> Changes:
    length, site = schedules.length_of(made), nesting.site_beside(step.at, made)
    loops = [site.at(each) for each in site.value.loops() if not each.holds(made.value)] if site else []
    if not (holder and length and site and loops) or roles.uses_framework(holder.function):
        return None
    if schedules.counts_turns(length, loops[-1]):
        outer = loops[-1].value
        assert isinstance(outer, Loop)
        return training.insert_schedule_step(holder, site.value, outer)
    is_per_batch = (
        site == step.at and loaders.runs_over_batches(loops[0]) and schedules.counts_batches(length, loops[0])
    )
    return training.insert_schedule_step(holder, site.value, None) if is_per_batch else None
