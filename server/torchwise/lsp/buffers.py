"""Our copy of the editor's open scripts and notebooks. pygls's own splits lines where editors do not."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from lsprotocol import types
from pygls.uris import to_fs_path

from torchwise.lsp.steady import HeldBack
from torchwise.project.store import digest
from torchwise.text.document import Document
from torchwise.text.lines import LineIndex

_VERSION_SCHEMES = frozenset(
    {"git", "gitfs", "gitlens", "git-graph", "svn", "hg", "pr", "review", "vscode-local-history", "conflictResolution"}
    | {"chat-editing-text-model", "chat-editing-snapshot-text-model", "fugitive", "gitsigns", "diffview"}
)


@dataclass
class Cell:
    uri: str
    version: int
    text: str
    is_python: bool = True
    #: What was last analysed of it.
    accepted: str | None = None
    #: Where the cursor stands, if the last change was one keystroke.
    typed_at: int | None = None

    def is_being_typed(self, start: int, end: int) -> bool:
        """This is an attribute's name, and its next letter may follow."""
        return end == self.typed_at and self.text[start - 1 : start] == "." and self.text[start:end].isidentifier()


@dataclass(eq=False)
class Buffer:
    """A script is a buffer of one cell."""

    path: str
    cells: list[Cell]
    is_notebook: bool = False
    #: Cells that were taken out but not closed. A moved cell comes back without its text.
    parked: dict[str, Cell] = field(default_factory=dict)
    #: An older version, as a diff shows it beside the file. Its findings would stand twice.
    is_other_version: bool = False
    held_back: HeldBack | None = None

    @property
    def document(self) -> Document:
        return Document(self.path, tuple(cell.text if cell.is_python else "" for cell in self.cells), self.is_notebook)

    @property
    def analysed(self) -> Document:
        return self.held_back.analysed if self.held_back else self.document

    @property
    def accepted(self) -> list[str]:
        texts = zip(self.cells, self.document.cells, strict=True)
        return [text if cell.accepted is None or not cell.is_python else cell.accepted for cell, text in texts]

    def accept(self) -> None:
        for cell, text in zip(self.cells, self.analysed.cells, strict=True):
            cell.accepted = text


class Buffers:
    def __init__(self) -> None:
        self.encoding = "utf-16"
        self.by_uri: dict[str, Buffer] = {}

    def find(self, uri: str) -> tuple[Buffer, int] | None:
        """The buffer and the index of the cell that a text's URI names."""
        pairs = ((buffer, index) for buffer in self.by_uri.values() for index in range(len(buffer.cells)))
        return next(((buffer, index) for buffer, index in pairs if buffer.cells[index].uri == uri), None)

    def at_path(self, path: str) -> Buffer | None:
        return next((buffer for buffer in self.by_uri.values() if buffer.path == path), None)

    def open_script(self, item: types.TextDocumentItem) -> Buffer:
        cell = Cell(item.uri, item.version, item.text)
        self.by_uri[item.uri] = Buffer(path_of(item.uri), [cell], is_other_version=_is_other_version(item.uri))
        return self.by_uri[item.uri]

    def open_notebook(self, params: types.DidOpenNotebookDocumentParams) -> Buffer:
        notebook = params.notebook_document
        buffer = self.by_uri[notebook.uri] = Buffer(path_of(notebook.uri), [], is_notebook=True)
        buffer.is_other_version = _is_other_version(notebook.uri)
        buffer.parked = _opened(params.cell_text_documents)
        buffer.cells = _placed(buffer, notebook.cells)
        return buffer

    def change_notebook(self, buffer: Buffer, change: types.NotebookDocumentCellChanges) -> None:
        if structure := change.structure:
            start, end = structure.array.start, structure.array.start + structure.array.delete_count
            buffer.parked |= {cell.uri: cell for cell in buffer.cells[start:end]}
            inserted = {cell.document for cell in structure.array.cells or ()}
            for closed in structure.did_close or ():
                if closed.uri not in inserted:
                    buffer.parked.pop(closed.uri, None)
            buffer.parked |= _opened(structure.did_open or ())
            buffer.cells[start:end] = _placed(buffer, structure.array.cells or ())
        cells = {cell.uri: cell for cell in buffer.cells} | buffer.parked
        for data in change.data or ():
            if data.document in cells:
                cells[data.document].is_python = data.kind == types.NotebookCellKind.Code
        for content in change.text_content or ():
            if content.document.uri in cells:
                self.change_text(cells[content.document.uri], content.document.version, content.changes)

    def change_text(self, cell: Cell, version: int, changes: Iterable[types.TextDocumentContentChangeEvent]) -> None:
        cell.version = version
        for change in changes:
            cell.typed_at = None
            if isinstance(change, types.TextDocumentContentChangePartial):
                lines, ends = LineIndex(cell.text), (change.range.start, change.range.end)
                start, end = sorted(lines.offset(each.line, each.character, self.encoding) for each in ends)
                cell.text = cell.text[:start] + change.text + cell.text[end:]
                cell.typed_at = start + len(change.text) if len(change.text) + end - start == 1 else None
            else:
                cell.text = change.text


def path_of(uri: str) -> str:
    """Text that is not a file, such as `untitled:` or a `git:` version, gets a project of its own."""
    path = to_fs_path(uri)
    return os.path.abspath(path or os.path.join(os.sep, f"torchwise-unsaved-{digest(uri)}", "untitled.py"))


def _is_other_version(uri: str) -> bool:
    return uri.partition(":")[0] in _VERSION_SCHEMES


def _opened(items: Iterable[types.TextDocumentItem]) -> dict[str, Cell]:
    return {item.uri: Cell(item.uri, item.version, item.text, item.language_id == "python") for item in items}


def _placed(buffer: Buffer, listed: Iterable[types.NotebookCell]) -> list[Cell]:
    cells = []
    for each in listed:
        cells.append(buffer.parked.pop(each.document, Cell(each.document, 0, "")))
        cells[-1].is_python &= each.kind == types.NotebookCellKind.Code
    return cells
