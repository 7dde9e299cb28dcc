"""Convolutions and pooling: the layers that read channels before positions."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Some, Tensor
from torchwise.spec.shapes.declaring import (
    declare,
    flag,
    functional,
    layer,
    need_dtype,
    need_multiple,
    need_rank,
    per_axis,
    size,
    sizes,
    tensor,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting
from torchwise.spec.shapes.products import need_features, with_rank
from torchwise.spec.shapes.sizes import Role, Size, fresh


def maps(given: Any, count: int) -> Tensor:
    """Channels and `count` axes of positions, with or without a batch. An unknown image is presumed to have one."""
    need_rank(x := tensor(given), count + 1, count + 2)
    if not x.is_open:
        return x
    named = [fresh("batch", Role.BATCH), fresh("C"), *map(fresh, "L" if count == 1 else "DHW"[-count:])]
    is_open = count == 1 and len(x.shape) < 3
    result = x.shaped((*named[is_open : len(named) - len(x.shape)], *x.shape), is_open=is_open)
    result.is_presumed = not is_open
    return result


def with_maps(x: Tensor, count: int, channels: Size | None, positions: Iterator[Size]) -> Tensor:
    shape = (*x.shape[: -count - 1], x.shape[-count - 1] if channels is None else channels, *positions)
    if any(isinstance(each, int) and each < 1 for each in shape[-count:]):
        raise MisfitError(Flaw.SHAPE, f"has a window that is larger than what is left of its input, {x.text}", x)
    result = x.shaped(shape)
    result.is_presumed = x.is_presumed
    return result


def slid(x: Tensor, count: int, *settings: Any, rounds_up: bool = False) -> Iterator[Size]:
    """`settings` are the kernel, stride, padding and dilation."""
    if isinstance(window := settings[0], tuple | list) and len(window) not in (1, count):
        raise MisfitError(Flaw.SHAPE, f"slides along {count} of the dimensions, but its window has {len(window)}", x)
    for old, kernel, stride, padding, dilation in zip(
        x.shape[-count:], *(per_axis(each, count) for each in settings), strict=True
    ):
        if kernel is None or not stride or padding is None or dilation is None:
            yield fresh()
            continue
        steps = (old + 2 * padding - dilation * (kernel - 1) - 1 + (stride - 1) * rounds_up) // stride
        overhang = steps * stride - old - padding if rounds_up else -1
        yield steps + (overhang < 0) if isinstance(overhang, int) else fresh()


def need_channels(x: Tensor, count: int, wanted: Size, setting: Setting) -> None:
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
    x, (kernel, stride, padding, dilation) = maps(input, count), settings
    need_channels(x, count, channels[0], Setting(0, "in_channels", ""))
    positions = slid(x, count, kernel, stride, 0 if padding == "valid" else padding, dilation)
    return with_maps(x, count, channels[1], iter(x.shape[-count:]) if padding == "same" else positions)


def _spread(count: int, input: Any, channels: tuple[Size, Size], *settings: Any) -> Tensor:
    x = maps(input, count)
    need_channels(x, count, channels[0], Setting(0, "in_channels", ""))

    def grown(old: Any, kernel: Any, stride: Any, padding: Any, extra: Any, dilation: Any) -> Size:
        if None in (kernel, stride, padding, extra, dilation):
            return fresh()
        return size((old - 1) * stride - 2 * padding + dilation * (kernel - 1) + extra + 1)

    return with_maps(x, count, channels[1], map(grown, x.shape[-count:], *(per_axis(each, count) for each in settings)))


def _kernels(count: int, first: Size, second: Size, kernel: Any, bias: Size | None) -> dict[str, tuple[Size, ...]]:
    # A window of another rank fails only once the layer is called.
    axes = len(kernel) if isinstance(kernel, tuple | list) and len(kernel) > 1 else count
    shape = (first, second, *(each or fresh() for each in per_axis(kernel, axes)))
    return {"weight": shape} | ({} if bias is None else {"bias": (bias,)})


def _convolution(
    count: int, in_channels: Any, out_channels: Any, kernel_size: Any, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: Any = 1, bias: Any = True, *_: Any, **__: Any,
) -> Layer:  # fmt: skip
    channels = size(in_channels), size(out_channels)
    for each in channels:
        need_multiple(each, groups, "channels", "groups")
    if padding == "same" and any(isinstance(each, int) and each > 1 for each in per_axis(stride, count)):
        raise MisfitError(Flaw.CALL, 'takes `padding="same"` only with a stride of 1')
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
    x, stride = maps(input, count), kernel_size if stride in (None, (), []) else stride
    result = with_maps(
        x, count, None, slid(x, count, kernel_size, stride, padding, dilation, rounds_up=flag(ceil_mode))
    )
    for window, margin in zip(per_axis(kernel_size, count), per_axis(padding, count), strict=True):
        if isinstance(window, int) and isinstance(margin, int) and margin > window // 2:
            raise MisfitError(Flaw.SHAPE, f"pads by {margin}, which is more than half of its window of {window}")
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
    x = maps(input, count)
    is_kept = [each is None for each in output_size] if isinstance(output_size, tuple | list) else [False]
    wanted = zip(x.shape[-count:], per_axis(output_size, count), is_kept * count, strict=False)
    result = with_maps(x, count, None, (old if keeps else new or fresh() for old, new, keeps in wanted))
    return (result, result.typed("int64")) if flag(return_indices) else result


def _unpool(count: int, input: Any, indices: Any, *settings: Any, output_size: Any = None) -> Tensor:
    (kernel, stride, padding), x = (*settings, *(None, 0)[len(settings) - 1 :])[:3], maps(input, count)
    if output_size is not None:
        return with_maps(x, count, None, iter(sizes([output_size])[-count:]))
    return _spread(count, x, (x.shape[-count - 1],) * 2, kernel, stride or kernel, padding, 0, 1)


def _unpool_layer(count: int, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Layer:
    settings = kernel_size, stride, padding
    return Layer(
        lambda input, indices, output_size=None: _unpool(count, input, indices, *settings, output_size=output_size)
    )


def as_layer(function: Any) -> Any:
    """For a layer whose constructor takes what its function takes after the input."""
    return lambda *given, **named: Layer(lambda input: function(input, *given, **named))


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
    layer(f"AvgPool{_d}")(as_layer(functional(f"avg_pool{_d}")(partial(_average_pool, _count))))
    layer(f"LPPool{_d}")(as_layer(functional(f"lp_pool{_d}")(partial(_norm_pool, _count))))
    _adaptive = functional(f"adaptive_avg_pool{_d} adaptive_max_pool{_d}")(partial(_adaptive_pool, _count))
    layer(f"AdaptiveAvgPool{_d} AdaptiveMaxPool{_d}")(as_layer(_adaptive))


def _fractional_pool(
    count: int, kernel_size: Any, output_size: Any = None, *_: Any, return_indices: Any = False, **__: Any
) -> Layer:
    return Layer(lambda input: _adaptive_pool(count, input, output_size or Some.NUMBER, return_indices))


for _count in (2, 3):
    layer(f"FractionalMaxPool{_count}d")(partial(_fractional_pool, _count))
