"""Operations that make a tensor from sizes or from data."""

from __future__ import annotations

import math
from typing import Any

from torchwise.spec.shapes.abstract import Many, Record, Some, Tensor, Unknown, anything
from torchwise.spec.shapes.declaring import declare, method, need_dtype, need_float, size, sizes, tensor
from torchwise.spec.shapes.elementwise import need_room
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.promotion import FLOATING, TENSOR_TYPES, chosen, is_float, is_whole
from torchwise.spec.shapes.sizes import Formula, Size, fresh, usual


def made(given: tuple[Any, ...], dtype: str | None) -> Tensor:
    try:
        return Tensor(sizes(given), dtype)
    except UnsureError:
        return anything(dtype)


@declare("zeros empty rand randn", "torch")
def _filled(*shape: Any, size: Any = None, dtype: Any = None, out: Any = None, **_: Any) -> Tensor:
    return made(shape or (size,), chosen(dtype, None if out else "float32"))


@declare("ones", "torch")
def _ones(*shape: Any, **options: Any) -> Tensor:
    result = _filled(*shape, **options)
    result.top = 1
    return result


@method("new_zeros new_ones new_empty")
def _new_filled(input: Any, *shape: Any, size: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    return made(shape or (size,), chosen(dtype, tensor(input).dtype))


@method("new")
def _new(input: Any, *shape: Any, **_: Any) -> Tensor:
    """One argument may be data."""
    dtype = tensor(input).dtype
    return made(shape, dtype) if len(shape) > 1 else anything(dtype)


@declare("full", "torch")
def _full(size: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    result = made((size,), chosen(dtype, from_data(fill_value).dtype))
    need_room(result, fill_value)
    return result


@method("new_full")
def _new_full(input: Any, size: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return made((size,), chosen(dtype, tensor(input).dtype))


@declare("zeros_like ones_like empty_like randint_like full_like", "torch")
def _like(input: Any, *rest: Any, dtype: Any = None, **_: Any) -> Tensor:
    result = (x := tensor(input)).typed(chosen(dtype, x.dtype))
    need_room(result, rest[0] if rest else None)
    return result


@declare("rand_like randn_like", "torch")
def _random_like(input: Any, **options: Any) -> Tensor:
    if "dtype" not in options:
        need_float(tensor(input))
    return _like(input, **options)


@declare(
    "init.xavier_uniform_ init.xavier_normal_ init.kaiming_uniform_ init.kaiming_normal_ init.orthogonal_", "torch.nn"
)
@declare("init.xavier_uniform init.xavier_normal init.kaiming_uniform init.kaiming_normal init.orthogonal", "torch.nn")
def _scaled_by_fan(tensor: Any, *_: Any, **__: Any) -> Any:
    if isinstance(tensor, Tensor):
        if tensor.rank in (0, 1):
            raise MisfitError(Flaw.SHAPE, f"needs at least 2 dimensions, but gets shape {tensor.text}", tensor)
        tensor.top = tensor.meaning = None
    return tensor


@declare("randint", "torch")
def _randint(*given: Any, size: Any = None, high: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    bounds, shape = (given, size) if size is not None or not given else (given[:-1], given[-1])
    result = made((shape,), chosen(dtype, "int64"))
    result.top = highest(bounds[-1] if high is None and bounds else high)
    return result


def highest(end: Any) -> Size | None:
    return size(end) - 1 if isinstance(end, int | Formula | Unknown) else None


@declare("randperm", "torch")
def _randperm(n: Any, *, dtype: Any = None, **_: Any) -> Tensor:
    return Tensor((size(n),), chosen(dtype, "int64"))


@declare("arange", "torch")
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, **_: Any) -> Tensor:
    start, end = (0, start) if end is None else (start, end)
    bounds = start, end, step
    are_whole = all(isinstance(each, int | Formula) for each in bounds)
    default = "int64" if are_whole else "float32" if any(isinstance(each, float) for each in bounds) else None
    count: Size = fresh()
    if step == 1 and all(isinstance(each, int | Formula | Unknown) for each in bounds):
        count = size(end) if start == 0 else size(end) - size(start)
    elif (
        all(isinstance(each, int | float) and math.isfinite(each) for each in bounds)
        and step
        and (are_whole or not is_whole(chosen(dtype, None)))
    ):
        count = math.ceil((end - start) / step)
    if isinstance(count, int) and count < 0:
        raise UnsureError
    return Tensor((count,), chosen(dtype, default), top=end - 1 if are_whole and step == 1 and count != 0 else None)


@declare("linspace logspace", "torch")
def _linspace(start: Any, end: Any, steps: Any, *_: Any, dtype: Any = None, **__: Any) -> Tensor:
    return Tensor((size(steps),), chosen(dtype, "float32"))


@declare("eye", "torch")
def _eye(n: Any, m: Any = None, *, dtype: Any = None, **_: Any) -> Tensor:
    return Tensor((size(n), size(n if m is None else m)), chosen(dtype, "float32"))


@declare("hann_window hamming_window blackman_window bartlett_window", "torch")
def _window(window_length: Any, *_: Any, dtype: Any = None, **__: Any) -> Tensor:
    return Tensor((size(window_length),), chosen(dtype, "float32"))


@declare("normal", "torch")
def _normal(mean: Any, std: Any = 1.0, size: Any = None, *, dtype: Any = None, **_: Any) -> Tensor:
    if size is not None and not isinstance(mean, Tensor):
        return made((size,), chosen(dtype, "float32"))
    if isinstance(mean, Tensor) == isinstance(std, Tensor) or isinstance(mean, Unknown) or isinstance(std, Unknown):
        raise UnsureError
    x = mean if isinstance(mean, Tensor) else std
    return tensor(x).typed(x.dtype)


@declare("from_numpy", "torch")
def _from_numpy(ndarray: Any) -> Tensor:
    if isinstance(ndarray, Tensor) and ndarray.is_surely_tensor:
        raise MisfitError(Flaw.CALL, "needs a NumPy array, but gets a tensor", ndarray)
    return _tensor(ndarray)


@declare("tensor as_tensor asarray", "torch")
def _tensor(data: Any, dtype: Any = None, *_: Any, **__: Any) -> Tensor:
    _need_block(data)
    found = from_data(data)
    result = found.cast(chosen(dtype, found.dtype))
    result.is_array = False
    return result


def _need_block(data: Any) -> None:
    """torch takes the shape from the first items, and reads a tensor there as one number."""
    items = [data.item] if isinstance(data, Many) else data if isinstance(data, tuple | list) else []
    if not items:
        return
    first = items[0]
    if isinstance(first, Tensor) and not first.is_array and any((usual(each) or 1) > 1 for each in first.shape):
        text = f"needs numbers, but gets tensors of shape {first.text}; use `torch.stack`"
        raise MisfitError(
            Flaw.SHAPE, text, first, is_presumed=not any(isinstance(n, int) and n > 1 for n in first.shape)
        )
    _need_block(first)
    lengths = [count for each in items if (count := _length(each)) is not None]
    if _length(first) and (odd := next((each for each in lengths if each != lengths[0]), None)) is not None:
        raise MisfitError(Flaw.SHAPE, f"needs rows of one length, but gets {lengths[0]} and {odd}")


def _length(row: Any) -> int | None:
    if isinstance(row, Tensor):
        return row.shape[0] if row.is_array and row.rank and isinstance(row.shape[0], int) else None
    return len(row) if isinstance(row, tuple | list) else None


@method("new_tensor")
def _new_tensor(input: Any, data: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _tensor(data).cast(chosen(dtype, tensor(input).dtype))


def _legacy(dtype: str, *, is_generic: bool) -> Any:
    def make(*given: Any, size: Any = None, **named: Any) -> Tensor:
        """Integers are sizes, and anything else is data. A tuple may be either."""
        if not given and (size is not None or named.keys() - {"device"}):
            return anything(dtype) if size is None else made((size,), dtype)
        if len(given) == 1 and isinstance(x := given[0], Tensor) and not x.is_array and is_generic:
            return x.cast(x.dtype)
        if len(given) == 1 and not (isinstance(given[0], int | Formula) or given[0] is Some.NUMBER):
            if isinstance(given[0], Tensor):
                need_dtype(given[0], dtype, "takes only")
            is_unclear = isinstance(given[0], tuple) or (isinstance(given[0], Tensor) and not given[0].shape)
            return anything(dtype) if is_unclear else _tensor(given[0]).cast(dtype)
        return made(given or (0,), dtype)

    return make


for _name, _dtype in {"Tensor": "float32", **TENSOR_TYPES}.items():
    declare(_name, "torch", "torch.cuda")(_legacy(_dtype, is_generic=_name == "Tensor"))


@declare("Parameter Buffer", "torch.nn")
def _registered(data: Any, *_: Any, **__: Any) -> Tensor:
    result = (x := tensor(data)).typed(x.dtype)
    result.is_registered = True
    return result


@declare("Variable", "torch.autograd")
def _variable(data: Any, *_: Any, **__: Any) -> Tensor:
    return (x := tensor(data)).cast(x.dtype)


@declare("device", "torch")
def _device(type: Any, *_: Any, **__: Any) -> object:
    return Some.MPS if type in ("mps", Some.MPS) else Some.DEVICE


@declare("Size", "torch")
def _size(given: Any) -> tuple[Size, ...]:
    return sizes([given])


def from_data(data: Any, float_dtype: str = "float32") -> Tensor:
    """What nested lists of numbers, arrays or tensors amount to."""
    if isinstance(data, Tensor):
        return data
    if isinstance(data, Record) and isinstance(data.held, Tensor) and data.kind == "frame":
        return data.held
    if isinstance(data, Record) and data.kind == "image" and isinstance(channels := data.held.shape[0], int):
        return tensor(data.held).shaped((*data.held.shape[1:], *[channels] * (channels > 1)))
    if isinstance(data, int | float | Formula):
        dtype = "bool" if isinstance(data, bool) else float_dtype if isinstance(data, float) else "int64"
        return Tensor((), dtype, top=data if dtype == "int64" and isinstance(data, int) else None)
    if data is Some.NUMBER:
        return Tensor()
    if isinstance(data, range):
        return Tensor((len(data),), "int64")
    if not isinstance(data, tuple | list | Many):
        return anything()
    count = (fresh() if data.length is None else data.length) if isinstance(data, Many) else len(data)
    items = [from_data(each, float_dtype) for each in ([data.item] if isinstance(data, Many) else data)]
    if not items:
        return Tensor((0,), float_dtype)
    first, dtypes, tops = items[0], {each.dtype for each in items}, [each.top for each in items]
    common = first.dtype if len(dtypes) == 1 else float_dtype if dtypes == {"int64", float_dtype} else None
    common = common or (FLOATING if any(map(is_float, dtypes)) else None)
    # torch reads a tensor of one element in a list as a number.
    is_unclear = float_dtype == "float32" and any(each.origin and each.shape and not each.is_array for each in items)
    if is_unclear or any(each.is_open or len(each.shape) != len(first.shape) for each in items):
        return anything(common)
    inner = (each[0] if len(set(each)) == 1 else fresh() for each in zip(*(item.shape for item in items), strict=True))
    known = [each for each in tops if isinstance(each, int)]
    return Tensor((count, *inner), common, top=max(known) if len(known) == len(tops) and is_whole(common) else None)
