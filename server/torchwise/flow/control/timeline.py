"""Orders values of different functions by the calls that lead to them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import paths
from torchwise.flow.control.nesting import sites
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.values import Handler, Statement, Try
from torchwise.flow.resolve import constants, roles

_MAX_DESCENT = 2
_LONGEST_ATTEMPT = 2


def calls_around(ref: Ref) -> Sequence[Ref]:
    """The calls of the outermost function that leads to a value, and those of its helpers, in the order written."""
    return _calls_of(_activation(sites(ref)[-1]))


def calls_between(first: Ref, second: Ref) -> list[Ref]:
    return [call for call in calls_around(second) if is_before(first, call) and is_before(call, second)]


def is_related(first: Ref, second: Ref) -> bool:
    """The same outermost activation leads to both, so they can be ordered."""
    return _activation(sites(first)[-1]) == _activation(sites(second)[-1])


def is_before(first: Ref, second: Ref) -> bool:
    """It is written earlier, as if helpers stood where they are called."""
    ours, theirs = _parting(first, second)
    return is_related(first, second) and ours.value.order < theirs.value.order


def runs_before(first: Ref, second: Ref) -> bool:
    """Whenever one of the two runs the other does too, in this order and in one turn of the loops around both."""
    if not is_before(first, second) or not runs_with(first, second):
        return False
    start, goal = (paths.step_of(each.value) for each in _parting(first, second))
    pending, seen = [start], {start}
    for step in pending:
        onward = [each for each in step.after if step.order < each.order <= goal.order and each not in seen]
        seen.update(onward)
        pending += onward
    return goal in seen


def runs_with(first: Ref, second: Ref) -> bool:
    """The conditions of one are among those of the other. Two different conditions may exclude each other."""
    if not (may_run(first) and may_run(second)):
        return False
    ours, theirs = open_conditions(first), open_conditions(second)
    return _covers(ours, theirs) or _covers(theirs, ours)


def may_run(ref: Ref) -> bool:
    return not any(
        constants.is_dead(site) or any(isinstance(block, Handler) for block in site.value.blocks())
        for site in sites(ref)
    )


def open_conditions(ref: Ref) -> list[tuple[Ref, bool]]:
    """The tests that decide whether a value is computed, and that no constant settles."""
    tests = ((site.at(test), outcome) for site in sites(ref) for test, outcome in constants.conditions(site.value))
    return [(test, outcome) for test, outcome in tests if constants.truth(test) is None]


def is_failure_expected(ref: Ref) -> bool:
    """It stands in a test for an exception, or in a short `try` that shows or handles one."""
    return any(
        roles.expects_failure(site.value)
        or (isinstance(site.value.block, Try) and _is_short_attempt(site.value.statement))
        for site in sites(ref)
    )


def _is_short_attempt(statement: Statement) -> bool:
    is_caught = statement.parent is not None and bool(getattr(statement.parent.node, "handlers", ()))
    return is_caught and len(statement.siblings) <= _LONGEST_ATTEMPT


def _activation(ref: Ref) -> tuple[Function, Frame | None]:
    return ref.value.function, ref.frame


def _parting(first: Ref, second: Ref) -> tuple[Ref, Ref]:
    """The outermost sites at which the ways to two values differ."""
    pairs = list(zip(reversed(sites(first)), reversed(sites(second)), strict=False))
    return next((pair for pair in pairs if pair[0] != pair[1]), pairs[-1])


def _covers(known: Sequence[tuple[Ref, bool]], wanted: Sequence[tuple[Ref, bool]]) -> bool:
    return all(
        any(
            outcome is other_outcome
            and test.frame is other.frame
            and constants.is_same_expression(test.value, other.value)
            for other, other_outcome in known
        )
        for test, outcome in wanted
    )


@remembered(on_cycle=())
def _calls_of(activation: tuple[Function, Frame | None]) -> Sequence[Ref]:
    return list(_descend(*activation, _MAX_DESCENT))


def _descend(function: Function, frame: Frame | None, depth: int) -> Iterator[Ref]:
    for call in function.body.calls:
        ref = Ref(call, frame)
        yield ref
        for inner in paths.helpers_called(ref) if depth else ():
            if inner.function.name != "__init__":
                yield from _descend(inner.function, inner, depth - 1)
