from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call
from torchwise.rules.probabilities import Misfeeding, misfed
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.pytorch.losses import Loss, Scale

_FAULT = Misfeeding(
    Loss.CROSS_ENTROPY, Scale.PROBABILITIES, "cross-entropy applies softmax itself, which flattens them"
)


@rule(Severity.WARNING, fixes=["pass-logits"])
def softmax_before_cross_entropy(subject: Call | Function) -> Iterator[Finding]:
    """Cross-entropy gets probabilities instead of logits.

    ## Why it matters
    `CrossEntropyLoss` applies softmax itself. Values between 0 and 1 come out of that second softmax nearly uniform:
    with ten classes the loss cannot fall below 1.46, and confident mistakes get almost no gradient.
    `log_softmax` before cross-entropy gives the same loss as logits do, and is not reported.

    ## Example
    ```python
    model = nn.Sequential(nn.Linear(784, 10), nn.Softmax(dim=1))
    loss = F.cross_entropy(model(images), labels)
    ```

    ## Instead
    ```python
    model = nn.Sequential(nn.Linear(784, 10))
    loss = F.cross_entropy(model(images), labels)
    ```

    ## Fix
    Passes the softmax's input to the loss, or removes the softmax if nothing else needs the probabilities. Where the
    model and the loss are in different files, the model gets the warning and the fix, and the loss a hint.

    ## When to ignore
    When you reproduce results that were trained this way.
    """
    return misfed(subject, _FAULT)
