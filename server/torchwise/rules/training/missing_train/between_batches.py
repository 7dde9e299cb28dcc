"""Hooks that evaluate a model between training batches, and leave it in eval mode."""

from __future__ import annotations

from torchwise.flow.control import conditions, nesting
from torchwise.flow.control.versions import version_of
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.models import trainable
from torchwise.flow.models.mode_layers import ModeLayer, possible_mode_layer
from torchwise.flow.resolve import attributes, classes
from torchwise.flow.resolve.library_objects import declared_base
from torchwise.flow.resolve.names import is_mentioned
from torchwise.flow.training import hooks, loss_paths, model_runs, ownership
from torchwise.flow.training.events import Action, events_beside
from torchwise.spec.libraries import lightning
from torchwise.spec.training_stack import BETWEEN_BATCHES_HOOKS, TRAINING_HOOK


def left_by_hook(switch: Call) -> ModeLayer | None:
    """For an `eval()` that nothing undoes: a layer of that Module which the training hook goes on to run."""
    if switch.name != "eval" or switch.receiver is None or not any(map(is_mentioned, BETWEEN_BATCHES_HOOKS)):
        return None
    for ref in nesting.activations(switch, lambda each: _hook_of(each).name in BETWEEN_BATCHES_HOOKS):
        hook, module = _hook_of(ref), ref.at(switch.receiver)
        owner = hook.owner
        if hook.name not in BETWEEN_BATCHES_HOOKS or owner is None or declared_base(owner) != lightning.MODULE:
            continue
        if version_of("lightning") < lightning.KEEPS_MODES_SINCE or _may_restore(ref, owner):
            continue
        if conditions.may_run(ref) and _is_run_after(ref, module) and _is_trained(module, hook):
            return possible_mode_layer(module)
    return None


def _hook_of(ref: Ref) -> Function:
    return nesting.sites(ref)[-1].value.function


def _may_restore(switch: Ref, owner: Class) -> bool:
    """The class, or a helper of the hook, sets train mode somewhere."""
    family = [*classes.lineage(owner), *classes.subclasses(owner)]
    own = [call for each in attributes.methods_mentioning(family, "train") for call in each.body.calls]
    helpers = [each.value for each in nesting.steps_of_function(nesting.sites(switch)[-1])]
    return any(getattr(each, "name", "") in ("train", "on_validation_model_train") for each in (*own, *helpers))


def _is_run_after(switch: Ref, module: Ref) -> bool:
    """Without that, the call may be there to fix a part for good."""
    later = (switch.at(each) for each in switch.value.function.body.calls if each.order > switch.value.order)
    return any(ownership.overlap(each.module, module) for call in later for each in model_runs.passes(call))


def _is_trained(module: Ref, hook: Function) -> bool:
    training = hooks.sibling(hook, TRAINING_HOOK)
    if training is None or trainable.weights(module) < trainable.Weights.LIKELY:
        return False
    losses = [*hooks.results(training), *(each.subject for each in events_beside(training.body.entry, Action.BACKWARD))]
    passes = (called for loss in losses if loss for _, called in loss_paths.passes_to(loss))
    return any(ownership.overlap(each, module) for each in passes)
