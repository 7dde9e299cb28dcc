"""What `.gitignore` files mean to git. A pattern speaks of one entry; what lies in an ignored folder is never asked."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from wcmatch import glob

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")


class Pattern(NamedTuple):
    #: With a separator at its end.
    folder: str
    glob: str
    is_negated: bool
    is_for_folders: bool


def read_patterns(folder: str, name: str = ".gitignore") -> list[Pattern]:
    try:
        lines = Path(folder, name).read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError:
        return []
    written = (_TRAILING_SPACES.sub("", line) for line in lines if not line.startswith("#"))
    return [
        Pattern(os.path.join(folder, ""), line.removeprefix("!").removesuffix("/"), line[0] == "!", line[-1] == "/")
        for line in written
        if line
    ]


def is_ignored(path: str, patterns: Sequence[Pattern], *, is_folder: bool) -> bool:
    """The last pattern that matches decides."""
    name = os.path.basename(path)
    for each in reversed(patterns):
        if is_folder or not each.is_for_folders:
            subject = path.removeprefix(each.folder).replace(os.sep, "/") if "/" in each.glob else name
            if _literal_end(each.glob) in subject and _compiled(each.glob).match(subject):
                return not each.is_negated
    return False


@lru_cache(maxsize=4096)
def _literal_end(pattern: str) -> str:
    """What a match must hold. It spares compiling most of a template's patterns."""
    return re.split(r"[*?\]\\/]", pattern)[-1]


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> glob.WcMatcher[str]:
    return glob.compile(pattern.removeprefix("/"), flags=_FLAGS)
