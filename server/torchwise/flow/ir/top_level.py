"""A module's own code as a body whose statements are read one by one, so that an edit costs what it changes.

Reading a statement counts as reading those whose assignments and conditions reach it: when these change, it counts
as changed too. Every other way from one statement to another notes where it has led.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.body import Body
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import note_read
from torchwise.flow.ir.interpreter.script import Script
from torchwise.flow.ir.values import Attr, Binding, Call, Defined, Definition, Name, Read, Step, Store, Unparsed, Value
from torchwise.flow.ir.watched import WatchedList, WatchedRange
from torchwise.syntax.units import Unit
from torchwise.text.lines import common_length

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Class, Function

V = TypeVar("V", bound=Value)


class Renewed(NamedTuple):
    """Among changes: the values behind this key are new objects, though most mean what they did."""

    key: Hashable


class _Inputs(NamedTuple):
    """What a member takes from those before it. Each source is a member's key and a value's place in that member."""

    assignments: frozenset[tuple[str | None, tuple[Hashable, int] | None]]
    conditions: tuple[tuple[Hashable, int], ...]
    is_reached: bool


class TopLevel(Body):
    def __init__(self, code: Function) -> None:
        self._code = code
        self._script = Script(code)
        self._run(code.members or (), 0)

    @property
    def unwatched(self) -> Body:
        return self._script.body

    @property
    def imported_names(self) -> list[str]:
        self._read_all(None)
        return self.unwatched.imported_names

    def values_in(self, units: Sequence[Unit]) -> list[Value]:
        """Of consecutive statements."""
        first, last = self._indices[units[0]], self._indices[units[-1]]
        self._touch_members(first, last)
        return self.unwatched.values[self._script.starts[first] : self._script.starts[last + 1]]

    def reads_of(self, name: str) -> list[Name | Attr]:
        note_read((self._code, Attr, name))
        return self._named(Name, name, self.unwatched.reads_of(name))

    def attributes_named(self, name: str) -> list[Attr]:
        return self._named(Attr, name, self.unwatched.attributes_named(name))

    def near(self, value: Value) -> range:
        index, count, reach = self._index_of(value.order), len(self._keys), Budget.NEARBY.limit
        allows(Budget.NEARBY, max(index, count - 1 - index))
        first, last = max(index - reach, 0), min(index + reach, count - 1)
        self._touch_members(first, last)
        return range(self._script.starts[first], self._script.starts[last + 1])

    def calls_in(self, orders: range) -> list[Call]:
        self._touch(orders.start, max(orders.start, orders.stop - 1))
        return self.unwatched.calls_in(orders)

    def stores_in(self, orders: range) -> list[Store]:
        self._touch(orders.start, max(orders.start, orders.stop - 1))
        return self.unwatched.stores_in(orders)

    def bindings_of(self, name: str) -> list[Binding]:
        return self._named(Binding, name, self.unwatched.bindings_of(name))

    @property
    def unparsed(self) -> list[Unparsed]:
        note_read((self._code, Unparsed))
        self.touch(self.unwatched.unparsed)
        return self.unwatched.unparsed

    def touch(self, values: Iterable[Value]) -> None:
        note_read(self._code.key)
        for value in values:
            self._touch(value.order, value.order)

    def source_of(self, value: Value) -> tuple[Hashable, int]:
        """Stays the same while its statement does."""
        index = self._index_of(value.order)
        return self._keys[index], value.order - self._script.starts[index]

    def update(self, members: Sequence[Unit | Function | Class]) -> set[Hashable]:
        """Takes the module's new members, and returns the dependencies that changed."""
        old, code = self._script.members, self._code
        head = common_length(old, members)
        tail = common_length(old[head:][::-1], members[head:][::-1])
        old_inputs = {self._keys[index]: self._inputs(index) for index in range(len(old) - tail, len(old))}
        changed: set[Hashable] = set(self._keys[head : len(old) - tail])
        found_before, outline = self._searches_into(range(head, len(old) - tail)), self._outline()
        if len(old) == head + tail:  # whoever went from one neighbour to the other has passed the new place
            changed.update(self._keys[max(head - 1, 0) : head + 1] or [code.key])
        self._run(members, head)
        edited = range(head, len(members) - tail)
        # A search that found something in a replaced member has read that member.
        changed |= (
            (self._searches_into(edited) - found_before)
            | {Renewed(code.key)}
            | ({code.key} if outline != self._outline() else set())
        )
        affected = set[Hashable]()
        for index in range(head, len(members)):
            inputs = self._inputs(index)
            sources = [(source[0], path) for path, source in inputs.assignments if source]
            if index in edited or inputs != old_inputs[self._keys[index]]:
                changed.update((key, "reads", path) for key, path in sources)
            elif affected.isdisjoint(key for key, _ in (*sources, *inputs.conditions)):
                continue
            affected.add(self._keys[index])
        return changed | affected

    def _run(self, members: Sequence[Unit | Function | Class], unchanged: int) -> None:
        first = self._script.run(members, unchanged)
        code, body = self._code, self.unwatched
        # A definition's own key changes with its text, which does not concern the statement that binds its name.
        self._keys: list[Hashable] = [each if isinstance(each, Unit) else (code, each) for each in members]
        self._indices = {key: index for index, key in enumerate(self._keys)}
        if not isinstance(body.statements, WatchedList):
            body.statements = WatchedList(body.statements, self._read_all)
            for statement in list.__iter__(body.statements):
                statement.siblings = body.statements
        self._watch_links(first)
        vars(self).update(
            vars(body),
            values=WatchedRange(body.values, range(len(body.values)), self._touch),
            calls=WatchedList(body.calls, self._read_all),
            stores=WatchedList(body.stores, self._read_all),
            defined=WatchedList(body.defined, self._read_defined),
            rewrites=body.rewrites,
            is_generator=body.is_generator,
            final=_WatchedFinal(self),
        )

    def _watch_links(self, first: int) -> None:
        """Only a list that leads out of its statement, or may come to, is watched."""
        values, starts = self.unwatched.values, self._script.starts
        bounds = [*starts[first:], len(values)]
        for start, end in pairwise(bounds):
            for step in (each for each in values[start:end] if isinstance(each, Step)):
                if isinstance(step, Definition) and step.path:
                    step.reads = WatchedList(step.reads, partial(self._read_uses, step))
                if earlier := [each for each in step.before if each.order < start]:
                    step.before = WatchedList(step.before, partial(self._read_between, step))
                    for each in (each for each in earlier if not isinstance(each.after, WatchedList)):
                        each.after = WatchedList(each.after, partial(self._read_between, each))

    def _inputs(self, index: int) -> _Inputs:
        start, end = self._script.starts[index : index + 2]
        values = self.unwatched.values[start:end]
        reads = (each for each in values if isinstance(each, Read) and each.path)
        outside = {(read.path, each) for read in reads for each in read.definitions if not each or each.order < start}
        step = next((each for each in values if isinstance(each, Step)), None)
        return _Inputs(
            frozenset((path, self.source_of(each) if each else None) for path, each in outside),
            tuple(map(self.source_of, values[0].statement.guards)) if values else (),
            step is None or list.__len__(step.before) > 0,
        )

    def _searches_into(self, members: range) -> set[Hashable]:
        """The keys of the searches that find something in these members."""
        values = self.unwatched.values[self._script.starts[members.start] : self._script.starts[members.stop]]
        named = {(self._code, type(each), each.name) for each in values if isinstance(each, Name | Attr | Binding)}
        return {*named, *((self._code, type(each)) for each in values if isinstance(each, Defined | Unparsed))}

    def _outline(self) -> object:
        """What is rare at the top level, and so is not watched by itself."""
        body = self.unwatched
        rare = (*body.star_imports, *body.returns, *(loop for loops in body.rewrites.values() for loop in loops))
        return [*map(self.source_of, rare)], set(body.shared_names)

    def _named(self, form: type, name: str, found: list[V]) -> list[V]:
        note_read((self._code, form, name))
        self.touch(found)
        return found

    def _read_all(self, _: object) -> None:
        note_read(self._code)

    def _read_defined(self, found: list[Defined]) -> None:
        note_read((self._code, Defined))
        self.touch(list.__iter__(found))

    def _read_uses(self, definition: Definition, reads: list[Read]) -> None:
        note_read((self.source_of(definition)[0], "reads", definition.path))
        self.touch(list.__iter__(reads))

    def _read_between(self, step: Step, others: list[Step]) -> None:
        for other in list.__iter__(others):
            self._touch(step.order, other.order)

    def _touch(self, first: int, last: int) -> range:
        """Returns the orders in the statement of `last`."""
        if not self._keys:
            return range(0)
        ours, theirs = self._index_of(first), self._index_of(last)
        self._touch_members(min(ours, theirs), max(ours, theirs))
        return range(*self._script.starts[theirs : theirs + 2])

    def _touch_members(self, first: int, last: int) -> None:
        for key in self._keys[first : last + 1]:
            note_read(key)

    def _index_of(self, order: int) -> int:
        """The entry counts as part of the first member, and the exit as part of the last."""
        return max(0, min(bisect_right(self._script.starts, order), len(self._keys)) - 1)


class _WatchedFinal:
    """Which assignments last to the end depends on every statement."""

    def __init__(self, top: TopLevel) -> None:
        self._top = top

    def __getattr__(self, name: str) -> Any:
        self._top._read_all(None)
        return getattr(self._top.unwatched.final, name)
