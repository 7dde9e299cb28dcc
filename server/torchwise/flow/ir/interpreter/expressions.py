"""Turns expressions and assignment targets into values."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from torchwise.flow.ir.interpreter.state import Point, State
from torchwise.flow.ir.values import (
    NO_KEYWORDS,
    Attr,
    Binding,
    Branch,
    Call,
    Choice,
    Collection,
    Const,
    Defined,
    Element,
    Item,
    Loop,
    Name,
    Op,
    Opaque,
    Part,
    Read,
    Return,
    Store,
    Value,
)

_CONSTANTS = {"True": True, "False": False, "None": None}
_FORMS = {"List": "list", "Tuple": "tuple", "Set": "set", "ListComp": "list", "SetComp": "set"}
_SYMBOLS = {
    "Add": "+",
    "Subtract": "-",
    "Multiply": "*",
    "Divide": "/",
    "FloorDivide": "//",
    "Modulo": "%",
    "Power": "**",
    "MatrixMultiply": "@",
    "LeftShift": "<<",
    "RightShift": ">>",
    "BitAnd": "&",
    "BitOr": "|",
    "BitXor": "^",
    "BitInvert": "~",
    "Minus": "-",
    "Plus": "+",
    "Not": "not",
    "Equal": "==",
    "NotEqual": "!=",
    "LessThan": "<",
    "LessThanEqual": "<=",
    "GreaterThan": ">",
    "GreaterThanEqual": ">=",
    "Is": "is",
    "IsNot": "is not",
    "In": "in",
    "NotIn": "not in",
}


def evaluate(state: State, node: cst.CSTNode) -> Value:
    return _HANDLERS.get(type(node), _opaque)(state, node)


def assign(state: State, target: cst.CSTNode, value: Value) -> None:
    if isinstance(target, cst.Name):
        state.define(Binding(target.value, value), target)
    elif isinstance(target, cst.Tuple | cst.List):
        _unpack(state, target.elements, value)
    elif isinstance(place := evaluate(state, target), Attr | Item):
        # A target is written, not read.
        for definition in place.definitions:
            if definition:
                definition.reads.pop()
        store(state, place, value)
        place.parent, place.path = state.body.stores[-1], None


def store(state: State, target: Attr | Item, value: Value) -> None:
    step = Store(target, value)
    state.define(step, target.node)
    state.body.stores.append(step)


def symbol(operator: cst.CSTNode) -> str:
    return _SYMBOLS[type(operator).__name__.removesuffix("Assign")]


def branch(state: State, test: Value, run: Callable[[], object], *, taken: bool) -> Point:
    """Interprets one side of a condition from the current point, which it leaves as it was."""
    start, guards = state.snapshot(), state.guards
    block = state.open(Branch(test, taken=taken), test.node)
    state.guard(block)
    test.parent = test.parent or block
    run()
    state.close(block)
    end = Point(state.environment, state.frontier)
    state.environment, state.frontier = start
    state.guards = guards
    return end


def open_for(state: State, node: cst.For | cst.CompFor) -> None:
    iterable = evaluate(state, node.iter)
    head = Loop(iterable)
    state.open_loop(head, node)
    head.element = state.add(Element(iterable), node.target, (iterable,))
    assign(state, node.target, head.element)


def _unpack(state: State, targets: Sequence[cst.BaseElement], value: Value) -> None:
    star = next((index for index, target in enumerate(targets) if isinstance(target, cst.StarredElement)), len(targets))
    is_paired = isinstance(value, Collection) and value.form == "tuple" and value.is_exact and value.parent is None
    if isinstance(value, Collection) and is_paired and len(value.items) == len(targets) == star:
        for target, item in zip(targets, value.items, strict=True):
            item.parent = None
            assign(state, target.value, item)
        return
    for index, target in enumerate(targets):
        position = index if index < star else index - len(targets) if index > star else None
        part = state.add(Part(value, position), target.value, () if value.parent else (value,))
        assign(state, target.value, part)


def _name(state: State, node: cst.Name) -> Value:
    name = node.value
    if name in _CONSTANTS:
        return state.add(Const(_CONSTANTS[name]), node)
    return state.read(state.add(Name(name), node), name)


def _attribute(state: State, node: cst.Attribute) -> Value:
    base, name = evaluate(state, node.value), node.attr.value
    path = f"{base.path}.{name}" if isinstance(base, Read) and base.path else None
    return state.read(state.add(Attr(base, name), node, (base,)), path)


def _subscript(state: State, node: cst.Subscript) -> Value:
    base = evaluate(state, node.value)
    indices = [
        evaluate(state, part.value if isinstance(part := each.slice, cst.Index) else part) for each in node.slice
    ]
    index = indices[0] if len(indices) == 1 else state.add(Collection("tuple", indices), node, indices)
    path = (
        f"{base.path}[{index.value!r}]" if isinstance(base, Read) and base.path and isinstance(index, Const) else None
    )
    return state.read(state.add(Item(base, index), node, (base, index)), path)


def _literal(state: State, node: cst.Integer | cst.Float | cst.Imaginary | cst.SimpleString) -> Value:
    text = node.value
    try:
        if isinstance(node, cst.Integer):
            return state.add(Const(int(text, 0)), node)
        if isinstance(node, cst.Float):
            return state.add(Const(float(text)), node)
        if isinstance(node, cst.SimpleString) and text[0] in "'\"" and "\\" not in text:
            return state.add(Const(node.raw_value), node)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return state.add(Const(node.evaluated_value), node)
    except (SyntaxError, ValueError):
        return state.add(Opaque(), node)


def _ellipsis(state: State, node: cst.Ellipsis) -> Value:
    return state.add(Const(...), node)


def _call(state: State, node: cst.Call) -> Value:
    func = evaluate(state, node.func)
    args: list[Value] = []
    keywords: dict[str, Value] = {}
    for argument in node.args:
        value = evaluate(state, argument.value)
        if argument.star:
            value = state.add(Element(value), argument.value, (value,))
        if argument.keyword or argument.star == "**":
            keywords[argument.keyword.value if argument.keyword else "**"] = value
        else:
            args.append(value)
    call = state.step(Call(func, args, keywords or NO_KEYWORDS), node, (func, *args, *keywords.values()))
    state.body.calls.append(call)
    if isinstance(func, Attr) and isinstance(func.base, Name) and func.definitions == (None,):
        state.doubt_attributes(func.base.name)
    return call


def _binary(state: State, node: cst.BinaryOperation) -> Value:
    operands = (evaluate(state, node.left), evaluate(state, node.right))
    return state.add(Op(symbol(node.operator), operands), node, operands)


def _unary(state: State, node: cst.UnaryOperation) -> Value:
    operand = evaluate(state, node.expression)
    if isinstance(node.operator, cst.Minus) and isinstance(operand, Const) and isinstance(operand.value, int | float):
        operand.value, operand.node = -operand.value, node
        return operand
    return state.add(Op(symbol(node.operator), (operand,)), node, (operand,))


def _comparison(state: State, node: cst.Comparison) -> Value:
    operands = [evaluate(state, node.left), *(evaluate(state, each.comparator) for each in node.comparisons)]
    return state.add(Op(symbol(node.comparisons[0].operator), operands), node, operands)


def _boolean(state: State, node: cst.BooleanOperation) -> Value:
    options = [evaluate(state, node.left)]
    is_and = isinstance(node.operator, cst.And)
    end = branch(state, options[0], lambda: options.append(evaluate(state, node.right)), taken=is_and)
    state.resume([end, Point(state.environment, state.frontier)])
    return state.add(Choice("and" if is_and else "or", options), node, options)


def _conditional(state: State, node: cst.IfExp) -> Value:
    test = evaluate(state, node.test)
    options: list[Value] = []
    first = branch(state, test, lambda: options.append(evaluate(state, node.body)), taken=True)
    second = branch(state, test, lambda: options.append(evaluate(state, node.orelse)), taken=False)
    state.resume([first, second])
    return state.add(Choice("if", options, test), node, options)


def _starred(state: State, node: cst.StarredElement | cst.StarredDictElement) -> Value:
    value = evaluate(state, node.value)
    return state.add(Element(value), node.value, (value,))


def _sequence(state: State, node: cst.List | cst.Tuple | cst.Set) -> Value:
    items = [evaluate(state, each if isinstance(each, cst.StarredElement) else each.value) for each in node.elements]
    is_exact = not any(isinstance(item, Element) for item in items)
    return state.add(Collection(_FORMS[type(node).__name__], items, is_exact=is_exact), node, items)


def _dict(state: State, node: cst.Dict) -> Value:
    keys, items = [], []
    for element in node.elements:
        is_pair = isinstance(element, cst.DictElement)
        keys.append(evaluate(state, element.key) if isinstance(element, cst.DictElement) else _nothing(state, element))
        items.append(evaluate(state, element.value) if is_pair else _nothing(state, element, element.value))
    is_exact = all(isinstance(key, Const) for key in keys)
    return state.add(Collection("dict", items, keys, is_exact=is_exact), node, (*keys, *items))


def _comprehension(state: State, node: cst.ListComp | cst.SetComp | cst.GeneratorExp | cst.DictComp) -> Value:
    outer = state.environment.copy()
    opened: list[Loop | Branch] = []
    targets: list[str] = []
    clause: cst.CompFor | None = node.for_in
    while clause:
        open_for(state, clause)
        head = state.loops[-1].head
        opened.append(head)
        targets += [value.name for value in state.body.values[head.order :] if isinstance(value, Binding)]
        for condition in clause.ifs:
            test = evaluate(state, condition.test)
            test.parent = state.open(Branch(test, taken=True), condition.test)
            opened.append(test.parent)
        clause = clause.inner_for_in
    keys = [evaluate(state, node.key)] if isinstance(node, cst.DictComp) else []
    item = evaluate(state, node.value if isinstance(node, cst.DictComp) else node.elt)
    # The targets belong to the comprehension alone.
    for name in targets:
        state.environment.pop(name, None)
        if name in outer:
            state.environment[name] = outer[name]
    for block in reversed(opened):
        if isinstance(block, Loop):
            state.close_loop()
        else:
            state.close(block)
    form = "dict" if keys else _FORMS.get(type(node).__name__, "generator")
    return state.add(Collection(form, [item], keys, is_exact=False), node, (*keys, item))


def _lambda(state: State, node: cst.Lambda) -> Value:
    return state.add(Defined(state.function.nested_function("<lambda>", state.unit, node)), node)


def _named(state: State, node: cst.NamedExpr) -> Value:
    assign(state, node.target, evaluate(state, node.value))
    read = evaluate(state, node.target)
    read.node = node  # an edit to the value must take in the whole expression
    return read


def _await(state: State, node: cst.Await) -> Value:
    awaited = [evaluate(state, node.expression)]
    return state.add(Choice("or", awaited), node, awaited)  # the same object, under a node of its own


def _yield(state: State, node: cst.Yield) -> Value:
    if isinstance(node.value, cst.From):
        source = evaluate(state, node.value.item)
        value: Value | None = state.add(Element(source), node.value.item, (source,))
    else:
        value = evaluate(state, node.value) if node.value else None
    step = state.step(Return(value, is_yield=True), node, (value,) if value else ())
    state.body.returns.append(step)
    return state.add(Opaque(), node)


def _formatted(state: State, node: cst.FormattedString) -> Value:
    fields = (part.expression for part in node.parts if isinstance(part, cst.FormattedStringExpression))
    return _nothing(state, node, *fields)


def _concatenated(state: State, node: cst.ConcatenatedString) -> Value:
    return _nothing(state, node, node.left, node.right)


def _slice(state: State, node: cst.Slice) -> Value:
    return _nothing(state, node, node.lower, node.upper, node.step)


def _opaque(state: State, node: cst.CSTNode) -> Value:
    return _nothing(state, node, *(child for child in node.children if isinstance(child, cst.BaseExpression)))


def _nothing(state: State, node: cst.CSTNode, *children: cst.CSTNode | None) -> Value:
    parts = [evaluate(state, child) for child in children if child]
    return state.add(Opaque(parts), node, parts)


_HANDLERS: dict[type, Callable[[State, Any], Value]] = {
    cst.Name: _name,
    cst.Attribute: _attribute,
    cst.Subscript: _subscript,
    cst.Call: _call,
    cst.BinaryOperation: _binary,
    cst.UnaryOperation: _unary,
    cst.Comparison: _comparison,
    cst.BooleanOperation: _boolean,
    cst.IfExp: _conditional,
    cst.StarredElement: _starred,
    cst.Dict: _dict,
    cst.Lambda: _lambda,
    cst.NamedExpr: _named,
    cst.Await: _await,
    cst.Yield: _yield,
    cst.Ellipsis: _ellipsis,
    cst.Slice: _slice,
    cst.FormattedString: _formatted,
    cst.ConcatenatedString: _concatenated,
    **dict.fromkeys((cst.Integer, cst.Float, cst.Imaginary, cst.SimpleString), _literal),
    **dict.fromkeys((cst.List, cst.Tuple, cst.Set), _sequence),
    **dict.fromkeys((cst.ListComp, cst.SetComp, cst.GeneratorExp, cst.DictComp), _comprehension),
}
