"""Splits a document into units by indentation, so that one broken function costs only itself."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.syntax.limits import check_nesting, check_size
from torchwise.syntax.units import Unit, UnitKind
from torchwise.text.document import Document
from torchwise.text.magics import mask_magics
from torchwise.text.scanner import logical_lines

_DEFINITION = re.compile(r"(?:(?:async[ \t]+)?(def)|class)[ \t]+(\w+)")
_CONTINUATION = re.compile(r"(?:else|elif|except|finally)\b")

_CELL_MARKER = re.compile(r"(?:^|(?<=[\r\n]))# ?(?:%%|In\[)")
_Line = tuple[int, int, int]


class Piece(NamedTuple):
    """Where a unit stands. A class's header lists the pieces of its body as `members`."""

    kind: UnitKind
    name: str
    text: str
    indent: str
    cell: int
    offset: int
    members: tuple[Piece, ...] = ()


def outline(document: Document) -> list[Piece]:
    """The top-level pieces of a document. Raises `InputError` past the limits of size and nesting."""
    check_size(document)
    pieces: list[Piece] = []
    for cell, source in enumerate(document.cells):
        text = mask_magics(source) if document.is_notebook else source
        lines = list(logical_lines(text))
        check_nesting(text, lines)
        # IPython strips an indentation that a whole cell shares.
        indent = _indent(text, lines[0]) if lines and document.is_notebook else ""
        pieces += _pieces(text, lines, cell, indent, split_classes=True)
    return pieces


def _pieces(text: str, lines: Sequence[_Line], cell: int, indent: str, *, split_classes: bool) -> Iterator[Piece]:
    for group, head in _statements(text, lines, len(indent)):
        start, end = group[0][0], group[-1][2]
        definition = _DEFINITION.match(text, group[head][1])
        if definition and definition[1]:
            yield Piece(UnitKind.FUNCTION, definition[2], text[start:end], indent, cell, start)
        elif definition and split_classes and (body := group[head + 1 :]):
            members = tuple(_pieces(text, body, cell, _indent(text, body[0]), split_classes=False))
            yield Piece(
                UnitKind.CLASS_HEADER, definition[2], text[start : group[head][2]], indent, cell, start, members
            )
        else:
            yield Piece(UnitKind.STATEMENT, "", text[start:end], indent, cell, start)


def _statements(text: str, lines: Sequence[_Line], width: int) -> Iterator[tuple[Sequence[_Line], int]]:
    """The lines of each statement at one indentation, and the index of the first that is no decorator."""
    has_margins = "\f" in text or "\ufeff" in text
    first = head = 0
    for index, line in enumerate(lines):
        if index == 0 or (len(_indent(text, line)) if has_margins else line[1] - line[0]) > width:
            continue
        if head == index - 1 and text[lines[head][1]] == "@":
            head = index
        elif not _CONTINUATION.match(text, line[1]):
            yield lines[first:index], head - first
            first = head = index
    if lines:
        yield lines[first:], head - first


def _indent(text: str, line: _Line) -> str:
    return text[line[0] : line[1]].lstrip("\ufeff").rpartition("\f")[2]


def cell_ends(document: Document, units: Sequence[Unit]) -> set[Unit]:
    """The last unit of each cell: of a notebook, or of a script that is divided by `# %%` or `# In[1]:`."""
    if document.is_notebook:
        return set({unit.cell: unit for unit in units}.values())
    text = document.cells[0]
    markers = [match.start() for match in _CELL_MARKER.finditer(text)] if "%%" in text or "In[" in text else []
    return set({bisect(markers, unit.offset): unit for unit in units}.values()) if markers else set()
