"""Operations that work on each element: arithmetic, comparisons, activations and casts."""

from __future__ import annotations

from typing import Any

from torchwise.spec.shapes.abstract import Dtype, Layer, Meaning, Ranked, Some, Tensor, Unknown
from torchwise.spec.shapes.declaring import (
    axis,
    broadcast,
    declare,
    functional,
    layer,
    method,
    need_float,
    need_mask,
    need_same,
    op,
    tensor,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.promotion import AUTOCAST_HALF, CASTS, chosen, floated, is_float, is_whole, promoted, real
from torchwise.spec.shapes.sizes import Role, role_of, usual
from torchwise.spec.topics import Topic, suggests

_LARGEST_HALF = 65520


@op("clone detach")
@method("contiguous cpu cuda xpu pin_memory requires_grad_ share_memory_ detach_")
def itself(input: Any, *_: Any, **__: Any) -> Tensor:
    x = tensor(input)
    result = x.cast(x.dtype)
    result.batch_axis = x.batch_axis
    return result


@op("sign sgn ceil floor round trunc fix frac relu nan_to_num conj positive roll flip fliplr flipud")
@op("bernoulli poisson dropout hardshrink renorm index_add index_copy index_fill index_put")
@functional("relu relu6 hardtanh hardshrink softshrink threshold rrelu prelu dropout dropout1d dropout2d dropout3d")
@functional("alpha_dropout feature_alpha_dropout batch_norm instance_norm group_norm")
@functional("layer_norm rms_norm gumbel_softmax channel_shuffle")
def keeping(input: Any, *_: Any, **__: Any) -> Tensor:
    return (x := tensor(input)).typed(x.dtype)


@functional("leaky_relu elu selu celu gelu silu mish softplus hardswish hardsigmoid logsigmoid normalize")
def _of_floats(input: Any, *_: Any, **__: Any) -> Tensor:
    need_float(tensor(input))
    return keeping(input)


@layer("LeakyReLU ELU SELU CELU GELU SiLU Mish Softplus Hardswish Hardsigmoid LogSigmoid")
def _layer_of_floats(*_: Any, **__: Any) -> Layer:
    return Layer(lambda input: _of_floats(input) if isinstance(input, Tensor) else Unknown())


@layer("Dropout Dropout1d Dropout2d Dropout3d AlphaDropout FeatureAlphaDropout")
def _dropout(p: Any = 0.5, inplace: Any = False) -> Layer:
    if isinstance(p, int | float) and not 0 <= p <= 1:
        raise MisfitError(Flaw.CALL, f"needs a probability between 0 and 1, but gets {p}")
    return _keeping_layer()


@layer("Identity ReLU ReLU6 Hardtanh Hardshrink Softshrink Tanhshrink Threshold RReLU")
@layer("LocalResponseNorm CrossMapLRN2d ChannelShuffle Softmax2d")
@layer("LazyBatchNorm1d LazyBatchNorm2d LazyBatchNorm3d LazyInstanceNorm1d LazyInstanceNorm2d LazyInstanceNorm3d")
def _keeping_layer(*_: Any, **__: Any) -> Layer:
    return Layer(lambda input: keeping(input) if isinstance(input, Tensor) else Unknown())


@layer("PReLU")
def _prelu(num_parameters: Any = 1, *_: Any, **__: Any) -> Layer:
    return Layer(keeping, {"weight": (num_parameters,)} if isinstance(num_parameters, int) else {})


@op("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf")
@op("arcsin arccos arctan erfc erfinv sigmoid logit reciprocal lgamma digamma sinc deg2rad rad2deg i0")
@functional("sigmoid tanh softsign tanhshrink local_response_norm")
def floating(input: Any, *_: Any, **__: Any) -> Tensor:
    return (x := tensor(input)).typed(floated(x))


@layer("Sigmoid Tanh Softsign")
def _floating_layer() -> Layer:
    return Layer(floating)


@op("abs absolute real imag")
def magnitude(input: Any) -> Tensor:
    return (x := tensor(input)).typed(real(x.dtype))


@op("angle")
def _angle(input: Any) -> Tensor:
    return (x := tensor(input)).typed(real(floated(x)))


@op("square")
def _square(input: Any) -> Tensor:
    return arithmetic(input, 2)


@op("isnan isinf isfinite isneginf isposinf signbit isreal")
def predicate(input: Any) -> Tensor:
    return tensor(input).typed("bool")


@op("add mul multiply floor_divide remainder fmod maximum minimum fmax fmin")
@op("gcd lcm heaviside hypot logaddexp")
def arithmetic(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    return broadcast(input, other).typed(promoted([input, other]))


@op("sub subtract rsub")
def _difference(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    _need_signed(input, other)
    return arithmetic(input, other)


@op("neg negative")
def _negative(input: Any) -> Tensor:
    _need_signed(input)
    return keeping(input)


def _need_signed(*operands: Any) -> None:
    for x in operands:
        if isinstance(x, Tensor) and x.dtype == "bool" and not x.is_array:
            raise MisfitError(Flaw.DTYPE, "uses `-` on a bool tensor; cast it, or invert it with `~`", x)


@op("bitwise_and bitwise_or bitwise_xor")
def _bitwise(input: Any, other: Any) -> Tensor:
    _need_bits(input, other)
    return arithmetic(input, other)


def _need_bits(*operands: Any) -> None:
    for x in operands:
        if isinstance(x, Tensor) and is_float(x.dtype) and not x.is_array:
            raise MisfitError(Flaw.DTYPE, "needs bools or integers, but gets floats", x)


def need_in_place(x: Tensor, result: Tensor) -> None:
    """What an operation writes into `x` can neither grow it nor be of a wider kind."""
    if x.is_array:
        return
    if (is_whole(x.dtype) and is_float(result.dtype)) or (x.dtype == "bool" != result.dtype and is_whole(result.dtype)):
        kind = "floats" if is_float(result.dtype) else "integers"
        raise MisfitError(Flaw.DTYPE, f"writes {kind} into a tensor of {x.dtype}", x)
    need_to_fill(x, result)


def need_to_fill(x: Tensor, given: Tensor) -> None:
    def text() -> str:
        return f"writes shape {given.text} into shape {x.text}"

    if not x.is_open and len(given.shape) > len(x.shape):
        raise MisfitError(Flaw.SHAPE, text(), x)
    for new, room in zip(reversed(given.shape), reversed(x.shape), strict=False):
        if usual(new) not in (None, 1):
            need_same(new, room, text, x)


@op("pow")
def _power(input: Any, exponent: Any) -> Tensor:
    return arithmetic(input, exponent)


@op("div divide true_divide atan2 arctan2 xlogy copysign")
def division(input: Any, other: Any, *, rounding_mode: Any = None) -> Tensor:
    result = arithmetic(input, other)
    if rounding_mode is not None:
        return result if isinstance(rounding_mode, str) else result.typed(None)
    if other is Some.NUMBER and isinstance(input, Tensor):
        return floating(input)
    return floating(result)


@op("eq ne lt le gt ge less greater not_equal less_equal greater_equal isclose logical_and logical_or logical_xor")
def comparison(input: Any, other: Any, **_: Any) -> Tensor:
    return broadcast(input, other).typed("bool")


@op("logical_not")
def _negation(input: Any) -> Tensor:
    return inverse(tensor(input).cast("bool"))


@op("bitwise_not")
def inverse(input: Any) -> Tensor:
    _need_bits(input)
    result = keeping(x := tensor(input))
    result.meaning = x.meaning and x.meaning.opposite
    return result


@op("clamp clip")
def _clamp(input: Any, min: Any = None, max: Any = None) -> Tensor:
    operands = [input, *(each for each in (min, max) if each is not None)]
    return broadcast(*operands).typed(promoted(operands))


@op("clamp_min clamp_max")
def _clamp_one_side(input: Any, bound: Any = None, **named: Any) -> Tensor:
    return _clamp(input, bound, **named) if not named else _clamp(input, **named)


@op("lerp addcmul addcdiv")
def _of_three(input: Any, second: Any, third: Any, *, value: Any = 1) -> Tensor:
    return broadcast(input, second, third).typed(promoted([input, second, third]))


@declare("where", "torch")
def where(condition: Any, input: Any, other: Any) -> Tensor:
    need_mask(condition, ("bool", "uint8"))
    numbers = {type(each) is float for each in (input, other) if isinstance(each, int | float)}
    of_numbers = None if len(numbers) != 1 or isinstance(input, bool) else "float32" if True in numbers else "int64"
    are_numbers = all(isinstance(each, int | float) for each in (input, other))
    return broadcast(condition, input, other).typed(of_numbers if are_numbers else promoted([input, other]))


@op("masked_fill")
def _masked_fill(input: Any, mask: Any, value: Any) -> Tensor:
    x = tensor(input)
    need_mask(mask)
    result = broadcast(x, mask).typed(x.dtype)
    need_room(x, value, Setting(1, "value", ""))
    return result


@op("fill")
def _fill(input: Any, value: Any) -> Tensor:
    need_room(tensor(input), value, Setting(0, "value", ""))
    return keeping(input)


def need_room(x: Tensor, value: Any, setting: Setting | None = None) -> None:
    is_too_large = isinstance(value, int | float) and _LARGEST_HALF <= abs(value) < float("inf")
    if is_too_large and x.dtype in ("float16", AUTOCAST_HALF):
        text = f"puts {value:g} into {x.dtype}, which ends at 65504"
        end = setting and setting._replace(text="min" if value < 0 else "max")
        raise MisfitError(Flaw.OVERFLOW, text, x, is_presumed=x.dtype == AUTOCAST_HALF, setting=end)


@op("tril")
def _lower_triangle(input: Any, diagonal: Any = 0) -> Tensor:
    return _triangle(input, Meaning.KEEP if diagonal == 0 else None)


@op("triu")
def _upper_triangle(input: Any, diagonal: Any = 0) -> Tensor:
    return _triangle(input, Meaning.IGNORE if diagonal == 1 else None)


def _triangle(input: Any, meaning: Meaning | None) -> Tensor:
    """A triangle of ones marks the past, or the future."""
    result = keeping(input)
    result.meaning = meaning if tensor(input).top == 1 else None
    return result


@op("softmax log_softmax")
@functional("softmax log_softmax softmin")
def _softmax(input: Any, dim: Any = None, *_: Any, dtype: Any = None, **__: Any) -> Tensor:
    x = tensor(input)
    if dtype is None:
        need_float(x)
    if isinstance(dim, int) and x.shape and (not x.is_open or -len(x.shape) <= dim < 0):
        need_alternatives(x, axis(x, dim), "every result is the same", Setting(1, "dim", "-1"))
    return x.typed(chosen(dtype, x.dtype))


@layer("Softmax LogSoftmax Softmin")
def _softmax_layer(dim: Any = None) -> Layer:
    def run(input: Any) -> Tensor:
        try:
            return _softmax(input, dim)
        except MisfitError as fault:
            fault.setting = fault.setting and fault.setting._replace(position=0)
            raise

    return Layer(run)


def need_alternatives(x: Tensor, at: int, damage: str, setting: Setting | None) -> None:
    """A choice among a layer's scores must run over those scores."""
    size, last = x.shape[at], x.shape[-1]
    if size == 1 and role_of(size) is Role.FEATURES and at == len(x.shape) - 1:
        raise MisfitError(Flaw.OVER_BATCH, f"runs over the single score of {x.text}, so {damage}", x)
    if x.rank == 2 and at == 0 and role_of(last) is Role.FEATURES and last != 1:
        if size == 1:
            raise MisfitError(Flaw.OVER_BATCH, f"runs over the one row of {x.text}, so {damage}", x, setting=setting)
        if role_of(size) is Role.BATCH and setting:
            text = f"runs over the batch of {x.text}, so each sample's result depends on the others"
            raise MisfitError(Flaw.OVER_BATCH, text, x, setting=setting)


@op("cumsum cumprod")
def _running_total(input: Any, dim: Any = -1, *, dtype: Any = None) -> Tensor:
    x = tensor(input)
    return x.typed(chosen(dtype, "int64" if is_whole(x.dtype) else x.dtype))


@op("sort cummax cummin")
def _sorted(input: Any, *_: Any, **__: Any) -> Ranked:
    return Ranked((keeping(input), tensor(input).typed("int64")))


@op("argsort bucketize")
def _positions(input: Any, *_: Any, out_int32: Any = False, **__: Any) -> Tensor:
    return tensor(input).typed("int64" if out_int32 is False else None)


for _name, _dtype in CASTS.items():
    method(_name)(lambda input, dtype=_dtype, **_: tensor(input).cast(dtype))


@method("to")
def _to(input: Any, *targets: Any, dtype: Any = None, **_: Any) -> Tensor:
    x = tensor(input)
    result = x.cast(chosen(dtype, dtype_after(x.dtype, targets)))
    if ("mps" in targets or Some.MPS in targets) and result.dtype == "float64":
        raise MisfitError(Flaw.DTYPE, "moves float64 to `mps`, which has no such dtype", x, conversion=".float()")
    return result


def dtype_after(dtype: str | None, targets: tuple[Any, ...]) -> str | None:
    """For the positional arguments of `.to()`."""
    for each in targets:
        if isinstance(each, Dtype | Tensor):
            return each.name if isinstance(each, Dtype) else each.dtype
        if isinstance(each, Unknown) and not suggests(each.label, Topic.DEVICE):
            return None
    return dtype


@method("type")
def _type(input: Any, dtype: Any, **_: Any) -> Tensor:
    return tensor(input).cast(chosen(dtype, None))


@method("type_as")
def _type_as(input: Any, other: Any) -> Tensor:
    return tensor(input).cast(tensor(other).dtype)


@method("numpy")
def _numpy(input: Any, **_: Any) -> Tensor:
    x = tensor(input)
    if x.dtype == "bfloat16":
        raise MisfitError(Flaw.DTYPE, "gets bfloat16, which NumPy does not have", x, conversion=".float()")
    result = x.cast(x.dtype)
    result.is_array = True
    return result


@declare("complex polar", "torch")
def _complex(first: Any, second: Any) -> Tensor:
    if (x := tensor(first)).dtype not in ("float32", "float64"):
        raise UnsureError
    return broadcast(x, second).typed("complex64" if x.dtype == "float32" else "complex128")
