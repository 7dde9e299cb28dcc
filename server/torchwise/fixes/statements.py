"""Edits to whole statements. They follow the file's indentation, and keep its comments."""

from __future__ import annotations

import re
from itertools import pairwise

import libcst as cst

from torchwise.fixes.expressions import comments_in
from torchwise.fixes.fix import Changes, Indent, Replace
from torchwise.fixes.side_effects import effects_of
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call, Definition, Statement
from torchwise.syntax.units import Place, Unit

_HEADER = re.compile(r"\s*(?:def|class|if|for|while|with|try|else)\b.*:$")


def insert_above(statement: Statement, text: str) -> Changes:
    """`text` may hold several lines, indented relative to the first. It goes above the statement's own comments."""
    if not _starts_line(statement):
        return None
    unit, indent = statement.unit, indentation(statement)
    row = unit.lines.row(_extent(statement).start)
    while row and unit.lines.line(row - 1).startswith(f"{indent}#") and _has_leading_comment(statement):
        row -= 1
    return [Replace(_at(unit, unit.lines.starts[row]), f"{_indented(text, indent)}\n")]


def insert_below(statement: Statement, text: str) -> Changes:
    is_import_line = isinstance(statement.line, cst.SimpleStatementLine) and all(
        isinstance(each, cst.Import | cst.ImportFrom) for each in statement.line.body
    )
    if not (is_on_own_line(statement) or is_import_line):
        return None
    return [Replace(_at(statement.unit, _extent(statement).end), f"\n{_indented(text, indentation(statement))}")]


def remove(statement: Statement) -> Changes:
    """Leaves its comments, and `pass` if the block would be empty. None if it assigns several targets."""
    values = list(statement.walk())
    if not is_on_own_line(statement) or sum(isinstance(each, Definition) for each in values) > 1:
        return None
    meant = {part for each in values if isinstance(each, Call) and each.is_discarded for part in (each, each.receiver)}
    effects = effects_of(each for each in values if each not in meant)
    place, comments = _extent(statement), comments_in(_extent(statement).text)
    indent = indentation(statement)
    kept = [*comments, *(["pass"] if len(statement.siblings) == 1 and _is_in_block(statement) else [])]
    if kept:
        return [Replace(place, "\n".join(indent + line for line in kept), effects=effects)]
    return [Replace(_with_line_ending(place), "", effects=effects)]


def move(statement: Statement, *, above: Statement | None = None, below: Statement | None = None) -> Changes:
    """Moves a statement, with its trailing comment, next to another one."""
    anchor, place = above or below, _extent(statement)
    if anchor is None or not is_on_own_line(statement) or len(statement.siblings) == 1:
        return None
    indent = indentation(statement)
    lines = [statement.unit.lines.line(row) for row in _rows(place)]
    has_long_string = len(lines) > 1 and any(quotes in place.text for quotes in ('"""', "'''", "\\"))
    if has_long_string or _has_magic(place):
        return None
    text = "\n".join(line.removeprefix(indent) for line in lines)
    inserted = insert_above(anchor, text) if above else insert_below(anchor, text)
    return inserted and [Replace(_with_line_ending(place), ""), *inserted]


def wrap_in_block(first: Statement, last: Statement, header: str) -> Changes:
    """Puts the statements of one suite, from `first` to `last`, under a header such as `with torch.no_grad():`."""
    if first.siblings is not last.siblings or not (_starts_line(first) and _ends_line(last)):
        return None
    if not _are_adjacent(first, last) or _yields(first, last):
        return None
    start, indent = _extent(first), indentation(first)
    opening = Replace(_at(first.unit, start.start), f"{indent}{header}\n")
    return [opening, Indent(start, _extent(last), indent_step(first))]


def decorate(function: Function, decorator: str) -> Changes:
    """Adds a decorator, written without `@`, nearest to the `def`."""
    node, unit = function.node, function.unit
    if not isinstance(node, cst.FunctionDef):
        return None
    row = unit.lines.row(unit.place(node).start)
    return [Replace(_at(unit, unit.lines.starts[row]), f"{_margin(unit.lines.line(row))}@{decorator}\n")]


def is_on_own_line(statement: Statement) -> bool:
    return _starts_line(statement) and _ends_line(statement)


def indentation(statement: Statement) -> str:
    lines = statement.unit.lines
    return _margin(lines.line(lines.row(statement.place.start)))


def indent_step(statement: Statement) -> str:
    """One level of indentation, as the code nearby writes it."""
    for unit in (statement.unit, *statement.function.module.units):
        lines = [unit.lines.line(row) for row in range(len(unit.lines.starts))]
        for header, body in pairwise(lines):
            step = _margin(body)[len(_margin(header)) :]
            if _HEADER.match(header) and body.strip() and step:
                return step
    return "    "


def _starts_line(statement: Statement) -> bool:
    line = statement.line
    if isinstance(line, cst.SimpleStatementLine):
        return line.body[0] is statement.node
    is_elif = statement.parent is not None and getattr(statement.parent.node, "orelse", None) is line
    return isinstance(line, cst.BaseCompoundStatement) and not is_elif


def _ends_line(statement: Statement) -> bool:
    line = statement.line
    return line.body[-1] is statement.node if isinstance(line, cst.SimpleStatementLine) else _starts_line(statement)


def _has_magic(place: Place) -> bool:
    return place.unit.written[place.start : place.end] != place.text


def _has_leading_comment(statement: Statement) -> bool:
    leading = getattr(statement.line, "leading_lines", ())
    return any(line.comment for line in leading[-1:])


def _is_in_block(statement: Statement) -> bool:
    return statement.parent is not None or not statement.function.is_module_level


def _are_adjacent(first: Statement, last: Statement) -> bool:
    """No cell boundary or top-level definition lies between them."""
    members = first.function.members
    if first.unit is last.unit or members is None:
        return True
    between = members[members.index(first.unit) : members.index(last.unit) + 1]
    return all(isinstance(each, Unit) and each.cell == first.unit.cell for each in between)


def _yields(first: Statement, last: Statement) -> bool:
    """A context that is open at a `yield` stays in force while the caller runs."""
    inside = first.siblings[first.siblings.index(first) : first.siblings.index(last) + 1]
    yields = (step for step in first.function.body.returns if step.is_yield)
    return any(each in inside for step in yields for each in step.statement.lineage())


def _extent(statement: Statement) -> Place:
    """Its whole lines, decorators included, without the last line ending."""
    unit, place = statement.unit, statement.place
    decorators = getattr(statement.node, "decorators", ())
    start = unit.place(decorators[0]).start if decorators else place.start
    if isinstance(statement.line, cst.SimpleStatementLine):
        place = unit.place(statement.line)
        start = place.start
    return Place(unit, unit.lines.starts[unit.lines.row(start)], unit.lines.line_end(unit.lines.row(place.end)))


def _with_line_ending(place: Place) -> Place:
    lines = place.unit.lines
    row = lines.row(place.end)
    return place._replace(end=lines.starts[row + 1]) if row + 1 < len(lines.starts) else place


def _rows(place: Place) -> range:
    return range(place.unit.lines.row(place.start), place.unit.lines.row(place.end) + 1)


def _indented(text: str, indent: str) -> str:
    return "\n".join(indent + line if line else line for line in text.split("\n"))


def _margin(line: str) -> str:
    line = line.lstrip("\f\ufeff")
    return line[: len(line) - len(line.lstrip(" \t"))]


def _at(unit: Unit, offset: int) -> Place:
    return Place(unit, offset, offset)
