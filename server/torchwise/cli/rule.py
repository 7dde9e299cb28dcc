"""`torchwise rule`."""

from __future__ import annotations

import sys
from itertools import groupby

from torchwise.engine.catalogue import catalogue, entry_named


def show_rule(name: str | None) -> int:
    if name is None:
        width = max(map(len, catalogue()))
        for group, entries in groupby(catalogue().values(), key=lambda entry: entry.group):
            print(group)
            for entry in entries:
                fix = "fix" if entry.fixes else ""
                print(f"  {entry.name:{width}}  {entry.severity.value:7}  {fix:3}  {entry.summary}")
    elif sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(entry_named(name).markdown))
    else:
        print(entry_named(name).markdown, end="")
    return 0
