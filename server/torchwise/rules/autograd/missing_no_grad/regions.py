"""Which statements can run with autograd off."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.grad_mode import local_grad_mode
from torchwise.flow.autograd.gradient_needs import may_need_graph, may_need_graph_indirectly
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.control.nesting import sites
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Loop, Read, Return, Statement, Value, With
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.resolve import calls, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.rules.autograd.missing_no_grad.idle_passes import IdlePass
from torchwise.spec.kinds import Kind
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch import autograd as spec
from torchwise.spec.tables.operations import TENSOR_METHODS

_CONTAINER_METHODS = frozenset({"append", "extend", "items", "values", "keys", "get", "pop", "join", "astype"})


class Region(NamedTuple):
    """Consecutive statements of one suite, and the passes in them."""

    first: Statement
    last: Statement
    passes: Sequence[IdlePass]
    #: How sure it is that they work without autograd: presumed if unseen code may want a graph, unknown if any does.
    safety: Certainty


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
                earlier.first, region.last, [*earlier.passes, *region.passes], min(earlier.safety, region.safety)
            )
        found.append(region)
    return found


def can_decorate(function: Function, passes: Sequence[IdlePass]) -> bool:
    """Autograd can be off for the whole function. A generator's decorator leaves its caller's mode alone."""
    if function.is_module_level or function.is_async or function.name == "forward":
        return False
    body = function.body
    values = [value for statement in body.statements for value in statement.walk() if not isinstance(value, Return)]
    return _is_plain(values, passes) and _safety(values, passes) is not Certainty.UNKNOWN


def _holds(region: Region, call: Call) -> bool:
    suite = region.first.siblings
    covered = suite[suite.index(region.first) : suite.index(region.last) + 1]
    return any(statement in covered for statement in call.statement.lineage())


def _region_for(idle: IdlePass, passes: Sequence[IdlePass]) -> Region:
    """The outermost loop, or body of one, that does nothing but inference, else the pass's own statement."""
    own = idle.call.statement
    while own.parent and not _stands_alone(own):
        own = own.parent
    line = [each for each in own.siblings if each.line is own.line]
    safety = (
        Certainty.UNKNOWN
        if _is_displayed(line[-1])
        else _safety([value for each in line for value in each.walk()], passes)
    )
    chosen = Region(line[0], line[-1], [idle], safety)
    for suite in _wider_suites(own):
        values = [value for each in suite for value in each.walk()]
        is_known = _is_plain(values, passes) and not any(map(_draws_unseen, values))
        if not is_known or (wider := _safety(values, passes)) < max(safety, Certainty.PRESUMED):
            break
        chosen = Region(suite[0], suite[-1], [idle], wider)
    return chosen


def _wider_suites(statement: Statement) -> Iterator[Sequence[Statement]]:
    for each in statement.lineage():
        if each.parent and isinstance(each.parent.node, cst.For | cst.While):
            yield each.siblings
            yield [each.parent]


def _draws_unseen(value: Value) -> bool:
    """It takes items from a loader or a generator, which may train or need gradients to make them."""
    if isinstance(value, Loop):
        return value.iterable is not None and not attempt(_is_at_hand, Ref(value.iterable), False)
    return callee_name(value) == "next"


@fact(on_cycle=False)
def _is_at_hand(iterable: Ref) -> bool:
    """Its items exist already, or only builtins make them."""
    for source in sources.sources(iterable):
        value, name = source.value, callee_name(source)
        if isinstance(value, Call) and (name in ("enumerate", "zip", "reversed") or name.startswith("tqdm.")):
            is_made = all(_is_at_hand(source.at(each)) for each in value.args)
        elif isinstance(value, Collection):
            is_made = value.form != "generator"
        else:
            is_made = name in ("range", "list", "sorted") or kinds.kind(source) in (Kind.TENSOR, Kind.ARRAY)
            is_made |= isinstance(value, Const) or (isinstance(value, Call) and value.name in ("tolist", "items"))
        if not is_made:
            return False
    return True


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
    if (above.safety is Certainty.UNKNOWN) is not (below.safety is Certainty.UNKNOWN):
        return False
    if earlier.siblings is not suite or (later.function.is_module_level and earlier.unit is not later.unit):
        return False
    between = [value for each in suite[suite.index(earlier) + 1 : suite.index(later)] for value in each.walk()]
    return (
        _is_plain(between, passes)
        and not any(map(_draws_unseen, between))
        and _safety(between, passes) is Certainty.PROVEN
    )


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


def _safety(values: Sequence[Value], passes: Sequence[IdlePass]) -> Certainty:
    idle = {each.call for each in passes}
    inside = set(values)
    if any(each.call in inside and attempt(_is_needed_later, each, True) for each in passes):
        return Certainty.UNKNOWN
    safety = Certainty.PROVEN
    for value in values:
        if safety is not Certainty.UNKNOWN and not (local_grad_mode(value) and not isinstance(value, Return)):
            safety = min(safety, _structural_safety(value))
            if value not in idle and _may_bring_graph(value, inside):
                safety = min(safety, attempt(lambda each: _graph_safety(each, idle), value, Certainty.PRESUMED))
    return safety


def _structural_safety(value: Value) -> Certainty:
    """A block that is left at a `yield` or an `await` leaves autograd off for the code that runs meanwhile."""
    if isinstance(value, Return) and value.is_yield:
        return Certainty.UNKNOWN
    if value.function.is_async and value is value.statement.values[0] and _suspends(value.statement.node):
        return Certainty.UNKNOWN
    if isinstance(value, Collection) and value.form == "generator" and not _is_consumed_at_once(value):
        return Certainty.UNKNOWN
    if isinstance(value, Call) and value.name == "zero_grad":
        return Certainty.UNKNOWN
    may_run_code = isinstance(value, Call | Loop)
    return Certainty.UNKNOWN if may_run_code and attempt(may_need_graph, value, True) else Certainty.PROVEN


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


def _graph_safety(value: Value, idle: set[Call]) -> Certainty:
    found = graph(value)
    if found.state is State.NONE or kinds.kind(value) not in (Kind.TENSOR, Kind.CONTAINER, Kind.UNKNOWN):
        return Certainty.PROVEN
    if isinstance(value, Read) and found.origin and not idle.isdisjoint(each.value for each in sites(found.origin)):
        return Certainty.PROVEN
    is_attached = found.state >= State.LEAF or called_module(Ref(value)) is not None
    future = fate(value)
    if future.needs_graph:
        return Certainty.UNKNOWN if is_attached or isinstance(value, Call) else Certainty.PRESUMED
    if is_attached and future.escapes:
        return Certainty.UNKNOWN
    return Certainty.PRESUMED if is_attached and future.unseen else Certainty.PROVEN


def _is_needed_later(idle: IdlePass) -> bool:
    """By a hook, or by autocast, which hands the weights that it has cast without a graph to later passes too."""
    module = called_module(idle.model_call)
    if module is None:
        return False
    blocks = (each for each in idle.call.blocks() if isinstance(each, With))
    shared = (each for block in blocks if getattr(block.context, "name", "") == "autocast" for each in block.contents())
    again = (each for each in shared if (other := called_module(Ref(each))) and objects.may_be_same(other, module))
    return may_need_graph_indirectly(module) or any(fate(each).needs_graph for each in again)
