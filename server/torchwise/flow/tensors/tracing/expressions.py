"""Works out the abstract value of an expression."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Choice,
    Collection,
    Const,
    Defined,
    Element,
    Item,
    Name,
    Op,
    Opaque,
    Value,
)
from torchwise.flow.tensors.tracing import (
    calling,
    iterating,
    joining,
    loops,
    members,
    operators,
    scalars,
    script,
    statements,
)
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Closure, Doubtful, Key, Scope, Sometimes, Table
from torchwise.spec.shapes.abstract import Many, Some, Unknown
from torchwise.spec.shapes.sizes import Dim


def evaluate(m: Machine, scope: Scope, value: Value) -> Any:
    m.spend()
    handler = _HANDLERS.get(type(value))
    return handler(m, scope, value) if handler else Unknown()


def look_up(m: Machine, scope: Scope, read: Name) -> Any:
    name, outer = read.name, scope
    while name not in outer.names:
        if outer.parent is None:
            return script.outer_value(m, scope, read)
        outer = outer.parent
    held = outer.names[name]
    return joining.join(m, held.value, script.outer_value(m, scope, read)) if isinstance(held, Sometimes) else held


def _name(m: Machine, scope: Scope, read: Name) -> Any:
    if isinstance(read.node, cst.NamedExpr) and isinstance(binding := read.definitions[0], Binding):
        statements.bind(m, scope, binding, evaluate(m, scope, binding.value))
    held = look_up(m, scope, read)
    if m.seen is not None:
        m.see(read, held)
    return held


def _const(_: Machine, __: Scope, value: Const) -> Any:
    return Dim(value.value) if type(value.value) is int else value.value


def _attribute(m: Machine, scope: Scope, read: Attr) -> Any:
    held = members.attribute(m, evaluate(m, scope, read.base), read.name, read)
    if m.seen is not None:
        m.see(read, held)
    return held


def _item(m: Machine, scope: Scope, read: Item) -> Any:
    return members.item(m, evaluate(m, scope, read.base), evaluate(m, scope, read.index), read)


def _operator(m: Machine, scope: Scope, op: Op) -> Any:
    return operators.operate(m, op, [evaluate(m, scope, each) for each in op.operands])


def _choice(m: Machine, scope: Scope, choice: Choice) -> Any:
    first, *rest = choice.options
    if not rest:
        return Unknown()
    tested = evaluate(m, scope, choice.test or first)
    scalars.as_truth(m, tested, choice.test or first)
    verdict = operators.truth(m, tested)
    if verdict is not None:
        if choice.test:
            return evaluate(m, scope, first if verdict else rest[0])
        return tested if verdict is (choice.operator == "or") else evaluate(m, scope, rest[0])
    m.doubt(statements.doubt_of(choice.test or first, tested))
    found = [evaluate(m, scope, first) if choice.test else tested, evaluate(m, scope, rest[0])]
    m.doubts.pop()
    if choice.operator == "and" and found[1] is False:
        return False
    is_test = not choice.test and any(isinstance(each, Doubtful) for each in found)
    return Doubtful() if is_test else joining.join(m, *found)


def _collection(m: Machine, scope: Scope, made: Collection) -> Any:
    if isinstance(made.node, cst.BaseComp):
        return loops.comprehension(m, scope, made)
    if made.form != "dict":
        items, rest = _spread(m, scope, made.items)
        found = Many(joining.join_all(m, [*items, *rest])) if rest else tuple(items)
        return m.listing(found) if made.form == "list" else Unknown() if made.form == "set" else found
    entries: dict[Any, Any] = {}
    for key_value, value in zip(made.keys, made.items, strict=True):
        is_unpacked = isinstance(value.node, cst.StarredDictElement)
        key, held = evaluate(m, scope, key_value), evaluate(m, scope, value.children()[0] if is_unpacked else value)
        added = (m.entries(held) if isinstance(held, Table) else None) if is_unpacked else None
        if added is None and (is_unpacked or not isinstance(key, str | int)):
            m.lose(held)
            added = {each: Unknown() for each in entries} | {Key.OPEN: True}
        entries |= {key: held} if added is None else added
    return m.table(entries)


def _spread(m: Machine, scope: Scope, values: Sequence[Value]) -> tuple[list[Any], list[Any]]:
    """The items whose positions are known, and those from the first unpacking of unknown length on."""
    found: list[Any] = []
    rest: list[Any] = []
    for value in values:
        if not isinstance(value, Element):
            (rest or found).append(evaluate(m, scope, value))
        elif isinstance(items := iterating.items_of(m, evaluate(m, scope, value.base), value), Many):
            rest.append(items.item)
        else:
            (rest or found).extend(items)
    return found, rest


def _call(m: Machine, scope: Scope, call: Call) -> Any:
    callee = evaluate(m, scope, call.func)
    args, rest = _spread(m, scope, call.args)
    given = Arguments(args, has_more_args=bool(rest))
    for each in rest:
        m.lose(each)
    for keyword, value in call.keywords.items():
        if not isinstance(value, Element):
            given.kwargs[keyword] = evaluate(m, scope, value)
            continue
        options = evaluate(m, scope, value.base)
        entries = m.entries(options) if isinstance(options, Table) else None
        given.kwargs |= {key: held for key, held in (entries or {}).items() if isinstance(key, str)}
        # Of several `**` in one call, only the last is kept.
        given.has_more_kwargs = entries is None or sum(each.star == "**" for each in getattr(call.node, "args", ())) > 1
    return calling.call(m, scope, callee, given, call)


def _defined(_: Machine, scope: Scope, value: Defined) -> Any:
    if not isinstance(value.target, Function):
        return value.target
    return Closure(value.target, None if scope.function.is_module_level or scope.function.body_of else scope)


def _opaque(m: Machine, scope: Scope, value: Opaque) -> Any:
    node, parts = value.node, [evaluate(m, scope, each) for each in value.parts]
    if isinstance(node, cst.Slice):
        return slice(*(parts.pop(0) if each else None for each in (node.lower, node.upper, node.step)))
    if isinstance(node, cst.Yield):
        given = next((each.value for each in value.function.body.returns if each.node is node), None)
        items, rest = _spread(m, scope, [given]) if given else ([None], [])
        scope.yielded += [*items, *rest]
    if not isinstance(node, cst.FormattedString):
        return Some.TEXT if isinstance(node, cst.ConcatenatedString) else Unknown()
    fields = [each for each in node.parts if isinstance(each, cst.FormattedStringExpression)]
    for field, held in zip(fields, parts, strict=True) if len(fields) == len(parts) else ():
        if field.format_spec and not field.conversion:
            scalars.as_formatted(m, held, value)
    is_plain = not any(getattr(each, "format_spec", None) or getattr(each, "equal", None) for each in node.parts)
    if not (is_plain and all(isinstance(each, str | int) for each in parts)):
        return Some.TEXT
    return "".join(
        each.value if isinstance(each, cst.FormattedStringText) else str(parts.pop(0)) for each in node.parts
    )


_HANDLERS: dict[type, Callable[[Machine, Scope, Any], Any]] = {
    Name: _name,
    Const: _const,
    Attr: _attribute,
    Item: _item,
    Op: _operator,
    Choice: _choice,
    Collection: _collection,
    Call: _call,
    Defined: _defined,
    Opaque: _opaque,
}
