"""Where a cell's characters stand in the JSON text of its notebook."""

from __future__ import annotations

import re
from functools import cached_property

from torchwise.text.notebook import children, member_of

_CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.DOTALL | re.IGNORECASE)


class NotebookPlaces:
    """`text` must be one that `read_cells` accepts."""

    def __init__(self, text: str) -> None:
        self._text = text

    def characters(self, cell: int) -> list[tuple[int, int]]:
        """The span of each code point of a cell's source, with its escape if it has one."""
        source = member_of(self._text, self._cells[cell], "source")
        strings = [source] if self._text[source[0]] == '"' else children(self._text, source[0])
        return [each.span() for start, end in strings for each in _CHARACTER.finditer(self._text, start + 1, end - 1)]

    @cached_property
    def _cells(self) -> list[int]:
        listed = member_of(self._text, self._text.index("{"), "cells")[0]
        return [start for start, _ in children(self._text, listed)]
