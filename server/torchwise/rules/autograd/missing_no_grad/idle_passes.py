"""Finds the forward passes of a function that record a graph which nothing needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd import fate as fates
from torchwise.flow.autograd.fate import Fate, fate, is_differentiation, outside_models
from torchwise.flow.autograd.grad_mode import Mode, grad_mode, local_grad_mode, switch
from torchwise.flow.autograd.gradient_needs import needs_graph
from torchwise.flow.autograd.graph import State, graph, is_attached
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.allowance import attempt, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Call, Defined, Name, Param, Read, Return, Value
from torchwise.flow.models import freezing, modes, trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import callers, calls, constants, kinds, layers, objects, roles
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, resolve
from torchwise.rules.autograd.missing_no_grad.target_networks import is_target
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch.autograd import CUTTERS, SWITCH_WORDS
from torchwise.spec.tables.operations import TENSOR_METHODS
from torchwise.spec.topics import Topic, suggests

_READING_WORDS = CUTTERS | {"eval", "volatile", "backward", "cpu", "max", "topk", "print", "save_image", "imshow"}
_NEVER_PASSES = RETURN_THEIR_MODULE | {"append", "extend", "format", "items", "get", "zero_grad", "parameters"}


class IdlePass(NamedTuple):
    #: The Module's call, or that of a helper which makes it.
    call: Call
    model_call: Ref
    #: It has a `backward` only where that runs into a copy which no optimizer updates.
    fate: Fate
    #: The `eval()` call that came before.
    switch: Ref | None = None
    #: Every call of a Module that a helper makes.
    inner: Sequence[Ref] = ()


def idle_passes(call: Call) -> list[IdlePass]:
    """Those beside a call."""
    return [each for each in map(idle_pass, call.function.body.calls_near(call)) if each]


@remembered(on_cycle=None, in_any_run=True)
def idle_pass(call: Call) -> IdlePass | None:
    """A helper's pass counts for the helper if all its callers waste it, and else for each caller that does."""
    function = call.function
    if function.name in ("<lambda>", "__init__") or function.body_of:
        return None
    if not _may_run_model(call) or roles.is_test(function):
        return None
    if computes_for_others(function):
        return attempt(_detached_pass, call, None) if function.mentions("detach") else None
    # A helper that is called for its effect answers for its own passes, unless its callers differ in mode.
    may_differ = function.mentions("eval") or any(map(function.module.mentioning, SWITCH_WORDS))
    return attempt(_idle_pass, call, None) if may_differ or not call.is_discarded or call.loops() else None


def computes_for_others(function: Function) -> bool:
    return function.name == "forward" or roles.is_on_forward_path(function)


def stands_in_training(site: Ref) -> bool:
    """Its own loop, or without one its function, clears or computes gradients."""
    loops = site.value.loops()
    around = (each for each in (loops[0].contents() if loops else site.value.function.body.calls_near(site.value)))
    steps = (
        each for each in around if isinstance(each, Call) and (each.name == "zero_grad" or is_differentiation(each))
    )
    return any(not (site.frame and constants.is_dead(site.at(each))) for each in steps)


def _idle_pass(call: Call) -> IdlePass | None:
    chosen = local_grad_mode(call)
    if chosen and (chosen.mode is not Mode.ON or callee_name(chosen.origin or call) == "torch.enable_grad"):
        return None
    may_train = call.function.mentions("backward") and called_module(Ref(call))
    if may_train and fate(call).needs_graph and not is_target(Ref(call), fate(call)):
        return None  # most passes end here, before the costly question whether their weights are frozen
    idle, passes = None, _passes_of(call)
    for model_call in passes:
        found = fate(model_call)
        if found.needs_graph and not is_target(model_call, found):
            return None
        idle = idle or (IdlePass(call, model_call, found) if found.needs_graph else _unused(call, model_call, found))
    if idle is None or grad_mode(call).mode is not Mode.ON or _is_needed_anyway(call):
        return None
    is_helper = idle.model_call.value is not call and not idle.fate.backward
    if is_helper and fate(call).needs_graph and graph(call).state is not State.NONE:
        return None
    return idle._replace(inner=[each for each in passes if each.frame])


def _unused(call: Call, model_call: Ref, found: Fate) -> IdlePass | None:
    """Where we lose sight of the output, an `eval()` has to show that the pass is no part of training."""
    readings = outside_models(found.cuts)
    if not (readings or found.unseen or found.kept or call.loops()) or _is_only_measured(found):
        return None
    if any(getattr(each.value, "name", "") == "numpy" for each in readings) and not is_attached(model_call):
        return None  # that would raise if there were a graph
    if _is_for_callers(call, model_call, found):
        return None
    is_in_sight = not found.escapes and all(map(called_module, found.unseen))
    if not is_in_sight and stands_in_training(Ref(call)):
        return None
    evaluating = attempt(lambda each: _evaluation_switch(call, each), model_call, None)
    return IdlePass(call, model_call, found, evaluating) if evaluating or (is_in_sight and readings) else None


def _is_only_measured(found: Fate) -> bool:
    is_measured = all(getattr(use.consumer, "name", "") in ("shape", "size") for use in found.uses)
    return bool(found.uses) and is_measured and not found.kept


def _is_for_callers(call: Call, model_call: Ref, found: Fate) -> bool:
    """The output goes to callers that we cannot see, or is all that a Module's method, such as `encode`, gives."""
    if fates.returns_to_unseen_callers(found):
        return True
    is_open = not all(map(_has_visible_callers, found.escapes))
    is_scored = call.loops() and found.unseen and not (is_open and fates.escapes_attached(model_call))
    if is_open and not (is_scored or _gathers_evaluation(call, found)):
        return True
    function = call.function
    if function.owner is None or function.mentions("eval") or roles.module_class(function) is None:
        return False
    return not any(nesting.sites(each)[-1].value.function is function for each in outside_models(found.cuts))


def _gathers_evaluation(call: Call, found: Fate) -> bool:
    """It switches to eval mode, and collects the outputs of a loop. That leaves open only what for."""
    if not (call.loops() and outside_models(found.kept) and _last_switch(Ref(call))):
        return False
    return bool(outside_models(found.cuts)) or suggests(call.function.name, Topic.EVALUATION)


def _has_visible_callers(escape: Ref) -> bool:
    known = callers.callers(escape.value.function) if isinstance(escape.value, Return) else None
    return known is not None and bool(known.frames or known.possible) and not known.has_broken_caller


def _evaluation_switch(call: Call, model_call: Ref) -> Ref | None:
    """The `eval()` that is in force."""
    if nearby := _last_switch(model_call) or _last_switch(Ref(call)):
        assert isinstance(nearby.value, Call)
        flag = nearby.value.argument(0, "mode")
        return nearby if (constants.truth(nearby.at(flag)) is False if flag else nearby.value.name == "eval") else None
    module = called_module(model_call)
    assert module is not None
    mode = modes.mode_of(module)
    return mode.origin if mode.mode is modes.Mode.EVAL and mode.is_explicit else None


def _last_switch(site: Ref) -> Ref | None:
    """The last `eval()` or `train()` above a call in its own function, on what it calls or a holder of that."""
    path = f"{getattr(site.value.children()[0], 'path', None)}."
    for each in reversed(site.value.function.body.calls_near(site.value)):
        is_above = each.order < site.value.order and modes.is_switch(each)
        if is_above and isinstance(each.receiver, Read) and path.startswith(f"{each.receiver.path}."):
            return None if conditions.extra_guards(site.at(each), site) else site.at(each)
    return None


def _may_run_model(call: Call) -> bool:
    func = call.func
    if isinstance(func, Attr) and not objects.is_self(func.base):
        is_named = call.name == "forward" or (call.name not in _NEVER_PASSES and is_defined_in_project(call.name))
        if not (is_named or trainable.is_switched_nearby(func)) or (
            call.name in TENSOR_METHODS and not isinstance(func.base, Name | Attr)
        ):
            return False
    elif call.name in _NEVER_PASSES:
        return False
    return not isinstance(func, Name | Attr) or isinstance(resolve(func), Function | None)


def _passes_of(call: Call) -> list[Ref]:
    """Most methods of a library only hand their helpers' results on, and are spared the search through those."""
    function = call.function
    may_read = function.owner is None or any(map(function.mentions, _READING_WORDS))
    if not (may_read or (call.loops() and not call.is_discarded) or called_module(Ref(call))):
        return []
    found = first(Budget.ALTERNATIVES, _model_calls(Ref(call)))
    if found or not (call.receiver and _last_switch(Ref(call))):
        return found
    # An evaluation may be handed its model's class, so that only its callers tell what it runs.
    given = (first(Budget.ALTERNATIVES, _model_calls(each)) for each in callers.contexts(Ref(call)))
    return next(filter(None, given), [])


def _model_calls(ref: Ref) -> Iterator[Ref]:
    if module := called_module(ref):
        has_input = bool(getattr(ref.value, "arguments", ()))
        if has_input and trainable.weights(module) >= Weights.LIKELY and not _records_nothing(ref):
            yield ref
        return
    for frame in calls.helpers_called(ref):
        if _may_reach_model(frame.function) and not _trains(frame):
            for inner in (Ref(each, frame) for each, _ in _ways_to_models(frame.function)):
                found = () if local_grad_mode(inner) or constants.is_dead(inner) else _model_calls(inner)
                yield from (each for each in found if not _is_listed(inner.value))


def _is_listed(call: Value) -> bool:
    return isinstance(call, Call) and idle_pass(call) is not None


@remembered(on_cycle=False)
def _may_reach_model(helper: Function) -> bool:
    return any(not inner or any(map(_may_reach_model, inner)) for _, inner in _ways_to_models(helper))


@shared(on_cycle=(), searches=True)
def _ways_to_models(helper: Function) -> Sequence[tuple[Call, Sequence[Function]]]:
    """The calls in a helper that may run a Module for some caller, and those that run further helpers."""
    if helper.name == "__init__" or helper.body.is_generator or helper.is_async:
        return ()
    found: list[tuple[Call, Sequence[Function]]] = []
    for call in helper.body.calls:
        if call.is_discarded or not (call.arguments or _is_closure(call.func)) or not _may_run_model(call):
            continue
        if (isinstance(call.func, Name) and resolve(call.func) is None) or called_module(Ref(call)):
            found.append((call, ()))
        elif frames := calls.helpers_called(Ref(call)):
            found.append((call, [each.function for each in frames]))
    return found


def _is_closure(func: Value) -> bool:
    return isinstance(func, Name) and any(each and isinstance(each.value, Defined) for each in func.definitions)


def _trains(frame: Frame) -> bool:
    """A function that training and validation share may be told not to."""
    backwards = filter(is_differentiation, frame.function.body.calls) if frame.function.mentions("backward") else ()
    return not all(constants.is_dead(Ref(each, frame)) for each in backwards)


def _records_nothing(model_call: Ref) -> bool:
    """An embedding table keeps only its indices, and a `forward` may turn autograd off itself."""
    if (layer := layers.called_layer(model_call)) and layer.name == "torch.nn.Embedding":
        return True
    forwards = [frame.function for frame in calls.callees(model_call)]
    if any(switch(decorator) for each in forwards for decorator in each.body.decorators):
        return True
    return any(each.mentions(word) for each in forwards for word in SWITCH_WORDS) and not is_attached(model_call)


def _detached_pass(call: Call) -> IdlePass | None:
    """On a forward path, only the call of a teacher: a model that is handed in or copied, and then detached."""
    ref, func = Ref(call), call.func
    if not (isinstance(func, Attr) and objects.is_self(func.base) and call.args) or local_grad_mode(ref):
        return None
    found = fate(ref)
    is_detached = found.cuts and all(getattr(each.value, "name", "") == "detach" for each in found.cuts)
    if not (is_detached and found.is_never_differentiated) or layers.called_layer(ref):
        return None
    module = ref.at(func)
    held = objects.objects(module)
    is_given = bool(held) and all(isinstance(each.value, Param) and not each.value.default for each in held)
    is_copy = kinds.is_module(module) and trainable.is_copy_of_another(module)
    if not (is_given or (is_copy and trainable.weights(module) >= Weights.LIKELY)):
        return None
    is_recorded = freezing.is_frozen(module) is False and grad_mode(ref).mode is Mode.ON
    return IdlePass(call, ref, found) if is_recorded and not _is_needed_anyway(call) else None


def _is_needed_anyway(call: Call) -> bool:
    """Its result aside, something suggests that gradients are taken."""
    function = call.function
    has_hooks = any(map(function.module.mentioning, ("register_forward_hook", "register_hook")))
    if has_hooks and any(map(is_differentiation, function.body.calls)):
        return True
    is_marked = any(isinstance(each, Name) and graph(each).state is State.LEAF for each in call.arguments)
    return is_marked or roles.expects_failure(call) or attempt(needs_graph, call, True)
