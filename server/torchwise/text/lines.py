"""Rows and columns. Only CR, LF and CRLF end a line: `str.splitlines` would also split at form feeds."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Sequence

NEWLINE = re.compile(r"\r\n?|\n")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2)}


def split_lines(text: str) -> list[str]:
    """The lines of `text`, each with its ending."""
    return _LINE.findall(text)


def newline_of(text: str) -> str:
    first = NEWLINE.search(text)
    return first.group() if first else "\n"


class LineIndex:
    """Converts between offsets and rows and columns that count from 0.

    Columns count the code units of `encoding`: "utf-8", "utf-16" or, for code points, "utf-32".
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.starts = [0, *(match.end() for match in NEWLINE.finditer(text))]

    def row(self, offset: int) -> int:
        return bisect_right(self.starts, offset) - 1

    def line(self, row: int) -> str:
        """The text of a row, without its ending."""
        end = self.starts[row + 1] if row + 1 < len(self.starts) else len(self.text)
        return self.text[self.starts[row] : end].rstrip("\r\n")

    def line_end(self, row: int) -> int:
        return self.starts[row] + len(self.line(row))

    def position(self, offset: int, encoding: str = "utf-32") -> tuple[int, int]:
        row = self.row(offset)
        return row, _width(self.text[self.starts[row] : offset], encoding)

    def offset(self, row: int, column: int, encoding: str = "utf-32") -> int:
        """Positions past the end of a line, or of the text, mean that end."""
        if row >= len(self.starts):
            return len(self.text)
        line = self.line(row)
        if encoding not in _CODECS or line.isascii():
            return self.starts[row] + min(column, len(line))
        for count, character in enumerate(line):
            column -= _width(character, encoding)
            if column < 0:
                return self.starts[row] + count
        return self.starts[row] + len(line)


def _width(text: str, encoding: str) -> int:
    if encoding not in _CODECS or text.isascii():
        return len(text)
    codec, unit = _CODECS[encoding]
    return len(text.encode(codec, "surrogatepass")) // unit


def common_length(old: Sequence[object], new: Sequence[object]) -> int:
    """How many items at their start are equal."""
    differing = (index for index, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(old), len(new)))
