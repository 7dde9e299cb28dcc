from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.WARNING, fixes=["argument"])
def fixed_batch_size(code: Code) -> Iterator[Finding]:
    """A `view` or a state uses the loader's batch size, but the last batch can be short.

    ## Why it matters
    Unless the batch size divides the data set, the last batch is smaller. The program then raises at the end of its
    first epoch or, with a `-1`, silently mixes the samples.

    ## Example
    ```python
    loader = torch.utils.data.DataLoader(torch.rand(100, 1, 8, 8), batch_size=32)
    for images in loader:
        rows = images.view(32, -1)
    ```

    ## Instead
    ```python
    loader = torch.utils.data.DataLoader(torch.rand(100, 1, 8, 8), batch_size=32)
    for images in loader:
        rows = images.view(images.size(0), -1)
    ```

    ## Fix
    Takes the size from the tensor itself. `drop_last=True` on the loader also helps, and leaves some samples out.

    ## When to ignore
    When you know that the batch size divides the length of the data set.
    """
    return misfits(code, Flaw.FIXED_BATCH, "argument")
