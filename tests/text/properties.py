"""What must hold for any text. Hypothesis and the coverage-guided fuzzer both call these."""

import ast
import json
import warnings

from torchwise.syntax.outline import outline
from torchwise.text.document import Document, InputError
from torchwise.text.lines import NEWLINE, LineIndex
from torchwise.text.magics import mask_magics
from torchwise.text.notebook import read_cells, write_cells


def parse(text):
    """None for text that is not valid Python."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def check_scanner(text):
    """Units lie in order, and for valid code they start where Python's own statements do."""
    try:
        pieces = outline(Document("a.py", (text,)))
    except InputError:
        return
    flat = [each for piece in pieces for each in (piece, *piece.members)]
    assert all(text[piece.offset :].startswith(piece.text) for piece in flat)
    assert all(a.offset + len(a.text) <= b.offset for a, b in zip(flat, flat[1:], strict=False))  # noqa: RUF007
    tree = parse(text)
    # After a backslash that opens a line, Python's own rows depend on its version.
    if tree is None or any(line.strip(" \t\f") == "\\" for line in NEWLINE.split(text)):
        return
    lines = LineIndex(text)
    assert [lines.row(piece.offset) + 1 for piece in pieces] == _first_rows(tree.body, lines)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    for piece in (piece for piece in pieces if piece.members):
        node = next(node for node in classes if node.lineno > lines.row(piece.offset))
        assert [lines.row(member.offset) + 1 for member in piece.members] == _first_rows(node.body, lines)


def _first_rows(statements, lines):
    rows, end = [], 0
    for node in statements:
        row = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        while getattr(node, "decorator_list", ()) and not lines.line(row - 1).lstrip().startswith("@"):
            row -= 1
        is_continued = rows and row > 1 and lines.line(row - 2).endswith("\\") and "#" not in lines.line(row - 2)
        rows += [row] if row > end and not is_continued else []
        end = node.end_lineno
    return rows


def check_masker(text):
    """Masking keeps every offset and line, and leaves valid Python alone."""
    masked = mask_magics(text)
    assert len(masked) == len(text)
    assert LineIndex(masked).starts == LineIndex(text).starts
    assert masked == text or parse(text) is None


def check_positions(text):
    lines = LineIndex(text)
    for encoding in ("utf-8", "utf-16", "utf-32"):
        for offset in range(len(text) + 1):
            if text[max(offset - 1, 0) : offset + 1] != "\r\n":
                assert lines.offset(*lines.position(offset, encoding), encoding) == offset
        assert lines.offset(len(text) + 1, 0, encoding) == len(text)
        assert lines.offset(0, 10**6, encoding) == len(lines.line(0))


def check_notebook_writer(raw, new):
    """The first cell gets the new source, and all else reads as before."""
    cells = read_cells(raw)
    assert write_cells(raw, cells) == raw
    written = write_cells(raw, (new, *cells[1:]))
    assert read_cells(written) == (new, *cells[1:])
    before, after = json.loads(raw), json.loads(written)
    assert type(before["cells"][0].pop("source")) is type(after["cells"][0].pop("source"))
    assert before == after
    assert written.startswith(raw[: raw.index('"source"')])
