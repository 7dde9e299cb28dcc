"""An operation in place on what a list or a mask has picked, which is a copy."""

from __future__ import annotations

from torchwise.flow.ir.values import Call, Collection, Const, Item, Op, Value
from torchwise.flow.resolve import kinds, sources
from torchwise.rules.rule import Finding, quote
from torchwise.spec.pytorch.saving import MUTATORS

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")


def changed_copy(call: Call) -> Finding | None:
    picked = call.receiver
    if not (call.name in MUTATORS and call.is_discarded and isinstance(picked, Item)):
        return None
    index = picked.index
    parts = index.items if isinstance(index, Collection) and index.form == "tuple" else [index]
    if not (any(map(_picks_a_copy, parts)) and kinds.is_tensor(picked.base)):
        return None
    return Finding(
        call, f"{quote(picked)} is a copy, so `{call.name}` leaves {quote(picked.base)} as it was; assign to it"
    )


def _picks_a_copy(index: Value) -> bool:
    made = [each.value for each in sources.local_sources(index)]
    return bool(made) and all(_is_list(each) or _is_mask(each) for each in made)


def _is_list(value: Value) -> bool:
    """torch reads a list that holds slices as a tuple."""
    return (
        isinstance(value, Collection)
        and value.form == "list"
        and bool(value.items)
        and all(isinstance(each, Const) and type(each.value) is int for each in value.items)
    )


def _is_mask(value: Value) -> bool:
    return isinstance(value, Op) and value.operator in _COMPARISONS and kinds.is_tensor(value.operands[0])
