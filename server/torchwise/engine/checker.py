"""Checks files, and keeps each scope's findings until something that it read changes."""

from __future__ import annotations

import logging
import time
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache

from torchwise.engine.catalogue import UNUSED_SUPPRESSION
from torchwise.engine.check_scopes import Scope, scopes_of
from torchwise.engine.diagnostics import Diagnostic, Location, Note, Repair
from torchwise.engine.dispatch import Outcome, Placed, RuleSet, log, run_rules
from torchwise.engine.selection import Selection
from torchwise.engine.suppression import apply_suppressions
from torchwise.fixes.fix import Fix, Replace, edits_of
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.program import Program
from torchwise.flow.ir.source_files import Module
from torchwise.rules.registry import all_rules
from torchwise.syntax.units import Place
from torchwise.text.document import Document, Edit, Span

#: Less code than this, in characters, is checked within a few milliseconds.
_WORTH_PUTTING_OFF = 1200
#: A shorter file gets its first findings all at once, however busy the machine is.
_WORTH_SHOWING_IN_PARTS = 8000
_PATIENCE_SECONDS = 0.4
#: Their rules mostly judge one statement, and take a quarter of the time of a training loop.
_QUICK_GROUPS = ("tensors", "api")


class Checker:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._outcomes: dict[Scope, tuple[RuleSet, Outcome]] = {}
        self._scopes: dict[str, set[Scope]] = {}
        #: The last findings of scopes whose own text is unchanged, but which read something that is not.
        self._outdated: dict[Scope, Sequence[Placed]] = {}
        self._last_shown: dict[str, Sequence[Placed]] = {}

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
        waiting = [scope for scope in scopes_of(module) if scope in self._outdated and not self._lies_near(scope, near)]
        if sum(len(unit.text) for scope in waiting for unit in scope.units) < _WORTH_PUTTING_OFF:
            return self.check(module, selection)
        return self._diagnostics(module, selection, put_off=set(waiting))

    def glimpse(self, module: Module, selection: Selection) -> list[Diagnostic] | None:
        """What the quick rules find in the edited code of a long file, beside all that was shown before.

        None if they find nothing, or if an earlier finding or a suppression there would flicker.
        """
        shown, quick = self._last_shown.get(module.path), _quick_rules(selection.names)
        if shown is None or module.error or not _is_long(module):
            return None
        if any(each.rule not in quick.rules and not self._still_stands(each.place) for each in shown):
            return None
        edited = self._unchecked(module)
        if any("torchwise:" in unit.text for scope in edited for unit in scope.units):
            return None
        new = [each for scope in edited for each in run_rules(self.program, scope, quick).findings]
        return self._finished(module, [*new, *self._remaining(shown)], selection) if new else None

    def progress(self, module: Module, selection: Selection) -> Iterator[list[Diagnostic]]:
        """While a file's first check takes long, what has been found so far."""
        if module.path in self._scopes or not _is_long(module):
            return
        rules, started = _rules(selection.names), time.monotonic()
        partial = selection._replace(names=selection.names - {UNUSED_SUPPRESSION})
        # Typing interrupts the check. What was reached is put off, or each keystroke would start it over.
        reached = [scope for scope in scopes_of(module) if scope in self._outcomes or scope in self._outdated]
        found = [each for scope in reached for each in self._known_findings(scope)]
        for scope in self._unchecked(module):
            new = self._outcome(scope, rules).findings
            found += new
            if new and (reached or time.monotonic() - started > _PATIENCE_SECONDS):
                yield self._finished(module, found, partial)

    def outcomes(self, module: Module) -> list[Outcome]:
        """What the last check of a file read, and which rules failed in it."""
        return [self._outcomes[scope][1] for scope in scopes_of(module) if scope in self._outcomes]

    def reads(self, module: Module) -> set[Hashable]:
        """All that the last check of a file rests on, with the budgets that ran out in it."""
        return self.program.shared.all_reads(key for outcome in self.outcomes(module) for key in outcome.reads)

    def invalidate(self, changed: Iterable[Hashable]) -> None:
        if stale := set(changed):
            self.program.shared.expire(stale)
            for scope in [scope for scope, kept in self._outcomes.items() if not stale.isdisjoint(kept[1].reads)]:
                self._outdated[scope] = self._outcomes.pop(scope)[1].findings
            self._outdated = {scope: kept for scope, kept in self._outdated.items() if not _is_edited(scope, stale)}

    def location(self, place: Place) -> Location:
        module = self.program.module(place.unit.path)
        assert module is not None
        return Location(module.document, place.span)

    def _diagnostics(self, module: Module, selection: Selection, put_off: Container[Scope]) -> list[Diagnostic]:
        rules, found, scopes = _rules(selection.names), list[Placed](), scopes_of(module)
        # Statements that an edit has grouped anew leave their old scope behind, though none of them has changed.
        for scope in self._scopes.get(module.path, set()).difference(scopes):
            self._outcomes.pop(scope, None)
            self._outdated.pop(scope, None)
        self._scopes[module.path] = set(scopes)
        for scope in scopes:
            found += self._known_findings(scope) if scope in put_off else self._outcome(scope, rules).findings
        self._last_shown[module.path] = found
        return self._finished(module, found, selection)

    def _finished(self, module: Module, found: Sequence[Placed], selection: Selection) -> list[Diagnostic]:
        diagnostics = [self._diagnostic(each, module.document, selection) for each in _root_causes(found)]
        kept = apply_suppressions(module, diagnostics, selection)
        return sorted(kept, key=lambda each: (each.location.span, each.rule))

    def _unchecked(self, module: Module) -> list[Scope]:
        return [each for each in scopes_of(module) if each not in self._outcomes and each not in self._outdated]

    def _known_findings(self, scope: Scope) -> Iterable[Placed]:
        return self._outcomes[scope][1].findings if scope in self._outcomes else self._remaining(self._outdated[scope])

    def _remaining(self, earlier: Iterable[Placed]) -> Iterator[Placed]:
        for finding in earlier:
            if self._still_stands(finding.place):
                related = [each for each in finding.related if self._still_stands(each[0])]
                yield finding._replace(related=related, fixes=())

    def _still_stands(self, place: Place) -> bool:
        module = self.program.module(place.unit.path)
        return module is not None and place.unit in module.units

    def _lies_near(self, scope: Scope, span: Span | None) -> bool:
        units = (*scope.units, *(each.place.unit for each in self._outdated[scope]))
        return span is not None and any(unit.touches(span) for unit in units)

    def _outcome(self, scope: Scope, rules: RuleSet) -> Outcome:
        if scope not in self._outcomes or self._outcomes[scope][0] is not rules:
            self._outcomes[scope] = rules, run_rules(self.program, scope, rules)
            self._outdated.pop(scope, None)
            if log.isEnabledFor(logging.INFO):
                for limit in spent_budgets(self.program.shared.all_reads(self._outcomes[scope][1].reads)):
                    log.info("`%s` in %s was checked only in part: %s", scope.root.name, scope.root.module.path, limit)
        return self._outcomes[scope][1]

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


def _is_long(module: Module) -> bool:
    return sum(map(len, module.document.cells)) > _WORTH_SHOWING_IN_PARTS


def _is_edited(scope: Scope, changed: set[Hashable]) -> bool:
    if not scope.root.is_module_level:
        return scope.root in changed
    return scope.root.key in changed or any(unit not in scope.root.module.units for unit in scope.statements)


def spent_budgets(reads: Container[Hashable]) -> list[str]:
    return [str(budget) for budget in Budget if budget in reads]


@lru_cache(maxsize=64)
def _rules(names: frozenset[str]) -> RuleSet:
    return RuleSet([rule for name, rule in all_rules().items() if name in names])


@lru_cache(maxsize=64)
def _quick_rules(names: frozenset[str]) -> RuleSet:
    """Without those whose findings a slower rule may take back."""
    quick = {rule.name: rule for rule in _rules(names).rules if rule.group in _QUICK_GROUPS}
    return RuleSet([rule for rule in quick.values() if all(cause in quick for cause in rule.yields_to)])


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
