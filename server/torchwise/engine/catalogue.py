"""Every name that a finding can carry, with its page."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

from torchwise.rules.registry import all_rules
from torchwise.rules.rule import Severity

UNUSED_SUPPRESSION = "unused-suppression"
#: Stand in for the check of a whole file, so they cannot be deselected by choosing other rules.
INPUT_FAULTS = ("syntax-error", "unreadable-file", "input-too-large")

_FILE_PAGES = {
    "syntax-error": """The file is not valid Python.

## Why it matters
The functions that parse are still checked. The one that does not is unknown, so a clean result would mislead.
In an editor, syntax errors are left to your Python server.

## When to ignore
Add templates and Python 2 files to `exclude`.""",
    "unreadable-file": """The file cannot be read as a script or a notebook.

## Why it matters
Nothing in it was checked. The message names the cause: permissions, a link that leads nowhere, binary content,
a wrong encoding, or a notebook that is not valid JSON.

## When to ignore
Add files that are not code to `exclude`.""",
    "input-too-large": """The file is past a limit of size or nesting.

## Why it matters
Nothing in it was checked. The limits stand well above hand-written code, and protect the parser's stack.

## When to ignore
Add generated files to `exclude`.""",
    UNUSED_SUPPRESSION: """A `# torchwise: ignore[...]` comment silences nothing.

## Why it matters
It would hide the next real finding on its line. A misspelt rule name hides nothing at all.

## When to ignore
When the finding appears only with another torch version or other installed packages.""",
}


class UnknownNameError(Exception):
    """A rule, group or setting is misspelt. The message suggests the nearest name."""

    def __init__(self, what: str, name: str, known: Iterable[str]) -> None:
        nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
        super().__init__(f"Unknown {what} `{name}`" + (f". Did you mean `{nearest[0]}`?" if nearest else ""))


class Entry(NamedTuple):
    name: str
    group: str
    severity: Severity
    page: str
    fixes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return " ".join(self.page.partition("\n\n")[0].split())

    @property
    def markdown(self) -> str:
        fix = "has a fix" if self.fixes else "no automatic fix"
        body = self.page.replace("\n## ", "\n\n## ").replace("\n\n\n", "\n\n")
        return f"# {self.name}\n\n*{self.group} · {self.severity.value} · {fix}*\n\n{body}\n"


@cache
def catalogue() -> Mapping[str, Entry]:
    entries = [Entry(rule.name, rule.group, rule.severity, rule.page, rule.fixes) for rule in all_rules().values()]
    for name, page in _FILE_PAGES.items():
        entries.append(Entry(name, "files", Severity.ERROR if name in INPUT_FAULTS else Severity.HINT, page))
    return {entry.name: entry for entry in entries}


def entry_named(name: str) -> Entry:
    if name not in catalogue():
        raise UnknownNameError("rule", name, catalogue())
    return catalogue()[name]
