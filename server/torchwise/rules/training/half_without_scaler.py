from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.flow.control import nesting, timeline
from torchwise.flow.devices.autocast import cuda_autocast
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Value, With
from torchwise.flow.models import trainable
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import calls, classes, constants, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import loss_paths
from torchwise.flow.training.events import Action, Event, occurrences
from torchwise.flow.training.watch import Gradients
from torchwise.flow.training.weight_states import is_half
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.training_stack import AUTOCASTS


@rule(Severity.WARNING, on={"backward"})
def half_without_scaler(call: Call) -> Iterator[Finding]:
    """A model trains under float16 autocast, and its loss is not scaled.

    ## Why it matters

    The backward pass of a float16 operation runs in float16 too, where values below 6e-8 become 0. With a loss near
    1e-4, half of all gradient entries can vanish. Nothing skips a step whose gradients have overflowed, either.
    float16 is the default of CUDA autocast.

    ## Example

    ```python
    for inputs, targets in loader:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype=torch.float16):
            loss = F.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
    ```

    ## Instead

    ```python
    scaler = torch.amp.GradScaler()
    for inputs, targets in loader:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype=torch.float16):
            loss = F.mse_loss(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    ```

    Or use `dtype=torch.bfloat16`, which has the range of float32 and needs no scaler.

    ## When to ignore

    When you have seen that the gradients are large enough for float16.
    """
    if is_mentioned("autocast") and not (
        roles.is_framework_method(call.function) or roles.uses_framework(call.function)
    ):
        yield from islice(filter(None, map(_unscaled, occurrences(call, Action.STEP))), 1)


def _unscaled(backward: Event) -> Finding | None:
    if backward.action is not Action.BACKWARD or backward.scaler or backward.agent or backward.subject is None:
        return None
    if any(map(_may_scale, nesting.sites(backward.at))):
        return None
    for run, module in loss_paths.passes_to(backward.subject):
        context = None if loss_paths.loss_name(run) else _half_autocast(run)
        if context and _belongs_to(run, backward.at) and trainable.weights(module) is not Weights.NONE:
            steps = Gradients().next(backward.at, Action.STEP).only(Action.STEP)
            if steps and not any(each.scaler for each in steps):
                return Finding(
                    backward.at,
                    f"{quote(module)} runs under float16 autocast and the loss is not scaled, so small gradients "
                    "become 0; use a `GradScaler` or bfloat16",
                    related=[Related(context, "This computes in float16"), Related(steps[0].at, "The step is here")],
                    witnesses=[run],
                )
    return None


def _belongs_to(run: Ref, backward: Ref) -> bool:
    """An attribute may also hold what the method of another subclass has computed."""
    ours, theirs = (nesting.sites(each)[-1].value.function.owner for each in (backward, run))
    return timeline.is_related(run, backward) or (ours is not None and theirs in classes.lineage(ours))


def _may_scale(site: Ref) -> bool:
    """Another branch of its loop or function scales, or the gradients are handled by hand."""
    value, body = site.value, site.value.function.body
    near = body.near(value)
    beside = value.loops()[0].contents() if value.loops() else body.values[near.start : near.stop]
    return any(isinstance(each, Attr) and each.name in ("scale", "scale_loss", "grad") for each in beside)


def _half_autocast(run: Ref) -> Ref | None:
    """The innermost autocast of a pass, if that is on and gives float16."""
    for context in _contexts(run):
        options = sources.local_sources(context)
        if made := [each for each in options if callee_name(each) in AUTOCASTS]:
            return made[0] if all(_gives_half(each, run) for each in made) else None
    return None


def _contexts(run: Ref) -> Iterator[Ref]:
    for frame in calls.callees(run):
        yield from (Ref(each, frame) for each in frame.function.body.decorators)
    for site in nesting.sites(run):
        blocks: list[Value] = [each.context for each in site.value.blocks() if isinstance(each, With)]
        yield from map(site.at, [*blocks, *site.value.function.body.decorators])


def _gives_half(made: Ref, run: Ref) -> bool:
    call = made.value
    assert isinstance(call, Call)
    is_cuda = callee_name(call).startswith("torch.cuda.")
    enabled, dtype = call.argument(0 if is_cuda else 2, "enabled"), call.argument(1, "dtype")
    if call.has_unpacking or (enabled and _is_always_off(made.at(enabled))):
        return False
    if dtype is not None:
        return is_half(made.at(dtype))
    return not is_mentioned("set_autocast_dtype") and (is_cuda or cuda_autocast(run) is not None)


def _is_always_off(enabled: Ref) -> bool:
    return all(constants.truth(each) is False for each in sources.sources(enabled))
