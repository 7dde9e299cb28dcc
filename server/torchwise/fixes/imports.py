"""Spells a library's name the way that the file does, and imports it if need be."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import libcst as cst

from torchwise.fixes.fix import Changes, Replace
from torchwise.fixes.statements import insert_above, insert_below
from torchwise.flow.definitions import Function
from torchwise.flow.values import Binding, Branch, Imported, Statement, Value
from torchwise.spec.names import canonical
from torchwise.syntax.units import NO_NODE


class Spelling(NamedTuple):
    text: str
    #: Pass these to the fix too. None if the name cannot be imported here.
    changes: Changes


def spell(dotted: str, where: Value) -> Spelling:
    """`th.no_grad` for "torch.no_grad" after `import torch as th`."""
    options = [text for name, imported in _visible_imports(where) if (text := _through(dotted, name, imported))]
    if options:
        return Spelling(min(options, key=lambda text: text.count(".")), [])
    package = dotted.partition(".")[0]
    is_taken = any(scope.body.bindings_of(package) for scope in _scopes(where.function))
    changes = None if is_taken else _add_import(f"import {package}", where)
    return Spelling(
        dotted, changes and [each._replace(is_import=True) for each in changes if isinstance(each, Replace)]
    )


def _through(dotted: str, name: str, imported: Imported) -> str | None:
    full = canonical(f"{imported.module}.{imported.name}" if imported.name else imported.module)
    return name + dotted[len(full) :] if not imported.level and f"{dotted}.".startswith(f"{full}.") else None


def _visible_imports(where: Value) -> Iterator[tuple[str, Imported]]:
    scopes = list(_scopes(where.function))
    for depth, scope in enumerate(scopes):
        for name in scope.body.imported_names:
            if not any(inner.body.bindings_of(name) for inner in scopes[:depth]):
                in_force = (each.value for each in scope.body.bindings_of(name) if _has_run(each, where))
                yield from ((name, each) for each in islice(in_force, 1) if isinstance(each, Imported))


def _has_run(binding: Binding, where: Value) -> bool:
    is_earlier = binding.function is not where.function or binding.order < where.order
    return is_earlier and all(block in where.blocks() or not isinstance(block, Branch) for block in binding.blocks())


def _scopes(function: Function | None) -> Iterator[Function]:
    while function:
        if function.body_of is None:
            yield function
        function = function.parent


def _add_import(text: str, where: Value) -> Changes:
    """After the imports at the top of the file, else above its first code."""
    module = where.function.module
    code = module.code
    leading: Statement | None = None
    for statement, member in zip(code.body.statements, code.members or (), strict=False):
        is_docstring = leading is None and isinstance(getattr(statement.node, "value", None), cst.SimpleString)
        is_import = isinstance(statement.node, cst.Import | cst.ImportFrom)
        if statement.unit is not member or not (is_import or (is_docstring and isinstance(statement.node, cst.Expr))):
            break
        leading = statement
    if leading:
        return insert_below(leading, text)
    first = next(iter(module.units))
    if (
        code.body.statements
        and code.body.statements[0].unit is first
        and (added := insert_above(code.body.statements[0], text))
    ):
        return added
    return [Replace(first.place(NO_NODE), f"{first.indent}{text}\n")]
