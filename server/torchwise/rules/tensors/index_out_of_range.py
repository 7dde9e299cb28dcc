from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR)
def index_out_of_range(code: Code) -> Iterator[Finding]:
    """Labels or token ids exceed the number of classes, or the rows of an embedding.

    ## Why it matters
    Classes and rows are numbered from 0. On the CPU a higher value raises IndexError. On a GPU it triggers a device-
    side assert, which is reported at some later, innocent line.

    ## Example
    ```python
    scores = torch.randn(4, 3)
    loss = F.cross_entropy(scores, torch.tensor([1, 2, 3, 1]))
    ```

    ## Instead
    ```python
    scores = torch.randn(4, 3)
    loss = F.cross_entropy(scores, torch.tensor([1, 2, 3, 1]) - 1)
    ```

    ## When to ignore
    When code that we cannot see filters or renumbers the values in place.
    """
    return misfits(code, Flaw.INDEX)
