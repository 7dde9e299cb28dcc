from __future__ import annotations

from collections.abc import Iterator

from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.WARNING, fixes=["argument"])
def attention_mask_inverted(code: Code) -> Iterator[Finding]:
    """A mask has True for what is kept, where the callee reads True as "ignore", or the reverse.

    ## Why it matters
    `nn.MultiheadAttention` and the Transformer layers ignore the positions that are True.
    `scaled_dot_product_attention` attends to them. With the wrong one, all weight lands on padding or on the future,
    and nothing raises.

    ## Example
    ```python
    x, future = torch.rand(1, 2, 5, 4), torch.ones(5, 5).triu(1).bool()
    mixed = F.scaled_dot_product_attention(x, x, x, attn_mask=future)
    ```

    ## Instead
    ```python
    x, future = torch.rand(1, 2, 5, 4), torch.ones(5, 5).triu(1).bool()
    mixed = F.scaled_dot_product_attention(x, x, x, attn_mask=~future)
    ```

    ## Fix
    Inverts the mask.

    ## When to ignore
    When the model is meant to read backwards, or the value that is compared is not padding.
    """
    return misfits(code, Flaw.MASK, "argument")
