from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.fix import unsafe
from torchwise.fixes.last_activation import pass_logits, use_logits_loss
from torchwise.flow.devices.autocast import cuda_autocast
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import current
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import roles
from torchwise.flow.tensors import loss_calls
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.losses import SIGMOIDS, Loss


@rule(Severity.ERROR, fixes=["logits-loss"])
def bce_under_autocast(call: Call) -> Iterator[Finding]:
    """`BCELoss` runs under CUDA autocast.

    ## Why it matters
    Its gradient does not fit in half precision, so torch raises a RuntimeError there, even for float32 inputs.
    The same code runs on the CPU. Where a setting can turn autocast off, this is a warning.

    ## Example
    ```python
    with torch.autocast("cuda"):
        loss = F.binary_cross_entropy(torch.sigmoid(model(images)), masks)
    ```

    ## Instead
    ```python
    with torch.autocast("cuda"):
        loss = F.binary_cross_entropy_with_logits(model(images), masks)
    ```

    ## Fix
    Drops the sigmoid and changes to the logits loss. If the probabilities are needed, compute the loss on
    `probabilities.float()` after the autocast block instead.

    ## When to ignore
    When the loss's tensors are on the CPU.
    """
    found = loss_calls.loss_calls(call, Loss.BCE)
    if not found or roles.expects_failure(call):
        return
    if not (call.function.module.mentioning("autocast") or current().program.files_mentioning("autocast")):
        return
    for each in found:
        if autocast := cuda_autocast(each.call):
            has_sigmoid = len(found) == 1 and each.scores and all(score.name in SIGMOIDS for score in each.scores)
            parts = (pass_logits([each]), use_logits_loss([each])) if has_sigmoid else (None,)
            yield Finding(
                call,
                f"{quote(call.func)} raises under CUDA autocast; use the loss that takes logits",
                [Related(autocast.origin, "Autocast is turned on here")],
                [unsafe("logits-loss", "Drop the sigmoid and use the loss that takes logits", *parts)],
                certainty=proven_if(autocast.is_certain),
            )
            return
