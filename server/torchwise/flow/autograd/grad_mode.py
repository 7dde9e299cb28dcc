"""Whether autograd records at a point of the program."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Read, Return, Value, With
from torchwise.flow.resolve import attributes, callers, calls, classes, constants, roles, sources, uses
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve

_SWITCHES = {"torch.no_grad": False, "torch.inference_mode": False, "torch.enable_grad": True}

_EVALUATION_HOOKS = frozenset({"validation_step", "val_step", "eval_step", "test_step", "predict_step"})


class Mode(enum.Enum):
    ON = enum.auto()
    OFF = enum.auto()
    MIXED = enum.auto()  # on for some callers, off for others
    UNKNOWN = enum.auto()


class GradMode(NamedTuple):
    mode: Mode
    #: The context, decorator or call that set it.
    origin: Value | None = None


_ON, _UNKNOWN = GradMode(Mode.ON), GradMode(Mode.UNKNOWN)


@fact(on_cycle=_ON)
def grad_mode(ref: Ref) -> GradMode:
    """A function with no visible caller runs with autograd on, unless a framework calls it."""
    if local := local_grad_mode(ref):
        return local
    function, frame = ref.value.function, ref.frame
    if frame and frame.call:
        return grad_mode(Ref(frame.call, frame.caller))
    if function.is_module_level:
        return _ON
    known = callers.callers(function)
    sites = [Ref(each.call, each.caller) for each in known.frames if each.call] + [Ref(call) for call in known.possible]
    if known.has_broken_caller:
        return _UNKNOWN
    sites = sites or _indirect_calls(function)
    return _joined(map(grad_mode, sites)) if sites else _without_callers(function)


@fact(on_cycle=None)
def local_grad_mode(ref: Ref) -> GradMode | None:
    """What the function's own blocks, calls and decorators set."""
    value = ref.value
    for block in value.blocks():
        if isinstance(block, With) and (found := switch(ref.at(block.context))):
            return found
    body = value.function.body
    if value.function.mentions("set_grad_enabled"):
        for call in reversed(body.calls):
            if call.order < value.order and call.is_discarded and callee_name(call) == "torch.set_grad_enabled":
                return switch(ref.at(call)) if set(call.guards()) <= set(value.guards()) else _UNKNOWN
    decorated = next((found for each in body.decorators if (found := switch(ref.at(each)))), None)
    return decorated or (_UNKNOWN if _may_be_switched_for_good(value.function) else None)


@fact(on_cycle=None)
def switch(ref: Ref) -> GradMode | None:
    """The mode that a context manager or decorator sets, if it sets one."""
    value = ref.value
    name = callee_name(value) or qualified_name(value)
    setting = value.argument(0, "mode") if isinstance(value, Call) else None
    if name == "torch.set_grad_enabled" or (name == "torch.inference_mode" and setting):
        verdict = constants.truth(ref.at(setting)) if setting else None
        is_on = verdict is (name == "torch.set_grad_enabled")
        return GradMode(Mode.UNKNOWN if verdict is None else Mode.ON if is_on else Mode.OFF, value)
    if name:
        return GradMode(Mode.ON if _SWITCHES[name] else Mode.OFF, value) if name in _SWITCHES else None
    if isinstance(value, Call) and (yields := calls.yielded(ref)):
        return next((found for each in yields if (found := local_grad_mode(each))), None)
    target = resolve(value.func if isinstance(value, Call) else value)
    scope = target if isinstance(target, Function) else getattr(target, "scope", None)
    if scope and any(scope.mentions(word) for word in ("no_grad", "inference_mode", "set_grad_enabled")):
        return GradMode(Mode.UNKNOWN, value)
    inner = ref.at(value.func) if isinstance(value, Call) and sources.sources(ref) == [ref] else ref
    options = [switch(each) for each in sources.local_sources(inner) if each != ref]
    return _joined(each or _UNKNOWN for each in options) if any(options) else None


def _may_be_switched_for_good(function: Function) -> bool:
    """Its object's constructor calls `set_grad_enabled`."""
    owner = function.owner if function.module.mentioning("set_grad_enabled") else None
    constructor = classes.method([owner], "__init__") if owner else None
    made = constructor.body.calls if constructor else ()
    return any(call.name == "set_grad_enabled" and call.is_discarded for call in made)


def _indirect_calls(function: Function) -> list[Ref]:
    """Where a closure that is returned, or a method that is handed over, is called under another name."""
    handed: list[Read]
    if function.owner:
        reads = attributes.self_reads(classes.lineage(function.owner), function.name)
        handed = [read for read in reads if isinstance(read.parent, Call) and read.parent.func is not read]
    elif function.parent and function.root is not function:
        handed = [read for read in function.parent.body.reads_of(function.name) if isinstance(read.parent, Return)]
    else:
        return []
    found = (use for read in handed for use in uses.follow(read, lambda _: ()).uses)
    return [Ref(use.consumer) for use in found if isinstance(use.consumer, Call) and use.consumer.func is use.ref.value]


def _without_callers(function: Function) -> GradMode:
    if roles.is_framework_method(function):
        return _ON if function.name == "training_step" else _UNKNOWN
    if function.owner and function.name in _EVALUATION_HOOKS and classes.lineage(function.owner)[1:]:
        return _UNKNOWN  # the project's own trainer calls it, most likely with autograd off
    if function.owner is None and function.parent and function.root is not function:
        definition = next((each for each in function.parent.body.defined if each.target is function), None)
        # A callback runs in the mode of whatever calls it, which may turn autograd on again.
        return _ON if definition is None or grad_mode(definition).mode is Mode.ON else _UNKNOWN
    if function.name in ("forward", "backward") and function.is_decorated("staticmethod"):
        return _UNKNOWN  # torch runs both halves of a custom Function with autograd off
    switched = (
        call
        for root in function.module.mentioning("set_grad_enabled")
        if root.is_module_level
        for call in root.body.calls
    )
    return _UNKNOWN if any(call.name == "set_grad_enabled" and call.is_discarded for call in switched) else _ON


def _joined(found: Iterable[GradMode]) -> GradMode:
    options = list(found)
    modes = {each.mode for each in options}
    if len(modes) == 1:
        return options[0]
    return GradMode(Mode.UNKNOWN if Mode.UNKNOWN in modes else Mode.MIXED)
