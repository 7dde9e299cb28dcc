"""Turns autograd off for some statements, or for a function."""

from __future__ import annotations

from torchwise.fixes import statements
from torchwise.fixes.fix import Changes
from torchwise.fixes.imports import Spelling, spell
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Statement, Value


def wrap(first: Statement, last: Statement) -> Spelling:
    """Puts a run of statements in a `with` block. The text is the block's header."""
    name = spell("torch.no_grad", (first.values or last.values)[0])
    header = f"with {name.text}():"
    return Spelling(header, _both(name.changes, statements.wrap_in_block(first, last, header)))


def decorate(function: Function) -> Spelling:
    definition = _definition(function)
    if definition is None:
        return Spelling("", None)
    name = spell("torch.no_grad", definition)
    return Spelling(f"@{name.text}()", _both(name.changes, statements.decorate(function, f"{name.text}()")))


def _both(first: Changes, second: Changes) -> Changes:
    return None if first is None or second is None else [*first, *second]


def _definition(function: Function) -> Value | None:
    """A decorator runs with the `def` or `class` statement, so it sees only the imports above that."""
    while function.parent and function.parent.body_of:
        function = function.parent
    defined = function.parent.body.defined if function.parent else ()
    return next((each for each in defined if each.target in (function, function.body_of)), None)
