"""Modules whose training loop a framework runs: it backpropagates and steps what their hooks return."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Return
from torchwise.flow.resolve import attributes, calls, classes
from torchwise.spec.training_stack import MANUAL_WORDS, OPTIMIZER_HOOK, TRAINING_HOOK, is_run_by_trainer


def is_automatic(function: Function, hook: str) -> bool:
    """It is that hook, of a class that leaves the backward pass and the steps to the framework."""
    owner = function.owner
    if function.name != hook or owner is None or not any(map(is_run_by_trainer, classes.library_bases(owner))):
        return False
    family = [*classes.lineage(owner), *classes.subclasses(owner)]
    scopes = [owner.module.code, *(each.scope for each in family)]
    return not any(
        any(attributes.methods_mentioning(family, word)) or any(each.mentions(word) for each in scopes)
        for word in sorted(MANUAL_WORDS)
        if word != "backward" or function.name == TRAINING_HOOK
    )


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
    if isinstance(value, Call) and (frames := calls.helpers_called(step.at(value))):
        functions = [each.function for each in frames]
        if any(each.name == "__init__" or each.body.is_broken or classes.is_abstract(each) for each in functions):
            return False
        return all(_is_nothing(Ref(each, frame)) for frame in frames for each in frame.function.body.returns)
    return not step.value.is_yield and (value is None or (isinstance(value, Const) and value.value is None))
