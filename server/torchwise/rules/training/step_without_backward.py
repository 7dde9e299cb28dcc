from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import training
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import roles
from torchwise.flow.training import loss_paths
from torchwise.flow.training.events import Action, action
from torchwise.flow.training.idle_losses import idle_steps
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING, on={"step"}, fixes=["insert"])
def step_without_backward(call: Call) -> Iterator[Finding]:
    """A loss is computed and the optimizer steps, with no backward pass in between.

    ## Why it matters

    `step()` skips every parameter whose `.grad` is None, so no weight moves. Nothing raises, and the loss that is
    printed looks like that of a model which learns slowly.

    ## Example

    ```python
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        optimizer.step()
    ```

    ## Instead

    ```python
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    ```

    ## Fix

    Inserts the backward pass, through the scaler if one steps. It is unsafe because it makes the model learn. There is
    none where a framework may have to run the pass.

    ## When to ignore

    When a hook, or code that torchwise cannot see, sets the gradients.
    """
    if action(call) is not Action.STEP or roles.is_test(call.function):
        return
    for step, loss, before in islice(idle_steps(Ref(call)), 1):
        inserted = training.insert_backward(loss, step, before.of(Action.CLEAR)) if loss_paths.is_loss(loss) else None
        yield Finding(
            call,
            f"No backward pass from {quote(loss)} comes before {quote(call)}, so it has no gradients to apply",
            related=[Related(loss, "The loss is computed here")],
            fixes=[unsafe("insert", "Run the backward pass", inserted)],
            witnesses=[step.at],
        )
