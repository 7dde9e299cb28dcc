"""Runs statements. Both sides of a test that we cannot decide are run, and their results are joined."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import libcst as cst

from torchwise.flow.ir.interpreter.statements import lines_of
from torchwise.flow.ir.values import (
    Binding,
    Block,
    Call,
    Definition,
    Delete,
    Imported,
    Loop,
    Name,
    Op,
    Part,
    Return,
    Statement,
    Store,
    Value,
    With,
)
from torchwise.flow.tensors.tracing import expressions, iterating, joining, loops, members, operators, scalars
from torchwise.flow.tensors.tracing.machine import Doubt, Machine
from torchwise.flow.tensors.tracing.objects import Doubtful, Instance, Mutable, Scope
from torchwise.spec.shapes.abstract import Record, Unknown

#: The statements that compute anything, by their node.
Plan = Mapping[cst.CSTNode, Statement]
AUTOCAST = "autocast"


def plan_of(values: Iterable[Value]) -> Plan:
    return {each.statement.node: each.statement for each in values}


def run_suite(m: Machine, scope: Scope, plan: Plan, suite: cst.BaseSuite | cst.Else | cst.If | None) -> None:
    if isinstance(suite, cst.If):
        run_node(m, scope, plan, suite)
        return
    for line in lines_of(suite.body if isinstance(suite, cst.Else) else suite) if suite else ():
        for node in line.body if isinstance(line, cst.SimpleStatementLine | cst.SimpleStatementSuite) else (line,):
            if not scope.is_live:
                return
            run_node(m, scope, plan, node)


def run_node(m: Machine, scope: Scope, plan: Plan, node: cst.CSTNode) -> None:
    statement = plan.get(node)
    if isinstance(node, cst.Raise):
        scope.is_live = False
    elif isinstance(node, cst.Break | cst.Continue):
        if scope.jumps:
            scope.jumps[-1][isinstance(node, cst.Continue)].append(scope.names)
        scope.is_live = False
    elif statement:
        _HANDLERS.get(type(node), _assignment)(m, scope, plan, statement)
    elif isinstance(node, cst.If):  # a marimo cell
        run_suite(m, scope, plan, node.body)


def value_of(statement: Statement, node: cst.CSTNode) -> Value:
    return next(each for each in reversed(statement.values) if each.node is node and not isinstance(each, Block))


def decide(m: Machine, scope: Scope, test: Value) -> bool | Doubt:
    found = expressions.evaluate(m, scope, test)
    scalars.as_truth(m, found, test)
    verdict = operators.truth(m, found)
    return doubt_of(test, found) if verdict is None else verdict


def doubt_of(test: Value, outcome: Any) -> Doubt:
    parts = list(test.walk())
    if any(isinstance(each, Op) and each.operator == "%" for each in parts):
        return Doubt.FLAG
    asks = any(isinstance(each, Call) and each.name != "is_available" for each in parts)
    return Doubt.DATA if asks or isinstance(outcome, Doubtful) else Doubt.FLAG


def either(m: Machine, scope: Scope, doubt: Doubt, sides: Sequence[Callable[[], object]]) -> None:
    start, ends, depth, exits = scope.names, [], len(m.doubts), _exits(scope)
    for side in sides:
        scope.names, scope.is_live = dict(start), True
        m.doubt(doubt)
        side()
        del m.doubts[depth:]
        ends += [scope.names] if scope.is_live else []
    resume(m, scope, ends)
    if _exits(scope) != exits:  # what follows runs only if that exit was not taken
        m.doubt(doubt)


def resume(m: Machine, scope: Scope, ends: Sequence[dict[str, Any]]) -> None:
    scope.is_live = bool(ends)
    if ends:
        scope.names = joining.join_names(m, ends, is_top_level=scope.function.is_module_level)


def assign(m: Machine, scope: Scope, definitions: Sequence[Definition], known: dict[Value, Any]) -> None:
    """All values are worked out before any is assigned, as in `a, b = b, a`."""
    held = [_assigned(m, scope, each.value, known) for each in definitions]
    for definition, value in zip(definitions, held, strict=True):
        if isinstance(definition, Store):
            members.store(m, scope, definition, value)
        elif isinstance(definition, Binding):
            bind(m, scope, definition, value)


def bind(m: Machine, scope: Scope, binding: Binding, value: Any) -> None:
    scope.names[binding.name] = value
    if isinstance(value, Unknown):
        value.label = binding.name
    elif isinstance(value, Instance) and value.base == "torch.nn.Sequential" and value.cls is None:
        is_new = value.made_at and value.made_at.statement is binding.statement
        if is_new and all(doubt is Doubt.TURNS for _, doubt in m.doubts):
            m.sequentials[binding] = value
    if scope.parent and binding.name in scope.function.body.shared_names:
        scope.parent.names[binding.name] = Unknown()
    m.see(binding, value)


def targets_of(loop: Loop) -> list[Definition]:
    return [
        each for each in loop.statement.values if isinstance(each, Definition) and _whole(each.value) is loop.element
    ]


def _whole(value: Value) -> Value:
    return _whole(value.base) if isinstance(value, Part) else value


def _assigned(m: Machine, scope: Scope, value: Value, known: dict[Value, Any]) -> Any:
    if value not in known:
        if isinstance(value, Part):
            parts = _parts_beside(value)
            whole = _assigned(m, scope, value.base, known)
            known.update(zip(parts, iterating.unpack(m, scope, whole, parts), strict=True))
        else:
            known[value] = expressions.evaluate(m, scope, value)
    return known[value]


def _parts_beside(part: Part) -> list[Part]:
    """Those of its own target: `a, b = c, d = pair` unpacks one value twice."""
    found: list[Part] = []
    for each in (each for each in part.statement.values if isinstance(each, Part) and each.base is part.base):
        if any(each.index == other.index for other in found):
            if part in found:
                break
            found = []
        found.append(each)
    return found


def _exits(scope: Scope) -> int:
    return len(scope.returned) + sum(map(len, scope.jumps[-1] if scope.jumps else ()))


def _assignment(m: Machine, scope: Scope, _: Plan, statement: Statement) -> None:
    own = [
        each
        for each in statement.values
        if isinstance(each, Definition)
        and not isinstance(each.value, Imported)
        and (each.block is None or each.block.statement is not statement)
    ]
    assign(m, scope, own, {})


def _expression(m: Machine, scope: Scope, _: Plan, statement: Statement) -> None:
    expressions.evaluate(m, scope, statement.values[-1])


def _return(m: Machine, scope: Scope, _: Plan, statement: Statement) -> None:
    step = statement.values[-1]
    given = step.value if isinstance(step, Return) else None
    scope.returned.append(expressions.evaluate(m, scope, given) if given else None)
    scope.is_live = False


def _assert(m: Machine, scope: Scope, _: Plan, statement: Statement) -> None:
    decide(m, scope, value_of(statement, cst.ensure_type(statement.node, cst.Assert).test))


def _delete(m: Machine, scope: Scope, _: Plan, statement: Statement) -> None:
    for step in (each for each in statement.values if isinstance(each, Delete) and not isinstance(each.target, Name)):
        bases = step.target.children()[:1]
        if isinstance(holder := expressions.evaluate(m, scope, bases[0]) if bases else None, Mutable):
            m.forget(holder)


def _if(m: Machine, scope: Scope, plan: Plan, statement: Statement) -> None:
    node = cst.ensure_type(statement.node, cst.If)
    verdict = decide(m, scope, value_of(statement, node.test))
    if isinstance(verdict, bool):
        run_suite(m, scope, plan, node.body if verdict else node.orelse)
    else:
        either(m, scope, verdict, [partial(run_suite, m, scope, plan, each) for each in (node.body, node.orelse)])


def _with(m: Machine, scope: Scope, plan: Plan, statement: Statement) -> None:
    outer, blocks = m.autocast, [each for each in statement.values if isinstance(each, With)]
    for context in [expressions.evaluate(m, scope, each.context) for each in blocks]:
        m.autocast = context.held if isinstance(context, Record) and context.kind == AUTOCAST else m.autocast
    for each in statement.values:
        if isinstance(each, Binding):
            bind(m, scope, each, Unknown())
    body = partial(run_suite, m, scope, plan, cst.ensure_type(statement.node, cst.With).body)
    names = (getattr(each.context, "name", "").lower() for each in blocks)
    if any("raises" in name or name == "suppress" for name in names):
        either(m, scope, Doubt.DATA, [body, lambda: None])
    else:
        body()
    m.autocast = outer


def _try(m: Machine, scope: Scope, plan: Plan, statement: Statement) -> None:
    node = statement.node
    assert isinstance(node, cst.Try | cst.TryStar)
    before, reached = dict(scope.names), [scope.names]

    def attempt() -> None:
        run_suite(m, scope, plan, node.body)
        reached[0] = dict(scope.names)
        run_suite(m, scope, plan, node.orelse)

    def handle(handler: cst.ExceptHandler | cst.ExceptStarHandler) -> None:
        resume(m, scope, [before, reached[0]])
        run_suite(m, scope, plan, handler.body)

    # Stopping a run by hand hides no fault.
    if handlers := [each for each in node.handlers if getattr(each.type, "value", None) != "KeyboardInterrupt"]:
        either(m, scope, Doubt.DATA, [attempt, *(partial(handle, each) for each in handlers)])
    else:
        attempt()
    if node.finalbody:
        run_suite(m, scope, plan, node.finalbody.body)


def _match(m: Machine, scope: Scope, plan: Plan, statement: Statement) -> None:
    scope.names.update({each.name: Unknown() for each in statement.values if isinstance(each, Binding)})
    cases = cst.ensure_type(statement.node, cst.Match).cases
    either(m, scope, Doubt.DATA, [*(partial(run_suite, m, scope, plan, each.body) for each in cases), lambda: None])


_HANDLERS: dict[type, Callable[[Machine, Scope, Plan, Statement], None]] = {
    cst.Expr: _expression,
    cst.Return: _return,
    cst.Assert: _assert,
    cst.Del: _delete,
    cst.If: _if,
    cst.With: _with,
    cst.Match: _match,
    **dict.fromkeys((cst.Try, cst.TryStar), _try),
    **dict.fromkeys((cst.For, cst.While), lambda *given: loops.run_loop(*given)),
}
