from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.activations import pass_logits
from torchwise.fixes.fix import unsafe
from torchwise.flow import losses
from torchwise.flow.definitions import Function
from torchwise.flow.values import Call
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.losses import Loss, Scale

_DAMAGE = "cross-entropy applies softmax itself, so the gradients are flattened"


@rule(Severity.WARNING, fixes=["pass-logits"])
def softmax_before_cross_entropy(subject: Call | Function) -> Iterator[Finding]:
    """Cross-entropy gets probabilities instead of logits.

    ## Why it matters
    `CrossEntropyLoss` applies softmax itself. Values between 0 and 1 come out of that second softmax nearly uniform:
    with ten classes the loss cannot fall below 1.46, and confident mistakes get almost no gradient.
    `log_softmax` before cross-entropy gives the same loss as logits do, and is not reported.

    ## Example
    ```python
    model = nn.Sequential(nn.Linear(784, 10), nn.Softmax(dim=1))
    loss = F.cross_entropy(model(images), labels)
    ```

    ## Instead
    ```python
    model = nn.Sequential(nn.Linear(784, 10))
    loss = F.cross_entropy(model(images), labels)
    ```

    ## Fix
    Passes the softmax's input to the loss, or removes the softmax if nothing else needs the probabilities. Where the
    model and the loss are in different files, each file gets a finding, and the model's has the fix.

    ## When to ignore
    When you reproduce results that were trained this way.
    """
    if isinstance(subject, Function):
        group = losses.misfed_elsewhere(subject, Loss.CROSS_ENTROPY)
    else:
        group = losses.misfed(subject, Loss.CROSS_ENTROPY, Scale.PROBABILITIES)
    if not group:
        return
    first = group[0]
    fixes = [unsafe("pass-logits", "Pass the logits", pass_logits(group))]
    origins = [each.origin for each in first.scores]
    if isinstance(subject, Call):
        related = [Related(each, "The probabilities are made here") for each in origins]
        related += [Related(each.call, "This loss gets them too") for each in group[1:]]
        yield Finding(subject, f"{quote(first.input)} holds probabilities; {_DAMAGE}", related, fixes)
    elif own := [each for each in origins if each.value.function.module is subject.module]:
        related = [Related(first.call, "The loss"), *(Related(each, "And from here") for each in own[1:])]
        yield Finding(own[0], f"The result of {quote(own[0])} goes into a loss; {_DAMAGE}", related, fixes)
