"""The state of one trace: its objects, its doubts, and what it has found."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import TooComplexError, give_way, note_read
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Binding, Value
from torchwise.flow.tensors.tracing import joining
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Listing, Moment, Mutable, Scope, Table
from torchwise.spec.shapes.abstract import Many, Tensor, Unknown
from torchwise.spec.shapes.faults import MisfitError

#: The moments of other files' top-level code, and of a function that is traced by itself.
BEFORE_ALL, AFTER_ALL = -1, 1 << 60


class Doubt(enum.IntEnum):
    """Why code may not run, and what that means for a fault in it."""

    #: A loop of unknown length: the fault stands.
    TURNS = 0
    #: A flag: the fault is presumed.
    FLAG = 1
    #: A test of the data, or a `try`: the fault may be just what that keeps away.
    DATA = 2


@dataclass(frozen=True)
class Fault:
    misfit: MisfitError
    #: The calls that lead to it, outermost first, and last the value that fails.
    sites: Sequence[Value]
    layer: Instance | None
    #: The expression that gives the culprit, if the failing call has it among its own.
    operand: Value | None
    is_presumed: bool


class Running(NamedTuple):
    """A top-level statement."""

    module: Module
    order: int
    scope: Scope


class Machine:
    def __init__(self, home: Module) -> None:
        self.home = home
        self.budget = Budget.TRACED
        self.steps = 0
        self.epoch = AFTER_ALL
        self.doubts: list[tuple[Moment, Doubt]] = []
        self.sites: list[Value] = []
        #: The call of the container whose layers are running, and what it was given.
        self.handed: tuple[Value, Arguments] | None = None
        self.functions: list[Function] = []
        self.running: list[Running] = []
        self.faults: list[Fault] = []
        #: "", or the dtype that autocast lowers to, or `FLOATING`.
        self.autocast = ""
        #: The supposed instance that is being constructed.
        self.supposing: Instance | None = None
        self.memory: dict[Hashable, Any] = {}
        #: What each name was seen to hold, if anyone wants to know.
        self.seen: dict[Value, Any] | None = None
        #: Each with the assignment that names it first.
        self.sequentials: dict[Binding, Instance] = {}
        self.entered: set[Function] = set()
        #: Functions that an earlier run has been through. Later runs add nothing to what is seen in them.
        self.settled: set[Function] = set()
        #: Callables that we have lost sight of, so that they may be called with anything.
        self.lost: list[Any] = []
        self.reads: list[tuple[Mutable, object]] = []
        self.changes: list[tuple[Mutable, object]] = []
        self._count = 0

    @property
    def now(self) -> Moment:
        self._count += 1
        return self.epoch, self._count

    @property
    def has_time(self) -> bool:
        if self.steps <= 0:
            note_read(self.budget)
        return self.steps > 0

    def spend(self) -> None:
        """Once the steps are used up, no call is entered. What is running may go on for as long again."""
        self.steps -= 1
        if not self.steps & 127:
            give_way()
            if self.steps < -self.budget.limit:
                note_read(self.budget)
                raise TooComplexError

    def doubt(self, doubt: Doubt) -> None:
        """In a called method, a flag may be what keeps this caller's data away. Its own trace finds its faults."""
        self.doubts.append((self.now, Doubt.DATA if doubt is Doubt.FLAG and self._is_in_method() else doubt))

    @contextmanager
    def apart(self, epoch: int) -> Iterator[list[Fault]]:
        """For code that ran before what is being traced. Gives the list of its own faults."""
        kept = self.epoch, self.doubts, self.sites, self.functions, self.faults, self.autocast, self.supposing
        self.epoch, self.doubts, self.sites, self.functions, self.faults = epoch, [], [], [], []
        self.autocast, self.supposing = "", None
        try:
            yield self.faults
        finally:
            self.epoch, self.doubts, self.sites, self.functions, self.faults, self.autocast, self.supposing = kept

    def report(self, misfit: MisfitError, site: Value, layer: Instance | None, operand: Value | None) -> None:
        doubt = max((each for _, each in self.doubts), default=Doubt.TURNS)
        # A layer's own setting is wrong with or without a batch.
        rests_on_rank = not (layer and misfit.setting) and any(
            each and each.is_presumed for each in (misfit.culprit, misfit.other)
        )
        if doubt < Doubt.DATA:
            is_presumed = misfit.is_presumed or doubt is Doubt.FLAG or rests_on_rank
            self.faults.append(Fault(misfit, (*self.sites, site), layer, operand, is_presumed))

    def see(self, value: Value, held: Any) -> None:
        if self.seen is not None and value.function.module is self.home and value.function not in self.settled:
            held = replace(held) if isinstance(held, Tensor) else held
            self.seen[value] = joining.in_every_run(self.seen[value], held) if value in self.seen else held

    def state(self, holder: Mutable) -> dict[Any, Any]:
        versions = holder.versions
        if versions[-1][0] <= self.epoch:
            return versions[-1][1]
        return next((state for epoch, state in reversed(versions) if epoch <= self.epoch), versions[0][1])

    def get(self, holder: Mutable, key: object, default: Any = None) -> Any:
        if self.doubts:
            self.reads.append((holder, key))
        return self.state(holder).get(key, default)

    def is_unsure_of(self, holder: Mutable) -> bool:
        """The code that is being traced may not run, once the object exists."""
        return bool(self.doubts) and self.doubts[-1][0] > holder.born

    def put(self, holder: Mutable, key: object, value: Any) -> None:
        state = self._writable(holder)
        if not self.is_unsure_of(holder):
            holder.optional.discard(key)
        elif key in state:
            value = joining.join(self, state[key], value)
        else:
            holder.optional.add(key)
        if self.doubts and not (key in state and joining.covers(self, state[key], value)):
            self.changes.append((holder, key))
        state[key] = value

    def remove(self, holder: Mutable, key: object) -> None:
        if self.is_unsure_of(holder):
            holder.optional.add(key)
        else:
            self._writable(holder).pop(key)

    def forget(self, holder: Mutable) -> None:
        """Code that we do not follow may have changed it in any way."""
        state = self._writable(holder)
        for key, held in state.items():
            self.lose(held)
            self.changes.append((holder, key))
            state[key] = Many(Unknown()) if key is Key.ITEMS else Unknown()
        holder.optional.update(state)
        state[Key.OPEN] = True

    def lose(self, held: Any) -> None:
        if self.seen is not None:
            self.lost.append(held)

    def listing(self, items: Sequence[Any] | Many) -> Listing:
        return Listing(self.now, {Key.ITEMS: items if isinstance(items, Many) else tuple(items)})

    def table(self, entries: dict[Any, Any], *, is_open: bool = False) -> Table:
        return Table(self.now, entries | ({Key.OPEN: True} if is_open else {}))

    def entries(self, table: Mutable) -> dict[Any, Any] | None:
        """None unless all are known."""
        state = self.state(table)
        if Key.OPEN in state or table.optional:
            return None
        return {key: self.get(table, key) for key in state if not isinstance(key, Key)}

    def _is_in_method(self) -> bool:
        return bool(self.sites and self.functions and self.functions[-1].owner)

    def _writable(self, holder: Mutable) -> dict[Any, Any]:
        versions = holder.versions
        at = max(sum(epoch <= self.epoch for epoch, _ in versions) - 1, 0)
        if versions[at][0] < self.epoch:
            versions.insert(at := at + 1, (self.epoch, dict(versions[at - 1][1])))
        return versions[at][1]
