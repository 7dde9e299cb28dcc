from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.WARNING, fixes=["convert"])
def reshape_instead_of_permute(code: Code) -> Iterator[Finding]:
    """A reshape reorders sizes, which scrambles the data.

    ## Why it matters
    `view` and `reshape` keep the order of the elements, and only cut them differently. Used to move channels, they mix
    pixels and colours. Used to split attention heads before time, they let a token see its future.

    ## Example
    ```python
    images = torch.rand(4, 16, 16, 3)
    images = images.reshape(4, 3, 16, 16)
    ```

    ## Instead
    ```python
    images = torch.rand(4, 16, 16, 3)
    images = images.permute(0, 3, 1, 2)
    ```

    ## Fix
    Uses `permute`, where the new sizes are the old ones in another order. To split heads, reshape to `(batch, time,
    heads, width)` and transpose.

    ## When to ignore
    When the order of the elements does not matter, or a later reshape undoes this one.
    """
    return misfits(code, Flaw.SCRAMBLED, "convert")
