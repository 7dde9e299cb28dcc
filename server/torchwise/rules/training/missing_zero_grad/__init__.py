from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice

from torchwise.fixes import statements, training
from torchwise.fixes.fix import unsafe
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Defined, Store, Value
from torchwise.flow.resolve import kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership, repetition
from torchwise.flow.training.events import Action, Event, action, closure_of, event, events_beside, is_gradient
from torchwise.flow.training.watch import Gradients
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.training.missing_zero_grad import by_hand


@rule(Severity.WARNING, on={"step", "optimizer_step", "backward"}, fixes=["insert", "drop"])
def missing_zero_grad(call: Call) -> Iterator[Finding]:
    """Backward and step repeat, and nothing clears the optimizer's gradients in between.

    ## Why it matters
    `backward()` adds to `.grad`, and `step()` leaves it as it is. So does building a new optimizer. Without a clearing,
    each step applies the sum of the gradients of all batches so far. Nothing raises; the model trains badly.

    ## Example
    ```python
    for inputs, targets in loader:
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
    ```

    ## Instead
    ```python
    for inputs, targets in loader:
        loss = F.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    ```
    Clearing at the top of the loop, before `backward()` or after `step()` gives the same weights.

    ## Fix
    Inserts `zero_grad()` before the backward pass, or after the step where gradients are accumulated. After an
    update that is written by hand, it sets `.grad` to None. Both are unsafe, since they change what the model learns.

    ## When to ignore
    When the optimizer clears the gradients in its own `step`, or a hook does.
    """
    found = event(call)
    if found is None or roles.is_test(call.function):
        return
    if found.action is Action.STEP:
        yield from islice(_at_step(found.at, call), 1)
    elif found.action is Action.BACKWARD and not events_beside(call, Action.STEP):
        yield from _at_backward(call)


def _at_step(start: Ref, subject: Call) -> Iterator[Finding]:
    for step, watch in repetition.turns(start, Action.CLEAR):
        closure = closure_of(step)
        if finding := _in_closure(step, closure) if closure else _between_steps(step, watch, subject):
            yield finding


def _at_backward(call: Call) -> Iterator[Finding]:
    """The step is taken by a helper in another file, or by hand."""
    for step in Gradients().next(Ref(call), Action.BACKWARD, Action.STEP).of(Action.STEP):
        if step.at.value.function.module is not call.function.module and not closure_of(step):
            yield from islice(_at_step(step.at, call), 1)
            return
    if call.function.module.mentioning("grad"):
        yield from islice(_by_hand(call), 1)


def _between_steps(step: Event, watch: Gradients, subject: Call) -> Finding | None:
    anew = watch._replace(accepts=lambda each: not _adjusts_gradient(each))
    backwards = anew.last(step.at, Action.BACKWARD, Action.OVERWRITE).only(Action.BACKWARD)
    if step.subject is None or any(_is_engine(each, step.subject) for each in backwards):
        return None
    for backward in sorted(backwards, key=lambda each: each.at.value.order):
        for part, narrowed in _parts(step.subject, watch):
            repeat = repetition.repeat_without(Action.CLEAR, step, backward.at, narrowed)
            if repeat and not _is_cleared_late(step, narrowed):
                place = _place(step, backward)
                return (
                    _finding(place, part, step, backward, repeat)
                    if subject in (step.at.value, place) and place.function.module is subject.function.module
                    else None
                )
    return None


def _adjusts_gradient(found: Event) -> bool:
    """It scales or clamps a gradient, which then still holds those of earlier batches."""
    step = found.at.value
    if found.action is not Action.OVERWRITE:
        return False
    return any(map(is_gradient, step.value.walk())) if isinstance(step, Store) else getattr(step, "name", "") == "mul_"


def _parts(optimizer: Ref, watch: Gradients) -> Iterator[tuple[Ref, Gradients]]:
    """The optimizer, then each of its Modules where those are cleared one by one."""
    yield optimizer, watch
    cleared = [each.subject for each in events_beside(optimizer, Action.CLEAR)]
    if cleared and all(each and kinds.is_module(each) for each in cleared):
        for holder in filter(kinds.is_module, ownership.weights_of(optimizer).holders):
            yield holder, watch._replace(accepts=partial(_may_concern, holder))


def _may_concern(holder: Ref, found: Event) -> bool:
    is_of_module = found.action is Action.CLEAR and found.subject and kinds.is_module(found.subject)
    return not (is_of_module and found.subject and ownership.are_disjoint(found.subject, holder))


def _place(step: Event, backward: Event) -> Value:
    """The backward pass, if the step follows in its function or in a helper of that. Else the step."""
    site = nesting.site_beside(step.at, backward.at)
    is_written_here = site and backward.at.value.function is site.value.function
    return backward.at.value if is_written_here else step.at.value


def _finding(place: Value, part: Ref, step: Event, backward: Event, repeat: repetition.Repeat) -> Finding:
    when = "on some turns" if repeat.skipped else "between calls" if repeat.is_presumed else "between steps"
    return Finding(
        place,
        f"The gradients of {quote(part)} are not cleared {when}, so a step also applies those of earlier batches",
        related=[
            Related(step.at, "The step leaves the gradients as they are"),
            Related(backward.at, "This adds to the old gradients"),
            Related(
                repeat.skipped.at if repeat.skipped else None,
                "This clearing is skipped on some turns",
                is_witness=False,
            ),
        ],
        fixes=[unsafe("insert", "Clear the gradients", training.insert_clearing(step, backward))],
    )


def _by_hand(backward: Call) -> Iterator[Finding]:
    earlier = (each.at.value for each in events_beside(backward, Action.BACKWARD))
    if any(each.order < backward.order and each.loops() == backward.loops() for each in earlier):
        return
    for ref in nesting.activations(backward, nesting.loops_around):
        loops = nesting.loops_around(ref)
        if descents := by_hand.uncleared_descents(ref, loops[0]) if loops else []:
            names = " and ".join(dict.fromkeys(quote(each.weight) for each in descents))
            inserted = [training.drop_gradient(each.at.value, each.weight.value) for each in descents]
            yield Finding(
                backward,
                f"The gradients of {names} are never cleared, so an update also applies those of earlier turns",
                related=[Related(each.at, "The update leaves the gradient as it is") for each in descents],
                fixes=[unsafe("drop", "Clear the gradients", *inserted)],
            )


def _is_engine(backward: Event, optimizer: Ref) -> bool:
    return backward.agent is not None and ownership.is_same(backward.agent, optimizer)


def _is_cleared_late(step: Event, watch: Gradients) -> bool:
    clearings = watch.last(step.at, Action.BACKWARD, Action.CLEAR).of(Action.CLEAR)
    return any(
        timeline.is_before(each.at, step.at) and not conditions.extra_guards(each.at, step.at) for each in clearings
    )


def _in_closure(step: Event, closure: Ref) -> Finding | None:
    made = [each.value for each in sources.sources(closure)]
    function = made[0].target if len(made) == 1 and isinstance(made[0], Defined) else None
    if (
        not isinstance(function, Function)
        or step.subject is None
        or function.module is not closure.value.function.module
    ):
        return None
    watch, end = Gradients(step.subject), Ref(function.body.exit)
    backwards = watch.last(end, Action.BACKWARD).only(Action.BACKWARD)
    if not backwards or watch.last(end, Action.CLEAR, Action.OVERWRITE).events:
        return None
    # L-BFGS runs the closure many times in one step. The others run it once, so a clearing outside will do.
    is_lbfgs = {callee_name(each) for each in objects.objects(step.subject)} == {"torch.optim.LBFGS"}
    if not is_lbfgs and (not step.at.value.loops() or events_beside(step.at, Action.CLEAR, Action.OVERWRITE)):
        return None
    first = backwards[0].at.value
    is_here = first.function is function and function.parent is step.at.value.function
    is_only = (
        is_here and sum(action(each) is Action.BACKWARD for each in function.body.calls) == 1 and not first.loops()
    )
    inserted = statements.insert_above(first.statement, training.clearing_text(step.subject)) if is_only else None
    return Finding(
        first if is_here else step.at,
        f"The closure does not clear the gradients of {quote(step.subject)}, so each run adds to the last",
        related=[Related(step.at, "The step runs the closure"), Related(first, "This adds to the old gradients")],
        fixes=[unsafe("insert", "Clear the gradients", inserted)],
    )
