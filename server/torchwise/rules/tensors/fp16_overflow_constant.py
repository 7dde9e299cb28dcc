from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR, fixes=["argument"])
def fp16_overflow_constant(code: Code) -> Iterator[Finding]:
    """A constant such as `-1e9` is filled into a float16 tensor.

    ## Why it matters
    float16 ends at 65504, and `masked_fill` and `torch.full` raise on anything larger. Attention code that masks with
    `-1e9` works in float32, and fails once it runs in half precision or under autocast.

    ## Example
    ```python
    scores = torch.randn(4, 4).half()
    scores = scores.masked_fill(torch.eye(4).bool(), -1e9)
    ```

    ## Instead
    ```python
    scores = torch.randn(4, 4).half()
    scores = scores.masked_fill(torch.eye(4).bool(), torch.finfo(scores.dtype).min)
    ```

    ## Fix
    Uses the end of the tensor's own dtype.

    ## When to ignore
    When the autocast around it is never switched on. Under autocast the finding is a warning.
    """
    return misfits(code, Flaw.OVERFLOW, "argument")
