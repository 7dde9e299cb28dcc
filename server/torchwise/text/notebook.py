"""Reads a notebook's code cells, and rewrites them without touching any other byte."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from torchwise.text.document import InputError
from torchwise.text.lines import newline_of, split_lines

_DECODER = json.JSONDecoder()
_OTHER_KERNEL = re.compile(
    r"(?:ir|r|julia|bash|scala|sparkr?kernel|xcpp\d*|matlab|octave|java|javascript|tslab|rust|gophernotes|itorch)\b"
)
_GAP = re.compile(r"[\s,:]*")
_ESCAPED_LINE = re.compile(r"(?:[^\\]|\\[^n])*\\n|(?:[^\\]|\\[^n])+")


def read_cells(text: str) -> tuple[str, ...]:
    try:
        notebook = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError("unreadable-file", f"The notebook is not valid JSON: {error}") from error
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list):
        raise InputError("unreadable-file", "The notebook has no `cells` list: only nbformat 4 is supported")
    is_python = _is_python(notebook)
    return tuple(_source(cell, number) if is_python else "" for number, cell in enumerate(cells, 1))


def write_cells(text: str, cells: Sequence[str]) -> str:
    start = member_of(text, text.index("{"), "cells")[0]
    pieces: list[str] = []
    copied = 0
    for (cell_start, _), old, new in zip(children(text, start), read_cells(text), cells, strict=True):
        if old != new:
            source_start, source_end = member_of(text, cell_start, "source")
            pieces += (text[copied:source_start], _respell(text[source_start:source_end], new, text.isascii()))
            copied = source_end
    return "".join(pieces) + text[copied:]


def _is_python(notebook: dict[str, Any]) -> bool:
    for section, key in (("language_info", "name"), ("kernelspec", "language"), ("kernelspec", "name")):
        with suppress(KeyError, TypeError):
            if name := str(notebook["metadata"][section][key]).lower():
                # A kernel's name is the user's choice, so only those of other languages' kernels tell anything.
                is_kernel = (section, key) == ("kernelspec", "name")
                return not _OTHER_KERNEL.match(name) if is_kernel else name.startswith(("python", "ipython", "pyspark"))
    return True


def _source(cell: object, number: int) -> str:
    if not isinstance(cell, dict):
        raise InputError("unreadable-file", f"Cell {number} of the notebook is not a JSON object")
    if cell.get("cell_type") != "code":
        return ""
    try:
        return "".join(cell.get("source", ""))
    except TypeError as error:
        raise InputError("unreadable-file", f"The source of cell {number} is not text") from error


def children(text: str, start: int) -> Iterator[tuple[int, int]]:
    """The spans of an array's items, or of an object's keys and values in turn."""
    end = start + 1
    while True:
        gap = _GAP.match(text, end)
        position = gap.end() if gap else end
        if text[position] in "]}":
            return
        end = _DECODER.raw_decode(text, position)[1]
        yield position, end


def member_of(text: str, start: int, name: str) -> tuple[int, int]:
    spans = list(children(text, start))
    members = {json.loads(text[slice(*key)]): value for key, value in zip(spans[::2], spans[1::2], strict=True)}
    return members[name]


def _respell(raw: str, source: str, ascii_only: bool) -> str:
    """`source` in the JSON style of `raw`. Lines that did not change keep their escapes."""
    if raw.startswith('"'):
        known = {json.loads(f'"{line}"'): line for line in _ESCAPED_LINE.findall(raw[1:-1])}
        lines = (known.get(line) or json.dumps(line, ensure_ascii=ascii_only)[1:-1] for line in split_lines(source))
        return '"' + "".join(lines) + '"'
    spans = list(children(raw, 0))
    if not spans:
        return json.dumps(split_lines(source), ensure_ascii=ascii_only)
    known = {json.loads(raw[start:end]): raw[start:end] for start, end in spans}
    opening, closing = raw[: spans[0][0]], raw[spans[-1][1] :]
    if len(spans) > 1:
        separator = raw[spans[0][1] : spans[1][0]]
    else:
        separator = "," + (opening[1:] if newline_of(opening) in opening else " ")
    items = (known.get(line) or json.dumps(line, ensure_ascii=ascii_only) for line in split_lines(source))
    return opening + separator.join(items) + closing
