"""Splits a document into units by indentation, so that one broken function costs only itself."""

from __future__ import annotations

import re
from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from torchwise.syntax.limits import check_nesting, check_size
from torchwise.syntax.units import Unit, UnitKind
from torchwise.text.document import Document
from torchwise.text.magics import mask_magics
from torchwise.text.scanner import logical_line_end, logical_lines, next_code

_DEFINITION = re.compile(r"(?:(?:async[ \t]+)?(def)|class)[ \t]+(\w+)")
_CONTINUATION = re.compile(r"(?:else|elif|except|finally)\b")

_KEY_LENGTH = 60
_MAX_ALIKE = 16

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


def outline(document: Document, valid: Iterable[Unit] = ()) -> list[Piece]:
    """The top-level pieces of a document. Raises `InputError` past the limits of size and nesting.

    Where the text of a `valid` function of the last version comes again, it is not scanned again.
    """
    known: dict[str, list[Unit]] = {}
    for unit in valid:
        if unit.kind is UnitKind.FUNCTION and unit.text.endswith("\n") and "\f" not in unit.text:
            known.setdefault(unit.text[:_KEY_LENGTH], []).append(unit)
    check_size(document)
    if document.is_notebook:
        return [piece for cell, text in enumerate(document.cells) for piece in _cell_pieces(text, cell)]
    text = document.code(0)
    lines = list(_lines(text, known) if known else logical_lines(text))
    check_nesting(text, lines)
    pieces = list(_pieces(text, lines, 0, "", split_classes=True))
    # Where a class's first line is indented too far, lines inside its methods start pieces, and we skipped those.
    is_askew = known and any(not each.text.startswith(each.indent) for piece in pieces for each in piece.members)
    return outline(document) if is_askew else pieces


@lru_cache(maxsize=1024)
def _cell_pieces(written: str, cell: int) -> Sequence[Piece]:
    """An edit leaves a notebook's other cells as they were."""
    text = mask_magics(written)
    lines = list(logical_lines(text))
    check_nesting(text, lines)
    # IPython strips an indentation that a whole cell shares.
    return tuple(_pieces(text, lines, cell, _indent(text, lines[0]) if lines else "", split_classes=True))


def _lines(text: str, known: Mapping[str, list[Unit]]) -> Iterator[_Line]:
    end = 0
    while found := next_code(text, end):
        start, code = found
        alike = known.get(text[start : start + _KEY_LENGTH], ())[:_MAX_ALIKE]
        if unit := next((each for each in alike if text.startswith(each.text, start)), None):
            yield from [(start + a, start + b, start + c) for a, b, c in unit.outer_lines]
            end = start + len(unit.text)
        else:
            end = logical_line_end(text, code)
            yield start, code, end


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
    """The last unit of each cell: of a notebook, or of a script that was exported from one."""
    if document.is_notebook:
        return set({unit.cell: unit for unit in units}.values())
    if document.export is None:
        return set()
    markers = [match.start() for match in document.export.divider.finditer(document.cells[0])]
    return set({bisect(markers, unit.offset): unit for unit in units}.values())
