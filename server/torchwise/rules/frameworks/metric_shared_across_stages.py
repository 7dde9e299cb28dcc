from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import conditions, nesting, paths
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Name
from torchwise.flow.resolve import calls, classes, library_objects, objects, roles
from torchwise.flow.resolve.names import is_mentioned, resolve
from torchwise.flow.training import events
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.libraries import lightning
from torchwise.spec.libraries.torchmetrics import COMPUTE, METRIC, RESET, UPDATE


class _Use(NamedTuple):
    #: `UPDATE`, `COMPUTE` or `RESET`.
    action: str
    at: Ref
    metric: Ref


@rule(Severity.WARNING, on={COMPUTE}, needs={COMPUTE, "validation_step", "class"})
def metric_shared_across_stages(subject: Class | Call) -> Iterator[Finding]:
    """One TorchMetrics object collects both training and validation batches.

    ## Why it matters
    A metric adds every batch to its state until it is reset. Lightning validates in the middle of a training epoch,
    so a shared object reports a mixture of both, in which the many training batches prevail. A hand-written loop
    without a `reset()` between the stages does the same. Validation then looks better than it is.

    ## Example
    ```python
    import lightning as L
    import torchmetrics

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.error = torchmetrics.MeanAbsoluteError()

        def training_step(self, batch):
            self.error(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.error(self(batch[0]), batch[1])
            self.log("val_error", self.error)
    ```

    ## Instead
    ```python
    import lightning as L
    import torchmetrics

    class Task(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.train_error = torchmetrics.MeanAbsoluteError()
            self.val_error = torchmetrics.MeanAbsoluteError()

        def training_step(self, batch):
            self.train_error(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.val_error(self(batch[0]), batch[1])
            self.log("val_error", self.val_error)
    ```

    ## When to ignore
    When you mean to report one figure over both. Code that uses only the value which each call returns for its own
    batch is not reported.
    """
    if not is_mentioned(METRIC.partition(".")[0]):
        return
    pairs = _in_hooks(subject) if isinstance(subject, Class) else _in_loops(subject)
    module = subject.module if isinstance(subject, Class) else subject.function.module
    for later, earlier in pairs:
        if later.at.value.function.module is module and not roles.is_test(later.at.value.function):
            yield Finding(
                later.at,
                f"{quote(later.metric)} collects both training and validation batches, so its result mixes them; "
                "give each stage a metric of its own",
                related=[Related(earlier.at, "The other stage adds to it here")],
            )
            return


def _in_hooks(cls: Class) -> Iterator[tuple[_Use, _Use]]:
    if not classes.method([cls], "validation_step") or library_objects.declared_base(cls) != lightning.MODULE:
        return
    training, validation = _uses_in(cls, "training_step"), _uses_in(cls, "validation_step")
    for later in (each for each in validation if each.action == UPDATE):
        earlier = next(iter(_of(later, UPDATE, training)), None)
        if earlier is None or _of(later, RESET, training):
            continue
        before = _uses_in(cls, "on_validation_start", "on_validation_epoch_start")
        after = [*validation, *_uses_in(cls, "on_validation_epoch_end", "on_validation_end", "validation_epoch_end")]
        is_validation_mixed = _of(later, COMPUTE, after) and not _of(later, RESET, before)
        if is_validation_mixed or _of(later, COMPUTE, _uses_in(cls, "on_train_epoch_end", "training_epoch_end")):
            yield later, earlier


def _uses_in(cls: Class, *hooks: str) -> list[_Use]:
    methods = filter(None, (classes.method(classes.lineage(cls), name) for name in hooks))
    steps = (step for each in methods for step in nesting.steps_of_function(Ref(each.body.entry)))
    return [use for step in steps if isinstance(step.value, Call) for use in _uses(step) if conditions.may_run(step)]


def _of(use: _Use, action: str, others: Sequence[_Use]) -> list[_Use]:
    return [each for each in others if each.action == action and objects.may_be_same(each.metric, use.metric)]


def _in_loops(call: Call) -> Iterator[tuple[_Use, _Use]]:
    if roles.is_framework_method(call.function) or not any(each.action == COMPUTE for each in _uses(Ref(call))):
        return
    for context in nesting.contexts(call):
        for later in (each for use in _uses(context) for each in _last(use, None) if each.action == UPDATE):
            if (trains := _is_for_training(later)) is not None:
                yield from ((later, each) for each in _last(later, trains) if each.action == UPDATE)


def _last(start: _Use, stage: bool | None) -> list[_Use]:
    """The resets and updates that come last before a use, passing by the updates of one stage."""

    def stops(step: Ref) -> list[_Use]:
        own = _uses(step) if isinstance(step.value, Call) else ()
        updates = (each for each in _of(start, UPDATE, own) if stage is None or _is_for_training(each) is (not stage))
        return [*_of(start, RESET, own), *updates]

    return [each for hit in paths.look_back(start.at, lambda step: bool(stops(step))).hits for each in stops(hit)]


def _is_for_training(update: _Use) -> bool | None:
    loops = nesting.loops_around(update.at)
    return events.trains(loops[0]) if loops else None


@fact(on_cycle=())
def _uses(step: Ref) -> Sequence[_Use]:
    call = step.value
    assert isinstance(call, Call)
    if call.receiver and call.name in (UPDATE, COMPUTE, RESET):
        found = [(call.name, call.receiver)]
    elif call.name in lightning.LOGGING_METHODS:
        given = (part for each in call.arguments for part in (each.items if isinstance(each, Collection) else [each]))
        found = [(COMPUTE, each) for each in given if isinstance(each, Name | Attr)]
    else:
        is_object = call.args and resolve(call.func) is None and not calls.helpers_called(step)
        found = [(UPDATE, call.func)] if is_object and (call.receiver is None or objects.is_self(call.receiver)) else []
    return [_Use(action, step, step.at(each)) for action, each in found if _is_one_metric(step.at(each))]


def _is_one_metric(ref: Ref) -> bool:
    """Not one of several that a loop has made, or that a stage's name picks."""
    made = objects.objects(ref)
    return len(made) == 1 and not made[0].value.loops() and library_objects.library_class(ref) == METRIC
