from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.autograd import backward_passes
from torchwise.flow.ir.values import Call
from torchwise.flow.training import weight_updates
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.ERROR, on=backward_passes.NAMES, yields_to=["backward-twice"])
def backward_after_step(call: Call) -> Iterator[Finding]:
    """An optimizer step changes weights that a backward pass still needs.

    ## Why it matters
    A layer saves its weight to compute the gradient of its input. `step()` changes that weight in place, so a backward
    pass through an older forward pass raises "one of the variables needed for gradient computation has been modified
    by an inplace operation". `retain_graph=True` does not help. A fused optimizer may change the weight unnoticed, and
    the gradient is then silently wrong.

    ## Example
    ```python
    generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
    critic_optimizer = torch.optim.Adam(critic.parameters())
    score = critic(generator(torch.randn(8, 2))).mean()
    score.backward(retain_graph=True)
    critic_optimizer.step()
    (-score).backward()
    ```

    ## Instead
    ```python
    generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
    critic_optimizer = torch.optim.Adam(critic.parameters())
    fake = generator(torch.randn(8, 2))
    critic(fake.detach()).mean().backward()
    critic_optimizer.step()
    (-critic(fake).mean()).backward()
    ```

    ## When to ignore
    When the optimizer writes through `.data`, as torch's own did before 1.5, and you accept the stale gradient.
    """
    for found in backward_passes.in_contexts(call):
        if stale := weight_updates.stale_weights(found):
            forward = stale.shared.written_beside(found)
            yield Finding(
                call,
                f"{quote(call)} needs the weights that {quote(forward)} used, but {quote(stale.step)} has changed "
                "them; run that forward pass after the step, or step after both backward passes",
                [Related(stale.step, "The weights change here"), Related(forward, "The old weights are saved here")],
                certainty=stale.certainty,
            )
            return
