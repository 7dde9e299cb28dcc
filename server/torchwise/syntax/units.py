"""A unit is the piece of a file that is parsed and cached by itself."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import libcst as cst

from torchwise.syntax.positions import Positions
from torchwise.text.document import Span
from torchwise.text.lines import NEWLINE, LineIndex
from torchwise.text.scanner import logical_lines
from torchwise.text.words import defining_words, words_in

# libcst drops these at the start of a line, which would shift its columns.
_DROPPED_MARGIN = re.compile(r"^[ \t\f\ufeff]*[\f\ufeff]", re.MULTILINE)
# A project repeats its imports in many files, and trees are immutable.
_parse_common = lru_cache(maxsize=2048)(cst.parse_module)
# The server parses an edited unit to see whether it is whole, and then takes it in.
_parse_recent = lru_cache(maxsize=4)(cst.parse_module)

#: In characters. Writing out a shorter unit takes under a millisecond.
_LONG = 1000
_MAX_SEARCHES = 16

#: Stands for code that has no node, such as the start of a module. Its place is empty.
NO_NODE = cst.Pass()


class UnitKind(enum.Enum):
    FUNCTION = enum.auto()
    CLASS_HEADER = enum.auto()
    STATEMENT = enum.auto()


class Unit:
    """A function, a method, a class's header, or another statement of a module or class.

    A unit outlives edits elsewhere in its file: only `cell`, `offset` and `ends_cell` change.
    """

    def __init__(self, path: str, kind: UnitKind, text: str, indent: str, written: str | None = None) -> None:
        self.path = path
        self.kind = kind
        self.text = text
        #: The text as the user wrote it. In `text`, which has the same length, a notebook's magics are masked.
        self.written = text if written is None or written == text else written
        self.indent = indent
        self.cell = 0
        self.offset = 0
        self.ends_cell = False
        self.error: tuple[int, str] | None = None

    @cached_property
    def words(self) -> frozenset[str]:
        text = self.text if self.written is self.text else f"{self.text} {self.written}"
        return frozenset(map(sys.intern, words_in(text)))

    @cached_property
    def defining_words(self) -> set[str]:
        return defining_words(self.text)

    @cached_property
    def lines(self) -> LineIndex:
        return LineIndex(self.text)

    @cached_property
    def outer_lines(self) -> Sequence[tuple[int, int, int]]:
        """The logical lines that show where it starts and ends: those at its own indentation, and the last."""
        *lines, last = logical_lines(self.text)
        return [*(line for line in lines if line[1] - line[0] <= len(self.indent)), last]

    @property
    def statements(self) -> Sequence[cst.BaseStatement] | None:
        """The parsed text, or None if it is not valid Python."""
        if self._tree is None:
            return None
        if self.indent:
            wrapper = cst.ensure_type(self._tree.body[0], cst.If)
            return cst.ensure_type(wrapper.body, cst.IndentedBlock).body
        return self._tree.body

    @property
    def is_known_valid(self) -> bool:
        """It has been parsed, and without an error."""
        return self.__dict__.get("_tree") is not None

    def touches(self, span: Span) -> bool:
        return self.cell == span.cell and self.offset <= span.end and span.start < self.offset + len(self.text)

    def place(self, node: cst.CSTNode, statement: cst.CSTNode | None = None) -> Place:
        """Where `node` stands, without the parentheses around it. Naming its statement makes that quicker."""
        if node is NO_NODE:
            return Place(self, 0, 0)
        if "_positions" not in self.__dict__ and len(self.text) > _LONG:
            if isinstance(statement, cst.BaseSmallStatement) and statement not in self._found:
                self._search(statement)
            for start, own in self._found.values():
                if node in own:
                    return Place(self, *(start + column for _, column in own.rows_and_columns(node)))
        return Place(self, *(self._offset(row + 1, column) for row, column in self._positions.rows_and_columns(node)))

    @cached_property
    def _found(self) -> dict[cst.CSTNode, tuple[int, Positions]]:
        return {}

    def _search(self, statement: cst.CSTNode) -> None:
        """A one-line statement whose text occurs once is found without writing out the whole of a long unit."""
        if self._tree is not None and len(self._found) < _MAX_SEARCHES and "\f" not in self.text:
            own = Positions(self._tree, statement)
            start = self.text.find(own.text)
            if "\n" not in own.text and 0 <= start == self.text.rfind(own.text):
                self._found[statement] = start, own

    @cached_property
    def _tree(self) -> cst.Module | None:
        source = NEWLINE.sub("\n", self.text) if "\r" in self.text else self.text
        if "\f" in source or "\ufeff" in source:
            source = _DROPPED_MARGIN.sub("", source).replace("\f", " ")
        if self.kind is UnitKind.CLASS_HEADER:
            source += f"\n{self.indent} pass"
        try:
            source = f"if 1:\n{source}\n" if self.indent else f"{source}\n"
            return (_parse_common if source.startswith(("import ", "from ")) else _parse_recent)(source)
        except cst.ParserSyntaxError as error:
            self.error = min(self._offset(error.raw_line, error.raw_column), len(self.text.rstrip())), error.message
        except (cst.CSTValidationError, cst.CSTLogicError, SyntaxError, ValueError, TypeError) as error:
            self.error = 0, str(error)
        return None

    @cached_property
    def _positions(self) -> Positions:
        assert self._tree is not None
        return Positions(self._tree)

    def _offset(self, line: int, column: int) -> int:
        row = max(line - (2 if self.indent else 1), 0)
        if row < len(self.lines.starts) and (margin := _DROPPED_MARGIN.match(self.lines.line(row))):
            column += margin.end()
        return self.lines.offset(row, column)


class Place(NamedTuple):
    """A stretch of a unit. It stays right when the unit moves."""

    unit: Unit
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.unit.text[self.start : self.end]

    @property
    def span(self) -> Span:
        return Span(self.unit.cell, self.unit.offset + self.start, self.unit.offset + self.end)
