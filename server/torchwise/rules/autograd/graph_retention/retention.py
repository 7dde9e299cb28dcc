"""Whether a total keeps graphs that nothing needs, and what that costs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchwise.flow.autograd import backward_passes
from torchwise.flow.autograd.fate import Fate, fate, is_differentiation
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import (
    Call,
    Collection,
    Definition,
    Element,
    Loop,
    Name,
    Op,
    Param,
    Value,
)
from torchwise.flow.models.model_calls import called_module, may_be_model_call, model_call_of
from torchwise.flow.resolve import callers, constants, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events
from torchwise.rules.autograd.graph_retention import accumulation as totals
from torchwise.rules.autograd.graph_retention.accumulation import Accumulation

#: So many graphs cost next to nothing.
_FEW_TURNS = 8


class Retention(NamedTuple):
    accumulation: Accumulation
    #: The forward pass, the leaf or the loss that the graph comes from.
    origin: Ref
    #: The backward pass that runs through the graph, if one does.
    backward: Ref | None
    #: Of the total.
    fate: Fate
    #: The total dies with one step of the optimizer, or after a few turns.
    is_short_lived: bool

    @property
    def keeps_activations(self) -> bool:
        found = self.backward and backward_passes.pass_at(self.backward)
        return self.backward is None or bool(found and found.retains)

    @property
    def may_skip_backward(self) -> bool:
        site = self.backward and nesting.site_beside(self.backward, Ref(self.accumulation.step))
        return bool(site and isinstance(site.value, Call) and conditions.extra_guards(site, self.accumulation.step))


@remembered(on_cycle=None)
def retention(step: Call | Definition) -> Retention | None:
    """The step adds an attached tensor to something that outlives its iteration, and that is never differentiated."""
    if not _may_meet_graph(step.function):
        return None
    for each in [*totals.accumulations(step), *totals.delegations(step)]:
        loops = [loop for loop in step.loops() if totals.outlives(each, loop)]
        may_pile_up = (loops and any(map(may_be_model_call, loops[-1].contents()))) or totals.is_lasting(each)
        if may_pile_up and (found := _retained(each, loops)):
            return None if _follows_another(each) else found
    return None


@remembered(on_cycle=True, in_any_run=True)
def _may_meet_graph(function: Function) -> bool:
    """It may run a model or a backward pass. What a forward pass collects is for its caller to differentiate."""
    if function.name in ("__init__", "forward") or function.body_of or roles.is_on_forward_path(function):
        return False
    return function.is_module_level or any(map(may_be_model_call, function.body.calls))


def _retained(total: Accumulation, loops: Sequence[Loop]) -> Retention | None:
    step, is_lasting = total.step, totals.is_lasting(total)
    if totals.is_bounded(total.holder) or totals.is_copied_without_graph(total):
        return None
    found = graph(total.added)
    if found.state is not State.ATTACHED or found.origin is None:
        return None
    origin = model_call_of(found.origin)
    origin = origin.at(origin.value.function.body.values[origin.value.order])  # a Sequential's call, not its stage's
    site = nesting.sites(origin)[-1].value
    is_given = site.function is not step.function and any(map(_is_from_parameter, total.added.walk()))
    future = fate(total.inner_added or total.added)
    if future.needs_graph or (is_given and not loops) or roles.is_test(step.function):
        return None
    backward = fate(origin).backward
    is_short_lived = not is_lasting and all(_is_short(each, total) for each in loops)
    if backward and not conditions.exclude_each_other(backward, step):
        piles_up = is_lasting or any(_runs_backward(loop, backward) for loop in loops)
        return Retention(total, origin, backward, future, is_short_lived) if piles_up else None
    # A function that backpropagates in its other branch does not leave that to its callers.
    is_unused = future.uses and future.is_never_differentiated and not (future.stores and is_lasting)
    # A Module that is given nothing computes a weight, and has no activations.
    is_pass = called_module(origin) and getattr(origin.value, "arguments", None)
    is_repeated = is_pass and any(loop.holds(site) for loop in loops)
    is_cause = is_repeated and (is_unused or _trains_otherwise(step)) and not _is_recurrent(total.added)
    return Retention(total, origin, None, future, is_short_lived) if is_cause else None


def _trains_otherwise(step: Value) -> bool:
    passes = filter(is_differentiation, step.function.body.calls_near(step))
    return any(conditions.exclude_each_other(each, step) for each in passes)


def _is_short(loop: Loop, total: Accumulation) -> bool:
    """The total gathers a few things that are written out, or lasts for one step of the optimizer."""
    is_wrapped = loop.iterable and callee_name(loop.iterable) in ("zip", "enumerate")
    listed = loop.iterable.children() if loop.iterable and is_wrapped else [loop.iterable]
    if any(getattr(each, "is_exact", False) for each in listed) or _has_few_turns(loop):
        return True
    steps = [each for each in loop.function.body.calls_near(loop) if each.name == "step" and each.is_discarded]
    if inside := list(filter(loop.holds, steps)):
        return any(
            each.block and totals.is_emptied(total, each.block.contents())
            for each in inside
            if each.block is not loop and each.loops() == total.step.loops()
        )
    if events.events_in(loop, events.Action.STEP):
        return False
    after = (Ref(each) for each in steps if each.order > loop.end and each.loops() == loop.loops())
    is_one_batch = any(getattr(each, "name", "") in ("chunk", "split") for each in listed)
    return is_one_batch or any(events.action(each) is events.Action.STEP for each in after)


def _has_few_turns(loop: Loop) -> bool:
    """In a function that is itself one turn of its callers' loop."""
    bounds = loop.iterable.args if isinstance(loop.iterable, Call) and loop.iterable.name == "range" else ()
    turns = getattr(constants.constant(bounds[0]), "value", None) if len(bounds) == 1 else None
    if not (isinstance(turns, int) and turns <= _FEW_TURNS):
        return False
    return any(each.call and each.call.loops() for each in callers.callers(loop.function).frames)


def _follows_another(total: Accumulation) -> bool:
    """What it adds is a total that already keeps graphs, such as an epoch's loss."""
    pending = [Ref(total.added)]
    for ref in pending:
        for each in sources.trail(ref, into_callers=False):
            step = each.value
            is_total = isinstance(step, Definition) and any(totals.accumulations(step))
            if isinstance(step, Definition) and is_total and (found := retention(step)) and not found.is_short_lived:
                return True
            parts = step.operands if isinstance(step, Op) else step.items if isinstance(step, Collection) else ()
            pending += [part for part in map(each.at, parts) if part not in pending]
    return False


def with_same_cause(found: Retention) -> list[Retention]:
    """The steps of its block that keep the same pass, if that should not have recorded a graph at all."""
    block = found.accumulation.step.block
    if block is None or found.backward:
        return [found]
    steps = (each for each in block.contents() if isinstance(each, Call | Definition) and each.block is block)
    return [other for each in steps if (other := retention(each)) and other.origin == found.origin] or [found]


def _is_recurrent(added: Value) -> bool:
    """It is made together with the state that the next turn starts from, so its graph lives on anyway."""
    made = (
        each for definition in getattr(added, "definitions", ()) if definition for each in definition.statement.values
    )
    targets = (each for each in made if isinstance(each, Definition))
    return any(each in read.carried and read.statement is each.statement for each in targets for read in each.reads)


def _runs_backward(loop: Loop, backward: Ref) -> bool:
    return nesting.is_inside(backward, Ref(loop)) or bool(events.events_in(loop, events.Action.BACKWARD))


def _is_from_parameter(value: Value) -> bool:
    found = sources.local_sources(value) if isinstance(value, Name) and not objects.is_self(value) else ()
    return any(isinstance(each.value, Param | Element) for each in found)
