"""A fix is a few small changes to the text. They stay valid while their units move."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.syntax.units import Place
from torchwise.text.document import Document, Edit, Span
from torchwise.text.lines import NEWLINE, newline_of
from torchwise.text.scanner import comments_and_strings

_HIDDEN_STEP = re.compile(r":=|\byield\b|\bawait\b")


class Safety(enum.Enum):
    SAFE = "safe"  # provably the same results, for any program that worked
    UNSAFE = "unsafe"  # changes results on purpose, or rests on an absence, on unseen code or on anything presumed


class Replace(NamedTuple):
    """Newlines in `content` take the file's style. Several fixes may share an `is_import` change."""

    place: Place
    content: str
    is_import: bool = False
    #: The calls in `place` that may have effects. The fix is withheld unless it writes them again.
    effects: tuple[str, ...] = ()


class Indent(NamedTuple):
    """Indents the lines from `first` to `last`, except blank ones and those inside a string."""

    first: Place
    last: Place
    by: str


Change = Replace | Indent
#: What a builder returns. None means that the edit cannot be written here.
Changes = Sequence[Change] | None


class Fix(NamedTuple):
    #: One of the kinds that the rule declares. Each kind has a runtime proof.
    kind: str
    title: str
    safety: Safety
    changes: Sequence[Change]


def safe(kind: str, title: str, *parts: Changes) -> Fix | None:
    return _fix(kind, title, Safety.SAFE, parts)


def unsafe(kind: str, title: str, *parts: Changes) -> Fix | None:
    return _fix(kind, title, Safety.UNSAFE, parts)


def edits_of(change: Change, document: Document) -> Iterator[Edit]:
    if isinstance(change, Replace):
        span = change.place.span
        newline = newline_of(document.cells[span.cell]) if "\n" in change.content or "\r" in change.content else "\n"
        yield Edit(span, NEWLINE.sub(newline, change.content))
        return
    cell, start, end = change.first.span.cell, change.first.span.start, change.last.span.end
    lines = document.lines(cell)
    found = comments_and_strings(lines.text[start:end])
    strings = [(start + opening, start + closing) for is_comment, opening, closing in found if not is_comment]
    for row in range(lines.row(start), lines.row(end) + 1):
        offset = lines.starts[row]
        if lines.line(row).strip() and not any(opening < offset < closing for opening, closing in strings):
            offset += len(lines.line(row)) - len(lines.line(row).lstrip("\f\ufeff"))
            yield Edit(Span(cell, offset, offset), change.by)


def _fix(kind: str, title: str, safety: Safety, parts: Sequence[Changes]) -> Fix | None:
    if any(part is None for part in parts):
        return None
    changes = list(dict.fromkeys(change for part in parts for change in part or ()))
    replacements = [each for each in changes if isinstance(each, Replace)]
    return Fix(kind, title, safety, changes) if _keeps_effects(replacements) else None


def _keeps_effects(replacements: Sequence[Replace]) -> bool:
    """No walrus, `yield` or `await` is dropped, copied or moved, and no call with effects is dropped."""
    written = "".join("".join(each.content.split()) for each in replacements)
    return all(
        _HIDDEN_STEP.findall(each.place.text) == _HIDDEN_STEP.findall(each.content)
        and all("".join(call.split()) in written for call in each.effects)
        for each in replacements
    )
