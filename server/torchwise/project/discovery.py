"""Finds a project's root and its files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchwise.project.gitignore import Pattern, is_ignored, read_patterns
from torchwise.project.settings import CONFIG_NAMES, SettingsFinder

SUFFIXES = (".py", ".pyw", ".ipynb")

_INSTALLED = frozenset({"site-packages", "dist-packages"})
_SKIPPED = frozenset({"__pycache__", "node_modules", "site-packages", "__pypackages__", "venv", "_build"})
#: Skipped unless they are packages.
_BUILD_FOLDERS = frozenset({"build", "dist"})


def find_root(path: str) -> str:
    """The nearest folder with a config or `.git`. Failing that, the file's own, or the top of its package."""
    folder = Path(path).parent
    for candidate in (folder, *folder.parents):
        if any(os.path.exists(candidate / name) for name in (".git", *CONFIG_NAMES)):
            return str(candidate)
    while os.path.exists(folder / "__init__.py") and os.path.exists(folder.parent / "__init__.py"):
        folder = folder.parent
    return str(folder)


def is_source(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def is_installed(path: str) -> bool:
    return not _INSTALLED.isdisjoint(Path(path).parts)


def walk(folder: str, settings: SettingsFinder, only: str | None = None) -> Iterator[str]:
    """The scripts and notebooks under a folder, sorted. A folder that cannot be listed is yielded itself.

    With `only`, it gives just those that are this path or lie under it.
    """
    pending: list[tuple[str, Sequence[Pattern]]] = [(folder, _inherited_patterns(folder))]
    way = os.path.join(only, "") if only else ""
    while pending:
        current, patterns = pending.pop()
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError:
            yield current
            continue
        names = {entry.name for entry in entries}
        if current != folder and _is_generated(os.path.basename(current), names):
            continue
        if ".git" in names:
            patterns = read_patterns(current, ".git/info/exclude")  # a repository of its own
        patterns = [*patterns, *read_patterns(current)] if ".gitignore" in names else patterns
        own = settings.for_folder(current)
        inner = []
        for entry in entries:
            if not (entry.path.startswith(way) or way.startswith(entry.path + os.sep)):
                continue
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name.startswith(".") or not (is_folder or is_source(entry.name)):
                continue
            if own.excludes(entry.path + os.sep * is_folder) or is_ignored(entry.path, patterns, is_folder=is_folder):
                continue
            if is_folder:
                inner.append((entry.path, patterns))
            else:
                yield entry.path
        pending += reversed(inner)


def _is_generated(name: str, contents: set[str]) -> bool:
    is_environment = "pyvenv.cfg" in contents or "conda-meta" in contents
    return is_environment or name in _SKIPPED or (name in _BUILD_FOLDERS and "__init__.py" not in contents)


def _inherited_patterns(folder: str) -> list[Pattern]:
    """Those above a folder, up to its repository's top. None if they ignore the folder, which was then asked for."""
    chain = [str(each) for each in (Path(folder), *Path(folder).parents)]
    top = next((index for index, each in enumerate(chain) if os.path.exists(os.path.join(each, ".git"))), 0)
    patterns = read_patterns(chain[top], ".git/info/exclude")
    for index in range(top, 0, -1):
        patterns += read_patterns(chain[index])
        if is_ignored(chain[index - 1], patterns, is_folder=True):
            return []
    return patterns
