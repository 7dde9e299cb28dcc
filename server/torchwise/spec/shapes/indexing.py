"""Subscripts, and the operations that pick elements."""

from __future__ import annotations

from contextlib import suppress
from itertools import zip_longest
from typing import Any

from torchwise.spec.shapes.abstract import Many, Some, Tensor, Unknown
from torchwise.spec.shapes.declaring import (
    axis,
    broadcast,
    closed,
    flag,
    functional,
    need_below,
    need_dtype,
    need_float,
    need_indices,
    need_mask,
    need_rank,
    need_same,
    need_shape,
    op,
    replaced,
    size,
    tensor,
)
from torchwise.spec.shapes.factories import from_data
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.promotion import is_float
from torchwise.spec.shapes.sizes import Formula, Size, fresh, product, usual

_WHOLE = slice(None, None, None)


def subscript(x: Tensor, index: Any) -> Tensor:
    indices = [_index(each, x) for each in (index if isinstance(index, tuple) else (index,))]
    used = sum(map(_width, indices))
    if x.is_open:
        if indices and indices[0] is ... and used <= len(x.shape):
            result = subscript(x.shaped(x.shape, is_open=False), index)
            return result.shaped(result.shape, is_open=True)
        return x.arranged(()) if all(each is None or each == _WHOLE for each in indices) else x.shaped(())
    if used > len(x.shape):
        if x.is_array and x.dtype is None:  # its items may be strings or lists
            raise UnsureError
        flaw = Flaw.SHAPE if x.shape else Flaw.ZERO_DIM
        raise MisfitError(flaw, f"uses {used} {'index' if used == 1 else 'indices'} on shape {x.text}", x)
    gap = indices.index(...) if ... in indices else len(indices)
    indices[gap : gap + 1] = [_WHOLE] * (len(x.shape) - used)
    _need_time_step(x, indices)
    shape: list[Size] = []
    picked: list[tuple[int, Tensor]] = []
    sizes = list(x.shape)
    # In NumPy, an integer beside an array counts as one.
    has_arrays = x.is_array and any(isinstance(each, Tensor) for each in indices)
    for each in indices:
        taken, sizes = sizes[: _width(each)], sizes[_width(each) :]
        if each is None or isinstance(each, slice):
            shape.append(1 if each is None else _length(each, taken[0]))
        elif isinstance(each, Tensor):
            if _is_mask(each):
                need_shape(each, taken, "a mask", x)
            picked.append((len(shape), Tensor((fresh(),)) if _is_mask(each) else each))
        elif isinstance(each, int) and isinstance(taken[0], int) and not -taken[0] <= each < taken[0]:
            raise MisfitError(Flaw.SHAPE, f"uses index {each} on a size of {taken[0]}, in shape {x.text}", x)
        elif has_arrays:
            picked.append((len(shape), Tensor()))
    if picked:
        at = picked[0][0] if len({place for place, _ in picked}) == 1 else 0
        shape[at:at] = broadcast(*(each for _, each in picked)).shape
    return x.arranged(shape) if all(each is None or each == _WHOLE for each in indices) else x.shaped(shape)


def assign(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`."""
    target = subscript(x, index)
    if isinstance(value, str) or value is Some.TEXT:
        raise MisfitError(Flaw.DTYPE, "is given text, which a tensor cannot hold", x)
    is_foreign = isinstance(value, Tensor) and value.is_array and value.shape and not value.may_be_tensor
    if not x.is_array and (is_foreign or isinstance(value, list | tuple)):
        raise MisfitError(
            Flaw.CALL,
            f"takes a tensor or a number, but is given a {'NumPy array' if is_foreign else type(value).__name__}",
        )
    if not isinstance(value, Tensor) or target.is_open:
        return
    sizes = zip_longest(reversed(value.shape), reversed(target.shape), fillvalue=1)
    for given, room in ((given, room) for given, room in sizes if usual(given) not in (None, 1)):
        need_same(given, room, lambda: f"has shape {target.text}, but is given {value.text}", value, x)


def _index(given: Any, x: Tensor) -> Any:
    parts = (given.start, given.stop, given.step) if isinstance(given, slice) else (given,)
    if not x.is_array and (inexact := [each for each in parts if isinstance(each, float)]):
        raise MisfitError(Flaw.CALL, f"needs integer indices, but gets the float {inexact[0]}")
    if given is None or given is ... or isinstance(given, slice | Formula) or given is Some.NUMBER:
        return given
    if isinstance(given, int) and not isinstance(given, bool):
        return given
    found = from_data(given)
    is_listed = isinstance(given, list | tuple | Many | range)
    if isinstance(given, Tensor) and is_float(found.dtype) and not x.is_array:
        need_indices(found)
    # Without its dtype it may be a mask, and torch reads a list of lists as a tuple.
    if found.is_open or found.dtype is None or is_float(found.dtype) or (is_listed and found.rank != 1):
        raise UnsureError
    if (found.dtype == "uint8" and (x.is_array or found.is_array)) or (_is_mask(found) and not found.shape):
        raise UnsureError
    return found if found.shape else Some.NUMBER


def _is_mask(index: Tensor) -> bool:
    return index.dtype in ("bool", "uint8")


def _width(index: Any) -> int:
    """How many dimensions it uses up."""
    if isinstance(index, Tensor) and _is_mask(index):
        return len(index.shape)
    return 0 if index is None or index is ... else 1


def _length(cut: slice, whole: Size) -> Size:
    start, stop, step = cut.start, cut.stop, cut.step
    if (start, stop) in ((None, None), (0, None)) and step in (None, 1, -1):
        return whole
    if isinstance(whole, int) and all(each is None or isinstance(each, int) for each in (start, stop, step)):
        return len(range(whole)[cut]) if step != 0 else fresh()
    if step is not None or not all(each is None or isinstance(each, int | Formula) for each in (start, stop)):
        return fresh()
    if (start, stop) == (-1, None) or (stop is not None and stop - (start or 0) == 1 and stop != 0):
        return 1
    if (
        isinstance(start, Formula)
        and isinstance(stop, Formula)
        and isinstance(width := stop - start, int)
        and width > 1
    ):
        # A window that slides along is short only at the end.
        return fresh(usual=width) if (usual(whole) or 0) >= width else fresh()
    is_trimmed = isinstance(start or 0, int) and isinstance(stop or 0, int) and (start or 0) >= 0 >= (stop or 0)
    return whole - (start or 0) + (stop or 0) if is_trimmed and stop != 0 else fresh()


def _need_time_step(x: Tensor, indices: list[Any]) -> None:
    """`outputs[:, -1]` is meant to be the last step, and never the last sample."""
    at = x.batch_axis
    if at is None or len(indices) != 3 or x.shape[at] == 1:
        return
    if isinstance(indices[at], int) and indices[at] == -1 and indices[1 - at] == _WHOLE:
        text = f"takes the last sample and not the last step, since the layer reads dimension {at} as the batch"
        raise MisfitError(Flaw.BATCH_FIRST, text, x)


@op("gather")
def _gather(input: Any, dim: Any, index: Any, **_: Any) -> Tensor:
    x, positions = tensor(input), tensor(index)
    need_indices(positions)
    if x.rank and positions.rank and 0 not in positions.shape:
        need_rank(positions, len(x.shape), what="its index")
        at = axis(x, dim)
        for place, (ours, theirs) in enumerate(zip(x.shape, positions.shape, strict=True)):
            if place != at and isinstance(gap := theirs - ours, int) and gap > 0:
                raise MisfitError(
                    Flaw.SHAPE, f"gets an index {positions.text} that is larger than {x.text}", positions, x
                )
        need_below(positions, x.shape[at], "positions")
    return x.shaped(positions.shape, is_open=positions.is_open)


@op("scatter scatter_add scatter_reduce")
def _scatter(input: Any, dim: Any, index: Any, src: Any = None, *_: Any, **__: Any) -> Tensor:
    x = tensor(input)
    if isinstance(src, Tensor) and src.shape:
        need_dtype(src, x.dtype, "the tensor that it writes to has", x)
    with suppress(UnsureError):
        _gather(x, dim, index)
    return x.typed(x.dtype)


@op("index_select")
def _index_select(input: Any, dim: Any, index: Any) -> Tensor:
    x, positions = tensor(input), tensor(index)
    need_indices(positions)
    need_rank(positions, 0, 1, what="its index")
    return x.shaped(replaced(x, axis(x, dim), fresh() if positions.is_open else product(positions.shape)))


@op("take")
def _take(input: Any, index: Any) -> Tensor:
    return tensor(index).typed(tensor(input).dtype)


@op("masked_select")
def _masked_select(input: Any, mask: Any) -> Tensor:
    need_mask(mask)
    return tensor(input).shaped((fresh(),), is_open=False)


@op("nonzero argwhere")
def _nonzero(input: Any, *, as_tuple: Any = False) -> Tensor | tuple[Tensor, ...]:
    x, count = tensor(input), fresh()
    if flag(as_tuple):
        return tuple(Tensor((count,), "int64") for _ in closed(x).shape or [1])
    return Tensor((count, fresh() if x.rank is None else x.rank), "int64")


@op("multinomial")
def _multinomial(input: Any, num_samples: Any, *_: Any, **__: Any) -> Tensor:
    need_rank(x := tensor(input), 1, 2)
    need_float(x)
    return Tensor((*x.shape[:-1], size(num_samples)), "int64", x.is_open)


@functional("one_hot")
def _one_hot(input: Any, num_classes: Any = -1) -> Tensor:
    need_indices(x := tensor(input), ["int64"])
    if isinstance(num_classes, Unknown) or num_classes == -1:
        return x.shaped((*x.shape, fresh())).typed("int64")
    need_below(x, size(num_classes), "classes")
    return x.shaped((*x.shape, size(num_classes))).typed("int64")
