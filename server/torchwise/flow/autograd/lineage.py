"""What a value is computed from, with or without a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Element, Part
from torchwise.flow.resolve import calls, objects, sources
from torchwise.spec.pytorch.autograd import METADATA, READ_ONLY_FORM


def lineage(starts: Iterable[Ref]) -> Iterator[Ref]:
    """Nearest first, through names, operations and helpers. It enters no Module, and searches for no caller."""
    pending = list(starts)
    seen = set(pending)
    for ref in pending:
        yield ref
        fresh = [each for each in dict.fromkeys(_earlier(ref)) if each not in seen]
        seen.update(fresh)
        pending += fresh


def _earlier(ref: Ref) -> Iterator[Ref]:
    value = ref.value
    if sources.is_open_parameter(ref) or (isinstance(value, Attr | Call) and value.name in METADATA | READ_ONLY_FORM):
        return
    if isinstance(value, Call):
        if frames := calls.helpers_called(ref):
            yield from (each for frame in frames for each in calls.returned(frame))
        else:
            yield from map(ref.at, value.arguments)
            yield from [ref.at(value.receiver)] if value.receiver and not objects.is_self(value.receiver) else ()
        return
    yield from sources.upstream(ref)
    yield from map(ref.at, [value.base] if isinstance(value, Part | Element) else value.children())
