"""Spans of wall-clock time, and whether the GPU is still at work when one ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import libcst as cst

from torchwise.flow.control import nesting
from torchwise.flow.devices import may_be_on_gpu, meetings, placement
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, current, remembered
from torchwise.flow.ir.values import Attr, Branch, Call, Definition, Item, Loop, Name, Op, Read, Return, Unparsed, Value
from torchwise.flow.resolve import calls, classes, constants, containers, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import host
from torchwise.spec.pytorch.host import CLOCKS, HEAVY_OPERATIONS, NEVER_WAIT, WAITING_METHODS
from torchwise.spec.tables.operations import TENSOR_METHODS, Result

_MASKING = frozenset({"<", "<=", ">", ">=", "==", "!=", "~", "&", "|"})
_PLAIN = frozenset({Kind.NUMBER, Kind.STRING, Kind.NONE, Kind.DEVICE, Kind.DTYPE})


class Span(NamedTuple):
    """Two readings of the clock in one function, the second in the same turn of any loop around the first."""

    start: Call
    end: Call

    @property
    def values(self) -> Sequence[Value]:
        return self.start.function.body.values[self.start.order + 1 : self.end.order]


def measured_span(difference: Op) -> Span | None:
    """For `end - start`."""
    if difference.operator != "-" or len(difference.operands) != 2:
        return None
    end, start = map(_clock_reading, difference.operands)
    if end is None or start is None or start.order >= end.order:
        return None
    return Span(start, end) if start.loops() == end.loops() else None


def unfinished_work(span: Span) -> Ref | None:
    """The last work that the span queues on a GPU, if nothing can have waited for it by the end."""
    steps = list(_steps(span.values, None))
    for index in reversed(range(len(steps))):
        step = steps[index]
        if _may_wait(step):
            return None
        if _is_heavy(step) and _runs_on_gpu(step):
            return None if _is_amortised(step, steps[:index]) else step
    # Nothing waits at all, so even light operations are what the span is there to measure.
    light = next((step for step in reversed(steps) if _computes(step) and _runs_on_gpu(step)), None)
    return None if light is None or _is_amortised(light, steps) else light


def _clock_reading(value: Value) -> Call | None:
    if isinstance(value, Read):
        definitions = [each for each in value.definitions if each]
        # A call of one of its object's methods leaves an attribute in doubt, but hardly a timer.
        is_certain = len(definitions) == 1 and not value.carried
        is_certain &= isinstance(value, Attr) or None not in value.definitions
        return _clock_reading(definitions[0].value) if is_certain else None
    return value if isinstance(value, Call) and callee_name(value) in CLOCKS else None


def _steps(values: Sequence[Value], frame: Frame | None) -> Iterator[Ref]:
    """In order, with the body of each helper in place of its call."""
    current().spend()
    for value in values:
        ref = Ref(value, frame)
        helpers = calls.helpers_called(ref)
        if len(helpers) == 1 and not helpers[0].function.body.is_broken:
            yield from _steps(helpers[0].function.body.values, helpers[0])
        elif not isinstance(value, Definition | Return):
            yield ref


def _is_amortised(work: Ref, earlier: Sequence[Ref]) -> bool:
    """It is the last of many turns, over data or with a wait in each, so that little is left unmeasured."""
    loops = [
        index for index, each in enumerate(earlier) if isinstance(each.value, Loop) and nesting.is_inside(work, each)
    ]
    if not loops:
        return False
    turn = earlier[loops[0] :]
    return len(loops) > 1 or not _counts_turns(turn[0].value) or any(map(_may_wait, turn))


def _counts_turns(loop: Value) -> bool:
    turns = loop.iterable if isinstance(loop, Loop) else None
    if isinstance(turns, Call) and callee_name(turns) in containers.ITERATION_WRAPPERS:
        turns = turns.argument(0)
    return turns is not None and callee_name(turns) in ("range", "tqdm.trange")


def _is_heavy(ref: Ref) -> bool:
    value = ref.value
    if isinstance(value, Op):
        return value.operator == "@"
    if not isinstance(value, Call):
        return False
    if kinds.operation(ref):
        return value.name in HEAVY_OPERATIONS or callee_name(value).startswith("torch.fft.")
    return _module_called(ref) is not None


def _computes(ref: Ref) -> bool:
    if isinstance(ref.value, Op):
        return kinds.is_tensor(ref)
    row = kinds.operation(ref)
    return row is not None and row.result is Result.NEW and row.keeps_graph


def _module_called(ref: Ref) -> Ref | None:
    call = ref.value
    if not isinstance(call, Call) or callee_name(call):
        return None
    called = ref.at(call.receiver if call.name == "forward" and call.receiver else call.func)
    found = kinds.kind(called)
    is_placed = found is Kind.UNKNOWN and call.name not in TENSOR_METHODS and _was_moved(called)
    return called if (found is Kind.MODULE or is_placed) and not objects.class_of(ref) else None


def _was_moved(called: Ref) -> bool:
    """What is moved to a device and then called is a Module, whoever built it."""
    made = [each.value for each in sources.sources(called)]
    return bool(made) and all(isinstance(each, Call) and each.name in ("to", "cuda") for each in made)


def _runs_on_gpu(ref: Ref) -> bool:
    value = ref.value
    inputs = value.children() if not isinstance(value, Call) else value.arguments
    involved = [_module_called(ref), *map(ref.at, inputs)]
    if isinstance(value, Call) and value.receiver and not callee_name(value) and kinds.operation(ref):
        involved.append(ref.at(value.receiver))
        if value.name == "backward":  # the criterion may be out of sight, but not what it was given
            losses = sources.local_sources(ref.at(value.receiver))
            involved += [each.at(part) for each in losses if isinstance(each.value, Call) for part in each.value.args]
    return any(each and may_be_on_gpu(each) for each in involved)


def _may_wait(ref: Ref) -> bool:
    """Code that we cannot see may."""
    value = ref.value
    if isinstance(value, Call):
        return _call_may_wait(ref, value)
    if _needs_contents(ref):
        return True
    is_formatted = isinstance(value.node, cst.FormattedString) or (
        isinstance(value, Op) and value.operator == "%" and kinds.kind(ref) is Kind.STRING
    )
    return isinstance(value, Unparsed) or (is_formatted and not _are_plain(ref, value.children()))


def _call_may_wait(ref: Ref, call: Call) -> bool:
    name = callee_name(call)
    if call.name in WAITING_METHODS or name in ("torch.tensor", "torch.as_tensor"):
        return True
    if row := kinds.operation(ref):
        return row.syncs
    if _module_called(ref):
        return _module_waits(ref)
    if name in CLOCKS or name in NEVER_WAIT or call.name in ("append", "zero_grad", "eval", "train"):
        return False
    if call.name == "step" and call.receiver:
        return kinds.kind(ref.at(call.receiver)) not in (Kind.OPTIMIZER, Kind.SCHEDULER)
    is_builtin = bool(name) and "." not in name
    return not (is_builtin and _are_plain(ref, call.arguments))


def _needs_contents(ref: Ref) -> bool:
    """A branch on a tensor, or a selection by one, since a mask has to be counted."""
    value = ref.value
    if isinstance(value, Branch):
        tests = (test for test, _ in constants.implied(value.test, value.taken))
        needed = [each for test in tests for each in (test, *test.children()) if not _tests_identity(test)]
    else:
        needed = [value.index, *value.index.children()] if isinstance(value, Item) else []
        made = (
            each.value
            for index in needed
            if isinstance(index, Name | Op)
            for each in sources.local_sources(ref.at(index))
        )
        if any(isinstance(each, Op) and each.operator in _MASKING for each in made):
            return True
    return any(map(_is_tensor, map(ref.at, needed)))


def _is_tensor(ref: Ref) -> bool:
    return meetings.is_tensor_on(ref, placement.devices(ref))


def _tests_identity(test: Value) -> bool:
    return callee_name(test) == "isinstance" or (isinstance(test, Op) and test.operator in ("is", "is not"))


def _module_waits(call: Ref) -> bool:
    """Its own code or that of its layers waits, or it is a library's model that is known to."""
    makers = (callee_name(each) for each in layers.called_objects(call))
    stages = (
        each
        for held in layers.called_objects(call)
        if callee_name(held) == layers.SEQUENTIAL
        for each in layers.possible_stages(held)
    )
    owners = (cls for stage in stages for cls in objects.classes_of(stage))
    forwards = filter(None, (classes.method(classes.lineage(cls), "forward") for cls in owners))
    entered = (frame.function for frame in calls.callees(call))
    return any(map(host.model_waits, makers)) or any(map(_function_waits, chain(entered, forwards)))


@remembered(on_cycle=False, in_any_run=True)
def _function_waits(function: Function) -> bool:
    for ref in map(Ref, function.body.values):
        call = ref.value
        if not isinstance(call, Call):
            if _needs_contents(ref) or (isinstance(call, Loop) and call.iterable is None):
                return True
        elif name := callee_name(call):
            row = kinds.operation(ref)
            is_cast = name in ("int", "float", "bool", "print") and any(map(_is_tensor, map(Ref, call.args)))
            if (
                is_cast
                or (name == "torch.where" and len(call.arguments) == 1)
                or host.function_waits(name)
                or (row and row.syncs)
            ):
                return True
        elif call.name in WAITING_METHODS or (row.syncs if (row := kinds.operation(ref)) else _module_waits(ref)):
            return True
    return False


def _are_plain(ref: Ref, values: Sequence[Value]) -> bool:
    return all(kinds.kinds(ref.at(each)) <= _PLAIN for each in values)
