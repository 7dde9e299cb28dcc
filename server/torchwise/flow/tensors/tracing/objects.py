"""The abstract values that have to do with the program's own code, and those that can change."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.values import Value
from torchwise.spec.shapes.abstract import Unknown

#: The top-level statement that is running, and a count that only rises.
Moment = tuple[int, int]


class Key(enum.Enum):
    """What an object holds beside its attributes or entries."""

    #: A tuple, or `Many`.
    ITEMS = enum.auto()
    #: Of a container's children, in the order of `ITEMS`.
    NAMES = enum.auto()
    LAYER = enum.auto()
    DTYPE = enum.auto()
    LENGTH = enum.auto()
    #: It may hold more than we have seen.
    OPEN = enum.auto()


class Mutable:
    """Top-level statements are traced when they are needed, and so out of order. Each sees the state of its time."""

    def __init__(self, born: Moment, state: dict[Any, Any]) -> None:
        self.born = born
        self.versions = [(born[0], state)]
        #: The keys that it has on some paths only.
        self.optional: set[object] = set()


class Listing(Mutable):
    pass


class Table(Mutable):
    #: A loader has collated it, so it has just the keys of a sample.
    is_batch = False


class Instance(Mutable):
    def __init__(self, born: Moment, cls: Class | None, base: str, made_at: Value | None) -> None:
        super().__init__(born, {})
        self.cls = cls
        #: The library's class that it is, or inherits from.
        self.base = base
        self.made_at = made_at
        self.is_module = False
        #: It stands for any instance, for a method whose callers we do not follow.
        self.is_supposed = False
        #: The attributes of a supposed instance that have been looked at or assigned. None until it is constructed.
        self.settled: set[str] | None = None
        self.constructors: set[Function] = set()
        self.unseen = Unknown("self")
        #: What it was first given, and what it returned.
        self.example: tuple[Any, Any] | None = None

    @property
    def name(self) -> str:
        return self.cls.name if self.cls else self.base.rpartition(".")[2]


class Doubtful(Unknown):
    """The outcome of a test of the data, which a better analysis might have decided."""

    __slots__ = ()


@dataclass(frozen=True)
class Library:
    dotted: str


@dataclass(eq=False)
class Scope:
    function: Function
    parent: Scope | None = None
    names: dict[str, Any] = field(default_factory=dict)
    is_live: bool = True
    returned: list[Any] = field(default_factory=list)
    yielded: list[Any] = field(default_factory=list)
    #: For each open loop, the names at each `break` and at each `continue`.
    jumps: list[tuple[list[dict[str, Any]], list[dict[str, Any]]]] = field(default_factory=list)
    receiver: Any = None


@dataclass(frozen=True, eq=False)
class Sometimes:
    """A top-level statement has assigned this on some paths only."""

    value: Any


@dataclass(frozen=True)
class Closure:
    function: Function
    scope: Scope | None = None


@dataclass(frozen=True, eq=False)
class Bound:
    """A callable with its first arguments: a method, or a partial."""

    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Method:
    """A method that none of the project's classes defines."""

    receiver: Any
    name: str


@dataclass(frozen=True, eq=False)
class Super:
    receiver: Instance
    after: Class


@dataclass(frozen=True, eq=False)
class Loader:
    settings: dict[str, Any]


@dataclass
class Arguments:
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: Unpacking may add others.
    has_more_args: bool = False
    has_more_kwargs: bool = False

    @property
    def is_exact(self) -> bool:
        return not (self.has_more_args or self.has_more_kwargs)

    @property
    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def get(self, position: int | None, keyword: str = "", default: Any = None) -> Any:
        if position is not None and position < len(self.args):
            return self.args[position]
        return self.kwargs.get(keyword, default if self.is_exact else Unknown())

    def after(self, *first: Any) -> Arguments:
        return Arguments([*first, *self.args], self.kwargs, self.has_more_args, self.has_more_kwargs)
