"""Whether a whole document is valid Python."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator

from torchwise.syntax.outline import Piece, outline
from torchwise.syntax.units import Unit
from torchwise.text.document import Document, Span


def syntax_errors(document: Document) -> Iterator[tuple[Span, str]]:
    """The first error of each cell. The document must be within the limits of size and nesting."""
    for cell, source in enumerate(document.cells):
        # Python's own parser is ten times as fast, but libcst also knows the syntax of newer versions.
        complaint = _complaint(document.code(cell))
        if complaint is None:
            continue
        alone = Document(document.path, (source,), document.is_notebook)
        broken = next((piece for piece in _flattened(outline(alone)) if _is_broken(piece)), None)
        if broken:
            lines = document.lines(cell)
            offset = lines.offset(max((complaint.lineno or 1) - 1, 0), max((complaint.offset or 1) - 1, 0))
            is_agreed = broken.offset <= offset <= broken.offset + len(broken.text)
            offset = offset if is_agreed else broken.offset + len(broken.indent)
            yield Span(cell, offset, offset), complaint.msg if is_agreed else "invalid syntax"


def _complaint(text: str) -> SyntaxError | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(text.removeprefix("\ufeff"))
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxError(str(error))
    return None


def _flattened(pieces: list[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        yield piece
        yield from piece.members


def _is_broken(piece: Piece) -> bool:
    return Unit("", piece.kind, piece.text, piece.indent).statements is None
