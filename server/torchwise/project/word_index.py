"""Which files mention a word."""

from __future__ import annotations

from bisect import insort
from collections.abc import Sequence

from torchwise.text.document import Document
from torchwise.text.stored import MAX_SOURCE_CHARACTERS
from torchwise.text.words import index_words


class WordIndex:
    def __init__(self) -> None:
        self._files: dict[str, list[str]] = {}
        #: Each file's words as one string, which takes a tenth of the memory of a set.
        self._words: dict[str, str] = {}

    def mentioning(self, word: str) -> Sequence[str]:
        return self._files.get(word, ())

    def update(self, path: str, document: Document | None) -> set[str]:
        """Takes a file's current text, and returns the words that it gained or lost."""
        text = "\n".join(document.cells) if document else ""
        new = index_words(text) if len(text) <= MAX_SOURCE_CHARACTERS else set()
        old = set(filter(None, self._words.pop(path, "").split("\n")))
        self._words[path] = "\n".join(new)
        for word in old - new:
            self._files[word].remove(path)
            if not self._files[word]:
                del self._files[word]
        for word in new - old:
            insort(self._files.setdefault(word, []), path)
        return old ^ new
