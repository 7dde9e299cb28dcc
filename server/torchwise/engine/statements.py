"""The statement that a place lies in. It is found without parsing, so broken code has statements too."""

from __future__ import annotations

from bisect import bisect
from functools import lru_cache

from torchwise.flow.ir.source_files import Module
from torchwise.syntax.units import Unit
from torchwise.text.document import Span
from torchwise.text.scanner import logical_lines


def logical_line(text: str, offset: int) -> tuple[int, int] | None:
    """A simple statement or the header of a compound one, with its indentation and its last comment."""
    lines = _logical_lines(text)
    start, end = lines[bisect(lines, (offset, len(text))) - 1] if lines else (0, 0)
    return (start, end) if start <= offset < end else None


def unit_at(module: Module, cell: int, offset: int) -> Unit | None:
    return next((unit for unit in module.units if unit.touches(Span(cell, offset, offset))), None)


def logical_line_in(unit: Unit, offset: int) -> Span | None:
    """Only this unit is scanned. Both the offset and the answer count from the start of its cell."""
    line = logical_line(unit.text, offset - unit.offset)
    return Span(unit.cell, unit.offset + line[0], unit.offset + line[1]) if line else None


@lru_cache(maxsize=64)
def _logical_lines(text: str) -> list[tuple[int, int]]:
    return [(start, end) for start, _, end in logical_lines(text)]
