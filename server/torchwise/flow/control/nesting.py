"""The loops and conditions around a value, counting those around the calls that lead to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torchwise.flow.ir.allowance import allows, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import Frame, Ref, as_ref, current
from torchwise.flow.ir.values import Block, Branch, Call, Const, Element, Op, Param, Part, Read, Step, Value
from torchwise.flow.resolve import callers, calls, constants, sources
from torchwise.spec.tables.operations import TENSOR_METHODS


def activations(subject: Value | Ref, is_enough: Callable[[Ref], object]) -> list[Ref]:
    """The value under each chain of known callers. A chain grows until `is_enough`, or until it has no caller.

    Once there are many chains the others stay as short as they are, so that no direct caller is lost.
    """
    pending, found = [as_ref(subject)], list[Ref]()
    while pending:
        ref = pending.pop()
        wider = [] if is_enough(ref) or not allows(Budget.CHAINS, len(found)) else _under_callers(ref)
        pending += reversed(wider)
        found += [] if wider else [ref]
    return first(Budget.CALLERS, found)


def contexts(subject: Value | Ref) -> list[Ref]:
    """The value under each whole chain of known callers that can reach it."""
    found = activations(subject, lambda _: False)
    return [each for each in found if not (each.frame and any(map(constants.is_dead, sites(each))))]


def sites(ref: Ref) -> list[Ref]:
    """The value, then the calls that lead to it, innermost first."""
    found = [ref]
    while (frame := found[-1].frame) and frame.call:
        found.append(Ref(frame.call, frame.caller))
    return found


def site_beside(ref: Ref, other: Ref) -> Ref | None:
    """The value, or the call that leads to it, in the activation that `other` is in."""
    return next((each for each in sites(ref) if _share_activation(each, other)), None)


def loops_around(ref: Ref) -> list[Ref]:
    return [site.at(loop) for site in sites(ref) for loop in site.value.loops()]


def is_inside(ref: Ref, block: Ref) -> bool:
    site = site_beside(ref, block)
    return site is not None and isinstance(block.value, Block) and block.value.holds(site.value)


def guards_around(ref: Ref) -> list[Ref]:
    return [site.at(guard) for site in sites(ref) for guard in site.value.guards()]


def test_of(guard: Ref) -> Ref:
    assert isinstance(guard.value, Branch)
    return guard.at(guard.value.test)


def is_periodic(guard: Ref) -> bool:
    """The branch counts turns: `i % n == 0`, or `seen >= n` where `seen` is incremented."""
    return any(isinstance(each.value, Op) and _counts(each, each.value) for each in ingredients(test_of(guard)))


def period(guard: Ref) -> Ref | None:
    """The `n` of `i % n`."""
    remainders = (each for each in ingredients(test_of(guard)) if getattr(each.value, "operator", "") == "%")
    return next((each.at(each.value.children()[1]) for each in remainders), None)


def ingredients(ref: Ref) -> Iterator[Ref]:
    """The parts of an expression, and of the expressions that its names and helpers stand for, but not a model's."""

    def parts(each: Ref) -> Iterator[Ref]:
        value = each.value
        if isinstance(value, Read | Call):
            yield from (made for made in sources.local_sources(each) if _passes_around(made) <= _passes_around(ref))
        if not isinstance(value, Read):
            yield from map(each.at, value.arguments if isinstance(value, Call) else value.children())

    return _closure([ref], parts)


def inputs(call: Ref) -> Iterator[Ref]:
    """All that the result of a call or an operator is computed from, as far back as the elements of loops."""

    def parts(each: Ref) -> Iterator[Ref]:
        value = each.value
        if not isinstance(value, Element) or value.children():
            yield from map(each.at, [value.base] if isinstance(value, Part) else value.children())
        if isinstance(value, Call):
            yield from (result for frame in calls.helpers_called(each) for result in calls.returned(frame))
        elif isinstance(value, Read | Step | Param) and not sources.is_open_parameter(each):
            yield from sources.upstream(each)

    return _closure([call.at(each) for each in _operands(call.value)], parts)


def _operands(value: Value) -> Sequence[Value]:
    is_method = isinstance(value, Call) and value.name in TENSOR_METHODS
    return value.arguments if isinstance(value, Call) and not is_method else value.children()


def _closure(pending: list[Ref], parts: Callable[[Ref], Iterator[Ref]]) -> Iterator[Ref]:
    seen = set(pending)
    for each in pending:
        yield each
        fresh = [part for part in dict.fromkeys(parts(each)) if part not in seen]
        seen.update(fresh)
        pending += fresh


def _passes_around(ref: Ref) -> int:
    return sum(site.value.function.name == "forward" for site in sites(ref))


def steps_in(block: Ref) -> Iterator[Ref]:
    """The steps inside a block, or a single step, with those of the helpers that it calls."""
    value = block.value
    return _with_helpers(value.contents() if isinstance(value, Block) else [value], block.frame, lambda _: True)


def steps_of_function(ref: Ref, enters: Callable[[Frame], bool] = lambda _: True) -> Iterator[Ref]:
    """The steps beside a value in its activation, with those of the helpers that it calls."""
    body = ref.value.function.body
    near = body.near(ref.value)
    return _with_helpers(body.values[near.start : near.stop], ref.frame, enters)


def _with_helpers(values: Sequence[Value], frame: Frame | None, enters: Callable[[Frame], bool]) -> Iterator[Ref]:
    current().spend()
    for value in values:
        if isinstance(value, Step):
            yield (ref := Ref(value, frame))
            for inner in filter(enters, calls.helpers_called(ref)):
                yield from _with_helpers(inner.function.body.values, inner, enters)


def _under_callers(ref: Ref) -> list[Ref]:
    chain = [each.value for each in reversed(sites(ref))]
    found = []
    known = callers.callers(chain[0].function).frames
    for outermost in (each for each in known if each.call not in chain):
        frame: Frame | None = outermost
        for call, inner in pairwise(chain):
            entered = calls.callees(Ref(call, frame)) if frame else ()
            frame = next((each for each in entered if each.function is inner.function), None)
        found += [Ref(ref.value, frame)] if frame else []
    return found


def _share_activation(first: Ref, second: Ref) -> bool:
    return first.value.function is second.value.function and first.frame is second.frame


def _counts(ref: Ref, op: Op) -> bool:
    if op.operator == "%":
        return not isinstance(op.operands[0], Const)
    if op.operator not in ("==", ">=", "<", "!="):
        return False
    made = [each.value for each in sources.local_sources(ref.at(op.operands[0]))]
    is_bounded = not (isinstance(op.operands[1], Const) and op.operands[1].value == 0)
    return is_bounded and any(isinstance(each, Op) and each.in_place and each.operator == "+" for each in made)
