"""Checks files, and keeps each function's findings until something that it read changes."""

from __future__ import annotations

import logging
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache

from torchwise.engine.diagnostics import Diagnostic, Location, Note, Repair
from torchwise.engine.dispatch import Outcome, Placed, RuleSet, log, run_rules
from torchwise.engine.selection import Selection
from torchwise.engine.suppression import apply_suppressions
from torchwise.fixes.fix import Fix, Replace, edits_of
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.program import Program
from torchwise.flow.ir.source_files import Module
from torchwise.rules.registry import all_rules
from torchwise.syntax.units import Place
from torchwise.text.document import Document, Edit, Span

#: Less code than this, in characters, is checked within a few milliseconds.
_WORTH_PUTTING_OFF = 4000


class Checker:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._outcomes: dict[Function, tuple[RuleSet, Outcome]] = {}
        #: The last findings of functions whose own text is unchanged, but which read something that is not.
        self._outdated: dict[Function, Sequence[Placed]] = {}

    def check(self, module: Module, selection: Selection) -> list[Diagnostic]:
        """The findings of a file, in order. Syntax errors are not among them."""
        if module.error:
            location = Location(module.document, Span(0, 0, 0))
            fault = Diagnostic(module.error.rule, selection.level(module.error.rule), str(module.error), location)
            return [fault] if fault.rule in selection.names else []
        return self._diagnostics(module, selection, put_off=())

    def preview(self, module: Module, selection: Selection, near: Span | None = None) -> list[Diagnostic]:
        """Like `check`, but quick after an edit in a large file.

        Functions that only read the edited one keep their last findings, without fixes, unless they lie `near`.
        """
        waiting = [root for root in module.roots if root in self._outdated and not self._lies_near(root, near)]
        if sum(len(unit.text) for root in waiting for unit in root.units) < _WORTH_PUTTING_OFF:
            return self.check(module, selection)
        return self._diagnostics(module, selection, put_off=set(waiting))

    def outcomes(self, module: Module) -> list[Outcome]:
        """What the last check of a file read, and which rules failed in it."""
        return [self._outcomes[root][1] for root in module.roots if root in self._outcomes]

    def reads(self, module: Module) -> set[Hashable]:
        """All that the last check of a file rests on, with the budgets that ran out in it."""
        return self.program.shared.all_reads(key for outcome in self.outcomes(module) for key in outcome.reads)

    def invalidate(self, changed: Iterable[Hashable]) -> None:
        if stale := set(changed):
            self.program.shared.expire(stale)
            for root in [root for root, kept in self._outcomes.items() if not stale.isdisjoint(kept[1].reads)]:
                self._outdated[root] = self._outcomes.pop(root)[1].findings
            self._outdated = {root: kept for root, kept in self._outdated.items() if root not in stale}

    def location(self, place: Place) -> Location:
        module = self.program.module(place.unit.path)
        assert module is not None
        return Location(module.document, place.span)

    def _diagnostics(self, module: Module, selection: Selection, put_off: Container[Function]) -> list[Diagnostic]:
        rules, found = _rules(selection.names), list[Placed]()
        for root in module.roots:
            found += self._last_findings(root) if root in put_off else self._outcome(root, rules).findings
        diagnostics = [self._diagnostic(each, module.document, selection) for each in _root_causes(found)]
        kept = apply_suppressions(module, diagnostics, selection)
        return sorted(kept, key=lambda each: (each.location.span, each.rule))

    def _last_findings(self, root: Function) -> Iterator[Placed]:
        for finding in self._outdated[root]:
            if self._still_stands(finding.place):
                related = [each for each in finding.related if self._still_stands(each[0])]
                yield finding._replace(related=related, fixes=())

    def _still_stands(self, place: Place) -> bool:
        module = self.program.module(place.unit.path)
        return module is not None and place.unit in module.units

    def _lies_near(self, root: Function, span: Span | None) -> bool:
        units = (*root.units, *(each.place.unit for each in self._outdated[root]))
        return span is not None and any(unit.touches(span) for unit in units)

    def _outcome(self, root: Function, rules: RuleSet) -> Outcome:
        if root not in self._outcomes or self._outcomes[root][0] is not rules:
            self._outcomes[root] = rules, run_rules(self.program, root, rules)
            self._outdated.pop(root, None)
            if log.isEnabledFor(logging.INFO):
                for limit in spent_budgets(self.program.shared.all_reads(self._outcomes[root][1].reads)):
                    log.info("`%s` in %s was checked only in part: %s", root.name, root.module.path, limit)
        return self._outcomes[root][1]

    def _diagnostic(self, finding: Placed, document: Document, selection: Selection) -> Diagnostic:
        name = finding.rule.name
        return Diagnostic(
            name,
            selection.level(name, finding.severity),
            finding.message,
            Location(document, finding.place.span),
            [Note(self.location(each[0]), *each[1:]) for each in dict.fromkeys(finding.related)],
            [_repair(fix, document) for fix in finding.fixes],
        )


def spent_budgets(reads: Container[Hashable]) -> list[str]:
    return [str(budget) for budget in Budget if budget in reads]


@lru_cache(maxsize=64)
def _rules(names: frozenset[str]) -> RuleSet:
    return RuleSet([rule for name, rule in all_rules().items() if name in names])


def _root_causes(findings: Sequence[Placed]) -> Iterator[Placed]:
    by_rule: dict[str, dict[Place, Placed]] = {}
    for finding in findings:
        by_rule.setdefault(finding.rule.name, {}).setdefault(finding.place, finding)
    for distinct in by_rule.values():
        for finding in distinct.values():
            causes = (cause for name in finding.rule.yields_to for cause in by_rule.get(name, {}).values())
            if not any(_share_a_place(finding, cause) for cause in causes):
                yield finding


def _share_a_place(first: Placed, second: Placed) -> bool:
    ours, theirs = ([each.place, *(place for place, *_ in each.related)] for each in (first, second))
    return any(a.unit is b.unit and a.start < b.end and b.start < a.end for a in ours for b in theirs)


def _repair(fix: Fix, document: Document) -> Repair:
    edits: list[Edit] = []
    imports: list[Edit] = []
    for change in fix.changes:
        (imports if isinstance(change, Replace) and change.is_import else edits).extend(edits_of(change, document))
    return Repair(fix.kind, fix.title, fix.safety, _joined(edits), imports)


def _joined(edits: list[Edit]) -> list[Edit]:
    """Edits that touch become one, since clients disagree on the order of two insertions at one place."""
    joined: list[Edit] = []
    for edit in sorted(edits, key=lambda each: each.span):
        last = joined[-1] if joined else None
        if last and (last.span.cell, last.span.end) == edit.span[:2]:
            joined[-1] = Edit(last.span._replace(end=edit.span.end), last.content + edit.content)
        else:
            joined.append(edit)
    return joined
