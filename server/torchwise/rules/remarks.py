"""What the author says about a line in prose."""

from __future__ import annotations

from torchwise.flow.ir.values import Value


def comments_at(value: Value) -> str:
    """The comments on and above its line."""
    line = value.statement.line
    spaces = [*getattr(line, "leading_lines", ()), getattr(line, "trailing_whitespace", None)]
    return " ".join(each.comment.value for each in spaces if each and each.comment)
