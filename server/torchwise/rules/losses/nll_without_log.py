from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import expressions
from torchwise.fixes.activations import joined, take_logarithm
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call
from torchwise.flow.tensors import losses, scores, shapes
from torchwise.flow.tensors.losses import LossCall
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.losses import Loss, Scale


@rule(Severity.WARNING, fixes=["replace-softmax", "add-log-softmax"])
def nll_without_log(subject: Call | Function) -> Iterator[Finding]:
    """`NLLLoss` gets probabilities or logits instead of log-probabilities.

    ## Why it matters
    The loss takes no logarithm: it only negates the value of the true class. On logits it falls without bound while
    the weights blow up. On probabilities it stays between -1 and 0, and confident mistakes get almost no gradient.

    ## Example
    ```python
    model = nn.Linear(784, 10)
    loss = F.nll_loss(model(images), labels)
    ```

    ## Instead
    ```python
    model = nn.Linear(784, 10)
    loss = F.nll_loss(model(images).log_softmax(dim=1), labels)
    ```

    ## Fix
    Takes `log_softmax` of logits. A softmax becomes a log-softmax if nothing else needs the probabilities.

    ## When to ignore
    When you use the loss only to pick and negate one score per row.
    """
    return _in_model(subject) if isinstance(subject, Function) else _at_loss(subject)


def _in_model(forward: Function) -> Iterator[Finding]:
    for found in losses.misfed_elsewhere(forward, Loss.NLL):
        origin = next(each.origin for each in found.scores if each.step.value.function is forward)
        if origin.value.function.module is forward.module:
            yield Finding(
                origin,
                f"The result of {quote(origin)} goes into a loss that expects log-probabilities",
                [Related(found.call, "The loss")],
                [unsafe("replace-softmax", "Use log-softmax", take_logarithm(found))],
            )


def _at_loss(call: Call) -> Iterator[Finding]:
    if group := losses.misfed(call, Loss.NLL, Scale.PROBABILITIES):
        message = f"{quote(group[0].input)} holds probabilities, but the loss takes no logarithm of them"
        fix = unsafe("replace-softmax", "Use log-softmax", take_logarithm(group[0]))
    elif group := losses.misfed(call, Loss.NLL, Scale.LOGITS):
        message = f"{quote(group[0].input)} holds logits, not log-probabilities, so the loss falls without bound"
        fix = unsafe("add-log-softmax", "Apply `log_softmax`", _with_log_softmax(group))
    else:
        return
    related = [Related(each.origin, f"The {each.scale.value} are made here") for each in group[0].scores]
    related += [Related(each.call, "This loss gets them too") for each in group[1:]]
    yield Finding(call, message, related, [fix])


def _with_log_softmax(group: Sequence[LossCall]) -> Changes:
    if any(scores.scale(each.input) is not Scale.LOGITS for each in group):
        return None
    dims = [0 if shapes.rank(each.input) == 1 else 1 for each in group]
    return joined(
        [
            expressions.append(each.input.value, f".log_softmax(dim={dim})")
            for each, dim in zip(group, dims, strict=True)
        ]
    )
