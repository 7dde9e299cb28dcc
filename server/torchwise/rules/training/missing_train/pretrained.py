"""Models that are in eval mode because they were loaded so."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchwise.flow.autograd import grad_mode
from torchwise.flow.control import conditions
from torchwise.flow.control.versions import version_of
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Call, Const
from torchwise.flow.models import modes, trainable
from torchwise.flow.resolve import attributes, calls, classes, constants, objects, sources
from torchwise.flow.resolve.library_objects import declared_base
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.spec.frameworks import STAGES, injects_adapter, lacks_dropout, loads_with_dropout
from torchwise.spec.libraries import lightning


def loaded_for_evaluation(module: Ref) -> Ref | None:
    """The call that has loaded a model with dropout, if nothing has set its mode since. An adapter leaves it so."""
    reached = modes.last_settings(module)
    is_untouched = not reached.is_unseen and all(each.is_creation for each in reached.settings)
    is_made_here = isinstance(module.value, Call) and bool(callee_name(module))
    for made in [module] if is_made_here else [each.at for each in reached.settings if is_untouched]:
        call, name = made.value, callee_name(made)
        assert isinstance(call, Call)
        if injects_adapter(name) and (base := call.argument(0, "model")):
            return loaded_for_evaluation(made.at(base))
        if loads_with_dropout(name) and not _lacks_dropout(made, call, name):
            return made
    return None


def _lacks_dropout(made: Ref, call: Call, name: str) -> bool:
    """By its class or its checkpoint's name, or because the call sets a rate to zero."""
    checkpoints = [each.value for given in call.args[:1] for each in sources.sources(made.at(given))]
    names = [name, *(str(each.value) for each in checkpoints if isinstance(each, Const))]
    rates = (made.at(each) for keyword, each in call.keywords.items() if "drop" in keyword)
    return any(map(lacks_dropout, names)) or any(constants.truth(each) is False for each in rates)


class Part(NamedTuple):
    """A pretrained model inside one of the project's Modules."""

    call: Ref
    module: Ref
    loading: Ref


def left_in_own_model(forward: Ref, module: Ref) -> Part | None:
    """A new Module starts in train mode, but a part that it has loaded does not."""
    part = _part_behind(forward) if is_mentioned("from_pretrained") and calls.callees(forward) else None
    owner = part.call.value.function.owner if part else None
    if part is None or owner is None or any(map(modes.is_switch, _calls_in(owner))):
        return None
    reached = modes.last_settings(module)
    is_untouched = reached.settings and not reached.is_unseen and all(each.is_creation for each in reached.settings)
    return part if is_untouched and not _files_call_train([part.loading.value.function.module]) else None


def left_by_trainer(call: Call) -> Part | None:
    """For the first call of a training hook that runs a pretrained part."""
    hook, owner = call.function, call.function.owner
    if STAGES.get(hook.name) != "training" or owner is None or not is_mentioned("from_pretrained"):
        return None
    if declared_base(owner) != lightning.MODULE or version_of("lightning") < lightning.KEEPS_MODES_SINCE:
        return None
    first = next((each for each in hook.body.calls if _is_own(each) and _part_behind(each)), None)
    part = _part_behind(call) if call is first else None
    if part is None or not _is_optimized(part, owner) or any(map(modes.is_switch, _calls_in(owner))):
        return None
    files = [part.loading.value.function.module, *(each.module for each in classes.lineage(owner))]
    return None if _files_call_train(files) else part


def _is_own(call: Call) -> bool:
    return objects.is_self(call.receiver or call.func)


@fact(on_cycle=None)
def _part_behind(ref: Ref) -> Part | None:
    """Follows a Module's own methods and layers down to the call of a pretrained part."""
    call = ref.value
    assert isinstance(call, Call)
    if frames := calls.callees(ref):
        inner = (Ref(each, frame) for frame in frames for each in filter(_is_own, frame.function.body.calls))
        return next(filter(None, map(_part_behind, inner)), None)
    module = ref.at(call.func)
    loading = next(_loadings(module), None)
    if loading is None or not conditions.may_run(ref) or grad_mode.grad_mode(ref).mode is grad_mode.Mode.OFF:
        return None
    return Part(ref, module, loading) if trainable.weights(module) >= trainable.Weights.LIKELY else None


def _loadings(model: Ref) -> Iterator[Ref]:
    for made in objects.objects(model):
        call, name = made.value, callee_name(made)
        if isinstance(call, Call) and injects_adapter(name) and (base := call.argument(0, "model")):
            yield from _loadings(made.at(base))
        elif isinstance(call, Call) and loads_with_dropout(name) and not _lacks_dropout(made, call, name):
            yield made


def _is_optimized(part: Part, owner: Class) -> bool:
    """The hook that builds the optimizer lists the parameters of the whole module, or of this part."""
    hook = classes.method(classes.lineage(owner), "configure_optimizers")
    listings = (each for each in hook.body.calls if each.name.endswith("parameters")) if hook else ()
    holders = (each.receiver for each in listings if each.receiver)
    return any(objects.is_self(each) or objects.is_part_of(part.module, each) for each in holders)


def _calls_in(owner: Class) -> Iterator[Call]:
    methods = (
        each for word in ("train", "eval") for each in attributes.methods_mentioning(classes.lineage(owner), word)
    )
    return (call for method in methods for call in method.body.calls)


def _files_call_train(files: Iterable[Module]) -> bool:
    functions = (
        inner for file in dict.fromkeys(files) for root in file.mentioning("train") for inner in root.with_nested()
    )
    return any(call.name == "train" and modes.is_switch(call) for each in functions for call in each.body.calls)
