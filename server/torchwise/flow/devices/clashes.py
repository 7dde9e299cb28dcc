"""Meetings at which one operand is on the CPU and another need not be."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import conditions
from torchwise.flow.devices import device_tests, meetings, placement, presumption, targets, ties
from torchwise.flow.devices.device import Device, Devices, Where, has_cpu, off_cpu
from torchwise.flow.devices.meetings import Meeting
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Element, Handler, Item, Op, Param, Part, Value
from torchwise.flow.resolve import calls, evidence, kinds, layers, roles, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import CPU_CONSTRUCTORS, FACTORIES


class Clash(NamedTuple):
    meeting: Meeting
    #: The operand that was left behind, and one of its devices.
    behind: Ref
    cpu: Device
    other: Ref
    elsewhere: Devices

    @property
    def calls_other(self) -> bool:
        """`other` is the Module that is run, and no output of one."""
        use = self.other.value.parent
        is_run = isinstance(use, Attr) or (isinstance(use, Call) and use.func is self.other.value)
        return is_run and self.other == self.meeting.operands[0]


class Cause(enum.Enum):
    ATTRIBUTE = enum.auto()  # a Module keeps the tensor in a plain attribute
    FACTORY = enum.auto()  # code that should follow its inputs makes the tensor without a device
    MISSING_MOVE = enum.auto()


def blame(clash: Clash) -> Cause:
    origin, holder = clash.cpu.origin, clash.cpu.held_by
    if origin is None or not is_default_made(clash.cpu):
        return Cause.MISSING_MOVE
    if holder and holder.value.function.name == "__init__":
        return Cause.ATTRIBUTE
    function = origin.value.function
    follows = any(each.where is Where.FOLLOWS for each in clash.elsewhere)
    is_generic = follows or roles.module_class(function) is not None
    return Cause.FACTORY if is_generic and not function.is_module_level else Cause.MISSING_MOVE


def clashes_among(meeting: Meeting, found: Sequence[Devices]) -> Iterator[Clash]:
    if any(each.moves_inputs for each in found[0]) or not any(map(has_cpu, found)) or _joins_containers(meeting):
        return
    for behind, left in zip(meeting.operands, found, strict=True):
        stuck = [each for each in left if each.is_cpu and not (each.may_be_scalar and meeting.takes_scalars)]
        for other, right in zip(meeting.operands, found, strict=True) if stuck else ():
            if (known := off_cpu(right)) and _has_device(other, known, meeting):
                yield from (Clash(meeting, behind, each, other, known) for each in stuck)
                break


@fact(on_cycle=())
def meetings_of(ref: Ref) -> Sequence[Meeting]:
    """The meeting at a value, or those that it leads to in the project's own code."""
    value = ref.value
    if own := meetings.meeting_at(ref):
        return [own] if _may_clash(own) else []
    if not (isinstance(value, Call) and value.arguments and calls.callees(ref) and _may_differ(ref, value)):
        return []
    return list(ties.meetings_in_callees(ref))


def _may_clash(meeting: Meeting) -> bool:
    found = (each.where for operand in meeting.operands for each in placement.devices(operand))
    return len(meeting.operands) > 1 and any(each in (Where.CPU, Where.NAMED) for each in found)


def _may_differ(ref: Ref, call: Call) -> bool:
    """Spares reading the callee when all that goes in is on one side."""
    passed = {each.where for argument in call.arguments for each in placement.devices(ref.at(argument))}
    if passed <= {Where.UNKNOWN}:
        return False
    owners = filter(None, (call.func, call.receiver))
    passed |= {each.where for owner in owners for each in placement.devices(ref.at(owner))}
    return Where.CPU in passed or {Where.NAMED, Where.FOLLOWS} <= passed


def is_excused(ref: Ref) -> bool:
    """It may run only on the CPU, or only after a failure, or its own failure is expected."""
    is_fallback = any(isinstance(each, Handler) for each in ref.value.blocks())
    if is_fallback or conditions.is_failure_expected(ref) or roles.is_test(ref.value.function):
        return True
    return device_tests.may_be_host_only(ref)


def _joins_containers(meeting: Meeting) -> bool:
    """`+`, `*`, `|` and `==` also work on lists, tuples and dicts, whose tensors then do not meet."""
    is_operator = isinstance(meeting.at.value, Op)
    return is_operator and any(Kind.CONTAINER in kinds.kinds(each) for each in meeting.operands)


def clashes_of_made(maker: Value) -> Iterator[Clash]:
    """Where a new CPU tensor, or one computed from it, meets a value that is not on the CPU."""

    def is_from_maker(ref: Ref) -> bool:
        return any(_is_from(each, maker) for each in placement.devices(ref))

    def through(use: uses.Use) -> list[Ref]:
        result = result_of(use)
        return [result] if result and (is_from_maker(result) or _is_loss_built_on(use)) else []

    if not is_from_maker(Ref(maker)):
        return
    followed = uses.follow(maker, through).uses
    for use in () if any(map(_draws_others, followed)) else followed:
        for meeting in meetings_of(result) if (result := result_of(use)) else ():
            found = clashes_among(meeting, [presumption.devices_or_presumed(each) for each in meeting.operands])
            for clash in (each for each in found if _is_from(each.cpu, maker)):
                yield from () if _is_worked_out_on_host(clash) or is_excused(result or meeting.at) else (clash,)


def _is_loss_built_on(use: uses.Use) -> bool:
    layer = layers.layer_of(use.ref.at(use.consumer))
    return layer is not None and layer.is_loss


def _draws_others(use: uses.Use) -> bool:
    """In `other.to(made.device)`, the author lets the new tensor decide."""
    read = use.consumer
    return (
        isinstance(read, Attr) and read.name == "device" and isinstance(read.parent, Call) and read.parent.name == "to"
    )


def _is_from(device: Device, maker: Value) -> bool:
    return device.is_cpu and device.origin is not None and device.origin.value is maker


def _is_worked_out_on_host(clash: Clash) -> bool:
    """The result is then moved, so the author takes a side argument, such as lengths, to be on the CPU."""
    subjects = [each.subject.value for each in clash.elsewhere if each.where is Where.FOLLOWS and each.subject]
    if not subjects or any(isinstance(each, Param) and each.is_receiver for each in subjects):
        return False
    function = clash.meeting.at.value.function

    def through(use: uses.Use) -> list[Ref]:
        result = result_of(use)
        is_alone = result and result.value.function is function and not meetings.meeting_at(result)
        return [result] if result and is_alone else []

    calls = (use.method_call for use in uses.follow(clash.meeting.at, through).uses)
    return any(call and call.function is function and _moves_elsewhere(call, subjects) for call in calls)


def _moves_elsewhere(call: Call, subjects: list[Value]) -> bool:
    found = off_cpu(targets.destination(call) or ()) if targets.is_move(call) else ()
    return any(each.subject and each.subject.value not in subjects for each in found)


def result_of(use: uses.Use) -> Ref | None:
    """The expression that a use computes from the value."""
    consumer = use.method_call or use.consumer
    return use.ref.at(consumer) if isinstance(consumer, Call | Op | Attr | Item | Part | Element) else None


def is_default_made(device: Device) -> bool:
    """A factory made it, and was given no device."""
    name = callee_name(device.origin) if device.origin and device.is_default else ""
    return name in FACTORIES or name in CPU_CONSTRUCTORS


def is_moved_at_once(value: Value) -> bool:
    call = value.parent.parent if isinstance(value.parent, Attr) else None
    return isinstance(call, Call) and targets.is_move(call) and targets.destination(call) is not None


def _has_device(operand: Ref, found: Devices, meeting: Meeting) -> bool:
    call = meeting.at.value
    if isinstance(call, Call) and operand.value is call.receiver and evidence.is_tensor_call(call):
        return True
    if isinstance(call, Call) and not meeting.takes_scalars:
        is_input = (
            operand is meeting.operands[0]
            or operand.value in (call.argument(0), call.argument(1))
            or len(call.args) < 2
        )
        if is_input and (layers.called_objects(meeting.at) or kinds.kind(operand) in (Kind.UNKNOWN, Kind.TENSOR)):
            return True
    is_product = isinstance(call, Op) and call.operator == "@" and kinds.kind(operand) is Kind.UNKNOWN
    return is_product or meetings.is_tensor_on(operand, found) or kinds.is_module(operand)
