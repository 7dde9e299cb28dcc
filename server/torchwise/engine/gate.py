"""Every finding passes through here. It stands only if one run of the program can bring about all that it rests on.

The rule is asked again in an inquiry that assumes the conditions around the finding. Assignments, branches and
callers that contradict them are out of sight there, so no fact has to carry a condition of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes.fix import Fix, Safety
from torchwise.flow.control import conditions
from torchwise.flow.ir.allowance import attempt, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.inquiry import Frame, Inquiry, Ref, as_ref, assuming, current, resumed
from torchwise.flow.ir.runs import Literal, Run, evaluate
from torchwise.flow.ir.values import Branch, Const, Statement, Value
from torchwise.flow.resolve import assumptions
from torchwise.rules.rule import Finding, Located, Rule, Severity, place_of


def stands(rule: Rule, subject: object, finding: Finding) -> bool:
    at = _ref_of(finding.at) or _ref_around(subject, finding)
    if at and _never_runs(at.value):
        return False
    if (finding.severity or rule.severity) is Severity.HINT and not (finding.related or finding.witnesses):
        return True
    return attempt(_Trial(rule, subject, finding).stands, at, True)


def level(rule: Rule, finding: Finding) -> Severity | None:
    """An error needs proof."""
    is_lowered = finding.certainty < Certainty.PROVEN and rule.severity is Severity.ERROR
    return finding.severity or (Severity.WARNING if is_lowered else None)


def offered(rule: Rule, finding: Finding, fix: Fix) -> Fix:
    """So does a safe fix. And a program that catches an error works, so mending the error changes its results."""
    at = _ref_of(finding.at)
    is_caught = rule.severity is Severity.ERROR and at is not None and conditions.may_be_caught(at.value)
    return fix._replace(safety=Safety.UNSAFE) if is_caught or finding.certainty < Certainty.PROVEN else fix


class _Trial:
    def __init__(self, rule: Rule, subject: object, finding: Finding) -> None:
        self.rule = rule
        self.subject = subject
        self.finding = finding

    def stands(self, at: Ref | None) -> bool:
        place = at.value if at else None
        run = self._recurs(place, conditions.literals_at(place) if place else (), None)
        ways_in = _ways_in(run) if run else {}
        if run is None or not any(ways_in):
            return run is not None and self._survives_cases(run)
        runs = (self._recurs(place, (*run.literals, *added), tuple(frames)) for added, frames in ways_in.items())
        return any(map(self._survives_cases, filter(None, runs)))

    def _survives_cases(self, run: Run) -> bool:
        """Where two choices hang on one open condition, the finding must hold for one of its outcomes."""
        shown = [each for ref in _witnesses(self.finding) for each in conditions.literals_at(ref)]
        tied = (list(choices.values()) for choices in list(run.open_choices.values()) if len(choices) > 1)
        splits = sorted((_cases(tests, shown) for tests in tied), key=lambda cases: not evaluate(cases[0], shown))

        def recurs(*cases: Literal) -> Run | None:
            return self._recurs(run.place, (*run.literals, *cases), run.entrances)

        if len(splits) > 1 and recurs(*(cases[0] for cases in splits)):  # the likeliest run, which settles most
            return True
        return all(any(map(recurs, cases)) for cases in first(Budget.CASES, splits))

    def _recurs(self, place: Value | None, given: Sequence[Literal], ways: tuple[Frame, ...] | None) -> Run | None:
        """The run with these conditions, if the rule makes the same finding there."""
        key = self.rule, place and (place.function, *place.guards()), tuple(given), ways
        answers = current().answers
        inquiry: Inquiry = answers.get(key) or answers.setdefault(key, assuming(Run(current(), place, key[2], ways)))
        run, inquiry.budget = inquiry.run, Budget.STEPS.limit
        assert run is not None
        with resumed(inquiry):
            again = (each for each in self.rule.check(self.subject) if place_of(each.at) == place_of(self.finding.at))
            verdicts = ([assumptions.rules_out(run, ref) for ref in _witnesses(each)] for each in again)
            return run if any(True not in each for each in verdicts) else None


def _ways_in(run: Run) -> dict[tuple[Literal, ...], list[Frame]]:
    """The callers that mattered, merged by the conditions that each one adds."""
    ways: dict[tuple[Literal, ...], list[Frame]] = {}
    for frame in run.used_entrances if run.place else ():
        assert run.place is not None
        added = (each for each in conditions.literals_at(Ref(run.place, frame)) if each not in run.literals)
        ways.setdefault(tuple(each for each in added if not each.constant), []).append(frame)
    return ways


def _cases(tests: Sequence[Literal], shown: Sequence[Literal]) -> list[Literal]:
    """The outcomes that tell the tests of one subject apart, first those that agree with what is `shown`."""
    values = sorted({value for each in tests for value in each.values or ()}, key=repr)
    subject = Literal(tests[0].subject, None, True, all(each.is_steady for each in tests))
    singly = [subject._replace(values=frozenset({value})) for value in values] or [subject]
    cases = [*singly, subject._replace(values=frozenset(values) or None, holds=False)]
    return sorted(cases, key=lambda case: evaluate(case, shown) is False)


def _witnesses(finding: Finding) -> Iterator[Ref]:
    places = (finding.at, *(each.at for each in finding.related if each.is_witness), *finding.witnesses)
    return filter(None, map(_ref_of, places))


def _ref_of(located: Located | None) -> Ref | None:
    if isinstance(located, Statement):
        return Ref(located.values[0]) if located.values else None
    return as_ref(located) if isinstance(located, Value | Ref) else None


def _ref_around(subject: object, finding: Finding) -> Ref | None:
    """A finding may point at a part of its subject's statement, such as a method's name."""
    if not isinstance(subject, Value):
        return None
    whole, part = subject.statement.place, place_of(finding.at)
    return Ref(subject) if whole.unit is part.unit and whole.start <= part.start < whole.end else None


def _never_runs(value: Value) -> bool:
    """It stands under `if False:`, or in the `else` of `if True:`."""
    branches = (each for each in value.blocks() if isinstance(each, Branch))
    return any(isinstance(each.test, Const) and bool(each.test.value) is not each.taken for each in branches)
