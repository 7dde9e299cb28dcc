"""What stands for a value while shapes are traced. Numbers, strings, None, tuples and slices stand for themselves."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchwise.spec.shapes.sizes import Size, fresh


class Some(enum.Enum):
    """A value of which only the kind is known."""

    NUMBER = "number"
    TEXT = "text"
    DEVICE = "device"
    MPS = "a device that may be Apple's GPU"


class Meaning(enum.Enum):
    """What True stands for in a mask."""

    KEEP = "keep"
    IGNORE = "ignore"

    @property
    def opposite(self) -> Meaning:
        return Meaning.IGNORE if self is Meaning.KEEP else Meaning.KEEP


class Unknown:
    """Anything. It has an identity, so that it gives the same symbol wherever it serves as a size."""

    __slots__ = ("_size", "label", "meaning", "members", "name")

    def __init__(self, name: str = "", size: Size | None = None, meaning: Meaning | None = None) -> None:
        self.name = name
        #: The last name that the program has given it.
        self.label = name.rpartition(".")[2]
        self._size = size
        self.meaning = meaning
        self.members: dict[object, Any] = {}

    @property
    def size(self) -> Size:
        if self._size is None:
            self._size = fresh(self.name)
        return self._size

    def member(self, key: object, spelling: str) -> Any:
        if key not in self.members:
            self.members[key] = Unknown(self.name and self.name + spelling)
            self.members[key].label = str(key)
        return self.members[key]

    def forget(self, key: object) -> None:
        self.members.pop(key, None)


@dataclass(eq=False, slots=True)
class Tensor:
    """A tensor or a NumPy array."""

    shape: tuple[Size, ...] = ()
    dtype: str | None = None
    #: Any number of unknown sizes may stand before `shape`.
    is_open: bool = False
    is_array: bool = False
    #: Its rank rests on the usual way to call a layer.
    is_presumed: bool = False
    #: A weight or buffer, which is converted with its Module.
    is_registered: bool = False
    #: The highest value that it holds, for labels and token ids.
    top: Size | None = None
    meaning: Meaning | None = None
    #: For what a recurrent layer gave: the axis that the layer took for the batch.
    batch_axis: int | None = None
    #: The very output of a batch-first recurrent layer, whose memory runs along time first.
    is_time_major: bool = False
    #: The tensor that was flattened to give its last size.
    merged: Tensor | None = None
    #: The places that gave it its shape and its dtype.
    origin: Any = None
    dtype_origin: Any = None
    #: NumPy hands a tensor back for a tensor, so what it makes of an unknown value may be no array after all.
    may_be_tensor: bool = False

    def shaped(self, shape: Iterable[Size], *, is_open: bool | None = None) -> Tensor:
        """Other values of the same dtype."""
        is_open = self.is_open if is_open is None else is_open
        return Tensor(tuple(shape), self.dtype, is_open, self.is_array, may_be_tensor=self.may_be_tensor)

    def arranged(self, shape: Iterable[Size], *, is_open: bool | None = None) -> Tensor:
        """The same values in another shape."""
        result = self.shaped(shape, is_open=is_open)
        result.top, result.meaning = self.top, self.meaning
        return result

    def typed(self, dtype: str | None) -> Tensor:
        """Other values in the same shape."""
        return Tensor(
            self.shape, dtype, self.is_open, self.is_array, merged=self.merged, may_be_tensor=self.may_be_tensor
        )

    def cast(self, dtype: str | None) -> Tensor:
        result = self.typed(dtype)
        result.top, result.meaning = self.top, self.meaning
        return result

    @property
    def rank(self) -> int | None:
        return None if self.is_open else len(self.shape)

    @property
    def is_surely_tensor(self) -> bool:
        """What only its methods showed to be a tensor has no dtype, and may be an array."""
        return not self.is_array and self.dtype is not None

    @property
    def text(self) -> str:
        sizes = ["…"] * self.is_open + [str(each) for each in self.shape]
        return f"({', '.join(sizes)}{',' * (self.rank == 1)})"


@dataclass(frozen=True)
class Dtype:
    name: str


@dataclass(frozen=True, eq=False)
class Many:
    """A sequence whose items are all like one."""

    item: Any
    length: Size | None = None


@dataclass(frozen=True, eq=False)
class Record:
    """An object of a library. Its methods are declared as `kind.name`."""

    kind: str
    held: Any = None


class Ranked(tuple[Tensor, Tensor]):
    """The `values` and `indices` that `max` and its kin return."""

    __slots__ = ()


@dataclass(frozen=True, eq=False)
class Layer:
    run: Callable[..., Any]
    weights: Mapping[str, tuple[Size, ...]] = field(default_factory=dict)
    #: Its input must have the dtype of its weights.
    is_strict: bool = False


def anything(dtype: str | None = None) -> Tensor:
    return Tensor((), dtype, is_open=True)
