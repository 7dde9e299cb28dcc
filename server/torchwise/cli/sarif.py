"""SARIF 2.1.0, with all that GitHub's code scanning requires."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import quote

from torchwise import __version__
from torchwise.engine.catalogue import Entry, catalogue
from torchwise.engine.diagnostics import Severity
from torchwise.project.records import Record, message_with_cell
from torchwise.text.document import Document, InputError
from torchwise.text.lines import NEWLINE, LineIndex
from torchwise.text.notebook import read_cells
from torchwise.text.notebook_places import NotebookPlaces

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
#: A rule that is off reports as a warning once it is selected.
_LEVELS = {"error": "error", "warning": "warning", "hint": "note", "off": "warning"}
_LONGEST_DESCRIPTION = 1000
_HASHED_CHARACTERS = 100


def sarif(records: Sequence[Record], content: Callable[[str], bytes]) -> Record:
    """`content` gives the bytes of a file."""
    names = sorted({record["rule"] for record in records})
    driver = {"name": "torchwise", "version": __version__, "rules": [_rule(catalogue()[name]) for name in names]}
    files = lru_cache(maxsize=8)(lambda path: _File(path, content(path)))
    results = [_result(record, names.index(record["rule"]), files) for record in records]
    return {
        "$schema": _SCHEMA,
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}],
    }


class _File:
    def __init__(self, path: str, raw: bytes) -> None:
        self._path = path
        self._text = raw.decode("utf-8", "replace")

    def region_of_cell(self, record: Record) -> Record:
        """A row of a cell is no row of the notebook's file, so the code is sought in its JSON."""
        with suppress(InputError, LookupError, ValueError):  # the file has changed since it was checked
            cells, places, lines = self._notebook
            cell, ends = record["cell"] - 1, (record["location"], record["end_location"])
            start, end = (cells.lines(cell).offset(each["row"] - 1, each["column"] - 1) for each in ends)
            spans = places.characters(cell)
            spans = spans[start:end] or spans[min(start, len(spans) - 1) :][:1]
            return _span(*(lines.position(offset) for offset in (spans[0][0], spans[-1][1])))
        return _span((0, 0), (0, 0))

    def line_hash(self, line: int) -> str:
        """As GitHub's upload action makes it: from the line's start on, without spaces, and numbered among its like."""
        own = self._windows[min(line, len(self._windows)) - 1]
        value = 0
        for (unit,) in struct.iter_unpack("<H", own):
            value = (value * 37 + unit) % 2**64
        return f"{value:x}:{self._windows[:line].count(own)}"

    @cached_property
    def _windows(self) -> list[bytes]:
        """The UTF-16 code units that follow the start of each line."""
        text = NEWLINE.sub("\n", self._text).replace(" ", "").replace("\t", "")
        padded = text + "\uffff" + "\0" * _HASHED_CHARACTERS
        windows = (padded[start : start + _HASHED_CHARACTERS] for start in LineIndex(text).starts)
        return [each.encode("utf-16-le")[: 2 * _HASHED_CHARACTERS] for each in windows]

    @cached_property
    def _notebook(self) -> tuple[Document, NotebookPlaces, LineIndex]:
        text = self._text.removeprefix("\ufeff")
        return Document(self._path, read_cells(text), is_notebook=True), NotebookPlaces(text), LineIndex(text)


def _rule(entry: Entry) -> Record:
    reason = entry.page.partition("## Why it matters")[2].strip().partition("\n\n")[0]
    full = " ".join(f"{entry.summary} {reason}".split())
    is_off = entry.severity is Severity.OFF
    return {
        "id": entry.name,
        "name": entry.name.title().replace("-", ""),
        "shortDescription": {"text": entry.summary},
        "fullDescription": {"text": full if len(full) <= _LONGEST_DESCRIPTION else entry.summary},
        "help": {"text": entry.page, "markdown": entry.markdown},
        "defaultConfiguration": {"level": _LEVELS[entry.severity.value], **({"enabled": False} if is_off else {})},
        "properties": {"tags": [entry.group]},
    }


def _result(record: Record, rule_index: int, files: Callable[[str], _File]) -> Record:
    def location(place: Record) -> Record:
        region = files(place["filename"]).region_of_cell(place) if place["cell"] else _region(place)
        return {"physicalLocation": {"artifactLocation": _artifact(place), "region": region}}

    primary = location(record)
    line_hash = files(record["filename"]).line_hash(primary["physicalLocation"]["region"]["startLine"])
    related = [{"id": index, **location(note), "message": _text(note)} for index, note in enumerate(record["related"])]
    return {
        "ruleId": record["rule"],
        "ruleIndex": rule_index,
        "level": _LEVELS[record["severity"]],
        "message": _text(record),
        "locations": [primary],
        "partialFingerprints": {"primaryLocationLineHash": line_hash},
        "relatedLocations": related,
        "fixes": [_fix(fix, record) for fix in record["fixes"] if record["cell"] is None],
    }


def _fix(fix: Record, record: Record) -> Record:
    replacements = [
        {"deletedRegion": _region(edit), "insertedContent": {"text": edit["content"]}} for edit in fix["edits"]
    ]
    return {
        "description": {"text": _literal(f"{fix['title']} ({fix['safety']})")},
        "artifactChanges": [{"artifactLocation": _artifact(record), "replacements": replacements}],
    }


def _artifact(record: Record) -> Record:
    path = Path(record["filename"])
    return {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))}


def _region(record: Record) -> Record:
    return _span(*((each["row"] - 1, each["column"] - 1) for each in (record["location"], record["end_location"])))


def _span(start: tuple[int, int], end: tuple[int, int]) -> Record:
    return {"startLine": start[0] + 1, "startColumn": start[1] + 1, "endLine": end[0] + 1, "endColumn": end[1] + 1}


def _text(record: Record) -> Record:
    return {"text": _literal(message_with_cell(record))}


def _literal(text: str) -> str:
    """SARIF reads `[a](b)` as a link and `{0}` as a placeholder."""
    return re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")
