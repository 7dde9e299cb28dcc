"""Gradient descent without an optimizer: `w -= rate * w.grad`."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Definition, Element, Name, Op, Part, Read, Store, Value
from torchwise.flow.resolve import sources
from torchwise.flow.training import repetition
from torchwise.flow.training.events import Action, Event
from torchwise.flow.training.watch import Gradients


class Descent(NamedTuple):
    at: Ref
    #: The `w` of `w.grad`.
    weight: Ref


def uncleared_descents(backward: Ref, loop: Ref) -> list[Descent]:
    """The updates in a loop that apply a gradient which nothing in that loop clears."""
    found = (descent for step in nesting.steps_in(loop) if (descent := _descent(step)))
    return [each for each in found if _lasts(each.weight, loop) and not _may_be_cleared(each, backward, loop)]


def _descent(step: Ref) -> Descent | None:
    value = step.value
    if isinstance(value, Call) and value.name in ("add_", "sub_") and value.receiver:
        changed, amounts = value.receiver, value.arguments
    elif isinstance(value, Definition) and isinstance(op := value.value, Op) and op.operator in ("+", "-"):
        is_kept = op.in_place or (isinstance(value, Store) and getattr(value.target, "name", "") == "data")
        changed, amounts = op.operands[0], list(op.operands[1:]) if is_kept else []
    else:
        return None
    path = getattr(changed.base if isinstance(changed, Attr) and changed.name == "data" else changed, "path", None)
    reads = (each for amount in amounts for each in amount.walk() if isinstance(each, Attr) and each.name == "grad")
    weight = next((each.base for each in reads if path and getattr(each.base, "path", None) == path), None)
    return Descent(step, step.at(weight)) if weight else None


def _lasts(weight: Ref, loop: Ref) -> bool:
    made = (each.value for each in sources.local_sources(weight) if nesting.is_inside(each, loop))
    return not (repetition.varies(weight, loop) or any(isinstance(each, Op) and not each.in_place for each in made))


def _may_be_cleared(descent: Descent, backward: Ref, loop: Ref) -> bool:
    watch = Gradients(None, loop, accepts=lambda each: not _is_for_another(each, descent.weight.value))
    return bool(watch.last(backward, Action.CLEAR, Action.OVERWRITE).events)


def _is_for_another(clearing: Event, weight: Value) -> bool:
    """It clears `b.grad`, and `b` and the weight are two variables, each with a tensor of its own."""
    step = clearing.at.value
    written = step.target if isinstance(step, Store) else step
    cleared = next((each.base for each in written.walk() if isinstance(each, Attr) and each.name == "grad"), None)
    if not (isinstance(cleared, Name) and isinstance(weight, Name) and cleared.function is weight.function):
        return False
    assigned = [each.value for name in (cleared, weight) for each in name.definitions if each]
    return cleared.name != weight.name and not any(isinstance(each, Element | Part | Read) for each in assigned)
