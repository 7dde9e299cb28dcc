"""One operation as a node of the graph: where its gradient goes on to, and what it saves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchwise.flow.autograd import graph, loss_terms
from torchwise.flow.autograd.fate import is_integer_cast
from torchwise.flow.autograd.grad_mode import Mode, local_grad_mode
from torchwise.flow.control import nesting
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.derived import is_derived
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Delete, Element, Item, Name, Op, Part
from torchwise.flow.models import trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import calls, constants, containers, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import saving
from torchwise.spec.pytorch.autograd import (
    DIFFERENTIABLE_OPERATORS,
    OUTPUT_FIELDS,
    PASS_GRADIENT,
    RETURN_INDICES,
    TAKE_ONLY_FORM,
)
from torchwise.spec.pytorch.saving import Saves
from torchwise.spec.tables.operations import TENSOR_METHODS, Operation

_DATA_PARALLEL = "torch.nn.parallel.data_parallel"
_PLAIN = (Kind.NUMBER, Kind.ARRAY, Kind.STRING)


class Inputs(NamedTuple):
    refs: Sequence[Ref] = ()
    #: Presumed through a Module or a criterion that we cannot see into; unknown through one of several results of it.
    certainty: Certainty = Certainty.PROVEN


@fact(on_cycle=Inputs())
def inputs(ref: Ref) -> Inputs:
    """For one of `sources`: the values that a gradient goes on to."""
    value = ref.value
    if isinstance(value, Collection):
        return Inputs(_members(ref))
    if not isinstance(value, Call | Op | Attr | Item | Part | Element) or not is_recording(ref):
        return Inputs()
    if isinstance(value, Call):
        return _call_inputs(ref, value)
    if isinstance(value, Op):
        return Inputs(arguments(ref) if value.operator in DIFFERENTIABLE_OPERATORS else ())
    base = ref.at(value.base)
    if not isinstance(value, Attr):
        return _selection_inputs(value, base)
    if value.name in OUTPUT_FIELDS and all(map(is_unseen_module_call, sources.local_sources(base))):
        return Inputs([base], Certainty.PRESUMED)
    return Inputs([base] if value.name in ("T", "mT", "values") else ())


def arguments(ref: Ref) -> list[Ref]:
    """The operands of an operator or a call. The receiver of a Tensor method comes first."""
    value = ref.value
    if isinstance(value, Op):
        return [ref.at(operand) for operand in value.operands]
    if not isinstance(value, Call):
        return []
    receiver = [value.receiver] if value.receiver and not callee_name(value) and operation(ref) else []
    return [ref.at(each) for each in (*receiver, *value.arguments)]


@fact(on_cycle=None)
def operation(ref: Ref) -> Operation | None:
    """Like `kinds.operation`, but takes an unknown receiver for a Tensor, as suits a value on the way to a loss."""
    call = ref.value
    if row := kinds.operation(ref):
        return row
    if not (isinstance(call, Call) and call.receiver and call.name in TENSOR_METHODS) or callee_name(call):
        return None
    is_open = not objects.is_self(call.receiver) and kinds.kind(ref.at(call.receiver)) is Kind.UNKNOWN
    return TENSOR_METHODS[call.name] if is_open and not calls.callees(ref) else None


@fact(on_cycle=Saves.NOTHING)
def saves(ref: Ref) -> Saves:
    """What a node keeps for backward, if it is recorded."""
    value = ref.value
    if isinstance(value, Op):
        return saving.OPERATORS.get(value.operator, Saves.NOTHING)
    if not isinstance(value, Call):
        return Saves.NOTHING
    if row := operation(ref):
        return saving.OPERATIONS.get(row.name.rpartition(".")[2], Saves.NOTHING)
    found = [saving.LAYERS.get(callee_name(each).removeprefix("torch.nn.")) for each in layers.called_objects(ref)]
    if found and all(found):
        return found[0] if found[0] and len(set(found)) == 1 else Saves.OTHER
    return Saves.OTHER if is_unseen_module_call(ref) else Saves.NOTHING


def is_recorded(ref: Ref) -> bool:
    if callee_name(ref) == _DATA_PARALLEL:
        return is_recording(ref) and any(trainable.weights(each) >= Weights.LIKELY for each in arguments(ref)[:1])
    return is_recording(ref) and graph.is_attached(ref)


def has_trained_weight(ref: Ref) -> bool:
    """It calls a Module with weights that require grad."""
    modules = called_modules(ref)
    if not modules or any(_lacks_weights(each) for each in layers.called_objects(ref)):
        return False
    return all(trainable.weights(each) >= Weights.LIKELY for each in modules[: 1 + is_derived(ref.value)])


def may_save_copies(ref: Ref) -> bool:
    """Autocast may be on, under which an operation saves casts of its arguments."""
    return any(site.value.function.module.mentioning("autocast") for site in nesting.sites(ref))


def called_modules(ref: Ref) -> list[Ref]:
    """What is called on the way to a node, innermost first. A stage of a Sequential is followed by the Sequential."""
    found: list[Ref] = []
    for site in nesting.sites(ref):
        for call in dict.fromkeys((site.value, site.value.function.body.values[site.value.order])):
            found += filter(None, [called_module(site.at(call))])
    return found


def is_unseen_module_call(ref: Ref) -> bool:
    """It calls a Module that is neither the project's nor one of torch's layers."""
    call = ref.value
    if not isinstance(call, Call) or callee_name(call) or calls.callees(ref):
        return callee_name(call) == _DATA_PARALLEL
    called = layers.called_objects(ref)
    is_unseen = bool(called) and not any(layers.layer_of(each) for each in called)
    return is_unseen and kinds.is_module(ref.at(call.func))


def _lacks_weights(made: Ref) -> bool:
    return bool({"affine", "elementwise_affine"} & set(getattr(made.value, "keywords", ())))


def is_recording(ref: Ref) -> bool:
    found = next(filter(None, map(local_grad_mode, nesting.sites(ref))), None)
    return found is None or found.mode is Mode.ON


def _call_inputs(ref: Ref, call: Call) -> Inputs:
    given, name = arguments(ref), callee_name(call)
    if row := operation(ref):
        if not row.keeps_graph or is_integer_cast(call) or name.endswith(("Variable", "Parameter")):
            return Inputs()
        return Inputs(given[:1] if call.name in TAKE_ONLY_FORM else given)
    if name == _DATA_PARALLEL:
        return Inputs(given[1:2])
    if name:
        return Inputs(given if name in ("sum", "abs", "tuple", "list") or name.startswith(PASS_GRADIENT) else ())
    if call.receiver and call.name in ("log_prob", "entropy", "rsample"):
        receiver = ref.at(call.receiver)
        is_known = all(callee_name(each).startswith("torch.distributions.") for each in sources.sources(receiver))
        return Inputs([receiver] if is_known else ())
    called = layers.called_objects(ref)
    if called and all(layers.layer_of(each) for each in called):
        return Inputs(given)
    is_named = isinstance(call.func, Name) or (call.receiver is not None and objects.is_self(call.receiver))
    is_criterion = (
        is_named and len(call.args) == 2 and not calls.callees(ref) and call in loss_terms.shares(call.function)
    )
    return Inputs(given if is_criterion or is_unseen_module_call(ref) else (), Certainty.PRESUMED)


def _selection_inputs(value: Item | Part | Element, base: Ref) -> Inputs:
    makers = sources.local_sources(base)
    if any(isinstance(each.value, Collection) for each in makers) or kinds.kind(base) in _PLAIN:
        return Inputs()
    if kinds.is_tensor(base):
        return Inputs([base])
    if any(isinstance(each.value, Call) and each.value.name in RETURN_INDICES for each in makers):
        literal = constants.constant(base.at(value.index)) if isinstance(value, Item) else None
        position = literal.value if literal else getattr(value, "index", None)
        return Inputs([base] if position == 0 else ())
    is_indexing = isinstance(value, Item) and isinstance(value.index, Collection)
    is_known = is_indexing or all(operation(each) or _is_layer_result(each) for each in makers)
    return Inputs([base], Certainty.PROVEN if is_known else Certainty.UNKNOWN)


def _is_layer_result(ref: Ref) -> bool:
    value = ref.value
    return layers.called_layer(ref.at(value.base) if isinstance(value, Part) else ref) is not None


def _members(ref: Ref) -> list[Ref]:
    """What a container holds, if its own function fills it and never takes anything out."""
    for read in getattr(ref.value.parent, "reads", ()):
        use = read.parent
        if getattr(use, "name", "") in ("clear", "pop", "popleft", "remove") or isinstance(use and use.parent, Delete):
            return []
    held = containers.entries(ref)
    is_replaced = any(not isinstance(entry.where, Collection | Call) for entry in held)
    own = (entry.value for entry in held if entry.where.function is ref.value.function)
    return [] if is_replaced else [each for each in own if not isinstance(each.value, Const)]
