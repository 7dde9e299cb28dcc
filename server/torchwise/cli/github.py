"""Workflow commands, which GitHub Actions shows as annotations."""

from __future__ import annotations

from torchwise.cli.terminal import printable
from torchwise.project.records import Record, message_with_cell

_LEVELS = {"error": "error", "warning": "warning", "hint": "notice"}
_SPECIAL = "%\r\n"
_SPECIAL_IN_PROPERTY = f"{_SPECIAL}:,"


def github_annotation(record: Record) -> str:
    start, end = record["location"], record["end_location"]
    properties = {"title": f"torchwise ({record['rule']})", "file": record["filename"]}
    if record["cell"] is None:
        properties |= {"line": start["row"], "endLine": end["row"]}
        properties |= {"col": start["column"], "endColumn": end["column"]} if start["row"] == end["row"] else {}
    listed = ",".join(f"{key}={_escaped(str(value), _SPECIAL_IN_PROPERTY)}" for key, value in properties.items())
    return f"::{_LEVELS[record['severity']]} {listed}::{_escaped(message_with_cell(record), _SPECIAL)}"


def _escaped(text: str, special: str) -> str:
    """The runner decodes only these escapes, so other control characters are replaced."""
    escaped = "".join(f"%{ord(character):02X}" if character in special else character for character in text)
    return printable(escaped.replace("\t", " "))
