"""`# torchwise: ignore[rule]` comments: honouring them, reporting unused ones, and adding new ones."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchwise.engine.catalogue import INPUT_FAULTS, UNUSED_SUPPRESSION, UnknownNameError, catalogue
from torchwise.engine.diagnostics import Diagnostic, Location
from torchwise.engine.selection import Selection
from torchwise.flow.ir.source_files import Module
from torchwise.syntax.units import Place
from torchwise.text.document import Document, Edit, Span
from torchwise.text.scanner import comments_and_strings

_DIRECTIVE = re.compile(r"#[ \t]*torchwise:[ \t]*ignore(-file)?(?![\w-])(?:[ \t]*\[([^\]\r\n]*)\])?")


class Directive(NamedTuple):
    span: Span
    row: int
    is_for_file: bool
    #: Empty for a bare `ignore`, which silences every rule.
    names: tuple[str, ...]


def apply_suppressions(module: Module, diagnostics: Sequence[Diagnostic], selection: Selection) -> list[Diagnostic]:
    document = module.document
    directives = list(_directives(document))
    if not directives:
        return list(diagnostics)
    by_row = {(each.span.cell, each.row): each for each in directives}
    for_file = [each for each in directives if each.is_for_file]
    used: set[tuple[Directive, str]] = set()
    kept = []
    for diagnostic in diagnostics:
        nearby = (by_row[key] for key in _rows(diagnostic.location) if key in by_row)
        silencers = [each for each in (*nearby, *for_file) if diagnostic.rule in each.names or not each.names]
        used.update((each, name) for each in silencers for name in (diagnostic.rule, ""))
        kept += [] if silencers else [diagnostic]
    is_silenced = any(UNUSED_SUPPRESSION in each.names for each in for_file)
    if UNUSED_SUPPRESSION in selection.names and not is_silenced:
        kept += _unused(module, directives, used, selection)
    return kept


def ignore_edits(document: Document, diagnostics: Iterable[Diagnostic]) -> list[Edit]:
    """Adds each finding's rule to the comment on its line."""
    wanted: dict[tuple[int, int], dict[str, None]] = {}
    for diagnostic in diagnostics:
        if diagnostic.rule not in (*INPUT_FAULTS, UNUSED_SUPPRESSION):
            wanted.setdefault(_rows(diagnostic.location)[1], {})[diagnostic.rule] = None
    existing = {
        (each.span.cell, each.row): each for each in _directives(document) if each.names and not each.is_for_file
    }
    edits = []
    for (cell, row), names in wanted.items():
        if directive := existing.get((cell, row)):
            end, content = directive.span.end - 1, f", {', '.join(names)}"
        else:
            end, content = document.lines(cell).line_end(row), f"  # torchwise: ignore[{', '.join(names)}]"
        edits.append(Edit(Span(cell, end, end), content))
    return edits


def _directives(document: Document) -> Iterator[Directive]:
    for cell, text in enumerate(document.cells):
        if "torchwise:" not in text:
            continue
        for is_comment, start, end in comments_and_strings(document.code(cell)):
            if is_comment and (match := _DIRECTIVE.search(text, start, end)):
                names = tuple((match[2] or "").replace(",", " ").split())
                yield Directive(Span(cell, *match.span()), document.lines(cell).row(start), bool(match[1]), names)


def _rows(location: Location) -> list[tuple[int, int]]:
    """A finding's first row, the first from there that can end in a comment, and its last row."""
    cell, start, end = location.span
    lines = location.document.lines(cell)
    first = row = lines.row(start)
    while row + 1 < len(lines.starts) and _is_continued(lines.text[start : lines.line_end(row)]):
        row += 1
    return [(cell, first), (cell, row), (cell, lines.row(end))]


def _is_continued(text: str) -> bool:
    """The text ends inside a string or with a backslash."""
    tokens = list(comments_and_strings(text))
    if tokens and tokens[-1][0] and tokens[-1][2] == len(text):
        return False
    return text.endswith("\\") or text.count('"""') % 2 == 1 or text.count("'''") % 2 == 1


def _unused(
    module: Module, directives: Sequence[Directive], used: set[tuple[Directive, str]], selection: Selection
) -> Iterator[Diagnostic]:
    suspects = (unit for unit in module.units if "torchwise:" in unit.text)
    broken = [Place(unit, 0, len(unit.text)).span for unit in suspects if unit.statements is None]
    for directive in directives:
        cell, start, _ = directive.span
        if any(span.cell == cell and span.start <= start < span.end for span in broken):
            continue
        for name in (directive.names or ("",)) if UNUSED_SUPPRESSION not in directive.names else ():
            if name and name not in catalogue():
                message = str(UnknownNameError("rule", name, catalogue()))
            elif (directive, name) not in used and (not name or name in selection.names):
                message = (
                    f"No `{name}` finding is silenced by this comment" if name else "This comment silences nothing"
                )
            else:
                continue
            location = Location(module.document, directive.span)
            yield Diagnostic(UNUSED_SUPPRESSION, selection.level(UNUSED_SUPPRESSION), message, location)
