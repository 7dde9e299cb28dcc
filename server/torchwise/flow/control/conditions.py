"""Under which conditions a place runs, and whether two places can lie on one run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref, as_ref, fact
from torchwise.flow.ir.runs import Literal, evaluate, implied_by
from torchwise.flow.ir.values import Branch, Call, Handler, Statement, Try, Value
from torchwise.flow.resolve import calls, constants, formulas, roles
from torchwise.flow.resolve.names import is_defined_in_project

#: A `try` of at most this many statements is there for one of them.
SHORT_ATTEMPT = 2


def known_at(subject: Value | Ref) -> Iterator[tuple[Ref, bool]]:
    """Each simple test whose outcome is known at a value: from its branches, from those around the calls that lead
    to it, and from helpers that ran before it and raise otherwise."""
    for site in nesting.sites(as_ref(subject)):
        yield from ((site.at(test), outcome) for test, outcome in constants.conditions(site.value))
        for guard in _checked_before(site):
            assert isinstance(guard.value, Branch)
            tests = constants.implied(guard.value.test, guard.value.taken)
            yield from ((guard.at(test), outcome) for test, outcome in tests)


def open_tests(ref: Ref) -> list[tuple[Ref, bool]]:
    """The tests that decide whether a value is computed, and that no constant settles."""
    sites = nesting.sites(ref)
    tests = ((site.at(test), outcome) for site in sites for test, outcome in constants.conditions(site.value))
    return [(test, outcome) for test, outcome in tests if constants.truth(test) is None]


@fact(on_cycle=(), in_any_run=True)
def literals_at(ref: Ref) -> Sequence[Literal]:
    """What holds wherever the value is computed."""
    return [each for guard in nesting.guards_around(ref) for each in implied_by(formulas.of_branch(guard))]


def takes(guard: Ref, given: Ref) -> bool | None:
    """Whether a branch is taken in a turn in which `given` runs."""
    return evaluate(formulas.of_branch(guard), literals_at(given))


def never_takes(guard: Ref, given: Ref) -> bool:
    """In a run that computes `given`, the branch is taken on no turn."""
    literals = [each for each in literals_at(given) if each.is_steady]
    return bool(literals) and evaluate(formulas.of_branch(guard), literals) is False


def never_runs(subject: Ref, given: Ref) -> bool:
    """In a run that computes `given`, it runs on no turn."""
    return any(never_takes(each, given) for each in nesting.guards_around(subject))


def extra_guards(subject: Value | Ref, other: Value | Ref) -> list[Ref]:
    """The branches that `subject` needs and that may be passed by when `other` runs."""
    given = as_ref(other)
    theirs = [each.value for each in nesting.guards_around(given)]
    ours = (each for each in nesting.guards_around(as_ref(subject)) if each.value not in theirs)
    return [each for each in ours if not (takes(each, given) or any(_is_twin(each.value, one) for one in theirs))]


def exclude_each_other(first: Value | Ref, second: Value | Ref) -> bool:
    """No turn runs both."""
    return any(takes(each, as_ref(second)) is False for each in nesting.guards_around(as_ref(first)))


def run_together(first: Ref, second: Ref) -> bool:
    """The conditions of one follow from those of the other. Two unrelated conditions may exclude each other."""
    return may_run(first) and may_run(second) and not (extra_guards(first, second) and extra_guards(second, first))


def may_run(ref: Ref) -> bool:
    """It runs in the ordinary course: no constant switches it off, and it handles no exception."""
    return not any(
        constants.is_dead(site) or any(isinstance(block, Handler) for block in site.value.blocks())
        for site in nesting.sites(ref)
    )


def is_failure_expected(ref: Ref) -> bool:
    """It stands in a test for an exception, or in a short `try` that shows or handles one."""
    return any(
        roles.expects_failure(site.value)
        or (isinstance(site.value.block, Try) and _is_short_attempt(site.value.statement))
        for site in nesting.sites(ref)
    )


def may_be_caught(value: Value) -> bool:
    """Its own function would go on if it raised."""
    return any(isinstance(each, Try) and getattr(each.node, "handlers", ()) for each in value.blocks())


def _is_short_attempt(statement: Statement) -> bool:
    is_caught = statement.parent is not None and bool(getattr(statement.parent.node, "handlers", ()))
    return is_caught and len(statement.siblings) <= SHORT_ATTEMPT


def _is_twin(first: Value, second: Value) -> bool:
    """Formulas cannot show that `a or b` follows from itself."""
    assert isinstance(first, Branch)
    assert isinstance(second, Branch)
    return first.taken is second.taken and constants.is_same_expression(first.test, second.test)


def _checked_before(site: Ref) -> Iterator[Ref]:
    """The branches that a helper must take to return at all."""
    guards = set(site.value.guards())
    for call in site.value.function.body.calls_near(site.value):
        if call.order < site.value.order and _may_check(call) and guards.issuperset(call.guards()):
            for frame in entered if len(entered := calls.callees(site.at(call))) == 1 else ():
                ends = [_holding_after(each) for each in frame.function.body.exit.before]
                yield from (
                    (Ref(guard, frame) for guard in ends[0] if all(guard in each for each in ends)) if ends else ()
                )


def _may_check(call: Call) -> bool:
    return call.is_discarded and bool(call.name) and is_defined_in_project(call.name)


def _holding_after(step: Value) -> list[Branch]:
    return [*step.guards(), step] if isinstance(step, Branch) else step.guards()
