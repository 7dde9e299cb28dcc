"""Keeps each file's findings on disk, until its text, what it read, the settings or our own code change."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from torchwise import __version__
from torchwise.project.disk import read_bytes
from torchwise.project.files import ProjectFiles
from torchwise.project.records import Record
from torchwise.project.store import Store, digest
from torchwise.project.workspace import Workspace
from torchwise.text.document import InputError


class Reads(NamedTuple):
    """What a file's findings rest on."""

    paths: Sequence[str]
    words: Sequence[str]


class Kept(NamedTuple):
    records: list[Record]
    #: The budgets of the analysis that ran out.
    limits: Sequence[str]


class ResultCache:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._projects: dict[ProjectFiles, _ProjectCache] = {}

    def get(self, path: str) -> Kept | None:
        return self._project(path).get(path, self._settings(path))

    def put(self, path: str, result: Kept, reads: Reads) -> None:
        self._project(path).put(path, self._settings(path), result, reads)

    def save(self) -> None:
        for project in self._projects.values():
            project.save()

    def _project(self, path: str) -> _ProjectCache:
        files = self._workspace.files(path)
        if files not in self._projects:
            self._projects[files] = _ProjectCache(files, self._workspace.installed.environment.signature)
        return self._projects[files]

    def _settings(self, path: str) -> str:
        names, levels = self._workspace.selection(path)
        versions, listed = self._workspace.torch_versions(path), self._workspace.baselines.listed(path)
        return digest(repr((sorted(names), sorted(map(repr, levels)), versions, list(listed))))


class _ProjectCache:
    def __init__(self, files: ProjectFiles, environment: str) -> None:
        self._files = files
        self._store = Store(
            f"results {files.root} {files.annex}", repr((_code_version(), environment, list(files.scripts)))
        )
        self._digests: dict[str, str] = {}
        self._is_changed = False

    def get(self, path: str, settings: str) -> Kept | None:
        # Digests are taken before the check, so that an edit during it makes the entry stale.
        self._texts([path])
        state, entry = self._state, self._store.entries.get(path)
        if not entry or entry["settings"] != settings or entry["texts"] != self._texts(entry["paths"]):
            return None
        is_valid = entry["state"] == state or entry["mentions"] == self._mentions(entry["words"].split("\n"))
        return Kept(entry["records"], entry["limits"]) if is_valid else None

    def put(self, path: str, settings: str, result: Kept, reads: Reads) -> None:
        self._is_changed = True
        self._store.entries[path] = {
            "settings": settings,
            "state": self._state,
            "paths": reads.paths,
            "texts": self._texts(reads.paths),
            "words": "\n".join(reads.words),
            "mentions": self._mentions("\n".join(reads.words).split("\n")),
            "records": result.records,
            "limits": result.limits,
        }

    def save(self) -> None:
        if self._is_changed:
            self._store.save()

    @cached_property
    def _state(self) -> str:
        """While no script changes, the word index need not be built at all."""
        return self._texts(self._files.scripts)

    def _texts(self, paths: Iterable[str]) -> str:
        return digest("".join(map(self._digest, paths)))

    def _digest(self, path: str) -> str:
        if path not in self._digests:
            try:
                self._digests[path] = digest(read_bytes(path))
            except InputError as error:
                self._digests[path] = str(error)
        return self._digests[path]

    def _mentions(self, words: Iterable[str]) -> str:
        return digest("\n".join("\0".join(self._files.mentioning(word)) for word in words if word))


@cache
def _code_version() -> str:
    """Also tells development versions apart."""
    package = Path(__file__).parents[1]
    files = sorted(file for pattern in ("*.py", "*.tsv") for file in package.rglob(pattern))
    return digest(__version__.encode() + b"".join(file.read_bytes() for file in files))
