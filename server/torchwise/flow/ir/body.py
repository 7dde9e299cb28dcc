"""The result of interpreting one function, class body or module."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar

from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Collection,
    Defined,
    Definition,
    Imported,
    Item,
    Loop,
    Name,
    Op,
    Param,
    Return,
    Statement,
    Step,
    Store,
    Unparsed,
    Value,
)

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Function

S = TypeVar("S", bound=Step)
Environment = dict[str, tuple[Definition | None, ...]]


@dataclass(eq=False)
class Body:
    #: Every value and step, indexed by `order`.
    values: list[Value] = field(default_factory=list)
    #: The outermost statements.
    statements: list[Statement] = field(default_factory=list)
    params: list[Param] = field(default_factory=list)
    decorators: list[Value] = field(default_factory=list)
    bases: list[Value] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    returns: list[Return] = field(default_factory=list)
    star_imports: list[Imported] = field(default_factory=list)
    #: Names declared `global` or `nonlocal`.
    shared_names: set[str] = field(default_factory=set)
    #: The assignments that can reach the end.
    final: Environment = field(default_factory=dict)
    entry: Step = field(default_factory=Step)
    exit: Step = field(default_factory=Step)
    #: The function does not parse, so nothing is known of it.
    is_broken: bool = False

    @cached_property
    def is_generator(self) -> bool:
        return any(step.is_yield for step in self.returns)

    @cached_property
    def defined(self) -> list[Defined]:
        return [value for value in self.values if isinstance(value, Defined)]

    @cached_property
    def unparsed(self) -> list[Unparsed]:
        return [value for value in self.values if isinstance(value, Unparsed)]

    @cached_property
    def imported_names(self) -> list[str]:
        """The names that only imports assign."""
        return [
            name for name, found in self._bindings.items() if all(isinstance(each.value, Imported) for each in found)
        ]

    @cached_property
    def methods(self) -> list[Function]:
        targets = (each.target for each in self.defined)
        return [target for target in targets if getattr(target, "owner", None)]  # type: ignore[misc]

    def reads_of(self, name: str) -> list[Name | Attr]:
        """Each `name` and `something.name` in the text."""
        return self._reads.get(name, [])

    def attributes_named(self, name: str) -> list[Attr]:
        return [each for each in self._reads.get(name, ()) if isinstance(each, Attr)]

    def near(self, value: Value) -> range:
        """The orders of what stands beside a value: all of a function, or the statements around it in a script."""
        return range(len(self.values))

    def calls_in(self, orders: range) -> list[Call]:
        return _within(self.calls, orders)

    def stores_in(self, orders: range) -> list[Store]:
        return _within(self.stores, orders)

    def calls_near(self, value: Value) -> list[Call]:
        return self.calls_in(self.near(value))

    def bindings_of(self, name: str) -> list[Binding]:
        return self._bindings.get(name, [])

    @cached_property
    def _reads(self) -> dict[str, list[Name | Attr]]:
        reads: dict[str, list[Name | Attr]] = {}
        for value in self.values:
            if isinstance(value, Name | Attr):
                reads.setdefault(value.name, []).append(value)
        return reads

    @cached_property
    def _bindings(self) -> dict[str, list[Binding]]:
        bindings: dict[str, list[Binding]] = {}
        for value in self.values:
            if isinstance(value, Binding):
                bindings.setdefault(value.name, []).append(value)
        return bindings

    @cached_property
    def rewrites(self) -> Mapping[str | None, Sequence[Loop]]:
        """For each name, the loops such as `for key, item in name.items(): name[key] = convert(item)`."""
        found: dict[str | None, list[Loop]] = {}
        for store in self.stores:
            if isinstance(store.target, Item) and store.path is None and isinstance(holder := store.target.base, Name):
                for loop in store.loops()[:1]:
                    listed = loop.iterable
                    if isinstance(listed, Call) and listed.name in ("items", "keys"):
                        listed = listed.receiver
                    elif _is_list(holder):
                        listed = _indexed_by(loop) or listed
                    if isinstance(listed, Name) and listed.name == holder.name:
                        found.setdefault(holder.name, []).append(loop)
        return found


def _indexed_by(loop: Loop) -> Value | None:
    """`items`, for a loop over `range(len(items))` or `enumerate(items)`."""
    listed = loop.iterable
    for name in ("range", "len") if getattr(listed, "name", "") == "range" else ("enumerate",):
        listed = listed.args[0] if isinstance(listed, Call) and listed.name == name and len(listed.args) == 1 else None
    return listed


def _is_list(holder: Name) -> bool:
    """As opposed to a tensor, whose kind, shape and device outlast the writing of its rows."""
    made = [each.value if each else None for each in holder.definitions]
    parts = (each.operands[0] if isinstance(each, Op) else each for each in made)
    return all(isinstance(each, Collection) or (isinstance(each, Call) and each.name == "list") for each in parts)


def _within(steps: list[S], orders: range) -> list[S]:
    start, end = (bisect_left(steps, each, key=attrgetter("order")) for each in (orders.start, orders.stop))
    return steps[start:end]
