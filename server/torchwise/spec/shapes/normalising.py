"""Normalisation layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Tensor
from torchwise.spec.shapes.declaring import (
    layer,
    need_float,
    need_multiple,
    need_rank,
    need_shape,
    size,
    sizes,
    tensor,
)
from torchwise.spec.shapes.faults import Setting
from torchwise.spec.shapes.products import need_features
from torchwise.spec.shapes.sizes import Formula, Size
from torchwise.spec.shapes.spatial import maps, need_channels, with_maps


def _scaling(shape: tuple[Size, ...], is_affine: Any, bias: Any) -> dict[str, tuple[Size, ...]]:
    return dict.fromkeys(("weight", "bias") if bias else ("weight",), shape) if is_affine else {}


def _batch_norm(
    ranks: tuple[int, ...],
    num_features: Any,
    eps: Any = 0,
    momentum: Any = 0,
    affine: Any = True,
    *_: Any,
    bias: Any = True,
    **__: Any,
) -> Layer:
    wanted = size(num_features)

    def run(input: Any) -> Tensor:
        need_rank(x := tensor(input), *ranks)
        need_float(x)
        x = maps(x, ranks[0] - 2) if x.is_open and len(ranks) == 1 else x
        if x.is_open:
            return x.typed(x.dtype)
        need_features(x, wanted, Setting(0, "num_features", ""), 1 - len(x.shape), "channels")
        return x.shaped((x.shape[0], x.shape[1] if isinstance(x.shape[1], int) else wanted, *x.shape[2:]))

    return Layer(run, _scaling((wanted,), affine, bias))


def _instance_norm(
    count: int,
    num_features: Any,
    eps: Any = 0,
    momentum: Any = 0,
    affine: Any = False,
    *_: Any,
    bias: Any = True,
    **__: Any,
) -> Layer:
    def run(input: Any) -> Tensor:
        x = maps(input, count)
        if affine is True:
            need_channels(x, count, size(num_features), Setting(0, "num_features", ""))
        return with_maps(x, count, None, iter(x.shape[-count:]))

    return Layer(run, _scaling((size(num_features),), affine, bias))


for _count in (1, 2, 3):
    layer(f"BatchNorm{_count}d")(partial(_batch_norm, (2, 3) if _count == 1 else (_count + 2,)))
    layer(f"InstanceNorm{_count}d")(partial(_instance_norm, _count))
layer("SyncBatchNorm")(partial(_batch_norm, (2, 3, 4, 5)))


@layer("GroupNorm")
def _group_norm(
    num_groups: Any, num_channels: Any, eps: Any = 0, affine: Any = True, *_: Any, bias: Any = True, **__: Any
) -> Layer:
    need_multiple(num_channels, num_groups, "channels", "groups")

    def run(input: Any) -> Tensor:
        x = tensor(input)
        if affine is True and (x.rank or 0) > 1:
            need_features(x, size(num_channels), Setting(1, "num_channels", ""), 1 - len(x.shape), "channels")
        return x.typed(x.dtype)

    return Layer(run, _scaling((size(num_channels),), affine, bias))


@layer("LayerNorm")
def _layer_norm(
    normalized_shape: Any, eps: Any = 0, elementwise_affine: Any = True, bias: Any = True, **_: Any
) -> Layer:
    is_listed = isinstance(normalized_shape, tuple | list)
    wanted = sizes([normalized_shape]) if is_listed else (size(normalized_shape),)

    def run(input: Any) -> Tensor:
        need_float(x := tensor(input))
        if not is_listed:
            need_features(x, wanted[0], Setting(0, "normalized_shape", ""))
        elif wanted:
            need_shape(x.shaped(x.shape[-len(wanted) :]), wanted, "last sizes")
        is_known = isinstance(normalized_shape, int | Formula) and x.is_open and not x.shape
        return x.shaped(wanted) if is_known else x.typed(x.dtype)

    return Layer(run, _scaling(wanted, elementwise_affine, bias))


layer("RMSNorm")(partial(_layer_norm, bias=False))
