"""Turns statements into assignments and control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst
from libcst.helpers import get_full_name_for_node

from torchwise.flow.ir.interpreter.expressions import assign, branch, evaluate, open_for, store, symbol
from torchwise.flow.ir.interpreter.state import Point, State, merge
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Branch,
    Const,
    Defined,
    Delete,
    Entered,
    Handler,
    Imported,
    Item,
    Loop,
    Op,
    Opaque,
    Return,
    Statement,
    Try,
    With,
)


def run_lines(state: State, lines: Sequence[cst.CSTNode], siblings: list[Statement], parent: Statement | None) -> None:
    outer = state.statement
    for line in lines:
        for node in line.body if isinstance(line, cst.SimpleStatementLine | cst.SimpleStatementSuite) else (line,):
            begin(state, node, line, siblings).parent = parent
            if handler := _HANDLERS.get(type(node)):
                handler(state, node)
    state.statement = outer


def begin(state: State, node: cst.CSTNode, line: cst.CSTNode, siblings: list[Statement]) -> Statement:
    statement = state.statement = Statement(node, line, state.unit, state.function)
    statement.guards = state.guards
    statement.siblings = siblings
    siblings.append(statement)
    return statement


def lines_of(suite: cst.BaseSuite) -> Sequence[cst.CSTNode]:
    return suite.body if isinstance(suite, cst.IndentedBlock) else (suite,)


def give_back(state: State, node: cst.CSTNode, expression: cst.BaseExpression | None) -> None:
    value = evaluate(state, expression) if expression else None
    state.body.returns.append(state.step(Return(value), node, (value,) if value else ()))
    state.exits.append(state.leave())


def _suite(state: State, suite: cst.BaseSuite) -> None:
    run_lines(state, lines_of(suite), [], state.statement)


def _expression(state: State, node: cst.Expr) -> None:
    evaluate(state, node.value)


def _assign(state: State, node: cst.Assign) -> None:
    value = evaluate(state, node.value)
    for target in node.targets:
        assign(state, target.target, value)


def _annotated(state: State, node: cst.AnnAssign) -> None:
    if node.value:
        assign(state, node.target, evaluate(state, node.value))


def _augmented(state: State, node: cst.AugAssign) -> None:
    operands = (evaluate(state, node.target), evaluate(state, node.value))
    result = state.add(Op(symbol(node.operator), operands, in_place=True), node, operands)
    if isinstance(operands[0], Attr | Item):
        store(state, operands[0], result)
    else:
        assign(state, node.target, result)


def _return(state: State, node: cst.Return) -> None:
    give_back(state, node, node.value)


def _raise(state: State, node: cst.Raise) -> None:
    if node.exc:
        state.add(Opaque(parts := [evaluate(state, node.exc)]), node, parts)
    state.frontier = []


def _assert(state: State, node: cst.Assert) -> None:
    test = evaluate(state, node.test)
    test.parent = holds = state.open(Branch(test, taken=True), node.test)
    state.close(holds)
    state.guards += (holds,)


def _delete(state: State, node: cst.Del) -> None:
    targets = [each.value for each in node.target.elements] if isinstance(node.target, cst.Tuple) else [node.target]
    for target in targets:
        value = evaluate(state, target)
        state.step(Delete(value), target, (value,))


def _jump(state: State, node: cst.Break | cst.Continue) -> None:
    if state.loops:
        loop = state.loops[-1]
        (loop.breaks if isinstance(node, cst.Break) else loop.continues).append(state.leave())


def _share(state: State, node: cst.Global | cst.Nonlocal) -> None:
    state.body.shared_names.update(item.name.value for item in node.names)


def _import(state: State, node: cst.Import) -> None:
    for alias in node.names:
        module = alias.evaluated_name if alias.asname else alias.evaluated_name.partition(".")[0]
        state.define(
            Binding(alias.evaluated_alias or module, state.add(Imported(module, None), alias.name)), alias.name
        )


def _import_from(state: State, node: cst.ImportFrom) -> None:
    module, level = (get_full_name_for_node(node.module) if node.module else None) or "", len(node.relative)
    if isinstance(node.names, cst.ImportStar):
        state.body.star_imports.append(state.add(Imported(module, None, level), node))
        return
    for alias in node.names:
        imported = state.add(Imported(module, alias.evaluated_name, level), alias.name)
        state.define(Binding(alias.evaluated_alias or alias.evaluated_name, imported), alias.name)


def is_unconditional(node: cst.CSTNode) -> bool:
    """`if 1:`, which is also what a marimo cell is read as."""
    return (
        isinstance(node, cst.If) and not node.orelse and isinstance(node.test, cst.Integer) and node.test.value == "1"
    )


def _if(state: State, node: cst.If) -> None:
    if is_unconditional(node):
        _suite(state, node.body)
        return
    test = evaluate(state, node.test)
    first = branch(state, test, lambda: _suite(state, node.body), taken=True)
    otherwise = len(state.body.values)
    second = branch(state, test, lambda: _else(state, node.orelse), taken=False)
    state.resume([first, second])
    if bool(first.frontier) != bool(second.frontier):
        survivor = test.parent if first.frontier else state.body.values[otherwise]
        if isinstance(survivor, Branch):
            state.guard(survivor)


def _else(state: State, node: cst.If | cst.Else | None) -> None:
    if isinstance(node, cst.If):
        run_lines(state, (node,), [], state.statement)
    elif node:
        _suite(state, node.body)


def _for(state: State, node: cst.For) -> None:
    open_for(state, node)
    _finish_loop(state, node, can_finish=True)


def _while(state: State, node: cst.While) -> None:
    state.open_loop(Loop(None), node)
    test = evaluate(state, node.test)
    test.parent = state.block
    _finish_loop(state, node, can_finish=not (isinstance(test, Const) and test.value))


def _finish_loop(state: State, node: cst.For | cst.While, *, can_finish: bool) -> None:
    guards = state.guards
    _suite(state, node.body)
    state.guards = guards
    breaks = state.close_loop(can_finish=can_finish)
    _else(state, node.orelse)
    state.resume([Point(state.environment, state.frontier), *breaks])


def _with(state: State, node: cst.With) -> None:
    blocks = []
    for item in node.items:
        context = evaluate(state, item.item)
        blocks.append(state.open(With(context), item.item))
        context.parent = blocks[-1]
        if item.asname:
            assign(state, item.asname.name, state.add(Entered(context), item.asname.name))
    _suite(state, node.body)
    for block in reversed(blocks):
        state.close(block)


def _try(state: State, node: cst.Try | cst.TryStar) -> None:
    guards = state.guards
    block = state.open(Try(), node)
    start, exits = state.snapshot(), len(state.exits)
    _suite(state, node.body)
    state.close(block)
    state.guards = guards
    failed = merge([start.environment, state.environment])
    _else(state, node.orelse)
    ends = [state.leave()]
    for handler in node.handlers:
        state.environment, state.frontier, state.guards = failed.copy(), list(start.frontier), guards
        caught = state.open(Handler(evaluate(state, handler.type) if handler.type else None), handler)
        if handler.name:
            assign(state, handler.name.name, state.add(Opaque(), handler.name.name))
        _suite(state, handler.body)
        state.close(caught)
        ends.append(state.leave())
    state.guards = guards
    state.resume(ends)
    if node.finalbody:
        _finally(state, node.finalbody, exits)


def _finally(state: State, node: cst.Finally, first_exit: int) -> None:
    """Returns inside the `try` pass through here too."""
    returning, goes_on = state.exits[first_exit:], bool(state.frontier)
    del state.exits[first_exit:]
    state.resume([Point(state.environment, state.frontier), *returning])
    _suite(state, node.body)
    if returning:
        state.exits.append(state.snapshot() if goes_on else state.leave())


def _match(state: State, node: cst.Match) -> None:
    subject = evaluate(state, node.subject)
    ends = [state.snapshot()]
    for case in node.cases:
        test = state.add(Opaque((subject,)), case.pattern, (subject,))
        ends.append(branch(state, test, lambda case=case: _case(state, case), taken=True))  # type: ignore[misc]
    state.resume(ends)


def _case(state: State, case: cst.MatchCase) -> None:
    patterns: list[cst.CSTNode] = [case.pattern]
    for pattern in patterns:
        patterns += pattern.children
        if isinstance(pattern, cst.MatchAs | cst.MatchStar) and pattern.name:
            assign(state, pattern.name, state.add(Opaque(), pattern.name))
    if case.guard:
        state.add(Opaque(parts := [evaluate(state, case.guard)]), case.guard, parts)
    _suite(state, case.body)


def _definition(state: State, node: cst.FunctionDef | cst.ClassDef) -> None:
    function, name = state.function, node.name.value
    is_class = isinstance(node, cst.ClassDef)
    target = (function.nested_class if is_class else function.nested_function)(name, state.unit, node)
    assign(state, node.name, state.add(Defined(target), node.name))


_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    cst.Expr: _expression,
    cst.Assign: _assign,
    cst.AnnAssign: _annotated,
    cst.AugAssign: _augmented,
    cst.Return: _return,
    cst.Raise: _raise,
    cst.Assert: _assert,
    cst.Del: _delete,
    cst.Import: _import,
    cst.ImportFrom: _import_from,
    cst.If: _if,
    cst.For: _for,
    cst.While: _while,
    cst.With: _with,
    cst.Match: _match,
    **dict.fromkeys((cst.Break, cst.Continue), _jump),
    **dict.fromkeys((cst.Global, cst.Nonlocal), _share),
    **dict.fromkeys((cst.Try, cst.TryStar), _try),
    **dict.fromkeys((cst.FunctionDef, cst.ClassDef), _definition),
}
