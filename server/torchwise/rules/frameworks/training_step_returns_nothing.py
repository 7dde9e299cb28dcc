from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import statements
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import nesting
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Binding, Branch, Call, Loop, Value
from torchwise.flow.training import hooks, idle_losses, loss_paths
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.training_stack import TRAINING_HOOK


@rule(Severity.WARNING, needs={TRAINING_HOOK}, fixes=["return"])
def training_step_returns_nothing(function: Function) -> Iterator[Finding]:
    """A LightningModule's `training_step` computes a loss and does not return it.

    ## Why it matters

    Lightning backpropagates what `training_step` returns. None means "skip this batch", so after one warning every
    batch is skipped. The logged loss looks real, and no weight moves.

    ## Example

    ```python
    import lightning as L

    class Regressor(L.LightningModule):
        def training_step(self, batch):
            loss = F.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss)
    ```

    ## Instead

    ```python
    import lightning as L

    class Regressor(L.LightningModule):
        def training_step(self, batch):
            loss = F.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss
    ```

    ## Fix

    Returns the last loss that the method computes. It is unsafe because it makes the model learn.

    ## When to ignore

    When `automatic_optimization` is turned off from outside the class.
    """
    if not hooks.returns_no_loss(function):
        return
    steps = list(nesting.steps_of_function(Ref(function.body.entry)))[::-1]
    own = [each for each in steps if each.frame is None]
    loss = idle_losses.last_loss(own) or idle_losses.last_loss(steps)
    unnamed = (each for each in steps if isinstance(each.value, Call) and loss_paths.is_loss(each))
    if loss := loss or next(unnamed, None):
        yield Finding(
            function,
            f"`{function.name}` does not return {quote(loss)}, so every batch is skipped and no weight moves",
            related=[Related(loss, "The loss is computed here")],
            fixes=[unsafe("return", "Return the loss", _return(function, loss.value))],
        )


def _return(function: Function, loss: Value) -> Changes:
    if not isinstance(loss, Binding) or loss.function is not function or function.body.returns:
        return None
    if any(isinstance(each, Branch | Loop) for each in loss.blocks()) or not loss_paths.is_loss(Ref(loss)):
        return None
    is_kept = function.body.final.get(loss.name) == (loss,)
    return statements.insert_below(function.body.statements[-1], f"return {loss.name}") if is_kept else None
