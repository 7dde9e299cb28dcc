"""Lists that tell when they are looked at. They stand where one statement of a script leads to others."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


class WatchedList(list[T]):
    """Only reading is watched, so the interpreter can go on adding to it."""

    __slots__ = ("on_read",)

    def __init__(self, items: Sequence[T], on_read: Callable[[list[T]], None]) -> None:
        super().__init__(list.__iter__(items) if isinstance(items, list) else items)
        self.on_read = on_read


def _watch(name: str) -> None:
    plain = getattr(list, name)

    def watched(self: WatchedList[Any], *arguments: Any) -> Any:
        self.on_read(self)
        return plain(self, *arguments)

    setattr(WatchedList, name, watched)


for _name in (
    "__iter__",
    "__reversed__",
    "__getitem__",
    "__len__",
    "__contains__",
    "__add__",
    "__eq__",
    "index",
    "copy",
):
    _watch(_name)


class WatchedRange(Sequence[T]):
    """A stretch of a long list. A search that ends early has read only as far as it came."""

    def __init__(self, items: list[T], indices: range, touch: Callable[[int, int], range]) -> None:
        self._items = items
        self._indices = indices
        #: Notes all from one index to another as read, and returns the stretch that this covers.
        self._touch = touch

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        if isinstance(index, slice):
            return WatchedRange(self._items, self._indices[index], self._touch)
        self._touch(self._indices[index], self._indices[index])
        return self._items[self._indices[index]]

    def __iter__(self) -> Iterator[T]:
        covered, last = range(0), self._indices.start
        for index in self._indices:
            if index not in covered:
                covered = self._touch(last, index)
            yield self._items[last := index]

    def __reversed__(self) -> Iterator[T]:
        return iter(self[::-1])
