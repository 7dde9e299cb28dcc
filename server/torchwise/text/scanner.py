"""Finds Python's logical lines and comments without parsing, in whole and in broken code alike."""

from __future__ import annotations

import re
from collections.abc import Iterator

STRING = (
    r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''"
    r'|"[^"\\\r\n]*(?:\\(?:\r\n|.)[^"\\\r\n]*)*"?'
    r"|'[^'\\\r\n]*(?:\\(?:\r\n|.)[^'\\\r\n]*)*'?"
)
_PLAIN = r"""[^"'#()\[\]{}\\\r\n]*"""
# Brackets that hold nothing special are skipped with the plain text around them, which is most of a file.
_TOKEN = re.compile(
    rf"{_PLAIN}(?:[(\[]{_PLAIN}[)\]]{_PLAIN})*"
    rf"(?:(\r\n?|\n|\Z)|([(\[{{])|([)\]}}])|({STRING})|(#[^\r\n]*)|\\(?:\r\n|.)?)",
    re.DOTALL,
)
_NEWLINE, _OPEN, _CLOSE, _STRING, _COMMENT = range(1, 6)
# Taking `\r\n` as two line ends leaves one way to match, so a tail of blank lines cannot backtrack exponentially.
_NEXT_CODE = re.compile(r"(?:[ \t\f\ufeff]*(?:#[^\r\n]*)?[\r\n])*([ \t\f\ufeff]*)(?=[^ \t\f\ufeff#\r\n])")
# No bracket can hold these words, so one that is still open was left unclosed.
_STATEMENT_KEYWORD = re.compile(r"[ \t]*(?:def|class|async[ \t]+def|import|return|while|with|try|raise)\b")
_FORMAT_PREFIX = re.compile(r"(?<!\w)(?:[ft]r?|r[ft])\Z", re.IGNORECASE)
_FORMAT_TOKEN = re.compile(r"\\N\{[\w -]*\}|\\[^{}]|\{\{|[{}\r\n]|\"\"\"|'''|[\"']", re.DOTALL)
_FIELD_TOKEN = re.compile(rf"[()\[\]{{}}:]|{STRING}|#[^\r\n]*", re.DOTALL)
_COMMENT_OR_STRING = re.compile(rf"(#[^\r\n]*)|{STRING}", re.DOTALL)
_LONGEST_FORMAT_STRING = 20_000
_DEEPEST_FIELD = 20


def next_code(text: str, position: int) -> tuple[int, int] | None:
    """Where the next line that holds code starts, and where its indentation ends."""
    match = _NEXT_CODE.match(text, position)
    return match.span(1) if match else None


def logical_line_end(text: str, position: int) -> int:
    """The offset just after the newline that ends the statement line which runs through `position`."""
    depth = 0
    while match := _TOKEN.match(text, position):
        position, group = match.end(), match.lastindex
        if group == _NEWLINE:
            if depth <= 0 or position == len(text) or _STATEMENT_KEYWORD.match(text, position):
                break
        elif group == _OPEN:
            depth += 1
        elif group == _CLOSE:
            depth -= 1
        elif group == _STRING:
            position = _string_end(text, match.start(_STRING), position)
    return position


def logical_lines(text: str) -> Iterator[tuple[int, int, int]]:
    """For each logical line: its start, the end of its indentation, and its end."""
    end = 0
    while found := next_code(text, end):
        end = logical_line_end(text, found[1])
        yield found[0], found[1], end


def comments_and_strings(text: str) -> Iterator[tuple[bool, int, int]]:
    """Each comment (True) and string literal (False), with its span."""
    position = 0
    while match := _COMMENT_OR_STRING.search(text, position):
        is_comment = match.lastindex == 1
        position = match.end() if is_comment else _string_end(text, *match.span())
        yield is_comment, match.start(), position


def _string_end(text: str, start: int, plain_end: int) -> int:
    """Since Python 3.12 a format string's fields may hold its own quote, so a plain match can end early."""
    if text.count("{", start, plain_end) == text.count("}", start, plain_end):
        return plain_end
    if not _FORMAT_PREFIX.search(text, max(start - 2, 0), start):
        return plain_end
    quote = text[start : start + 3] if text.startswith(text[start] * 3, start) else text[start]
    position, limit = start + len(quote), start + _LONGEST_FORMAT_STRING
    while match := _FORMAT_TOKEN.search(text, position, limit):
        token, position = match.group(), match.end()
        if token.startswith(quote):
            return match.start() + len(quote)
        if token == "{":
            position = _field_end(text, position, limit)
        elif token in "\r\n" and len(quote) == 1:
            break
    return plain_end


def _field_end(text: str, position: int, limit: int) -> int:
    """The end of a replacement field's expression. Its format specification reads like literal text."""
    depth = 0
    for match in _FIELD_TOKEN.finditer(text, position, limit):
        token = match.group()
        if token in ":}" and depth == 0:
            return match.end()
        depth += (token in "([{") - (token in ")]}")
        if depth > _DEEPEST_FIELD:
            break
    return limit
