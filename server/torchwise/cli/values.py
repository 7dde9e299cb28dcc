"""`torchwise values`."""

from __future__ import annotations

import json
import os
import re
from argparse import Namespace
from collections.abc import Sequence

from torchwise.cli.check import UsageError
from torchwise.engine.known_values import KnownValue, known_values
from torchwise.project.batch import Setup
from torchwise.project.disk import read_bytes
from torchwise.project.environment import find_environment
from torchwise.project.stack import on_deep_stack
from torchwise.text.document import Document, InputError
from torchwise.text.stored import decode

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show_values(options: Namespace) -> int:
    path = os.path.abspath(options.file)
    workspace = Setup(find_environment(options.python)).workspace()
    try:
        document = decode(path, read_bytes(path)).document
        workspace.set_text(path, document)
        module = on_deep_stack(lambda: workspace.module(path))
        assert module is not None
        if module.error:
            raise module.error
        found = on_deep_stack(lambda: known_values(workspace.checker(path), module))
    except InputError as error:
        raise UsageError(f"{options.file}: {error}") from error
    finally:
        workspace.installed.close()
    if options.output_format == "json":
        print(json.dumps([_entry(document, each) for each in found], indent=2))
    else:
        _print_listing(document, found)
    return 0


def _entry(document: Document, value: KnownValue) -> dict[str, object]:
    lines = document.lines(value.span.cell)
    row = lines.row(value.span.start)
    location = {"row": row + 1, "column": value.span.start - lines.starts[row] + 1}
    return {
        "name": value.name,
        "cell": value.span.cell + 1 if document.is_notebook else None,
        "location": location,
        **value.held._asdict(),
    }


def _print_listing(document: Document, found: Sequence[KnownValue]) -> None:
    notes: dict[tuple[int, int], list[str]] = {}
    for value in found:
        row = document.lines(value.span.cell).row(value.span.start)
        notes.setdefault((value.span.cell, row), []).append(_note(value))
    for cell in range(len(document.cells)):
        if document.is_notebook and document.cells[cell]:
            print(f"# cell {cell + 1}")
        lines = document.lines(cell)
        for row in range(len(lines.starts)):
            text, beside = _CONTROL.sub("\ufffd", lines.line(row).rstrip("\r\n")), notes.get((cell, row))
            if text or row + 1 < len(lines.starts):
                print(f"{text}  # {'; '.join(beside)}" if beside else text)


def _note(value: KnownValue) -> str:
    kind, shape, dtype, device, requires_grad = value.held
    sizes = ", ".join("?" if each is None else str(each) for each in shape or ())
    what = kind if shape is None else f"({sizes}{',' * (len(shape) == 1)})"
    return f"{value.name}: {' '.join(filter(None, [what, dtype, device, 'grad' if requires_grad else None]))}"
