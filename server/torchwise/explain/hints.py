"""Inlay hints: where a loop waits for the GPU."""

from __future__ import annotations

from torchwise.flow.values import Call

TRIGGERS = frozenset({"item"})


def hint_for(call: Call) -> tuple[str, str] | None:
    return None
