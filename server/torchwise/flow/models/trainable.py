"""Whether a Module has weights that require grad, so that its output carries a graph."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Binding, Call, Defined, Definition, Element, Item, Param, Part, Store, Value
from torchwise.flow.resolve import (
    attributes,
    calls,
    classes,
    constants,
    containers,
    kinds,
    layers,
    objects,
    sources,
    uses,
)
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, resolve
from torchwise.spec.names import MODULE_WRAPPERS, RETURN_THEIR_MODULE, makes_module
from torchwise.spec.pytorch.autograd import METADATA, makes_model_without_gradients, may_freeze, only_reads
from torchwise.spec.tables.operations import LAYERS

_FLAGS = ("requires_grad", "requires_grad_")
_MEMBERS = frozenset({"parameters", "named_parameters", "children", "modules", "named_children", "named_modules"})
#: Nobody calls these on a criterion or a transform.
_SHOW_WEIGHTS = frozenset({"eval", "train", "parameters", "named_parameters", "state_dict", "load_state_dict"})
_HAND_ON_WEIGHTS = _MEMBERS | RETURN_THEIR_MODULE | {"get_submodule", "get_parameter", "values", "items"}
_CHANGE_WEIGHTS = frozenset({*_FLAGS, "apply", "_apply", "detach_", "register_forward_hook", "param_groups"})
_MAX_HELPER_DEPTH = 3

#: The attributes that lead from a Module down to one of its parts.
Path = tuple[str, ...]


class Weights(enum.IntEnum):
    NONE = 0  # none at all, or all frozen
    UNKNOWN = 1
    LIKELY = 2  # a model whose layers we cannot see
    TRAINABLE = 3


class _Flagging(NamedTuple):
    """Sets `requires_grad` on the part at `path`."""

    path: Path
    setting: bool | None
    is_whole: bool = True
    is_certain: bool = True


@fact(on_cycle=Weights.UNKNOWN)
def weights(module: Ref) -> Weights:
    """Takes a Module, or a Parameter. A model that is frozen at one time and not at another is unknown."""
    held = _held_weights(module)
    if held < Weights.LIKELY:
        return held
    frozen = is_frozen(module)
    return Weights.UNKNOWN if frozen is None else Weights.NONE if frozen else held


@fact(on_cycle=False)
def is_frozen(ref: Ref) -> bool | None:
    """Whether `requires_grad` is off for the whole of a Module or Parameter. None if only sometimes."""
    found = _flaggings((ref, ()))
    whole = list(filter(_freezes_all, found))
    if not whole:
        return None if _may_be_copied_frozen(ref) else False
    thawing = [each for each in found if each.setting is True]
    if any(not each.path and each.is_whole for each in thawing):
        return None
    if thawing:
        return False
    return True if any(each.setting is False and each.is_certain for each in whole) else None


@fact(on_cycle=False)
def is_model_if_called(ref: Ref) -> bool:
    """For a value of unknown kind: it is unpickled by torch, or some function that holds it calls its `eval()`."""
    made = objects.objects(ref)
    if any(objects.class_of(each) or isinstance(each.value, Defined) for each in made):
        return False
    if made and all(callee_name(each) == "torch.load" for each in made):
        return True
    methods = (read.value.parent for read in _names(ref))
    return any(
        isinstance(each, Attr) and each.name == "eval" and not getattr(each.parent, "args", True) for each in methods
    )


@fact(on_cycle=False)
def may_be_changed_unseen(ref: Ref) -> bool:
    """A Module or a leaf, or one that holds it, meets code that may freeze it in a way that we do not follow."""
    holders = [ref]
    for each in holders:
        for step in _way(each):
            value = step.value
            is_listing = isinstance(value, Call) and value.name in _MEMBERS
            base = getattr(value, "receiver" if is_listing else "base", None)
            if base and resolve(base) is None and step.at(base) not in holders:
                holders.append(step.at(base))
    made = dict.fromkeys(source for each in holders for source in (*objects.objects(each), *objects.prototypes(each)))
    for start in (*made, *(each for source in made for each in _selves(source))):
        found = uses.follow(start, _same_weights)
        if found.escapes or any(map(_may_change, found.uses)):
            return True
    return False


def _selves(call: Ref) -> list[Ref]:
    """The `self` of the constructor or method that a call runs."""
    frames = (frame for frame in calls.callees(call) if frame.receiver)
    return [Ref(param, frame) for frame in frames for param in frame.function.body.params[:1]]


def _same_weights(use: uses.Use) -> Sequence[Ref]:
    """The parts, members and wrappers of a Module."""
    if call := use.method_call:
        return [use.ref.at(call)] if call.name in _HAND_ON_WEIGHTS else _selves(use.ref.at(call))
    is_part = (
        isinstance(use.consumer, Attr | Item | Element | Part) and getattr(use.consumer, "name", "") not in METADATA
    )
    is_holder = use.passed_to and not kinds.is_tensor(use.ref.at(use.consumer)) and callee_name(use.consumer)
    return [use.ref.at(use.consumer)] if is_part or is_holder else ()


def _may_change(use: uses.Use) -> bool:
    step = use.consumer
    if isinstance(step, Attr):
        is_replaced = isinstance(step.parent, Store) and step.parent.target is step and step.function.name != "__init__"
        return is_replaced or step.name in _CHANGE_WEIGHTS
    call, name = use.passed_to, callee_name(step)
    if call is None or call.name in _CHANGE_WEIGHTS or name in ("setattr", "getattr", "vars", "map"):
        return call is not None
    return not (only_reads(name) or kinds.operation(use.ref.at(call))) or makes_model_without_gradients(name)


def is_copy_of_another(module: Ref) -> bool:
    """It is a deep copy, or loads another Module's `state_dict()`, as a target network does."""
    if any(callee_name(each) == "copy.deepcopy" for each in objects.objects(module)):
        return True
    methods = (read.value.parent for read in _names(module))
    loads = (each.parent for each in methods if isinstance(each, Attr) and each.name == "load_state_dict")
    return any(isinstance(each, Call) and getattr(each.argument(0), "name", "") == "state_dict" for each in loads)


def _freezes_all(flagging: _Flagging) -> bool:
    return flagging.setting is not True and not flagging.path and flagging.is_whole


def _may_be_copied_frozen(module: Ref) -> bool:
    """A copy stays frozen when its original is thawed later."""
    copies = (each for each in objects.objects(module) if callee_name(each) == "copy.deepcopy")
    originals = (each.at(original) for each in copies for original in each.value.children()[1:2])
    return any(_freezes_all(each) for original in originals for each in _flaggings((original, ())))


def _held_weights(module: Ref) -> Weights:
    found = [_made_with(each) for each in objects.prototypes(module)]
    if Weights.UNKNOWN in found and Weights.TRAINABLE not in found and _is_used_as_model(module):
        return Weights.LIKELY
    highest = max(found, default=Weights.UNKNOWN)
    return min(highest, Weights.UNKNOWN) if Weights.NONE in found else highest


@fact(on_cycle=Weights.NONE)
def _made_with(source: Ref) -> Weights:
    call, name = source.value, callee_name(source)
    if cls := objects.class_of(source):
        own = _class_weights(cls)
        given = call.arguments if isinstance(call, Call) and own is Weights.UNKNOWN else []
        return max([own, *(_built_weights(source.at(each)) for each in given)])
    if not isinstance(call, Call):
        return Weights.UNKNOWN
    if name in (layers.SEQUENTIAL, "torch.nn.ModuleList", "torch.nn.ModuleDict"):
        parts = layers.stages(source) if name == layers.SEQUENTIAL else [e.value for e in containers.entries(source)]
        return max([*map(_built_weights, parts), *_borrowed_weights(source)], default=Weights.UNKNOWN)
    if layer := layers.layer_of(source):
        return Weights.TRAINABLE if layer.has_weights else Weights.NONE
    if name == "torch.nn.Parameter":
        wanted = call.argument(1, "requires_grad")
        verdict = constants.truth(source.at(wanted)) if wanted else True
        return Weights.UNKNOWN if verdict is None else Weights.TRAINABLE if verdict else Weights.NONE
    if makes_model_without_gradients(name):
        return Weights.NONE
    if name in ("torch.load", "torch.jit.load"):
        return Weights.LIKELY
    return Weights.TRAINABLE if makes_module(name) else Weights.UNKNOWN


def _borrowed_weights(container: Ref) -> Iterator[Weights]:
    """`nn.Sequential(*list(resnet.children())[:-1])` takes over the layers of another model."""
    given = (
        each
        for value in container.value.walk()
        if isinstance(value, Element)
        for each in _listings(container.at(value.base))
    )
    yield from (min(weights(each), Weights.LIKELY) for each in given)


def _listings(ref: Ref) -> Iterator[Ref]:
    for source in sources.local_sources(ref):
        for call in source.value.walk():
            if isinstance(call, Call) and call.name == "children" and call.receiver:
                yield source.at(call.receiver)


@fact(on_cycle=Weights.NONE)
def _built_weights(ref: Ref) -> Weights:
    """For a value that need not be a Module at all."""
    made = [each for each in sources.local_sources(ref) if callee_name(each) != "torch.load"]
    found = (_built_weights(inner) if (inner := objects.unwrapped(each)) else _made_with(each) for each in made)
    return max(found, default=Weights.UNKNOWN)


@remembered(on_cycle=Weights.NONE)
def _class_weights(cls: Class) -> Weights:
    """By what the constructors of its lineage build, and the functions that they call."""
    bases = classes.library_bases(cls)
    if any(base in LAYERS and LAYERS[base].has_weights for base in bases):
        return Weights.TRAINABLE
    constructors = [function for each in classes.lineage(cls) if (function := classes.method([each], "__init__"))]
    inherited = Weights.LIKELY if any(map(makes_module, bases)) else Weights.UNKNOWN
    return max([inherited, *map(_weights_built_in, constructors)])


@remembered(on_cycle=Weights.UNKNOWN)
def _weights_built_in(function: Function) -> Weights:
    found = Weights.UNKNOWN
    for call in sorted(function.body.calls, key=lambda each: not callee_name(each)):
        target, owner = resolve(call.func), function.owner
        if target is None and owner and call.receiver and objects.is_self(call.receiver):
            target = classes.method(classes.lineage(owner), call.name)
        if isinstance(target, Function):
            found = max(found, _weights_built_in(target))
        elif isinstance(target, Class):
            found = max(found, _class_weights(target))
        elif target and callee_name(call) not in ("torch.load", layers.SEQUENTIAL):
            found = max(found, _made_with(Ref(call)))
        if found is Weights.TRAINABLE:
            break
    return found


def _is_used_as_model(module: Ref) -> bool:
    return any(
        isinstance(read.value.parent, Attr) and read.value.parent.name in _SHOW_WEIGHTS for read in _names(module)
    )


def _names(module: Ref) -> Iterator[Ref]:
    """The reads of each variable and attribute that holds the Module on its way here."""
    for each in _way(module):
        value = each.value
        if isinstance(value, Definition):
            yield from uses.reads_of(each)
        elif isinstance(value, Attr) and objects.is_self(value.base):
            owner = attributes.enclosing_class(value.function)
            yield from map(Ref, attributes.self_reads(classes.lineage(owner), value.name)) if owner else ()
        else:
            yield each


@fact(on_cycle=())
def _way(module: Ref) -> Sequence[Ref]:
    """Its trail, also through `.to()`, wrappers and copies."""
    way = dict.fromkeys(sources.trail(module))
    for source in sources.sources(module):
        call = source.value
        copied = call.argument(0) if isinstance(call, Call) and callee_name(call) == "copy.deepcopy" else None
        if inner := objects.unwrapped(source):
            way.update(dict.fromkeys(_way(inner)))
        elif copied and is_frozen(source.at(copied)) is not False:
            way.update(dict.fromkeys(_way(source.at(copied))))
    return list(way)


@remembered(on_cycle=())
def _flaggings(subject: tuple[Ref, Path]) -> Sequence[_Flagging]:
    """What is done to the part at a path, under its own names and those of the Modules around it."""
    module, path = subject
    done = [each for read in dict.fromkeys(_names(module)) for each in _done_to(read, 0)]
    for source in objects.prototypes(module):
        done += _done_inside(source)
    found = [_seen_from(path, each) for each in done if each.path[: len(path)] == path[: len(each.path)]]
    for each in _way(module) if len(path) < _MAX_HELPER_DEPTH else ():
        value = each.value
        if isinstance(value, Attr | Item) and resolve(value.base) is None and not isinstance(value.base, Call):
            found += _flaggings(
                (each.at(value.base), (value.name, *path) if isinstance(value, Attr) else ("[]", *path))
            )
    return list(dict.fromkeys(found))


def _seen_from(path: Path, flagging: _Flagging) -> _Flagging:
    if flagging.is_whole or len(flagging.path) >= len(path):
        return flagging._replace(path=flagging.path[len(path) :])
    # Which of the parts a filtered loop reaches, we cannot tell.
    return _Flagging((), None)


def _done_inside(source: Ref) -> Iterator[_Flagging]:
    """What a constructor does to `self`."""
    cls = objects.class_of(source)
    for each in classes.lineage(cls) if cls else ():
        constructor = classes.method([each], "__init__")
        if constructor and (any(map(each.module.mentioning, _FLAGS)) or any(map(may_freeze, constructor.unit.words))):
            for param in constructor.body.params[:1]:
                yield from (done for done in _done_to(Ref(param), 0) if done.setting is not True or done.path == ())


@remembered(on_cycle=())
def _done_by_callee(subject: tuple[Ref, int]) -> Sequence[_Flagging]:
    return list(_done_to(*subject))


def _done_to(ref: Ref, depth: int) -> Iterator[_Flagging]:
    """The flags that are set through one expression, which is a Module, its parameters or one of them."""
    for use in uses.consumers(ref.value):
        if isinstance(use, Attr):
            yield from _done_through(ref, use, depth)
        elif isinstance(use, Binding) and isinstance(ref.value, Param | Element | Part):
            yield from (each for read in use.reads for each in _done_to(ref.at(read), depth))
        elif isinstance(use, Element | Part):
            yield from _done_to(ref.at(use), depth)
        elif isinstance(use, Item) and use.base is ref.value:
            yield from (each._replace(is_whole=False) for each in _done_to(ref.at(use), depth))
        elif isinstance(use, Call) and use.func is not ref.value:
            yield from _done_by_call(ref, use, depth)
        elif getattr(use, "form", None) in ("list", "tuple"):
            yield from _done_to(ref.at(use), depth)


def _done_through(ref: Ref, use: Attr, depth: int) -> Iterator[_Flagging]:
    step = use.parent
    call = step if isinstance(step, Call) and step.func is use else None
    if isinstance(step, Store) and step.target is use:
        if use.name == "requires_grad" and not _is_module_itself(ref):
            yield _flagging(ref.at(step), step.value)
        elif isinstance(step.value, Call) and _built_weights(ref.at(step.value)) is Weights.TRAINABLE:
            yield _Flagging((use.name,), setting=True)
    elif call is None:
        yield from (each._replace(path=(use.name, *each.path)) for each in _done_to(ref.at(use), depth))
    elif use.name == "requires_grad_":
        yield _flagging(ref.at(call), call.argument(0, "requires_grad"))
    elif use.name in _MEMBERS | RETURN_THEIR_MODULE:
        yield from _done_to(ref.at(call), depth)
    elif frames := calls.callees(ref.at(call)) if _may_flag(call, depth) else ():
        params = (Ref(param, frame) for frame in frames for param in frame.function.body.params[:1] if frame.receiver)
        yield from (_under(ref.at(call), each) for param in params for each in _done_by_callee((param, depth + 1)))
    elif may_freeze(use.name) and not calls.callees(ref.at(call)):
        yield _Flagging((), None)


def _done_by_call(ref: Ref, call: Call, depth: int) -> Iterator[_Flagging]:
    name = callee_name(call)
    if name in containers.ITERATION_WRAPPERS | MODULE_WRAPPERS | {"zip", "enumerate", "itertools.chain"}:
        yield from _done_to(ref.at(call), depth)
    elif not name and _may_flag(call, depth):
        for frame in calls.callees(ref.at(call)):
            param = calls.parameter_for(ref.value, frame)
            done = _done_by_callee((Ref(param, frame), depth + 1)) if param else ()
            yield from (_under(ref.at(call), each) for each in done)
    elif may_freeze(call.name) and not calls.callees(ref.at(call)):
        yield _Flagging((), None)


def _may_flag(call: Call, depth: int) -> bool:
    """Its callee is one of the project's functions, in a file that sets the flag."""
    if depth >= _MAX_HELPER_DEPTH or not is_defined_in_project(call.name):
        return False
    target = resolve(call.func)
    if isinstance(target, Function):
        return any(target.module.mentioning(word) for word in _FLAGS)
    return target is None and any(frame.function.mentions(word) for frame in calls.callees(call) for word in _FLAGS)


def _is_module_itself(ref: Ref) -> bool:
    """`model.requires_grad = False` sets a plain attribute."""
    return kinds.is_module(ref)


def _flagging(step: Ref, setting: Value | None) -> _Flagging:
    verdict = constants.truth(step.at(setting)) if setting else True
    loops = step.value.loops()
    is_filtered = bool(loops) and (
        any(loops[0].holds(guard) for guard in step.value.guards()) or (verdict is None and _varies(setting, loops[0]))
    )
    flagging = _Flagging((), verdict, is_whole=not is_filtered)
    return _under(step, flagging)


def _varies(setting: Value | None, loop: Value) -> bool:
    read = (each for value in (setting.walk() if setting else ()) for each in getattr(value, "definitions", ()))
    return any(each and each.order > loop.order for each in read)


def _under(step: Ref, flagging: _Flagging) -> _Flagging:
    """A flag that is set under a condition which we cannot decide is not certain."""
    guards = [guard for guard in step.value.guards() if not is_main_guard(guard.test)]
    is_sure = all(constants.truth(step.at(guard.test)) is guard.taken for guard in guards)
    return flagging if is_sure else flagging._replace(is_certain=False)


def is_main_guard(test: Value) -> bool:
    return any(getattr(each, "name", None) == "__name__" for each in test.children())
