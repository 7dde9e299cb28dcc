"""Clashes that a missing move causes, once the callers have said where the arguments are."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from torchwise.flow.devices import clashes, module_moves, placement, programs, targets
from torchwise.flow.devices.clashes import Cause, Clash
from torchwise.flow.devices.device import UNKNOWN, Device, Devices, Gpu, Where, all_cpu, has_cpu
from torchwise.flow.devices.meetings import Meeting
from torchwise.flow.devices.resolution import resolved
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Name, Op, Read, Value
from torchwise.flow.resolve import calls, constants, kinds, objects, roles
from torchwise.flow.resolve.names import qualified_name
from torchwise.spec.kinds import is_dtype
from torchwise.spec.pytorch.devices import MAKER_WORDS
from torchwise.spec.topics import Topic, suggests

#: Code that holds one of these feeds a model.
DRIVER_WORDS = frozenset({"backward", "eval", "no_grad", "inference_mode", "DataLoader", "from_numpy"})


@fact(on_cycle=None)
def mismatch(ref: Ref) -> Clash | None:
    """`elsewhere` holds the one named device that is most surely a GPU."""
    for meeting in clashes.meetings_of(ref):
        if len(meeting.operands) == 2 and not all(map(_is_placed, meeting.operands)):
            continue
        local = [placement.devices(each) for each in meeting.operands]
        for clash in chain(_left_here(meeting, local), _left_by_callers(meeting, local), _on_two_gpus(meeting, local)):
            if not clashes.is_excused(ref) and certainty(clash):
                return clash
    return None


def certainty(clash: Clash) -> Certainty:
    """Most programs do run, so a mismatch that rests on two presumptions is more likely our mistake."""
    moved = clash.elsewhere[0]
    sides = [_confirmed(clash.behind, clash.cpu), _confirmed(clash.other, moved)]
    # A moved Module that we have read, and that moves nothing, leaves no real doubt that it needs its input there.
    is_read = clash.calls_other and calls.callees(clash.meeting.at)
    if [*sides, *([] if is_read else [clash.meeting.certainty])].count(Certainty.PRESUMED) > 1:
        return Certainty.UNKNOWN
    return min(*sides, clash.meeting.certainty, proven_if(moved.gpu >= Gpu.POSSIBLE))


def _confirmed(operand: Ref, device: Device) -> Certainty:
    """A Module is looked at again, this time in the order in which the program runs."""
    if not (isinstance(operand.value, Read) and kinds.is_module(operand)):
        is_output = device.is_cpu and device.origin and device.origin != operand and kinds.is_module(device.origin)
        is_traced = UNKNOWN[0] not in placement.devices(operand)
        return _by_absence(operand, device) if is_output else min(device.certainty, proven_if(is_traced))
    reached = module_moves.last_placed(operand)
    agreeing = [each for each in reached.settings if each.state and has_cpu(each.state) is device.is_cpu]
    if reached.certainty is Certainty.PROVEN:
        is_shown = len(agreeing) == len(reached.settings) if device.is_cpu else bool(agreeing)
        return Certainty.PROVEN if is_shown else Certainty.UNKNOWN
    return _by_absence(operand, device) if device.is_cpu else device.certainty


def _by_absence(operand: Ref, device: Device) -> Certainty:
    """That nothing moves a Module is worth saying only while it stays with the code that has built it."""
    ours, builder = operand.value.function, (device.origin or operand).value.function
    is_near = builder is ours or builder is ours.parent or (builder.owner is not None and builder.owner is ours.owner)
    return Certainty.PRESUMED if is_near else Certainty.UNKNOWN


@remembered(on_cycle=False, in_any_run=True)
def is_worth_searching(function: Function) -> bool:
    """A Module's own methods follow their inputs, so only a move in them can cause a mismatch."""
    if not programs.speaks_of_gpu(function.module):
        return False
    calls = function.body.calls
    if function.is_module_level or any(map(_names_device, calls)):
        return True
    is_driver = any(map(function.mentions, DRIVER_WORDS))
    return (is_driver or any(map(_makes_tensor, calls))) and roles.module_class(function) is None


def _makes_tensor(call: Call) -> bool:
    given = call.keywords.get("device")
    return (call.name in MAKER_WORDS and given is None) or (given is not None and not _is_borrowed(given))


def _names_device(call: Call) -> bool:
    given = call.argument(0, "device") if call.name == "to" else None
    return call.name in ("cpu", "cuda") or (given is not None and not _is_borrowed(given))


def _is_borrowed(given: Value) -> bool:
    """It is a dtype, or the device of a tensor."""
    if suggests(getattr(given, "name", ""), Topic.DTYPE):
        return True
    if isinstance(given, Name):
        return all(each and isinstance(each.value, Attr) and _is_borrowed(each.value) for each in given.definitions)
    if isinstance(given, Attr) and given.name == "device":
        return not objects.is_self(given.base) and kinds.is_tensor(given.base)
    return is_dtype(qualified_name(given))


def is_repeated(value: Value, clash: Clash) -> bool:
    """An earlier mismatch of its function has the same cause."""
    cause = _cause(clash)
    earlier = (each for each in value.function.body.values[: value.order] if isinstance(each, Call | Op))
    return any((other := mismatch(each)) and _cause(other) is cause for each in earlier)


def _is_placed(operand: Ref) -> bool:
    return any(each.where is not Where.UNKNOWN for each in placement.devices(operand))


def _cause(clash: Clash) -> Value | None:
    return clash.cpu.origin.value if clash.cpu.origin else None


def _left_here(meeting: Meeting, local: list[Devices]) -> Iterator[Clash]:
    for clash in clashes.clashes_among(meeting, local):
        is_always = all_cpu(placement.devices(clash.behind)) or _is_first_turn(clash.behind.value)
        is_blamed = is_always and clashes.blame(clash) is Cause.MISSING_MOVE
        if is_blamed and (moved := _named(resolved(clash.elsewhere))) and not _is_harmless(clash, moved[0]):
            yield clash._replace(elsewhere=moved)


def _is_harmless(clash: Clash, moved: Device) -> bool:
    """The caller gives a wrapper that moves its inputs, or both moves spell their device alike."""
    if moved.moves_inputs and clash.calls_other:
        return True
    move = clash.cpu.origin.value if clash.cpu.origin else None
    given = move.argument(0, "device") if isinstance(move, Call) and move.name == "to" else None
    return bool(given and moved.subject and constants.is_same_expression(given, moved.subject.value))


def _is_first_turn(value: Value) -> bool:
    """Only a later turn of its loop could find it elsewhere."""
    own = value.definitions if isinstance(value, Name) and value.carried else (None,)
    return all(each and all_cpu(placement.devices(each)) for each in own)


def _left_by_callers(meeting: Meeting, local: list[Devices]) -> Iterator[Clash]:
    """One operand is moved here, and no caller moves the other. Two arguments are compared at the call instead."""
    if not any(map(_named, local)) or any(map(has_cpu, local)):
        return
    found = [passed if all_cpu(passed := resolved(each)) else each for each in local]
    for clash in clashes.clashes_among(meeting, found):
        moved = _named(clash.elsewhere)
        # A caller that asks for the CPU passes that on, unless the program names a GPU.
        is_apart = moved and (clash.cpu.is_default or moved[0].gpu >= Gpu.POSSIBLE)
        if is_apart and clashes.blame(clash) is Cause.MISSING_MOVE:
            yield clash._replace(elsewhere=moved)


def _on_two_gpus(meeting: Meeting, local: list[Devices]) -> Iterator[Clash]:
    single = [(each, found[0]) for each, found in zip(meeting.operands, local, strict=True) if len(found) == 1]
    placed = [(each, device) for each, device in single if device.where is Where.NAMED]
    if len(placed) > 1 and not any(device.moves_inputs for _, device in placed):
        (other, first), (behind, second), *_ = placed
        indices = {_index(first), _index(second)}
        if len(indices) == 2 and None not in indices:
            yield Clash(meeting, behind, second, other, (first,))


def _index(device: Device) -> int | None:
    return targets.gpu_index(device.subject) if device.subject else None


def _named(found: Devices) -> Devices:
    best = max((each for each in found if each.where is Where.NAMED), key=lambda each: each.gpu, default=None)
    return (best,) if best else ()
