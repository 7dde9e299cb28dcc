"""How a change to an API is described: what went, when, and what to write instead."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from torchwise.spec.tables.operations import TABLE_VERSION

Version = tuple[int, int]
#: Pairs of a library and its version.
LibraryVersions = tuple[tuple[str, tuple[int, ...]], ...]

NEWEST_TORCH: Version = (int(TABLE_VERSION.split(".")[0]), int(TABLE_VERSION.split(".")[1]))


class TorchVersions(NamedTuple):
    """The releases that the code may run on. A finding must hold, and its fix must work, on all of them."""

    oldest: tuple[int, ...]
    newest: tuple[int, ...]
    #: Nothing says which torch is used.
    is_assumed: bool = False
    #: The oldest release of each library beside it, as far as anything says.
    libraries: LibraryVersions = ()


ASSUMED_TORCH = TorchVersions(NEWEST_TORCH, NEWEST_TORCH, is_assumed=True)


class Form(enum.Enum):
    NAME = enum.auto()  # the name itself is retired, and gone once it is removed
    CALL = enum.auto()  # the name stays, but calling it is retired
    ARGUMENT = enum.auto()  # passing `keyword` is retired
    OMISSION = enum.auto()  # leaving `keyword` out is retired
    SIGNATURE = enum.auto()  # passing `parameters` by position is retired


class Rewrite(NamedTuple):
    """A mechanical edit of a call. It is not offered for a call with arguments that it cannot carry over."""

    #: The new dotted name, if that changes.
    to: str = ""
    #: Arguments to add at either end.
    first: str = ""
    last: str = ""
    #: How many positional arguments keep their meaning. None for any number.
    positional: int | None = None
    #: The keywords that positional arguments must now be given by.
    named: tuple[str, ...] = ()
    #: The keywords that carry over, with their new names. None for all, unchanged.
    keywords: Mapping[str, str] | None = None
    #: The new call gives the same results as the old one.
    is_exact: bool = True
    #: Keywords that do not carry over.
    lacks: tuple[str, ...] = ()
    #: Names that work only with the old API. It is not offered in a project that holds one.
    companions: tuple[str, ...] = ()
    #: It makes an object of another class, so it is not offered in a project that tests for the old one.
    changes_class: bool = False
    #: What it makes cannot be pickled, so it is not offered in a project that saves a whole Module.
    breaks_pickling: bool = False
    #: The dtype that the old `autocast` defaults to. The new one takes that of an `autocast` around it.
    fixed_dtype: str = ""


class Repair(enum.Enum):
    """Edits that depend on the values of the arguments."""

    UNWRAP_VARIABLE = enum.auto()
    STATE_REDUCTION = enum.auto()
    NAME_WEIGHTS = enum.auto()
    DROP_ARGUMENT = enum.auto()
    NAME_SCALARS = enum.auto()
    LIST_ARGUMENTS = enum.auto()
    CALL_NEXT = enum.auto()
    RENAME_KEYWORD = enum.auto()


class ApiChange(NamedTuple):
    #: Dotted, or `Tensor.name` for a method.
    name: str
    #: Versions are those of `library`.
    deprecated: Version
    #: Completes a message, as in "use `torch.outer`".
    advice: str
    edits: tuple[Rewrite | Repair, ...] = ()
    removed: Version | None = None
    form: Form = Form.NAME
    keyword: str = ""
    position: int | None = None
    #: For a signature: the old order, in which a scalar ends in `=`. For weights and keywords: the new name.
    parameters: tuple[str, ...] = ()
    #: For a loss: how many positional arguments come before `size_average`.
    leading: int = 0
    #: torch also for torchvision, whose releases follow torch's one for one.
    library: str = "torch"

    @property
    def last_name(self) -> str:
        return self.name.rpartition(".")[2]

    def is_removed_in(self, version: tuple[int, ...]) -> bool:
        return self.removed is not None and version >= self.removed

    def release(self, version: Version) -> str:
        """`torch 2.4`, or the torchvision release that came with it."""
        major, minor = version
        if self.name.startswith("torchvision."):
            return f"torchvision 0.{minor + (1 if major == 1 else 15)}"
        return f"{self.library} {major}.{minor}"


def renamed(
    name: str, deprecated: Version, to: str, removed: Version | None = None, lacks: tuple[str, ...] = ()
) -> ApiChange:
    """The successor takes the same arguments and gives the same results."""
    is_class = removed is None and name.rpartition(".")[2][0].isupper()
    return ApiChange(name, deprecated, f"use `{to}`", (Rewrite(to, lacks=lacks, changes_class=is_class),), removed)
