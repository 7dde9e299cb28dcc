"""One place where a value may be, and how we know."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.inquiry import Ref


class Where(enum.Enum):
    CPU = "CPU"
    NAMED = "named"  # `subject` is the device expression, or the `.cuda()` call
    FOLLOWS = "follows"  # wherever `subject` is: a parameter, `self`, or an entry of a parameter
    UNKNOWN = "unknown"


class Gpu(enum.IntEnum):
    NO = 0
    UNKNOWN = 1
    POSSIBLE = 2  # the program asks for a GPU on some machine, or under some option
    CERTAIN = 3


class Device(NamedTuple):
    where: Where
    #: The expression that made the value there, or moved it there.
    origin: Ref | None = None
    subject: Ref | None = None
    gpu: Gpu = Gpu.UNKNOWN
    #: On the CPU only because nothing has asked for another device.
    is_default: bool = False
    certainty: Certainty = Certainty.PROVEN
    #: It may have no dimensions, and such a CPU tensor mixes with any device.
    may_be_scalar: bool = False
    #: The assignment that keeps it in a plain attribute of a Module, where `.to()` does not reach.
    held_by: Ref | None = None
    #: A DataParallel or its kin, which takes its inputs from any device.
    moves_inputs: bool = False

    @property
    def is_cpu(self) -> bool:
        return self.where is Where.CPU

    @property
    def is_elsewhere(self) -> bool:
        """It is known to lie on a device that need not be the CPU."""
        return self.where in (Where.NAMED, Where.FOLLOWS)


#: The alternatives, over all paths. Empty for what has no device, such as a number.
Devices = tuple[Device, ...]

UNKNOWN: Devices = (Device(Where.UNKNOWN),)


def on_cpu(origin: Ref, *, is_default: bool = False, may_be_scalar: bool = False) -> Devices:
    return (Device(Where.CPU, origin, gpu=Gpu.NO, is_default=is_default, may_be_scalar=may_be_scalar),)


def named(origin: Ref, subject: Ref, gpu: Gpu) -> Devices:
    return (Device(Where.NAMED, origin, subject, gpu),)


def following(subject: Ref) -> Devices:
    return (Device(Where.FOLLOWS, subject, subject),)


def presumed(found: Iterable[Device]) -> Devices:
    return tuple(each._replace(certainty=Certainty.PRESUMED) for each in found)


def union(parts: Iterable[Devices]) -> Devices:
    """Of many alternatives that agree a few stand for all, so that one that differs is never lost."""
    found = tuple(dict.fromkeys(each for part in parts for each in part))
    if len(found) <= Budget.ALTERNATIVES.limit:
        return found
    alike: dict[Hashable, list[Device]] = {}
    for each in found:
        alike.setdefault(each._replace(origin=None, subject=None, held_by=None), []).append(each)
    return tuple(each for group in alike.values() for each in first(Budget.ALTERNATIVES, group))


def has_cpu(found: Devices) -> bool:
    return any(each.is_cpu for each in found)


def all_cpu(found: Devices) -> bool:
    return bool(found) and all(each.is_cpu for each in found)


def off_cpu(found: Devices) -> Devices:
    """The known alternatives of a value that no path leaves on the CPU."""
    return () if has_cpu(found) else tuple(each for each in found if each.is_elsewhere)


def without_cpu(found: Devices) -> Devices:
    return tuple(each for each in found if not each.is_cpu) or UNKNOWN
