from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.last_activation import use_logits_loss
from torchwise.flow.ir.values import Call
from torchwise.flow.tensors import loss_calls, scores
from torchwise.flow.tensors.loss_calls import LossCall
from torchwise.rules.probabilities import Misfeeding, misfed
from torchwise.rules.rule import Finding, Severity, rule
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
    return misfed(call, Misfeeding(Loss.BCE, Scale.LOGITS, "the loss raises on any value outside 0 to 1", _fix))


def _fix(group: Sequence[LossCall]) -> Fix | None:
    call = group[0].call.value
    assert isinstance(call, Call)
    is_always = all(scores.scale(each.input) is Scale.LOGITS for each in loss_calls.loss_calls(call, Loss.BCE))
    return unsafe("logits-loss", "Use the loss that takes logits", use_logits_loss(group)) if is_always else None
