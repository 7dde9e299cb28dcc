"""Convolutions, pooling, resampling and normalisation: the layers that read channels before positions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Some, Tensor
from torchwise.spec.shapes.declaring import (
    closed,
    declare,
    flag,
    functional,
    layer,
    need_dtype,
    need_float,
    need_rank,
    need_shape,
    per_axis,
    size,
    sizes,
    tensor,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.products import need_features, with_rank
from torchwise.spec.shapes.sizes import Formula, Role, Size, fresh, product


def _maps(given: Any, count: int) -> Tensor:
    """Channels and `count` axes of positions, with or without a batch. An unknown image is presumed to have one."""
    need_rank(x := tensor(given), count + 1, count + 2)
    if not x.is_open:
        return x
    named = [fresh("batch", Role.BATCH), fresh("C"), *map(fresh, "L" if count == 1 else "DHW"[-count:])]
    is_open = count == 1 and len(x.shape) < 3
    result = x.shaped((*named[is_open : len(named) - len(x.shape)], *x.shape), is_open=is_open)
    result.is_presumed = not is_open
    return result


def _with_maps(x: Tensor, count: int, channels: Size | None, positions: Iterator[Size]) -> Tensor:
    shape = (*x.shape[: -count - 1], x.shape[-count - 1] if channels is None else channels, *positions)
    if any(isinstance(each, int) and each < 1 for each in shape[-count:]):
        raise MisfitError(Flaw.SHAPE, f"has a window that is larger than what is left of its input, {x.text}", x)
    result = x.shaped(shape)
    result.is_presumed = x.is_presumed
    return result


def _slid(x: Tensor, count: int, *settings: Any, rounds_up: bool = False) -> Iterator[Size]:
    """`settings` are the kernel, stride, padding and dilation."""
    for old, kernel, stride, padding, dilation in zip(
        x.shape[-count:], *(per_axis(each, count) for each in settings), strict=True
    ):
        if kernel is None or not stride or padding is None or dilation is None:
            yield fresh()
            continue
        steps = (old + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * rounds_up) // stride
        overhang = steps * stride - old - padding if rounds_up else -1
        yield steps + (overhang < 0) if isinstance(overhang, int) else fresh()


def _need_channels(x: Tensor, count: int, wanted: Size, setting: Setting) -> None:
    try:
        need_features(x, wanted, setting, -count - 1, "channel" if wanted == 1 else "channels")
    except MisfitError as fault:
        fault.text += f" in shape {x.text}"
        if x.rank == count + 2 and x.shape[-1] == wanted and wanted not in x.shape[1:-1]:
            order = (0, count + 1, *range(1, count + 1))
            fault.conversion, fault.setting = f".permute({', '.join(map(str, order))})", None
        elif x.rank == count + 1 and wanted == 1:
            fault.conversion, fault.setting = ".unsqueeze(1)", None
        raise


def _convolve(count: int, input: Any, channels: tuple[Size, Size], *settings: Any) -> Tensor:
    x, (kernel, stride, padding, dilation) = _maps(input, count), settings
    _need_channels(x, count, channels[0], Setting(0, "in_channels", ""))
    positions = _slid(x, count, kernel, stride, 0 if padding == "valid" else padding, dilation)
    return _with_maps(x, count, channels[1], iter(x.shape[-count:]) if padding == "same" else positions)


def _spread(count: int, input: Any, channels: tuple[Size, Size], *settings: Any) -> Tensor:
    x = _maps(input, count)
    _need_channels(x, count, channels[0], Setting(0, "in_channels", ""))

    def grown(old: Any, kernel: Any, stride: Any, padding: Any, extra: Any, dilation: Any) -> Size:
        if None in (kernel, stride, padding, extra, dilation):
            return fresh()
        return size((old - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1)

    return _with_maps(
        x, count, channels[1], map(grown, x.shape[-count:], *(per_axis(each, count) for each in settings))
    )


def _kernels(count: int, first: Size, second: Size, kernel: Any, bias: Size | None) -> dict[str, tuple[Size, ...]]:
    shape = (first, second, *(each or fresh() for each in per_axis(kernel, count)))
    return {"weight": shape} | ({} if bias is None else {"bias": (bias,)})


def _convolution(
    count: int, in_channels: Any, out_channels: Any, kernel_size: Any, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: Any = 1, bias: Any = True, *_: Any, **__: Any,
) -> Layer:  # fmt: skip
    channels = size(in_channels), size(out_channels)
    weights = _kernels(
        count, channels[1], channels[0] // (size(groups) or 1), kernel_size, channels[1] if bias else None
    )
    return Layer(
        lambda input: _convolve(count, input, channels, kernel_size, stride, padding, dilation), weights, is_strict=True
    )


def _transposed(
    count: int, in_channels: Any, out_channels: Any, kernel_size: Any, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: Any = 1, bias: Any = True, dilation: Any = 1, *_: Any, **__: Any,
) -> Layer:  # fmt: skip
    channels = size(in_channels), size(out_channels)
    weights = _kernels(
        count, channels[0], channels[1] // (size(groups) or 1), kernel_size, channels[1] if bias else None
    )
    settings = kernel_size, stride, padding, output_padding, dilation
    return Layer(lambda input: _spread(count, input, channels, *settings), weights, is_strict=True)


def _convolution_function(
    count: int, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: Any = 1,
) -> Tensor:  # fmt: skip
    kernels = with_rank(weight, count + 2)
    channels = kernels.shape[1] * size(groups), kernels.shape[0]
    need_dtype(tensor(input), kernels.dtype, "its weights are", kernels)
    return _convolve(count, input, channels, kernels.shape[2:], stride, padding, dilation)


def _transposed_function(
    count: int, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    groups: Any = 1, dilation: Any = 1,
) -> Tensor:  # fmt: skip
    kernels = with_rank(weight, count + 2)
    channels = kernels.shape[0], kernels.shape[1] * size(groups)
    return _spread(count, input, channels, kernels.shape[2:], stride, padding, output_padding, dilation)


def _max_pool(
    count: int, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: Any = False, return_indices: Any = False,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    x, stride = _maps(input, count), kernel_size if stride in (None, (), []) else stride
    result = _with_maps(
        x, count, None, _slid(x, count, kernel_size, stride, padding, dilation, rounds_up=flag(ceil_mode))
    )
    return (result, result.typed("int64")) if flag(return_indices) else result


def _max_pool_layer(
    count: int, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1, return_indices: Any = False,
    ceil_mode: Any = False,
) -> Layer:  # fmt: skip
    return Layer(
        lambda input: _max_pool(count, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    )


def _average_pool(
    count: int, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: Any = False, *_: Any,
    **__: Any,
) -> Any:  # fmt: skip
    return _max_pool(count, input, kernel_size, stride, padding, 1, ceil_mode)


def _norm_pool(
    count: int, input: Any, norm_type: Any, kernel_size: Any, stride: Any = None, ceil_mode: Any = False
) -> Any:
    return _max_pool(count, input, kernel_size, stride, 0, 1, ceil_mode)


def _adaptive_pool(count: int, input: Any, output_size: Any, return_indices: Any = False) -> Any:
    x = _maps(input, count)
    is_kept = [each is None for each in output_size] if isinstance(output_size, tuple | list) else [False]
    wanted = zip(x.shape[-count:], per_axis(output_size, count), is_kept * count, strict=False)
    result = _with_maps(x, count, None, (old if keeps else new or fresh() for old, new, keeps in wanted))
    return (result, result.typed("int64")) if flag(return_indices) else result


def _unpool(count: int, input: Any, indices: Any, *settings: Any, output_size: Any = None) -> Tensor:
    (kernel, stride, padding), x = (*settings, *(None, 0)[len(settings) - 1 :])[:3], _maps(input, count)
    if output_size is not None:
        return _with_maps(x, count, None, iter(sizes([output_size])[-count:]))
    return _spread(count, x, (x.shape[-count - 1],) * 2, kernel, stride or kernel, padding, 0, 1)


def _unpool_layer(count: int, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Layer:
    settings = kernel_size, stride, padding
    return Layer(
        lambda input, indices, output_size=None: _unpool(count, input, indices, *settings, output_size=output_size)
    )


def _as_layer(function: Any) -> Any:
    """For a layer whose constructor takes what its function takes after the input."""
    return lambda *given, **named: Layer(lambda input: function(input, *given, **named))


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
        x = _maps(x, ranks[0] - 2) if x.is_open and len(ranks) == 1 else x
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
        x = _maps(input, count)
        if affine is True:
            _need_channels(x, count, size(num_features), Setting(0, "num_features", ""))
        return _with_maps(x, count, None, iter(x.shape[-count:]))

    return Layer(run, _scaling((size(num_features),), affine, bias))


for _count in (1, 2, 3):
    _d = f"{_count}d"
    layer(f"Conv{_d}")(partial(_convolution, _count))
    layer(f"ConvTranspose{_d}")(partial(_transposed, _count))
    layer(f"LazyConv{_d}")(lambda *given, count=_count, **named: _convolution(count, fresh(), *given, **named))
    layer(f"LazyConvTranspose{_d}")(lambda *given, count=_count, **named: _transposed(count, fresh(), *given, **named))
    declare(f"conv{_d}", "torch", "torch.nn.functional")(partial(_convolution_function, _count))
    declare(f"conv_transpose{_d}", "torch", "torch.nn.functional")(partial(_transposed_function, _count))
    functional(f"max_pool{_d}")(partial(_max_pool, _count))
    layer(f"MaxPool{_d}")(partial(_max_pool_layer, _count))
    layer(f"MaxUnpool{_d}")(partial(_unpool_layer, _count))
    layer(f"AvgPool{_d}")(_as_layer(functional(f"avg_pool{_d}")(partial(_average_pool, _count))))
    layer(f"LPPool{_d}")(_as_layer(functional(f"lp_pool{_d}")(partial(_norm_pool, _count))))
    _adaptive = functional(f"adaptive_avg_pool{_d} adaptive_max_pool{_d}")(partial(_adaptive_pool, _count))
    layer(f"AdaptiveAvgPool{_d} AdaptiveMaxPool{_d}")(_as_layer(_adaptive))
    layer(f"BatchNorm{_d}")(partial(_batch_norm, (2, 3) if _count == 1 else (_count + 2,)))
    layer(f"InstanceNorm{_d}")(partial(_instance_norm, _count))
layer("SyncBatchNorm")(partial(_batch_norm, (2, 3, 4, 5)))


@layer("GroupNorm")
def _group_norm(
    num_groups: Any, num_channels: Any, eps: Any = 0, affine: Any = True, *_: Any, bias: Any = True, **__: Any
) -> Layer:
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


@functional("interpolate upsample")
def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: Any = "nearest", *_: Any, **__: Any
) -> Tensor:
    x = tensor(input)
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


layer("Upsample UpsamplingNearest2d UpsamplingBilinear2d")(_as_layer(_interpolate))


@declare("pixel_shuffle", "torch", "torch.nn.functional")
def _pixel_shuffle(input: Any, upscale_factor: Any) -> Tensor:
    x, factor = tensor(input), size(upscale_factor) or 1
    if len(x.shape) < 3:
        raise UnsureError
    return x.shaped((*x.shape[:-3], x.shape[-3] // (factor * factor), x.shape[-2] * factor, x.shape[-1] * factor))


@declare("pixel_unshuffle", "torch", "torch.nn.functional")
def _pixel_unshuffle(input: Any, downscale_factor: Any) -> Tensor:
    x, factor = tensor(input), size(downscale_factor) or 1
    if len(x.shape) < 3:
        raise UnsureError
    return x.shaped((*x.shape[:-3], x.shape[-3] * factor * factor, x.shape[-2] // factor, x.shape[-1] // factor))


@functional("unfold")
def _unfold(input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Tensor:
    x, window = _maps(closed(input), 2), product(each or fresh() for each in per_axis(kernel_size, 2))
    return x.shaped((*x.shape[:-3], x.shape[-3] * window, product(_slid(x, 2, kernel_size, stride, padding, dilation))))


@functional("fold")
def _fold(input: Any, output_size: Any, kernel_size: Any, *_: Any, **__: Any) -> Tensor:
    x, window = _maps(input, 1), product(each or fresh() for each in per_axis(kernel_size, 2))
    return x.shaped((*x.shape[:-2], x.shape[-2] // window, *(each or fresh() for each in per_axis(output_size, 2))))


@functional("grid_sample")
def _grid_sample(input: Any, grid: Any, *_: Any, **__: Any) -> Tensor:
    points = closed(grid)
    x = with_rank(input, len(points.shape))
    return x.shaped((*x.shape[:2], *points.shape[1:-1]))


for _name, _function in {"PixelShuffle": _pixel_shuffle, "PixelUnshuffle": _pixel_unshuffle}.items():
    layer(_name)(_as_layer(_function))
layer("Unfold")(_as_layer(_unfold))
layer("Fold")(_as_layer(_fold))


def _fractional_pool(
    count: int, kernel_size: Any, output_size: Any = None, *_: Any, return_indices: Any = False, **__: Any
) -> Layer:
    return Layer(lambda input: _adaptive_pool(count, input, output_size or Some.NUMBER, return_indices))


for _count in (2, 3):
    layer(f"FractionalMaxPool{_count}d")(partial(_fractional_pool, _count))
