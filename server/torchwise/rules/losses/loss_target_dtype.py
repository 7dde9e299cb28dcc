from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR, fixes=["convert"])
def loss_target_dtype(code: Code) -> Iterator[Finding]:
    """A loss gets floats as class indices, or integers as binary targets.

    ## Why it matters
    Cross-entropy and NLL take class indices as int64. Both binary cross-entropies take their targets as floats.
    Anything else raises.

    ## Example
    ```python
    labels = torch.randint(0, 2, (8,))
    loss = F.binary_cross_entropy_with_logits(torch.randn(8), labels)
    ```

    ## Instead
    ```python
    labels = torch.randint(0, 2, (8,))
    loss = F.binary_cross_entropy_with_logits(torch.randn(8), labels.float())
    ```

    ## Fix
    Casts the target. It is unsafe, since `.long()` cuts off fractions.

    ## When to ignore
    When code that we cannot see converts the target in place.
    """
    return misfits(code, Flaw.TARGET_DTYPE, "convert")
