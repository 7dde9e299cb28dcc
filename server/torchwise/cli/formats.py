"""Output for CI: GitHub annotations and SARIF 2.1.0."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from torchwise import __version__
from torchwise.engine.catalogue import catalogue
from torchwise.project.records import Record

_GITHUB_LEVELS = {"error": "error", "warning": "warning", "hint": "notice"}
_SPECIAL = "%\r\n"
_SPECIAL_IN_PROPERTY = f"{_SPECIAL}:,"
_SARIF_LEVELS = {"error": "error", "warning": "warning", "hint": "note", "off": "none"}


def github_annotation(record: Record) -> str:
    start, end = record["location"], record["end_location"]
    properties = {"title": f"torchwise ({record['rule']})", "file": record["filename"]}
    if record["cell"] is None:
        properties |= {"line": start["row"], "endLine": end["row"]}
        properties |= {"col": start["column"], "endColumn": end["column"]} if start["row"] == end["row"] else {}
    listed = ",".join(f"{key}={_escaped(str(value), _SPECIAL_IN_PROPERTY)}" for key, value in properties.items())
    return f"::{_GITHUB_LEVELS[record['severity']]} {listed}::{_escaped(_message(record), _SPECIAL)}"


def sarif(records: Sequence[Record]) -> Record:
    names = sorted({record["rule"] for record in records})
    rules = [
        {
            "id": entry.name,
            "shortDescription": {"text": entry.summary},
            "help": {"text": entry.page, "markdown": entry.markdown},
            "defaultConfiguration": {"level": _SARIF_LEVELS[entry.severity.value]},
            "properties": {"tags": [entry.group]},
        }
        for entry in map(catalogue().__getitem__, names)
    ]
    driver = {"name": "torchwise", "version": __version__, "rules": rules}
    results = [_result(record, names.index(record["rule"])) for record in records]
    return {
        "version": "2.1.0",
        "runs": [{"tool": {"driver": driver}, "columnKind": "unicodeCodePoints", "results": results}],
    }


def _result(record: Record, rule_index: int) -> Record:
    related = [{"id": index, **_location(note), "message": _text(note)} for index, note in enumerate(record["related"])]
    fixes = record["fixes"] if record["cell"] is None else []
    return {
        "ruleId": record["rule"],
        "ruleIndex": rule_index,
        "level": _SARIF_LEVELS[record["severity"]],
        "message": _text(record),
        "locations": [_location(record)],
        "relatedLocations": related,
        "fixes": [_fix(fix, record) for fix in fixes],
    }


def _fix(fix: Record, record: Record) -> Record:
    replacements = [
        {"deletedRegion": _region(edit), "insertedContent": {"text": edit["content"]}} for edit in fix["edits"]
    ]
    return {
        "description": {"text": _literal(f"{fix['title']} ({fix['safety']})")},
        "artifactChanges": [{"artifactLocation": _artifact(record), "replacements": replacements}],
    }


def _location(record: Record) -> Record:
    # A row within a cell is no row of the notebook's file, so the message carries it instead.
    region = {"region": _region(record)} if record["cell"] is None else {}
    return {"physicalLocation": {"artifactLocation": _artifact(record), **region}}


def _artifact(record: Record) -> Record:
    path = Path(record["filename"])
    return {"uri": path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))}


def _region(record: Record) -> Record:
    start, end = record["location"], record["end_location"]
    return {
        "startLine": start["row"],
        "startColumn": start["column"],
        "endLine": end["row"],
        "endColumn": end["column"],
    }


def _message(record: Record) -> str:
    prefix = f"Cell {record['cell']}, line {record['location']['row']}: " if record["cell"] else ""
    return f"{prefix}{record['message']}"


def _text(record: Record) -> Record:
    return {"text": _literal(_message(record))}


def _literal(text: str) -> str:
    """SARIF reads `[a](b)` as a link and `{0}` as a placeholder."""
    return re.sub(r"[\\\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")


def _escaped(text: str, special: str) -> str:
    return "".join(f"%{ord(character):02X}" if character in special else character for character in text)
