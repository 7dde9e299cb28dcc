"""Spells a library's name the way that the file does, and imports it if need be."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from torchwise.fixes.fix import Changes, Replace
from torchwise.fixes.statements import insert_above, insert_below
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Branch, Delete, Handler, Imported, Loop, Name, Statement, Value
from torchwise.flow.resolve.names import global_definitions, qualified_name
from torchwise.syntax.units import NO_NODE


class Spelling(NamedTuple):
    text: str
    #: Pass these to the fix too. None if the name cannot be imported here.
    changes: Changes


def spell(dotted: str, where: Value) -> Spelling:
    """`th.no_grad` for "torch.no_grad" after `import torch as th`."""
    options = [name + dotted[len(full) :] for name, full in _usable_names(where) if _is_within(dotted, full)]
    if options:
        return Spelling(min(options, key=lambda text: text.count(".")), [])
    changes = _add_import(dotted.partition(".")[0], where)
    return Spelling(
        dotted, changes and [each._replace(is_import=True) for each in changes if isinstance(each, Replace)]
    )


def _is_within(dotted: str, package: str) -> bool:
    return f"{dotted}.".startswith(f"{package}.")


def _usable_names(where: Value) -> Iterator[tuple[str, str]]:
    """The names that certainly stand for something of a library at `where`, each with what it stands for."""
    moments = list(_moments(where))
    for depth, moment in enumerate(moments):
        body = moment.function.body
        for name in body.imported_names:
            meanings = {qualified_name(each.value) for each in body.bindings_of(name)}
            is_hidden = any(inner.function.body.bindings_of(name) for inner in moments[:depth])
            has_run = any(_has_run(each, moment) for each in body.bindings_of(name))
            if has_run and len(meanings) == 1 and not is_hidden and not _is_changed(name, moment.function):
                yield name, meanings.pop()
    # A name that comes through a `*` or has a fallback is as good, if the statement needs it anyway.
    used = (each for each in where.statement.values if isinstance(each, Name) and each.block in (where.block, None))
    yield from ((each.name, qualified_name(each)) for each in used if each.name in qualified_name(each).split("."))


def _moments(where: Value) -> Iterator[Value]:
    """`where`, then the `def` or `class` statement of each scope whose names it sees."""
    yield where
    function = where.function
    is_in_header = where.statement is function.body.entry.statement
    while outer := function.parent:
        if outer.body_of is None or is_in_header:
            defined = (each for each in outer.body.defined if each.target in (function, function.body_of))
            yield next(defined, outer.body.exit)
        function, is_in_header = outer, False


def _has_run(step: Value, moment: Value) -> bool:
    optional = (block for block in step.blocks() if isinstance(block, Branch | Loop | Handler))
    return step.order < moment.order and all(block.holds(moment) for block in optional)


def _is_changed(name: str, scope: Function) -> bool:
    """It is deleted, or another function assigns it."""
    is_deleted = any(isinstance(read.parent, Delete) for read in scope.body.reads_of(name))
    others = scope.module.reassigners(name) if scope.is_module_level else scope.with_nested()
    return is_deleted or any(name in each.body.shared_names and each is not scope for each in others)


def _add_import(package: str, where: Value) -> Changes:
    """Importing the standard library has no effects. Anything else must be loaded no sooner than it is now."""
    text, moments = f"import {package}", list(_moments(where))
    if any(_means_another(package, moment.function) for moment in moments):
        return None
    is_standard = package in sys.stdlib_module_names
    if is_standard and not where.function.module.star_imports:
        return _add_at_top(text, moments[-1].function)
    for moment in moments:
        anchors = _loading_imports(package, moment)
        if anchors and _can_bind(package, moment.function) and (added := insert_below(anchors[-1].statement, text)):
            return added
    return insert_above(_outside_loops(where), text) if _can_bind(package, where.function) else None


def _means_another(package: str, scope: Function) -> bool:
    bindings = global_definitions((scope.module, package)) if scope.is_module_level else scope.body.bindings_of(package)
    return _is_changed(package, scope) or any(qualified_name(each.value) != package for each in bindings)


def _can_bind(package: str, scope: Function) -> bool:
    """A new binding must not capture the reads of a name that comes from elsewhere."""
    if scope.is_module_level and package not in sys.stdlib_module_names:
        return True
    roots = scope.module.mentioning(package) if scope.is_module_level else [scope]
    reads = (read for root in roots for inner in root.with_nested() for read in inner.body.reads_of(package))
    return scope.body_of is None and not any(isinstance(read, Name) for read in reads)


def _loading_imports(package: str, moment: Value) -> Sequence[Imported]:
    """The imports that have run by then and have loaded the package. What a `*` brings is unknown, so it is last."""
    imports = [each for each in moment.function.body.values if isinstance(each, Imported) and _has_run(each, moment)]
    own = [each for each in imports if not each.level and _is_within(each.module, package)]
    return own or [each for each in imports if each in moment.function.body.star_imports]


def _outside_loops(where: Value) -> Statement:
    statement = where.statement
    while statement.parent and isinstance(statement.parent.node, cst.For | cst.While):
        statement = statement.parent
    return statement


def _add_at_top(text: str, code: Function) -> Changes:
    """After the imports at the top of the file, else above its first code."""
    leading: Statement | None = None
    for statement, member in zip(code.body.statements, code.members or (), strict=False):
        is_docstring = leading is None and isinstance(getattr(statement.node, "value", None), cst.SimpleString)
        is_import = isinstance(statement.node, cst.Import | cst.ImportFrom)
        if statement.unit is not member or not (is_import or (is_docstring and isinstance(statement.node, cst.Expr))):
            break
        leading = statement
    if leading:
        return insert_below(leading, text)
    first = next(iter(code.module.units))
    opening = code.body.statements[:1]
    added = insert_above(opening[0], text) if opening and opening[0].unit is first else None
    return added or [Replace(first.place(NO_NODE), f"{first.indent}{text}\n")]
