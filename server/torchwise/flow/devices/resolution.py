"""Asks the callers where an argument is."""

from __future__ import annotations

from torchwise.flow.devices import device_tests, placement
from torchwise.flow.devices.device import UNKNOWN, Device, Devices, Gpu, Where, all_cpu, following, union
from torchwise.flow.ir.inquiry import Ref, as_ref, fact
from torchwise.flow.ir.values import Attr, Element, Item, Param, Part, Value
from torchwise.flow.resolve import callers, sources


def device_of(subject: Value | Ref) -> Device:
    """The one device of a tensor or Module. Where callers disagree, it is that of the argument."""
    local = placement.devices(as_ref(subject))
    for found in (resolved(local), local):
        if len({each.where for each in found}) == 1 and found[0].where is not Where.UNKNOWN:
            return max(found, key=lambda each: each.gpu)
    return UNKNOWN[0]


def may_be_on_gpu(subject: Value | Ref) -> bool:
    """On some path, it was made on or moved to a device for which the program names a GPU."""
    return any(each.gpu >= Gpu.POSSIBLE for each in resolved(placement.devices(as_ref(subject))))


def resolved(found: Devices) -> Devices:
    """What is left following an argument has callers that we cannot see."""
    return union(_passed(each) if each.where is Where.FOLLOWS else (each,) for each in found)


def _passed(device: Device) -> Devices:
    assert device.subject is not None
    found = _from_callers(device.subject)
    return tuple(each._replace(may_be_scalar=True) for each in found) if device.may_be_scalar else found


@fact(on_cycle=())
def _from_callers(subject: Ref) -> Devices:
    value = subject.value
    if isinstance(value, Param) and value.is_receiver:
        frames = callers.callers(value.function).frames
        return union(resolved(placement.devices(Ref(value, frame))) for frame in frames) or following(subject)
    return union(_unseen(each) if each == subject else _of_argument(each) for each in sources.upstream(subject))


def _of_argument(argument: Ref) -> Devices:
    found = resolved(placement.devices(argument))
    is_kept_away = not all_cpu(found) and device_tests.is_in_host_branch(argument)
    return (Device(Where.UNKNOWN, gpu=Gpu.NO),) if is_kept_away else found


def _unseen(subject: Ref) -> Devices:
    value = subject.value
    if isinstance(value, Param):
        return following(subject)
    assert isinstance(value, Attr | Item | Part | Element)
    found = resolved(placement.devices(subject.at(value.base)))
    if isinstance(value, Attr):
        return tuple(each if each.is_elsewhere else UNKNOWN[0] for each in found)
    return tuple(each._replace(may_be_scalar=True) if each.is_cpu else each for each in found)
