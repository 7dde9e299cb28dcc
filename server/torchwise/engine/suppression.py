"""`# torchwise: ignore[rule]` comments: honouring them, reporting unused ones, and adding new ones."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from torchwise.engine.catalogue import INPUT_FAULTS, UNUSED_SUPPRESSION, UnknownNameError, catalogue
from torchwise.engine.diagnostics import Diagnostic, Location
from torchwise.engine.selection import Selection
from torchwise.engine.statements import logical_line, logical_line_in, unit_at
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
    by_cell: dict[int, list[Directive]] = {}
    for directive in directives:
        by_cell.setdefault(directive.span.cell, []).append(directive)
    for_file = [each for each in directives if each.is_for_file]
    used: set[tuple[Directive, str]] = set()
    kept = []
    for diagnostic in diagnostics:
        nearby = _covering(module, by_cell.get(diagnostic.location.span.cell, ()), diagnostic.location)
        silencers = [each for each in (*nearby, *for_file) if diagnostic.rule in each.names or not each.names]
        used.update((each, name) for each in silencers for name in (diagnostic.rule, ""))
        kept += [] if silencers else [diagnostic]
    is_silenced = any(UNUSED_SUPPRESSION in each.names for each in for_file)
    if UNUSED_SUPPRESSION in selection.names and not is_silenced:
        kept += _unused(module, directives, used, selection)
    return kept


def ignore_edits(document: Document, diagnostics: Iterable[Diagnostic]) -> list[Edit]:
    """Adds each finding's rule to the comment of its statement. A new one goes on the line of the first finding."""
    wanted: dict[Span, list[Diagnostic]] = {}
    code = cache(document.code)
    for diagnostic in diagnostics:
        if diagnostic.rule not in (*INPUT_FAULTS, UNUSED_SUPPRESSION):
            cell, start, _ = span = diagnostic.location.span
            line = logical_line(code(cell), start)
            wanted.setdefault(Span(cell, *line) if line else span, []).append(diagnostic)
    existing = [each.span for each in _directives(document) if each.names and not each.is_for_file]
    edits = []
    for (cell, start, end), found in wanted.items():
        names = ", ".join(dict.fromkeys(each.rule for each in found))
        if comment := next((each for each in existing if each.cell == cell and start <= each.start < end), None):
            offset, content = comment.end - 1, f", {names}"
        else:
            offset, content = _comment_offset(found[0].location), f"  # torchwise: ignore[{names}]"
        edits.append(Edit(Span(cell, offset, offset), content))
    return edits


def _directives(document: Document) -> Iterator[Directive]:
    for cell, text in enumerate(document.cells):
        if "torchwise:" not in text:
            continue
        for is_comment, start, end in comments_and_strings(document.code(cell)):
            # A formatter that joins two lines joins their comments too.
            for match in _DIRECTIVE.finditer(text, start, end) if is_comment else ():
                names = tuple((match[2] or "").replace(",", " ").split())
                yield Directive(Span(cell, *match.span()), document.lines(cell).row(start), bool(match[1]), names)


def _covering(module: Module, directives: Sequence[Directive], location: Location) -> list[Directive]:
    """Those on any line of the statements in which a finding starts and ends, since formatters move comments."""
    if not directives:
        return []
    cell, start, end = location.span
    row = location.document.lines(cell).row
    stretches = [(row(start), row(start)), (row(end), row(end))]
    for offset in (start, max(end - 1, start)):
        unit = unit_at(module, cell, offset)
        if line := logical_line_in(unit, offset) if unit else None:
            stretches.append((row(line.start), row(line.end - 1)))
    return [each for each in directives if any(first <= each.row <= last for first, last in stretches)]


def _comment_offset(location: Location) -> int:
    """The end of the first line, from a finding's start, that can end in a comment."""
    cell, start, _ = location.span
    lines = location.document.lines(cell)
    row = lines.row(start)
    while row + 1 < len(lines.starts) and _is_continued(lines.text[start : lines.line_end(row)]):
        row += 1
    return lines.line_end(row)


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
