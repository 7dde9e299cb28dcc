from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes import passes as edits
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import backward_passes
from torchwise.flow.autograd.backward_passes import Pass
from torchwise.flow.ir.values import Call
from torchwise.flow.training import weight_updates
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.ERROR, on=backward_passes.NAMES, fixes=["sum", "retain"])
def backward_twice(call: Call) -> Iterator[Finding]:
    """Two backward passes run through one graph, and the first frees it.

    ## Why it matters
    A backward pass frees the tensors that the forward pass saved for it. A second pass through any of the same
    operations raises "Trying to backward through the graph a second time". The usual causes are two losses on a shared
    trunk, a GAN's fake batch that is not detached for the discriminator, and a value computed once before the loop.

    ## Example
    ```python
    trunk, first, second = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
    features = trunk(torch.rand(8, 4))
    age_loss, mood_loss = first(features).mean(), second(features).mean()
    age_loss.backward()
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
    Sums the losses, or keeps the graph with `retain_graph=True`. Both are unsafe. Neither is offered where an optimizer
    steps in between: detach the shared value for the loss that should not train it, or compute it again.

    ## When to ignore
    When the shared part is frozen in a way that torchwise cannot see. It is a warning where the passes go through a
    model whose code is out of sight.
    """
    for later in backward_passes.in_contexts(call):
        if finding := _after_another(later) or _on_every_turn(later):
            yield finding
            return


def _after_another(later: Pass) -> Finding | None:
    for earlier in backward_passes.earlier_passes(later):
        if earlier.retains is False and (shared := backward_passes.shared_buffers(earlier, later)):
            return Finding(
                later.call,
                f"{quote(later.call)} runs through {quote(shared.written_beside(later))} again, "
                f"after {quote(earlier.call)} has freed what it saved",
                [
                    Related(earlier.ref, "The graph is freed here"),
                    Related(shared.written_beside(later), "Both passes reach this"),
                ],
                _fixes(earlier, later),
                certainty=shared.certainty,
            )
    return None


def _on_every_turn(found: Pass) -> Finding | None:
    for loop in backward_passes.repeating_loops(found) if found.retains is False else ():
        if shared := backward_passes.repeated_buffers(found, loop):
            return Finding(
                found.call,
                f"{quote(found.call)} frees the graph of {quote(shared.written_beside(found))} on the first turn "
                "and needs it again on the second; compute that inside the loop, or detach it",
                [Related(shared.written_beside(found), "Computed once, before the loop")],
                certainty=shared.certainty,
            )
    return None


def _fixes(earlier: Pass, later: Pass) -> list[Fix | None]:
    if earlier.call is later.call or weight_updates.changes_weights_between(earlier.ref, later.ref):
        return []
    summed = edits.sum_losses(earlier, later) if backward_passes.can_merge(earlier, later) else None
    is_positional = len(earlier.call.args) > (2 if earlier.call.name == "grad" else 1)
    retained = None if is_positional else expressions.set_keyword(earlier.call, "retain_graph", "True")
    return [
        unsafe("sum", "Run one backward pass on the sum", summed),
        unsafe("retain", "Keep the graph with `retain_graph=True`", retained),
    ]
