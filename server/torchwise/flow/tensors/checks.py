"""What the program has looked at before it does something that could fail."""

from __future__ import annotations

from collections.abc import Container, Iterator

from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Name, Value
from torchwise.flow.resolve import calls

TYPE_TESTS = frozenset({"isinstance", "hasattr", "is_tensor", "type", "__class__"})


def is_checked(subject: Value | Ref, members: Container[str]) -> bool:
    """A condition that holds there asks for one of these functions or attributes."""
    return any(name in members for name in names_tested(subject))


def names_tested(subject: Value | Ref) -> Iterator[str]:
    """The last names in the conditions that hold at a value, and in the flags and helpers that these read."""
    for test, _ in conditions.known_at(subject):
        parts = list(test.value.walk())
        behind = [each.value for part in parts if isinstance(part, Name) for each in part.definitions if each]
        helpers = (frame for part in parts for frame in calls.helpers_called(test.at(part)))
        behind += (each.value for frame in helpers for each in calls.returned(frame))
        parts += (part for each in behind for part in each.walk())
        yield from filter(None, (getattr(part, "name", "") for part in parts))
