"""A type, with the expression that shows it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.resolve import classes
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import missing_parts
from torchwise.spec.tables.operations import LAYERS


class Stacked(NamedTuple):
    """What a DataLoader makes of one part of the samples."""

    sample: Slot
    loader: Ref


class Typed(NamedTuple):
    #: One of the names in `spec.pytorch.python_types`, or that of a library's class.
    name: str
    origin: Ref
    #: For an instance of one of the project's classes, and for such a class itself.
    cls: Class | None = None
    #: For a tuple or a batch: what each position holds.
    parts: tuple[Slot, ...] | None = None

    @property
    def family(self) -> str:
        """Its name, but one name for all Modules."""
        is_own = self.name == table.INSTANCE and self.cls is not None and classes.is_module_class(self.cls)
        return table.MODULE if is_own or self.name in LAYERS or missing_parts(self.name) else self.name


Slot = Typed | Stacked | Ref | None
#: One for each way in which a value is made, all of one type. None is unknown.
Types = tuple[Typed, ...] | None


def agreed(options: Iterable[Types]) -> Types:
    """Stops asking at the first that is unknown or differs."""
    found: dict[Typed, None] = {}
    for option in options:
        if option is None:
            return None
        for each in option:
            first = next(iter(found), each)
            if (each.name, each.cls) != (first.name, first.cls):
                return None
            if each is first or each.name != table.TENSOR:
                found[each] = None
    return tuple(found) if allows(Budget.ALTERNATIVES, len(found)) else None
