from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR, fixes=["convert", "argument"])
def shape_mismatch(code: Code) -> Iterator[Finding]:
    """An operation, layer or loss gets sizes or a rank that cannot work.

    ## Why it matters
    It raises on the first pass, often with a message such as "mat1 and mat2 shapes cannot be multiplied" that names
    neither the layer nor where the size came from. A mismatch is reported only if it fails for every value of the sizes
    that are unknown.

    ## Example
    ```python
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(8 * 28 * 28, 10))
    scores = net(torch.rand(4, 1, 28, 28))
    ```

    ## Instead
    ```python
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(8 * 26 * 26, 10))
    scores = net(torch.rand(4, 1, 28, 28))
    ```

    ## Fix
    Where only one reading fits, it permutes or unsqueezes the input, or gives the layer the size that it gets. Both are
    unsafe: the mistake may lie further back.

    ## When to ignore
    When code that we cannot see replaces a layer or reshapes a tensor in place. The finding is only a warning if it
    rests on a flag, on an option's default, or on a full batch.
    """
    return misfits(code, Flaw.SHAPE, "convert", "argument")
