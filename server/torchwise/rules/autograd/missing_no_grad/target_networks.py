"""Copies of a model that backward runs through although nothing trains them, such as a target network."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.autograd.fate import Fate
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.models import trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.resolve import objects
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership
from torchwise.spec.kinds import Kind, kind_made_by


def is_target(model_call: Ref, found: Fate) -> bool:
    call, module = model_call.value, called_module(model_call)
    assert isinstance(call, Call)
    if not (module and found.backward and getattr(found.backward.value, "name", "") == "backward"):
        return False
    if not trainable.is_copy_of_another(module) or not _is_unowned(module):
        return False
    return all(graph(model_call.at(each)).state <= State.UNKNOWN for each in call.arguments)


def _is_unowned(module: Ref) -> bool:
    """The files that make and call a Module have optimizers, and none of those holds its weights."""
    files = dict.fromkeys(each.value.function.module for each in (module, *objects.objects(module)))
    roots = (root for file in files for root in file.mentioning("parameters"))
    listings = [call for root in roots for inner in root.with_nested() for call in inner.body.calls]
    optimizers = [Ref(call) for call in listings if kind_made_by(callee_name(call)) is Kind.OPTIMIZER]
    is_left_out = bool(optimizers) and all(_is_left_out(module, each) for each in optimizers)
    return is_left_out and not _is_updated_by_hand(listings)


def _is_left_out(module: Ref, optimizer: Ref) -> bool:
    if not all(callee_name(each) == "copy.deepcopy" for each in objects.objects(module)):
        return ownership.covers(module, optimizer) is False
    owned = ownership.weights_of(optimizer)
    made = [each for holder in owned.holders for each in objects.objects(holder)]
    if not (owned.is_complete and all(isinstance(each.value, Call) for each in made)):
        return False
    given = (each.at(argument) for each in made for argument in getattr(each.value, "arguments", ()))
    return not any(ownership.overlap(module, each) for each in (*owned.holders, *given))


def _is_updated_by_hand(listings: Sequence[Call]) -> bool:
    """Its `.grad`s are read, as in meta-learning or asynchronous training."""
    functions = dict.fromkeys(call.function for call in listings if call.name in ("parameters", "named_parameters"))
    return any(function.body.reads_of("grad") or function.body.reads_of("_grad") for function in functions)
