"""Output for people: code frames, colour and a progress bar."""

from __future__ import annotations

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO, TypeVar

from torchwise.engine.catalogue import catalogue
from torchwise.project.records import Record

T = TypeVar("T")

_COLOURS = {"error": "bold red", "warning": "bold yellow", "hint": "bold cyan"}
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_QUIET_SECONDS = 1.0

_Line = Sequence[tuple[str, str]]  # pieces of text, each with its style


def print_concise(records: Sequence[Record], stream: TextIO) -> None:
    _print([[(f"{_where(record)}: ", "bold"), *_headline(record)] for record in records], stream)


def print_frames(records: Sequence[Record], stream: TextIO) -> None:
    _print([line for record in records for line in _frame(record)], stream)


def print_hint_counts(records: Sequence[Record], stream: TextIO) -> None:
    counts = Counter(record["rule"] for record in records).most_common()
    width = max(len(rule) for rule, _ in counts)
    rows = [
        [(f"{count:6}  ", "bold"), (f"{rule:{width}}  ", "cyan"), (catalogue()[rule].summary, "")]
        for rule, count in counts
    ]
    heading = [
        (f"{len(records)} hints", _COLOURS["hint"]),
        (". `--show-hints` lists them, and `--select RULE` one rule's.", ""),
    ]
    _print([heading, *rows, []], stream)


def with_progress(results: Iterator[T], total: int) -> Iterator[T]:
    """Shows a bar on a terminal, once the run has taken a second."""
    started, done = time.monotonic(), 0
    for result in results:
        yield result
        done += 1
        if time.monotonic() - started > _QUIET_SECONDS and done < total and sys.stderr.isatty():
            break
    else:
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        bar = progress.add_task("Checking", total=total, completed=done)
        for result in results:
            yield result
            progress.update(bar, advance=1, refresh=True)


def _frame(record: Record) -> Iterator[_Line]:
    from rich.cells import cell_len

    start, end, colour = record["location"], record["end_location"], _COLOURS[record["severity"]]
    margin = " " * len(str(start["row"] + len(record["source"])))
    yield _headline(record)
    yield [(f"{margin}--> ", "blue"), (_where(record), "")]
    for row, line in enumerate(record["source"] if any(record["source"]) else (), start["row"]):
        first = start["column"] - 1 if row == start["row"] else len(line) - len(line.lstrip())
        last = end["column"] - 1 if row == end["row"] else len(line)
        before, through = (cell_len(printable(line[:column]).expandtabs(4)) for column in (first, last))
        yield [(f"{row:>{len(margin)}} | ", "blue"), (line.expandtabs(4), "")]
        yield [(f"{margin} | ", "blue"), (" " * before + "^" * max(through - before, 1), colour)]
    for note in record["related"]:
        yield [(f"{margin} = ", "blue"), (f"{_where(note)}: {note['message']}", "")]
    for fix in record["fixes"]:
        yield [(f"{margin} = ", "blue"), (f"{fix['safety']} fix: ", "green"), (fix["title"], "")]
    yield []


def _headline(record: Record) -> _Line:
    return [(f"{record['severity']}[{record['rule']}]", _COLOURS[record["severity"]]), (f" {record['message']}", "")]


def _where(record: Record) -> str:
    cell = f":cell {record['cell']}" if record["cell"] else ""
    return f"{record['filename']}{cell}:{record['location']['row']}:{record['location']['column']}"


def printable(text: str) -> str:
    """The user's text must not move the cursor, or start a line that a CI runner obeys."""
    return _CONTROL.sub("\ufffd", text)


def _print(lines: Sequence[_Line], stream: TextIO) -> None:
    if not (stream.isatty() or os.environ.get("FORCE_COLOR")):
        stream.writelines("".join(printable(text) for text, _ in line) + "\n" for line in lines)
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    for line in lines:
        console.print(Text.assemble(*((printable(text), style) for text, style in line)))
