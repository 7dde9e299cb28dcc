from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.WARNING, fixes=["argument"])
def batch_first_mismatch(code: Code) -> Iterator[Finding]:
    """A recurrent, attention or Transformer layer reads the batch as time, or time as the batch.

    ## Why it matters
    These layers take `(time, batch, features)` unless they are built with `batch_first=True`, and a DataLoader puts the
    batch first. Nothing raises: the layer runs along the samples, so each output depends on the rest of its batch.

    ## Example
    ```python
    lstm = nn.LSTM(3, 16)
    for series in torch.utils.data.DataLoader(torch.rand(64, 5, 3), batch_size=8):
        outputs, state = lstm(series)
    ```

    ## Instead
    ```python
    lstm = nn.LSTM(3, 16, batch_first=True)
    for series in torch.utils.data.DataLoader(torch.rand(64, 5, 3), batch_size=8):
        outputs, state = lstm(series)
    ```

    ## Fix
    Sets `batch_first`. The layer's output then has that order too.

    ## When to ignore
    When a batch holds the consecutive steps of one sequence.
    """
    return misfits(code, Flaw.BATCH_FIRST, "argument")
