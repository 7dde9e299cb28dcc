from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torchwise.flow.control import conditions, nesting
from torchwise.flow.control.object_state import Reached, Watch
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.models import freezing, members
from torchwise.flow.resolve import attributes, constants, layers, library_objects, objects, roles
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import managers, ownership, trainers
from torchwise.flow.training.events import Action, event, is_enabled
from torchwise.flow.training.weight_states import HALF, asks_for_half
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.training_stack import FITTING_METHODS, MASTER_WEIGHT_WORDS


@rule(Severity.ERROR, on={"step", *FITTING_METHODS.values()})
def scaler_on_half_parameters(call: Call) -> Iterator[Finding]:
    """A gradient scaler, your own or a framework's, steps an optimizer whose weights are float16.

    ## Why it matters

    Mixed precision keeps the weights in float32, and autocast makes float16 copies as it needs them. Weights that are
    float16 themselves have float16 gradients, and the scaler raises "Attempting to unscale FP16 gradients".

    ## Example

    ```python
    model = nn.Linear(8, 2).cuda().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = model(inputs).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    ```

    ## Instead

    ```python
    model = nn.Linear(8, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = model(inputs).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    ```

    ## When to ignore

    When code that torchwise cannot see freezes the float16 weights, or casts the trained ones back.
    """
    if (is_mentioned("half") or is_mentioned("float16")) and not roles.is_test(call.function):
        found = _at_step(call) if call.name == "step" else _in_trainer(call)
        yield from islice((finding for each in found for finding in _over_half(each, call)), 1)


class _Scaling(NamedTuple):
    #: Where the weights are taken as they are.
    at: Ref
    holders: Sequence[Ref]
    #: The scaler, or the framework's object that has one.
    scaler: Ref
    #: None if that depends on a setting, or on how the program is launched.
    is_enabled: bool | None


def _at_step(call: Call) -> Iterator[_Scaling]:
    found = event(call) if call.arguments or managers.is_possible() else None
    for step in filter(None, map(event, nesting.contexts(call))) if found and found.action is Action.STEP else ():
        if step.subject is None:
            continue
        if step.scaler:
            scalers = [(step.scaler, is_enabled(step.scaler))]
        else:
            scalers = [(each.at, None) for each in managers.managers_of(step.subject) if _scales(each)]
        for scaler, enabled in (each for each in scalers if each[1] is not False):
            yield _Scaling(step.at, ownership.weights_of(step.subject).holders, scaler, enabled)


def _scales(manager: managers.Manager) -> bool:
    settings = map(constants.constant, library_objects.settings(manager.at, manager.runner.precision_keyword))
    return any(each and str(each.value) in manager.runner.scaling for each in settings) and not _has_master_weights()


def _in_trainer(call: Call) -> Iterator[_Scaling]:
    for fit in trainers.fits(call):
        if fit.scaling and not (fit.optimizer or _has_master_weights()):
            yield _Scaling(fit.start, [fit.model], fit.trainer, None)


def _has_master_weights() -> bool:
    return any(map(is_mentioned, MASTER_WEIGHT_WORDS))


def _over_half(scaling: _Scaling, call: Call) -> Iterator[Finding]:
    enabled = scaling.is_enabled
    for holder in () if conditions.is_failure_expected(scaling.at) else scaling.holders:
        watch = Watch(HALF, holder)
        reached = watch.last(scaling.at)
        if not reached.settings:  # nothing that we see leads from the constructor to the step
            reached = Reached(watch.last(holder).settings, is_unseen=True)
        parts = (part for each in reached.only(False) for part in _half_parts(each.at))
        cause = reached.settings[0].at if reached.state else next(parts, None)
        # A setting may choose between float16 weights and the scaler.
        if cause and (enabled or not conditions.open_tests(cause)):
            yield Finding(
                call,
                f"{quote(holder)} has float16 weights, whose gradients {quote(scaling.scaler)} refuses to "
                "unscale; keep them in float32 and let autocast cast",
                related=[Related(cause, "They become float16 here")],
                certainty=min(reached.certainty, proven_if(enabled and reached.state)) or Certainty.PRESUMED,
                witnesses=[scaling.at],
            )


def _half_parts(made: Ref) -> Iterator[Ref]:
    """The trainable layers that a Module is built with in float16."""
    frames = attributes.construction(made) if objects.class_of(made) else ()
    if any(each.function.mentions(word) for each in frames for word in ("requires_grad", "requires_grad_", "float")):
        return
    stored = [Ref(store.value, frame) for frame in frames for store in frame.function.body.stores]
    for part in [*stored, *(layers.possible_stages(made) if callee_name(made) == layers.SEQUENTIAL else ())]:
        if (
            asks_for_half(part)
            and members.content_of(part) is members.Content.WEIGHTS
            and not conditions.open_tests(part)
        ):
            yield from [part] if freezing.is_frozen(part) is False else ()
