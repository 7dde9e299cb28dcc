"""Which files mention a word."""

from __future__ import annotations

import multiprocessing
from bisect import insort
from collections import defaultdict
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress

from torchwise.project.disk import read_bytes
from torchwise.text.document import Document, InputError
from torchwise.text.stored import MAX_SOURCE_CHARACTERS, decode
from torchwise.text.words import index_words

#: Fewer files than this do not repay starting a process.
_FILES_PER_READER = 400


class WordIndex:
    """A file's words are one string, a word to a line, which takes a tenth of the memory of a set."""

    def __init__(self) -> None:
        self._files: defaultdict[str, list[str]] = defaultdict(list)
        self._words: dict[str, str] = {}

    def mentioning(self, word: str) -> Sequence[str]:
        return self._files.get(word, ())

    def add(self, path: str, words: str) -> None:
        """Paths must come in sorted order."""
        files, self._words[path] = self._files, words
        for word in words.split("\n"):
            files[word].append(path)

    def update(self, path: str, words: str) -> set[str]:
        """Returns the words that the file has gained or lost."""
        old = set(self._words[path].split("\n")) if path in self._words else set()
        new, self._words[path] = set(words.split("\n")), words
        for word in old - new:
            self._files[word].remove(path)
            if not self._files[word]:
                del self._files[word]
        for word in new - old:
            insort(self._files[word], path)
        return old ^ new


def words_of(document: Document | None) -> str:
    text = "\n".join(document.cells) if document else ""
    return "\n".join(index_words(text)) if len(text) <= MAX_SOURCE_CHARACTERS else ""


def saved_words(paths: Sequence[str], readers: int) -> Generator[str]:
    """Those of each file in turn. What the other processes fail to read is read here."""
    done, readers = 0, min(readers, len(paths) // _FILES_PER_READER)
    if readers > 1:
        with (
            suppress(BrokenExecutor, OSError),
            ProcessPoolExecutor(readers, multiprocessing.get_context("spawn")) as pool,
        ):
            for words in pool.map(_saved_words, paths, chunksize=50):
                done += 1
                yield words
    yield from map(_saved_words, paths[done:])


def _saved_words(path: str) -> str:
    try:
        return words_of(decode(path, read_bytes(path)).document)
    except InputError:
        return ""
