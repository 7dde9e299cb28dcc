"""Finds a project's root and its files."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from torchwise.project.settings import CONFIG_NAMES, SettingsFinder

SUFFIXES = (".py", ".ipynb")

_SKIPPED = frozenset({"__pycache__", "node_modules", "site-packages", "__pypackages__", "venv", "_build"})
#: Skipped unless they are packages.
_BUILD_FOLDERS = frozenset({"build", "dist"})

_Ignores = Sequence[tuple[str, GitIgnoreSpec]]


def find_root(path: str) -> str:
    """The nearest folder with a config or `.git`. Failing that, the file's own, or the one above its package."""
    folder = Path(path).parent
    for candidate in (folder, *folder.parents):
        if any(os.path.exists(candidate / name) for name in (".git", *CONFIG_NAMES)):
            return str(candidate)
    while os.path.exists(folder / "__init__.py") and os.path.exists(folder.parent / "__init__.py"):
        folder = folder.parent
    return str(folder)


def walk(folder: str, settings: SettingsFinder) -> Iterator[str]:
    """The scripts and notebooks under a folder, sorted. A folder that cannot be listed is yielded itself."""
    pending: list[tuple[str, _Ignores]] = [(folder, _inherited_ignores(folder))]
    while pending:
        current, ignores = pending.pop()
        try:
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        except OSError:
            yield current
            continue
        names = {entry.name for entry in entries}
        if current != folder and _is_generated(os.path.basename(current), names):
            continue
        ignores = [*ignores, *_read_ignores(current)] if ".gitignore" in names else ignores
        own = settings.for_folder(current)
        inner = []
        for entry in entries:
            is_folder = entry.is_dir(follow_symlinks=False)
            if entry.name.startswith(".") or not (is_folder or entry.name.lower().endswith(SUFFIXES)):
                continue
            path = os.path.join(entry.path, "") if is_folder else entry.path
            if own.excludes(path) or _is_ignored(path, ignores):
                continue
            if is_folder:
                inner.append((entry.path, ignores))
            else:
                yield path
        pending += reversed(inner)


def _is_generated(name: str, contents: set[str]) -> bool:
    is_environment = "pyvenv.cfg" in contents or "conda-meta" in contents
    return is_environment or name in _SKIPPED or (name in _BUILD_FOLDERS and "__init__.py" not in contents)


def _inherited_ignores(folder: str) -> _Ignores:
    """The `.gitignore` files above a folder, up to its repository's top. None if they ignore the folder itself."""
    above: list[tuple[str, GitIgnoreSpec]] = []
    for candidate in (Path(folder), *Path(folder).parents):
        above[:0] = _read_ignores(str(candidate)) if str(candidate) != folder else []
        if os.path.exists(candidate / ".git"):
            return [] if _is_ignored(os.path.join(folder, ""), above) else above
    return []


def _read_ignores(folder: str) -> _Ignores:
    try:
        lines = Path(folder, ".gitignore").read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError:
        return []
    valid = []
    for line in lines:
        with suppress(ValueError):  # git passes over a malformed pattern too
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return [(os.path.join(folder, ""), GitIgnoreSpec.from_lines(valid))]


def _is_ignored(path: str, ignores: _Ignores) -> bool:
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in reversed(ignores))
    return next((verdict for verdict in verdicts if verdict is not None), False)
