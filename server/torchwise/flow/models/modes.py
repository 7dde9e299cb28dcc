"""Whether a Module is in train or eval mode at a point of the program, and what put it there."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchwise.flow.control import handing, nesting
from torchwise.flow.control.object_state import Aspect, Change, Reached, Setting, Watch
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Step, Store, Value
from torchwise.flow.models.mode_layers import is_picked_from_zoo
from torchwise.flow.resolve import (
    attributes,
    calls,
    classes,
    constants,
    installed,
    kinds,
    objects,
    registries,
    roles,
    sources,
)
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.pytorch import modes as spec

_SWITCHES = ("eval", "train")


class Mode(enum.Enum):
    TRAIN = "train"
    EVAL = "eval"
    MIXED = "mixed"  # train on some paths, eval on others
    UNKNOWN = "unknown"


class ModuleMode(NamedTuple):
    mode: Mode
    #: The `train()` or `eval()` call that set it, or the call that made the Module.
    origin: Ref | None = None

    @property
    def is_explicit(self) -> bool:
        return self.origin is not None and is_switch(self.origin.value)


@fact(on_cycle=ModuleMode(Mode.UNKNOWN))
def mode_of(ref: Ref) -> ModuleMode:
    """The mode of a Module where the expression stands, over all known callers unless `ref` has a frame."""
    if isinstance(ref.value, Call) and is_switch(ref.value) and not calls.callees(ref):
        return ModuleMode(_mode_set_by(ref, ref.value) or Mode.UNKNOWN, ref)
    found = [last_settings(context) for context in nesting.contexts(ref)]
    settings = [each for reached in found for each in reached.settings]
    if not found or any(each.is_open or each.is_unseen or each.of(None) or not each.settings for each in found):
        return ModuleMode(Mode.UNKNOWN)
    latest = min(settings, key=lambda each: each.is_creation)
    is_agreed = all(each.state is latest.state for each in settings)
    return ModuleMode(latest.state, latest.at) if latest.state and is_agreed else ModuleMode(Mode.MIXED)


@fact(on_cycle=Reached(is_unseen=True))
def last_settings(module: Ref) -> Reached[Mode]:
    """What last set the mode, on each path to the expression."""
    # A bare name, as at the end of a cell, has no step of its own to look back from.
    later = module.value.function.body.values[module.value.order :]
    reached = watch(module).last(module.at(next((each for each in later if isinstance(each, Step)), module.value)))
    return reached if reached.settings else _lifelong(module) or reached


def watch(module: Ref) -> Watch[Mode]:
    return Watch(_MODE, module)


def is_switch(value: Value) -> bool:
    """`x.eval()`, `x.train()` or `x.train(flag)`, by its form alone."""
    if not (isinstance(value, Call) and value.receiver and value.name in _SWITCHES):
        return False
    return len(value.arguments) <= (value.name == "train") and set(value.keywords) <= {"mode"}


def settings_in(files: Iterable[Module], module: Ref) -> list[Setting[Mode]]:
    """What the switches in some files do to a Module, whenever they run."""
    roots = dict.fromkeys(root for file in files for word in _SWITCHES for root in file.mentioning(word))
    switches = (call for root in roots for inner in root.with_nested() for call in inner.body.calls if is_switch(call))
    return [each for call in switches for each in watch(module).settings_by(Ref(call))]


def _changes(step: Ref) -> Iterator[Change[Mode]]:
    value = step.value
    if isinstance(value, Store) and isinstance(value.target, Attr) and value.target.name == "training":
        yield Change(None, step.at(value.target.base))
    elif isinstance(value, Call) and value.receiver and is_switch(value) and not _runs_own_code(step):
        params = value.function.body.params
        yield Change(
            _mode_set_by(step, value), step.at(params[0] if calls.is_super_call(value) and params else value.receiver)
        )


def _mode_set_by(step: Ref, call: Call) -> Mode | None:
    flag = call.argument(0, "mode")
    is_training = constants.truth(step.at(flag)) if flag else call.name == "train"
    return None if is_training is None else Mode.TRAIN if is_training else Mode.EVAL


def _runs_own_code(step: Ref) -> bool:
    """`trainer.train()` is the project's own method. A Module's override that hands on to its base is a switch."""
    functions = (frame.function for frame in calls.callees(step))
    return bool(callee_name(step)) or not all(each.mentions("super") and roles.module_class(each) for each in functions)


def _initial(maker: Ref) -> Mode | None:
    call, name = maker.value, callee_name(maker)
    assert isinstance(call, Call)
    if name == "copy.deepcopy" and call.args:
        original = last_settings(maker.at(call.args[0]))
        return None if original.is_open or original.is_unseen else original.state
    if spec.starts_in_eval_mode(name):
        return Mode.EVAL
    if cls := objects.class_of(maker):
        built = (each for frame in attributes.construction(maker) for each in frame.function.body.calls)
        is_plain = classes.is_module_class(cls) and not any(map(is_switch, built))
    elif is_picked_from_zoo(call) or spec.starts_in_train_mode(name):
        is_plain = True
    elif (options := registries.candidates(maker)) is not None:
        builders = (
            classes.method(classes.lineage(each), "__init__") if isinstance(each, Class) else each for each in options
        )
        is_plain = not any(each and each.mentions("eval") for each in builders)
    else:
        cls = found if isinstance(found := installed.any_definition(name), Class) else None
        constructor = classes.method(classes.lineage(cls), "__init__") if cls else None
        is_plain = constructor is not None and not constructor.mentions("eval")
    # A new Module starts in train mode, but the models that it is given keep their own.
    parts = filter(kinds.is_module, handing.given_to(maker)) if call.function.mentions("eval") else ()
    return Mode.TRAIN if is_plain and not any(last_settings(each).of(Mode.EVAL) for each in parts) else None


_MODE = Aspect(_changes, frozenset(_SWITCHES), initial=_initial, kept_by=spec.KEEP_THE_MODE)


def _lifelong(module: Ref) -> Reached[Mode] | None:
    """For a global or an attribute that is read with no caller in sight: train mode, if nothing ever sets another."""
    makers = objects.objects(module)
    if not makers or not all(isinstance(each.value, Call) for each in makers):
        return None
    files = dict.fromkeys(each.value.function.module for each in (*sources.trail(module), *makers))
    found = [*settings_in(files, module), *(each for maker in makers for each in watch(module).settings_by(maker))]
    return Reached(found) if all(each.state is Mode.TRAIN for each in found) else None
