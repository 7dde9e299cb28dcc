from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.last_activation import take_logarithm
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call, Op
from torchwise.flow.tensors import scores, shapes
from torchwise.flow.tensors.loss_calls import LossCall
from torchwise.rules.probabilities import Misfeeding, misfed
from torchwise.rules.rule import Finding, Severity, rule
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
    if (
        isinstance(subject, Call)
        and isinstance(subject.parent, Op)
        and isinstance(subject.parent.node, cst.UnaryOperation)
    ):
        return  # negated again, it only picks one score for each row
    damage = "the loss takes no logarithm, and expects log-probabilities"
    yield from misfed(subject, Misfeeding(Loss.NLL, Scale.PROBABILITIES, damage, _replace_softmax))
    yield from misfed(subject, Misfeeding(Loss.NLL, Scale.LOGITS, damage, _add_log_softmax))


def _replace_softmax(group: Sequence[LossCall]) -> Fix | None:
    return unsafe("replace-softmax", "Use log-softmax", take_logarithm(group[0]))


def _add_log_softmax(group: Sequence[LossCall]) -> Fix | None:
    if any(scores.scale(each.input) is not Scale.LOGITS for each in group):
        return None
    edits = (
        expressions.append(each.input.value, f".log_softmax(dim={0 if _is_one_sample(each) else 1})") for each in group
    )
    return unsafe("add-log-softmax", "Apply `log_softmax`", *edits)


def _is_one_sample(loss: LossCall) -> bool:
    call = loss.call.value
    target = call.argument(1, "target") if isinstance(call, Call) else None
    return shapes.rank(loss.input) == 1 or (target is not None and shapes.rank(loss.call.at(target)) == 0)
