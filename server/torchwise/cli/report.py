"""Prints findings. They go to stdout, and everything else to stderr."""

from __future__ import annotations

import difflib
import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TextIO

from torchwise.cli.github import github_annotation
from torchwise.cli.sarif import sarif
from torchwise.cli.terminal import print_concise, print_frames, print_hint_counts
from torchwise.project.records import PRIVATE_FIELDS, Record
from torchwise.project.tasks import Rewrite
from torchwise.text.lines import split_lines
from torchwise.text.words import counted

#: More hints than this would push the errors and warnings off a terminal's screen.
_FEW_HINTS = 10


def print_findings(
    records: Sequence[Record],
    failing: Sequence[Record],
    options: Namespace,
    stream: TextIO,
    content: Callable[[str], bytes],
) -> None:
    """`content` gives the bytes of a file."""
    is_read_live = options.output_format == "full" and stream.isatty() and not options.statistics
    listed, folded = _fold_hints(records, failing, options) if is_read_live else (records, [])
    shown = [{**_relative(record), "related": list(map(_relative, record["related"]))} for record in listed]
    if options.statistics:
        _print_statistics(shown, stream, as_json=options.output_format == "json")
    elif options.output_format == "json":
        public = [{key: value for key, value in record.items() if key not in PRIVATE_FIELDS} for record in shown]
        print(json.dumps(public, indent=2), file=stream)
    elif options.output_format == "sarif":
        print(json.dumps(sarif(shown, content), indent=2), file=stream)
    elif options.output_format == "github":
        stream.writelines(f"{github_annotation(record)}\n" for record in shown)
    elif shown:
        (print_concise if options.output_format == "concise" else print_frames)(shown, stream)
    if folded:
        print_hint_counts(folded, stream)


def print_summary(
    records: Sequence[Record], options: Namespace, files: int, changes: int, notes: Sequence[str]
) -> None:
    sys.stdout.flush()
    levels = Counter(record["severity"] for record in records)
    found = ", ".join(counted(levels[level], level) for level in ("error", "warning", "hint") if levels[level])
    parts = [f"Checked {counted(files, 'file')}: {found or ('no new findings' if notes else 'no findings')}.", *notes]
    if changes:
        parts.insert(0, f"Added {counted(changes, 'ignore comment')}." if options.add_ignore else f"Fixed {changes}.")
    safeties = [{fix["safety"] for fix in record["fixes"]} for record in records if record["fixes"]]
    safe = sum("safe" in each for each in safeties)
    if safe and not options.fix:
        parts.append(f"`--fix` repairs {safe}.")
    if len(safeties) > safe and not (options.fix and options.unsafe_fixes):
        parts.append(f"`--fix --unsafe-fixes` repairs {len(safeties)}.")
    print(" ".join(parts), file=sys.stderr)


def print_limits(limits: Mapping[str, Sequence[str]]) -> None:
    sys.stdout.flush()
    for limit in sorted({each for spent in limits.values() for each in spent}):
        paths = [shown_path(path) for path, spent in limits.items() if limit in spent]
        others = f" and {counted(len(paths) - 1, 'other file')}" if paths[1:] else ""
        print(f"The analysis stopped short in {paths[0]}{others}: {limit}.", file=sys.stderr)


def print_diffs(rewrites: Sequence[Rewrite]) -> None:
    for stored, after, _ in rewrites:
        for cell, (old, new) in enumerate(zip(stored.document.cells, after.cells, strict=True), 1):
            name = shown_path(after.path) + (f":cell {cell}" if after.is_notebook else "")
            for line in difflib.unified_diff(split_lines(old), split_lines(new), name, name):
                ending = "" if line.endswith(("\n", "\r")) else "\n\\ No newline at end of file\n"
                sys.stdout.write(line + ending)
    sys.stdout.flush()
    changes = sum(rewrite.changes for rewrite in rewrites)
    print(f"Would make {counted(changes, 'change')} in {counted(len(rewrites), 'file')}.", file=sys.stderr)


def shown_path(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _fold_hints(
    records: Sequence[Record], failing: Sequence[Record], options: Namespace
) -> tuple[Sequence[Record], Sequence[Record]]:
    """The findings to list, and the hints to count. One that fails the run, or was asked for by name, is listed."""
    asked, fails = {*(options.select or ()), *(options.extend_select or ())}, set(map(id, failing))
    listed, hints = list[Record](), list[Record]()
    for record in records:
        is_minor = record["severity"] == "hint" and record["rule"] not in asked and id(record) not in fails
        (hints if is_minor else listed).append(record)
    return (records, []) if options.show_hints or len(hints) <= _FEW_HINTS else (listed, hints)


def _relative(record: Record) -> Record:
    return {**record, "filename": shown_path(record["filename"])}


def _print_statistics(records: Sequence[Record], stream: TextIO, *, as_json: bool) -> None:
    counts = Counter((record["rule"], record["severity"]) for record in records).most_common()
    if as_json:
        rows = [{"rule": rule, "severity": severity, "count": count} for (rule, severity), count in counts]
        print(json.dumps(rows, indent=2), file=stream)
    else:
        stream.writelines(f"{count:6}  {severity:7}  {rule}\n" for (rule, severity), count in counts)
