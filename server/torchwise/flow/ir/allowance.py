"""Lets one question about a whole function ask many smaller ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torchwise.flow.ir.inquiry import BUDGET, TooComplexError, current

T = TypeVar("T")
K = TypeVar("K")


def attempt(question: Callable[[K], T], subject: K, otherwise: T) -> T:
    """Asks with a budget of its own, so that one tangled call does not silence its neighbours."""
    inquiry = current()
    left, inquiry.budget = inquiry.budget, BUDGET
    try:
        return question(subject)
    except TooComplexError:
        return otherwise
    finally:
        inquiry.budget = left
