"""Orders values of different functions by the calls that lead to them."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.control import conditions, nesting, paths
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call


def calls_around(ref: Ref) -> Sequence[Ref]:
    """The calls of the outermost function that leads to a value, and those of its helpers, in the order written."""
    outermost = nesting.sites(ref)[-1]
    function = outermost.value.function
    return _calls_from(outermost if function.is_module_level else outermost.at(function.body.entry))


def calls_between(first: Ref, second: Ref) -> list[Ref]:
    return [call for call in calls_around(second) if is_before(first, call) and is_before(call, second)]


def is_related(first: Ref, second: Ref) -> bool:
    """One activation leads to both, so they can be ordered."""
    return _parting(first, second) is not None


def is_before(first: Ref, second: Ref) -> bool:
    """It is written earlier, as if helpers stood where they are called."""
    parting = _parting(first, second)
    return parting is not None and parting[0].value.order < parting[1].value.order


def runs_before(first: Ref, second: Ref) -> bool:
    """Whenever one of the two runs the other does too, in this order and in one turn of the loops around both."""
    parting = _parting(first, second)
    if parting is None or not is_before(first, second) or not conditions.run_together(first, second):
        return False
    start, goal = (paths.step_of(each.value) for each in parting)
    pending, seen = [start], {start}
    for step in pending:
        onward = [each for each in step.after if step.order < each.order <= goal.order and each not in seen]
        seen.update(onward)
        pending += onward
    return goal in seen


def _parting(first: Ref, second: Ref) -> tuple[Ref, Ref] | None:
    """Where the ways to two values differ, in the innermost activation that leads to both."""
    pairs = ((ours, nesting.site_beside(second, ours)) for ours in nesting.sites(first))
    return next(((ours, theirs) for ours, theirs in pairs if theirs), None)


@fact(on_cycle=())
def _calls_from(entry: Ref) -> Sequence[Ref]:
    steps = nesting.steps_of_function(entry, enters=lambda frame: frame.function.name != "__init__")
    return [each for each in steps if isinstance(each.value, Call)]
