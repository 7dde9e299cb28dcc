from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice

from torchwise.flow.control.object_state import Watch
from torchwise.flow.ir.derived import call_of
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.models import trainable
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import calls, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import hooks, loss_paths, ownership, trainers, untrained
from torchwise.flow.training.events import Action, Event, action, occurrences
from torchwise.flow.training.trainers import Fit
from torchwise.flow.training.watch import Gradients
from torchwise.flow.training.weight_states import FROZEN, frozen_for_life
from torchwise.rules.places import first_in_file
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.training_stack import (
    FREEZING_WORDS,
    OPTIMIZER_HOOK,
    OPTIMIZER_NAMES,
    TRAINABLE_KEYWORD,
    TRAINING_HOOK,
    loads_frozen,
)


@rule(
    Severity.WARNING,
    on={"step", "train", *OPTIMIZER_NAMES},
    yields_to=["optimizer-stale-parameters", "unregistered-submodule"],
)
def module_not_optimized(call: Call) -> Iterator[Finding]:
    """A newly built Module takes part in the loss and belongs to no optimizer, or an optimizer has only frozen weights.

    ## Why it matters

    The Module gets gradients, but keeps its random weights. The rest of the model learns to work round it, so the loss
    falls and hides the fault. Modules that are loaded, copied or frozen are taken to be fixed on purpose.

    Where every weight is frozen, nothing can train. `PeftModel.from_pretrained` loads an adapter frozen unless it is
    given `is_trainable=True`.

    ## Example

    ```python
    encoder, decoder = nn.Linear(16, 8), nn.Linear(8, 16)
    optimizer = torch.optim.Adam(encoder.parameters())
    for batch in loader:
        optimizer.zero_grad()
        F.mse_loss(decoder(encoder(batch)), batch).backward()
        optimizer.step()
    ```

    ## Instead

    ```python
    encoder, decoder = nn.Linear(16, 8), nn.Linear(8, 16)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    for batch in loader:
        optimizer.zero_grad()
        F.mse_loss(decoder(encoder(batch)), batch).backward()
        optimizer.step()
    ```

    ## When to ignore

    When the Module is meant to stay random, as a random projection is. `requires_grad_(False)` says so, and saves its
    gradients.
    """
    if roles.is_test(call.function):
        return
    if action(call) is Action.STEP:
        for step in occurrences(call, Action.BACKWARD):
            if found := list(_at_step(step, call)):
                yield from found
                return
    elif kind_made_by(callee_name(call)) is Kind.OPTIMIZER and hooks.is_automatic(call.function, OPTIMIZER_HOOK):
        training = hooks.sibling(call.function, TRAINING_HOOK)
        yield from _left_out(Ref(call), list(hooks.results(training)) if training else [], call)
        if (owned := ownership.weights_of(Ref(call))).is_complete and any(map(frozen_for_life, owned.holders)):
            yield from _all_frozen(owned.holders, Ref(call), Ref(call), call)
    elif call.name == "train" and any(map(is_mentioned, ("optimizers", *FREEZING_WORDS))):
        yield from islice((finding for each in trainers.fits(call) for finding in _in_trainer(each, call)), 1)


def _in_trainer(fit: Fit, call: Call) -> Iterator[Finding]:
    if fit.optimizer:
        yield from _left_out(fit.optimizer, [call_of(fit.model, fit.model, fit.at)], call)
    # Between the two calls, only the trainer has had the model.
    if all(each.at.value is fit.start.value or each.state for each in Watch(FROZEN, fit.model).last(fit.at).settings):
        yield from _all_frozen([fit.model], fit.start, fit.at, call)


def _at_step(step: Event, call: Call) -> Iterator[Finding]:
    if step.subject is None or not ownership.weights_of(step.subject).holders:
        return
    backwards = Gradients(step.subject).last(step.at, Action.BACKWARD).of(Action.BACKWARD)
    yield from _left_out(step.subject, [each.subject for each in backwards if each.subject], call)
    owned = ownership.weights_of(step.subject)
    if owned.is_complete and backwards:
        yield from _all_frozen(owned.holders, backwards[0].at, step.at, call)


def _left_out(optimizer: Ref, losses: Sequence[Ref], call: Call) -> Iterator[Finding]:
    owned = ownership.weights_of(optimizer)
    if not (owned.is_complete and any(map(kinds.is_module, owned.holders))):
        return
    for run, module in (each for loss in losses for each in _uncovered(loss, owned.holders)):
        made = objects.objects(module)
        if not (made and all(map(untrained.is_random, made)) and all(map(untrained.is_out_of_reach, made))):
            continue
        if trainable.weights(module) is Weights.TRAINABLE:
            built = objects.objects(optimizer)[0]
            yield Finding(
                first_in_file(call, made[0], built),
                f"{quote(module)} takes part in the loss but is in no optimizer, so it keeps its random weights",
                related=[Related(built, "The optimizer is built without it"), Related(run, "It runs here")],
                witnesses=[call, made[0]],
            )


def _uncovered(loss: Ref, holders: Sequence[Ref]) -> Iterator[tuple[Ref, Ref]]:
    """The Modules on the way to a loss of which the optimizer has nothing. It enters those of which it has a part."""
    for run, module in loss_paths.passes_to(loss):
        if loss_paths.loss_name(run) or any(objects.is_part_of(module, each) for each in holders):
            continue
        if any(objects.is_part_of(each, module) for each in holders):
            results = (each for frame in calls.callees(run) for each in calls.returned(frame))
            yield from (found for each in results for found in _uncovered(each, holders))
        else:
            yield run, module


def _all_frozen(holders: Sequence[Ref], backward: Ref, step: Ref, call: Call) -> Iterator[Finding]:
    files = [each.value.function.module for holder in holders for each in (holder, *objects.objects(holder))]
    if not any(each.mentioning(word) for each in files for word in FREEZING_WORDS):
        return
    states = [Watch(FROZEN, each).last(backward) for each in holders]
    if all(each.state and not each.is_open for each in states):
        cause: Ref | None = states[0].settings[0].at
    elif any(each.settings for each in states) or len(holders) > 1:
        cause = None
    else:  # nothing that we see leads from the constructor to the step
        cause = frozen_for_life(holders[0])
    if cause is None:
        return
    advice = f"; load it with `{TRAINABLE_KEYWORD}=True`" if loads_frozen(callee_name(cause)) else ""
    yield Finding(
        first_in_file(call, cause),
        f"All weights of {quote(holders[0])} are frozen, so {quote(step)} trains nothing{advice}",
        related=[Related(cause, "They are frozen here"), Related(backward, "No gradient reaches them here")],
        witnesses=[step],
    )
