"""The finding that two rules share: probabilities go into a loss that wants logits."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.activations import pass_logits
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call
from torchwise.flow.tensors import losses
from torchwise.rules.rule import Finding, Related, quote
from torchwise.spec.pytorch.losses import Loss, Scale


def misfed_probabilities(subject: Call | Function, loss: Loss, damage: str) -> Iterator[Finding]:
    """At the loss's call, or in a `forward` whose loss is in another file."""
    if isinstance(subject, Function):
        group = losses.misfed_elsewhere(subject, loss)
    else:
        group = losses.misfed(subject, loss, Scale.PROBABILITIES)
    if not group:
        return
    first = group[0]
    fixes = [unsafe("pass-logits", "Pass the logits", pass_logits(group))]
    origins = [each.origin for each in first.scores]
    if isinstance(subject, Call):
        related = [Related(each, "The probabilities are made here") for each in origins]
        related += [Related(each.call, "This loss gets them too") for each in group[1:]]
        yield Finding(subject, f"{quote(first.input)} holds probabilities; {damage}", related, fixes)
    elif own := [each for each in origins if each.value.function.module is subject.module]:
        related = [Related(first.call, "The loss"), *(Related(each, "And from here") for each in own[1:])]
        yield Finding(own[0], f"The result of {quote(own[0])} goes into a logits loss; {damage}", related, fixes)
