"""The calls that run a whole model, and whether each of them trains it or evaluates it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd.fate import fate, is_differentiation
from torchwise.flow.autograd.grad_mode import Mode, grad_mode, local_grad_mode
from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Frame, Ref, current, fact
from torchwise.flow.ir.values import Attr, Call, Element, Item, Name, Op, Part, Value
from torchwise.flow.models.mode_layers import possible_mode_layer
from torchwise.flow.resolve import calls, classes, constants, kinds, objects, roles, sources, uses
from torchwise.flow.resolve.names import is_defined_in_project, resolve
from torchwise.flow.training import events
from torchwise.flow.training.events import Action
from torchwise.spec.kinds import Kind
from torchwise.spec.tables.operations import TENSOR_METHODS
from torchwise.text.words import definition_word

_MAX_METHOD_DEPTH = 2
_ONLY_FORM = frozenset({"size", "shape", "device", "dtype", "dim", "numel", "ndim"})
_MODULES_OWN = frozenset(
    {"train", "eval", "state_dict", "load_state_dict", "parameters", "named_parameters", "apply", "zero_grad"}
)


class Pass(NamedTuple):
    #: The call of a Module. For `model.predict(x)` it lies inside that method.
    forward: Ref
    module: Ref


def is_outer_call(call: Value) -> bool:
    """It may run a model from outside, where the program chooses the mode: not in a model, a test or a hook."""
    function = call.function
    if function.name in ("forward", "__init__", "__call__") and roles.module_class(function):
        return False
    if not (isinstance(call, Call) and may_run_model(call)):
        return False
    return not (roles.is_on_forward_path(function) or roles.is_test(function) or roles.is_framework_method(function))


def depends_on_mode(call: Ref) -> bool:
    """Whether a model that the call runs may. A global always may, since its object depends on the caller."""
    return any(
        possible_mode_layer(each.module) or (isinstance(read := each.module.value, Name) and not any(read.definitions))
        for each in passes(call)
    )


def may_run_model(call: Call) -> bool:
    """A cheap, local test that most calls fail."""
    func = call.func
    if not call.arguments or call.is_discarded or not isinstance(func, Name | Attr | Item):
        return False
    if not isinstance(func, Attr):
        return isinstance(func, Item) or resolve(func) is None
    if func.name == "forward":
        return not calls.is_super_call(call)
    if func.name in TENSOR_METHODS or func.name in _MODULES_OWN or resolve(func.base) is not None:
        return False
    if objects.is_self(func.base):
        owner = call.function.owner
        return owner is None or classes.method(classes.lineage(owner), func.name) is None
    return _may_be_member_of_module(func.name)


@fact(on_cycle=())
def passes(ref: Ref) -> Sequence[Pass]:
    """The passes that a call makes: its own, or those of the Module's method that it names."""
    return list(_passes(ref, 0))


def model_of(call: Call) -> Value:
    """The expression for the model: `model` in `model(x)` and in `model.predict(x)`."""
    is_own_attribute = call.receiver is None or objects.is_self(call.receiver)
    return call.func if call.receiver is None or is_own_attribute else call.receiver


def is_training(step: Ref) -> bool:
    return events.action(step) in (Action.BACKWARD, Action.STEP)


@fact(on_cycle=False)
def is_evaluation(forward: Ref) -> bool:
    """Its result is used, and takes no part in training: neither through its graph, nor as a target or an input."""
    mode = grad_mode(forward).mode
    if mode is Mode.ON:
        outcome = fate(forward)
        if outcome.needs_graph or outcome.escapes or not (outcome.cuts or outcome.unseen):
            return False
        if outcome.unseen and _stands_in_training_step(forward):
            return False
    return mode in (Mode.ON, Mode.OFF) and not _feeds_training(forward)


def _may_be_member_of_module(name: str) -> bool:
    inquiry = current()
    if not is_defined_in_project(name):
        return False
    if all(inquiry.home.has_defining_word(definition_word(each)) for each in (name, "forward")):
        return True
    defining = inquiry.program.files_mentioning(definition_word(name))
    return not set(inquiry.program.files_mentioning(definition_word("forward"))).isdisjoint(defining)


def _passes(ref: Ref, depth: int) -> Iterator[Pass]:
    call = ref.value
    assert isinstance(call, Call)
    called = ref.at(call.receiver if call.name == "forward" and call.receiver else call.func)
    if kinds.kind(called) is Kind.MODULE:
        yield Pass(ref, called)
    elif call.receiver and depth < _MAX_METHOD_DEPTH:
        for frame in calls.callees(ref):
            if roles.module_class(frame.function):
                yield from _passes_in(frame, depth + 1)


def _passes_in(frame: Frame, depth: int) -> Iterator[Pass]:
    for call in frame.function.body.calls:
        is_own = objects.is_self(call.func) or (call.receiver is not None and objects.is_self(call.receiver))
        found = list(_passes(Ref(call, frame), depth)) if is_own or may_run_model(call) else []
        yield from found if found and not constants.is_dead(Ref(call, frame)) else ()


def _stands_in_training_step(forward: Ref) -> bool:
    """Gradients are cleared or applied in its own loop, so code that we cannot see may well run the backward pass."""
    loops = nesting.loops_around(forward)
    steps = nesting.steps_in(loops[0]) if loops else nesting.steps_of_function(forward)
    return any(events.action(step) in (Action.CLEAR, Action.STEP) for step in steps)


def _feeds_training(forward: Ref) -> bool:
    """Its values reach a loss that is backpropagated, as those of a teacher or a target network do."""
    reached: list[Value] = []

    def onward(use: uses.Use) -> list[Ref]:
        result = use.method_call or use.consumer
        if is_differentiation(result):
            reached.append(result)
        elif isinstance(result, Attr | Call | Op | Item | Part | Element) and _carries_values(result):
            return [use.ref.at(result)]
        return []

    uses.follow(forward, onward, until=lambda: bool(reached))
    return bool(reached)


def _carries_values(result: Value) -> bool:
    return getattr(result, "name", "") not in _ONLY_FORM


def inputs(forward: Ref) -> Iterator[Ref]:
    """The arguments of a pass, and what they were computed from."""
    call = forward.value
    assert isinstance(call, Call)
    pending = [forward.at(each) for each in call.arguments]
    seen = set(pending)
    for ref in pending:
        yield ref
        value = ref.value
        parts = [value.base] if isinstance(value, Part) else [] if isinstance(value, Element) else value.children()
        assigned = [each.value for each in value.definitions if each] if isinstance(value, Name) else []
        may_widen = len(pending) < 80
        earlier = [ref.at(each) for each in (*parts, *assigned) if may_widen or value.function is call.function]
        earlier += sources.local_sources(ref) if may_widen else ()
        pending += [each for each in dict.fromkeys(earlier) if each not in seen]
        seen.update(earlier)


def is_differentiated_here(forward: Ref) -> bool:
    """Its own function backpropagates the result, whoever calls that."""
    if not forward.value.function.mentions("backward") or local_grad_mode(forward):
        return False
    backward = fate(forward).backward
    return (
        backward is not None
        and backward.value.function is forward.value.function
        and not _is_optional(backward, forward)
    )


def _is_optional(backward: Ref, forward: Ref) -> bool:
    return not set(backward.value.guards()) <= set(forward.value.guards())


def steps_from(step: Ref) -> Iterator[Ref]:
    """A step, and those of the helpers that it calls."""
    yield step
    for frame in calls.helpers_called(step):
        yield from nesting.steps_of_function(Ref(frame.function.body.entry, frame))
