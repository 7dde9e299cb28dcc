"""Which uses run through a one-shot iterator, and which of them can come first."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Definition, Element, Item, Loop, Read, Return, Value
from torchwise.flow.resolve import kinds, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind

_LAZY = frozenset({"filter", "map", "zip", "enumerate", "iter", "itertools.chain"})
_DRAINING = frozenset(
    {"list", "tuple", "set", "dict", "sum", "sorted", "max", "min", "collections.OrderedDict", "torch.autograd.grad"}
    | {"torch.nn.ParameterList", "torch.nn.utils.parameters_to_vector", "torch.nn.utils.vector_to_parameters"}
    | {"torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_norm", "torch.nn.utils.clip_grad_value_"}
)


def outermost(value: Value) -> Value:
    while wrapper := wrapper_of(value):
        value = wrapper
    return value


def wrapper_of(value: Value) -> Value | None:
    """The lazy iterator that is built directly on this one."""
    use = value.parent
    if isinstance(use, Call):
        return use if value in use.args and callee_name(use) in _LAZY else None
    loop = _loop_over(use)
    if loop and isinstance(loop.node, cst.CompFor):
        for each in loop.statement.values:
            if (
                isinstance(each, Collection)
                and each.form == "generator"
                and getattr(each.node, "for_in", 0) is loop.node
            ):
                return each
    return None


def _loop_over(element: Value | None) -> Loop | None:
    loops = element.statement.values if isinstance(element, Element) else ()
    return next((each for each in loops if isinstance(each, Loop) and each.element is element), None)


def drains(use: uses.Use) -> bool:
    consumer = use.consumer
    if isinstance(consumer, Call) and use.passed_to:
        if kinds.kind(use.ref.at(consumer)) is Kind.OPTIMIZER or consumer.name == "add_param_group":
            return not use.wrapping or use.wrapping[0] == "params"
        return not use.wrapping and callee_name(consumer) in _DRAINING
    if use.wrapping or not isinstance(consumer, Element) or wrapper_of(use.ref.value):
        return False
    loop = _loop_over(consumer)
    return loop is None or not _may_stop_early(loop)


def _may_stop_early(loop: Loop) -> bool:
    returns = any(isinstance(each, Return) and not each.is_yield for each in loop.contents())
    return returns or (loop.function.mentions("break") and "break" in loop.statement.place.text)


def earlier_drain(use: uses.Use, draining: Sequence[uses.Use], iterator: Value) -> uses.Use | None:
    """The use that has run through the same iterator on some path to this one."""
    start, made = _step(use), paths.step_of(iterator)
    # A loop's head comes round on each of its turns, so the search cannot tell whether the loop starts again.
    others = [each for each in draining if each is not use or not isinstance(start.value, Loop)]

    def drained_at(step: Ref) -> uses.Use | None:
        here = (each for each in others if _step(each).value is step.value)
        return next((each for each in here if each.ref.frame in (None, step.frame)), None)

    def is_hit(step: Ref) -> bool:
        return step.value is made or bool(drained_at(step)) or _replaces(step, use.ref.value, iterator)

    hits = paths.look_back(start, is_hit).hits
    if earlier := next(filter(None, map(drained_at, hits)), None):
        return earlier
    if len(sources.local_sources(use.ref)) != 1:
        return None
    if isinstance(start.value, Loop) and _starts_again(start, use.ref, iterator):
        return use
    if hits or use.ref.frame or use.consumer.function is iterator.function:
        return None
    # An attribute or a global outlives the function that made it, whoever calls this one.
    at_once = (each for each in draining if each.consumer.function is iterator.function)
    return next((each for each in at_once if set(each.consumer.guards()) <= set(iterator.guards())), None)


def may_be_converted(ref: Ref) -> bool:
    """`if not isinstance(params, list): params = list(params)` leaves no path for the iterator itself."""
    assigned = [each for each in getattr(ref.value, "definitions", ()) if each and each.guards()]
    return any(callee_name(each.value) in ("list", "tuple") for each in assigned)


def _step(use: uses.Use) -> Ref:
    return use.ref.at(_loop_over(use.consumer) or paths.step_of(use.consumer))


def _starts_again(loop: Ref, read: Ref, iterator: Value) -> bool:
    """A loop around it repeats it, and neither makes nor picks another iterator."""
    trail = list(sources.trail(read))
    makers = [iterator, *(each.value for each in trail if isinstance(each.value, Call | Collection))]
    indices = (each.at(each.value.index) for each in trail if isinstance(each.value, Item))
    picks = {each.value for each in (*trail, *(part for index in indices for part in nesting.ingredients(index)))}
    around = (outer for site in nesting.sites(loop) for outer in site.value.loops())
    return any(not any(map(outer.holds, makers)) and outer.element not in picks for outer in around)


def _replaces(step: Ref, read: Value, iterator: Value) -> bool:
    """It gives the name that is read another value, as `params = list(params)` does."""
    definition = step.value
    if not (isinstance(definition, Definition) and isinstance(read, Read) and definition.path == read.path):
        return False
    origins = [each.value for each in sources.sources(step)]
    return iterator not in origins and not any(callee_name(each) in _LAZY for each in origins)
