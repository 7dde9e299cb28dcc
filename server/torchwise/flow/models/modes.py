"""Whether a Module is in train or eval mode at a point of the program, and what put it there."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Frame, Ref, fact, remembered
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Element,
    Item,
    Name,
    Param,
    Part,
    Step,
    Store,
    Value,
    With,
)
from torchwise.flow.models.mode_layers import is_picked_from_torchvision
from torchwise.flow.resolve import attributes, calls, classes, constants, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.pytorch import modes as spec

_ONLY_LOOK = frozenset({"info", "debug", "warning", "print", "format", "write", "append", "watch", "add_graph"})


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


_UNKNOWN = ModuleMode(Mode.UNKNOWN)


@fact(on_cycle=_UNKNOWN)
def mode_of(ref: Ref) -> ModuleMode:
    """The mode of a Module where the expression stands, over all known callers unless `ref` has a frame."""
    value = ref.value
    if isinstance(value, Call) and is_switch(value) and not calls.callees(ref):
        return ModuleMode(_mode_set_by(ref, value), ref)
    found = [each for context in contexts(ref) for each in last_settings(context)]
    modes = {each.mode for each in found}
    if len(modes) == 1:
        return max(found, key=lambda each: each.is_explicit)
    return ModuleMode(Mode.MIXED) if modes == {Mode.TRAIN, Mode.EVAL} else _UNKNOWN


@fact(on_cycle=(_UNKNOWN,))
def last_settings(module: Ref) -> Sequence[ModuleMode]:
    """What last set the mode, on each path to the expression. One without an origin stands for unseen paths."""
    if any(_has_switching_decorator(site.value.function) for site in nesting.sites(module)):
        return (ModuleMode(Mode.UNKNOWN, module),)
    found = paths.look_back(_next_step(module), lambda step: bool(settings_by((step, module))))
    settings = [each for hit in found.hits for each in settings_by((hit, module))]
    # On a path that passes none of its makers, as after an `if` with no `else`, the name is unbound.
    may_be_older = found.reaches_end and len(_makers(module)) < len(objects.objects(module))
    if found.reaches_unseen or may_be_older or not settings:
        settings += (not settings and _lifelong_settings(module)) or (_UNKNOWN,)
    return list(dict.fromkeys(settings))


def contexts(ref: Ref) -> list[Ref]:
    """The value under each chain of known callers that can reach it."""
    found = nesting.activations(ref, lambda _: False)
    return [each for each in found if not (each.frame and any(map(constants.is_dead, nesting.sites(each))))]


def _next_step(ref: Ref) -> Ref:
    """A bare name, as at the end of a cell, has no step of its own to look back from."""
    later = ref.value.function.body.values[ref.value.order :]
    return ref.at(next((each for each in later if isinstance(each, Step)), ref.value))


def is_switch(value: Value) -> bool:
    """`x.eval()`, `x.train()` or `x.train(flag)`, by its form alone."""
    if not (isinstance(value, Call) and value.receiver and value.name in ("train", "eval")):
        return False
    return len(value.arguments) <= (value.name == "train") and set(value.keywords) <= {"mode"}


@remembered(on_cycle=())
def settings_by(subject: tuple[Ref, Ref]) -> Sequence[ModuleMode]:
    """What one step does to a Module's mode. Empty if nothing, or if only its callee can tell."""
    step, module = subject
    value = step.value
    if isinstance(value, Store):
        is_flag = isinstance(value.target, Attr) and value.target.name == "training"
        return (ModuleMode(Mode.UNKNOWN, step),) if is_flag else ()
    if not isinstance(value, Call):
        return ()
    if is_switch(value) and not callee_name(value) and not _runs_own_code(step):
        return _switched(step, value, module)
    if any(each.value is value for each in _makers(module)):
        return _initial(step, value)
    return (ModuleMode(Mode.UNKNOWN, step),) if _may_switch_unseen(step, value, module) else ()


def _mode_set_by(step: Ref, call: Call) -> Mode:
    flag = call.argument(0, "mode")
    is_training = constants.truth(step.at(flag)) if flag else call.name == "train"
    return Mode.UNKNOWN if is_training is None else Mode.TRAIN if is_training else Mode.EVAL


def _runs_own_code(step: Ref) -> bool:
    """`trainer.train()` is the project's own method. A Module's override that hands on to its base is a switch."""
    return any(
        not (
            frame.function.mentions("super") and frame.function.owner and classes.is_module_class(frame.function.owner)
        )
        for frame in calls.callees(step)
    )


def _switched(step: Ref, call: Call, module: Ref) -> Sequence[ModuleMode]:
    assert call.receiver is not None
    switched = step.at(call.receiver)
    if _are_sibling_methods(call.function, module.value.function):
        return ()
    if calls.is_super_call(call) and call.function.body.params:
        switched = step.at(call.function.body.params[0])
    if objects.is_part_of(module, switched) or _is_held_by((module, switched)):
        return (ModuleMode(_mode_set_by(step, call), step),)
    is_related = objects.is_part_of(switched, module) or _is_held_by((switched, module))
    if is_related or _is_anonymous(switched) or _is_anonymous(module):
        return (ModuleMode(Mode.UNKNOWN, step),)
    return ()


def _are_sibling_methods(first: Function, second: Function) -> bool:
    """They override hooks in two subclasses of one base, so one object never runs both."""
    if not (first.owner and second.owner) or classes.is_module_class(first.owner):
        return False
    ours, theirs = classes.lineage(first.owner), classes.lineage(second.owner)
    is_apart = first.owner not in theirs and second.owner not in ours and not set(ours).isdisjoint(theirs)
    return is_apart and classes.method([second.owner], first.name) is not None


@remembered(on_cycle=False)
def _is_held_by(subject: tuple[Ref, Ref]) -> bool:
    """The first was given to the call that made the second, as in `Seq2Seq(encoder, decoder)`."""
    part, whole = subject
    for maker in objects.objects(whole):
        call = maker.value
        if isinstance(call, Call) and not spec.copies_module(callee_name(call)):
            for given in map(maker.at, _given(call)):
                if objects.is_part_of(part, given) or _is_held_by((part, given)):
                    return True
    return False


def _given(call: Call) -> Iterator[Value]:
    for argument in call.arguments:
        items = argument.items if isinstance(argument, Collection) else [argument]
        yield from (each for each in items if isinstance(each, Name | Attr | Item | Element))


def _is_anonymous(ref: Ref) -> bool:
    """It is taken from a container or looked up by name, so it may be any Module."""
    for each in objects.objects(ref):
        value = each.value
        if isinstance(value, Item) and isinstance(value.index, Const):
            continue
        if isinstance(value, Element | Item) or (isinstance(value, Part) and isinstance(value.base, Element)):
            return True
        if callee_name(value) == "getattr":
            return True
    return False


@fact(on_cycle=())
def _makers(module: Ref) -> Sequence[Ref]:
    return [each for each in objects.objects(module) if isinstance(each.value, Call)]


def _initial(step: Ref, call: Call) -> Sequence[ModuleMode]:
    name = callee_name(call)
    if name == "copy.deepcopy" and call.args:
        return last_settings(step.at(call.args[0]))
    if cls := objects.class_of(step):
        switches = [each for frame in attributes.construction(step) for each in frame.function.body.calls]
        is_plain = classes.is_module_class(cls) and not (any(map(is_switch, switches)) or _wraps_evaluating(step, call))
    elif options := objects.registered_classes(step):
        constructors = filter(None, (classes.method(classes.lineage(each), "__init__") for each in options))
        is_plain = all(map(classes.is_module_class, options)) and not any(map(_mentions_switch, constructors))
    else:
        is_plain = spec.starts_in_train_mode(name) or is_picked_from_torchvision(call)
    if spec.starts_in_eval_mode(name):
        return (ModuleMode(Mode.EVAL, step),)
    return (ModuleMode(Mode.TRAIN if is_plain else Mode.UNKNOWN, step),)


def _wraps_evaluating(step: Ref, call: Call) -> bool:
    """A new Module starts in train mode, but the models that it is given keep their own."""
    given = (step.at(each) for each in _given(call) if call.function.mentions("eval"))
    return any(each.mode is Mode.EVAL for part in given if kinds.is_module(part) for each in last_settings(part))


def _may_switch_unseen(step: Ref, call: Call, module: Ref) -> bool:
    """It hands the Module to code that the search cannot follow."""
    name = callee_name(call)
    if name and ("." not in name or name.partition(".")[0] in spec.KEEP_THE_MODE):
        return False
    if call.name == "apply" and call.receiver and call.args:
        applied = resolve(call.args[0])
        return isinstance(applied, Function) and _mentions_switch(applied)
    if frames := calls.helpers_called(step):
        return any(_hides_switch(frame, module) for frame in frames)
    if call.name in _ONLY_LOOK or objects.unwrapped(step):
        return False
    is_given = any(_is_whole_or_holder(step.at(each), module) for each in _given(call))
    return is_given and not _calls_harmless_object(step)


def _calls_harmless_object(step: Ref) -> bool:
    """It runs the `__call__` of a class that never speaks of a mode, such as one for early stopping."""
    owners = [frame.function.owner if frame.function.name == "__call__" else None for frame in calls.callees(step)]
    return bool(owners) and all(
        owner and not any(_mentions_switch(method) for each in classes.lineage(owner) for method in each.methods)
        for owner in owners
    )


def _is_whole_or_holder(given: Ref, module: Ref) -> bool:
    value = given.value
    if isinstance(value, Name) and value.definitions and not _may_hold_module(value):
        return False
    return objects.is_part_of(module, given)


def _may_hold_module(name: Name) -> bool:
    """A cheap look at its assignments, which rules out most arguments."""
    assigned = [each.value for each in name.definitions if each]
    return not assigned or any(isinstance(each, Call | Name | Attr | Param | Part | Item) for each in assigned)


def _hides_switch(frame: Frame, module: Ref) -> bool:
    """The callee sets a mode, but not in the order in which its text reads: by a decorator, context or closure."""
    function, call = frame.function, frame.call
    if _has_switching_decorator(function) or _returns_switching_closure(function):
        return True
    if function.name == "__init__" and function.owner:
        entered = classes.method(classes.lineage(function.owner), "__enter__")
        return entered is not None and _mentions_switch(entered)
    if not (function.body.is_generator and _mentions_switch(function) and call):
        return False
    if not any(each.name in ("train", "eval") for each in function.body.calls):
        return False
    block = call.parent
    return not isinstance(block, With) or any(block.holds(each.value) for each in nesting.sites(module))


def _returns_switching_closure(function: Function) -> bool:
    if not (function.body.defined and _mentions_switch(function)):
        return False
    returned = (resolve(each.value) for each in function.body.returns if isinstance(each.value, Name))
    closures = (each for each in returned if isinstance(each, Function) and each.parent is function)
    return any(is_switch(call) for closure in closures for call in closure.body.calls)


def _has_switching_decorator(function: Function) -> bool:
    for decorator in function.body.decorators:
        target = resolve(decorator.func if isinstance(decorator, Call) else decorator)
        scopes = target.methods if isinstance(target, Class) else [target] if isinstance(target, Function) else []
        if any(map(_mentions_switch, scopes)):
            return True
    return False


def _mentions_switch(function: Function) -> bool:
    return function.mentions("eval") or function.mentions("train")


def _lifelong_settings(module: Ref) -> Sequence[ModuleMode]:
    """For a global or an attribute that is read with no caller in sight: its first mode, if nothing ever sets another.

    The files in which it is made and read must be free of switches that may concern it.
    """
    makers = _makers(module)
    if not makers or len(makers) != len(objects.objects(module)):
        return ()
    holders = [each.value.function for each in sources.trail(module)]
    files = dict.fromkeys(function.module for function in (*holders, *(each.value.function for each in makers)))
    roots = (root for file in files for word in ("eval", "train") for root in file.mentioning(word))
    switches = [Ref(call) for root in roots for inner in root.with_nested() for call in inner.body.calls]
    found = [each for call in switches if is_switch(call.value) for each in settings_by((call, module))]
    found += [each for maker in makers for each in settings_by((maker, module))]
    return found if all(each.mode is Mode.TRAIN for each in found) else ()
