"""What is known of each tensor and Module that a file assigns to a name."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.engine.checker import Checker
from torchwise.engine.explanations import code_in
from torchwise.explain.assignments import Held, bindings_in, held_by
from torchwise.flow.ir.inquiry import inquire
from torchwise.flow.ir.source_files import Module
from torchwise.text.document import Span


class KnownValue(NamedTuple):
    name: str
    span: Span
    held: Held


def known_values(checker: Checker, module: Module) -> list[KnownValue]:
    with inquire(checker.program, module):
        values, machine = code_in(module, list(module.units.items()))
        found = ((each, held_by(each, machine)) for each in bindings_in(values))
        known = [KnownValue(binding.name, binding.place.span, held) for binding, held in found if held]
    return sorted(known, key=lambda each: each.span)
