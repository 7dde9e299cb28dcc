"""All that a program ever does with one object. A claim that something never happens to it rests on this."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Attr, Binding, Call, Name, Part, Return, Store, Value
from torchwise.flow.resolve import attributes, callers, classes, configured, objects, uses
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.resolve.uses import Use, Wrapping
from torchwise.flow.training import hooks
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.training_stack import (
    GETTERS,
    IDLE_MEMBERS,
    ONLOOKERS,
    OPTIMIZER_HOOK,
    SCHEDULER_CHAINS,
    SCHEDULER_LIST,
    is_run_by_trainer,
)

_LOOKS_UP_BY_NAME = ("getattr", "vars", "__dict__")


def every_use(made: Ref) -> Iterator[Use | None]:
    """Nearest first, with each store on `self`. None stands for a place at which we lose sight of the object.

    Wrappers that hand the same object on are followed, and are not among the uses.
    """
    starts: list[tuple[Ref, Wrapping]] = [(made, ())]
    followed = set[Value]()
    for start, under in starts:
        found = uses.follow(start, _same_object, under=under)
        followed.update(use.ref.value for use in (*found.uses, *found.passages))
        yield from (use for use in found.uses if not any(_same_object(use)))
        for escape in (each.value for each in found.escapes if holder_class(each.value) is None):
            for getter in () if _is_ignored(escape, found.passages) else _getters(made, escape):
                yield from [None] if getter is None else ()
                starts += [getter] if getter and getter not in starts else []
        for passage in found.passages:
            yield from [passage] if holder_class(passage.consumer) else ()
            for read in _further_reads(passage.consumer):
                if read is None or (passage.wrapping and read not in followed):
                    yield None
                elif read not in followed:
                    followed.add(read)
                    starts.append((Ref(read), ()))


def holder_class(step: Value) -> Class | None:
    """For `self.name = ...`, the class of `self`."""
    is_own = isinstance(step, Store) and isinstance(step.target, Attr) and objects.is_self(step.target.base)
    return attributes.enclosing_class(step.function) if is_own else None


def has_foreign_base(cls: Class) -> bool:
    """Code that we cannot see inherits to it, and may read its attributes."""
    return any(map(_is_foreign, classes.library_bases(cls)))


def _is_foreign(base: str) -> bool:
    return base.partition(".")[0] not in {"torch", "object", *sys.stdlib_module_names}


def _may_step_for(cls: Class) -> bool:
    """A base class may step what it holds. A framework's own Module steps only what a hook returns."""
    return any(_is_foreign(base) and not is_run_by_trainer(base) for base in classes.library_bases(cls))


def is_onlooker(use: Use) -> bool:
    """It tests, prints or stores the object."""
    if call := use.passed_to:
        return call.name in ONLOOKERS
    return not isinstance(use.consumer, Attr | Call | Store) and not hasattr(use.consumer, "base")


def is_never_stepped(made: Ref) -> bool:
    """Of the call that makes an optimizer or a scheduler."""
    return all(use and _is_idle(use) for use in every_use(made))


def drivers(made: Ref) -> list[Call]:
    """The calls that step an optimizer, or hand it to code that may."""
    found = (use.method_call or use.passed_to for use in every_use(made) if use and not _is_idle(use))
    return [each for each in found if each]


def is_handed_to_framework(made: Ref) -> bool:
    """The optimizer hook returns it."""
    steps = (use.consumer for use in uses.follow(made).passages) if is_mentioned(OPTIMIZER_HOOK) else ()
    return any(isinstance(each, Return) and hooks.is_hook(each.function, OPTIMIZER_HOOK) for each in steps)


def _is_idle(use: Use) -> bool:
    if isinstance(use.consumer, Attr):
        return use.consumer.name in IDLE_MEMBERS
    if owner := holder_class(use.consumer):
        return not _may_step_for(owner)
    name = callee_name(use.consumer)
    return is_onlooker(use) or (
        kind_made_by(name) is Kind.SCHEDULER and not (use.wrapping and name in SCHEDULER_CHAINS)
    )


def _same_object(use: Use) -> Iterator[Ref]:
    call = None if use.wrapping else use.method_call or use.passed_to
    parts = [each for each in uses.consumers(call) if isinstance(each, Part)] if call else []
    results = map(use.ref.at, [call, *parts] if call else [use.consumer] if _is_inner(use.consumer) else [])
    yield from (each for each in results if objects.unwrapped(each) == use.ref)


def _is_for_framework(step: Value) -> bool:
    """It returns from the optimizer hook, and the project has no trainer of its own that calls that."""
    hook = step.function
    if not (isinstance(step, Return) and hook.owner and hooks.is_hook(hook, OPTIMIZER_HOOK)):
        return False
    return not list(_outside_reads(hook.owner, OPTIMIZER_HOOK))


def _is_ignored(escape: Value, passages: Sequence[Use]) -> bool:
    """The optimizer hook returns it in a dict, under a key that the framework does not read."""
    if not _is_for_framework(escape):
        return False
    keys = [use.wrapping[-1] if use.wrapping else None for use in passages if use.consumer is escape]
    return bool(keys) and all(isinstance(each, str) and each not in GETTERS.values() for each in keys)


def _getters(made: Ref, escape: Value) -> Iterator[tuple[Ref, Wrapping] | None]:
    """Where the program gets back what a hook has returned to a framework that steps nothing itself."""
    owner = escape.function.owner
    is_handed = _is_for_framework(escape) and hooks.is_manual(escape.function, OPTIMIZER_HOOK)
    if not (is_handed and owner) or _may_step_for(owner) or is_mentioned(SCHEDULER_LIST):
        yield None
        return
    lists = {getter: configured.configured(owner, getter) or [] for getter in GETTERS}
    places = [(getter, at) for getter, held in lists.items() for at, each in enumerate(held) if _is(each, made)]
    yield from () if places else [None]
    for getter, at in places:
        for read in _outside_reads(owner, getter):
            call = read.parent if read else None
            if isinstance(call, Call) and call.func is read:
                yield Ref(call), (at,) if len(lists[getter]) > 1 else ()
            else:  # the trainer has a list of the same name
                yield (Ref(read), (at,)) if read else None


def _is(held: Ref, made: Ref) -> bool:
    return any(each.value is made.value for each in objects.objects(held))


def _is_inner(read: Value) -> bool:
    return isinstance(read, Attr) and read.name == "module"


def _further_reads(step: Value) -> Iterator[Value | None]:
    """Those that `uses.follow` leaves out since they may read another object."""
    if isinstance(step, Binding):
        yield from _free_reads(step)
    elif isinstance(step, Store) and isinstance(step.target, Attr) and (owner := holder_class(step)):
        yield from _outside_reads(owner, step.target.name)


def _free_reads(binding: Binding) -> Iterator[Value | None]:
    """A notebook binds one name again and again, and its functions read whichever is the latest."""
    scope, name = binding.function, binding.name
    if scope.body_of or scope.mentions("locals") or any(name in each.words for each in scope.body.unparsed):
        yield None
    is_global = scope.is_module_level or name in scope.body.shared_names
    for root in scope.module.mentioning(name) if is_global else [scope]:
        for inner in (each for each in root.with_nested() if each is not scope):
            yield from [None] if inner.body.is_broken else ()
            reads = (each for each in inner.body.reads_of(name) if isinstance(each, Name))
            yield from (each for each in reads if None in each.definitions)
    yield from callers.importing_reads(binding)


def _outside_reads(owner: Class, name: str) -> Iterator[Value | None]:
    family = [*classes.lineage(owner), *classes.subclasses(owner)]
    program = current().program
    paths = program.files_mentioning(name)
    is_dynamic = any(any(attributes.methods_mentioning(family, word)) for word in _LOOKS_UP_BY_NAME)
    if is_dynamic or not allows(Budget.FILES, len(paths)):
        yield None
        return
    for module in dict.fromkeys([owner.module, current().home, *filter(None, map(program.module, paths))]):
        for inner in (inner for root in module.mentioning(name) for inner in root.with_nested()):
            yield from [None] if inner.body.is_broken or inner.mentions("getattr") else ()
            for read in inner.body.attributes_named(name):
                others = [each for each in objects.classes_of(read.base) if each not in family]
                # A mixin reads what another class assigns.
                if not (others and all(attributes.assignments(classes.lineage(each), name) for each in others)):
                    yield read
