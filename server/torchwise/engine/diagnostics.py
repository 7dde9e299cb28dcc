"""The engine's answers, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchwise.fixes.fix import Safety
from torchwise.rules.rule import Severity
from torchwise.text.document import Document, Edit, Span

__all__ = ["Diagnostic", "Location", "Note", "Repair", "Safety", "Severity"]


class Location(NamedTuple):
    document: Document
    span: Span


class Note(NamedTuple):
    location: Location
    message: str
    #: The fault needs this place to run.
    is_witness: bool = False


class Repair(NamedTuple):
    kind: str
    title: str
    safety: Safety
    edits: Sequence[Edit]
    #: Edits that add an import, which other repairs may ask for too.
    imports: Sequence[Edit] = ()


class Diagnostic(NamedTuple):
    rule: str
    severity: Severity
    message: str
    location: Location
    related: Sequence[Note] = ()
    repairs: Sequence[Repair] = ()
