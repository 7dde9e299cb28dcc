"""The calls that run a whole model, and whether each of them trains it or evaluates it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.control import nesting
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Item, Name, Value
from torchwise.flow.models import modes, trainable
from torchwise.flow.models.mode_layers import ModeLayer, is_on_request, possible_mode_layer
from torchwise.flow.resolve import calls, constants, kinds, objects, roles
from torchwise.flow.resolve.names import is_attribute_in_project, is_defined_in_project, resolve
from torchwise.flow.training import events
from torchwise.flow.training.events import Action
from torchwise.spec.pytorch.modes import RUNNING_METHODS
from torchwise.spec.tables.operations import TENSOR_METHODS
from torchwise.text.words import definition_word

_MODULES_OWN = frozenset(
    {"train", "eval", "state_dict", "load_state_dict", "parameters", "named_parameters", "apply", "zero_grad"}
)


class Pass(NamedTuple):
    #: The call of a Module. For `model.predict(x)` it lies inside that method.
    forward: Ref
    module: Ref


class Run(NamedTuple):
    """A pass of a model whose mode matters, for one chain of callers."""

    #: The call from outside the model.
    site: Ref
    forward: Ref
    module: Ref
    layer: ModeLayer


def runs(call: Ref) -> Iterator[Run]:
    # The object of a global depends on the caller.
    if any(possible_mode_layer(module) or _is_global(module.value) for _, module in passes(call)):
        for site in nesting.contexts(call):
            # A method may run one part in many places, as a decoder's does. All are in the same mode.
            parts = {getattr(each.module.value, "path", None) or each.module: each for each in reversed(passes(site))}
            found = (each for each in passes(site) if each in parts.values() and not is_on_request(each.forward.value))
            yield from (Run(site, *each, layer) for each in found if (layer := possible_mode_layer(each.module)))


def is_outer_call(call: Value) -> bool:
    """It may run a model from outside, where the program chooses the mode: not in a model, a test or a hook."""
    function = call.function
    if function.name in ("forward", "__init__", "__call__") and roles.module_class(function):
        return False
    if not (isinstance(call, Call) and may_run_model(call)) or all(isinstance(each, Const) for each in call.arguments):
        return False
    return not (roles.is_on_forward_path(function) or roles.is_test(function) or roles.is_framework_method(function))


def may_run_model(call: Call) -> bool:
    """A cheap, local test that most calls fail."""
    func = call.func
    if not call.arguments or call.is_discarded or not isinstance(func, Name | Attr | Item | Call):
        return False
    if isinstance(func, Call):
        return bool(calls.helpers_called(Ref(func))) and not objects.class_of(Ref(func))  # a getter
    if not isinstance(func, Attr):
        return isinstance(func, Item) or resolve(func) is None
    if func.name == "forward":
        return not calls.is_super_call(call)
    if func.name in TENSOR_METHODS or func.name in _MODULES_OWN or resolve(func.base) is not None:
        return False
    if objects.is_self(func.base):
        return not objects.is_own_method(func)
    return func.name in RUNNING_METHODS or is_attribute_in_project(func.name) or _may_be_member_of_module(func.name)


@fact(on_cycle=())
def passes(ref: Ref) -> Sequence[Pass]:
    """The passes that a call makes: its own, or those of the Module's method that it names."""
    call = ref.value
    assert isinstance(call, Call)
    called = ref.at(call.receiver if call.name == "forward" and call.receiver else call.func)
    if kinds.is_module(called):
        return [Pass(ref, called)]
    methods = [frame for frame in calls.callees(ref) if roles.module_class(frame.function)] if call.receiver else []
    if not methods and call.receiver and _runs_unseen_model(ref.at(call.receiver), call.name):
        return [Pass(ref, ref.at(call.receiver))]
    inner = (Ref(each, frame) for frame in methods for each in frame.function.body.calls if _may_run_part(each))
    return [found for each in inner for found in passes(each) if not constants.is_dead(each)]


def _runs_unseen_model(receiver: Ref, method: str) -> bool:
    """We cannot tell the Module's class, but each method of this name that it may have runs layers."""
    if objects.is_self(receiver.value):
        return False
    if method in RUNNING_METHODS and kinds.is_module(receiver):
        return True
    if not _may_be_member_of_module(method) or objects.classes_of(receiver):
        return False
    return _always_runs_layers(method) and trainable.weights(receiver) >= trainable.Weights.LIKELY


@remembered(on_cycle=False, in_any_run=True)
def _always_runs_layers(method: str) -> bool:
    program = current().program
    modules = filter(None, map(program.module, first(Budget.FILES, program.files_mentioning(definition_word(method)))))
    namesakes = [root for each in modules for root in each.mentioning(method) if root.name == method]
    own = [each for each in namesakes if roles.module_class(each)]
    return bool(own) and all(any(_may_run_part(call) and passes(Ref(call)) for call in each.body.calls) for each in own)


def model_of(call: Call) -> Value:
    """`model` in `model(x)`, `model.predict(x)` and `model.encoder(x)`, but `agent.actor` in `agent.actor(x)`."""
    if call.receiver is None or objects.is_self(call.receiver):
        return call.func
    is_held = may_run_model(call) and kinds.is_module(call.func) and not kinds.is_module(call.receiver)
    return call.func if is_held else call.receiver


def stretch(call: Call) -> list[Call]:
    """The calls of the same model in this function, with no training or change of mode between them and this one."""
    path = getattr(model_of(call), "path", None)
    steps = call.function.body.calls_near(call)
    at = steps.index(call)
    found = [call]
    for side in (reversed(steps[:at]), steps[at + 1 :]):
        for other in side:
            is_same = path is not None and getattr(model_of(other), "path", None) == path
            if events.trains(other) or (is_same and modes.is_switch(other)):
                break
            found += [other] if is_same and may_run_model(other) else []
    return found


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


@fact(on_cycle=False)
def _feeds_training(ref: Ref) -> bool:
    """Its values reach a backward pass, if need be without their graph, as those of a teacher do."""
    outcome = fate(ref)
    return outcome.backward is not None or any(map(_feeds_training, outcome.cuts))


def _stands_in_training_step(forward: Ref) -> bool:
    """Gradients are cleared or applied in its own loop, so code that we cannot see may well run the backward pass."""
    loops = nesting.loops_around(forward)
    steps = nesting.steps_in(loops[0]) if loops else nesting.steps_of_function(forward)
    return any(events.action(step) in (Action.CLEAR, Action.STEP) for step in steps)


def _is_global(value: Value) -> bool:
    return isinstance(value, Name) and not any(value.definitions)


def _may_run_part(call: Call) -> bool:
    return objects.is_self(call.receiver or call.func) or may_run_model(call)


def _may_be_member_of_module(name: str) -> bool:
    inquiry = current()
    if not is_defined_in_project(name):
        return False
    if all(inquiry.home.has_defining_word(definition_word(each)) for each in (name, "forward")):
        return True
    defining = inquiry.program.files_mentioning(definition_word(name))
    return not set(inquiry.program.files_mentioning(definition_word("forward"))).isdisjoint(defining)
