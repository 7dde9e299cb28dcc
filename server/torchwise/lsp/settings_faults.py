"""Shows what is wrong with a settings file or a baseline as a squiggle in that file."""

from __future__ import annotations

import re
from contextlib import suppress

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import from_fs_path

from torchwise.engine.diagnostics import Location
from torchwise.lsp.convert import SOURCE, Converter
from torchwise.project.disk import read_bytes
from torchwise.project.settings import SettingsFileError
from torchwise.text.document import Document, InputError, Span


class SettingsFaults:
    def __init__(self, server: LanguageServer, convert: Converter) -> None:
        self._server, self._convert = server, convert
        self._files: set[str] = set()

    def show(self, error: SettingsFileError) -> None:
        text = ""
        with suppress(InputError):
            text = read_bytes(error.file).decode("utf-8-sig", "replace")
        document = Document(error.file, (text,))
        if where := self._convert.range(Location(document, _culprit(document, error.cause))):
            self._files.add(error.file)
            self._publish(
                error.file, [types.Diagnostic(where, error.cause, types.DiagnosticSeverity.Error, source=SOURCE)]
            )

    def clear(self) -> set[str]:
        """Returns the files that had a fault."""
        files, self._files = self._files, set()
        for file in files:
            self._publish(file, [])
        return files

    def _publish(self, file: str, found: list[types.Diagnostic]) -> None:
        self._server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(from_fs_path(file) or "", found))


def _culprit(document: Document, cause: str) -> Span:
    """TOML's parser keeps no positions, so this is the line or the name that the message gives."""
    text, lines = document.cells[0], document.lines(0)
    if line := re.search(r"(?:at line|^Line) (\d+)", cause):
        row = min(int(line[1]), len(lines.starts)) - 1
        return Span(0, lines.starts[row], lines.line_end(row))
    table = max(text.find("[tool.torchwise"), 0)
    for name in re.findall(r"`([^`]+)`", cause):
        if found := re.compile(rf"(?<![\w-]){re.escape(name)}(?![\w-])").search(text, table):
            return Span(0, *found.span())
    return Span(0, table, lines.line_end(lines.row(table)))
