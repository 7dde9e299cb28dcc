from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call
from torchwise.rules.probabilities import Misfeeding, misfed
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.pytorch.losses import Loss, Scale

_FAULT = Misfeeding(
    Loss.BCE_WITH_LOGITS, Scale.PROBABILITIES, "the loss applies a sigmoid again, and never sees a prediction below 0.5"
)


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
    return misfed(subject, _FAULT)
