"""Hovers and inlay hints for a position in a file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from torchwise.engine.catalogue import catalogue
from torchwise.engine.checker import Checker
from torchwise.engine.diagnostics import Location
from torchwise.explain import hints
from torchwise.explain.assignments import bindings_in, shape_hint
from torchwise.explain.hover import explain_value, explain_word
from torchwise.fixes.expressions import name_place
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import TooComplexError, inquire
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Call, Defined, Value
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.runs import observe
from torchwise.syntax.units import Place, Unit
from torchwise.text.document import Span


class Hover(NamedTuple):
    location: Location
    #: Markdown, with a location wherever a link to a line belongs.
    parts: Sequence[str | Location]


class InlayHint(NamedTuple):
    #: The hint follows this.
    location: Location
    label: str
    tooltip: str


def hover_at(checker: Checker, module: Module, where: Span) -> Hover | None:
    lines = module.document.lines(where.cell)
    row = lines.row(where.start)
    line, column = lines.line(row), where.start - lines.starts[row]
    is_directive = "torchwise:" in line[:column]
    words = re.finditer(r"[\w-]+" if is_directive else r"\w+", line)
    word = next((each for each in words if each.start() <= column < each.end()), None)
    if word is None:
        return None
    span = Span(where.cell, *(lines.starts[row] + offset for offset in word.span()))
    location = Location(module.document, span)
    if is_directive:
        return Hover(location, [catalogue()[word[0]].markdown]) if word[0] in catalogue() else None
    with inquire(checker.program, module), suppress(TooComplexError):
        value = _value_at(module, span, word[0])
        if text := explain_word(word[0]) or (explain_value(value) if value else None):
            return Hover(location, [checker.location(part) if isinstance(part, Place) else part for part in text])
    return None


def inlay_hints(checker: Checker, module: Module, where: Span) -> Iterator[InlayHint]:
    found: list[tuple[Place, str, str]] = []
    with inquire(checker.program, module):
        values, machine = code_in(module, list(_units_in(module, where)))
        found += filter(None, (shape_hint(each, machine) for each in bindings_in(values)))
        calls = (each for each in values if isinstance(each, Call) and each.name in hints.TRIGGERS)
        found[:0] = [(call.place, *hint) for call in calls if (hint := attempt(hints.hint_for, call, None))]
    for place, label, tooltip in found:
        if (span := place.span).cell == where.cell and where.start <= span.end <= where.end:
            yield InlayHint(Location(module.document, span), label, tooltip)


def code_in(module: Module, units: Sequence[tuple[Unit, Function]]) -> tuple[list[Value], Machine]:
    """The values in some units, and a trace that has been through them."""
    values = [each for unit, root in units if root.is_module_level for each in module.top_level.values_in([unit])]
    statements = [each.statement for each in values if each.statement.parent is None]
    written = (each.target for each in values if isinstance(each, Defined))
    nested = [
        scope for each in written if (scope := each.scope if isinstance(each, Class) else each).root is module.code
    ]
    roots = dict.fromkeys([*nested, *(root for _, root in units if not root.is_module_level)])
    functions = [inner for root in roots for inner in root.with_nested()]
    values += (each for function in functions for each in function.body.values)
    return values, observe(module, statements, functions)


def _units_in(module: Module, span: Span) -> Iterator[tuple[Unit, Function]]:
    return ((unit, root) for unit, root in module.units.items() if unit.touches(span))


def _value_at(module: Module, span: Span, word: str) -> Value | None:
    for unit, root in _units_in(module, span):
        for inner in root.with_nested():
            for value in (*inner.body.bindings_of(word), *inner.body.reads_of(word)):
                if value.statement.unit is unit and name_place(value).span == span:
                    return value
    return None
