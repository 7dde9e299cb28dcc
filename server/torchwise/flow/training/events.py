"""What one call or assignment does in a training step."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref, as_ref, fact, remembered
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Choice, Const, Delete, Name, Op, Param, Part, Read, Store, Value
from torchwise.flow.resolve import callers, calls, constants, evidence, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.training import (
    CLIPPING_FUNCTIONS,
    CLIPPING_METHODS,
    CLIPPING_NAMES,
    STEPPING_FUNCTIONS,
    is_scheduler_maker,
)
from torchwise.spec.topics import Topic, suggests


class Action(enum.Enum):
    CLEAR = "clear"
    BACKWARD = "backward"
    UNSCALE = "unscale"
    CLIP = "clip"
    STEP = "step"
    UPDATE = "update"
    SCHEDULE = "schedule"
    OVERWRITE = "overwrite"  # sets gradients by hand, to something that may not be zero
    UNSEEN = "unseen"  # code that we cannot see gets the optimizer, and may do any of these


class Event(NamedTuple):
    action: Action
    at: Ref
    #: The optimizer, the scheduler, what `zero_grad` is called on, the loss, or the clipped parameters.
    subject: Ref | None = None
    #: The gradient scaler that takes part.
    scaler: Ref | None = None
    #: The object of a framework that does it for the user.
    agent: Ref | None = None


_OVERWRITING_METHODS = frozenset({"zero_", "fill_", "copy_", "mul_"})
_NAMES = frozenset(
    {"zero_grad", "backward", "manual_backward", "unscale_", "step", "optimizer_step", "update"}
    | {*CLIPPING_NAMES, *_OVERWRITING_METHODS}
)


def event(subject: Value | Ref) -> Event | None:
    """None for a call of the project's own wrapper: the calls inside it are the events."""
    ref = as_ref(subject)
    value = ref.value
    if isinstance(value, Call):
        is_renamed = isinstance(value.func, Name) and value.name in _renamed(value.function.module)
        return _call_event(ref) if is_renamed or value.name in _NAMES else None
    if isinstance(value, Store | Delete) and is_gradient(value.target):
        written = value.value if isinstance(value, Store) else None
        if isinstance(written, Op) and written.in_place and written.operator != "*":
            return None
        is_dropped = written is None or (isinstance(written, Const) and written.value is None)
        return Event(Action.CLEAR if is_dropped else Action.OVERWRITE, ref)
    return None


def action(subject: Value | Ref) -> Action | None:
    found = event(subject)
    return found.action if found else None


def events_in(block: Value | Ref, *actions: Action) -> list[Event]:
    """Those inside a block, or inside the helpers that it calls."""
    found = map(event, nesting.steps_in(as_ref(block)))
    return [each for each in found if each and each.action in actions]


def events_beside(subject: Value | Ref, *actions: Action) -> list[Event]:
    """Those written in the same function."""
    ref = as_ref(subject)
    body = ref.value.function.body
    near = body.near(ref.value)
    found = (event(ref.at(step)) for step in (*body.calls_in(near), *body.stores_in(near)))
    return [each for each in found if each and each.action in actions]


def occurrences(call: Call, *companions: Action) -> Iterator[Event]:
    """A call's event for each chain of callers. A chain ends at the first function that holds one of `companions`."""
    if event(call) and not roles.is_test(call.function):
        found = nesting.activations(call, lambda each: events_beside(nesting.sites(each)[-1], *companions))
        yield from filter(None, map(event, found))


def is_training(step: Ref) -> bool:
    return action(step) in (Action.BACKWARD, Action.STEP)


def trains(subject: Value | Ref) -> bool:
    """A backward pass or an optimizer step runs inside a loop, or is made by a call."""
    return any(is_training(step) and not constants.is_dead(step) for step in nesting.steps_in(as_ref(subject)))


def closure_of(step: Event) -> Ref | None:
    """The function that a step is given to run, unless that is known to be None."""
    call = step.at.value
    given = call.argument(0, "closure") if isinstance(call, Call) and call.name == "step" and not step.scaler else None
    return step.at.at(given) if given and constants.truth(step.at.at(given)) is not False else None


def is_gradient(value: Value) -> bool:
    """`p.grad`, `p.grad.data`, `p.grad.detach()` or `p.grad[...]`."""
    while not (isinstance(value, Attr) and value.name in ("grad", "_grad")):
        is_alias = isinstance(value, Attr | Call) and value.name in ("data", "detach", "detach_")
        if not (is_alias or (isinstance(value, Read) and not hasattr(value, "name"))):
            return False
        value = value.children()[0]
    return True


def is_enabled(scaler: Ref) -> bool | None:
    """Whether a gradient scaler scales. None if that depends on a setting, or if we cannot see it made."""
    verdicts: set[bool | None] = set()
    for made in objects.objects(scaler):
        call = made.value
        if not (isinstance(call, Call) and callee_name(call).endswith("GradScaler")) or call.has_unpacking:
            return None
        setting = call.keywords.get("enabled")
        verdicts.add(constants.truth(made.at(setting)) if setting else True)
    return verdicts.pop() if len(verdicts) == 1 else None


@remembered(on_cycle=())
def _renamed(module: Module) -> Sequence[str]:
    return [alias for alias, original in module.renames.items() if original in _NAMES]


@fact(on_cycle=None)
def _call_event(ref: Ref) -> Event | None:
    call = ref.value
    assert isinstance(call, Call)
    first = ref.at(call.arguments[0]) if call.arguments else None
    if name := callee_name(call):
        return _library_event(ref, call, name, first)
    if call.receiver is None:
        return None
    receiver = ref.at(call.receiver)
    if call.name in _OVERWRITING_METHODS:
        is_written = any(map(is_gradient, _written_as(call.receiver)))
        return Event(Action.CLEAR if call.name == "zero_" else Action.OVERWRITE, ref) if is_written else None
    if call.name == "update":
        is_scaler = _scales_here(call.receiver) if call.arguments else _is_scaler(receiver)
        return Event(Action.UPDATE, ref, scaler=receiver) if is_scaler else None
    if call.name == "step":
        return _step(ref, call, receiver)
    if call.name == "unscale_":
        return Event(Action.UNSCALE, ref, first, receiver)
    is_tensor_method = call.name == "backward" and not call.args and not objects.is_self(call.receiver)
    if not is_tensor_method and calls.callees(ref):
        return None
    if call.name == "zero_grad":
        return Event(Action.CLEAR, ref, None if calls.is_super_call(call) else receiver)
    if call.name in CLIPPING_METHODS:
        return Event(Action.CLIP, ref, first, agent=receiver)
    return _backward(ref, call, receiver) if call.name.endswith("backward") else None


def _library_event(ref: Ref, call: Call, name: str, first: Ref | None) -> Event | None:
    if name in CLIPPING_FUNCTIONS:
        parameters = call.argument(0, "parameters")
        return Event(Action.CLIP, ref, ref.at(parameters) if parameters else None)
    if name == "torch.autograd.backward":
        return Event(Action.BACKWARD, ref, first, _scaler_of(first) if first else None)
    return Event(Action.STEP, ref, first) if name in STEPPING_FUNCTIONS else None


def _backward(ref: Ref, call: Call, receiver: Ref) -> Event:
    if call.args and (call.name == "manual_backward" or not kinds.is_tensor(receiver)):
        return Event(Action.BACKWARD, ref, ref.at(call.args[0]), agent=receiver)
    return Event(Action.BACKWARD, ref, receiver, _scaler_of(receiver))


def _scaler_of(loss: Ref) -> Ref | None:
    for call in _written_as(loss.value):
        is_scaling = isinstance(call, Call) and call.name == "scale" and len(call.arguments) == 1
        if is_scaling and isinstance(call, Call) and call.receiver and _is_scaler(loss.at(call.receiver)):
            return loss.at(call.receiver)
    return None


def _written_as(value: Value) -> list[Value]:
    """An expression, and what its function assigns to it. Following a loss any further means reading the model."""
    assigned = [each.value for each in value.definitions if each] if isinstance(value, Read) else []
    return [
        value,
        *assigned,
        *(option for each in (value, *assigned) if isinstance(each, Choice) for option in each.options),
    ]


def _is_scaler(ref: Ref) -> bool:
    kind = kinds.kind(ref)
    return kind is Kind.SCALER or (kind in (Kind.UNKNOWN, Kind.NONE) and _scales_here(ref.value))


def _scales_here(value: Value) -> bool:
    """Its function holds `value.scale(...).backward()`."""
    path = getattr(value, "path", None)
    own = (call for call in value.function.body.calls if path and getattr(call.receiver, "path", None) == path)
    return any(call.name == "scale" and getattr(call.parent, "name", "") == "backward" for call in own)


def _step(ref: Ref, call: Call, receiver: Ref) -> Event | None:
    if calls.is_super_call(call) or len(call.args) > 1 or isinstance(call.parent, Part):
        return None
    kind = _stepped_kind(receiver, call)
    if kind is Kind.SCALER and (optimizer := call.argument(0, "optimizer")):
        return Event(Action.STEP, ref, ref.at(optimizer), receiver)
    if kind is Kind.SCHEDULER:
        return Event(Action.SCHEDULE, ref, receiver)
    is_plain = kind is Kind.OPTIMIZER and set(call.keywords) <= {"closure"}
    return Event(Action.STEP, ref, receiver) if is_plain and not _has_own_step(ref, receiver) else None


def _has_own_step(ref: Ref, optimizer: Ref) -> bool:
    """The project wrote this `step`, and it is more than a torch optimizer's update rule."""
    return any(
        frame.function.mentions("zero_grad")
        or not all(kinds.kind(made) is Kind.OPTIMIZER for made in objects.objects(optimizer) if objects.class_of(made))
        for frame in calls.callees(ref)
    )


def _stepped_kind(receiver: Ref, call: Call) -> Kind:
    kind = kinds.kind(receiver)
    if kind is Kind.NONE:  # all that we see assigned is a placeholder
        kind = evidence.shown_by_uses(receiver) or Kind.UNKNOWN
    if kind is not Kind.UNKNOWN:
        return kind
    if call.arguments:
        return Kind.SCALER if _is_scaler(receiver) else kind
    made = objects.objects(receiver)
    known = {kinds.kind(each) for each in made} - {Kind.UNKNOWN}
    if not call.is_discarded or any(map(objects.class_of, made)) or known:
        return kind
    if any(is_scheduler_maker(callee_name(each)) for each in made):
        return Kind.SCHEDULER
    return _kind_by_role(receiver, call)


def _kind_by_role(receiver: Ref, call: Call) -> Kind:
    """For a bare `x.step()` of unknown origin. Its place among the other calls narrows it down to an optimizer or
    its companion, and only then does its name choose between them."""
    name = getattr(receiver.value, "name", None) or getattr(receiver.value, "path", None) or ""
    body = call.function.body
    backwards = [each for each in body.calls if each.name in ("backward", "manual_backward")]
    if any(
        each.args and each.receiver and ownership.is_same(receiver.at(each.receiver), receiver) for each in backwards
    ):
        return Kind.UNKNOWN  # a framework's engine
    others = [each for each in body.calls if each.name == "step" and each is not call]
    if any(_is_given_as_optimizer(each) for each in evidence.family(receiver)):
        return Kind.OPTIMIZER
    if suggests(name, Topic.SCHEDULER):
        is_possible = (others or call.loops()) and all(map(_may_be_scheduler, objects.objects(receiver)))
        return Kind.SCHEDULER if is_possible else Kind.UNKNOWN
    start = max((each.order for each in backwards if each.order < call.order), default=None)
    if suggests(name, Topic.OPTIMIZER):
        return Kind.OPTIMIZER
    if start is None:
        return Kind.UNKNOWN
    end = min((each.order for each in backwards if each.order > call.order), default=len(body.values))
    is_alone = not any(start < each.order < end for each in others)
    is_foreign = any(isinstance(each.value, Call) and callee_name(each) for each in objects.objects(receiver))
    return Kind.OPTIMIZER if is_alone and not is_foreign else Kind.UNKNOWN


def _is_given_as_optimizer(read: Ref) -> bool:
    call = read.value.parent
    if not isinstance(call, Call) or call.argument(0, "optimizer") is not read.value:
        return False
    if name := callee_name(call):
        return name.startswith("torch.optim.lr_scheduler.") or is_scheduler_maker(name)
    return call.name in ("step", "unscale_") and call.receiver is not None and _is_scaler(read.at(call.receiver))


def _may_be_scheduler(made: Ref) -> bool:
    """It is built from an optimizer, or no code says what it is. What an existing caller hides may be anything."""
    value = made.value
    if isinstance(value, Call):
        return any(kinds.kind(made.at(each)) is Kind.OPTIMIZER for each in value.arguments)
    if isinstance(value, Param):
        known = callers.callers(value.function)
        return not (known.frames or known.escapes)
    if isinstance(value, Attr) and not objects.is_self(value.base):
        return all(map(_may_be_scheduler, objects.objects(made.at(value.base))))
    return isinstance(value, Name | Attr)
