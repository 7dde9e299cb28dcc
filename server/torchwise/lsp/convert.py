"""Turns the engine's data into the protocol's, in the position encoding that the client chose."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from functools import cache

from lsprotocol import types
from pygls.uris import from_fs_path

from torchwise.engine.catalogue import catalogue
from torchwise.engine.diagnostics import Diagnostic, Location, Severity
from torchwise.engine.explanations import Hover
from torchwise.explain.markdown import code
from torchwise.lsp.abilities import Abilities
from torchwise.lsp.buffers import Buffer, Buffers
from torchwise.project.store import save_page
from torchwise.text.document import Document, Edit, Span

SOURCE = "torchwise"

#: A code span, whose text is the user's, or a mark of emphasis or of a fenced block.
_MARKUP = re.compile(r"^```\w*$\n?|((?<!`)(`+)(?!`).+?(?<!`)\2(?!`))|\*\*", re.MULTILINE)
_SEVERITIES = {
    Severity.ERROR: types.DiagnosticSeverity.Error,
    Severity.WARNING: types.DiagnosticSeverity.Warning,
    Severity.HINT: types.DiagnosticSeverity.Hint,
}


class Converter:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.abilities = Abilities()

    def span(self, buffer: Buffer, cell: int, where: types.Range) -> Span | None:
        """In the text that is analysed. None within a line that is half typed."""
        lines, ends = buffer.document.lines(cell), (where.start, where.end)
        span = Span(cell, *sorted(lines.offset(each.line, each.character, self._buffers.encoding) for each in ends))
        return buffer.held_back.undoing.shift(span) if buffer.held_back else span

    def range(self, location: Location) -> types.Range | None:
        """In the text that the editor shows. None within a line that is half typed."""
        document, span = location
        held_back = buffer.held_back if (buffer := self._buffers.at_path(document.path)) else None
        if held_back and held_back.analysed == document:
            moved = held_back.shift(span)
            return self._range(held_back.shown, moved) if moved else None
        return self._range(document, span)

    def _range(self, document: Document, span: Span) -> types.Range:
        ends = (document.lines(span.cell).position(offset, self._buffers.encoding) for offset in span[1:])
        return types.Range(*(types.Position(*end) for end in ends))

    def uri(self, location: Location) -> str:
        """As the client spelled it, if the file is open."""
        path, cell = location.document.path, location.span.cell
        buffer = self._buffers.at_path(path)
        return buffer.cells[cell].uri if buffer and cell < len(buffer.cells) else from_fs_path(path) or ""

    def diagnostics(self, found: Iterable[Diagnostic]) -> list[types.Diagnostic]:
        return [self._diagnostic(each, where) for each in found if (where := self.range(each.location))]

    def _diagnostic(self, diagnostic: Diagnostic, where: types.Range) -> types.Diagnostic:
        page = _page_uri(diagnostic.rule)
        related = [
            types.DiagnosticRelatedInformation(types.Location(self.uri(location), other), message)
            for location, message, _ in diagnostic.related
            if (other := self.range(location))
        ]
        return types.Diagnostic(
            range=where,
            message=diagnostic.message,
            severity=_SEVERITIES[diagnostic.severity],
            code=diagnostic.rule,
            code_description=types.CodeDescription(page) if page else None,
            source=SOURCE,
            related_information=related if self.abilities.related_information else None,
        )

    def workspace_edit(self, buffer: Buffer, document: Document, edits: Iterable[Edit]) -> types.WorkspaceEdit | None:
        """None if it would reach into a line that is half typed."""
        by_cell: dict[int, list[types.TextEdit]] = {}
        for span, content in edits:
            where = self.range(Location(document, span))
            if where is None:
                return None
            by_cell.setdefault(span.cell, []).append(types.TextEdit(where, content))
        changes = [(buffer.cells[index], listed) for index, listed in by_cell.items()]
        if not self.abilities.versioned_edits:
            return types.WorkspaceEdit(changes={cell.uri: listed for cell, listed in changes})
        return types.WorkspaceEdit(
            document_changes=[
                types.TextDocumentEdit(types.OptionalVersionedTextDocumentIdentifier(cell.uri, cell.version), listed)
                for cell, listed in changes
            ]
        )

    def hover(self, hover: Hover) -> types.Hover:
        text = "".join(part if isinstance(part, str) else self._link(part, hover.location) for part in hover.parts)
        if self.abilities.markdown_hovers:
            content = types.MarkupContent(types.MarkupKind.Markdown, text)
        else:
            content = types.MarkupContent(types.MarkupKind.PlainText, _MARKUP.sub(r"\1", text))
        return types.Hover(content, self.range(hover.location))

    def _link(self, target: Location, origin: Location) -> str:
        document, span = target
        line = document.lines(span.cell).row(span.start) + 1
        if document.is_notebook:
            # A cell's URI has a fragment already, so a link cannot name its line.
            label = f"line {line}" if span.cell == origin.span.cell else f"line {line} of another cell"
            address = self.uri(target)
        else:
            file = "" if document.path == origin.document.path else f"{code(os.path.basename(document.path))}, "
            label, address = f"{file}line {line}", f"{self.uri(target)}#L{line}"
        return f"[{label}](<{address}>)" if self.abilities.markdown_hovers else label


@cache
def _page_uri(rule: str) -> str | None:
    page = save_page(rule, catalogue()[rule].markdown)
    return page.as_uri() if page else None
