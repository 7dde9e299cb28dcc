"""One project's files: their text, where imports lead, and which of them mention a word."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from pathlib import Path

from torchwise.flow.ir.program import Import
from torchwise.project.discovery import is_source, walk
from torchwise.project.disk import Stamp, read_bytes, stamp
from torchwise.project.settings import Settings, SettingsError, SettingsFinder
from torchwise.project.word_index import WordIndex, saved_words, words_of
from torchwise.spec.names import FRAMEWORKS
from torchwise.text.document import Document, InputError
from torchwise.text.stored import decode

MAX_PROJECT_FILES = 20_000

_INSTALLED_NAMES = frozenset({*sys.stdlib_module_names, *FRAMEWORKS, "torchvision", "transformers", "timm", "tqdm"})

log = logging.getLogger("torchwise")


class ProjectFiles:
    def __init__(
        self, root: str, settings: SettingsFinder, overlays: Mapping[str, Document], annex: str | None, readers: int
    ) -> None:
        self.root = root
        #: A folder that the walk from the root does not reach, and that is searched first.
        self.annex = annex
        self._settings = settings
        self._readers = readers
        #: Unsaved text, which counts instead of the disk's.
        self._overlays = overlays
        self._imports: dict[Import, str | None] = {}
        self._stamps: dict[str, Stamp] = {}

    @cached_property
    def scripts(self) -> dict[str, None]:
        """The scripts and notebooks that can be imported, or can call into one another."""
        paths = self.listed()
        if len(paths) >= MAX_PROJECT_FILES:
            log.warning("Only %d files of %s are searched for callers", len(paths), self.root)
        return dict.fromkeys(paths)

    @property
    def is_listed(self) -> bool:
        return "scripts" in self.__dict__

    @property
    def is_indexed(self) -> bool:
        return "_index" in self.__dict__

    def listed(self, only: str | None = None) -> list[str]:
        """What is on the disk now."""

        def walked(settings: SettingsFinder) -> list[str]:
            paths = (path for top in filter(None, (self.annex, self.root)) for path in walk(top, settings, only))
            return list(islice(filter(is_source, paths), MAX_PROJECT_FILES))

        try:
            return walked(self._settings)
        except SettingsError:
            # A broken config elsewhere in the tree is reported when a file under it is checked.
            return walked(SettingsFinder(Settings()))

    def has_scripts_under(self, folder: str) -> bool:
        return folder in self._folders

    def document(self, path: str) -> Document | None:
        if path in self._overlays:
            return self._overlays[path]
        self._stamps[path] = stamp(path)
        try:
            return decode(path, read_bytes(path)).document
        except InputError:
            return None

    def changed_on_disk(self) -> list[str]:
        """Of the files that have been read."""
        return [path for path, known in self._stamps.items() if path not in self._overlays and stamp(path) != known]

    def find_module(self, dotted: str, level: int, importer: str) -> str | None:
        key = Import(dotted, level, importer)
        if key not in self._imports:
            self._imports[key] = self._search(key)
        return self._imports[key]

    def mentioning(self, word: str) -> Sequence[str]:
        return self._index.mentioning(word)

    def reindex(self, path: str) -> set[str]:
        """Takes a file's current text, and returns the words that it gained or lost."""
        self._stamps.pop(path, None)
        if not self.is_indexed:
            return set()
        return self._index.update(path, words_of(self.document(path) if path in self.scripts else None))

    def relist(self, added: Collection[str], removed: Collection[str]) -> list[Import]:
        """Takes files that have come and gone, and returns the imports that now lead elsewhere."""
        self.scripts = dict.fromkeys([*(path for path in self.scripts if path not in removed), *added])
        self.__dict__.pop("_folders", None)
        names = {part.partition(".")[0] for path in (*added, *removed) for part in Path(path).parts}
        # A package changes the order in which folders are searched, and relative imports need not name theirs.
        suspects = (
            each
            for each in self._imports
            if "__init__" in names or not each.dotted or not names.isdisjoint(each.dotted.split("."))
        )
        moved = {each: found for each in suspects if (found := self._search(each)) != self._imports[each]}
        self._imports |= moved
        return list(moved)

    @cached_property
    def _index(self) -> WordIndex:
        index = WordIndex()
        paths = sorted(self.scripts)
        saved = [path for path in paths if path not in self._overlays]
        self._stamps |= {path: stamp(path) for path in saved if path not in self._stamps}
        with closing(saved_words(saved, self._readers)) as found:
            for path in paths:
                index.add(path, words_of(self._overlays[path]) if path in self._overlays else next(found))
        return index

    @cached_property
    def _folders(self) -> set[str]:
        found: set[str] = set()
        for folder in map(os.path.dirname, self.scripts):
            while folder not in found:
                found.add(folder)
                folder = os.path.dirname(folder)
        return found

    def _search(self, wanted: Import) -> str | None:
        dotted, level, importer = wanted
        parts = dotted.split(".") if dotted else []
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
