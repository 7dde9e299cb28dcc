from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.WARNING, fixes=["convert"])
def loss_broadcast(code: Code) -> Iterator[Finding]:
    """A loss compares shape `(N, 1)` with shape `(N,)`.

    ## Why it matters
    The two broadcast to `(N, N)`, so every prediction is compared with every target, and the model learns to predict
    their mean. torch's losses warn once, and a handwritten one not at all.

    ## Example
    ```python
    predicted = nn.Linear(5, 1)(torch.rand(64, 5))
    loss = F.mse_loss(predicted, torch.rand(64))
    ```

    ## Instead
    ```python
    predicted = nn.Linear(5, 1)(torch.rand(64, 5))
    loss = F.mse_loss(predicted.squeeze(1), torch.rand(64))
    ```

    ## Fix
    Squeezes the column.

    ## When to ignore
    When all pairs are meant to be compared.
    """
    return misfits(code, Flaw.LOSS_BROADCAST, "convert")
