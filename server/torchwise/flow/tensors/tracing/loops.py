"""A short loop over known items is run turn by turn. Any other is run until another turn would show nothing new."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import libcst as cst

from torchwise.flow.ir.values import Branch, Call, Collection, Loop, Name, Statement, Value
from torchwise.flow.tensors.tracing import expressions, iterating, joining, statements
from torchwise.flow.tensors.tracing.machine import Doubt, Machine
from torchwise.flow.tensors.tracing.objects import Instance, Loader, Scope, Sometimes
from torchwise.spec.shapes.abstract import Many, Some, Unknown
from torchwise.spec.shapes.sizes import fresh

#: A loop that calls one of these trains or evaluates, and its turns are alike.
_WORKING = frozenset({"backward", "step", "item", "zero_grad", "train", "eval"})
_FEW, _SEVERAL, _MANY = 3, 12, 100
_ROUNDS = 4


def run_loop(m: Machine, scope: Scope, plan: statements.Plan, statement: Statement) -> None:
    node = statement.node
    assert isinstance(node, cst.For | cst.While)
    head = next(each for each in statement.values if isinstance(each, Loop) and each.node is node)
    depth, returns, contents = len(m.doubts), len(scope.returned), list(head.contents())
    is_working = any(isinstance(each, Call) and each.name in _WORKING for each in contents)
    targets = statements.targets_of(head) if head.element else []
    scope.jumps.append(([], []))

    def turn(item: Any) -> None:
        if head.element:
            statements.assign(m, scope, targets, {head.element: item})
        inner, exits = len(m.doubts), (len(scope.returned), len(scope.jumps[-1][0]))
        statements.run_suite(m, scope, plan, node.body)
        continues = scope.jumps[-1][1]
        statements.resume(m, scope, [*([scope.names] if scope.is_live else []), *continues])
        continues.clear()
        if exits == (len(scope.returned), len(scope.jumps[-1][0])):
            del m.doubts[inner:]

    if isinstance(node, cst.While):
        _while(m, scope, statements.value_of(statement, node.test), turn, contents, is_working=is_working)
    else:
        assert head.iterable is not None
        given = expressions.evaluate(m, scope, head.iterable)
        items = iterating.items_of(m, given, head.iterable)
        most = (0 if isinstance(given, range) else _FEW) if is_working else _most_turns(m, items, contents)
        if not isinstance(items, Many) and len(items) <= most:
            for item in items:
                if scope.is_live:
                    turn(item)
        elif isinstance(items, Many) or items:
            many = iterating.as_many(m, items)
            may_be_empty = not (is_working or isinstance(given, Loader) or isinstance(many.length, int))
            _settle(m, scope, lambda: turn(joining.another(many.item)), contents, may_be_empty=may_be_empty)
    breaks, _ = scope.jumps.pop()
    if scope.is_live:
        statements.run_suite(m, scope, plan, node.orelse)
    statements.resume(m, scope, [*([scope.names] if scope.is_live else []), *breaks])
    doubts = [each for _, each in m.doubts[depth:]]
    del m.doubts[depth:]
    if scope.is_live and len(scope.returned) > returns:
        m.doubt(max(doubts, default=Doubt.FLAG))


def comprehension(m: Machine, scope: Scope, made: Collection) -> Any:
    blocks = []
    for block in made.items[0].blocks():
        if block is made.block:
            break
        blocks.append(block)
    own = Scope(scope.function, scope.parent, dict(scope.names), receiver=scope.receiver)
    found: list[tuple[Any, ...]] = []
    counts: list[Any] = []

    def enter(rest: Sequence[Value]) -> None:
        if not rest:
            found.append(tuple(expressions.evaluate(m, own, each) for each in (*made.keys, *made.items)))
        elif isinstance(block := rest[-1], Branch):
            if (verdict := statements.decide(m, own, block.test)) is True:
                enter(rest[:-1])
            elif verdict is not False:
                counts.append(None)
                statements.either(m, own, verdict, [lambda: enter(rest[:-1])])
        elif isinstance(block, Loop) and block.iterable and block.element:
            items = iterating.items_of(m, expressions.evaluate(m, own, block.iterable), block.iterable)
            depth = len(m.doubts)
            if isinstance(items, Many) or len(items) > _most_turns(m, items, made.items):
                many = iterating.as_many(m, items)
                counts.append(many.length if len(blocks) == 1 else None)
                items = (joining.another(many.item),)
                m.doubt(Doubt.TURNS)
            for item in items:
                statements.assign(m, own, statements.targets_of(block), {block.element: item})
                enter(rest[:-1])
            del m.doubts[depth:]

    enter(blocks)
    if made.form == "dict":
        is_known = not counts and all(isinstance(key, str | int) for key, _ in found)
        return m.table(dict(found) if is_known else {}, is_open=not is_known)
    values = [each[0] for each in found]
    result = Many(joining.join_all(m, values), counts[0]) if counts else tuple(values)
    return m.listing(result) if made.form == "list" else Unknown() if made.form == "set" else result


def _most_turns(m: Machine, items: Sequence[Any] | Many, body: Sequence[Value]) -> int:
    """More where it builds or runs layers, each of which has sizes of its own."""
    if not m.has_time or isinstance(items, Many):
        return 0
    first = items[0] if items else None
    has_layers = any(isinstance(each, Instance) for each in (first if isinstance(first, tuple) else [first]))
    builds = any(isinstance(each, Call) and each.name[:1].isupper() for each in body)
    return _MANY if has_layers or builds or any(each.name == "__init__" for each in m.functions) else _SEVERAL


def _while(
    m: Machine, scope: Scope, test: Value, turn: Callable[[Any], None], contents: Sequence[Value], *, is_working: bool
) -> None:
    verdict = statements.decide(m, scope, test)
    for _ in range(0 if is_working or not test.children() else _SEVERAL):
        if verdict is not True or not (scope.is_live and m.has_time):
            break
        turn(None)
        verdict = statements.decide(m, scope, test)
    if verdict is not False and scope.is_live:
        outer = len(m.doubts)
        m.doubt(Doubt.TURNS if verdict is True else verdict)
        _settle(m, scope, lambda: turn(None), contents, may_be_empty=verdict is not True)
        del m.doubts[outer:]


def _settle(
    m: Machine, scope: Scope, turn: Callable[[], None], contents: Sequence[Value], *, may_be_empty: bool
) -> None:
    carried = {each.name: each for each in contents if isinstance(each, Name) and each.carried}
    before, ends = dict(scope.names), list[dict[str, Any]]()
    state = {name: _held(m, scope, read) for name, read in carried.items()}
    for name, (held,) in ((name, each) for name, each in state.items() if each):
        if joining.is_number(held):  # a counter or a total
            state[name] = (fresh() if joining.is_integer(held) and not _is_total(carried[name]) else Some.NUMBER,)
    for turns_left in reversed(range(_ROUNDS)):
        scope.names = before | {name: each[0] for name, each in state.items() if each}
        depth, reads, changes, start = len(m.doubts), len(m.reads), len(m.changes), m.now
        m.doubt(Doubt.TURNS)
        turn()
        del m.doubts[depth:]
        if not scope.is_live:
            break
        ends.append(scope.names)
        after = {name: _held(m, scope, read) for name, read in carried.items()}
        moved = [name for name, each in after.items() if not joining.covers(m, state[name], each)]
        changed = {each for each in m.changes[changes:] if each[0].born < start}.intersection(m.reads[reads:])
        if not (moved or changed):
            break
        for name in moved:
            state[name] = (joining.join_all(m, state[name] + after[name]) if turns_left > 1 else Unknown(),)
        for holder, key in changed if turns_left == 1 else ():
            m.forget(holder) if key in m.state(holder) else None
    statements.resume(m, scope, [*ends, *([before] if may_be_empty else [])])


def _held(m: Machine, scope: Scope, read: Name) -> tuple[Any, ...]:
    """Empty if the name is not assigned yet."""
    held = scope.names.get(read.name, scope)
    if held is not scope and not isinstance(held, Sometimes):
        return (held,)
    if scope.function.is_module_level and (held is not scope or any(read.definitions)):
        return (expressions.look_up(m, scope, read),)
    return ()


def _is_total(read: Name) -> bool:
    """Something other than a literal is added to it, so it need not stay an integer."""
    steps = (each.value.children() for each in read.carried)
    return not all(len(each) == 2 and type(getattr(each[1], "value", None)) is int for each in steps)
