"""State that takes its graph from one turn of a training loop into the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd import ancestry, backward_passes, nodes
from torchwise.flow.autograd.ancestry import History
from torchwise.flow.autograd.backward_passes import Pass
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Definition, Loop, Read, Store
from torchwise.flow.resolve import attributes, classes, objects
from torchwise.flow.training import weight_updates


class State(NamedTuple):
    read: Ref
    #: The assignment of the previous turn that it sees.
    left: Ref
    loop: Ref
    certainty: Certainty


def carried_states(found: Pass) -> list[State]:
    """The reads through which a pass reaches what the previous turn's pass has used up."""
    for loop in backward_passes.repeating_loops(found) if found.retains is not None else ():
        reached = backward_passes.reached(found, loop)
        reads = [node[0] for node in reached if len(node) == 1 and isinstance(node[0].value, Read)]
        states = [state for read in reads if (state := _state(found, read, loop, reached))]
        if states := [each for each in states if not _is_reached_earlier(each, found)]:
            return states
    return []


def _state(found: Pass, read: Ref, loop: Ref, reached: History) -> State | None:
    left = _left_in_variable(read, loop) if ancestry.is_carried(read, loop) else _left_in_attribute(read, loop)
    if not left or any(site.value.function.module.mentioning("detach_") for site in nesting.sites(read)):
        return None
    verdicts = [_used_up(found, read, each, loop, reached) for each in left]
    known = [min(each, reached[(read,)]) for each in verdicts if each is not None]
    return State(read, left[-1], loop, max(min(known), Certainty.PRESUMED)) if len(known) == len(left) else None


def _used_up(found: Pass, read: Ref, left: Ref, loop: Ref, reached: History) -> Certainty | None:
    """How sure it is that an assignment holds a node which this turn's pass frees, or whose weight a step changes."""
    held = ancestry.history(left, loop)
    common = ancestry.shared(held, reached)
    inside = {node: each for node, each in common.items() if all(loop in nesting.loops_around(way) for way in node)}
    if found.retains:
        steps = [step for step in weight_updates.steps_around(found.ref) if loop in nesting.loops_around(step.at)]
        stale = next((each for step in steps for each in weight_updates.changed_by(step, inside)), None)
        return stale and stale.certainty
    best = max((certainty for _, certainty in ancestry.with_buffers(inside)), default=None)
    # One result of an unseen model is taken for its state only if it is fed back to that model.
    return None if best is Certainty.UNKNOWN and not _is_fed_back(read, left) else best


def _is_fed_back(read: Ref, left: Ref) -> bool:
    call = read.value.parent
    is_beside = isinstance(call, Call) and call.statement is left.value.statement
    return is_beside and isinstance(call, Call) and nodes.is_unseen_module_call(read.at(call))


def _left_in_variable(read: Ref, loop: Ref) -> Sequence[Ref]:
    value, head = read.value, loop.value
    assert isinstance(value, Read) and isinstance(head, Loop)
    fresh = [each for each in value.definitions if each and head.holds(each) and not ancestry.is_guarded_by_none(each)]
    if fresh or (isinstance(value, Attr) and _is_assigned_elsewhere(read, value.carried, loop)):
        return ()
    return [read.at(each) for each in value.carried if head.holds(each) and not ancestry.is_guarded_by_none(each)]


def _left_in_attribute(read: Ref, loop: Ref) -> Sequence[Ref]:
    """`self.state` is read and then assigned by a method that the loop calls."""
    value = read.value
    if not (isinstance(value, Attr) and value.path and objects.is_self(value.base)) or read.frame is loop.frame:
        return ()
    final = value.function.body.final.get(value.path, ())
    left = [each for each in final if each and each.order > value.order]
    may_be_skipped = any(conditions.extra_guards(each, value) for each in left)
    if not left or may_be_skipped or loop not in nesting.loops_around(read):
        return ()
    made_here = (loop in nesting.loops_around(each) for each in objects.objects(read.at(value.base)))
    return () if any(made_here) or _is_assigned_elsewhere(read, left, loop) else [read.at(each) for each in left]


def _is_assigned_elsewhere(read: Ref, own: Sequence[Definition], loop: Ref) -> bool:
    """Something else in the loop may reset or detach the attribute."""
    value = read.value
    assert isinstance(value, Attr)
    if any(each not in own and not ancestry.is_guarded_by_none(each) for each in _stores_in(loop, read, value.name)):
        return True
    owner = attributes.enclosing_class(value.function) if objects.is_self(value.base) else None
    owners = [owner, *classes.subclasses(owner)] if owner else objects.classes_of(read.at(value.base))
    family = [each for cls in owners for each in classes.lineage(cls)]
    setters = {each.function.name for each in attributes.assignments(family, value.name) if each not in own}
    called = {getattr(each.value, "name", "") for each in _steps_of_turn(loop, read)}
    # A model that we do not know may reset the attribute in any of its methods.
    return not owners or bool(called & setters - {"__init__"})


def _stores_in(loop: Ref, read: Ref, name: str) -> Iterator[Store]:
    for step in _steps_of_turn(loop, read):
        if isinstance(step.value, Store) and any(
            getattr(each, "name", "") == name for each in step.value.target.walk()
        ):
            yield step.value


def _steps_of_turn(loop: Ref, read: Ref) -> Iterator[Ref]:
    """Those of the loop and its helpers, and those of each `forward` on the way to the read."""
    yield from nesting.steps_in(loop)
    for site in nesting.sites(read):
        if site.frame is loop.frame:
            return
        yield from nesting.steps_of_function(site)


def _is_reached_earlier(state: State, found: Pass) -> bool:
    """An earlier pass of the same turn fails on it first."""
    earlier = (each for each in backward_passes.earlier_passes(found) if state.loop in nesting.loops_around(each.ref))
    return any(each.retains is False and (state.read,) in backward_passes.reached(each, state.loop) for each in earlier)
