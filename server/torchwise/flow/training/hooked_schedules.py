"""Schedulers that a hook returns to a framework, which then steps them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Op, Return
from torchwise.flow.resolve import constants, containers, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.flow.training import hooks, schedules
from torchwise.spec.pytorch.training import is_scheduler_maker
from torchwise.spec.training_stack import EPOCH_COUNT, OPTIMIZER_HOOK, SCHEDULER_CHAINS, STEP_COUNTS

#: Few runs have more.
_MANY_EPOCHS = 500


class Handed(NamedTuple):
    #: The `return`.
    at: Ref
    #: "step" or "epoch".
    interval: str


def handed_over(made: Ref) -> Handed | None:
    """None unless the framework alone steps it, at one interval."""
    if not made.value.function.module.mentioning(OPTIMIZER_HOOK):
        return None
    found = uses.follow(made, _chained)
    returns = [use.ref.at(use.consumer) for use in found.passages if isinstance(use.consumer, Return)]
    returns = [each for each in returns if hooks.is_automatic(each.value.function, OPTIMIZER_HOOK)]
    if not returns or any(getattr(use.consumer, "name", "") == "step" for use in found.uses):
        return None
    settings = (use.ref.at(use.consumer) for use in found.passages if not use.wrapping)
    intervals = {each for setting in settings for each in _intervals(setting)} or {"epoch"}
    is_stored = any(use.wrapping == ("scheduler",) for use in found.passages) and not any(
        _is_setting(use.ref.at(use.consumer)) for use in found.passages
    )
    interval = intervals.pop()
    return Handed(returns[0], interval) if isinstance(interval, str) and not (intervals or is_stored) else None


def unit_of(made: Ref) -> str | None:
    """What a schedule's length counts: "step" or "epoch"."""
    call, length = made.value, schedules.length_of(made)
    assert isinstance(call, Call)
    if "steps_per_epoch" in call.keywords:
        return None if schedules.literal_number(made.at(call.keywords["steps_per_epoch"])) == 1 else "step"
    if length is None:
        return None
    parts = [each for source in sources.sources(length) for each in nesting.ingredients(source)]
    if any(getattr(each.value, "operator", "") in ("/", "//") for each in parts[:1]) and _names(parts) >= {EPOCH_COUNT}:
        return None  # steps divided by epochs
    if _names(parts) & STEP_COUNTS or schedules.counts_batches(length, made):
        return "step"
    if EPOCH_COUNT in _names(parts):
        is_plain = not any(isinstance(each.value, Op | Call) for each in parts)
        return "epoch" if is_plain and not call.name.endswith(("WarmRestarts", "CyclicLR")) else None
    is_for_steps = is_scheduler_maker(callee_name(call)) or call.name == "OneCycleLR"
    return "step" if is_for_steps and _exceeds_epochs(length, parts) else None


def _exceeds_epochs(length: Ref, parts: list[Ref]) -> bool:
    """For a schedule that is nearly always sized in steps: nothing suggests that this one is not."""
    if (number := schedules.literal_number(length)) is None:
        is_product = any(getattr(each.value, "operator", "") == "*" for each in parts)
        return is_product or not any("epoch" in each.lower() for each in _names([length, *parts]))
    module = length.value.function.module
    functions = (inner for root in module.mentioning(EPOCH_COUNT) for inner in root.with_nested())
    given = [
        call.keywords[EPOCH_COUNT] for each in functions for call in each.body.calls if EPOCH_COUNT in call.keywords
    ]
    epochs = [schedules.literal_number(Ref(each)) for each in given]
    return number > max((each or _MANY_EPOCHS for each in epochs), default=_MANY_EPOCHS)


def _names(parts: list[Ref]) -> set[str]:
    keys = (getattr(getattr(each.value, "index", None), "value", "") for each in parts)
    return {getattr(each.value, "name", "") for each in parts} | {each for each in keys if isinstance(each, str)}


def _chained(use: Use) -> Iterator[Ref]:
    yield from [use.ref.at(use.consumer)] if callee_name(use.consumer) in SCHEDULER_CHAINS else ()


def _is_setting(ref: Ref) -> bool:
    return containers.is_mapping(ref) and any(each.key == "scheduler" for each in containers.entries(ref))


def _intervals(setting: Ref) -> Iterator[object]:
    """None for one that we cannot read."""
    if not _is_setting(setting):
        return
    given = [each for each in containers.entries(setting) if each.key == "interval" or not isinstance(each.key, str)]
    literals: list[Const | None] = [constants.constant(each.value) for each in given]
    yield from [each and each.value for each in literals] or ["epoch"]
    yield from [None] if getattr(setting.value, "has_unpacking", False) else ()
