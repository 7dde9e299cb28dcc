"""One inquiry checks one unit. It remembers answers, bounds the work, and notes what was read.

Answers outlive it only through `sharing`, so a unit's findings cannot depend on what was checked before.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.values import Call, Value

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Function
    from torchwise.flow.ir.program import Program
    from torchwise.flow.ir.runs import Run
    from torchwise.flow.ir.source_files import Module

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
K = TypeVar("K", bound=Hashable)

_STEPS, _NESTING = Budget.STEPS.limit, Budget.NESTING.limit


class TooComplexError(Exception):
    """The budget is spent. Whatever asked stays silent."""


class Interruption(BaseException):
    """Something more urgent waits. Only finished answers are kept, so the check can simply be run again."""


class Frame:
    """One activation of a function: by `call`, made in `caller`, on the object `receiver`.

    Make frames with `calls.enter`, which shares equal ones.
    """

    __slots__ = ("__weakref__", "call", "caller", "depth", "function", "receiver")

    def __init__(self, function: Function, call: Call | None, caller: Frame | None, receiver: Ref | None) -> None:
        self.function = function
        self.call = call
        self.caller = caller
        self.receiver = receiver
        self.depth: int = 1 + (caller.depth if caller else 0)


#: Makes a `Ref` in half the time of its constructor, on the hottest paths.
_new_tuple = tuple.__new__


class Ref(NamedTuple):
    """A value in one activation of its function. Without a frame it stands for all of them."""

    value: Value
    frame: Frame | None = None

    def at(self, value: Value) -> Ref:
        """Another value of the same function, in the same activation."""
        return _new_tuple(Ref, (value, self[1]))


class Inquiry:
    def __init__(self, program: Program, home: Module, level: int) -> None:
        self.program = program
        #: The file that is being checked. A notebook or an ignored file is in no index.
        self.home = home
        #: 0, unless it works out an answer for `sharing`.
        self.level = level
        #: The conditions that it assumes, if any.
        self.run: Run | None = None
        #: What was read. The result is stale once any of these changes.
        self.reads: set[Hashable] = set()
        self.answers: dict[Hashable, Any] = {}
        self.budget = _STEPS
        #: The open questions and the answers that rest on one, each with the depth of that open question.
        self._pending: dict[Hashable, tuple[Any, int]] = {}
        #: Questions that used up most of a budget, or nested too deep. Asking again would cost the same.
        self._hopeless: set[Hashable] = set()
        self._depth = 0
        self._rests_on = _NESTING

    def spend(self) -> None:
        self.budget -= 1
        if self.budget < 0:
            self.reads.add(Budget.STEPS)
            raise TooComplexError

    def ask(self, key: Hashable, compute: Callable[[K], T], subject: K, on_cycle: T) -> T:
        pending = self._pending
        if key in pending:
            known: tuple[T, int] = pending[key]
            self._rests_on = min(self._rests_on, known[1])
            return known[0]
        depth, outer, count = self._depth, self._rests_on, len(pending)
        budget = self.budget = self.budget - 1
        if budget < 0 or depth >= _NESTING or (self._hopeless and key in self._hopeless):
            self.reads.add(Budget.NESTING if depth >= _NESTING else Budget.STEPS)
            raise TooComplexError
        if not budget & 31:
            give_way()
        pending[key], self._depth, self._rests_on = (on_cycle, depth), depth + 1, _NESTING
        is_settled = True
        try:
            answer = compute(subject)
            if isinstance(answer, list) and len(answer) > _STEPS:
                self.reads.add(Budget.STEPS)
                raise TooComplexError
            is_settled = self._rests_on >= depth
        except TooComplexError:
            if budget - self.budget > _STEPS // 2 or (depth == 0 and self.budget >= 0):
                self._hopeless.add(key)
            raise
        finally:
            self._depth = depth
            if is_settled:
                while len(pending) > count:
                    pending.popitem()
                self._rests_on = outer
        if is_settled:
            self.answers[key] = answer
        else:
            pending[key] = answer, self._rests_on
            self._rests_on = min(outer, self._rests_on)
        return answer


_active: list[Inquiry] = []


_urgencies: list[Callable[[], bool]] = []


@contextmanager
def interruptible(is_urgent: Callable[[], bool]) -> Iterator[None]:
    """The analysis inside raises `Interruption` soon after `is_urgent` turns true."""
    _urgencies.append(is_urgent)
    try:
        yield
    finally:
        _urgencies.pop()


def give_way() -> None:
    if _urgencies and _urgencies[-1]():
        raise Interruption


def current() -> Inquiry:
    return _active[-1]


def note_read(dependency: Hashable) -> None:
    if _active:
        _active[-1].reads.add(dependency)


def inquire(program: Program, home: Module, level: int = 0) -> resumed:
    return resumed(Inquiry(program, home, level))


def assuming(run: Run) -> Inquiry:
    """A fresh inquiry into one run. What it reads counts for the outer one."""
    inquiry = Inquiry(run.outer.program, run.outer.home, run.outer.level)
    inquiry.run, inquiry.reads = run, run.outer.reads
    return inquiry


class resumed:  # noqa: N801
    """Questions inside the block go to this inquiry."""

    def __init__(self, inquiry: Inquiry) -> None:
        self.inquiry = inquiry

    def __enter__(self) -> Inquiry:
        _active.append(self.inquiry)
        return self.inquiry

    def __exit__(self, *_: object) -> None:
        _active.pop()


def as_ref(subject: Value | Ref) -> Ref:
    return subject if isinstance(subject, Ref) else Ref(subject)


class Fact(Protocol[T_co]):
    def __call__(self, subject: Value | Ref, /) -> T_co: ...


def fact(*, on_cycle: Any, in_any_run: bool = False) -> Callable[[Callable[[Ref], T]], Fact[T]]:
    """Memoises a question about a value. A question that needs its own answer, as in a loop, gets `on_cycle`.

    An answer that holds `in_any_run` is not worked out again under assumptions.
    """

    def decorate(compute: Callable[[Ref], T]) -> Fact[T]:
        @wraps(compute)
        def answer(subject: Value | Ref, /) -> T:
            ref = subject if type(subject) is Ref else _new_tuple(Ref, (subject, None))
            inquiry, key = _active[-1], (compute, ref)
            known: T = inquiry.answers.get(key, _MISSING)
            if known is _MISSING and in_any_run and inquiry.run:
                with resumed(inquiry.run.outer):
                    return answer(ref)
            return inquiry.ask(key, compute, ref, on_cycle) if known is _MISSING else known

        return answer

    return decorate


def remembered(*, on_cycle: Any, in_any_run: bool = False) -> Callable[[Callable[[K], T]], Callable[[K], T]]:
    """Like `fact`, for a question about anything else: a function, a class, a tuple of subjects."""

    def decorate(compute: Callable[[K], T]) -> Callable[[K], T]:
        @wraps(compute)
        def answer(subject: K, /) -> T:
            inquiry, key = _active[-1], (compute, subject)
            known: T = inquiry.answers.get(key, _MISSING)
            if known is _MISSING and in_any_run and inquiry.run:
                with resumed(inquiry.run.outer):
                    return answer(subject)
            return inquiry.ask(key, compute, subject, on_cycle) if known is _MISSING else known

        return answer

    return decorate


_MISSING: Any = object()
