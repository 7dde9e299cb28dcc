"""Clashes that a missing move causes, once the callers have said where the arguments are."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.devices import clashes, device_tests, placement, targets
from torchwise.flow.devices.clashes import Cause, Clash
from torchwise.flow.devices.device import Device, Devices, Where, all_cpu, has_cpu
from torchwise.flow.devices.meetings import Meeting
from torchwise.flow.devices.resolution import resolved
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Name, Op, Value
from torchwise.flow.resolve import constants, kinds, objects, roles
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import MAKER_WORDS

#: Code that holds one of these feeds a model.
DRIVER_WORDS = frozenset({"backward", "eval", "no_grad", "inference_mode", "DataLoader", "from_numpy"})


@fact(on_cycle=None)
def mismatch(ref: Ref) -> Clash | None:
    """`elsewhere` holds the one named device that is most surely a GPU."""
    for meeting in clashes.meetings_of(ref):
        if len(meeting.operands) == 2 and not all(map(_is_placed, meeting.operands)):
            continue
        local = [placement.devices(each) for each in meeting.operands]
        for clash in (*_left_here(meeting, local), *_left_by_callers(meeting, local), *_on_two_gpus(meeting, local)):
            return clash
    return None


@remembered(on_cycle=False)
def is_worth_searching(function: Function) -> bool:
    """A Module's own methods follow their inputs, so only a move in them can cause a mismatch."""
    if not device_tests.may_use_gpu(function):
        return False
    calls = function.body.calls
    if any(map(_names_device, calls)):
        return True
    is_driver = function.is_module_level or any(map(function.mentions, DRIVER_WORDS))
    return (is_driver or any(map(_makes_tensor, calls))) and roles.module_class(function) is None


def _makes_tensor(call: Call) -> bool:
    given = call.keywords.get("device")
    return (call.name in MAKER_WORDS and given is None) or (given is not None and not _is_borrowed(given))


def _names_device(call: Call) -> bool:
    given = call.argument(0, "device") if call.name == "to" else None
    return call.name in ("cpu", "cuda") or (given is not None and not _is_borrowed(given))


def _is_borrowed(given: Value) -> bool:
    """It is a dtype, or the device of a tensor."""
    if "type" in getattr(given, "name", "").lower():
        return True
    if isinstance(given, Name):
        return all(each and isinstance(each.value, Attr) and _is_borrowed(each.value) for each in given.definitions)
    if not isinstance(given, Attr):
        return False
    if given.name == "device":
        return not objects.is_self(given.base) and kinds.is_tensor(given.base)
    return "device" not in given.name and kinds.kind(given) is Kind.DTYPE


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
        is_blamed = clashes.blame(clash) is Cause.MISSING_MOVE and (is_always or clashes.is_default_made(clash.cpu))
        if is_blamed and (moved := _named(resolved(clash.elsewhere))) and not _is_harmless(clash, moved[0]):
            cpu = clash.cpu._replace(is_presumed=clash.cpu.is_presumed or not is_always)
            yield clash._replace(cpu=cpu, elsewhere=moved)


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
        if (moved := _named(clash.elsewhere)) and clashes.blame(clash) is Cause.MISSING_MOVE:
            yield clash._replace(elsewhere=moved)


def _on_two_gpus(meeting: Meeting, local: list[Devices]) -> Iterator[Clash]:
    single = [(each, found[0]) for each, found in zip(meeting.operands, local, strict=True) if len(found) == 1]
    placed = [(each, device) for each, device in single if device.where is Where.NAMED]
    if len(placed) > 1 and not any(device.moves_inputs for _, device in placed):
        (other, first), (behind, second) = placed[:2]
        indices = {_index(first), _index(second)}
        if len(indices) == 2 and None not in indices:
            yield Clash(meeting, behind, second, other, (first,))


def _index(device: Device) -> int | None:
    return targets.gpu_index(device.subject) if device.subject else None


def _named(found: Devices) -> Devices:
    return tuple(sorted((each for each in found if each.where is Where.NAMED), key=lambda each: -each.gpu)[:1])
