"""What is checked in one inquiry, and kept until something that it read changes."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Defined, Statement, Value
from torchwise.syntax.units import NO_NODE, Unit

#: About this many short statements share an inquiry, since they tend to ask the same questions.
_SHORT_STATEMENTS = 8


class Scope(NamedTuple):
    """A root function or, for a module's own code, some consecutive statements. With none, that code as a whole."""

    root: Function
    statements: tuple[Unit, ...] = ()

    @property
    def units(self) -> Sequence[Unit]:
        return self.statements if self.root.is_module_level else self.root.units

    def subjects(self) -> Iterator[Value | Statement | Function | Class]:
        functions = self.root.with_nested()
        if self.root.is_module_level:
            values = self.root.module.top_level.values_in(self.statements) if self.statements else []
            yield from values if self.statements else [self.root]
            yield from dict.fromkeys(each.statement for each in values if _is_outermost(each.statement))
            targets = (each.target for each in values if isinstance(each, Defined))
            nested = (each.scope if isinstance(each, Class) else each for each in targets)
            functions = (inner for each in nested for inner in each.with_nested())
        for function in (each for each in functions if not each.body.is_broken):
            yield function.body_of or function
            yield from function.body.values


def scopes_of(module: Module) -> list[Scope]:
    """Where statements part depends on their own text alone, so an edit moves no other scope."""
    groups: list[list[Unit]] = []
    last: Unit | None = None
    for member in module.code.members or ():
        if isinstance(member, Unit):
            if last is None or _part(last, member):
                groups.append([])
            groups[-1].append(member)
        last = member if isinstance(member, Unit) else None
    code, *functions = module.roots
    return [Scope(code), *(Scope(code, tuple(group)) for group in groups), *map(Scope, functions)]


def _is_outermost(statement: Statement) -> bool:
    """Unlike the one that stands for a module's definitions."""
    return statement.parent is None and statement.node is not NO_NODE


def _part(first: Unit, second: Unit) -> bool:
    if first.cell != second.cell or first.text.count("\n") > 2 or second.text.count("\n") > 2:
        return True
    return (
        first.text != second.text and zlib.crc32(second.text.strip().encode(errors="replace")) % _SHORT_STATEMENTS == 0
    )
