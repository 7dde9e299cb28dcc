"""One project's files: their text, where imports lead, and which of them mention a word."""

from __future__ import annotations

import os
import sys
from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from torchwise.project.discovery import walk
from torchwise.project.disk import read_bytes
from torchwise.project.settings import Settings, SettingsError, SettingsFinder
from torchwise.spec.names import FRAMEWORKS
from torchwise.text.document import Document, InputError
from torchwise.text.stored import MAX_SOURCE_CHARACTERS, decode
from torchwise.text.words import index_words

MAX_PROJECT_FILES = 20_000

_INSTALLED_NAMES = frozenset({*sys.stdlib_module_names, *FRAMEWORKS, "torchvision", "transformers", "timm", "tqdm"})


class ProjectFiles:
    def __init__(self, root: str, settings: SettingsFinder, overlays: Mapping[str, Document]) -> None:
        self.root = root
        self._settings = settings
        #: Unsaved text, which counts instead of the disk's.
        self._overlays = overlays
        self._imports: dict[tuple[str, int, str], str | None] = {}
        self._words: dict[str, str] = {}

    @cached_property
    def scripts(self) -> dict[str, None]:
        """The files that can be imported, or can call into one another."""
        try:
            paths = list(islice(walk(self.root, self._settings), MAX_PROJECT_FILES))
        except SettingsError:
            # A broken config elsewhere in the tree is reported when a file under it is checked.
            paths = list(islice(walk(self.root, SettingsFinder(Settings())), MAX_PROJECT_FILES))
        return dict.fromkeys(path for path in paths if path.endswith(".py"))

    def document(self, path: str) -> Document | None:
        try:
            return self._overlays.get(path) or decode(path, read_bytes(path)).document
        except InputError:
            return None

    def find_module(self, dotted: str, level: int, importer: str) -> str | None:
        key = dotted, level, importer
        if key not in self._imports:
            self._imports[key] = self._search(dotted.split(".") if dotted else [], level, importer)
        return self._imports[key]

    def mentioning(self, word: str) -> Sequence[str]:
        return self._index.get(word, ())

    def reindex(self, path: str) -> set[str]:
        """Takes a file's current text, and returns the words that it gained or lost."""
        if "_index" not in self.__dict__ or path not in self.scripts:
            return set()
        old, new = set(self._words[path].split("\n")), self._read_words(path)
        for word in old - new:
            self._index[word].remove(path)
            if not self._index[word]:
                del self._index[word]
        for word in new - old:
            insort(self._index.setdefault(word, []), path)
        return old ^ new

    @cached_property
    def _index(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for path in sorted(self.scripts):
            for word in self._read_words(path):
                index.setdefault(word, []).append(path)
        return index

    def _read_words(self, path: str) -> set[str]:
        document = self.document(path)
        words = (
            index_words(document.cells[0]) if document and len(document.cells[0]) <= MAX_SOURCE_CHARACTERS else set()
        )
        words.add("")
        self._words[path] = "\n".join(words)
        return words

    @cached_property
    def _folders(self) -> set[str]:
        homes = {Path(os.path.dirname(path)) for path in self.scripts}
        return {str(folder) for home in homes for folder in (home, *home.parents)}

    def _search(self, parts: list[str], level: int, importer: str) -> str | None:
        if level:
            parents = Path(importer).parents
            return self._at(os.path.join(parents[min(level, len(parents)) - 1], *parts), allow_folder=True)
        is_installed = parts[0] in _INSTALLED_NAMES
        for folder in self._search_path(importer):
            is_inside_package = os.path.join(folder, "__init__.py") in self.scripts
            found = self._at(os.path.join(folder, *parts), allow_folder=not is_installed)
            if found and found != importer and not (is_inside_package and is_installed):
                return found
        return None

    def _search_path(self, importer: str) -> Iterator[str]:
        """The importer's folder and those above it, as scripts are run from any of them. Packages come last."""
        folders = [str(each) for each in Path(importer).parents if each.is_relative_to(self.root)]
        folders += [os.path.join(self.root, "src"), os.path.join(self.root, "lib")]
        if os.path.join(self.root, "__init__.py") in self.scripts:
            folders.append(os.path.dirname(self.root))
        yield from sorted(folders, key=lambda folder: os.path.join(folder, "__init__.py") in self.scripts)

    def _at(self, stem: str, *, allow_folder: bool) -> str | None:
        found = next((path for path in (os.path.join(stem, "__init__.py"), f"{stem}.py") if path in self.scripts), None)
        return found or (stem if allow_folder and stem in self._folders else None)
