"""Findings as JSON, with rows and columns: the form that is cached, sent between processes and printed."""

from __future__ import annotations

from typing import Any

from torchwise.engine.diagnostics import Diagnostic, Location, Repair
from torchwise.text.document import Edit

Record = dict[str, Any]

#: Ours, and no part of the JSON that is printed.
PRIVATE_FIELDS = ("source", "fingerprint", "is_baselined")

_FRAME_ROWS = 4
_FRAME_COLUMNS = 2000


def record_of(diagnostic: Diagnostic) -> Record:
    """Filenames are absolute. `source` holds the finding's first lines, for code frames."""
    document, span = diagnostic.location
    lines = document.lines(span.cell)
    rows = range(lines.row(span.start), lines.row(span.end) + 1)[:_FRAME_ROWS]
    return {
        "rule": diagnostic.rule,
        "severity": diagnostic.severity.value,
        "message": diagnostic.message,
        "filename": document.path,
        **_range(diagnostic.location),
        "related": [
            {"filename": location.document.path, **_range(location), "message": message}
            for location, message, _ in diagnostic.related
        ],
        "fixes": [_fix(repair, diagnostic.location) for repair in diagnostic.repairs],
        "source": [lines.line(row)[:_FRAME_COLUMNS] for row in rows],
    }


def message_with_cell(record: Record) -> str:
    """For a reader who is shown the notebook's file, and not its cells."""
    prefix = f"Cell {record['cell']}, line {record['location']['row']}: " if record["cell"] else ""
    return f"{prefix}{record['message']}"


def _fix(repair: Repair, where: Location) -> Record:
    edits: list[Edit] = [*repair.imports, *repair.edits]
    return {
        "title": repair.title,
        "safety": repair.safety.value,
        "edits": [{**_range(where._replace(span=span)), "content": content} for span, content in edits],
    }


def _range(location: Location) -> Record:
    document, (cell, start, end) = location
    ends = [document.lines(cell).position(offset) for offset in (start, end)]
    first, last = ({"row": row + 1, "column": column + 1} for row, column in ends)
    return {"cell": cell + 1 if document.is_notebook else None, "location": first, "end_location": last}
