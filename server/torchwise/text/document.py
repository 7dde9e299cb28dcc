"""A script or notebook as text, and edits to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from torchwise.text.exports import Export, export_of
from torchwise.text.lines import LineIndex, common_length, split_lines
from torchwise.text.magics import mask_magics


class InputError(Exception):
    """A file cannot be analysed at all. `rule` names the finding that says so."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(message)
        self.rule = rule


class Span(NamedTuple):
    """Code point offsets into one cell. The end is exclusive."""

    cell: int
    start: int
    end: int


class Edit(NamedTuple):
    span: Span
    content: str


@dataclass(frozen=True)
class Document:
    """A script is one cell. A notebook's cells that hold no Python are empty."""

    path: str
    cells: tuple[str, ...]
    is_notebook: bool = False

    @cached_property
    def export(self) -> Export | None:
        """The tool that wrote this script from a notebook."""
        return None if self.is_notebook else export_of(self.cells[0])

    @property
    def has_magics(self) -> bool:
        return self.is_notebook or self.export is not None

    def code(self, cell: int) -> str:
        """A cell as Python of the same length, without what only its notebook understands."""
        text = self.cells[cell]
        return mask_magics(text) if self.is_notebook else self.export.mask(text) if self.export else text

    @cached_property
    def _indexes(self) -> dict[int, LineIndex]:
        return {}

    def lines(self, cell: int) -> LineIndex:
        if cell not in self._indexes:
            self._indexes[cell] = LineIndex(self.cells[cell])
        return self._indexes[cell]

    def edited(self, edits: Iterable[Edit]) -> Document:
        """Applies edits that do not overlap. Insertions at one place keep their order."""
        pieces: list[list[str]] = [[] for _ in self.cells]
        copied = [0] * len(self.cells)
        for (cell, start, end), content in sorted(edits, key=lambda edit: edit.span):
            pieces[cell] += (self.cells[cell][copied[cell] : start], content)
            copied[cell] = end
        cells = ("".join(new) + old[done:] for new, old, done in zip(pieces, self.cells, copied, strict=True))
        return replace(self, cells=tuple(cells))

    def edits_to(self, other: Document) -> Iterator[Edit]:
        """Replaces only the lines that differ."""
        for cell, texts in enumerate(zip(self.cells, other.cells, strict=True)):
            if texts[0] != texts[1]:
                yield from _line_edits(cell, *map(split_lines, texts))


def _line_edits(cell: int, old: list[str], new: list[str]) -> Iterator[Edit]:
    # The matcher is slow on long files, and pairs up lines that merely repeat, so it sees only what lies between.
    head = common_length(old, new)
    tail = common_length(old[head:][::-1], new[head:][::-1])
    starts = [0, *accumulate(map(len, old))][head:]
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    for tag, first, last, start, end in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            yield Edit(Span(cell, starts[first], starts[last]), "".join(new[start:end]))
