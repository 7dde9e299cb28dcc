"""Runs the rules over one scope. A rule that fails costs only its own finding."""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchwise.engine import gate
from torchwise.engine.check_scopes import Scope
from torchwise.fixes.fix import Change, Fix, Indent
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Inquiry, TooComplexError, give_way, inquire
from torchwise.flow.ir.program import Program
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Name
from torchwise.rules.rule import Finding, Rule, Severity, place_of
from torchwise.spec.names import LOOKALIKES
from torchwise.syntax.units import Place
from torchwise.text.magics import has_prompts
from torchwise.text.words import definition_word

_NAMED = (Call, Attr, Name)

log = logging.getLogger("torchwise")


class Placed(NamedTuple):
    """A finding that no longer refers to the analysis, only to units."""

    rule: Rule
    place: Place
    message: str
    related: Sequence[tuple[Place, str, bool]]
    fixes: Sequence[Fix]
    severity: Severity | None


class Outcome(NamedTuple):
    findings: Sequence[Placed]
    #: It is stale once any of these changes.
    reads: set[Hashable]
    failures: Sequence[str]


def run_rules(program: Program, scope: Scope, rules: RuleSet) -> Outcome:
    findings: list[Placed] = []
    failures: list[str] = []
    root = scope.root
    with inquire(program, root.module) as inquiry:
        inquiry.reads.update([root.key, *scope.statements])
        try:
            for rule, subject in _subjects(scope, rules):
                try:
                    findings += _run(inquiry, rule, subject, root)
                except Exception:
                    failures.append(report_failure(rule.name, root))
        except Exception:
            failures.append(report_failure("The interpreter", root))
    inquiry.reads.update(place.unit for finding in findings for place in _places(finding))
    return Outcome(findings, inquiry.reads, failures)


def report_failure(part: str, function: Function) -> str:
    """Logs the exception that is being handled. Under test it raises it again."""
    if os.environ.get("TORCHWISE_STRICT"):
        raise
    message = f"{part} failed on `{function.name}` in {function.module.path}"
    log.exception(message)
    return message


class RuleSet:
    """Rules, indexed by the subjects that they ask for."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._names = frozenset(name for rule in rules for name in rule.on)
        self.words = self._names.union(["class"], *(rule.needs for rule in rules))
        self._by_subject: dict[tuple[type, str], Sequence[Rule]] = {}

    def asking_for(self, subject: object, renames: Mapping[str, str]) -> Sequence[Rule]:
        name = subject.name if isinstance(subject, _NAMED) else ""
        if name in renames and renames[name] in self._names:
            name = renames[name]
        key = type(subject), name if name in self._names else ""
        if key not in self._by_subject:
            typed = (rule for rule in self.rules if isinstance(subject, rule.subjects))
            is_named = isinstance(subject, _NAMED)
            self._by_subject[key] = [rule for rule in typed if name in rule.on or not (is_named and rule.on)]
        return self._by_subject[key]


def _subjects(scope: Scope, rules: RuleSet) -> Iterator[tuple[Rule, object]]:
    root = scope.root
    renames = root.module.renames if root.module.mentioning("as") else {}
    own = frozenset[str]().union(*(unit.words for unit in scope.statements)) if scope.statements else root.words
    words = (own | {original for alias, original in renames.items() if alias in own}) & rules.words
    relevant = {rule for rule in rules.rules if _may_apply(rule, scope, words)}
    for subject in scope.subjects() if relevant and not _is_for_other_library(root.module) else ():
        for rule in rules.asking_for(subject, renames):
            if rule in relevant:
                yield rule, subject


def _is_for_other_library(module: Module) -> bool:
    """A file that never names torch may be written for a lookalike, or for an autograd of its own."""
    if module.mentioning("torch"):
        return False
    has_own_autograd = bool(module.mentioning("numpy")) and module.has_defining_word(definition_word("backward"))
    return has_own_autograd or any(map(module.mentioning, LOOKALIKES))


def _may_apply(rule: Rule, scope: Scope, words: frozenset[str]) -> bool:
    root = scope.root
    if root.is_module_level and not scope.statements:
        return Function in rule.subjects and (not rule.needs or _script_has(root, rule.needs))
    if rule.subjects == (Class,):
        if root.body_of and rule.needs:
            return any(method.mentions(word) for method in root.body_of.methods for word in rule.needs)
        if "class" not in words:
            return False
    if rule.on and rule.on.isdisjoint(words) and all(each in _NAMED for each in rule.subjects):
        return False
    return (
        not rule.needs or not rule.needs.isdisjoint(words) or (root.is_module_level and _script_has(root, rule.needs))
    )


def _script_has(code: Function, words: frozenset[str]) -> bool:
    """A rule's words may stand in any statement of a script. One that is there settles it, whatever the others do."""
    return any(map(code.mentions, sorted(words & code.words)[:1] or words))


def _run(inquiry: Inquiry, rule: Rule, subject: object, root: Function) -> list[Placed]:
    give_way()
    inquiry.budget = Budget.STEPS.limit
    try:
        found = list(rule.check(subject))
        return [_placed(rule, each, root) for each in found if gate.stands(rule, subject, each)]
    except RecursionError:  # some versions of Python allow less depth than the budget does
        inquiry.reads.add(Budget.NESTING)
    except TooComplexError:
        pass
    return []


def _placed(rule: Rule, finding: Finding, root: Function) -> Placed:
    place = place_of(finding.at)
    if place.unit.path != root.module.path:
        raise ValueError(f"{rule.name} reports in another file than its subject's")
    fixes = [fix for fix in finding.fixes if fix and all(each.unit.path == place.unit.path for each in _changed(fix))]
    if has_prompts(root.module.document.cells[place.unit.cell]):  # a new line would need a prompt too
        fixes = [fix for fix in fixes if all(_stays_on_its_line(each) for each in fix.changes)]
    if undeclared := {fix.kind for fix in fixes} - set(rule.fixes):
        raise ValueError(f"{rule.name} offers kinds of fix that it does not declare: {sorted(undeclared)}")
    related = [(place_of(each.at), each.message, each.is_witness) for each in finding.related if each.at is not None]
    return Placed(
        rule,
        place,
        finding.message,
        [each for each in related if each[0] != place],
        [gate.offered(rule, finding, fix) for fix in fixes],
        gate.level(rule, finding),
    )


def _places(finding: Placed) -> Iterator[Place]:
    yield finding.place
    yield from (place for place, *_ in finding.related)
    yield from (place for fix in finding.fixes for place in _changed(fix))


def _stays_on_its_line(change: Change) -> bool:
    return not isinstance(change, Indent) and "\n" not in change.content + change.place.text


def _changed(fix: Fix) -> Iterator[Place]:
    for change in fix.changes:
        yield from (change.first, change.last) if isinstance(change, Indent) else (change.place,)
