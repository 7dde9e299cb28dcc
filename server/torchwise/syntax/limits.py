"""Refuses input that would overflow the parser's stack, before the parser sees it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torchwise.text.document import Document, InputError
from torchwise.text.scanner import STRING
from torchwise.text.stored import MAX_SOURCE_CHARACTERS

MAX_BRACKET_DEPTH = 100
MAX_INDENT_DEPTH = 100
MAX_CHAIN_LENGTH = 1000

_TOKEN = re.compile(
    rf"#[^\r\n]*|(\b[fFtT][rR]?)?({STRING})|[-+*/%@&|^~.<>]+|[()\[\]{{}},;]|\b(?:and|or|not|if|for|lambda|await)\b",
    re.DOTALL,
)


def check_size(document: Document) -> None:
    size = sum(map(len, document.cells))
    if size > MAX_SOURCE_CHARACTERS:
        raise _too_large(f"The code has {size:,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}")


def check_nesting(text: str, lines: Sequence[tuple[int, int, int]]) -> None:
    open_blocks: list[list[int]] = [[-1, 0]]  # the width of each indentation, and the length of its `elif` ladder
    for start, code, end in lines:
        if end - code > MAX_BRACKET_DEPTH and _may_nest(text, code, end):
            _check_expression(text[code:end])
        width = code - start
        while width < open_blocks[-1][0]:
            open_blocks.pop()
        if width > open_blocks[-1][0]:
            open_blocks.append([width, 0])
            if len(open_blocks) > MAX_INDENT_DEPTH:
                raise _too_large(f"Blocks are nested more than {MAX_INDENT_DEPTH} deep")
        if not text.startswith("elif", code):
            open_blocks[-1][1] = 0
            continue
        open_blocks[-1][1] += 1
        if sum(ladder for _, ladder in open_blocks) > MAX_CHAIN_LENGTH:
            raise _too_large(f"An `if` has more than {MAX_CHAIN_LENGTH:,} `elif` branches")


def _may_nest(text: str, start: int, end: int) -> bool:
    return (
        end - start > MAX_CHAIN_LENGTH or sum(text.count(bracket, start, end) for bracket in "([{") > MAX_BRACKET_DEPTH
    )


def _check_expression(line: str) -> None:
    """Bounds the depth of the tree from above: each operator, call or subscript adds a level."""
    levels = [[0, 0, 0]]  # per bracket: links in this item, its deepest child, and the deepest earlier item
    lambdas = 0  # their parameters hold commas, which end no item
    for match in _TOKEN.finditer(line):
        token, level = match.group(), levels[-1]
        if match[1]:
            _check_expression(match[2].strip("\"'").replace("#", "").replace("}", "},"))
        if token in "([{":
            level[0] += 1
            levels.append([0, 0, 0])
            if len(levels) > MAX_BRACKET_DEPTH + 1:
                raise _too_large(f"Brackets are nested more than {MAX_BRACKET_DEPTH} deep")
        elif token in ")]}" and len(levels) > 1:
            levels.pop()
            levels[-1][1] = max(levels[-1][1], level[0] + level[1], level[2])
        elif token in ",;":
            level[:] = 0, 0, max(level[2], level[0] + level[1])
        elif token == "lambda":
            lambdas += 1
        elif not token.startswith("#"):
            level[0] += len(token) if token[0] in "-+~" else 1
        if max(levels[-1][0] + levels[-1][1], lambdas) > MAX_CHAIN_LENGTH:
            raise _too_large(f"An expression chains more than {MAX_CHAIN_LENGTH:,} operations")


def _too_large(message: str) -> InputError:
    return InputError("input-too-large", message)
