"""Costly answers about a function or class, shared among all inquiries.

Each is worked out in an inquiry of its own, so it cannot depend on who asked first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Inquiry, TooComplexError, current, inquire
from torchwise.flow.ir.top_level import Renewed

Question = TypeVar("Question", bound=Callable[..., Any])
_Subject = tuple[Any, ...]

_PLAIN = -1
_TOO_COMPLEX = object()
_DROPPED = object()


class _Entry(NamedTuple):
    answer: Any
    reads: set[Hashable]


class SharedAnswers:
    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}

    def expire(self, changed: set[Hashable]) -> None:
        """Drops the answers that read something in `changed`, and adds them to it."""
        for key in self._resting_on(changed):
            del self.entries[key]
            changed.add(key)
        # These would come out the same, so what rests on them stands. But they hold values that have been replaced.
        for key in self._resting_on({each.key for each in changed if isinstance(each, Renewed)}):
            self.entries[key] = self.entries[key]._replace(answer=_DROPPED)

    def _resting_on(self, keys: set[Hashable]) -> set[Hashable]:
        found: set[Hashable] = set()
        while keys:
            keys = {key for key, entry in self.entries.items() if not keys.isdisjoint(entry.reads)} - found
            found |= keys
        return found

    def all_reads(self, reads: Iterable[Hashable]) -> set[Hashable]:
        """`reads`, with all that the shared answers among them have read."""
        found = set(reads)
        pending = list(found & self.entries.keys())
        while pending:
            fresh = self.entries[pending.pop()].reads - found
            found |= fresh
            pending += fresh & self.entries.keys()
        return found


def shared(*, on_cycle: Any, searches: bool = False) -> Callable[[Question], Question]:
    """Like `remembered`, for a question whose first argument is a `Function` or a `Class`.

    A plain question answers all that it needs by itself. One that `searches` follows values, and so leads to more
    of its sort: those are shared too, and get `on_cycle` past `Budget.SEARCHES`.
    """

    def decorate(compute: Question) -> Question:
        def unpack(subject: _Subject) -> Any:
            return compute(*subject)

        @wraps(compute)
        def answer(*subject: Any) -> Any:
            inquiry, key = current(), (unpack, subject)
            if key in inquiry.answers:
                return inquiry.answers[key]
            if inquiry.level == _PLAIN:
                return inquiry.ask(key, unpack, subject, on_cycle)
            if searches and not allows(Budget.SEARCHES, inquiry.level + 1):
                return on_cycle
            level = inquiry.level + 1 if searches else _PLAIN
            return inquiry.answers.setdefault(key, _look_up(inquiry, unpack, subject, level, on_cycle))

        return cast(Question, answer)

    return decorate


def _look_up(asker: Inquiry, compute: Callable[[_Subject], Any], subject: _Subject, level: int, on_cycle: Any) -> Any:
    entries, key = asker.program.shared.entries, (compute, subject, level)
    if key not in entries or entries[key].answer is _DROPPED:
        scope: Function = subject[0].scope if isinstance(subject[0], Class) else subject[0]
        with inquire(asker.program, scope.module, level) as own:
            own.reads.add(scope.key)
            try:
                found = own.ask((compute, subject), compute, subject, on_cycle)
            except TooComplexError:
                found = _TOO_COMPLEX
        entries[key] = _Entry(found, own.reads)
    asker.reads.add(key)
    if entries[key].answer is _TOO_COMPLEX:
        raise TooComplexError
    return entries[key].answer
