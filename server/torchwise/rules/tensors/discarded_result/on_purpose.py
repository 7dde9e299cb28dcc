"""The reasons to compute a tensor and keep nothing of it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

import libcst as cst

from torchwise.flow.ir.values import Call, Loop, Statement, Value, With
from torchwise.flow.resolve import roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity

_CLOCKS = frozenset({"time", "perf_counter", "monotonic", "process_time", "default_timer", "now", "record"})
#: These contexts set how operations run. Any other may watch them, as a profiler does.
_SETTINGS = frozenset({"no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "autocast", "device", "open"})


def is_measured(value: Value) -> bool:
    """It runs to be timed, to wait for the GPU before a clock is read, to be profiled, or as a warm-up."""
    statement, block = value.statement, value.block
    siblings = statement.siblings
    position = siblings.index(statement)
    waits = getattr(value, "name", "") in ("cpu", "numpy")
    if (waits or _meets_clock(siblings[:position][::-1])) and _meets_clock(siblings[position + 1 :]):
        return True
    if not all(isinstance(each.node, cst.Expr) for each in siblings):
        return False
    if isinstance(block, Loop):
        return purity.only_repeats(block)
    if isinstance(block, With):
        return getattr(block.context, "name", "") not in _SETTINGS
    function = value.function
    return block is None and function.root is not function and not function.body.params


def may_probe(value: Value) -> bool:
    """It may run only to see whether it raises."""
    is_test_support = "tests" in PurePath(value.function.module.path).parts[-3:-1]
    return is_test_support or purity.is_tried(value) or roles.is_test(value.function)


def is_shown(value: Value, whole: Value) -> bool:
    """It ends a notebook's cell, alone or among several results, as in notes that try operations out."""
    statement = whole.statement
    if not purity.stands_in_cell(statement):
        return False
    if isinstance(value, Call) and value.receiver and not callee_name(value):
        return purity.is_displayed(whole)  # a method such as `x.to(d)` is meant to act
    for each in statement.and_later():
        shown = next((part for part in each.values if part.is_discarded), None)
        if shown is None or (isinstance(shown, Call) and shown.name not in purity.PURE_NAMES):
            break
        if purity.is_displayed(shown):
            return True
    return purity.is_displayed(whole)


def _meets_clock(neighbours: Sequence[Statement]) -> bool:
    """A clock is read before anything but other bare operations."""
    for statement in neighbours:
        names = {each.name for each in statement.values if isinstance(each, Call)}
        if names & _CLOCKS:
            return True
        if not (isinstance(statement.node, cst.Expr) and (names <= purity.PURE_NAMES or "synchronize" in names)):
            break
    return False
