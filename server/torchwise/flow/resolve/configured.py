"""The optimizers and schedulers that a hook returns to a framework, and that the Module asks it for again."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.derived import tuple_of
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection
from torchwise.flow.resolve import attributes, classes, containers, objects, sources
from torchwise.spec.training_stack import GETTERS, OPTIMIZER_HOOK, is_run_by_trainer


def asked_for(ref: Ref) -> Sequence[Ref]:
    """The upstream of `self.optimizers()` and `self.lr_schedulers()`. Empty for other calls, or if we cannot tell."""
    call = ref.value
    assert isinstance(call, Call)
    if call.name not in GETTERS or not (call.receiver and objects.is_self(call.receiver)):
        return ()
    owner = attributes.enclosing_class(call.function)
    found = configured(owner, call.name) if owner else None
    return () if not found else found if len(found) == 1 else [tuple_of(found)]


def configured(owner: Class, getter: str) -> list[Ref] | None:
    """What one of `GETTERS` gives, in order. None unless the hook has one result, and writes it out."""
    lineage = classes.lineage(owner)
    hook = classes.method(lineage, OPTIMIZER_HOOK) if is_driven(owner) else None
    if hook is None or classes.method(lineage, getter) or len(hook.body.returns) != 1:
        return None
    result = hook.body.returns[0].value
    if result is None or any(classes.method([each], OPTIMIZER_HOOK) for each in classes.subclasses(owner)):
        return None
    return _taken(Ref(result), GETTERS[getter])


def is_driven(owner: Class) -> bool:
    """A framework runs its training loop."""
    return any(map(is_run_by_trainer, classes.library_bases(owner)))


def _taken(result: Ref, key: str) -> list[Ref] | None:
    """The result is an optimizer or a dict, several of those, or a list of optimizers and a list of schedulers."""
    is_optimizer = key == GETTERS["optimizers"]
    items = _items(result)
    if items is None:
        return None
    if len(items) == 2 and _is_sequence(items[0]):
        listed = _items(items[not is_optimizer])
        return None if listed is None else [_entry(each, "scheduler") or each for each in listed]
    found = [_entry(each, key) or (each if is_optimizer else None) for each in items]
    return [_entry(each, "scheduler") or each for each in found if each]


def _items(ref: Ref) -> list[Ref] | None:
    """Those of a list that is written out. Anything else is its own only item."""
    made = sources.local_sources(ref)
    if not _is_sequence(ref):
        return [ref] if all(map(_is_single, made)) else None
    value = made[0].value
    held = containers.entries(made[0])
    is_exact = len(made) == 1 and isinstance(value, Collection) and value.is_exact and len(held) == len(value.items)
    return [each.value for each in held] if is_exact else None


def _is_sequence(ref: Ref) -> bool:
    return any(getattr(each.value, "form", "") in ("list", "tuple") for each in sources.local_sources(ref))


def _is_single(made: Ref) -> bool:
    """What unseen code returns may be a list."""
    name = made.value.name if isinstance(made.value, Call) else ""
    return name[:1].isupper() or containers.is_mapping(made)


def _entry(ref: Ref, key: str) -> Ref | None:
    mappings = filter(containers.is_mapping, sources.local_sources(ref))
    return next((entry.value for each in mappings for entry in containers.entries(each) if entry.key == key), None)
