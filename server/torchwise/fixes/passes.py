"""Edits to backward passes."""

from __future__ import annotations

from torchwise.fixes import expressions, statements
from torchwise.fixes.fix import Changes
from torchwise.flow.autograd.backward_passes import Pass
from torchwise.flow.ir.values import Choice, Op, Value


def sum_losses(earlier: Pass, later: Pass) -> Changes:
    """Drops the earlier pass, and adds its loss to the later one's."""
    first, second = earlier.loss.value, later.loss.value
    if expressions.comments_in(first.text) or "\n" in first.text:
        return None
    is_enclosed = second is not later.call.receiver or expressions.with_parentheses(second) != second.place
    total = f"{_term(first)} + {_term(second)}"
    added, removed = (
        expressions.replace(second, total if is_enclosed else f"({total})"),
        statements.remove(earlier.call.statement),
    )
    return None if added is None or removed is None else [*removed, *added]


def _term(loss: Value) -> str:
    return f"({loss.text})" if isinstance(loss, Choice) or (isinstance(loss, Op) and "\n" in loss.text) else loss.text
