"""Whether `requires_grad` is turned off for a Module, under any of its names and by any helper."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Collection,
    Definition,
    Element,
    Item,
    Op,
    Part,
    Store,
    Value,
)
from torchwise.flow.models import trainable
from torchwise.flow.resolve import (
    attributes,
    calls,
    classes,
    constants,
    containers,
    kinds,
    objects,
    sources,
    uses,
)
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.names import MODULE_WRAPPERS, RETURN_THEIR_MODULE
from torchwise.spec.pytorch.autograd import (
    METADATA,
    MODULE_MEMBERS,
    makes_model_without_gradients,
    may_freeze,
    only_reads,
)
from torchwise.text.words import definition_word

_FLAGS = ("requires_grad", "requires_grad_")
_HAND_ON_WEIGHTS = MODULE_MEMBERS | RETURN_THEIR_MODULE | {"get_submodule", "get_parameter", "values", "items"}
_CHANGE_WEIGHTS = frozenset({*_FLAGS, "apply", "_apply", "detach_", "register_forward_hook", "param_groups"})

#: The attributes that lead from a Module down to one of its parts.
Path = tuple[str, ...]


class _Flagging(NamedTuple):
    """Sets `requires_grad` on the part at `path`."""

    path: Path
    setting: bool | None
    is_whole: bool = True
    certainty: Certainty = Certainty.PROVEN
    #: What is put in the part's place. It thaws only if it has weights of its own.
    replacement: Ref | None = None


@fact(on_cycle=False, in_any_run=True)
def is_frozen(ref: Ref) -> bool | None:
    """Whether `requires_grad` is off for the whole of a Module or Parameter. None if only sometimes."""
    found = _flaggings((ref, ()))
    whole = list(filter(_freezes_all, found))
    if not whole:
        return None if _may_be_copied_frozen(ref) else False
    setting = (each for each in found if each.setting is True)
    thawing = [each for each in setting if each.replacement is None or trainable.builds_weights(each.replacement)]
    if any(not each.path and each.is_whole for each in thawing):
        return None
    if thawing:
        return False
    return True if any(each.setting is False and each.certainty is Certainty.PROVEN for each in whole) else None


@fact(on_cycle=False, in_any_run=True)
def may_be_changed_unseen(ref: Ref) -> bool:
    """A Module or a leaf, or one that holds it, meets code that may freeze it in a way that we do not follow."""
    holders = [ref]
    for each in holders:
        for step in way_of(each):
            value = step.value
            is_listing = isinstance(value, Call) and value.name in MODULE_MEMBERS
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


def _freezes_all(flagging: _Flagging) -> bool:
    return flagging.setting is not True and not flagging.path and flagging.is_whole


def _may_be_copied_frozen(module: Ref) -> bool:
    """A copy stays frozen when its original is thawed later."""
    copies = (each for each in objects.objects(module) if callee_name(each) == "copy.deepcopy")
    originals = (each.at(original) for each in copies for original in each.value.children()[1:2])
    return any(_freezes_all(each) for original in originals for each in _flaggings((original, ())))


def names_of(module: Ref) -> Iterator[Ref]:
    """The reads of each variable and attribute that holds the Module on its way here."""
    for each in way_of(module):
        value = each.value
        if isinstance(value, Definition):
            yield from uses.reads_of(each)
        elif isinstance(value, Attr) and objects.is_self(value.base):
            owner = attributes.enclosing_class(value.function)
            yield from map(Ref, attributes.self_reads(classes.lineage(owner), value.name)) if owner else ()
        else:
            yield each


@fact(on_cycle=())
def way_of(module: Ref) -> Sequence[Ref]:
    """Its trail, also through `.to()`, wrappers and copies."""
    way = dict.fromkeys(sources.trail(module))
    for source in sources.sources(module):
        call = source.value
        copied = call.argument(0) if isinstance(call, Call) and callee_name(call) == "copy.deepcopy" else None
        if inner := objects.unwrapped(source):
            way.update(dict.fromkeys(way_of(inner)))
        elif copied and is_frozen(source.at(copied)) is not False:
            way.update(dict.fromkeys(way_of(source.at(copied))))
    return list(way)


@remembered(on_cycle=())
def _flaggings(subject: tuple[Ref, Path]) -> Sequence[_Flagging]:
    """What is done to the part at a path, under its own names and those of the Modules around it."""
    module, path = subject
    reads = (each for each in dict.fromkeys(names_of(module)) if _may_lead_to(path, each.value))
    done = [each for read in reads for each in _done_to(read)]
    for source in objects.prototypes(module):
        done += _done_inside(source)
    found = [_seen_from(path, each) for each in done if each.path[: len(path)] == path[: len(each.path)]]
    for each in way_of(module) if not _is_circular(path) else ():
        value = each.value
        if isinstance(value, Attr | Item) and resolve(value.base) is None and not isinstance(value.base, Call):
            found += _flaggings(
                (each.at(value.base), (value.name, *path) if isinstance(value, Attr) else ("[]", *path))
            )
    return list(dict.fromkeys(found))


def _may_lead_to(path: Path, holder: Value) -> bool:
    """Most reads of a holder go on to its other attributes."""
    use = holder.parent
    if not (path and isinstance(use, Attr)) or use.name in (path[0], "module", "requires_grad"):
        return True
    return isinstance(use.parent, Call) and use.parent.func is use


def _is_circular(path: Path) -> bool:
    """A loop such as `node = node.child` would lengthen it for ever."""
    return len(set(path)) < len(path) or not allows(Budget.CALL_DEPTH, len(path))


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
                yield from (done for done in _done_to(Ref(param)) if done.setting is not True or done.path == ())


@fact(on_cycle=())
def _done_to(ref: Ref) -> Sequence[_Flagging]:
    """The flags that are set through one expression, which is a Module, its parameters or one of them."""
    found: list[_Flagging] = []
    for use in uses.consumers(ref.value):
        if isinstance(use, Attr):
            found += _done_through(ref, use)
        elif isinstance(use, Binding):
            found += (each for read in use.reads for each in _done_to(ref.at(read)))
        elif isinstance(use, Element | Part | Collection) or (isinstance(use, Op) and use.operator == "+"):
            found += _done_to(ref.at(use))
        elif isinstance(use, Item) and use.base is ref.value:
            found += (each._replace(is_whole=False) for each in _done_to(ref.at(use)))
        elif isinstance(use, Call) and use.func is not ref.value:
            found += _done_by_call(ref, use)
    return list(dict.fromkeys(found))


def _done_through(ref: Ref, use: Attr) -> Iterator[_Flagging]:
    step = use.parent
    if isinstance(step, Store) and step.target is use:
        # On a Module, `requires_grad = False` sets a plain attribute.
        if use.name == "requires_grad" and not kinds.is_module(ref):
            yield _flagging(ref.at(step), step.value)
        elif isinstance(step.value, Call):
            yield _Flagging((use.name,), setting=True, replacement=ref.at(step.value))
    elif not (isinstance(step, Call) and step.func is use):
        yield from (each._replace(path=(use.name, *each.path)) for each in _done_to(ref.at(use)))
    elif use.name in ("requires_grad_", "detach_"):
        is_detached = use.name == "detach_"
        yield _Flagging((), None) if is_detached else _flagging(ref.at(step), step.argument(0, "requires_grad"))
    elif use.name in MODULE_MEMBERS | RETURN_THEIR_MODULE:
        yield from _done_to(ref.at(step))
        yield from _done_by_visitor(ref.at(step.args[0])) if use.name == "apply" and step.args else ()
    else:
        yield from _done_by_callee(ref.at(step), None)


def _done_by_call(ref: Ref, call: Call) -> Iterator[_Flagging]:
    if callee_name(call) in containers.ITERATION_WRAPPERS | MODULE_WRAPPERS | {"zip", "enumerate", "itertools.chain"}:
        yield from _done_to(ref.at(call))
    elif call.name == "setattr" and getattr(call.argument(1), "value", None) == "requires_grad":
        yield _flagging(ref.at(call), call.argument(2))
    else:
        yield from _done_by_callee(ref.at(call), ref.value)


def _done_by_callee(call: Ref, argument: Value | None) -> Iterator[_Flagging]:
    """To an argument or, without one, to the receiver."""
    assert isinstance(call.value, Call)
    frames = calls.helpers_called(call) if _may_flag(call.value.name) else ()
    for frame in frames:
        own = frame.function.body.params[:1] if frame.receiver else []
        for param in filter(None, [calls.parameter_for(argument, frame)] if argument else own):
            yield from (_under(call, each) for each in _done_to(Ref(param, frame)))
    if not frames and may_freeze(call.value.name) and not calls.callees(call):
        yield _Flagging((), None)


def _done_by_visitor(visitor: Ref) -> Iterator[_Flagging]:
    """`model.apply(function)` hands the function every part, and it may pick among them."""
    function = resolve(visitor.value)
    if not isinstance(function, Function) and isinstance(visitor.value, Attr) and visitor.value.function.owner:
        function = classes.method(classes.lineage(visitor.value.function.owner), visitor.value.name)
    if isinstance(function, Function) and any(map(function.mentions, _FLAGS)):
        yield _Flagging((), None)


@remembered(on_cycle=False, in_any_run=True)
def _may_flag(name: str) -> bool:
    """A file that defines the name sets the flag, or speaks of freezing."""
    inquiry, words = current(), (*_FLAGS, "freeze")
    if may_freeze(name) or (
        inquiry.home.has_defining_word(definition_word(name)) and any(map(inquiry.home.mentioning, words))
    ):
        return True
    defining = set(inquiry.program.files_mentioning(definition_word(name)))
    return bool(defining) and any(not defining.isdisjoint(inquiry.program.files_mentioning(each)) for each in words)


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
    guards = [guard for guard in step.value.guards() if not _is_main_guard(guard.test)]
    is_sure = all(constants.truth(step.at(guard.test)) is guard.taken for guard in guards)
    return flagging if is_sure else flagging._replace(certainty=Certainty.PRESUMED)


def _is_main_guard(test: Value) -> bool:
    return any(getattr(each, "name", None) == "__name__" for each in test.children())
