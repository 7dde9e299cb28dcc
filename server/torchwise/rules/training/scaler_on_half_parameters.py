from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.flow.control import conditions, nesting
from torchwise.flow.control.object_state import Reached, Watch
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.models import freezing, members
from torchwise.flow.resolve import attributes, layers, objects, roles
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import ownership
from torchwise.flow.training.events import Action, Event, event, is_enabled
from torchwise.flow.training.weight_states import HALF, asks_for_half
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.ERROR, on={"step"})
def scaler_on_half_parameters(call: Call) -> Iterator[Finding]:
    """A gradient scaler steps an optimizer whose weights are float16.

    ## Why it matters

    Mixed precision keeps the weights in float32, and autocast makes float16 copies as it needs them. Weights that are
    float16 themselves have float16 gradients, and the scaler raises "Attempting to unscale FP16 gradients".

    ## Example

    ```python
    model = nn.Linear(8, 2).cuda().half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = model(inputs).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    ```

    ## Instead

    ```python
    model = nn.Linear(8, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler()
    with torch.autocast("cuda"):
        loss = model(inputs).sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    ```

    ## When to ignore

    When code that torchwise cannot see freezes the float16 weights, or casts the trained ones back.
    """
    found = event(call) if call.arguments and (is_mentioned("half") or is_mentioned("float16")) else None
    if found and found.action is Action.STEP and found.scaler and not roles.is_test(call.function):
        steps = filter(None, map(event, nesting.contexts(call)))
        yield from islice((finding for step in steps for finding in _over_half(step, call)), 1)


def _over_half(step: Event, call: Call) -> Iterator[Finding]:
    enabled = is_enabled(step.scaler) if step.scaler else False
    if step.subject is None or enabled is False or conditions.is_failure_expected(step.at):
        return
    for holder in ownership.weights_of(step.subject).holders:
        watch = Watch(HALF, holder)
        reached = watch.last(step.at)
        if not reached.settings:  # nothing that we see leads from the constructor to the step
            reached = Reached(watch.last(holder).settings, is_unseen=True)
        parts = (part for each in reached.only(False) for part in _half_parts(each.at))
        cause = reached.settings[0].at if reached.state else next(parts, None)
        # A setting may choose between float16 weights and the scaler.
        if cause and (enabled or not conditions.open_tests(cause)):
            yield Finding(
                call,
                f"{quote(holder)} has float16 weights, whose gradients {quote(step.scaler or call)} refuses to "
                "unscale; keep them in float32 and let autocast cast",
                related=[Related(cause, "They become float16 here")],
                certainty=min(reached.certainty, proven_if(enabled and reached.state)) or Certainty.PRESUMED,
                witnesses=[step.at],
            )


def _half_parts(made: Ref) -> Iterator[Ref]:
    """The trainable layers that a Module is built with in float16."""
    frames = attributes.construction(made) if objects.class_of(made) else ()
    if any(each.function.mentions(word) for each in frames for word in ("requires_grad", "requires_grad_", "float")):
        return
    stored = [Ref(store.value, frame) for frame in frames for store in frame.function.body.stores]
    for part in [*stored, *(layers.possible_stages(made) if callee_name(made) == layers.SEQUENTIAL else ())]:
        if (
            asks_for_half(part)
            and members.content_of(part) is members.Content.WEIGHTS
            and not conditions.open_tests(part)
        ):
            yield from [part] if freezing.is_frozen(part) is False else ()
