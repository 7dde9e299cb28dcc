"""Searches the order of execution, through callees and out into callers: what happened last, what comes next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import libcst as cst

from torchwise.flow.control import conditions
from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, as_ref, current
from torchwise.flow.ir.values import Branch, Call, Loop, Step, Unparsed, Value
from torchwise.flow.resolve import assumptions, callers, calls, classes, constants, objects
from torchwise.flow.resolve.names import callee_name

_EXITS = frozenset({"exit", "quit", "sys.exit", "os._exit"})
_EXIT_NAMES = frozenset(name.rpartition(".")[2] for name in _EXITS)


@dataclass
class Found:
    """The outcome of following every path from a step, each until its first hit."""

    hits: list[Ref] = field(default_factory=list)
    #: Some path reaches the start or end of the program, or of the search's bounds, with no hit.
    reaches_end: bool = False
    #: Some path goes on in a caller that we cannot see, or runs through code that does not parse.
    reaches_unseen: bool = False
    #: Some path comes round to the starting step again, with no hit.
    comes_round: bool = False
    #: The statements that do not parse, at which a path was given up.
    unparsed: list[Ref] = field(default_factory=list)


def look_back(
    start: Value | Ref,
    is_hit: Callable[[Ref], bool],
    *,
    within: Loop | None = None,
    into_callers: bool = True,
    first_turn: bool = False,
    enters: Callable[[Ref], bool] | None = None,
) -> Found:
    """Finds the last steps before `start` that satisfy `is_hit`.

    `is_hit` sees each call, assignment, return and block, also inside the project's functions and methods that are
    called on the way, but not inside a Module's `forward`. It is asked of a call before the callee is entered. A
    search `within` a loop does not pass that loop's head, so it covers one turn. With `first_turn` it leaves the loops
    around `start` only by their entrance. `enters` spares it the calls whose callees cannot matter.
    """
    search = _Search(as_ref(start), is_hit, within, is_forward=False, into_callers=into_callers)
    search.first_turn, search.enters = first_turn, enters
    return search.run()


def look_ahead(
    start: Value | Ref,
    is_hit: Callable[[Ref], bool],
    *,
    within: Loop | None = None,
    into_callers: bool = True,
    enters: Callable[[Ref], bool] | None = None,
) -> Found:
    """Like `look_back`, for the first steps after `start`."""
    search = _Search(as_ref(start), is_hit, within, is_forward=True, into_callers=into_callers)
    search.enters = enters
    return search.run()


def step_of(value: Value) -> Step:
    """The value itself if it is a step, else the next step of its statement, else the last one before it."""
    values = value.function.body.values
    later = (each for each in value.statement.values if isinstance(each, Step) and each.order >= value.order)
    earlier = (each for each in reversed(values[: value.order]) if isinstance(each, Step))
    return next(later, None) or next(earlier)


class _Search:
    def __init__(
        self, start: Ref, is_hit: Callable[[Ref], bool], within: Loop | None, *, is_forward: bool, into_callers: bool
    ) -> None:
        self.start = start.at(step_of(start.value))
        self.is_hit = is_hit
        self.within = within
        self.is_forward = is_forward
        self.into_callers = into_callers and within is None
        self.first_turn = False
        self.enters: Callable[[Ref], bool] | None = None
        self.found = Found()
        self.passable: dict[Frame, bool] = {}
        self.left: set[Ref] = set()

    def run(self) -> Found:
        self._leave(self.start, 0)
        self.found.hits = list(dict.fromkeys(self.found.hits))
        return self.found

    def _leave(self, origin: Ref, height: int) -> None:
        """Searches on from a step, then from the calls of its function."""
        if origin in self.left:
            return
        self.left.add(origin)
        if not self._walk(origin, 0):
            return
        function, frame = origin.value.function, origin.frame
        if frame and frame.call and self.into_callers:
            self._leave(Ref(frame.call, frame.caller), height)
        elif function.is_module_level or not self.into_callers:
            self.found.reaches_end = True
        elif not allows(Budget.CALL_DEPTH, height + 1):
            self.found.reaches_unseen = True
        else:
            known = callers.callers(function)
            self.found.reaches_unseen |= not (known.frames and known.is_complete)
            for each in known.frames:
                assert each.call is not None
                self._leave(Ref(each.call, each.caller), height + 1)

    def _walk(self, origin: Ref, depth: int) -> bool:
        """Whether a path from `origin` leaves its function with no hit."""
        first = origin.value
        assert isinstance(first, Step)
        body = first.function.body
        boundary = body.exit if self.is_forward else body.entry
        # Until a path comes round to another turn, the conditions around `origin` hold for it too.
        pending = [(each, bool(first.guards())) for each in self._next(first, first)]
        seen, leaves = set(), False
        current().spend()
        while pending:
            step, is_same_turn = state = pending.pop()
            if state in seen:
                continue
            seen.add(state)
            ref = origin.at(step)
            if step is boundary:
                leaves = True
            elif self.within and depth == 0 and not self.within.holds(step):
                self.found.reaches_end = True
            elif not self._is_impossible(ref, first, is_same_turn) and self._passes(ref, depth):
                self.found.comes_round |= step is self.start.value and self.start.frame in (None, ref.frame)
                onward = self._next(step, first) if step is not first else ()
                pending += [(each, is_same_turn and not _turns(step, each, first)) for each in onward]
        return leaves

    def _next(self, step: Step, origin: Step) -> list[Step]:
        if self.first_turn and isinstance(step, Loop) and step.holds(origin):
            return [each for each in step.before if each.order < step.order]
        return list(step.after if self.is_forward else step.before)

    def _passes(self, ref: Ref, depth: int) -> bool:
        step = ref.value
        if isinstance(step, Unparsed):
            self.found.reaches_unseen = True
            self.found.unparsed.append(ref)
            return False
        if self.is_hit(ref):
            # The same helper may be entered again, on an earlier turn, under the conditions that hold at the start.
            if ref.frame and self.start.value.guards() and conditions.never_runs(ref, self.start):
                return False
            self.found.hits.append(ref)
            if run := current().run:
                assumptions.rules_out(run, ref)  # notes the conditions that the hit hangs on
            return False
        if isinstance(step, Call) and step.name in _EXIT_NAMES and callee_name(step) in _EXITS:
            self.found.reaches_end |= self.is_forward
            return False
        # A call that the search came out of is entered again: the next turn runs the rest of the callee too.
        if step is self.start.value or (self.enters and not self.enters(ref)):
            return True
        frames = (each for each in calls.helpers_called(ref) if not _is_for_sibling(each, self.start.value.function))
        verdicts = [self._passes_through(frame, depth + 1) for frame in frames]
        return any(verdicts) or not verdicts

    def _passes_through(self, frame: Frame, depth: int) -> bool:
        if frame not in self.passable:
            body = frame.function.body
            has_end = bool(body.exit.before)
            start = body.entry if self.is_forward else body.exit
            self.passable[frame] = self._walk(Ref(start, frame), depth) or not has_end
        return self.passable[frame]

    def _is_impossible(self, ref: Ref, origin: Step, is_same_turn: bool) -> bool:
        step, given = ref.value, ref.at(origin)
        for branch in ([step] if isinstance(step, Branch) else []) if self.is_forward else _branches(step):
            if (ref.frame or current().run) and constants.truth(ref.at(branch.test)) is (not branch.taken):
                return True
            if is_same_turn and conditions.takes(ref.at(branch), given) is False:
                return True
            if not is_same_turn and origin.guards() and conditions.never_takes(ref.at(branch), given):
                return True
        return False


def _turns(step: Step, following: Step, origin: Step) -> bool:
    """The path goes on into another turn of a loop around `origin`."""
    return isinstance(step, Loop) and step.holds(origin) and step.holds(following)


def _is_for_sibling(frame: Frame, start: Function) -> bool:
    """A base class calls a hook on `self`, and this is the override of another subclass than the one we came from."""
    owner, receiver = frame.function.owner, frame.call and frame.call.receiver
    if not (owner and start.owner and receiver and objects.is_self(receiver)):
        return False
    ours, theirs = classes.lineage(start.owner), classes.lineage(owner)
    is_apart = owner not in ours and start.owner not in theirs
    return is_apart and receiver.function.owner in ours and receiver.function.owner is not owner


def _branches(step: Value) -> list[Branch]:
    own = [step] if isinstance(step, Branch) else []
    passed = [guard for guard in step.statement.guards if isinstance(guard.statement.node, cst.If)]
    return own + list(dict.fromkeys([*(block for block in step.blocks() if isinstance(block, Branch)), *passed]))
