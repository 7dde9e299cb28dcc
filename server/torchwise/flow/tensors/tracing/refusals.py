"""Values that are no tensors, in a place that needs one."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from functools import cache
from typing import Any

from torchwise.flow.ir.values import Attr, Call, Op, Store, Value
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Listing, Loader, Table
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.python_types import ARRAY, OTHER_NAMES, TENSOR
from torchwise.spec.pytorch.vision_data import TRANSFORMS
from torchwise.spec.shapes.abstract import Many, Ranked, Record, Some, Tensor
from torchwise.spec.shapes.arrays import FRAME
from torchwise.spec.shapes.catalogue import LAYERS, OPERATIONS
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.outputs import OUTPUTS
from torchwise.spec.shapes.sequences import PACKED
from torchwise.spec.shapes.sizes import Formula
from torchwise.spec.shapes.vision import IMAGE
from torchwise.spec.tables.operations import OPERATIONS as KNOWN_OPERATIONS
from torchwise.spec.tables.signatures import members

_RECORDS = {
    FRAME: "a pandas table",
    IMAGE: "a PIL image",
    PACKED: "a packed sequence",
    OUTPUTS: "a model's collection of outputs",
}
_RECURRENT = ("torch.nn.LSTM", "torch.nn.GRU", "torch.nn.RNN")
_JOINING = ("torch.cat", "torch.concat", "torch.stack")
_WRAPPING = ("torch.autograd.Variable", "torch.nn.Parameter")
#: A `torch.Size` and the results of `max` are tuples too.
_OF_TUPLES = frozenset({*dir(tuple), "numel", "values", "indices"})
_OF_SOME_LAYERS = frozenset({"weight", "bias", "in_features", "out_features", "in_channels", "out_channels"})
#: In a file with one of these, what was a Parameter may be none any more.
_UNREGISTERING = ("_parameters", "delattr", "weight_norm", "spectral_norm", "Buffer", "prune")
_PLAIN_TYPES = {tuple: table.TUPLE, Listing: table.LIST, Table: table.DICT, str: table.STRING}
_OF_TENSORS_ONLY = frozenset({"size", "shape", "view", "reshape", "contiguous", "permute", "transpose", "squeeze"})


def foreign(value: Any) -> str | None:
    """What it is, if that is surely no tensor and no number. An array of unknown dtype may hold tensors."""
    if isinstance(value, Tensor):
        is_sure = value.is_array and not value.may_be_tensor and (value.dtype or value.shape)
        return "a NumPy array" if is_sure else None
    if isinstance(value, Record):
        return _RECORDS.get(value.kind)
    return {tuple: "a tuple", Ranked: "a tuple", Listing: "a list", Table: "a dict", Loader: "a DataLoader"}.get(
        type(value)
    )


def is_refused(
    m: Machine, values: list[Any], site: Value, layer: Instance | None = None, *, takes_no_number: bool = False
) -> bool:
    """Reports the first that is no tensor."""
    for each in values:
        if what := foreign(each) or (takes_no_number and isinstance(each, int | float | Formula) and "a number"):
            culprit = each if isinstance(each, Tensor) else None
            m.report(MisfitError(Flaw.CALL, f"needs a tensor, but gets {what}", culprit), site, layer, None)
            return True
    return False


def by_layer(m: Machine, layer: Instance, given: Arguments, site: Value) -> bool:
    name = layer.base
    if name in TRANSFORMS and not layer.cls:
        return _by_transform(m, layer, given.get(0), site)
    if not name.startswith(("torch.nn.", "torchvision.models.")) or name.endswith("Identity"):
        return False
    inputs = given.args[: 2 if name.endswith("Loss") else 1]
    return is_refused(
        m, [each for each in inputs if not (name in _RECURRENT and _is_packed(each))], site, layer, takes_no_number=True
    )


def _by_transform(m: Machine, transform: Instance, picture: Any, site: Value) -> bool:
    if isinstance(picture, Tensor):
        kind = TENSOR if picture.is_surely_tensor else ARRAY if foreign(picture) else ""
    elif isinstance(picture, Record):
        kind = table.IMAGE if picture.kind == IMAGE else ""
    else:
        kind = _PLAIN_TYPES.get(type(picture), table.STRING if picture is Some.TEXT else "")
    takes = TRANSFORMS[transform.base].takes
    if is_refused := bool(kind) and kind not in takes:
        needs = " or ".join(table.DESCRIPTIONS[each] for each in sorted(takes))
        m.report(MisfitError(Flaw.CALL, f"needs {needs}, but gets {table.DESCRIPTIONS[kind]}"), site, transform, None)
    return is_refused


def by_function(m: Machine, dotted: str, given: Arguments, site: Value) -> bool:
    first = given.get(0)
    if dotted in _JOINING:
        items = m.get(first, Key.ITEMS) if isinstance(first, Listing) else first
        return is_refused(
            m, [items.item] if isinstance(items, Many) else list(items) if isinstance(items, tuple) else [], site
        )
    count = _tensors_taken(dotted)
    return is_refused(m, given.args[:count], site, takes_no_number=count == 2)


def check_attribute(m: Machine, owner: Any, name: str, site: Value) -> None:
    """Only a tensor's own names are judged."""
    if isinstance(owner, Tensor) and (meant := OTHER_NAMES.get((TENSOR, name))) and owner.is_surely_tensor:
        m.report(
            MisfitError(Flaw.ATTRIBUTE, f"fails, since a tensor has no `{name}`; use `{meant}`", owner),
            site,
            None,
            None,
        )
    if (
        owner is None
        and isinstance(site, Attr)
        and getattr(site.base, "name", "") == "bias"
        and isinstance(site.base, Attr)
    ):
        m.report(MisfitError(Flaw.ATTRIBUTE, "fails on a layer that has no bias"), site, None, None)
    what = foreign(owner)
    if what is None or name.startswith("_") or name not in members(TENSOR):
        return
    if isinstance(owner, Tensor):
        is_missing = name not in members(ARRAY)
    elif isinstance(owner, Listing | Table):
        is_missing = not hasattr(list if isinstance(owner, Listing) else OrderedDict, name)
    elif isinstance(owner, Loader):
        return
    else:
        is_missing = (
            name not in _OF_TUPLES
            if isinstance(owner, tuple)
            else owner.kind in (PACKED, OUTPUTS) and name in _OF_TENSORS_ONLY
        )
    if is_missing:
        text = f"fails, since {what} has no `{name}`"
        m.report(MisfitError(Flaw.ATTRIBUTE, text, owner if isinstance(owner, Tensor) else None), site, None, None)


def check_layer_attribute(m: Machine, layer: Instance, name: str, site: Value) -> None:
    if name not in _OF_SOME_LAYERS or layer.cls or not layer.base.startswith("torch.nn."):
        return
    state = m.state(layer)
    is_known = layer.base in LAYERS or Key.NAMES in state
    if (
        is_known
        and name not in state
        and Key.OPEN not in state
        and members(layer.base)
        and name not in members(layer.base)
    ):
        m.report(MisfitError(Flaw.ATTRIBUTE, f"fails, since a {layer.name} has no `{name}`"), site, layer, None)


def check_parameter(m: Machine, module: Instance, name: str, value: Any, step: Store) -> None:
    """Only what is surely new counts, since a cast or a move may hand the Parameter itself back."""
    old, made = m.state(module).get(name), step.value
    if not (isinstance(old, Tensor) and old.is_registered and isinstance(value, Tensor)) or name in module.optional:
        return
    row = KNOWN_OPERATIONS.get(callee_name(made)) if isinstance(made, Call) else None
    is_new = (isinstance(made, Op) and not made.in_place) or (row and row.is_factory and row.name != "as_tensor")
    is_buffer = any(isinstance(key, tuple) and name in key for key in m.state(module))
    if is_new and not is_buffer and not any(map(step.function.module.mentioning, _UNREGISTERING)):
        m.report(MisfitError(Flaw.CALL, "is a parameter, and takes no plain tensor"), step.target, None, None)


def _is_packed(value: Any) -> bool:
    return isinstance(value, Record) and value.kind == PACKED


@cache
def _tensors_taken(dotted: str) -> int:
    """How many of a declared function's first arguments must be tensors."""
    if not dotted.startswith("torch."):
        return 0
    if dotted.endswith(("_loss", "cross_entropy", "_with_logits")):
        return 2
    return int(dotted in _WRAPPING or next(iter(inspect.signature(OPERATIONS[dotted]).parameters), "") == "input")
