"""Interprets a module's own code, and after an edit goes on from a point shortly before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from torchwise.flow.ir.interpreter.scopes import finish, run_member
from torchwise.flow.ir.interpreter.state import Point, State
from torchwise.flow.ir.values import Branch, Read
from torchwise.syntax.units import NO_NODE, Unit

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Class, Function

#: A stop copies every variable, so there is one for this many statements.
_BETWEEN_STOPS = 16
_LISTS = ("values", "statements", "calls", "stores", "returns", "star_imports")


class _Stop(NamedTuple):
    point: Point
    guards: tuple[Branch, ...]
    exits: list[Point]
    shared_names: set[str]
    lengths: dict[str, int]


class Script:
    def __init__(self, code: Function) -> None:
        self._state = State(code, code.unit, NO_NODE)
        self._stops: list[_Stop] = []
        self.body = self._state.body
        self.members: Sequence[Unit | Function | Class] = ()
        #: The order of each member's first value, then that of the exit.
        self.starts: list[int] = []

    def run(self, members: Sequence[Unit | Function | Class], unchanged: int) -> int:
        """Takes members whose first `unchanged` are as before. Returns the index of the first that it ran."""
        state = self._state
        first = self._rewind(min(unchanged // _BETWEEN_STOPS, len(self._stops) - 1)) if self._stops else 0
        self.members = members
        for index in range(first, len(members) + 1):
            if index % _BETWEEN_STOPS == 0:
                lengths = {name: len(getattr(self.body, name)) for name in _LISTS}
                stop = _Stop(state.snapshot(), state.guards, list(state.exits), set(self.body.shared_names), lengths)
                self._stops.append(stop)
            self.starts.append(len(self.body.values))
            if index < len(members):
                run_member(state, members[index])
        finish(state)
        return first

    def _rewind(self, index: int) -> int:
        state, stop = self._state, self._stops[index]
        end = stop.lengths["values"]
        dropped = (each for each in self.body.values[end:] if isinstance(each, Read))
        for definition in {each for read in dropped for each in read.definitions if each and each.order < end}:
            definition.reads[:] = [each for each in list.__iter__(definition.reads) if each.order < end]
        for step in (step for point in (stop.point, *stop.exits) for step in point.frontier):
            step.after[:] = [each for each in list.__iter__(step.after) if each.order < end]
        kept = {name: getattr(self.body, name)[:length] for name, length in stop.lengths.items()}
        statements = self.body.statements  # each of them holds this very list as its siblings
        statements[:] = kept.pop("statements")
        self.body = state.body = replace(self.body, **kept, shared_names=set(stop.shared_names))
        state.statement.values[:] = [each for each in state.statement.values if each.order < end]
        state.environment, state.frontier = stop.point.environment.copy(), list(stop.point.frontier)
        state.guards, state.exits = stop.guards, list(stop.exits)
        del self._stops[index:], self.starts[index * _BETWEEN_STOPS :]
        return index * _BETWEEN_STOPS
