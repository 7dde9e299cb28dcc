"""Which statements can run with autograd off, and how sure we are of that."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from torchwise.flow import calls, kinds, layers, objects, sources
from torchwise.flow.definitions import Function
from torchwise.flow.fate import fate, is_differentiation
from torchwise.flow.grad_mode import local_grad_mode
from torchwise.flow.graph import State, graph
from torchwise.flow.inference.budget import attempt
from torchwise.flow.inference.interior import Interior, interior
from torchwise.flow.inference.passes import IdlePass, Purpose
from torchwise.flow.inquiry import Ref
from torchwise.flow.model_calls import called_module
from torchwise.flow.names import callee_name, resolve
from torchwise.flow.training.nesting import sites
from torchwise.flow.values import Attr, Call, Collection, Loop, Read, Return, Statement, Value, With
from torchwise.spec import autograd as spec
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.operations import TENSOR_METHODS

#: A larger loop is mostly about something else, and indenting it would bury the change.
_MAX_LOOP_VALUES = 400
_CONTAINER_METHODS = frozenset({"append", "extend", "items", "values", "keys", "get", "pop", "join", "astype"})


class Risk(enum.IntEnum):
    NONE = 0
    UNSEEN = 1  # code that we cannot see may want a graph
    BREAKS = 2


class Region(NamedTuple):
    """Consecutive statements of one suite, and the passes in them."""

    first: Statement
    last: Statement
    passes: Sequence[IdlePass]
    risk: Risk


def regions(passes: Sequence[IdlePass]) -> list[Region]:
    """The statements to put under `no_grad`, for the passes of one function."""
    found: list[Region] = []
    for each in passes:
        if found and _holds(found[-1], each.call):
            found[-1] = found[-1]._replace(passes=[*found[-1].passes, each])
            continue
        region = _region_for(each, passes)
        while found and region.first in found[-1].first.lineage():
            region = region._replace(passes=[*found.pop().passes, *region.passes])
        if found and _can_join(found[-1], region, passes):
            earlier = found.pop()
            region = Region(
                earlier.first, region.last, [*earlier.passes, *region.passes], max(earlier.risk, region.risk)
            )
        found.append(region)
    return [region._replace(risk=max(region.risk, _risk_of_passes(region.passes))) for region in found]


def function_risk(function: Function, passes: Sequence[IdlePass]) -> Risk:
    """Of turning autograd off for a whole function. A generator's decorator leaves its caller's mode alone."""
    body = function.body
    values = [value for statement in body.statements for value in statement.walk() if not isinstance(value, Return)]
    if function.is_module_level or function.is_async or function.name == "forward" or not _is_plain(values, passes):
        return Risk.BREAKS
    return max(_risk(values, passes), _risk_of_passes(passes))


def _holds(region: Region, call: Call) -> bool:
    suite = region.first.siblings
    covered = suite[suite.index(region.first) : suite.index(region.last) + 1]
    return any(statement in covered for statement in call.statement.lineage())


def _region_for(idle: IdlePass, passes: Sequence[IdlePass]) -> Region:
    """The outermost loop that does nothing but inference, else the pass's own statement."""
    own = idle.call.statement
    while own.parent and not _stands_alone(own):
        own = own.parent
    line = [each for each in own.siblings if each.line is own.line]
    risk = Risk.BREAKS if _is_displayed(line[-1]) else _risk([value for each in line for value in each.walk()], passes)
    chosen = Region(line[0], line[-1], [idle], risk)
    for loop in (each for each in own.lineage() if each is not own and isinstance(each.node, cst.For | cst.While)):
        values = list(loop.walk())
        is_small = len(values) <= _MAX_LOOP_VALUES
        if not (is_small and _is_plain(values, passes)) or (wider := _risk(values, passes)) > min(risk, Risk.UNSEEN):
            break
        chosen = Region(loop, loop, [idle], wider)
    return chosen


def _stands_alone(statement: Statement) -> bool:
    is_elif = statement.parent is not None and getattr(statement.parent.node, "orelse", None) is statement.node
    return not (is_elif or isinstance(statement.line, cst.SimpleStatementSuite))


def _is_displayed(statement: Statement) -> bool:
    """A notebook shows the value of a cell's last expression, but not from inside a block."""
    is_outermost = statement.parent is None and statement.function.is_module_level
    return is_outermost and statement.unit.ends_cell and isinstance(statement.node, cst.Expr)


def _can_join(above: Region, below: Region, passes: Sequence[IdlePass]) -> bool:
    """A script's top-level statements stay apart, since they may stand in separate cells."""
    earlier, later, suite = above.last, below.first, below.first.siblings
    if (above.risk is Risk.BREAKS) is not (below.risk is Risk.BREAKS):
        return False
    if earlier.siblings is not suite or (later.function.is_module_level and earlier.unit is not later.unit):
        return False
    between = [value for each in suite[suite.index(earlier) + 1 : suite.index(later)] for value in each.walk()]
    return _is_plain(between, passes) and _risk(between, passes) is Risk.NONE


def _is_plain(values: Sequence[Value], passes: Sequence[IdlePass]) -> bool:
    """Every call is one that we know, or takes the passes' results. Any other might train."""
    takers = {each.value for idle in passes for each in idle.fate.unseen} | {idle.call for idle in passes}
    unknown = (each for each in values if isinstance(each, Call) and each not in takers)
    return all(attempt(_is_known_call, each, False) for each in unknown)


def _is_known_call(call: Call) -> bool:
    if name := callee_name(call):
        return spec.only_reads(name) and name != "torch.set_grad_enabled"
    if calls.callees(call):
        return True
    if call.receiver and not objects.is_self(call.receiver):
        harmless = _CONTAINER_METHODS | RETURN_THEIR_MODULE | spec.REPORTING_METHODS | spec.SAMPLES_WITHOUT_GRAPH
        made = [callee_name(each) for each in sources.local_sources(call.receiver)]
        return (
            call.name in harmless
            or call.name in TENSOR_METHODS
            or all("." in each and spec.only_reads(each) for each in made)
        )
    return layers.called_layer(call) is not None


def _risk(values: Sequence[Value], passes: Sequence[IdlePass]) -> Risk:
    idle = {each.call for each in passes}
    inside = set(values)
    risk = Risk.NONE
    for value in values:
        if risk is not Risk.BREAKS and not (local_grad_mode(value) and not isinstance(value, Return)):
            risk = max(risk, _structural_risk(value))
            if value not in idle and _may_bring_graph(value, inside):
                risk = max(risk, attempt(lambda each: _graph_risk(each, idle), value, Risk.UNSEEN))
    return risk


def _structural_risk(value: Value) -> Risk:
    """A block that is left at a `yield` or an `await` leaves autograd off for the code that runs meanwhile."""
    if isinstance(value, Return) and value.is_yield:
        return Risk.BREAKS
    if value.function.is_async and value is value.statement.values[0] and _suspends(value.statement.node):
        return Risk.BREAKS
    if isinstance(value, Collection) and value.form == "generator" and not _is_consumed_at_once(value):
        return Risk.BREAKS
    if isinstance(value, Call) and (is_differentiation(value) or value.name == "zero_grad"):
        return Risk.BREAKS
    for step in _calls_run_by(value):
        inner = attempt(interior, step, Interior(is_complete=False))
        if inner.needs_graph or inner.masks_padding or not inner.is_complete:
            return Risk.BREAKS if inner.needs_graph else Risk.UNSEEN
    return Risk.NONE


def _calls_run_by(value: Value) -> Iterator[Ref]:
    """A loop also runs the generator that it iterates over."""
    if isinstance(value, Call):
        yield Ref(value)
    elif isinstance(value, Loop) and value.iterable:
        yield from (each for each in sources.sources(value.iterable) if calls.yielded(each))


def _suspends(node: cst.CSTNode) -> bool:
    is_async = getattr(node, "asynchronous", None) is not None
    return is_async or isinstance(node, cst.Await) or any(map(_suspends, node.children))


def _is_consumed_at_once(generator: Collection) -> bool:
    name = callee_name(generator.parent) if generator.parent else ""
    return bool(name) and name not in ("iter", "map", "filter", "zip", "enumerate") and "itertools" not in name


def _may_bring_graph(value: Value, inside: set[Value]) -> bool:
    """It is a call of something other than an operation, or reads what was made outside."""
    if isinstance(value, Call):
        return not callee_name(value) and (value.name not in TENSOR_METHODS or bool(calls.callees(value)))
    if not isinstance(value, Read) or objects.is_self(value) or resolve(value) is not None:
        return False
    is_called = isinstance(value.parent, Call) and value.parent.func is value
    is_holder = isinstance(value.parent, Attr) and value.parent.name not in TENSOR_METHODS.keys() | {"T"}
    return not (is_called or is_holder or value.parent is None) and not inside.issuperset(value.definitions)


def _graph_risk(value: Value, idle: set[Call]) -> Risk:
    found = graph(value)
    if found.state is State.NONE or kinds.kind(value) not in (Kind.TENSOR, Kind.CONTAINER, Kind.UNKNOWN):
        return Risk.NONE
    if isinstance(value, Read) and found.origin and not idle.isdisjoint(each.value for each in sites(found.origin)):
        return Risk.NONE
    is_attached = found.state >= State.LEAF or called_module(Ref(value)) is not None
    future = fate(value)
    if future.needs_graph:
        return Risk.BREAKS if is_attached or isinstance(value, Call) else Risk.UNSEEN
    if is_attached and future.escapes:
        return Risk.BREAKS
    return Risk.UNSEEN if is_attached and future.unseen else Risk.NONE


def _risk_of_passes(passes: Sequence[IdlePass]) -> Risk:
    is_sure = all(attempt(_is_all_in_sight, each, False) for each in passes)
    return Risk.NONE if is_sure else Risk.UNSEEN


def _is_all_in_sight(idle: IdlePass) -> bool:
    if idle.purpose is Purpose.TARGET or not idle.fate.is_never_differentiated or idle.fate.stores:
        return False
    module = called_module(idle.model_call)
    made = objects.prototypes(module) if module else ()
    is_seen = bool(made) and all(
        objects.class_of(each) or kind_made_by(callee_name(each)) is Kind.MODULE for each in made
    )
    return is_seen and not _shares_autocast(idle.call)


def _shares_autocast(call: Call) -> bool:
    """Autocast keeps the weights that it has cast. Cast without a graph, they may give a later pass none either."""
    blocks = (each for each in call.blocks() if isinstance(each, With))
    return call.function.mentions("backward") and any(
        getattr(each.context, "name", "") == "autocast" for each in blocks
    )
