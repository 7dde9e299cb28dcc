"""The places where tensors, or a Module and its input, have to be on one device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from torchwise.flow.control import conditions
from torchwise.flow.control.versions import torch_version
from torchwise.flow.devices import device_tests, placement, ties
from torchwise.flow.devices.device import Devices, Where, all_cpu
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Collection,
    Const,
    Element,
    Item,
    Op,
    Param,
    Store,
    Value,
)
from torchwise.flow.resolve import (
    classes,
    containers,
    kinds,
    layers,
    objects,
    roles,
    sources,
)
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import shapes
from torchwise.spec.kinds import Kind
from torchwise.spec.names import TENSOR_MEMBERS, makes_module
from torchwise.spec.pytorch import devices as table
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS

OPERATORS = frozenset({"+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "^", "<", "<=", ">", ">=", "==", "!="})
_MEASURES = frozenset({"shape", "size", "ndim", "device", "dtype"})
_INDEX_CHECKED_SINCE = 1, 13
_LOSS_WEIGHTS = ("weight", "pos_weight")


class Meeting(NamedTuple):
    at: Ref
    operands: Sequence[Ref]
    #: A 0-dim CPU tensor is welcome here, and so is a Python number.
    takes_scalars: bool = False
    #: Presumed for a Module whose code we cannot follow, and for a meeting that a callee may pass by.
    certainty: Certainty = Certainty.PROVEN


@fact(on_cycle=None)
def meeting_at(ref: Ref) -> Meeting | None:
    """For an operator, a subscript, a torch function or a call of a library's Module."""
    value = ref.value
    if isinstance(value, Op):
        is_binary = value.operator in OPERATORS and len(value.operands) == 2
        if is_binary and not any(isinstance(each, Const | Collection) for each in value.operands):
            return Meeting(ref, [ref.at(each) for each in value.operands], takes_scalars=value.operator != "@")
    elif isinstance(value, Item):
        return _indexing(ref, value)
    elif isinstance(value, Call):
        if operands := operands_of(ref, value):
            return Meeting(ref, operands, takes_scalars=value.name.rstrip("_") in table.POINTWISE)
        return _module_call(ref, value)
    return None


def operands_of(ref: Ref, call: Call) -> list[Ref]:
    """The arguments of a torch function or method that must share a device. Empty if it has no such need."""
    operation = call.name.rstrip("_")
    name = callee_name(call)
    if operation in table.JOINS and name in OPERATIONS and call.arguments:
        return _joined(ref.at(call.arguments[0]))
    if name == "torch.autograd.grad":
        pair = call.argument(0, "outputs"), call.argument(2, "grad_outputs")
        return [each for given in pair if given and all(pair) for each in _spread(ref.at(given))]
    if name:
        is_known = name in OPERATIONS and (operation in table.POINTWISE or operation in table.STRICT)
        if not (is_known or table.is_strict_outside_table(name)):
            return []
        leading: list[Value] = []
    elif call.receiver and call.name in TENSOR_METHODS and (operation in table.POINTWISE or operation in table.STRICT):
        if objects.is_foreign_instance(ref.at(call.receiver)):
            return []
        leading = [call.receiver]
    else:
        return []
    arguments = [*leading, *call.args, *(each for key, each in call.keywords.items() if key not in table.SETTINGS)]
    return [ref.at(each) for each in arguments if not isinstance(each, Const | Collection)]


def is_tensor_on(operand: Ref, found: Devices) -> bool:
    """An argument may as well be a number, so following one does not show that a value has a device."""
    proven = [each for each in found if each.certainty is Certainty.PROVEN]
    is_moved = any(each.where is Where.NAMED for each in proven)
    if is_moved or (kind := kinds.kind(operand)) is Kind.TENSOR:
        return True
    subjects = (each.subject.value for each in proven if each.subject)
    return kind is Kind.UNKNOWN and any(map(is_tensor_input, subjects))


def is_tensor_input(subject: Value) -> bool:
    """A Module's weights, the first argument of its `forward`, or an argument whose shape the Module reads."""
    if not isinstance(subject, Param) or not isinstance(binding := subject.parent, Binding):
        return False
    if subject.is_receiver or kinds.is_tensor(binding):
        return True
    function = subject.function
    if not roles.is_on_forward_path(function) or kinds.kind(binding) is not Kind.UNKNOWN:
        return False
    is_measured = any(isinstance(each.parent, Attr) and each.parent.name in _MEASURES for each in binding.reads)
    return is_measured or (function.name == "forward" and subject.index == 1)


@fact(on_cycle=False)
def has_weights(module: Ref) -> bool:
    """For one of `objects`: its first input meets weights of its own, without being moved."""
    name = callee_name(module)
    if name == layers.SEQUENTIAL:
        stages = layers.stages(module)
        return not stages or any(has_weights(each) for stage in stages for each in objects.prototypes(stage))
    if layer := layers.layer_of(module):
        return layer.has_weights
    if objects.class_of(module) is None:
        return makes_module(name)
    forward = _forward(module)
    return forward is not None and ties.takes_input(forward)


def _forward(module: Ref) -> Function | None:
    cls = objects.class_of(module)
    return classes.method(classes.lineage(cls), "forward") if cls else None


def _indexing(ref: Ref, item: Item) -> Meeting | None:
    """A CPU index suits any tensor, but a CPU tensor cannot be read with an index from another device."""
    if torch_version() < _INDEX_CHECKED_SINCE:
        return None
    indices = item.index.items if isinstance(item.index, Collection) else [item.index]
    indices = [each for each in indices if not isinstance(each, Const) and not containers.is_slice(each)]
    base = ref.at(item.base)
    is_written = isinstance(item.parent, Store) and item.parent.target is item
    is_member = isinstance(item.parent, Attr) and item.parent.name not in TENSOR_MEMBERS
    if not indices or is_written or is_member or not all_cpu(placement.devices(base)) or not kinds.is_tensor(base):
        return None
    sized = [each for each in map(ref.at, indices) if kinds.is_tensor(each) and not _may_be_one_index(each)]
    return Meeting(ref, [base, *sized]) if sized else None


def _may_be_one_index(index: Ref) -> bool:
    rank = shapes.rank(index)
    if rank is not None:
        return rank == 0
    return any(isinstance(each.value, Element | Item) for each in sources.local_sources(index)) or any(
        each.may_be_scalar for each in placement.devices(index)
    )


def _joined(sequence: Ref) -> list[Ref]:
    """The tensors that `torch.cat` is given, unless they are replaced, or added in either of two branches."""
    found = sources.local_sources(sequence)
    if len(found) != 1 or not isinstance(found[0].value, Collection):
        return []
    entries = containers.entries(found[0])
    added = [each.where for each in entries if each.where.guards()]
    is_either = any(conditions.exclude_each_other(*pair) for pair in combinations(added, 2))
    return (
        [] if is_either or any(isinstance(each.where, Store) for each in entries) else [each.value for each in entries]
    )


def _module_call(ref: Ref, call: Call) -> Meeting | None:
    if not call.arguments:
        return None
    module = ref.at(call.receiver if call.name in ("forward", "generate") and call.receiver else call.func)
    called = objects.prototypes(module) if call.name == "generate" else layers.called_objects(ref)
    if not called or any(map(objects.class_of, called)):
        return None
    inputs = [ref.at(each) for each in call.arguments if not isinstance(each, Const)]
    rows = [layers.layer_of(each) for each in called]
    if all(row and row.is_loss for row in rows):
        if any(row and row.name == "torch.nn.CTCLoss" for row in rows):
            return None
        is_pointwise = any(row and row.name.endswith(("MSELoss", "L1Loss", "HuberLoss")) for row in rows)
        return Meeting(ref, [*inputs, *_loss_weights(module, called)], takes_scalars=is_pointwise)
    if device_tests.is_under_type_test(call) and not kinds.is_module(module):
        return None
    if all(map(has_weights, called)):
        spread = [each for operand in inputs for each in _spread(operand)]
        return Meeting(ref, [module, *spread])
    if not any(rows) and call.name != "generate" and kinds.is_module(module) and not any(map(_may_take_any, called)):
        return Meeting(ref, [module, *inputs[:1]], certainty=Certainty.PRESUMED)
    return None


def _may_take_any(module: Ref) -> bool:
    """Another library's model may move its input, and a loop over `children()` may meet only transforms."""
    listing = module.value.base if isinstance(module.value, Element) else None
    is_foreign = callee_name(module).partition(".")[0] not in ("", "torch")
    return is_foreign or (isinstance(listing, Call) and listing.name in ("children", "modules"))


def _spread(operand: Ref) -> list[Ref]:
    """An LSTM takes its state as a pair."""
    value = operand.value
    return [operand.at(each) for each in value.items] if isinstance(value, Collection) and value.is_exact else [operand]


def _loss_weights(criterion: Ref, makers: Sequence[Ref]) -> list[Ref]:
    """A loss keeps its weights in a buffer, so they stay where they were unless the loss is moved."""
    call = makers[0].value
    if len(makers) > 1 or not isinstance(call, Call):
        return []
    weights = [each for key in _LOSS_WEIGHTS if (each := call.argument(0 if key == "weight" else None, key))]
    return [makers[0].at(each) for each in weights] if weights and all_cpu(placement.devices(criterion)) else []
