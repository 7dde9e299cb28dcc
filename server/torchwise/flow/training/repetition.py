"""Whether an optimizer step runs again before something has been reset: the gradients, or the scaler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Branch,
    Call,
    Const,
    Element,
    Handler,
    Item,
    Loop,
    Op,
    Param,
    Part,
    Value,
)
from torchwise.flow.resolve import attributes, callers, classes, objects, roles, sources
from torchwise.flow.resolve.containers import ITERATION_WRAPPERS
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership
from torchwise.flow.training.events import Action, Event, event, events_beside
from torchwise.flow.training.watch import Gradients
from torchwise.spec.pytorch.autograd import LOSS_HOOKS
from torchwise.spec.pytorch.devices import FACTORIES

_RESETS = {Action.CLEAR: ("zero_grad", (Action.CLEAR, Action.OVERWRITE)), Action.UPDATE: ("update", (Action.UPDATE,))}
_VIEWS = frozenset({"range", "len", "enumerate", "zip", "values", "items", "parameters", "named_parameters"})


class Repeat(NamedTuple):
    #: The step that came before, which is often the same call on the last turn.
    earlier: Event
    #: A reset that some turns skip.
    skipped: Event | None = None
    #: We see no loop, only a function that is there to be called again and again.
    is_presumed: bool = False


def turns(step: Value | Ref, reset: Action) -> Iterator[tuple[Event, Gradients]]:
    """A step in each of its activations, watched within the nearest loop that repeats it for what `reset` acts on."""
    repeating_loop = partial(_repeating_loop, reset)
    for ref in nesting.activations(step, repeating_loop):
        if found := event(ref):
            yield found, Gradients(found.subject, repeating_loop(ref), found.scaler)


def repeat_without(reset: Action, step: Event, start: Ref, watch: Gradients) -> Repeat | None:
    """The earlier step from which `start` is reached with no `reset`, if that is certain to happen."""
    word, resets = _RESETS[reset]
    reached = watch.last(start, Action.STEP, *resets, first_turn=watch.loop is None)
    events, is_presumed = reached.events, False
    if reached.is_open and watch.loop is None and not reached.of(Action.STEP):
        holder = step.subject if reset is Action.CLEAR else step.scaler
        if not (holder and _is_called_repeatedly(step.at, holder) and not _is_reset_elsewhere(step, holder, reset)):
            return None
        outermost = nesting.sites(step.at)[-1]
        events = [*events, *watch.last(outermost.at(outermost.value.function.body.exit), Action.STEP, *resets).events]
        is_presumed = True
    earlier = [each for each in events if each.action is Action.STEP and _is_same_optimizer(each, step)]
    others = [each for each in events if each.action is not Action.STEP]
    if not earlier or _is_deferred(step.at, word):
        return None
    kept = [each for each in others if not _is_skipped(each, step, start)]
    skipped = _in_other_arm(kept, step, start) if kept else next(iter(others), None)
    return None if kept and not skipped else Repeat(earlier[0], skipped, is_presumed)


def varies(ref: Ref, loop: Ref) -> bool:
    """It may be another object on each turn of the loop."""
    return _varies((ref, loop))


@remembered(on_cycle=False)
def _varies(subject: tuple[Ref, Ref]) -> bool:
    ref, loop = subject
    trail = sources.trail(ref, into_callers=False)
    return any(_makes_variety(each, loop) for each in trail if nesting.is_inside(each, loop))


def _makes_variety(ref: Ref, loop: Ref) -> bool:
    value = ref.value
    assert isinstance(loop.value, Loop)
    if value is loop.value.element:
        return True
    if isinstance(value, Item) and not isinstance(value.index, Const) and varies(ref.at(value.index), loop):
        return True
    if isinstance(value, Attr | Item | Part | Element):
        return varies(ref.at(value.base), loop)
    if isinstance(value, Call) and ref in sources.upstream(ref):
        if inner := objects.unwrapped(ref):
            return varies(inner, loop)
        if value.name not in _VIEWS and callee_name(value) not in ITERATION_WRAPPERS:
            return True
        parts = value.args if callee_name(value) or value.receiver is None else [value.receiver]
        return any(varies(ref.at(each), loop) for each in parts)
    return False


def _repeating_loop(reset: Action, ref: Ref) -> Ref | None:
    step = event(ref)
    if step is None or step.subject is None:
        return None
    held = [each for each in (step.subject, step.scaler) if each]
    for loop in nesting.loops_around(ref):
        # Gradients live on the weights, so they outlast an optimizer that is built anew.
        if all(_mostly_lasts(each, loop) for each in held) or (
            reset is Action.CLEAR and keeps_weights(step.subject, loop)
        ):
            return loop
    return None


def keeps_weights(optimizer: Ref, loop: Ref) -> bool:
    """On each turn of the loop it is built over the same weights."""
    if not all(isinstance(each.value, Call) and nesting.is_inside(each, loop) for each in objects.objects(optimizer)):
        return False
    weights = ownership.weights_of(optimizer)
    return weights.is_complete and bool(weights.holders) and not any(varies(each, loop) for each in weights.holders)


def _mostly_lasts(ref: Ref, loop: Ref) -> bool:
    """It is the same object on each turn, or is made before the loop and again only under a condition."""
    if not varies(ref, loop):
        return True
    made = sources.local_sources(ref)
    inside = [each.value for each in made if nesting.is_inside(each, loop)]
    is_occasional = all(isinstance(each, Call) and set(each.guards()) - set(loop.value.guards()) for each in inside)
    return 0 < len(inside) < len(made) and is_occasional


def _is_same_optimizer(first: Event, second: Event) -> bool:
    return bool(first.subject and second.subject and ownership.is_same(first.subject, second.subject))


def _is_skipped(reset: Event, step: Event, start: Ref) -> bool:
    """Ordinary turns step without passing this reset."""
    if reset.action is Action.UNSEEN:
        return False
    if any(isinstance(block, Handler) and not block.holds(step.at.value) for block in reset.at.value.blocks()):
        return True
    guards = conditions.extra_guards(reset.at, step.at)
    if any(map(nesting.is_periodic, nesting.guards_around(step.at))) or conditions.extra_guards(step.at, start):
        # The step is occasional too, and we cannot tell whether the two conditions agree.
        return any(_gives_up_batch(guard, step) for guard in guards)
    if guards and _clears_only_part(reset, step):
        return True
    return any(
        nesting.is_periodic(guard) or _gives_up_batch(guard, step) or _jumps(guard, reset, step) for guard in guards
    )


def _in_other_arm(resets: Sequence[Event], step: Event, start: Ref) -> Event | None:
    """The loss is computed in several branches, and one of them lacks the reset that another has."""
    if any(each.action is Action.UNSEEN for each in resets) or conditions.extra_guards(step.at, start):
        return None
    backward = event(start)
    loss = backward.subject if backward and backward.action is Action.BACKWARD else None
    made = sources.trail(loss, into_callers=False) if loss else ()
    for arm in (each for each in made if isinstance(each.value, Binding) and each.frame is start.frame):
        is_avoided = all(conditions.exclude_each_other(each.at, arm) for each in resets)
        if (
            is_avoided
            and conditions.may_run(arm)
            and _is_computed(arm.value)
            and not conditions.extra_guards(start, arm)
        ):
            return resets[0]
    return None


def _is_computed(loss: Value) -> bool:
    """Unlike `loss = None`, or a zero for a batch that is passed over."""
    value = getattr(loss, "value", None)
    return isinstance(value, Op) or (isinstance(value, Call) and callee_name(value) not in FACTORIES)


def _clears_only_part(reset: Event, step: Event) -> bool:
    """As a model does for a network that it trains by itself."""
    if reset.action is not Action.CLEAR or reset.subject is None or step.subject is None:
        return False
    part, holders = reset.subject, ownership.weights_of(step.subject).holders
    return any(objects.is_part_of(part, each) for each in holders) and not any(
        objects.is_part_of(each, part) for each in holders
    )


def _gives_up_batch(guard: Ref, step: Event) -> bool:
    """The branch is the alternative to stepping, and prepares no later step."""
    branch = guard.value
    assert isinstance(branch, Branch)
    is_opposite = any(each.test is branch.test and each is not branch for each in step.at.value.guards())
    has_backward = any(branch in each.at.value.guards() for each in events_beside(guard, Action.BACKWARD))
    return is_opposite and not has_backward and not nesting.is_periodic(guard)


def _jumps(guard: Ref, reset: Event, step: Event) -> bool:
    """A `continue` between the step and the reset."""
    is_between = timeline.is_before(step.at, guard) and timeline.is_before(guard, reset.at)
    return is_between and not nesting.is_inside(reset.at, guard) and bool(guard.value.loops())


def _is_deferred(step: Ref, word: str) -> bool:
    """The reset is named where we cannot tell when it runs: in a nested function, or without a call."""
    for function in (site.value.function for site in nesting.sites(step)):
        for inner in function.with_nested():
            reads = (read for read in inner.body.reads_of(word) if getattr(read.parent, "func", None) is not read)
            if any(reads) or (inner is not function and inner.name == "<lambda>" and inner.body.reads_of(word)):
                return True
    return False


def _is_called_repeatedly(step: Ref, holder: Ref) -> bool:
    """The outermost function has callers that we cannot see, and the object lives on between its calls."""
    functions = [site.value.function for site in nesting.sites(step)]
    outermost = functions[-1]
    if outermost.is_module_level or roles.is_test(outermost):
        return False
    if roles.is_framework_method(outermost):
        # With manual optimisation, the framework leaves the clearing to the user.
        return outermost.name in LOSS_HOOKS and any(each.mentions("manual_backward") for each in functions)
    known = callers.callers(outermost)
    owner = _holding_class(holder)
    # Callers are left only where the chain of calls grew too long to follow.
    if (known.frames and not owner) or known.has_broken_caller or outermost.name == "__init__":
        return False
    if owner and any(map(_may_drive_training, classes.library_bases(owner))):
        return False
    made = objects.objects(holder)
    return bool(made or owner) and all(_outlives(each.value, functions, bool(known.possible)) for each in made)


@fact(on_cycle=None)
def _holding_class(ref: Ref) -> Class | None:
    """For something like `self.optimizer` or `self.policy.optimizers[0]`, or a name for one: the class of `self`."""
    reads = (each.value for each in sources.trail(ref, into_callers=False) if isinstance(each.value, Attr))
    held = next((read for read in reads if any(map(objects.is_self, read.walk()))), None)
    return attributes.enclosing_class(held.function) if held else None


def _may_drive_training(base: str) -> bool:
    return base == classes.UNKNOWN_BASE or ("." in base and not base.startswith(("torch.", "abc.", "typing.")))


def _outlives(source: Value, functions: list[Function], has_callers: bool) -> bool:
    if source.function not in functions:
        return True
    if isinstance(source, Param):
        return has_callers
    return isinstance(source, Attr | Item) and any(map(objects.is_self, source.walk()))


def _is_reset_elsewhere(step: Event, holder: Ref, reset: Action) -> bool:
    """Another function does it, without a step of its own, for the unseen loop to call."""
    word, resets = _RESETS[reset]
    own = [site.value.function for site in nesting.sites(step.at)]
    known = callers.callers(own[-1])
    suspects = [call.function for call in (*known.possible, *(frame.call for frame in known.frames)) if call]
    suspects += [root for root in own[-1].module.mentioning(word) if not attributes.enclosing_class(root)]
    for owner in filter(None, map(attributes.enclosing_class, own)):
        suspects += attributes.methods_mentioning([*classes.lineage(owner), *classes.subclasses(owner)], word)
    for function in (inner for each in suspects if each.mentions(word) for inner in each.with_nested()):
        if function not in own and function.name != "__init__":
            found = events_beside(function.body.entry, Action.STEP, *resets)
            actions = {each.action for each in found if ownership.covers(each.subject, holder) is not False}
            if actions and Action.STEP not in actions:
                return True
    return False
