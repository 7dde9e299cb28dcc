"""Modules whose training loop a framework runs: it backpropagates and steps what their hooks return."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Name, Return, Store, Value
from torchwise.flow.resolve import attributes, calls, classes, configured, constants, library_objects
from torchwise.spec.libraries import lightning
from torchwise.spec.training_stack import AUTOMATIC_FLAG, MANUAL_WORDS, OPTIMIZER_HOOK, TRAINING_HOOK


def is_automatic(function: Function, hook: str) -> bool:
    """It is that hook, of a class that leaves the backward pass and the steps to the framework."""
    owner = function.owner
    if owner is None or not is_hook(function, hook) or _flag(owner) is not True:
        return False
    words = (word for word in sorted(MANUAL_WORDS) if word != "backward" or hook == TRAINING_HOOK)
    return not any(mentions(owner, word) for word in words)


def is_manual(function: Function, hook: str) -> bool:
    """It is that hook, of a class for which the framework is sure to step nothing."""
    return function.owner is not None and is_hook(function, hook) and _flag(function.owner) is False


def is_hook(function: Function, hook: str) -> bool:
    return function.name == hook and function.owner is not None and configured.is_driven(function.owner)


def mentions(owner: Class, word: str) -> bool:
    """The class, one of its relatives, or the top level of its file holds the word."""
    family = family_of(owner)
    scopes = [owner.module.code, *(each.scope for each in family)]
    return any(attributes.methods_mentioning(family, word)) or any(each.mentions(word) for each in scopes)


def family_of(owner: Class) -> list[Class]:
    return [*classes.lineage(owner), *classes.subclasses(owner)]


def _flag(owner: Class) -> bool | None:
    """What `AUTOMATIC_FLAG` is. None unless only the constructors of its own lineage set it, and always alike."""
    if not mentions(owner, AUTOMATIC_FLAG):
        return True
    stores = attributes.assignments(family_of(owner), AUTOMATIC_FLAG)
    is_plain = all(
        each.function.name == "__init__" and each.function.owner in classes.lineage(owner) and not each.guards()
        for each in stores
    )
    found = {constants.truth(Ref(each.value)) if isinstance(each, Store) else None for each in stores}
    return found.pop() if is_plain and len(found) == 1 and not owner.module.code.mentions(AUTOMATIC_FLAG) else None


def sibling(function: Function, hook: str) -> Function | None:
    return classes.method(classes.lineage(function.owner), hook) if function.owner else None


def results(function: Function) -> Iterator[Ref]:
    """What it returns, other than None."""
    for step in function.body.returns:
        yield from [Ref(step.value)] if step.value and not _is_nothing(Ref(step)) else ()


def returns_no_loss(function: Function) -> bool:
    """It is the training hook of a class that has an optimizer, and it returns None on every path."""
    if not is_automatic(function, TRAINING_HOOK) or function.body.is_broken or any(results(function)):
        return False
    optimizers = sibling(function, OPTIMIZER_HOOK)
    return not classes.is_abstract(function) and (optimizers is None or any(results(optimizers)))


def _is_nothing(step: Ref) -> bool:
    assert isinstance(step.value, Return)
    value = step.value.value
    return not step.value.is_yield and (value is None or _is_none(step, value))


def _is_none(step: Ref, value: Value) -> bool:
    if isinstance(value, Name) and len(value.definitions) == 1 and not value.carried and value.definitions[0]:
        return _is_none(step, value.definitions[0].value)
    if isinstance(value, Call) and (frames := calls.helpers_called(step.at(value))):
        functions = [each.function for each in frames]
        if any(each.name == "__init__" or each.body.is_broken or classes.is_abstract(each) for each in functions):
            return False
        return all(_is_nothing(Ref(each, frame)) for frame in frames for each in frame.function.body.returns)
    if isinstance(value, Call) and value.name in lightning.LOGGING_METHODS:
        return library_objects.api_name(step.at(value)).startswith(lightning.MODULE)
    return isinstance(value, Const) and value.value is None
