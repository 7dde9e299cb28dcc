"""Reductions, and what a tensor says about itself."""

from __future__ import annotations

from typing import Any

from torchwise.spec.shapes.abstract import Dtype, Layer, Many, Ranked, Some, Tensor, Unknown
from torchwise.spec.shapes.arranging import reverse, transpose
from torchwise.spec.shapes.declaring import (
    axes,
    axis,
    broadcast,
    closed,
    declare,
    flag,
    functional,
    integer,
    layer,
    method,
    need_float,
    need_shape,
    op,
    replaced,
    size,
    tensor,
    tensors,
    unshaped,
)
from torchwise.spec.shapes.elementwise import arithmetic, keeping, magnitude, need_alternatives
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.promotion import VAGUE, chosen, floated, is_float, is_whole, real
from torchwise.spec.shapes.sizes import Size, fresh, product, usual


def reduced(x: Tensor, dim: Any, keepdim: Any) -> Tensor:
    if dim is None or dim == () or dim == []:
        return x.shaped([1] * len(closed(x).shape)) if flag(keepdim) else x.shaped((), is_open=False)
    try:
        gone = axes(x, dim)
    except UnsureError:
        return unshaped(x)
    return x.shaped(1 if at in gone else each for at, each in enumerate(x.shape) if flag(keepdim) or at not in gone)


@op("sum nansum prod")
def total(input: Any, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Tensor:
    x = tensor(input)
    widened = None if x.is_array and x.dtype == "uint8" else "int64"
    return reduced(x, dim, keepdim).typed(chosen(dtype, widened if is_whole(x.dtype) else x.dtype))


@op("mean nanmean")
def mean(input: Any, dim: Any = None, keepdim: Any = False, *, dtype: Any = None) -> Tensor:
    x = tensor(input)
    if dtype is None:
        need_float(x)
    return reduced(x, dim, keepdim).typed(chosen(dtype, "float64" if is_whole(x.dtype) else x.dtype))


@op("std var")
def _spread(input: Any, dim: Any = None, unbiased: Any = True, keepdim: Any = False, **_: Any) -> Tensor:
    return magnitude(mean(input, None if isinstance(dim, bool) else dim, keepdim))


op("std_mean var_mean")(lambda *given, **named: (_spread(*given, **named), _spread(*given, **named).typed(None)))


@op("amax amin")
def extreme(input: Any, dim: Any = None, keepdim: Any = False) -> Tensor:
    return reduced(tensor(input), dim, keepdim)


@op("logsumexp")
def _logsumexp(input: Any, dim: Any, keepdim: Any = False) -> Tensor:
    return extreme(input, dim, keepdim).typed(floated(tensor(input)))


@op("all any")
def truth(input: Any, dim: Any = None, keepdim: Any = False) -> Tensor:
    x = tensor(input)
    if dim == ():
        raise UnsureError
    return extreme(x, dim, keepdim).typed(x.dtype if x.dtype in (None, "uint8") and not x.is_array else "bool")


@op("count_nonzero")
def _count(input: Any, dim: Any = None) -> Tensor:
    return extreme(input, dim).typed("int64")


@op("argmax argmin")
def position(input: Any, dim: Any = None, keepdim: Any = False) -> Tensor:
    x = tensor(input)
    if x.dtype == "bool" and not x.is_array:
        raise MisfitError(Flaw.DTYPE, "needs numbers, but gets bool", x, conversion=".int()")
    result = extreme(x, dim, keepdim).typed("int64")
    if isinstance(dim, int) and len(x.shape) > 1 and not (x.is_open and dim >= 0):
        need_alternatives(x, axis(x, dim), "it is always 0", Setting(1, "dim", "-1"))
    return result


@op("max min")
def _best(input: Any, dim: Any = None, keepdim: Any = False, *, other: Any = None) -> Tensor | Ranked:
    x = tensor(input)
    if isinstance(dim, Tensor) or other is not None:
        return arithmetic(x, dim if other is None else other)
    result = _middle(x, dim, keepdim)
    if isinstance(dim, int) and x.rank == 2:
        need_alternatives(x, axis(x, dim), "its index is always 0", None)
    return result


@op("median nanmedian")
def _middle(input: Any, dim: Any = None, keepdim: Any = False) -> Tensor | Ranked:
    values = extreme(input, dim if dim is None else integer(dim), keepdim)
    return values if dim is None else Ranked((values, values.typed("int64")))


op("mode")(lambda input, dim=-1, keepdim=False: _middle(input, dim, keepdim))
op("kthvalue")(lambda input, k, dim=-1, keepdim=False: _middle(input, dim, keepdim))


@op("topk")
def _topk(input: Any, k: Any, dim: Any = -1, *_: Any, **__: Any) -> Ranked:
    at = axis(x := tensor(input), dim)
    if isinstance(gap := size(k) - x.shape[at], int) and gap > 0:
        raise MisfitError(Flaw.SHAPE, f"asks for {size(k)} of the {x.shape[at]} in shape {x.text}", x)
    values = x.shaped(replaced(x, at, size(k)))
    return Ranked((values, values.typed("int64")))


@op("norm")
@declare("norm vector_norm", "torch.linalg")
def _norm(input: Any, p: Any = 2, dim: Any = None, keepdim: Any = False, *, dtype: Any = None, ord: Any = 2) -> Tensor:
    need_float(tensor(input))
    return extreme(input, dim, keepdim).typed(real(chosen(dtype, tensor(input).dtype)))


@functional("cosine_similarity")
@declare("cosine_similarity", "torch")
def _cosine_similarity(x1: Any, x2: Any, dim: Any = 1, eps: Any = 0) -> Tensor:
    need_float(both := arithmetic(x1, x2))
    return reduced(both, dim, keepdim=False)


@functional("pairwise_distance")
def _pairwise_distance(x1: Any, x2: Any, p: Any = 2, eps: Any = 0, keepdim: Any = False) -> Tensor:
    return reduced(broadcast(x1, x2), -1, keepdim).typed(floated(arithmetic(x1, x2)))


layer("CosineSimilarity")(lambda dim=1, eps=0: Layer(lambda x1, x2: _cosine_similarity(x1, x2, dim)))
layer("PairwiseDistance")(lambda *given, **named: Layer(lambda x1, x2: _pairwise_distance(x1, x2, *given, **named)))


@functional("glu")
def _glu(input: Any, dim: Any = -1) -> Tensor:
    at = axis(x := tensor(input), dim)
    return x.shaped(replaced(x, at, x.shape[at] // 2))


layer("GLU")(lambda dim=-1: Layer(lambda input: _glu(input, dim)))


@method("size")
def shape_of(input: Any, dim: Any = None) -> Any:
    x = tensor(input)
    if dim is not None:
        return (
            fresh()
            if not isinstance(dim, int) or (x.is_open and not -len(x.shape) <= dim < 0)
            else x.shape[axis(x, dim)]
        )
    if not x.is_open:
        return x.shape
    unknown = Unknown()
    unknown.members.update(enumerate(x.shape, -len(x.shape)))
    return unknown


@method("dim ndimension")
def _rank(input: Any) -> Size:
    return fresh() if (rank := tensor(input).rank) is None else rank


@op("numel nelement")
def _numel(input: Any) -> Size:
    return fresh() if (x := tensor(input)).is_open else product(x.shape)


@method("item")
def item(input: Any) -> Any:
    need_one_element(x := tensor(input), Flaw.ITEM)
    return fresh() if x.dtype in ("int64", "int32") else Some.NUMBER


@method("backward")
def _backward(input: Any, gradient: Any = None, **_: Any) -> None:
    if gradient is None:
        need_one_element(tensor(input), Flaw.BACKWARD)
    elif isinstance(gradient, Tensor):
        need_shape(gradient, closed(input).shape, "a gradient", input)


@declare("grad", "torch.autograd")
def _gradients(outputs: Any, inputs: Any, grad_outputs: Any = None, *_: Any, **options: Any) -> tuple[Tensor, ...]:
    for each in (outputs if isinstance(outputs, tuple | list) else [outputs]) if grad_outputs is None else ():
        need_one_element(tensor(each), Flaw.SHAPE)
    if (
        isinstance(outputs, Tensor)
        and isinstance(grad_outputs, Tensor)
        and "is_grads_batched" not in options
        and not outputs.is_open
    ):
        need_shape(grad_outputs, outputs.shape, "a gradient", outputs)
    if options.keys() & {"allow_unused", "is_grads_batched"} or len(_) > 2:
        raise UnsureError
    return tuple(map(keeping, [inputs] if isinstance(inputs, Tensor) else tensors(inputs)))


def need_one_element(x: Tensor, flaw: Flaw) -> None:
    if any((usual(each) or 1) > 1 for each in x.shape):
        is_presumed = not any(isinstance(each, int) and each > 1 for each in x.shape)
        raise MisfitError(flaw, f"needs exactly one element, but gets shape {x.text}", x, is_presumed=is_presumed)


@method("tolist")
def tolist(input: Any) -> Any:
    x = closed(input)
    found: Any = fresh() if x.dtype in ("int64", "int32") else Some.NUMBER
    for each in reversed(x.shape):
        found = Many(found, each)
    return found


def attribute(x: Tensor, name: str) -> Any:
    """Raises `UnsureError` for a method."""
    if name in ("shape", "ndim") or (name == "size" and x.is_array):
        return {"shape": shape_of, "ndim": _rank, "size": _numel}[name](x)
    if name == "dtype":
        return Dtype(x.dtype) if x.dtype and x.dtype not in VAGUE else Unknown()
    if name in ("data", "grad") and not x.is_array:
        return x.cast(x.dtype) if name == "data" else keeping(x)
    if name in ("T", "mT", "real", "imag"):
        return reverse(x) if name == "T" else transpose(x, -2, -1) if name == "mT" else magnitude(x)
    if name == "device":
        return Some.DEVICE
    raise UnsureError


@op("is_floating_point")
def _is_floating_point(input: Any) -> bool:
    if (dtype := tensor(input).dtype) is None:
        raise UnsureError
    return is_float(dtype)
