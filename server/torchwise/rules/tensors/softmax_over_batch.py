from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.WARNING, fixes=["argument"])
def softmax_over_batch(code: Code) -> Iterator[Finding]:
    """A softmax or argmax runs over the batch, or over a size of 1.

    ## Why it matters
    Over the batch, a sample's probabilities no longer sum to 1, and depend on the other samples. Over a size of 1,
    every probability is 1 and every index is 0.

    ## Example
    ```python
    layer = nn.Linear(8, 3)
    for batch in torch.utils.data.DataLoader(torch.rand(32, 8), batch_size=16):
        probabilities = F.softmax(layer(batch), dim=0)
    ```

    ## Instead
    ```python
    layer = nn.Linear(8, 3)
    for batch in torch.utils.data.DataLoader(torch.rand(32, 8), batch_size=16):
        probabilities = F.softmax(layer(batch), dim=-1)
    ```

    ## Fix
    Uses the last dimension. For a single score, use a sigmoid and a threshold.

    ## When to ignore
    When the samples of a batch are meant to compete, as the instances of one bag do.
    """
    return misfits(code, Flaw.OVER_BATCH, "argument")
