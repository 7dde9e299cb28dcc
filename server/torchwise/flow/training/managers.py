"""The objects of frameworks that run the backward pass of a hand-written loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.models import wrappings
from torchwise.flow.resolve import library_objects
from torchwise.flow.resolve.names import is_mentioned
from torchwise.spec.frameworks import RUNNERS
from torchwise.spec.library import Runner


class Manager(NamedTuple):
    at: Ref
    runner: Runner


def is_possible() -> bool:
    """The project names one of their classes."""
    return any(is_mentioned(name.rpartition(".")[2]) for name in RUNNERS)


def managers_of(optimizer: Ref) -> Iterator[Manager]:
    """Those that have prepared an optimizer."""
    for preparation in wrappings.preparations(optimizer):
        receiver = getattr(preparation.value, "receiver", None)
        if receiver and (runner := RUNNERS.get(library_objects.library_class(preparation.at(receiver)))):
            yield Manager(preparation.at(receiver), runner)
