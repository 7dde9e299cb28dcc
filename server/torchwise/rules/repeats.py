"""One cause that shows on many lines is worth one warning. The other lines get hints, which carry their fixes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile

from torchwise.flow.ir.values import Value
from torchwise.rules.rule import Severity


def hint_if_repeated(value: Value, word: str, has_same_cause: Callable[[Value], object]) -> Severity | None:
    """Looks at what comes before `value` in the parts of its file that hold `word`."""
    functions = (inner for root in value.function.module.mentioning(word) for inner in root.with_nested())
    earlier = takewhile(lambda each: each is not value, (each for inner in functions for each in inner.body.values))
    return Severity.HINT if any(map(has_same_cause, earlier)) else None
