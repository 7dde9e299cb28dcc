"""Operations that resample positions, or trade them for channels."""

from __future__ import annotations

import math
from typing import Any

from torchwise.spec.shapes.abstract import Tensor
from torchwise.spec.shapes.declaring import (
    closed,
    declare,
    functional,
    layer,
    need_float,
    need_multiple,
    need_rank,
    need_shape,
    per_axis,
    size,
    tensor,
)
from torchwise.spec.shapes.faults import UnsureError
from torchwise.spec.shapes.products import with_rank
from torchwise.spec.shapes.sizes import Size, fresh, product
from torchwise.spec.shapes.spatial import as_layer, maps, slid


@functional("interpolate upsample")
def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: Any = "nearest", *_: Any, **__: Any
) -> Tensor:
    x = tensor(input)
    if x.dtype != "uint8":
        need_float(x)
    by_mode = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode if isinstance(mode, str) else "")
    listed = next((len(each) for each in (size, scale_factor) if isinstance(each, tuple | list)), None)
    count = by_mode or listed or len(closed(x).shape) - 2
    need_rank(x, *([count + 2] if 0 < count < 4 else (3, 4, 5)))
    x = with_rank(x, count + 2)
    if size is not None:
        return x.shaped((*x.shape[:2], *(each or fresh() for each in per_axis(size, count))))
    factors = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * count
    return x.shaped((*x.shape[:2], *map(_scaled, x.shape[2:], factors)))


def _scaled(old: Size, factor: Any) -> Size:
    if not isinstance(factor, int | float) or not 0 < factor < math.inf:
        return fresh()
    return math.floor(old * factor) if isinstance(old, int) else old * int(factor) if factor % 1 == 0 else fresh()


layer("Upsample UpsamplingNearest2d UpsamplingBilinear2d")(as_layer(_interpolate))


@declare("pixel_shuffle", "torch", "torch.nn.functional")
def _pixel_shuffle(input: Any, upscale_factor: Any) -> Tensor:
    x, factor = tensor(input), size(upscale_factor) or 1
    if len(x.shape) < 3:
        raise UnsureError
    need_multiple(x.shape[-3], factor * factor, "channels", "pixels")
    return x.shaped((*x.shape[:-3], x.shape[-3] // (factor * factor), x.shape[-2] * factor, x.shape[-1] * factor))


@declare("pixel_unshuffle", "torch", "torch.nn.functional")
def _pixel_unshuffle(input: Any, downscale_factor: Any) -> Tensor:
    x, factor = tensor(input), size(downscale_factor) or 1
    if len(x.shape) < 3:
        raise UnsureError
    return x.shaped((*x.shape[:-3], x.shape[-3] * factor * factor, x.shape[-2] // factor, x.shape[-1] // factor))


@functional("unfold")
def _unfold(input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    x, window = maps(closed(input), 2), product(each or fresh() for each in per_axis(kernel_size, 2))
    return x.shaped((*x.shape[:-3], x.shape[-3] * window, product(slid(x, 2, kernel_size, stride, padding, dilation))))


@functional("fold")
def _fold(input: Any, output_size: Any, kernel_size: Any, *_: Any, **__: Any) -> Tensor:
    x, window = maps(input, 1), product(each or fresh() for each in per_axis(kernel_size, 2))
    return x.shaped((*x.shape[:-2], x.shape[-2] // window, *(each or fresh() for each in per_axis(output_size, 2))))


@functional("grid_sample")
def _grid_sample(input: Any, grid: Any, *_: Any, **__: Any) -> Tensor:
    points = closed(grid)
    need_rank(points, 4, 5, what="its grid")
    x = with_rank(input, len(points.shape))
    need_shape(points, (x.shape[0], *points.shape[1:-1], len(points.shape) - 2), "a grid", x)
    return x.shaped((*x.shape[:2], *points.shape[1:-1]))


for _name, _function in {"PixelShuffle": _pixel_shuffle, "PixelUnshuffle": _pixel_unshuffle}.items():
    layer(_name)(as_layer(_function))
layer("Unfold")(as_layer(_unfold))
layer("Fold")(as_layer(_fold))
