"""Turns the cells of a marimo notebook, which are saved as functions, into top-level code. Every offset is kept."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile

from torchwise.text.scanner import logical_lines

_DECORATOR = re.compile(r"\w+\.cell\b")
_RETURN = re.compile(r"return\b")


def unwrap_cells(text: str) -> str:
    pieces: list[str] = []
    copied = 0
    for start, end, replacement in _wrappings(text):
        pieces += (text[copied:start], replacement, re.sub(r"[^\r\n]", " ", text[start + len(replacement) : end]))
        copied = end
    return "".join(pieces) + text[copied:]


def _wrappings(text: str) -> Iterator[tuple[int, int, str]]:
    """A cell's decorator, its signature and its `return`, which only say what flows between cells."""
    lines = list(logical_lines(text))
    for index, (start, code, end) in enumerate(lines[:-1]):
        if start == code and text[code] == "@" and _DECORATOR.match(text, code + 1):
            body = list(takewhile(lambda line: line[0] < line[1], (lines[i] for i in range(index + 2, len(lines)))))
            if body and text.startswith(("def ", "async def "), lines[index + 1][0]):
                yield code, end, ""
                yield *lines[index + 1][1:], "if 1:"
                is_outermost = body[-1][1] - body[-1][0] == body[0][1] - body[0][0]
                if is_outermost and _RETURN.match(text, body[-1][1]):
                    yield *body[-1][1:], "" if len(body) > 1 else "pass"
