"""Layers that are built anew on every forward pass."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Return, Store
from torchwise.flow.resolve import activations, objects, uses
from torchwise.flow.resolve.names import callee_name


class FreshLayer(NamedTuple):
    #: The calls that run it.
    runs: list[Ref]
    #: The attributes and methods of it that are used, such as `weight` or `eval`.
    touched: list[Attr]


def fresh_layer(construction: Call) -> FreshLayer | None:
    """None unless the layer is built and run in a forward pass, and is neither kept nor handed to unseen code."""
    if not activations.runs_with_forward(construction.function):
        return None
    found = activations.module_uses(Ref(construction))
    stores = [use.consumer for use in found.passages if isinstance(use.consumer, Store)]
    if not all(_happens_on_every_pass(store) for store in stores) or any(map(_is_handed_over, found.uses)):
        return None
    if any(_is_added_to_attribute(use) or _may_be_cached(use) for use in found.passages):
        return None
    runs = [
        each for each in activations.calls_of(Ref(construction)) if activations.runs_with_forward(each.value.function)
    ]
    touched = [use.consumer for use in found.uses if isinstance(use.consumer, Attr) and not use.wrapping]
    return FreshLayer(runs, touched) if runs else None


def _happens_on_every_pass(store: Store) -> bool:
    """Any other store may be a one-time build or a cache."""
    target = store.target
    is_attribute = isinstance(target, Attr) and objects.is_self(target.base)
    return is_attribute and store.function.name == "forward" and store.block is None and not store.guards()


def _is_handed_over(use: uses.Use) -> bool:
    call = use.passed_to
    is_builtin = call is not None and callee_name(call) in ("len", "print", "isinstance")
    return call is not None and not is_builtin and not any(activations.same_module(use))


def _may_be_cached(use: uses.Use) -> bool:
    """It is returned to a decorator."""
    function = use.consumer.function
    is_decorated = len(function.body.decorators) > function.is_decorated("staticmethod")
    return isinstance(use.consumer, Return) and is_decorated


def _is_added_to_attribute(use: uses.Use) -> bool:
    return isinstance(use.consumer, Call) and isinstance(use.consumer.receiver, Attr) and use.consumer.is_discarded
