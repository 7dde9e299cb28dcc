"""Whether train mode at an evaluation is an oversight, or the author's choice."""

from __future__ import annotations

from torchwise.flow.autograd import grad_mode
from torchwise.flow.autograd.fate import fate
from torchwise.flow.control import handing, nesting, paths
from torchwise.flow.control.object_state import Setting
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Op
from torchwise.flow.models import modes
from torchwise.flow.models.modes import Mode
from torchwise.flow.resolve import attributes, callers, calls, classes, constants, layers, objects
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, loaders
from torchwise.flow.training.model_runs import Run
from torchwise.rules.training.missing_eval import purpose
from torchwise.spec.pytorch.modes import LOAD_INTO_ARGUMENT, is_always_pretrained

_LOSS_ENDINGS = ("_loss", "cross_entropy", "_with_logits")


def is_oversight(run: Run, setting: Setting[Mode]) -> bool:
    """Nobody asked for train mode since the model last learned. A new network's output means nothing in any mode."""
    is_slip = not setting.is_creation and (_only_restores(setting.at, run) or _is_validation(setting.at, run))
    return (is_slip or _has_learned(run, setting)) and not purpose.suits_train_mode(run)


def is_asked_for(run: Run, setting: Setting[Mode]) -> bool:
    """The function calls `train()` itself for this pass, and nothing in sight trains the model or loads it."""
    switch = setting.at.value
    function = switch.function
    if setting.is_creation or function is not run.site.value.function or function.is_module_level:
        return False
    if switch.order > run.site.value.order or function.mentions("eval"):
        return False
    files = dict.fromkeys(site.value.function.module for site in nesting.sites(run.site))
    if any(each.mentioning("backward") for each in files):
        return False
    return not paths.look_back(run.forward, lambda step: _teaches(step, run.module)).hits


def left_by_other_method(run: Run) -> Setting[Mode] | None:
    """With no caller in sight: its class switches the model both ways, but not before this pass over a dataset."""
    model, function = run.module.value, run.site.value.function
    if not (function.owner and run.forward == run.site and isinstance(model, Attr) and objects.is_self(model.base)):
        return None
    if run.site.frame or _may_switch(function, model) or not _runs_over_dataset(run.site):
        return None
    is_driven = set(classes.library_bases(function.owner)) - {"object", "abc.ABC"}
    if is_driven or any(each.function.mentions("eval") for each in callers.callers(function).possible):
        return None
    uses = (getattr(read.parent, "parent", None) for read in attributes.self_reads([function.owner], model.name))
    switches = {each.name: each for each in uses if isinstance(each, Call) and modes.is_switch(each)}
    return Setting(Mode.TRAIN, Ref(switches["train"])) if len(switches) == 2 else None


def _may_switch(function: Function, model: Attr) -> bool:
    """It speaks of a mode, other than to switch another model of its object."""
    reads = (read for word in ("eval", "train") if function.mentions(word) for read in function.body.reads_of(word))
    holders = (read.base if isinstance(read, Attr) else None for read in reads)
    return not all(
        isinstance(each, Attr) and objects.is_self(each.base) and each.name != model.name for each in holders
    )


def _has_learned(run: Run, setting: Setting[Mode]) -> bool:
    """It was trained or given weights since its mode was set."""
    settings = modes.last_settings(run.module).of(Mode.TRAIN)
    if setting not in settings:
        return True  # by another method, at any time
    made = objects.prototypes(run.module) if any(each.is_creation for each in settings) else ()
    makers = [each.value for each in made if isinstance(each.value, Call)]
    starts = {each.at.value for each in settings if not each.is_creation}
    starts.update(each for each in makers if each.function is run.forward.value.function)
    found = paths.look_back(run.forward, lambda step: step.value in starts or _teaches(step, run.module))
    if any(hit.value not in starts for hit in found.hits) or any(map(_is_pretrained, makers)):
        return True
    beside = (Ref(call) for maker in makers for call in maker.function.body.calls if call.name == "load_state_dict")
    return not found.hits and found.reaches_unseen and any(beside)


def _teaches(step: Ref, module: Ref) -> bool:
    call = step.value
    if isinstance(call, Call) and call.name == "load_state_dict" and call.receiver:
        return handing.reaches(step.at(call.receiver), module) is not False
    if isinstance(call, Call) and call.name in LOAD_INTO_ARGUMENT and handing.is_given(module, step):
        return True
    return events.is_training(step)


def _is_pretrained(maker: Call) -> bool:
    name = callee_name(maker)
    wanted = maker.keywords.get("pretrained") or maker.keywords.get("weights")
    return bool(name) and (constants.truth(wanted) is not False if wanted else is_always_pretrained(name))


def _only_restores(switch: Ref, run: Run) -> bool:
    """It ends the eval mode of a helper that has returned since."""
    if any(site.value.function is switch.value.function for site in nesting.sites(run.site)):
        return False
    earlier = modes.watch(run.module).last(switch).only(Mode.EVAL)
    return bool(earlier) and all(each.at.value.function is switch.value.function for each in earlier)


def _is_validation(switch: Ref, run: Run) -> bool:
    """Its result is scored, and it is not repeated as sampling the dropout would take."""
    if switch.value.guards() and switch.value.function.mentions("eval"):
        return False  # the caller chooses the mode
    is_final = grad_mode.grad_mode(run.forward).mode is grad_mode.Mode.OFF or fate(run.forward).is_never_differentiated
    if not is_final or not all(
        loaders.runs_over_batches(each) or events.trains(each) for each in nesting.loops_around(run.site)
    ):
        return False
    body = run.site.value.function.body
    later = list(map(run.site.at, body.values[run.site.value.order : body.near(run.site.value).stop]))
    helpers = [
        Ref(value, frame)
        for each in later
        for frame in calls.helpers_called(each)
        for value in frame.function.body.values
    ]
    return any(run.site in nesting.inputs(each) for each in (*later, *helpers) if _is_score(each, run))


def _is_score(ref: Ref, run: Run) -> bool:
    """A loss may be wanted in train mode, to compare with the training loss. It counts if we see the layers."""
    value = ref.value
    if isinstance(value, Call):
        layer = layers.called_layer(ref)
        is_loss = (layer and layer.is_loss) or callee_name(value).endswith(_LOSS_ENDINGS)
        return value.name == "eq" or bool(is_loss and run.layer.origin)
    return (
        isinstance(value, Op) and value.operator == "==" and not any(isinstance(each, Const) for each in value.operands)
    )


def _runs_over_dataset(site: Ref) -> bool:
    loops = map(site.at, site.value.loops() if grad_mode.local_grad_mode(site) else ())
    return any(loaders.runs_over_batches(each) and loaders.takes_batch(site, each) for each in loops)
