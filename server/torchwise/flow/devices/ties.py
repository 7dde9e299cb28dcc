"""The arguments of a call that meet inside the project's own code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from torchwise.flow.devices import device_tests, meetings, placement, targets
from torchwise.flow.devices.device import Where, all_cpu
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, current, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import (
    Attr,
    Branch,
    Call,
    Item,
    Op,
    Param,
    Part,
    Value,
)
from torchwise.flow.models import trainable
from torchwise.flow.resolve import (
    attributes,
    calls,
    constants,
    layers,
    roles,
)
from torchwise.flow.resolve.names import callee_name


class Tie(NamedTuple):
    """Two parameters of a function, or `self` and one, that meet in it."""

    first: Param
    second: Param
    meeting: meetings.Meeting


def meetings_in_callees(ref: Ref) -> Iterator[meetings.Meeting]:
    """The arguments of a call of the project's own code that meet inside, whichever function it runs."""
    frames = calls.callees(ref)
    found = [dict(_tied_arguments(frame)) for frame in frames]
    if frames and not any(found) and (presumed := _presumed_forward(ref, frames)):
        yield presumed
    for operands, meeting in found[0].items() if found else ():
        if all(operands in each for each in found):
            yield meeting._replace(operands=operands)


def takes_input(forward: Function) -> bool:
    return any(tie.first.is_receiver and tie.second.index == 1 for tie in _ties_of(forward))


def _ties_of(function: Function) -> Sequence[Tie]:
    """Shared answers rest on one another only so deep. A longer chain of helpers is read within one of them."""
    return _shared_ties(function) if current().level < Budget.SEARCHES.limit else _ties(function)


@shared(on_cycle=(), searches=True)
def _shared_ties(function: Function) -> Sequence[Tie]:
    return _ties(function)


@remembered(on_cycle=())
def _ties(function: Function) -> Sequence[Tie]:
    found: dict[tuple[Param, Param], meetings.Meeting] = {}
    for value in function.body.values:
        if not isinstance(value, Call | Op):
            continue
        own = meetings.meeting_at(value)
        for meeting in [own] if own else meetings_in_callees(Ref(value)) if isinstance(value, Call) else ():
            followed = dict.fromkeys(filter(None, (_followed(each, meeting) for each in meeting.operands)))
            for first, second in combinations(sorted(followed, key=lambda each: each.order), 2):
                known = found.get((first, second))
                is_better = known is None or (known.takes_scalars and not meeting.takes_scalars)
                if is_better and not device_tests.is_under_device_test(Ref(value)):
                    is_optional = any(isinstance(each, Branch) for each in value.blocks())
                    found[first, second] = meeting._replace(
                        certainty=min(meeting.certainty, proven_if(not is_optional))
                    )
        if found and len(function.body.params) == 2:
            break
    return [Tie(first, second, meeting) for (first, second), meeting in found.items()]


def _presumed_forward(ref: Ref, frames: Sequence[Frame]) -> meetings.Meeting | None:
    """We lose the input inside this Module, but it has weights and we see it move nothing."""
    call = ref.value
    if not (isinstance(call, Call) and call.args) or roles.module_class(call.function):
        return None
    if not all(frame.function.name == "forward" and frame.receiver for frame in frames) or call.name == "forward":
        return None
    module = ref.at(call.func)
    is_moved = any(each.where is Where.NAMED for each in placement.devices(module))
    is_moved = is_moved and trainable.weights(module) >= trainable.Weights.LIKELY
    if not (is_moved or all(frame.receiver and _builds_weights(frame.receiver) for frame in frames)):
        return None
    if any(takes_input(frame.function) or _may_move_input(frame.function) for frame in frames):
        return None
    return meetings.Meeting(ref, [module, ref.at(call.args[0])], certainty=Certainty.PRESUMED)


def _builds_weights(instance: Ref) -> bool:
    made = (call for frame in attributes.construction(instance) for call in frame.function.body.calls)
    return any((layer := layers.layer_of(Ref(call))) and layer.has_weights and not call.guards() for call in made)


@remembered(on_cycle=False, in_any_run=True)
def _may_move_input(function: Function) -> bool:
    for call in (call for inner in function.with_nested() for call in inner.body.calls):
        if call.receiver and (targets.is_move(call) or call.name == "type_as"):
            if targets.destination(call) is not None and not _is_made_on_cpu(call.receiver):
                return True
        elif callee_name(call).startswith("torch.nn.parallel.") or any(
            _may_move_input(frame.function) for frame in calls.callees(call)
        ):
            return True
    return False


def _is_made_on_cpu(value: Value) -> bool:
    """Unlike an input that has been brought there."""
    found = placement.devices(value)
    return all_cpu(found) and all(each.is_default for each in found)


def _followed(operand: Ref, meeting: meetings.Meeting) -> Param | None:
    """The parameter that an operand is computed from, or is an entry of, if nothing has moved it."""
    found = placement.devices(operand)
    subjects = {each.subject.value if each.where is Where.FOLLOWS and each.subject else None for each in found}
    if len(subjects) > 1:
        # In a loop, a later turn may take what the Module's own layers made of it.
        subjects = {each for each in subjects if not (isinstance(each, Param) and each.is_receiver)}
    subject = subjects.pop() if len(subjects) == 1 else None
    if meeting.takes_scalars and any(each.may_be_scalar for each in found):
        return None
    if isinstance(subject, Attr | Item | Part) and not meeting.takes_scalars:
        return _followed(Ref(subject.base), meeting)
    return subject if isinstance(subject, Param) and subject.function is operand.value.function else None


def _tied_arguments(frame: Frame) -> Iterator[tuple[tuple[Ref, ...], meetings.Meeting]]:
    call = frame.call
    if call is None or frame.function.name == "__init__":
        return
    for tie in _ties_of(frame.function):
        passed = tuple(filter(None, (_argument(param, frame, call) for param in (tie.first, tie.second))))
        at = tie.meeting.at.value
        place = Ref(at, frame if at.function is frame.function else None)
        if len(passed) == 2 and not (place.frame and constants.is_dead(place)):
            yield passed, tie.meeting._replace(at=place)


def _argument(param: Param, frame: Frame, call: Call) -> Ref | None:
    if not param.is_receiver:
        return calls.argument_for(param, frame)
    if calls.is_super_call(call):
        return Ref(call.function.body.params[0], frame.caller)
    owner = call.receiver if call.name == frame.function.name else call.func
    return Ref(owner, frame.caller) if owner else None
