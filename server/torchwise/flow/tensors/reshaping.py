"""What one operation or layer makes of a known shape."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import constants
from torchwise.flow.tensors.operands import Applied, integer, sizes_in
from torchwise.spec.pytorch import shapes as table

Shape = tuple[int | None, ...]

_SPATIAL = re.compile(r"(Conv|ConvTranspose|(?:Adaptive)?(?:Max|Avg)Pool)(\d)d")


def reshaped(before: Shape, step: Applied) -> Shape | None:
    name, count = step.name, len(before)
    if (order := permutation(step, count)) is not None:
        return tuple(before[dim] for dim in order)
    if name in table.REDUCTIONS or (name in ("std", "var") and "dim" in step.call.keywords):
        return _reduced(before, step)
    if name == "unsqueeze" and (dim := step.integer(0, "dim")) is not None:
        return (*before[: dim % (count + 1)], 1, *before[dim % (count + 1) :])
    if name == "squeeze":
        return _squeezed(before, step)
    if name == "flatten" and not step.is_numpy:
        return _flattened(before, step.integer(0, "start_dim", default=0), step.integer(1, "end_dim", default=-1))
    return None


def permutation(step: Applied, rank: int) -> list[int] | None:
    """For `permute`, `transpose` and their kin: which dimension of the input each one of the result is."""
    order = list(range(rank))
    if step.is_numpy or not rank:
        return None
    if step.name == "t":
        return order[::-1]
    if step.name == "permute":
        dims = permuted_dims(step)
        return dims if dims and sorted(dims) == order else None
    if step.name not in table.SWAPS | table.MOVES:
        return None
    first, second = step.integer(0, "dim0"), step.integer(1, "dim1")
    if first is None or second is None or not (-rank <= first < rank and -rank <= second < rank):
        return None
    if step.name in table.MOVES:
        order.insert(second % rank, order.pop(first))
    else:
        order[first], order[second] = order[second], order[first]
    return order


def permuted_dims(step: Applied) -> list[int] | None:
    keyword = step.call.keywords.get("dims")
    dims = sizes_in(step.ref, [keyword] if keyword else step.args)
    return [dim % len(dims) for dim in dims if dim is not None] if dims and None not in dims else None


def through_layer(before: Shape, name: str, maker: Ref) -> Shape | None:
    call = maker.value
    assert isinstance(call, Call)

    def setting(position: int, keyword: str, default: int | None = None) -> int | None:
        argument = call.argument(position, keyword)
        return integer(maker.at(argument)) if argument else None if call.has_unpacking else default

    if name in table.LAYERS_KEEPING_SHAPE:
        return before
    if name == "Linear" and before:
        return (*before[:-1], setting(1, "out_features"))
    if name == "Embedding":
        return (*before, setting(1, "embedding_dim"))
    if name == "Flatten":
        return _flattened(before, setting(0, "start_dim", 1), setting(1, "end_dim", -1))
    spatial = _SPATIAL.fullmatch(name)
    if spatial and len(before) == int(spatial[2]) + 2 and "return_indices" not in call.keywords:
        channels = setting(1, "out_channels") if name.startswith("Conv") else before[1]
        return (before[0], channels, *[None] * int(spatial[2]))
    return None


def product(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else math.prod(size or 0 for size in sizes)


def _reduced(before: Shape, step: Applied) -> Shape | None:
    written, keep = step.argument(0, "dim", "axis"), step.argument(1, "keepdim", "keepdims")
    dims = sizes_in(step.ref, [written]) if written else None
    keeps = constants.truth(step.ref.at(keep)) if keep else False
    if not dims or None in dims or keeps is None or not before or step.call.has_unpacking:
        return None
    gone = {dim % len(before) for dim in dims if dim is not None}
    return tuple(1 if dim in gone else size for dim, size in enumerate(before) if keeps or dim not in gone)


def _squeezed(before: Shape, step: Applied) -> Shape | None:
    if not step.args and not step.call.keywords:
        return None if None in before else tuple(size for size in before if size != 1)
    dim = step.integer(0, "dim")
    if dim is None or not before or before[dim % len(before)] is None:
        return None
    return tuple(size for index, size in enumerate(before) if size != 1 or index != dim % len(before))


def _flattened(before: Shape, first: int | None, last: int | None) -> Shape | None:
    if first is None or last is None or not before:
        return None
    start, end = first % len(before), last % len(before) + 1
    return (*before[:start], product(before[start:end]), *before[end:])
