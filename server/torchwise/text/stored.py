"""Turns a file's bytes into a document, and an edited document back into bytes."""

from __future__ import annotations

import tokenize
from dataclasses import dataclass

from torchwise.text.document import Document, InputError
from torchwise.text.notebook import read_cells, write_cells

MAX_SOURCE_CHARACTERS = 2_000_000
MAX_FILE_BYTES = 200_000_000


@dataclass(frozen=True)
class StoredFile:
    document: Document
    raw: bytes
    encoding: str

    def encode(self, edited: Document) -> bytes:
        """The bytes of `edited`, which differ from the file's only where the text does."""
        text = self.raw.decode(self.encoding)
        return (write_cells(text, edited.cells) if edited.is_notebook else edited.cells[0]).encode(self.encoding)


def decode(path: str, raw: bytes) -> StoredFile:
    is_notebook = path.lower().endswith(".ipynb")
    if b"\0" in raw:
        raise InputError("unreadable-file", "The file holds NUL bytes: it is binary or UTF-16, not Python source")
    try:
        # Python's own rule: a BOM or a coding comment, else UTF-8. JSON has only the BOM.
        head = raw[:3].partition(b"{")[0] if is_notebook else raw[:4096]
        encoding = tokenize.detect_encoding(iter(head.splitlines(keepends=True)).__next__)[0]
        text = raw.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise InputError("unreadable-file", f"The file's encoding is wrong: {error}") from error
    return StoredFile(Document(path, read_cells(text) if is_notebook else (text,), is_notebook), raw, encoding)
