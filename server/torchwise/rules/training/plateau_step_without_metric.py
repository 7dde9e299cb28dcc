from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import nesting
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Try
from torchwise.flow.resolve import objects, roles
from torchwise.flow.training import schedules
from torchwise.flow.training.events import Action, event
from torchwise.rules.rule import Finding, Related, Severity, quote, rule

_PLATEAU = "torch.optim.lr_scheduler.ReduceLROnPlateau"


@rule(Severity.ERROR, on={"step"})
def plateau_step_without_metric(call: Call) -> Iterator[Finding]:
    """`ReduceLROnPlateau.step()` is called without the metric that it watches.

    ## Why it matters
    Unlike the other schedulers, it lowers the rate when a value stops improving, and has to be given that value.
    Without it the call raises `TypeError`, usually at the end of the first epoch.

    ## Example
    ```python
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for epoch in range(10):
        validation_loss = run_epoch()
        scheduler.step()
    ```

    ## Instead
    ```python
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    for epoch in range(10):
        validation_loss = run_epoch()
        scheduler.step(validation_loss)
    ```

    ## When to ignore
    When a setting chooses among several schedulers and never chooses this one. That case is only a warning.
    """
    schedule = None if call.arguments else event(call)
    if schedule is None or schedule.action is not Action.SCHEDULE or schedule.subject is None:
        return
    made = objects.objects(schedule.subject)
    plateaus = [each for each in made if schedules.scheduler_class(each) == _PLATEAU]
    if not plateaus or roles.expects_failure(call) or any(isinstance(block, Try) for block in call.blocks()):
        return
    is_certain = len(plateaus) == len(made)
    if _may_dispatch(schedule.at, schedule.subject, is_certain) or not (is_certain or _is_offered(plateaus[0], call)):
        return
    is_reached = schedules.is_unconditional(schedule.at, schedule.subject)
    yield Finding(
        call,
        f"{quote(call)} raises TypeError{'' if is_certain else ' when it is a `ReduceLROnPlateau`'}: "
        f"{'`ReduceLROnPlateau`' if is_certain else 'that scheduler'} needs the metric to watch",
        related=[Related(plateaus[0], "The scheduler is made here")],
        certainty=proven_if(is_certain and is_reached),
    )


def _may_dispatch(call: Ref, scheduler: Ref, is_certain: bool) -> bool:
    """A condition may keep this kind of scheduler away from the call."""
    if schedules.is_unconditional(call, scheduler) and not (call.value.guards() and _has_sibling_with_metric(call)):
        return False
    tests = [each for guard in nesting.guards_around(call) for each in nesting.test_of(guard).value.walk()]
    is_type_test = any(getattr(each, "name", "") in ("isinstance", "type", "__class__", "hasattr") for each in tests)
    is_periodic = all(map(nesting.is_periodic, nesting.guards_around(call)))
    return is_type_test or _has_sibling_with_metric(call) or not (is_certain and is_periodic)


def _has_sibling_with_metric(call: Ref) -> bool:
    assert isinstance(call.value, Call)
    path = getattr(call.value.receiver, "path", None)
    others = (each for each in call.value.function.body.calls if each.name == "step" and each.arguments)
    return any(getattr(each.receiver, "path", None) == path for each in others)


def _is_offered(plateau: Ref, call: Call) -> bool:
    """A factory that several programs share may offer kinds that this one never asks for."""
    return plateau.value.function.module is call.function.module or not plateau.value.guards()
