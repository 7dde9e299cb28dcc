"""What the analysis may ask of the world outside. `project/` answers; `flow/` does no I/O."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from torchwise.flow.ir.inquiry import note_read
from torchwise.flow.ir.sharing import SharedAnswers
from torchwise.flow.ir.source_files import Module
from torchwise.spec.releases.api_change import TorchVersions
from torchwise.text.document import Document


class Import(NamedTuple):
    dotted: str
    #: How many dots lead it.
    level: int
    importer: str


class Files(Protocol):
    def document(self, path: str) -> Document | None:
        """The current text of a file, or None if it cannot be read."""

    def find_module(self, dotted: str, level: int, importer: str) -> str | None:
        """The path of the project's file, or of its package folder, that an import names."""

    def mentioning(self, word: str) -> Sequence[str]:
        """The project's files whose text holds `word`, sorted."""


class Site(NamedTuple):
    """Where a top-level class or function is written."""

    path: str
    name: str


class Resolver(Protocol):
    def result_kind(self, callee: str) -> str | None:
        """What calling an installed class or function gives: "module", "tensor", "other", or None for unknown."""

    def site_of(self, callee: str) -> Site | None:
        """Of an installed class or function that gives a Module. None for any other, and until it is known."""

    def package_of(self, path: str) -> str | None:
        """The dotted name of the package that holds a file, if that lies on the environment's search path."""


class Program:
    """One project, as it is now."""

    def __init__(self, files: Files, resolver: Resolver, torch_versions: TorchVersions) -> None:
        self.torch_versions = torch_versions
        self._files = files
        self.resolver = resolver
        self.modules: dict[str, Module | None] = {}
        self.loaded_characters = 0
        self.shared = SharedAnswers()

    def module(self, path: str) -> Module | None:
        note_read(("file", path))
        if path not in self.modules:
            document = self._files.document(path)
            self.modules[path] = Module(document) if document else None
            self.loaded_characters += sum(map(len, document.cells)) if document else 0
        return self.modules[path]

    def find_module(self, dotted: str, level: int, importer: Module) -> str | None:
        note_read(Import(dotted, level, importer.path))
        return self._files.find_module(dotted, level, importer.path)

    def files_mentioning(self, word: str) -> Sequence[str]:
        note_read(("word", word))
        return self._files.mentioning(word)

    def result_kind(self, callee: str) -> str | None:
        note_read(("installed", callee))
        return self.resolver.result_kind(callee)

    def reload(self, path: str) -> set[Hashable]:
        """Takes a file's current text, and returns the dependencies that changed."""
        if path not in self.modules:
            return set()
        module, document = self.modules[path], self._files.document(path)
        if module and document:
            return set() if document == module.document else module.update(document)
        del self.modules[path]
        return {("file", path), *((module.code.key, *module.roots) if module else ())}
