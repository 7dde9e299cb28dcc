"""Applies as many fixes as fit together, and checks again, until none is left."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from torchwise.engine.diagnostics import Diagnostic, Location, Repair, Safety, Severity
from torchwise.syntax.limits import check_size
from torchwise.syntax.validity import syntax_errors
from torchwise.text.document import Document, Edit, InputError, Span

MAX_PASSES = 20


def fix_document(
    document: Document, check: Callable[[Document], Sequence[Diagnostic]], *, allow_unsafe: bool, cell: int | None
) -> tuple[Document, int]:
    """The fixed document, and how many fixes went in. A fix whose result would not parse is dropped."""
    count = 0
    seen = {document.cells}
    for _ in range(MAX_PASSES):
        repairs = [repair for each in check(document) if (repair := preferred_repair(each, allow_unsafe=allow_unsafe))]
        repairs = [each for each in repairs if all(cell in (None, edit.span.cell) for edit in _edits([each]))]
        chosen = _compatible(repairs)
        if chosen and not _is_sound(document, chosen):
            chosen = next(([repair] for repair in repairs if _is_sound(document, [repair])), [])
        fixed = document.edited(_edits(chosen))
        if fixed.cells in seen:
            break
        seen.add(fixed.cells)
        document, count = fixed, count + len(chosen)
    return document, count


def preferred_repair(diagnostic: Diagnostic, *, allow_unsafe: bool) -> Repair | None:
    return next((each for each in diagnostic.repairs if allow_unsafe or each.safety is Safety.SAFE), None)


def syntax_diagnostics(document: Document, severity: Severity) -> list[Diagnostic]:
    errors = syntax_errors(document)
    return [Diagnostic("syntax-error", severity, message, Location(document, span)) for span, message in errors]


def _compatible(repairs: Iterable[Repair]) -> list[Repair]:
    """Each repair claims all the text from its first edit to its last."""
    chosen: list[Repair] = []
    claimed: list[Span] = []
    for repair in repairs:
        spans = [edit.span for edit in repair.edits]
        cells = {span.cell for span in spans}
        hulls = [
            Span(cell, min(s.start for s in spans if s.cell == cell), max(s.end for s in spans if s.cell == cell))
            for cell in cells
        ]
        if not any(a.cell == b.cell and a.start <= b.end and b.start <= a.end for a in hulls for b in claimed):
            chosen.append(repair)
            claimed += hulls
    return chosen


def _edits(repairs: Sequence[Repair]) -> list[Edit]:
    imports = dict.fromkeys(edit for repair in repairs for edit in repair.imports)
    return [*imports, *(edit for repair in repairs for edit in repair.edits)]


def _is_sound(document: Document, repairs: Sequence[Repair]) -> bool:
    """Every cell that the repairs touch parses afterwards."""
    fixed = document.edited(_edits(repairs))
    changed = tuple(new for new, old in zip(fixed.cells, document.cells, strict=True) if new != old)
    try:
        check_size(fixed)
        return not any(syntax_errors(Document(fixed.path, changed, fixed.is_notebook)))
    except InputError:
        return False
