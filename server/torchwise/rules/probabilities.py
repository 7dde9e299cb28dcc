"""The finding that four rules share: a loss is given values on another scale than it expects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.last_activation import pass_logits
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call, Value
from torchwise.flow.tensors import loss_calls
from torchwise.flow.tensors.loss_calls import LossCall
from torchwise.rules.repeats import hint_if_repeated
from torchwise.rules.rule import Finding, Related, Severity, quote
from torchwise.spec.pytorch.losses import Loss, Scale


def _pass_logits(group: Sequence[LossCall]) -> Fix | None:
    return unsafe("pass-logits", "Pass the logits", pass_logits(group))


class Misfeeding(NamedTuple):
    loss: Loss
    given: Scale
    #: Completes "`x` holds probabilities, but".
    damage: str
    fix: Callable[[Sequence[LossCall]], Fix | None] = _pass_logits


def misfed(subject: Call | Function, fault: Misfeeding) -> Iterator[Finding]:
    """At the loss's call, or in a `forward` that makes probabilities for a loss in another file."""
    if isinstance(subject, Call):
        if group := loss_calls.misfed(subject, fault.loss, fault.given):
            yield _at_loss(subject, group, fault)
    elif fault.given is Scale.PROBABILITIES and (group := loss_calls.misfed_elsewhere(subject, fault.loss)):
        own = [each.origin for each in group[0].scores if each.origin.value.function.module is subject.module]
        if own:
            message = f"{quote(own[0])} makes probabilities for {quote(group[0].call)}, but {fault.damage}"
            related = [Related(group[0].call, "The loss"), *(Related(each, "And from here", False) for each in own[1:])]
            yield Finding(own[0], message, related, [fault.fix(group)])


def _at_loss(call: Call, group: Sequence[LossCall], fault: Misfeeding) -> Finding:
    first = group[0]
    cause = first.scores[0]

    def has_same_cause(other: Value) -> bool:
        is_rival = isinstance(other, Call) and other.name == call.name and not other.guards()
        found = loss_calls.misfed(other, fault.loss, fault.given) if is_rival and isinstance(other, Call) else ()
        return any(each.scores[0].origin.value is cause.origin.value for each in found)

    is_made_elsewhere = (
        cause.origin.value.function.module is cause.step.value.function.module is not call.function.module
    )
    is_shared = fault.given is Scale.PROBABILITIES and is_made_elsewhere
    # Of the files that feed one model's output to a loss, the one that the model's own finding names gets the warning.
    named = loss_calls.misfed_elsewhere(cause.step.value.function, fault.loss)[:1] if is_shared else ()
    is_repeat = any(each.call.value.function.module is not call.function.module for each in named)
    which = f" when the model is `{first.model.name}`" if first.model else ""
    return Finding(
        call,
        f"{quote(first.input)} holds {fault.given.value}{which}, but {fault.damage}",
        [
            *(Related(each.origin, f"The {fault.given.value} are made here") for each in first.scores),
            *(Related(each.call, "This loss gets them too", is_witness=False) for each in group[1:]),
        ],
        [fault.fix(group)],
        severity=Severity.HINT if is_repeat else hint_if_repeated(call, call.name, has_same_cause),
        witnesses=[first.call],
    )
