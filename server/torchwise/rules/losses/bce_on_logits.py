from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.activations import use_logits_loss
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.values import Call
from torchwise.flow.tensors import losses, scores
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.losses import Loss, Scale


@rule(Severity.WARNING, fixes=["logits-loss"])
def bce_on_logits(call: Call) -> Iterator[Finding]:
    """`BCELoss` gets logits instead of probabilities.

    ## Why it matters
    The loss expects values between 0 and 1, and a linear or convolutional layer gives any value. It raises as soon as
    one falls outside; on a GPU that is a device-side assert, which ends the process's use of CUDA.

    ## Example
    ```python
    model = nn.Linear(16, 1)
    loss = F.binary_cross_entropy(model(features), labels)
    ```

    ## Instead
    ```python
    model = nn.Linear(16, 1)
    loss = F.binary_cross_entropy_with_logits(model(features), labels)
    ```

    ## Fix
    Changes to the logits loss, unless the same criterion also gets something else.

    ## When to ignore
    When the layer's weights and inputs are constrained so that its output stays between 0 and 1.
    """
    group = losses.misfed(call, Loss.BCE, Scale.LOGITS)
    if not group:
        return
    related = [Related(each.origin, "The logits are made here") for each in group[0].scores]
    related += [Related(each.call, "This loss gets them too") for each in group[1:]]
    is_always = all(scores.scale(each.input) is Scale.LOGITS for each in losses.loss_calls(call, Loss.BCE))
    yield Finding(
        call,
        f"{quote(group[0].input)} holds logits, but the loss raises on any value outside 0 to 1",
        related,
        [unsafe("logits-loss", "Use the loss that takes logits", use_logits_loss(group)) if is_always else None],
    )
