"""The ways in which a declared operation can end without a result."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from torchwise.spec.shapes.abstract import Tensor


class UnsureError(Exception):
    """Too little is known of the arguments."""


class Flaw(enum.Enum):
    SHAPE = enum.auto()
    FIXED_BATCH = enum.auto()
    DTYPE = enum.auto()
    INDEX = enum.auto()
    OVERFLOW = enum.auto()
    SCRAMBLED = enum.auto()
    OVER_BATCH = enum.auto()
    BATCH_FIRST = enum.auto()
    MASK = enum.auto()
    LOSS_BROADCAST = enum.auto()
    TARGET_DTYPE = enum.auto()
    ZERO_DIM = enum.auto()
    ITEM = enum.auto()
    VIEW = enum.auto()
    BACKWARD = enum.auto()
    #: One value for each channel, which batch normalisation refuses in training mode only.
    LONE_SAMPLE = enum.auto()
    #: An argument of a type, or a setting of a value, that is refused.
    CALL = enum.auto()
    ATTRIBUTE = enum.auto()


class Setting(NamedTuple):
    """An argument of the failing call or, for a layer, of its constructor, and what it should be."""

    position: int | None
    keyword: str
    text: str


@dataclass(eq=False)
class MisfitError(Exception):
    flaw: Flaw
    #: Completes a sentence whose subject is the operation.
    text: str
    culprit: Tensor | None = None
    other: Tensor | None = None
    is_presumed: bool = False
    #: A call of a method that would make the culprit fit, such as `.long()`.
    conversion: str | None = None
    setting: Setting | None = None
