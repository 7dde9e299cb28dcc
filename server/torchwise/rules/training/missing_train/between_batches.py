"""Hooks that evaluate a model between training batches, and leave it in eval mode."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import conditions, nesting
from torchwise.flow.control.versions import version_of
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Param
from torchwise.flow.models import trainable
from torchwise.flow.models.mode_layers import ModeLayer, possible_mode_layer
from torchwise.flow.resolve import attributes, objects, sources
from torchwise.flow.resolve.library_objects import declared_base
from torchwise.flow.resolve.names import is_mentioned
from torchwise.flow.training import hooks, loss_paths, model_runs, ownership, trainers
from torchwise.flow.training.events import Action, events_beside
from torchwise.spec.libraries import lightning
from torchwise.spec.training_stack import BETWEEN_BATCHES_HOOKS, TRAINING_HOOK


def left_by_hook(switch: Call) -> ModeLayer | None:
    """For an `eval()` that nothing undoes: a layer of that Module which the training hook goes on to run."""
    if switch.name != "eval" or switch.receiver is None or not any(map(is_mentioned, BETWEEN_BATCHES_HOOKS)):
        return None
    if version_of("lightning") < lightning.KEEPS_MODES_SINCE:
        return None
    for ref in nesting.activations(switch, lambda each: _hook_of(each).name in BETWEEN_BATCHES_HOOKS):
        hook, module = _hook_of(ref), ref.at(switch.receiver)
        if hook.name not in BETWEEN_BATCHES_HOOKS or hook.owner is None or not conditions.may_run(ref):
            continue
        base = declared_base(hook.owner)
        if base == lightning.MODULE and _is_own(module, hook) and not _may_restore(ref, hook.owner):
            if _is_evaluated_after(ref, module) and _is_trained(module, hook):
                return possible_mode_layer(module)
        elif base == lightning.CALLBACK and _is_whole_module(module) and not _may_restore(ref, hook.owner):
            models = (each.model for each in trainers.fits_of(hook.owner) if _is_used_after(ref))
            left = (each for each in models if not any(_may_restore(ref, cls) for cls in objects.classes_of(each)))
            return next(filter(None, map(possible_mode_layer, left)), None)
    return None


def _hook_of(ref: Ref) -> Function:
    return nesting.sites(ref)[-1].value.function


def _is_own(module: Ref, hook: Function) -> bool:
    return any(objects.is_part_of(module, each) for each in hook.body.params[:1])


def _may_restore(switch: Ref, owner: Class) -> bool:
    """The class, or a helper of the hook, sets train mode somewhere."""
    own = [call for each in attributes.methods_mentioning(hooks.family_of(owner), "train") for call in each.body.calls]
    helpers = [each.value for each in nesting.steps_of_function(nesting.sites(switch)[-1])]
    return any(getattr(each, "name", "") == "train" for each in (*own, *helpers))


def _later_calls(switch: Ref) -> Iterator[Ref]:
    return (switch.at(each) for each in switch.value.function.body.calls if each.order > switch.value.order)


def _is_evaluated_after(switch: Ref, module: Ref) -> bool:
    """Without that, the call may be there to fix a part for good."""
    found = (each for call in _later_calls(switch) for each in model_runs.passes(call))
    own = [each for each in found if ownership.overlap(each.module, module)]
    return bool(own) and all(model_runs.is_evaluation(each.forward) for each in own)


def _is_whole_module(module: Ref) -> bool:
    """It is what Lightning gives a callback's hook after the trainer."""
    return all(isinstance(each.value, Param) and each.value.index == 2 for each in sources.local_sources(module))


def _is_used_after(switch: Ref) -> bool:
    assert isinstance(switch.value, Call)
    path = getattr(switch.value.receiver, "path", None)
    calls = (each.value for each in _later_calls(switch) if isinstance(each.value, Call))
    return any(getattr(each.receiver or each.func, "path", "") == path for each in calls)


def _is_trained(module: Ref, hook: Function) -> bool:
    training = hooks.sibling(hook, TRAINING_HOOK)
    if training is None or trainable.weights(module) < trainable.Weights.LIKELY:
        return False
    losses = [*hooks.results(training), *(each.subject for each in events_beside(training.body.entry, Action.BACKWARD))]
    passes = (called for loss in losses if loss for _, called in loss_paths.passes_to(loss))
    return any(ownership.overlap(each, module) for each in passes)
