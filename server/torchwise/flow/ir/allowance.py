"""Spends the budgets, and notes each one that runs out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import TooComplexError, current, note_read

T = TypeVar("T")
K = TypeVar("K")


def allows(budget: Budget, amount: int) -> bool:
    if amount > budget.limit:
        note_read(budget)
    return amount <= budget.limit


def first(budget: Budget, items: Iterable[T]) -> list[T]:
    found = list(islice(items, budget.limit + 1))
    return found if allows(budget, len(found)) else found[:-1]


def attempt(question: Callable[[K], T], subject: K, otherwise: T) -> T:
    """Asks with a budget of its own, so that one tangled call does not silence its neighbours."""
    inquiry = current()
    left, inquiry.budget = inquiry.budget, Budget.STEPS.limit
    try:
        return question(subject)
    except TooComplexError:
        return otherwise
    finally:
        inquiry.budget = left
