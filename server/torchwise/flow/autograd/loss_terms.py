"""What a function's backward passes start from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchwise.flow.autograd.fate import is_differentiation
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import remembered
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Definition,
    Element,
    Entered,
    Item,
    Name,
    Op,
    Param,
    Part,
    Read,
    Value,
)
from torchwise.flow.resolve import calls, kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import PASS_NAMES


class Share(NamedTuple):
    """How a value makes up a loss."""

    #: Something is added to it, which may bring the whole graph.
    is_term: bool = False
    #: A mean or sum is taken of it.
    is_reduced: bool = False


def loss_of(backward: Call) -> Value | None:
    """`loss` in `loss.backward()`, `accelerator.backward(loss)` and `autograd.grad(loss, ...)`."""
    if backward.name not in PASS_NAMES or not is_differentiation(backward):
        return None
    if callee_name(backward) or (backward.args and backward.receiver and not kinds.is_tensor(backward.receiver)):
        is_by_hand = not callee_name(backward) and (len(backward.args) > 1 or calls.callees(backward))
        return None if is_by_hand else backward.argument(0, "outputs")
    return backward.receiver


@remembered(on_cycle={}, in_any_run=True)
def shares(function: Function) -> Mapping[Value, Share]:
    """The values and assignments that the function backpropagates: as they are, scaled, or as terms of a sum."""
    passes = function.body.calls if any(map(function.mentions, PASS_NAMES)) else ()
    found = {loss: Share() for call in passes if (loss := loss_of(call))}
    pending = list(found)
    for value in pending:
        is_sum = isinstance(value, Op) and value.operator in ("+", "-") and len(value.operands) > 1
        is_reduction = isinstance(value, Call) and value.name in ("mean", "sum")
        share = Share(found[value].is_term or is_sum, found[value].is_reduced or is_reduction)
        for part in _parts(value):
            if part not in found or share < found[part]:
                found[part] = share
                pending.append(part)
    return found


def backpropagated_holder(entry: Attr | Item | Part | Element) -> Definition | None:
    """The variable that an entry is taken from, if that entry, or the sum of them all, is backpropagated."""
    found = shares(entry.function)
    holder = _mapping_of(entry) or entry.base
    definitions = holder.definitions if found and isinstance(holder, Name) else ()
    if len(definitions) != 1 or (made := definitions[0]) is None:
        return None
    takers = [each.parent for each in made.reads if each.parent]
    path = getattr(entry, "path", None)
    if path and any(getattr(each, "path", None) == path and found.get(each) == Share() for each in takers):
        return made
    is_entry = holder is not entry.base or isinstance(entry, Item)
    return (
        made if is_entry and made in found and any(getattr(each, "name", "") == "values" for each in takers) else None
    )


def _mapping_of(entry: Value) -> Value | None:
    """`mapping`, for what a loop takes from `mapping.values()`, or second from `mapping.items()`."""
    element, name = (entry.base, "items") if isinstance(entry, Part) and entry.index == 1 else (entry, "values")
    listing = element.base if isinstance(element, Element) else None
    return listing.receiver if isinstance(listing, Call) and listing.name == name else None


def _summed_mappings(terms: Value) -> list[Value]:
    """`losses` in `sum(losses.values())` and in `sum(each for each in losses.values())`."""
    if isinstance(terms, Call):
        return [terms.receiver] if terms.receiver and terms.name == "values" else []
    items = terms.items if isinstance(terms, Collection) else ()
    taken = (each.value for item in items if isinstance(item, Name) for each in item.definitions if each)
    return list(filter(None, map(_mapping_of, taken)))


def _is_setting(factor: Value) -> bool:
    """`args.weight` or `config["weight"]`, which its function neither assigns nor computes."""
    root = factor
    while isinstance(root, Attr | Item) and not any(root.definitions):
        root = root.base
    is_given = isinstance(root, Name) and all(not each or isinstance(each.value, Param) for each in root.definitions)
    return root is not factor and is_given and not kinds.is_tensor(factor)


def _parts(value: Value) -> Sequence[Value]:
    if isinstance(value, Read):
        return [each for each in value.definitions if each]
    if isinstance(value, Definition):
        return [value.value]
    if isinstance(value, Entered):
        context = value.context
        return context.args[:1] if isinstance(context, Call) and context.name == "scale_loss" else ()
    if isinstance(value, Call):
        if callee_name(value) == "sum" and value.args:
            return _summed_mappings(value.args[0])
        if value.name == "scale" or callee_name(value) in ("torch.mean", "torch.sum"):
            return value.args[:1]
        return [value.receiver] if value.receiver and value.name in ("mean", "sum") else ()
    if not isinstance(value, Op):
        return ()
    if value.operator == "*":
        # Asking what kind a term is would mean reading the model.
        computed = [each for each in value.operands if not _is_setting(each)]
        if len(computed) == 1:
            return computed
        return value.operands if any(kinds.kind(each) is Kind.NUMBER for each in value.operands) else ()
    return value.operands if value.operator in ("+", "-") else value.operands[:1] if value.operator == "/" else ()
