"""Hides IPython's syntax from the parser, keeping every offset."""

from __future__ import annotations

import re

from torchwise.text.scanner import logical_line_end, next_code

_CELL_MAGIC = re.compile(r"%%(\w*)")
_RUNS_PYTHON = frozenset({"time", "timeit", "capture", "prun", "debug"})
_REST_OF_LINE = r"(?:[^\r\n]*\\(?:\r\n?|\n))*[^\r\n]*"
_ASSIGNMENT = r"(?:[\w.,\t ()\[\]*]+=[ \t]*)?"
_TIMED = re.compile(rf"({_ASSIGNMENT})(%time[ \t]+)(?=[^\s!%-])")
_ESCAPE = re.compile(rf"{_ASSIGNMENT}([%!]{_REST_OF_LINE})")
_HELP_OR_AUTOMAGIC = re.compile(
    r"(\?[^\r\n]*|[\w.*\[\]]+\?\??(?=[ \t]*(?:[\r\n]|\Z))"
    r"|(?:pip|conda|cd|ls|cat|mkdir|rm|cp|mv|run|env|matplotlib|load_ext)[ \t]+"
    r"(?!(?:if|in|is|or|and|not)\b)(?:[\w~\"']|[-./]+\w|\.\.)[^\r\n]*)"
)
_MAY_HOLD_MAGIC = re.compile(r"[%!?]|\b(?:pip|conda|cd|ls|cat|mkdir|rm|cp|mv|run|env|matplotlib|load_ext)[ \t]")
_PROMPTED_LINE = re.compile(r"([ \t]*(?:>>>|\.\.\.) ?)([^\r\n]*)|[^\r\n]+")


def mask_magics(cell: str) -> str:
    """Python of the same length as `cell`. A magic or shell line becomes an expression that means nothing."""
    if has_prompts(cell):
        return _PROMPTED_LINE.sub(lambda line: " " * len(line[1] or line[0]) + (line[2] or ""), cell)
    if not _MAY_HOLD_MAGIC.search(cell):
        return cell
    pieces: list[str] = []
    copied = position = 0
    while found := next_code(cell, position):
        code = found[1]
        if position == 0 and (magic := _CELL_MAGIC.match(cell, code)) and magic[1] not in _RUNS_PYTHON:
            return re.sub(r"[^\r\n]", " ", cell)
        if timed := _TIMED.match(cell, code):
            width = len(timed[2])
            pieces += (cell[copied : timed.start(2)], " " * width if timed[1] else _timed_prefix(cell, timed))
            copied = timed.end()
            position = logical_line_end(cell, copied)
        elif escape := _ESCAPE.match(cell, code) or _HELP_OR_AUTOMAGIC.match(cell, code):
            pieces += (cell[copied : escape.start(1)], "_" + re.sub(r"[^\r\n]", " ", escape[1][1:]))
            copied = position = escape.end(1)
        else:
            position = logical_line_end(cell, code)
    return "".join(pieces) + cell[copied:]


def has_prompts(cell: str) -> bool:
    """It was pasted from a console. IPython strips the prompts, and what stands between them is output."""
    return cell.lstrip().startswith(">>> ")


def _timed_prefix(cell: str, timed: re.Match[str]) -> str:
    """`%time f()` shows its result, so it reads as an assignment; a statement just follows a no-op."""
    is_statement = re.compile(r"[\w.,\t ()\[\]]+?[-+*/]?=(?!=)|(?:import|from|del|assert)\b").match(cell, timed.end())
    is_call = is_statement is not None and is_statement[0].count("(") > is_statement[0].count(")")
    if re.compile(r"(?:for|while|with|if)\b").match(cell, timed.end()):
        return "_ #".ljust(len(timed[2]))
    return ("_;" if is_statement and not is_call else "_ =").ljust(len(timed[2]))
