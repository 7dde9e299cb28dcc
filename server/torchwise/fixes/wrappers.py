"""Turns a function that is applied to a value into methods that are called on it."""

from __future__ import annotations

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes
from torchwise.flow.values import Call, Const, Value


def unwrap(call: Call, inner: Value, suffix: str) -> list[Changes]:
    """`f(x, ...)` to `x` and the suffix. A `requires_grad=` argument becomes a last `.requires_grad_()`."""
    wanted = call.keywords.get("requires_grad")
    if wanted and not (isinstance(wanted, Const) and not wanted.value):
        suffix += f".requires_grad_({'' if isinstance(wanted, Const) else wanted.text})"
    whole, kept = call.place, expressions.with_parentheses(inner)
    is_bare = kept != inner.place or expressions.operand_text(inner) == inner.text
    return [
        expressions.replace(whole._replace(end=kept.start), "" if is_bare else "("),
        expressions.replace(whole._replace(start=kept.end), suffix if is_bare else f"){suffix}"),
    ]
