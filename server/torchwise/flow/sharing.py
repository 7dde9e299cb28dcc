"""Costly answers about a function or class, shared among all inquiries.

Each is worked out in an inquiry of its own, so it cannot depend on who asked first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from torchwise.flow.definitions import Class, Function
from torchwise.flow.inquiry import Inquiry, TooComplexError, current, inquire

T = TypeVar("T")
S = TypeVar("S", bound=Function | Class)

MAX_SEARCH_DEPTH = 3

_PLAIN = -1
_TOO_COMPLEX = object()


class _Entry(NamedTuple):
    answer: Any
    reads: set[Hashable]


class SharedAnswers:
    def __init__(self) -> None:
        #: An entry comes after those that it read.
        self.entries: dict[Hashable, _Entry] = {}

    def expire(self, changed: set[Hashable]) -> None:
        """Drops the answers that read something in `changed`, and adds them to it."""
        for key, entry in list(self.entries.items()):
            if not changed.isdisjoint(entry.reads):
                del self.entries[key]
                changed.add(key)

    def all_reads(self, reads: Iterable[Hashable]) -> set[Hashable]:
        """`reads`, with all that the shared answers among them have read."""
        found = set(reads)
        pending = list(found & self.entries.keys())
        while pending:
            fresh = self.entries[pending.pop()].reads - found
            found |= fresh
            pending += fresh & self.entries.keys()
        return found


def shared(*, on_cycle: Any, searches: bool = False) -> Callable[[Callable[[S], T]], Callable[[S], T]]:
    """Like `remembered`, for a question about a `Function` or a `Class`.

    A plain question answers all that it needs by itself. One that `searches` follows values, and so leads to more
    of its sort: those are shared too, and get `on_cycle` past `MAX_SEARCH_DEPTH`.
    """

    def decorate(compute: Callable[[S], T]) -> Callable[[S], T]:
        @wraps(compute)
        def answer(subject: S, /) -> T:
            inquiry, key = current(), (compute, subject)
            if key in inquiry.answers:
                known: T = inquiry.answers[key]
            elif inquiry.level == _PLAIN:
                known = inquiry.ask(key, compute, subject, on_cycle)
            elif searches and inquiry.level >= MAX_SEARCH_DEPTH:
                known = on_cycle
            else:
                level = inquiry.level + 1 if searches else _PLAIN
                known = inquiry.answers[key] = _look_up(inquiry, compute, subject, level, on_cycle)
            return known

        return answer

    return decorate


def _look_up(asker: Inquiry, compute: Callable[[S], T], subject: S, level: int, on_cycle: T) -> T:
    entries, key = asker.program.shared.entries, (compute, subject, level)
    if key not in entries:
        with inquire(asker.program, subject.module, level) as own:
            own.reads.add((subject if isinstance(subject, Function) else subject.scope).root)
            try:
                found: object = own.ask((compute, subject), compute, subject, on_cycle)
            except TooComplexError:
                found = _TOO_COMPLEX
        entries[key] = _Entry(found, own.reads)
    asker.reads.add(key)
    if entries[key].answer is _TOO_COMPLEX:
        raise TooComplexError
    answer: T = entries[key].answer
    return answer
