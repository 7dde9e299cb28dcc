from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import passes as edits
from torchwise.fixes.fix import unsafe
from torchwise.flow.autograd import backward_passes
from torchwise.flow.ir.values import Call, Delete
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.HINT, on={"backward"}, needs={"retain_graph"}, fixes=["sum"])
def separate_backward_calls(call: Call) -> Iterator[Finding]:
    """Two backward passes run through a shared trunk, where one pass on the sum would do.

    ## Why it matters
    Gradients add up, so the sum of the losses gives the same gradients and runs through the shared part once.

    ## Example
    ```python
    trunk, first, second = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    features = trunk(torch.rand(8, 4))
    age_loss, mood_loss = first(features).mean(), second(features).mean()
    age_loss.backward(retain_graph=True)
    mood_loss.backward()
    ```

    ## Instead
    ```python
    trunk, first, second = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    features = trunk(torch.rand(8, 4))
    age_loss, mood_loss = first(features).mean(), second(features).mean()
    (age_loss + mood_loss).backward()
    ```

    ## Fix
    Unsafe, because the gradients are added in another order and round differently, and hooks run once instead of twice.

    ## When to ignore
    When a hook has to see each loss's gradient alone. Losses with separate graphs are not reported: summing those
    saves no work and raises peak memory.
    """
    later = backward_passes.pass_at(call)
    if later is None or not any(
        each.name == "backward" and each.order < call.order for each in call.function.body.calls
    ):
        return
    for earlier in backward_passes.earlier_passes(later)[:1]:
        is_mergeable = earlier.retains and "create_graph" not in earlier.call.keywords
        if (
            is_mergeable
            and backward_passes.can_merge(earlier, later)
            and (shared := backward_passes.shared_buffers(earlier, later))
        ):
            between = call.function.body.values[earlier.call.order : call.order]
            summed = None if any(isinstance(each, Delete) for each in between) else edits.sum_losses(earlier, later)
            yield Finding(
                call,
                f"{quote(earlier.loss)} and {quote(later.loss)} both backpropagate through "
                f"{quote(shared.written_beside(later))}; one pass on their sum does that work once",
                [Related(earlier.ref, "The first pass")],
                [unsafe("sum", "Run one backward pass on the sum", summed)],
            )
