"""Ties files, settings and the engine together. The server and the command line both work through it."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence, Set
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from torchwise.engine.checker import Checker
from torchwise.engine.diagnostics import Diagnostic
from torchwise.engine.fingerprints import are_listed, fingerprint
from torchwise.engine.fixing import fix_document
from torchwise.engine.selection import Choice, Selection
from torchwise.flow.ir.program import Import, Program
from torchwise.flow.ir.source_files import Module
from torchwise.project.baseline import Baselines
from torchwise.project.discovery import find_root, is_installed, is_source
from torchwise.project.files import ProjectFiles
from torchwise.project.installed import InstalledPackages
from torchwise.project.pins import Pins
from torchwise.project.settings import SettingsFinder
from torchwise.spec.releases.api_change import ASSUMED_TORCH, TorchVersions
from torchwise.text.document import Document, Span


class Change(NamedTuple):
    """What findings that are kept elsewhere may have rested on."""

    paths: Set[str] = frozenset()
    #: Those that a file has gained or lost.
    words: Set[str] = frozenset()
    added: Set[str] = frozenset()
    removed: Set[str] = frozenset()
    #: Any import may now lead elsewhere.
    are_imports_affected: bool = False


class Workspace:
    """Any number of projects. All paths are absolute."""

    def __init__(
        self,
        settings: SettingsFinder,
        installed: InstalledPackages,
        overrides: Choice,
        folders: Sequence[str] = (),
        baseline: str | None = None,
    ) -> None:
        self.settings = settings
        self.installed = installed
        self.pins = Pins()
        self.baselines = Baselines(settings, baseline)
        #: How many processes may read a large project's words.
        self.readers = 1
        self._overrides = overrides
        self._folders = sorted(folders, key=len, reverse=True)
        self._overlays: dict[str, Document] = {}
        self._homes: dict[str, ProjectFiles] = {}
        self._files: dict[tuple[str, str | None], ProjectFiles] = {}
        self._checkers: dict[tuple[ProjectFiles, TorchVersions], Checker] = {}
        self._selections: dict[str, Selection] = {}

    def files(self, path: str) -> ProjectFiles:
        """The project that a file belongs to."""
        folder = os.path.dirname(path)
        if folder not in self._homes:
            inside = (each for each in self._folders if Path(path).is_relative_to(each))
            files = self.files_in(next(inside, None) or find_root(path))
            # A folder that is ignored, or lies past the limit of files, joins the project for its own files' sake.
            below_root = (each for each in Path(path).parents if str(each).startswith(files.root + os.sep))
            unlisted = list(takewhile(lambda each: not files.has_scripts_under(str(each)), below_root))
            is_apart = unlisted and not is_installed(path)
            self._homes[folder] = self.files_in(files.root, str(unlisted[-1])) if is_apart else files
        return self._homes[folder]

    def files_in(self, root: str, annex: str | None = None) -> ProjectFiles:
        if (root, annex) not in self._files:
            self._files[root, annex] = ProjectFiles(root, self.settings, self._overlays, annex, self.readers)
        return self._files[root, annex]

    def torch_versions(self, path: str) -> TorchVersions:
        """From the setting, else the installed torch, else the project's pins."""
        folder, environment = os.path.dirname(path), self.installed.environment
        libraries = self.pins.library_versions(folder, environment.library_versions)
        if version := self.settings.for_file(path).torch_version or environment.torch_version:
            return TorchVersions(version, version, libraries=libraries)
        return (self.pins.for_folder(folder) or ASSUMED_TORCH)._replace(libraries=libraries)

    def checker(self, path: str) -> Checker:
        files = self.files(path)
        key = files, self.torch_versions(path)
        if key not in self._checkers:
            self._checkers[key] = Checker(Program(files, self.installed, key[1]))
        return self._checkers[key]

    def module(self, path: str) -> Module | None:
        return self.checker(path).program.module(path)

    def selection(self, path: str) -> Selection:
        if path not in self._selections:
            self._selections[path] = self.settings.for_file(path).selection(path, self._overrides)
        return self._selections[path]

    def new_findings(self, path: str) -> list[Diagnostic]:
        """Those that the baseline does not list."""
        return self._beyond_baseline(path, self.check(path))

    def check(self, path: str) -> list[Diagnostic]:
        module = self.module(path)
        return self.checker(path).check(module, self.selection(path)) if module else []

    def stages(self, path: str) -> Iterator[list[Diagnostic]]:
        """The findings as they become known. The last are those of `new_findings`."""
        if module := self.module(path):
            for found in self.checker(path).progress(module, self.selection(path)):
                yield self._beyond_baseline(path, found)
            if early := self.checker(path).glimpse(module, self.selection(path)):
                yield self._beyond_baseline(path, early)
        yield self.preview(path)
        yield self.new_findings(path)

    def preview(self, path: str, near: Span | None = None) -> list[Diagnostic]:
        module = self.module(path)
        found = self.checker(path).preview(module, self.selection(path), near) if module else []
        return self._beyond_baseline(path, found)

    def _beyond_baseline(self, path: str, found: list[Diagnostic]) -> list[Diagnostic]:
        listed = self.baselines.listed(path)
        if not listed:
            return found
        module = self.module(path)
        hidden = are_listed(module, [fingerprint(module, each) for each in found], listed)
        return [each for each, is_hidden in zip(found, hidden, strict=True) if not is_hidden]

    def fix(self, document: Document, *, allow_unsafe: bool, cell: int | None = None) -> tuple[Document, int]:
        """Fixes a copy, or one cell of it. The workspace goes on seeing the text that it saw before."""
        path = document.path
        before = self._overlays.get(path)

        def check(version: Document) -> list[Diagnostic]:
            self.set_text(path, version)
            return self.new_findings(path)

        try:
            return fix_document(document, check, allow_unsafe=allow_unsafe, cell=cell)
        finally:
            self.set_text(path, before)

    def set_text(self, path: str, document: Document | None) -> Change:
        """Takes a file's unsaved text or, for None, what is on the disk now."""
        before = self._overlays.pop(path, None)
        if document:
            self._overlays[path] = document
        return Change() if document and document == before else self._reload([path])

    def refresh(self, paths: Sequence[str]) -> Change:
        """Takes files or folders that may have come, gone or changed on the disk."""
        under = tuple(os.path.join(path, "") for path in paths)
        edited = [path for path in paths if is_source(path) and path not in self._overlays]

        def compare(files: ProjectFiles) -> tuple[set[str], set[str]]:
            known = {each for each in files.scripts if each.startswith(under)} | (files.scripts.keys() & paths)
            return known, {each for path in paths for each in files.listed(path)}

        return self._relist(compare, edited)

    def refresh_all(self) -> Change:
        edited = {path for files in self._files.values() for path in files.changed_on_disk()}
        return self._relist(lambda files: (set(files.scripts), set(files.listed())), edited)

    def _relist(self, compare: Callable[[ProjectFiles], tuple[set[str], set[str]]], edited: Iterable[str]) -> Change:
        added, removed, imports = set[str](), set[str](), list[Import]()
        for files in (each for each in self._files.values() if each.is_listed):
            known, found = compare(files)
            if known != found:
                imports += files.relist(sorted(found - known), known - found)
                added, removed = added | (found - known), removed | (known - found)
        if added or removed:
            self._homes.clear()
        for checker in self._checkers.values():
            checker.invalidate(imports)
        # Files that are not loaded here may import the new ones by their names, or their folders' names.
        names = {name for path in added for name in (Path(path).stem, Path(path).parent.name)}
        change = self._reload({*added, *removed, *edited})
        is_package = any(os.path.basename(path) == "__init__.py" for path in (*added, *removed))
        importers = {
            each
            for files in self._files.values()
            if files.is_indexed
            for name in names
            for each in files.mentioning(name)
        }
        return Change(change.paths | importers, change.words, added, removed, is_package)

    def _reload(self, paths: Collection[str]) -> Change:
        words = {files: {word for path in paths for word in files.reindex(path)} for files in self._files.values()}
        for (files, _), checker in self._checkers.items():
            stale = [each for path in paths for each in checker.program.reload(path)]
            checker.invalidate([*stale, *(("word", word) for word in words[files])])
        return Change(set(paths), set[str]().union(*words.values()))

    def take_answer(self, callee: str) -> None:
        for checker in self._checkers.values():
            checker.invalidate([("installed", callee)])

    @property
    def loaded_characters(self) -> int:
        return sum(checker.program.loaded_characters for checker in self._checkers.values())

    def forget_analysis(self) -> None:
        """Frees the trees and findings. The index of files and words stays."""
        self._checkers.clear()
