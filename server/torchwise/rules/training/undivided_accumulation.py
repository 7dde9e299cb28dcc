from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions, training
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Op
from torchwise.flow.resolve import constants
from torchwise.flow.training.events import Action, Event, event
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.OFF, on={"step"}, fixes=["divide"])
def undivided_accumulation(call: Call) -> Iterator[Finding]:
    """Gradients are accumulated over several batches, and the loss is not divided by their number.

    ## Why it matters
    The accumulated gradient is the sum over the batches, not their mean. With SGD that multiplies the learning rate by
    their number, and with any optimizer it changes what a clipping limit means. Adam hardly notices otherwise.

    ## Example
    ```python
    for index, (inputs, targets) in enumerate(loader, 1):
        F.cross_entropy(model(inputs), targets).backward()
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    ```

    ## Instead
    ```python
    for index, (inputs, targets) in enumerate(loader, 1):
        (F.cross_entropy(model(inputs), targets) / 4).backward()
        if index % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    ```

    ## Fix
    Divides the loss where it is backpropagated, so that the logged loss stays the same. It is unsafe because it changes
    what the model learns.

    ## When to ignore
    When the learning rate was tuned for the sum. The rule is off by default for that reason.
    """
    guards = [Ref(each) for each in call.guards() if each.loops()]
    counted = next(((guard, period) for guard in guards if (period := nesting.period(guard))), None)
    step = event(call) if counted else None
    if counted is None or step is None or step.action is not Action.STEP or call.function.body.reads_of("grad"):
        return
    guard, period = counted
    literal = constants.constant(period)
    backwards = Gradients(step.subject).last(step.at, Action.BACKWARD, first_turn=True).only(Action.BACKWARD)
    if not backwards or (literal and literal.value == 1) or not all(_is_plain_sum(each, guard) for each in backwards):
        return
    if _follows_another_step(step, guard):
        return
    site = nesting.site_beside(backwards[0].at, step.at)
    yield Finding(
        site or call,
        f"Gradients are summed over {quote(period)} batches, and the loss is not divided by that number",
        related=[Related(call, "The step applies the sum")],
        fixes=[unsafe("divide", "Divide the loss", *(_divide(each, period) for each in backwards))],
    )


def _is_plain_sum(backward: Event, guard: Ref) -> bool:
    """A framework divides for the user. A loss that is itself a sum is meant to add up."""
    if backward.agent or backward.subject is None or guard in nesting.guards_around(backward.at):
        return False
    parts = [each.value for each in nesting.ingredients(backward.subject)]
    return not any(
        (isinstance(each, Op) and each.operator in ("/", "*"))
        or (isinstance(each, Call) and each.name in ("div", "div_", "mul", "mul_", "scale_loss"))
        or (isinstance(each, Const) and each.value == "sum")
        for each in parts
    )


def _follows_another_step(step: Event, guard: Ref) -> bool:
    """Then that one gets the finding."""
    earlier = Gradients().last(step.at, Action.BACKWARD, Action.STEP, first_turn=True).of(Action.STEP)
    return any(guard in nesting.guards_around(each.at) for each in earlier)


def _divide(backward: Event, period: Ref) -> Changes:
    assert backward.subject is not None
    loss = backward.subject.value
    if not training.is_available(period.value, loss.statement):
        return None
    is_number = isinstance(period.value, Const)
    divisor = period.value.text if is_number else expressions.operand_text(period.value)
    if backward.scaler:
        is_direct = isinstance(loss, Call) and loss.name == "scale"
        return expressions.append(loss.arguments[0], f" / {divisor}") if is_direct and isinstance(loss, Call) else None
    return expressions.surround(expressions.with_parentheses(loss), "(", f" / {divisor})")
