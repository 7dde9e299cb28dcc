"""While a line is half typed, the analysis keeps the last text of its unit that parsed, so that nothing flickers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchwise.flow.ir.source_files import Module
from torchwise.text.document import Document, Edit, InputError, Span


@dataclass(frozen=True)
class HeldBack:
    """The edits that the editor has made to `analysed`, and that the analysis has not been shown."""

    analysed: Document
    edits: Sequence[Edit]

    @cached_property
    def shown(self) -> Document:
        return self.analysed.edited(self.edits)

    @cached_property
    def undoing(self) -> HeldBack:
        """The same difference, from the editor's side."""
        return HeldBack(self.shown, list(self.shown.edits_to(self.analysed)))

    def shift(self, span: Span) -> Span | None:
        """Where a span of `analysed` stands in `shown`. None if an edit has replaced one of its ends."""
        start, end = self._offset(span.cell, span.start, is_end=False), self._offset(span.cell, span.end, is_end=True)
        return None if start is None or end is None else Span(span.cell, start, max(start, end))

    def _offset(self, cell: int, offset: int, *, is_end: bool) -> int | None:
        moved = offset
        for span, content in (each for each in self.edits if each.span.cell == cell):
            if span.end < offset or (span.end == offset and not (is_end and span.start == offset)):
                moved += len(content) - (span.end - span.start)
            elif span.start < offset or (span.start == offset and not is_end):
                return None
        return moved


def hold_back(module: Module, accepted: Sequence[str], typed: Document) -> HeldBack | None:
    """`accepted` is what was last analysed of each cell. None if all that was typed can be analysed."""
    try:
        broken = module.newly_broken(typed)
        if not broken:
            return None
        before = replace(typed, cells=tuple(accepted))
        # Each edit of `typed` here undoes one stretch of lines.
        undone = [edit for edit in typed.edits_to(before) if any(_touch(edit.span, span) for span in broken)]
        analysed = typed.edited(undone)
        analysed = before if module.newly_broken(analysed) else analysed
    except InputError:
        return None
    return HeldBack(analysed, list(analysed.edits_to(typed))) if analysed != typed else None


def _touch(first: Span, second: Span) -> bool:
    return first.cell == second.cell and first.start <= second.end and second.start <= first.end
