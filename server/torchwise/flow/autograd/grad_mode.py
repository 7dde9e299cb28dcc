"""Whether autograd records at a point of the program."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from torchwise.flow.autograd import grad_settings
from torchwise.flow.control.conditions import extra_guards
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Entered, Name, Param, Value, With
from torchwise.flow.resolve import activations, attributes, callers, calls, classes, constants, roles, sources
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve
from torchwise.spec.pytorch import autograd as spec

_ENTERERS = ("enter_context", "__enter__")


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
    contexts = (ref.at(each.context) for each in ref.value.blocks() if isinstance(each, With))
    if not function.mentions("backward") and any(map(_is_unknown_context, contexts)):
        return _UNKNOWN
    return grad_mode(Ref(frame.call, frame.caller)) if frame and frame.call else _on_entry(function)


@fact(on_cycle=None)
def local_grad_mode(ref: Ref) -> GradMode | None:
    """What the function's own blocks and decorators set, and what its calls leave behind."""
    value = ref.value
    for block in value.blocks():
        if isinstance(block, With) and (found := switch(ref.at(block.context))):
            return found
    if any(map(value.function.mentions, _ENTERERS)) and _is_entered_by_hand(ref):
        return _UNKNOWN
    for call in reversed(grad_settings.settings().get(value.function, ())):
        if call.order < value.order:
            return (
                _UNKNOWN
                if extra_guards(call, value)
                else switch(ref.at(call))
                if grad_settings.is_setter(call)
                else _left(call)
            )
    return next((found for each in value.function.body.decorators if (found := switch(ref.at(each)))), None)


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
        return GradMode(Mode.ON if spec.SWITCHES[name] else Mode.OFF, value) if name in spec.SWITCHES else None
    if isinstance(value, Call) and (yields := calls.yielded(ref)):
        return next((found for each in yields if (found := local_grad_mode(each))), None)
    target = resolve(value.func if isinstance(value, Call) else value)
    scope = target if isinstance(target, Function) else getattr(target, "scope", None)
    if scope and any(map(scope.mentions, spec.SWITCH_WORDS)):
        return GradMode(Mode.UNKNOWN, value)
    inner = ref.at(value.func) if isinstance(value, Call) and sources.sources(ref) == [ref] else ref
    options = [switch(each) for each in sources.local_sources(inner) if each != ref]
    if any(options):
        return _joined(each or _UNKNOWN for each in options)
    return GradMode(Mode.UNKNOWN, value) if getattr(value, "name", "") in spec.SWITCH_WORDS else None


def _is_entered_by_hand(ref: Ref) -> bool:
    earlier = (
        each for each in ref.value.function.body.calls if each.name in _ENTERERS and each.order < ref.value.order
    )
    return any(switch(ref.at(context)) for each in earlier if (context := each.argument(0) or each.receiver))


@fact(on_cycle=_UNKNOWN)
def _left(call: Ref) -> GradMode:
    """The mode in which a helper returns."""
    ends = [Ref(frame.function.body.exit, frame) for frame in calls.callees(call)]
    return _joined(local_grad_mode(each) or _UNKNOWN for each in ends) if ends else _UNKNOWN


@fact(on_cycle=False)
def _is_unknown_context(context: Ref) -> bool:
    """It comes from a caller or an object that we cannot see, and hands out no resource."""
    value = context.value
    if callee_name(value) or any(
        isinstance(each, Entered) and each.context is value for each in value.statement.values
    ):
        return False
    return any(map(_is_unseen, sources.sources(context)))


def _is_unseen(source: Ref) -> bool:
    value = source.value
    if getattr(value, "name", "") in spec.NEUTRAL_CONTEXTS or resolve(value) or calls.callees(source):
        return False
    if isinstance(value, Call):
        return not resolve(value.func) and any(map(_is_unseen, sources.sources(source.at(value.func))))
    return isinstance(value, Param | Attr)


@remembered(on_cycle=_ON)
def _on_entry(function: Function) -> GradMode:
    if function.is_module_level:
        return _UNKNOWN if grad_settings.imports_setting(function) else _ON
    known = callers.callers(function)
    constructor = (
        classes.method(classes.lineage(function.owner), "__init__")
        if function.owner and grad_settings.settings()
        else None
    )
    if known.has_broken_caller or (constructor is not function and constructor in grad_settings.settings()):
        return _UNKNOWN
    sites = [*(Ref(each.call, each.caller) for each in known.frames if each.call), *map(Ref, known.possible)]
    sites += _implicit_calls(function)
    if any(switch(each.at(each.value.children()[0])) for each in known.indirect) or _has_other_name(function):
        return _UNKNOWN  # as in `torch.no_grad()(function)`
    # What is handed a function may turn autograd on again, as an optimizer does for its closure.
    handed = (
        _ON if grad_mode(each).mode is Mode.ON else _UNKNOWN for each in known.indirect or _lambda_calls(function)
    )
    found = [*map(grad_mode, sites), *handed]
    if any(each.mode is Mode.UNKNOWN for each in found) and _always_backpropagates(function):
        return _ON
    if not found and known.namesakes and all(grad_mode(each).mode is Mode.OFF for each in known.namesakes):
        return _UNKNOWN  # its class is written to be swapped in
    return _joined(found) if found else _without_callers(function)


def _always_backpropagates(function: Function) -> bool:
    """Its `backward()` would raise for a caller that had turned autograd off."""
    passes = (each for each in function.body.calls if each.name == "backward") if function.mentions("backward") else ()
    is_switched = any(map(function.mentions, ("enable_grad", "set_grad_enabled")))
    return not is_switched and any(not (each.args or each.guards()) for each in passes)


def _implicit_calls(function: Function) -> list[Ref]:
    """Of `__call__`, and of `forward` in a class that is no Module."""
    owner = function.owner
    if owner is None or function.name not in ("forward", "__call__") or classes.is_module_class(owner):
        return []
    if function.name == "__call__":
        return [Ref(each.call, each.caller) for each in activations.activations(function) if each.call]
    reads = attributes.self_reads(classes.lineage(owner), "forward")
    return [Ref(each.parent) for each in reads if isinstance(each.parent, Call)]


def _has_other_name(method: Function) -> bool:
    """Its class says `__call__ = method`."""
    reads = method.owner.scope.body.reads_of(method.name) if method.owner else ()
    return any(isinstance(each, Name) for each in reads)


def _definition(function: Function) -> Value | None:
    is_nested = function.owner is None and function.root is not function
    defined = function.parent.body.defined if function.parent and is_nested else ()
    return next((each for each in defined if each.target is function), None)


def _lambda_calls(function: Function) -> list[Ref]:
    written = _definition(function) if function.name == "<lambda>" else None
    found = callers.uses_of_callable(written).uses if written else ()
    return [use.ref.at(use.consumer) for use in found if callers.may_run_callable(use)]


def _without_callers(function: Function) -> GradMode:
    if roles.is_framework_method(function):
        return _ON if function.name in spec.LOSS_HOOKS else _UNKNOWN
    if function.owner and function.name in spec.EVALUATION_HOOKS and classes.lineage(function.owner)[1:]:
        return _UNKNOWN  # the project's own trainer calls it, most likely with autograd off
    if definition := _definition(function):
        return _ON if grad_mode(definition).mode is Mode.ON else _UNKNOWN
    if function.name in ("forward", "backward") and function.is_decorated("staticmethod"):
        return _UNKNOWN  # torch runs both halves of a custom Function with autograd off
    is_set = bool(grad_settings.settings()) and (
        function.module.code in grad_settings.settings() or grad_settings.imports_setting(function.module.code)
    )
    return _UNKNOWN if is_set else _ON


def _joined(found: Iterable[GradMode]) -> GradMode:
    options = list(found)
    modes = {each.mode for each in options}
    if len(modes) == 1:
        return options[0]
    return GradMode(Mode.UNKNOWN if Mode.UNKNOWN in modes else Mode.MIXED)
