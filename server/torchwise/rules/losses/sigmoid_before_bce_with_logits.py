from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.activations import pass_logits
from torchwise.fixes.fix import unsafe
from torchwise.flow import losses
from torchwise.flow.definitions import Function
from torchwise.flow.values import Call
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.losses import Loss, Scale

_DAMAGE = "the loss applies a sigmoid again, and never sees a prediction below 0.5"


@rule(Severity.WARNING, fixes=["pass-logits"])
def sigmoid_before_bce_with_logits(subject: Call | Function) -> Iterator[Finding]:
    """`BCEWithLogitsLoss` gets probabilities instead of logits.

    ## Why it matters
    The loss applies a sigmoid itself. A second one maps every prediction to between 0.5 and 0.73, so a negative
    example never costs less than 0.69, and training pushes the outputs towards 0.

    ## Example
    ```python
    loss = F.binary_cross_entropy_with_logits(torch.sigmoid(scores), labels)
    ```

    ## Instead
    ```python
    loss = F.binary_cross_entropy_with_logits(scores, labels)
    ```

    ## Fix
    Passes the sigmoid's input to the loss, or removes the sigmoid if nothing else needs the probabilities. If
    something does, keep the sigmoid and use `BCELoss`.

    ## When to ignore
    When you reproduce results that were trained this way.
    """
    if isinstance(subject, Function):
        group = losses.misfed_elsewhere(subject, Loss.BCE_WITH_LOGITS)
    else:
        group = losses.misfed(subject, Loss.BCE_WITH_LOGITS, Scale.PROBABILITIES)
    if not group:
        return
    first = group[0]
    fixes = [unsafe("pass-logits", "Pass the logits", pass_logits(group))]
    origins = [each.origin for each in first.scores]
    if isinstance(subject, Call):
        related = [Related(each, "The probabilities are made here") for each in origins]
        related += [Related(each.call, "This loss gets them too") for each in group[1:]]
        yield Finding(subject, f"{quote(first.input)} holds probabilities; {_DAMAGE}", related, fixes)
    elif own := [each for each in origins if each.value.function.module is subject.module]:
        related = [Related(first.call, "The loss"), *(Related(each, "And from here") for each in own[1:])]
        yield Finding(own[0], f"The result of {quote(own[0])} goes into a logits loss; {_DAMAGE}", related, fixes)
