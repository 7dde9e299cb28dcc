"""Ties files, settings and the engine together. The server and the command line both work through it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from torchwise.engine.checker import Checker
from torchwise.engine.diagnostics import Diagnostic
from torchwise.engine.fixing import fix_document
from torchwise.engine.selection import Choice, Selection
from torchwise.flow.ir.program import Program
from torchwise.flow.ir.source_files import Module
from torchwise.project.discovery import find_root
from torchwise.project.files import ProjectFiles
from torchwise.project.installed import InstalledPackages
from torchwise.project.pins import Pins
from torchwise.project.settings import SettingsFinder
from torchwise.spec.releases.api_change import ASSUMED_TORCH, TorchVersions
from torchwise.text.document import Document, Span


class Workspace:
    """Any number of projects. All paths are absolute."""

    def __init__(
        self, settings: SettingsFinder, installed: InstalledPackages, overrides: Choice, folders: Sequence[str] = ()
    ) -> None:
        self.settings = settings
        self.installed = installed
        self.pins = Pins()
        self._overrides = overrides
        self._folders = sorted(folders, key=len, reverse=True)
        self._overlays: dict[str, Document] = {}
        self._roots: dict[str, str] = {}
        self._files: dict[str, ProjectFiles] = {}
        self._checkers: dict[tuple[str, TorchVersions], Checker] = {}
        self._selections: dict[str, Selection] = {}

    def files(self, path: str) -> ProjectFiles:
        """The project that a file belongs to."""
        folder = os.path.dirname(path)
        if folder not in self._roots:
            inside = (each for each in self._folders if Path(path).is_relative_to(each))
            self._roots[folder] = next(inside, None) or find_root(path)
        root = self._roots[folder]
        if root not in self._files:
            self._files[root] = ProjectFiles(root, self.settings, self._overlays)
        return self._files[root]

    def torch_versions(self, path: str) -> TorchVersions:
        """From the setting, else the installed torch, else the project's pins."""
        if version := self.settings.for_file(path).torch_version or self.installed.environment.torch_version:
            return TorchVersions(version, version)
        return self.pins.for_folder(os.path.dirname(path)) or ASSUMED_TORCH

    def checker(self, path: str) -> Checker:
        files = self.files(path)
        key = files.root, self.torch_versions(path)
        if key not in self._checkers:
            self._checkers[key] = Checker(Program(files, self.installed, key[1]))
        return self._checkers[key]

    def module(self, path: str) -> Module | None:
        return self.checker(path).program.module(path)

    def selection(self, path: str) -> Selection:
        if path not in self._selections:
            self._selections[path] = self.settings.for_file(path).selection(path, self._overrides)
        return self._selections[path]

    def check(self, path: str) -> list[Diagnostic]:
        module = self.module(path)
        return self.checker(path).check(module, self.selection(path)) if module else []

    def preview(self, path: str, near: Span | None = None) -> list[Diagnostic]:
        module = self.module(path)
        return self.checker(path).preview(module, self.selection(path), near) if module else []

    def fix(self, document: Document, *, allow_unsafe: bool, cell: int | None = None) -> tuple[Document, int]:
        """Fixes a copy, or one cell of it. The workspace goes on seeing the text that it saw before."""
        path = document.path
        before = self._overlays.get(path)

        def check(version: Document) -> list[Diagnostic]:
            self.set_text(path, version)
            return self.check(path)

        try:
            return fix_document(document, check, allow_unsafe=allow_unsafe, cell=cell)
        finally:
            self.set_text(path, before)

    def set_text(self, path: str, document: Document | None) -> None:
        """Takes a file's unsaved text or, for None, what is on the disk now."""
        if document:
            self._overlays[path] = document
        else:
            self._overlays.pop(path, None)
        words = {root: files.reindex(path) for root, files in self._files.items()}
        for (root, _), checker in self._checkers.items():
            checker.invalidate([*checker.program.reload(path), *(("word", word) for word in words[root])])

    def take_answer(self, callee: str) -> None:
        for checker in self._checkers.values():
            checker.invalidate([("installed", callee)])

    @property
    def loaded_characters(self) -> int:
        return sum(checker.program.loaded_characters for checker in self._checkers.values())

    def forget_analysis(self) -> None:
        """Frees the trees and findings. The index of files and words stays."""
        self._checkers.clear()
