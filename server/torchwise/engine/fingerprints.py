"""What makes a finding the same one after lines have moved or a formatter has run.

Baselines store fingerprints, so any change to how they are made needs a new format of that file.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from torchwise.engine.catalogue import INPUT_FAULTS
from torchwise.engine.diagnostics import Diagnostic
from torchwise.engine.statements import logical_line_in, unit_at
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.source_files import Module
from torchwise.text.scanner import comments_and_strings

TOP_LEVEL = "<module>"

_COMPOUND = re.compile(r"\s*(?:if|elif|else|for|while|with|try|except|finally|def|class|async|case)\b")
_PUNCTUATION = re.compile(r"[()\[\]{};]|:(?!=)")
_STRING_PREFIX = re.compile(r"(?<!\w)[rbuft]{1,2}\Z", re.IGNORECASE)
#: Formatters turn `.5` into `0.5`, and `1.` into `1.0`.
_OPTIONAL_ZERO = re.compile(r"0(?=\.)|(?<=\.)0(?!\d)")


class Fingerprint(NamedTuple):
    rule: str
    #: The top-level function, class or method that the finding lies in.
    scope: str
    #: A digest of the names and literals of its statement.
    code: str


def fingerprint(module: Module | None, diagnostic: Diagnostic) -> Fingerprint:
    cell, start, _ = diagnostic.location.span
    unit = unit_at(module, cell, start) if module else None
    if module is None or unit is None:
        return Fingerprint(diagnostic.rule, TOP_LEVEL, _digest("", 0))
    # Where a syntax error is put depends on the version of Python.
    line = None if diagnostic.rule in INPUT_FAULTS else logical_line_in(unit, start)
    text = unit.written[line.start - unit.offset : line.end - unit.offset] if line else ""
    return Fingerprint(diagnostic.rule, _scope(module.units[unit]), _digest(text, start - line.start if line else 0))


def are_listed(module: Module | None, found: Sequence[Fingerprint], listed: Sequence[Fingerprint]) -> list[bool]:
    """Each entry stands for one finding, so a second copy is not listed."""
    left = Counter(listed)
    matches = [_take(left, each) for each in found]
    if all(matches) or not left.total():
        return matches
    # An entry follows its statement if the function was renamed, or top-level code was moved into one.
    scopes = {_scope(root) for root in module.roots if root.parent} if module else set()
    adrift = Counter(each._replace(scope="") for each in left.elements() if each.scope not in scopes)
    return [matched or _take(adrift, each._replace(scope="")) for matched, each in zip(matches, found, strict=True)]


def _take(left: Counter[Fingerprint], wanted: Fingerprint) -> bool:
    is_there = left[wanted] > 0
    left[wanted] -= is_there
    return is_there


def _scope(function: Function) -> str:
    if function.parent is None:
        return TOP_LEVEL
    return function.name if function.parent.parent is None else f"{function.parent.name}.{function.name}"


@lru_cache(maxsize=4096)
def _digest(line: str, offset: int) -> str:
    """Quotes, brackets, commas, spaces and the case of literals are a formatter's to change."""
    start, end = next(each for each in _statements(line) if offset <= each[1])
    words = re.findall(r"\w+", _OPTIONAL_ZERO.sub("", _without_comments(line[start:end])).lower())
    if words[:1] in (["import"], ["from"]):
        words.sort()
    return hashlib.sha256("".join(words).encode()).hexdigest()[:12]


def _statements(line: str) -> Iterator[tuple[int, int]]:
    """A formatter gives each part of `if ready: first(); second()` a line of its own."""
    code = list(line)
    for _, first, last in comments_and_strings(line):
        code[first:last] = " " * (last - first)
    start, depth, is_header = 0, 0, bool(_COMPOUND.match(line))
    for mark in _PUNCTUATION.finditer("".join(code)):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth == 0 and (mark[0] == ";" or (mark[0] == ":" and is_header)):
            yield start, mark.start()
            start, is_header = mark.end(), False
    yield start, len(line)


def _without_comments(text: str) -> str:
    """Strings lose their prefixes, which change when a formatter joins two of them."""
    pieces, copied = [], 0
    for is_comment, start, end in comments_and_strings(text):
        before = text[copied:start]
        pieces.append(before if is_comment else _STRING_PREFIX.sub("", before) + text[start:end])
        copied = end
    return "".join(pieces) + text[copied:]
