"""The loops and conditions around a value, counting those around the calls that lead to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from torchwise.flow.control import paths
from torchwise.flow.ir.inquiry import Frame, Ref, as_ref, current
from torchwise.flow.ir.values import Block, Branch, Call, Const, Op, Read, Step, Value
from torchwise.flow.resolve import callers, calls, constants, sources

MAX_ASCENT = 4
MAX_DESCENT = 3
_MAX_ACTIVATIONS = 6


def activations(subject: Value | Ref, is_enough: Callable[[Ref], object]) -> list[Ref]:
    """The value under each chain of known callers. A chain grows until `is_enough`, or until it has no caller."""
    pending, found = [as_ref(subject)], []
    for ref in pending:
        is_full = len(pending) > _MAX_ACTIVATIONS * 2 or len(sites(ref)) > MAX_ASCENT
        wider = [] if is_full or is_enough(ref) else _under_callers(ref)
        pending += wider
        found += [] if wider else [ref]
    return found[:_MAX_ACTIVATIONS]


def sites(ref: Ref) -> list[Ref]:
    """The value, then the calls that lead to it, innermost first."""
    found = [ref]
    while (frame := found[-1].frame) and frame.call:
        found.append(Ref(frame.call, frame.caller))
    return found


def site_beside(ref: Ref, other: Ref) -> Ref | None:
    """The value, or the call that leads to it, in the activation that `other` is in."""
    return next((each for each in sites(ref) if _share_activation(each, other)), None)


def runs_before(first: Ref, second: Ref) -> bool:
    """It stands earlier in the innermost function that leads to both."""
    for ours in sites(first):
        if theirs := site_beside(second, ours):
            return ours.value.order < theirs.value.order
    return False


def loops_around(ref: Ref) -> list[Ref]:
    return [site.at(loop) for site in sites(ref) for loop in site.value.loops()]


def is_inside(ref: Ref, block: Ref) -> bool:
    site = site_beside(ref, block)
    return site is not None and isinstance(block.value, Block) and block.value.holds(site.value)


def guards_around(ref: Ref) -> list[Ref]:
    return [site.at(guard) for site in sites(ref) for guard in site.value.guards()]


def extra_guards(ref: Ref, other: Ref) -> list[Ref]:
    """The branches that `ref` runs under and `other` does not."""
    theirs = [each.value for each in guards_around(other)]
    return [each for each in guards_around(ref) if not any(_is_same_branch(each.value, guard) for guard in theirs)]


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
    """The parts of an expression, and of the expressions that its names and helpers stand for."""
    pending, seen = [ref], {ref}
    for each in pending:
        yield each
        value = each.value
        parts = [each.at(part) for part in value.children() if not (isinstance(value, Call) and part is value.func)]
        if isinstance(value, Read | Call):
            parts = [*sources.local_sources(each), *(parts if isinstance(value, Call) else ())]
        fresh = [part for part in parts if part not in seen]
        seen.update(fresh)
        pending += fresh if len(pending) < 64 else ()


def steps_in(block: Ref) -> Iterator[Ref]:
    """The steps inside a block, with those of the helpers that it calls."""
    assert isinstance(block.value, Block)
    return _with_helpers(block.value.contents(), block.frame, 0)


def steps_of_function(ref: Ref) -> Iterator[Ref]:
    """The steps of the activation that a value is in, with those of the helpers that it calls."""
    return _with_helpers(ref.value.function.body.values, ref.frame, 0)


def _with_helpers(values: Sequence[Value], frame: Frame | None, depth: int) -> Iterator[Ref]:
    current().spend()
    for value in values:
        if isinstance(value, Step):
            yield (ref := Ref(value, frame))
            for inner in paths.helpers_called(ref) if depth < MAX_DESCENT else ():
                yield from _with_helpers(inner.function.body.values, inner, depth + 1)


def _under_callers(ref: Ref) -> list[Ref]:
    chain = [each.value for each in reversed(sites(ref))]
    found = []
    for outermost in callers.callers(chain[0].function).frames:
        frame: Frame | None = outermost
        for call, inner in pairwise(chain):
            entered = calls.callees(Ref(call, frame)) if frame else ()
            frame = next((each for each in entered if each.function is inner.function), None)
        found += [Ref(ref.value, frame)] if frame else []
    return found


def _share_activation(first: Ref, second: Ref) -> bool:
    return first.value.function is second.value.function and first.frame is second.frame


def _is_same_branch(first: Value, second: Value) -> bool:
    assert isinstance(first, Branch)
    assert isinstance(second, Branch)
    return first.taken is second.taken and constants.is_same_expression(first.test, second.test)


def _counts(ref: Ref, op: Op) -> bool:
    if op.operator == "%":
        return not isinstance(op.operands[0], Const)
    if op.operator not in ("==", ">=", "<", "!="):
        return False
    made = [each.value for each in sources.local_sources(ref.at(op.operands[0]))]
    is_bounded = not (isinstance(op.operands[1], Const) and op.operands[1].value == 0)
    return is_bounded and any(isinstance(each, Op) and each.in_place and each.operator == "+" for each in made)
