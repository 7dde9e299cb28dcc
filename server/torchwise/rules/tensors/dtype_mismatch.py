from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR, fixes=["convert"], yields_to=["float64-input"])
def dtype_mismatch(code: Code) -> Iterator[Finding]:
    """An operation gets a dtype that it refuses.

    ## Why it matters
    Arithmetic promotes its operands, but layers and matrix products do not: they raise on integers, and on floats of
    another width than their weights, outside autocast. Indices must be integers, NumPy has no bfloat16, and Apple's
    `mps` device has no float64.

    ## Example
    ```python
    layer = nn.Linear(3, 1)
    y = layer(torch.tensor([[1, 2, 3]]))
    ```

    ## Instead
    ```python
    layer = nn.Linear(3, 1)
    y = layer(torch.tensor([[1, 2, 3]]).float())
    ```

    ## Fix
    Casts the input. It is unsafe, since a cast may round, and the other side may be the one to change.

    ## When to ignore
    When a caller that we cannot see runs this code under autocast, or converts the model.
    """
    return misfits(code, Flaw.DTYPE, "convert")
