from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import training
from torchwise.fixes.fix import unsafe
from torchwise.flow.autograd import backward_passes
from torchwise.flow.autograd.fate import fate
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Definition, Element, Value
from torchwise.flow.resolve import activations, calls, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import handling, hooks, loss_paths, ownership, repetition, untrained
from torchwise.flow.training.events import Action, Event, action, event, events_beside
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.topics import Topic, suggests
from torchwise.spec.training_stack import AUTOMATIC_FLAG, GRADIENT_HOOKS, OPTIMIZER_HOOK, OPTIMIZER_NAMES, TRAINING_HOOK


@rule(Severity.WARNING, on={"zero_grad", *OPTIMIZER_NAMES}, fixes=["insert"])
def optimizer_never_stepped(call: Call) -> Iterator[Finding]:
    """Gradients are computed for an optimizer's weights, and that optimizer never steps.

    ## Why it matters

    Only `step()` changes the weights. Without it they keep their first values. Beside a second optimizer that does
    step, the loss still falls, and hides the fault.

    ## Example

    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
    ```

    ## Instead

    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    ```

    ## Fix

    Inserts the step after the backward pass and any clipping. It is unsafe because it makes the model learn. There is
    none where the gradients are scaled or accumulated.

    ## When to ignore

    When the optimizer only serves to clear gradients that are measured, or the loop is a benchmark.
    """
    if roles.is_test(call.function):
        return
    if call.name == "zero_grad":
        found = map(event, nesting.activations(call, lambda each: len(nesting.loops_around(each)) > 1))
        yield from islice(filter(None, map(_cleared_in_vain, filter(None, found))), 1)
    elif kind_made_by(callee_name(call)) is Kind.OPTIMIZER:
        yield from islice(_never_used(Ref(call), call.parent if isinstance(call.parent, Definition) else call), 1)


def _cleared_in_vain(clearing: Event) -> Finding | None:
    optimizer, loops = clearing.subject, nesting.loops_around(clearing.at)
    if not (optimizer and _is_optimizer(optimizer) and conditions.may_run(clearing.at)):
        return None
    watch = Gradients(optimizer, loops[-1] if loops else None)
    backwards = watch.next(clearing.at, Action.BACKWARD, Action.STEP).only(Action.BACKWARD)
    following = [found for each in backwards for found in watch.next(each.at, Action.STEP, Action.OVERWRITE).events]
    if not backwards or any(each.action is not Action.UNSEEN for each in following):
        return None
    steps = list(nesting.steps_in(loops[-1]) if loops else nesting.steps_of_function(clearing.at))
    if _may_use_gradients(steps) or (loops and repetition.varies(optimizer, loops[0])):
        return None
    made = objects.objects(optimizer)
    is_idle = bool(made) and all(callee_name(each) and handling.is_never_stepped(each) for each in made)
    others = [each for each in steps if _may_step(each) and not calls.helpers_called(each)]
    if not is_idle and (others or following or not loops):
        return None
    served = [each for each in backwards if _serves(each, optimizer)]
    if others and not (served and all(_steps_other_weights(each, optimizer) for each in others)):
        return None
    if (
        not (is_idle and loops)
        and not served
        and not (backwards[0].subject and loss_paths.is_loss(backwards[0].subject))
    ):
        return None
    backward = (served or backwards)[-1]
    inserted = training.insert_step(clearing, backward, events_beside(backward.at, Action.CLIP, Action.BACKWARD))
    return Finding(
        clearing.at,
        f"{quote(optimizer)} is cleared but never stepped{'' if is_idle else ' in this loop'}, so it trains nothing",
        related=[Related(backward.at, "No step applies these gradients")],
        fixes=[unsafe("insert", "Step the optimizer", inserted)],
    )


def _is_optimizer(cleared: Ref) -> bool:
    """A Module has a `zero_grad` too."""
    kind = kinds.kind(cleared)
    is_named = kind is Kind.UNKNOWN and suggests(getattr(cleared.value, "name", ""), Topic.OPTIMIZER)
    return is_named or kind is Kind.OPTIMIZER


def _may_step(step: Ref) -> bool:
    """An environment's `step` takes an action."""
    call, found = step.value, action(step)
    is_alike = isinstance(call, Call) and "step" in call.name and (call.is_discarded or not call.arguments)
    return found is Action.STEP or (found is None and is_alike)


def _serves(backward: Event, optimizer: Ref) -> bool:
    passes = loss_paths.passes_to(backward.subject) if backward.subject else []
    return any(ownership.owns(optimizer, module) for _, module in passes)


def _steps_other_weights(step: Ref, optimizer: Ref) -> bool:
    found = event(step)
    if found is None or found.subject is None:
        return False
    theirs = ownership.weights_of(found.subject)
    return theirs.is_complete and not any(ownership.owns(optimizer, each) for each in theirs.holders)


def _has_rival(optimizer: Ref, module: Ref) -> bool:
    """Another optimizer, or an update by hand, may have its weights."""
    listings = [holder.value.parent for holder in ownership.weights_of(optimizer).holders]
    return not all(untrained.is_out_of_reach(each, listings) for each in objects.objects(module))


def _may_use_gradients(steps: list[Ref]) -> bool:
    """The passes may be run to read the gradients or to time them, or a `step` is named and not called."""
    functions = dict.fromkeys(each.value.function for each in steps)
    is_hooked = any(each.module.mentioning(word) for each in functions for word in GRADIENT_HOOKS)
    is_timed = any(callee_name(each) == "torch.cuda.synchronize" for each in steps)
    is_named = any(
        getattr(read.parent, "func", None) is not read
        for each in functions
        for read in each.body.attributes_named("step")
        if read.is_discarded or isinstance(read.parent, Call)
    )
    return is_hooked or is_timed or is_named or any(each.body.attributes_named("grad") for each in functions)


def _never_used(made: Ref, named: Value) -> Iterator[Finding]:
    """Nothing steps it, and nothing clears it by its name."""
    if not handling.is_never_stepped(made):
        return
    cleared = (use.ref for use in handling.every_use(made) if use and getattr(use.consumer, "name", "") == "zero_grad")
    if not all(any(isinstance(step.value, Element) for step in sources.trail(each)) for each in cleared):
        return
    if cause := _why_framework_is_idle(made):
        yield Finding(made, f"{quote(named)} is never stepped, since {cause}, so nothing is trained")
        return
    for module in ownership.weights_of(made).holders:
        runs = (call for each in objects.objects(module) for call in activations.calls_of(each))
        backward = next((found for each in runs if (found := fate(each).backward)), None)
        if backward and not (_is_trial(backward) or _has_rival(made, module) or _may_use_gradients([backward])):
            yield Finding(
                made,
                f"{quote(named)} is never stepped, so the weights of {quote(module)} stay as they are",
                related=[Related(backward, "No step applies these gradients")],
            )


def _is_trial(backward: Ref) -> bool:
    """Its loops never reach a second batch, as in a test of whether the model fits in memory."""
    found = backward_passes.pass_at(backward) if nesting.loops_around(backward) else None
    return found is not None and not any(backward_passes.repeating_loops(found))


def _why_framework_is_idle(made: Ref) -> str:
    """For an optimizer that is built in a framework's hook, by a class that steps no other."""
    hook = made.value.function
    training = hooks.sibling(hook, TRAINING_HOOK) if hooks.is_hook(hook, OPTIMIZER_HOOK) else None
    if not (training and hook.owner) or hook.body.is_broken or hooks.mentions(hook.owner, "step"):
        return ""
    if hooks.is_manual(hook, OPTIMIZER_HOOK):
        return f"`{AUTOMATIC_FLAG}` is off" if any(hooks.results(training)) else ""
    return "" if any(hooks.results(hook)) else f"`{hook.name}` does not return it"
