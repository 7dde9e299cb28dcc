"""Whether something runs on every micro-batch of a step whose gradients are accumulated."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, With
from torchwise.flow.resolve import objects, sources
from torchwise.flow.resolve.names import is_mentioned
from torchwise.flow.training.events import Action, Event
from torchwise.flow.training.watch import Gradients
from torchwise.spec.training_stack import ACCUMULATING_CONTEXT, ACCUMULATION_KEYWORD, STEPPING_FLAG


def is_unsynced(found: Event) -> bool:
    """It stands in a framework's accumulating context, and no test keeps it to the turns whose step counts."""
    is_possible = is_mentioned(ACCUMULATING_CONTEXT)
    return is_possible and any(map(_is_unsynced, nesting.activations(found.at, _accumulating_block)))


def _accumulating_block(ref: Ref) -> Ref | None:
    blocks = (site.at(each) for site in nesting.sites(ref) for each in site.value.blocks() if isinstance(each, With))
    return next(filter(_accumulates, blocks), None)


def _is_unsynced(ref: Ref) -> bool:
    if (block := _accumulating_block(ref)) is None:
        return False
    tests = (nesting.test_of(each) for each in nesting.guards_around(ref) if nesting.is_inside(each, block))
    return not any(
        getattr(part.value, "name", "") == STEPPING_FLAG or getattr(part.value, "operator", "") == "%"
        for test in tests
        for part in nesting.ingredients(test)
    )


def precedes_more(found: Event, watch: Gradients, steps: Sequence[Event]) -> bool:
    """The backward pass before it runs again, onto the same gradients, before any of the steps."""
    earlier = watch.last(found.at, Action.BACKWARD, Action.STEP, Action.CLEAR).only(Action.BACKWARD)
    later = watch.next(found.at, Action.BACKWARD, Action.STEP, Action.CLEAR).of(Action.BACKWARD)
    if not set(earlier) & set(later) or any(map(nesting.is_periodic, conditions.extra_guards(found.at, earlier[0].at))):
        return False
    loop = next(iter(nesting.loops_around(found.at)), None)
    return loop is not None and all(_is_occasional(each.at, found.at, loop) for each in steps)


def _is_occasional(step: Ref, other: Ref, loop: Ref) -> bool:
    if not nesting.is_inside(step, loop):
        return not conditions.extra_guards(other, step)
    periods = filter(None, map(nesting.period, conditions.extra_guards(step, other)))
    return not all(map(_is_one, periods))


def _accumulates(block: Ref) -> bool:
    assert isinstance(block.value, With)
    context = block.value.context
    if not (isinstance(context, Call) and context.name == ACCUMULATING_CONTEXT and context.receiver):
        return False
    made = [each for each in objects.objects(block.at(context.receiver)) if isinstance(each.value, Call)]
    counts = [
        each.at(count) for each in made if (count := getattr(each.value, "keywords", {}).get(ACCUMULATION_KEYWORD))
    ]
    return not made or not all(map(_is_one, counts))


def _is_one(count: Ref) -> bool:
    return all(isinstance(each.value, Const) and each.value.value == 1 for each in sources.sources(count))
