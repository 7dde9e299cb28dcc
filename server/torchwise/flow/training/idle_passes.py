"""Finds the forward passes of a function that record a graph which nothing needs."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst

from torchwise.flow.autograd.fate import Fate, escapes_attached, fate, is_differentiation, returns_to_unseen_callers
from torchwise.flow.autograd.grad_mode import Mode, grad_mode, local_grad_mode, switch
from torchwise.flow.autograd.gradient_needs import needs_graph
from torchwise.flow.autograd.graph import State, graph, is_attached
from torchwise.flow.control import nesting
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Call, Const, Defined, Loop, Name, Param, Read, Return, Value
from torchwise.flow.models import modes, trainable
from torchwise.flow.models.model_calls import called_module, model_call_of
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import callers, calls, constants, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, resolve
from torchwise.flow.training import ownership
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch.devices import FACTORIES
from torchwise.spec.tables.operations import TENSOR_METHODS

_MAX_HELPER_DEPTH = 2
_EVALUATING_WORDS = (
    *("eval", "volatile", "backward", "item", "numpy", "cpu", "detach", "tolist", "argmax", "max", "topk"),
    *("print", "save_image", "imshow"),
)
_NEVER_PASSES = RETURN_THEIR_MODULE | {"append", "extend", "format", "items", "get", "zero_grad", "parameters"}


class Purpose(enum.Enum):
    INFERENCE = enum.auto()  # only its values are read
    TARGET = enum.auto()  # backward runs through it, into a copy that no optimizer updates


class IdlePass(NamedTuple):
    #: The Module's call, or that of a helper which makes it.
    call: Call
    model_call: Ref
    purpose: Purpose
    fate: Fate
    #: The `eval()` call that came before.
    switch: Ref | None = None


@remembered(on_cycle=())
def idle_passes(function: Function) -> Sequence[IdlePass]:
    """A helper's pass is listed for the helper if all its callers waste it, and else for each caller that does."""
    if function.name in ("<lambda>", "__init__") or function.body_of:
        return ()
    candidates = [call for call in function.body.calls if _may_run_model(call)]
    if not candidates or roles.is_test(function):
        return ()
    if not (function.mentions("eval") or any(map(function.module.mentioning, ("no_grad", "inference_mode")))):
        # A helper that is called for its effect answers for its own passes.
        candidates = [call for call in candidates if not call.is_discarded or call.loops()]
    if _computes_for_others(function):
        is_cut = function.mentions("detach")
        found = [attempt(_detached_pass, call, None) for call in candidates if is_cut]
    else:
        found = [attempt(_idle_pass, call, None) for call in candidates]
    return [each for each in found if each]


def _computes_for_others(function: Function) -> bool:
    return function.name == "forward" or roles.is_on_forward_path(function)


def _may_run_model(call: Call) -> bool:
    func = call.func
    if isinstance(func, Attr) and not objects.is_self(func.base):
        is_named = call.name == "forward" or (call.name not in _NEVER_PASSES and is_defined_in_project(call.name))
        if not is_named or (call.name in TENSOR_METHODS and not isinstance(func.base, Name | Attr)):
            return False
    elif call.name in _NEVER_PASSES:
        return False
    return not isinstance(func, Name | Attr) or isinstance(resolve(func), Function | None)


def _idle_pass(call: Call) -> IdlePass | None:
    chosen = local_grad_mode(call)
    if chosen and (chosen.mode is not Mode.ON or callee_name(chosen.origin or call) == "torch.enable_grad"):
        return None
    idle = None
    for model_call in _passes_of(call):
        found = _judged(call, model_call)
        if found is None and fate(model_call).needs_graph:
            return None
        idle = idle or found
    if idle is None or grad_mode(call).mode is not Mode.ON or _is_needed_anyway(call):
        return None
    is_helper = idle.model_call.value is not call and idle.purpose is not Purpose.TARGET
    return None if is_helper and fate(call).needs_graph and graph(call).state is not State.NONE else idle


def _passes_of(call: Call) -> list[Ref]:
    """An evaluation may be handed its model's class, so that only its callers tell what it runs."""
    found = list(_model_calls(Ref(call), 0 if _may_waste_helper(call) else _MAX_HELPER_DEPTH))
    if found or not (call.receiver and _last_switch(Ref(call))):
        return found
    return [each for context in callers.contexts(Ref(call))[:1] for each in _model_calls(context, 0)]


def _may_waste_helper(call: Call) -> bool:
    """Spares most methods of a library the search through their helpers, whose results they only hand on."""
    if call.function.owner is None or any(map(call.function.mentions, _EVALUATING_WORDS)):
        return True
    return bool(call.loops()) and not call.is_discarded


def _model_calls(ref: Ref, depth: int) -> Iterator[Ref]:
    if module := called_module(ref):
        has_input = bool(getattr(ref.value, "arguments", ()))
        if has_input and trainable.weights(module) >= Weights.LIKELY and not (_switches_inside(ref) or _looks_up(ref)):
            yield ref
        return
    for frame in calls.helpers_called(ref) if depth < _MAX_HELPER_DEPTH else ():
        helper = frame.function
        if helper.name == "__init__" or not _ways_to_models(helper, depth + 1):
            continue
        if _trains(frame) or helper.body.is_generator or helper.is_async:
            continue
        inner = [Ref(call, frame) for call in _ways_to_models(helper, depth + 1)]
        found = [(each, model_call) for each in inner for model_call in _model_calls(each, depth + 1)]
        found = [pair for pair in found if not (local_grad_mode(pair[0]) or constants.is_dead(pair[0]))]
        reported = {each.call for each in idle_passes(helper)} if found else ()
        yield from (model_call for each, model_call in found if each.value not in reported)


@shared(on_cycle=(), searches=True)
def _ways_to_models(helper: Function, depth: int) -> Sequence[Call]:
    """The calls in a helper that run a Module, or that may for some caller."""
    used = (call for call in helper.body.calls if not call.is_discarded and (call.arguments or _is_closure(call.func)))
    return [call for call in used if _may_run_model(call) and _may_lead_to_model(call, depth)]


def _is_closure(func: Value) -> bool:
    return isinstance(func, Name) and any(each and isinstance(each.value, Defined) for each in func.definitions)


def _may_lead_to_model(call: Call, depth: int) -> bool:
    ref = Ref(call)
    if (isinstance(call.func, Name) and resolve(call.func) is None) or called_module(ref):
        return True
    inner = calls.helpers_called(ref) if depth < _MAX_HELPER_DEPTH else ()
    return any(_ways_to_models(frame.function, depth + 1) for frame in inner)


def _trains(frame: Frame) -> bool:
    """A function that training and validation share may be told not to."""
    backwards = filter(is_differentiation, frame.function.body.calls) if frame.function.mentions("backward") else ()
    return not all(constants.is_dead(Ref(each, frame)) for each in backwards)


def _looks_up(model_call: Ref) -> bool:
    """An embedding table keeps only its indices for the backward pass."""
    layer = layers.called_layer(model_call)
    return layer is not None and layer.name == "torch.nn.Embedding"


def _switches_inside(model_call: Ref) -> bool:
    words = ("no_grad", "inference_mode", "set_grad_enabled")
    forwards = [frame.function for frame in calls.callees(model_call)]
    if any(switch(decorator) for each in forwards for decorator in each.body.decorators):
        return True
    return any(each.mentions(word) for each in forwards for word in words) and not is_attached(model_call)


def _judged(call: Call, model_call: Ref) -> IdlePass | None:
    found = fate(model_call)
    if found.needs_graph:
        return IdlePass(call, model_call, Purpose.TARGET, found) if _is_target(model_call, found) else None
    if returns_to_unseen_callers(found):
        return None
    if not all(map(_has_visible_callers, found.escapes)) and not (call.loops() and found.unseen):
        return None
    if _is_read_by_numpy(found) and not is_attached(model_call):
        return None  # that would raise if there were a graph
    if _is_smoke_test(call) or _is_only_checked(found) or _is_left_to_callers(call, found):
        return None
    nearby = _last_switch(model_call) or _last_switch(Ref(call))
    evaluating = nearby if nearby and _turns_to_eval(nearby) else None
    if evaluating is None and _is_prediction(call, model_call, found):
        return IdlePass(call, model_call, Purpose.INFERENCE, found)
    if not _is_evaluation(call, model_call, found):
        return None
    evaluating = evaluating if nearby else _distant_switch(model_call)
    return IdlePass(call, model_call, Purpose.INFERENCE, found, evaluating) if evaluating else None


def _readings(found: Fate) -> list[Ref]:
    """Where the output's values are read, other than inside a later model."""
    return [each for each in found.cuts if model_call_of(each) == each]


def _is_read_by_numpy(found: Fate) -> bool:
    return any(getattr(each.value, "name", "") == "numpy" for each in _readings(found))


def _is_only_checked(found: Fate) -> bool:
    """A smoke test, or the check of an export, runs once on a made-up input."""
    readings = _readings(found)
    return bool(readings) and not found.unseen and all(map(_is_check, readings))


def _is_smoke_test(call: Call) -> bool:
    """A file that only defines a model tries it out on made-up input when it is run."""
    module = call.function.module
    is_demo = call.function.is_module_level and any(map(trainable.is_main_guard, (each.test for each in call.guards())))
    if not is_demo or any(map(module.mentioning, ("backward", "load_state_dict", "DataLoader"))):
        return False
    given = [each for argument in call.args for each in sources.local_sources(argument)]
    is_made_up = all(callee_name(each) in FACTORIES for each in given)
    return is_made_up and bool(module.mentioning("forward")) and not any(map(_counts_turns, call.loops()))


def _counts_turns(loop: Loop) -> bool:
    return loop.iterable is None or callee_name(loop.iterable) == "range"


def _is_check(reading: Ref) -> bool:
    statement = reading.value.statement
    names = (each.name for each in statement.values if isinstance(each, Call))
    return isinstance(statement.node, cst.Assert) or any("allclose" in name or "assert" in name for name in names)


def _is_left_to_callers(call: Call, found: Fate) -> bool:
    """A Module's method that returns its output as it is, such as `encode`, is there for training too."""
    function = call.function
    if function.owner is None or function.mentions("eval") or roles.module_class(function) is None:
        return False
    return not any(nesting.sites(each)[-1].value.function is function for each in _readings(found))


def _has_visible_callers(escape: Ref) -> bool:
    known = callers.callers(escape.value.function) if isinstance(escape.value, Return) else None
    return known is not None and bool(known.frames or known.possible) and not known.has_broken_caller


def _is_evaluation(call: Call, model_call: Ref, found: Fate) -> bool:
    if not all(map(_has_visible_callers, found.escapes)) and escapes_attached(model_call):
        return False
    if (found.unseen or found.escapes) and _is_among_training(call):
        return False
    is_only_measured = found.uses and all(getattr(use.consumer, "name", "") in ("shape", "size") for use in found.uses)
    return bool(_readings(found) or found.unseen or (call.loops() and not is_only_measured) or _is_volatile(model_call))


def _is_prediction(call: Call, model_call: Ref, found: Fate) -> bool:
    if found.escapes or not _readings(found) or not all(map(called_module, found.unseen)):
        return False
    if not (_may_repeat(call) or _is_volatile(model_call)):
        return False
    if _is_among_training(call) and not call.function.mentions("backward"):
        return False
    return not (any(map(_is_detached_for_loss, found.cuts)) and _is_trained_nearby(model_call))


def _may_repeat(call: Call) -> bool:
    """It stands in a loop, or in a function that is written for any input."""
    if call.loops() or call.function.body.params:
        return True
    return any(frame.call and frame.call.loops() for frame in callers.callers(call.function).frames)


def _is_among_training(call: Call) -> bool:
    loops = call.loops()
    around = loops[0].contents() if loops else call.function.body.calls
    return any(isinstance(each, Call) and (each.name == "zero_grad" or is_differentiation(each)) for each in around)


def _is_volatile(model_call: Ref) -> bool:
    """An input is marked `volatile=True`, which once turned autograd off."""
    call = model_call.value
    assert isinstance(call, Call)
    if not call.function.module.mentioning("volatile"):
        return False
    made = (each.value for argument in call.args for each in sources.local_sources(model_call.at(argument)))
    flags = (getattr(part, "keywords", {}).get("volatile") for value in made for part in value.walk())
    return any(isinstance(flag, Const) and flag.value for flag in flags)


def _is_detached_for_loss(cut: Ref) -> bool:
    return getattr(cut.value, "name", "") in ("detach", "data") and not fate(cut).is_never_differentiated


def _is_trained_nearby(model_call: Ref) -> bool:
    """Detaching one output of a model that is being trained, as of a GAN's generator, is a choice."""
    module = called_module(model_call)
    return module is not None and not trainable.is_copy_of_another(module) and not _is_unowned(module)


def _distant_switch(model_call: Ref) -> Ref | None:
    """The `eval()` call of a caller or a helper that is in force."""
    module = called_module(model_call)
    assert module is not None
    mode = modes.mode_of(module)
    return mode.origin if mode.mode is modes.Mode.EVAL and mode.is_explicit else None


def _last_switch(site: Ref) -> Ref | None:
    """The last `eval()` or `train()` above a call in its own function, on what it calls or a holder of that."""
    call = site.value
    assert isinstance(call, Call)
    path = f"{getattr(call.func, 'path', None)}."
    for each in reversed(call.function.body.calls):
        is_above = each.order < call.order and modes.is_switch(each)
        if is_above and isinstance(each.receiver, Read) and path.startswith(f"{each.receiver.path}."):
            return site.at(each) if set(each.guards()) <= set(call.guards()) else None
    return None


def _turns_to_eval(step: Ref) -> bool:
    call = step.value
    assert isinstance(call, Call)
    flag = call.argument(0, "mode")
    return constants.truth(step.at(flag)) is False if flag else call.name == "eval"


def _is_target(model_call: Ref, found: Fate) -> bool:
    call, module = model_call.value, called_module(model_call)
    assert isinstance(call, Call)
    if not (module and found.backward and getattr(found.backward.value, "name", "") == "backward"):
        return False
    if not trainable.is_copy_of_another(module) or not _is_unowned(module):
        return False
    return all(graph(model_call.at(each)).state <= State.UNKNOWN for each in call.arguments)


def _is_unowned(module: Ref) -> bool:
    """The files that make and call a Module have optimizers, and none of those holds its weights."""
    files = dict.fromkeys(each.value.function.module for each in (module, *objects.objects(module)))
    roots = (root for file in files for root in file.mentioning("parameters"))
    listings = [call for root in roots for inner in root.with_nested() for call in inner.body.calls]
    optimizers = [Ref(call) for call in listings if kind_made_by(callee_name(call)) is Kind.OPTIMIZER]
    is_left_out = bool(optimizers) and all(_is_left_out(module, each) for each in optimizers)
    return is_left_out and not _is_updated_by_hand(listings)


def _is_left_out(module: Ref, optimizer: Ref) -> bool:
    if not all(callee_name(each) == "copy.deepcopy" for each in objects.objects(module)):
        return ownership.covers(module, optimizer) is False
    owned = ownership.weights_of(optimizer)
    made = [each for holder in owned.holders for each in objects.objects(holder)]
    if not (owned.is_complete and all(isinstance(each.value, Call) for each in made)):
        return False
    given = (each.at(argument) for each in made for argument in getattr(each.value, "arguments", ()))
    return not any(ownership.overlap(module, each) for each in (*owned.holders, *given))


def _is_updated_by_hand(listings: Sequence[Call]) -> bool:
    """Its `.grad`s are read, as in meta-learning or asynchronous training."""
    functions = dict.fromkeys(call.function for call in listings if call.name in ("parameters", "named_parameters"))
    return any(function.body.reads_of("grad") or function.body.reads_of("_grad") for function in functions)


def _detached_pass(call: Call) -> IdlePass | None:
    """On a forward path, only the call of a whole model that is kept on `self` and whose output is detached."""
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
    if kinds.is_module(module) and not is_given and not trainable.is_copy_of_another(module):
        return None
    is_model = trainable.weights(module) >= Weights.LIKELY if kinds.is_module(module) and not is_given else is_given
    if not is_model or trainable.is_frozen(module) is not False or grad_mode(ref).mode is not Mode.ON:
        return None
    return None if _is_needed_anyway(call) else IdlePass(call, ref, Purpose.INFERENCE, found)


def _is_needed_anyway(call: Call) -> bool:
    """Its result aside, something suggests that gradients are taken."""
    function = call.function
    has_hooks = function.module.mentioning("register_forward_hook") or function.module.mentioning("register_hook")
    if has_hooks and function.mentions("backward"):
        return True
    if any(_is_marked_input(each) for each in call.arguments) or roles.expects_failure(call):
        return True
    return attempt(needs_graph, call, False)


def _is_marked_input(argument: Value) -> bool:
    return isinstance(argument, Name) and graph(argument).state is State.LEAF
