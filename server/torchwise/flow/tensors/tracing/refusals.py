"""Values that are no tensors, in a place that needs one."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from functools import cache
from typing import Any

from torchwise.flow.ir.values import Value
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Listing, Loader, Table
from torchwise.spec.pytorch.python_types import ARRAY, TENSOR
from torchwise.spec.shapes.abstract import Many, Ranked, Record, Tensor
from torchwise.spec.shapes.arrays import FRAME
from torchwise.spec.shapes.catalogue import OPERATIONS
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.sequences import PACKED
from torchwise.spec.shapes.vision import IMAGE
from torchwise.spec.tables.signatures import members

_RECORDS = {FRAME: "a pandas table", IMAGE: "a PIL image", PACKED: "a packed sequence"}
_RECURRENT = ("torch.nn.LSTM", "torch.nn.GRU", "torch.nn.RNN")
_JOINING = ("torch.cat", "torch.concat", "torch.stack")
_WRAPPING = ("torch.autograd.Variable", "torch.nn.Parameter")
#: A `torch.Size` and the results of `max` are tuples too.
_OF_TUPLES = frozenset({*dir(tuple), "numel", "values", "indices"})
_NOT_OF_PACKED = frozenset({"size", "shape", "view", "reshape", "contiguous", "permute", "transpose", "squeeze"})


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


def is_refused(m: Machine, values: list[Any], site: Value, layer: Instance | None = None) -> bool:
    """Reports the first that is no tensor."""
    for each in values:
        if what := foreign(each):
            culprit = each if isinstance(each, Tensor) else None
            m.report(MisfitError(Flaw.CALL, f"needs a tensor, but gets {what}", culprit), site, layer, None)
            return True
    return False


def by_layer(m: Machine, layer: Instance, given: Arguments, site: Value) -> bool:
    name = layer.base
    if not name.startswith(("torch.nn.", "torchvision.models.")) or name.endswith("Identity"):
        return False
    inputs = given.args[: 2 if name.endswith("Loss") else 1]
    return is_refused(m, [each for each in inputs if not (name in _RECURRENT and _is_packed(each))], site, layer)


def by_function(m: Machine, dotted: str, given: Arguments, site: Value) -> bool:
    first = given.get(0)
    if dotted in _JOINING:
        items = m.get(first, Key.ITEMS) if isinstance(first, Listing) else first
        return is_refused(
            m, [items.item] if isinstance(items, Many) else list(items) if isinstance(items, tuple) else [], site
        )
    return is_refused(m, given.args[: _tensors_taken(dotted)], site)


def check_attribute(m: Machine, owner: Any, name: str, site: Value) -> None:
    """Only a tensor's own names are judged."""
    what = foreign(owner)
    if what is None or name.startswith("_") or name not in members(TENSOR):
        return
    if isinstance(owner, Tensor):
        is_missing = name not in members(ARRAY)
    elif isinstance(owner, Listing | Table):
        is_missing = not hasattr(list if isinstance(owner, Listing) else OrderedDict, name)
    else:
        is_missing = (
            name not in _OF_TUPLES if isinstance(owner, tuple) else _is_packed(owner) and name in _NOT_OF_PACKED
        )
    if is_missing:
        text = f"fails, since {what} has no `{name}`"
        m.report(MisfitError(Flaw.ATTRIBUTE, text, owner if isinstance(owner, Tensor) else None), site, None, None)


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
