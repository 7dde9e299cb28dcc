from __future__ import annotations

from torchwise.explain.markdown import Text
from torchwise.flow.values import Value


def explain_value(value: Value) -> Text | None:
    return None


def explain_word(word: str) -> Text | None:
    return None
