"""Operations that give the same values another shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Tensor
from torchwise.spec.shapes.declaring import (
    axes,
    axis,
    broadcast,
    closed,
    declare,
    integer,
    layer,
    method,
    need_rank,
    need_same,
    op,
    replaced,
    size,
    sizes,
    tensor,
    tensors,
    unshaped,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.promotion import real
from torchwise.spec.shapes.sizes import (
    Dim,
    Formula,
    Role,
    Size,
    fresh,
    may_be_short,
    product,
    quotient,
    role_of,
    usual,
)

_COLOURS = (3, 4)
_SMALLEST_IMAGE = 8


@op("reshape")
def reshape(input: Any, *given: Any, shape: Any = None, size: Any = None) -> Tensor:
    x, asked = tensor(input), sizes(given or (shape or size,))
    if asked.count(-1) > 1:
        raise MisfitError(Flaw.SHAPE, "can work out only one size, but gets -1 for several")
    wanted = list(asked)
    if x.is_open:
        return x.arranged((fresh() if each == -1 else each for each in wanted), is_open=False)
    total, rest = product(x.shape), product(each for each in wanted if each != -1)

    def text() -> str:
        return f"cannot arrange the {total} elements of {x.text} as {Tensor(asked).text}"

    if rest == 0:
        raise UnsureError
    _need_any_batch(x, wanted)
    if -1 not in wanted:
        need_same(total, rest, text, x)
    elif (missing := quotient(total, rest)) is not None:
        at = wanted.index(-1)
        wanted[at] = x.shape[0] if at == 0 and x.shape and missing == x.shape[0] else missing
    else:
        ours, theirs = usual(total), usual(rest)
        if ours is not None and theirs and ours % theirs:
            raise MisfitError(Flaw.SHAPE, text(), x, is_presumed=not isinstance(total + rest, int))
        wanted[wanted.index(-1)] = fresh(usual=ours // theirs) if ours and theirs else fresh()
    _need_same_order(x, asked, wanted)
    result = x.arranged(wanted)
    result.merged = x if len(wanted) == 2 < len(x.shape) else None
    return result


@method("view")
def _view(input: Any, *given: Any, **named: Any) -> Tensor:
    x, result = tensor(input), reshape(input, *given, **named)
    is_spread = x.is_time_major and x.rank == 3 and all((usual(each) or 0) > 1 for each in x.shape)
    if is_spread and len(result.shape) < 3:
        text = "cannot merge the dimensions of what a batch-first recurrent layer gave, which lies time first in memory"
        raise MisfitError(Flaw.VIEW, text, x, is_presumed=not isinstance(x.shape[1], int))
    return result


def _need_any_batch(x: Tensor, wanted: Sequence[Size]) -> None:
    batch = x.shape[0] if x.shape else 1
    is_full = bool(wanted) and role_of(batch) is Role.BATCH and may_be_short(batch) and usual(wanted[0]) == usual(batch)
    # `x.view(32, -1)` may also mean 32 channels, if the tensor has them.
    if is_full and not any(map(may_be_short, wanted)) and (wanted[0] not in x.shape[1:] or -1 not in wanted):
        text = f"needs a full batch of {usual(batch)}, but the loader's last one can be short"
        raise MisfitError(Flaw.FIXED_BATCH, text, x, setting=Setting(0, "", "size(0)"))


def _need_same_order(x: Tensor, asked: Sequence[Size], wanted: Sequence[Size]) -> None:
    """A size that comes through whole must keep its place among the elements."""
    old, new = ([each for each in shape if each != 1] for shape in (x.shape, wanted))
    is_image = len(old) in (3, 4) and _is_image(old[-3:]) and old != new and old[:-3] == new[:-3]
    is_turned = is_image and new[-3:] in ([old[-1], *old[-3:-1]], [*old[-2:], old[-3]])
    moved = (at for at, each in enumerate(asked) if each != 1 and _has_moved(x.shape, wanted, at, each))
    # `x.view(-1, channels)` may say that the sizes after the channels are 1.
    may_be_units = -1 in asked and len(new) == 2 and not any(isinstance(each, int) for each in old[2:])
    if is_turned or (len(old) > 2 and not may_be_units and next(moved, None) is not None):
        text = f"turns {x.text} into {Tensor(tuple(wanted)).text} without moving any data, which scrambles it"
        raise MisfitError(Flaw.SCRAMBLED, text, x, conversion=_permutation(x.shape, wanted))


def _is_image(shape: Sequence[Size]) -> bool:
    sides = shape[1:] if shape[0] in _COLOURS else shape[:2] if shape[2] in _COLOURS else [0]
    return all(isinstance(each, Formula) or each >= _SMALLEST_IMAGE for each in sides)


def _has_moved(old: Sequence[Size], new: Sequence[Size], at: int, size: Size) -> bool:
    if not any(each is size if isinstance(size, Dim) else isinstance(size, Formula) and each == size for each in old):
        return False
    if new.count(size) > 1 or str(size) == "?":
        return False
    before, after = product(new[:at]), product(new[at + 1 :])
    for place in (index for index, each in enumerate(old) if each == size):
        earlier = product(old[:place])
        is_shifted = earlier != before and (quotient(earlier, before) or quotient(before, earlier))
        is_swapped = earlier != before and len(old) == len(new) and all(each in old for each in new)
        if after == product(old[place + 1 :]) or not (is_shifted or is_swapped):
            return False
    return True


def _permutation(old: Sequence[Size], new: Sequence[Size]) -> str | None:
    """Equal sizes keep their order."""
    left, order = list(range(len(old))), list[int]()
    for each in new:
        if (found := next((index for index in left if old[index] == each), None)) is None:
            return None
        order.append(left.pop(left.index(found)))
    return None if left else f".permute({', '.join(map(str, order))})"


@method("view_as reshape_as")
def _reshape_as(input: Any, other: Any) -> Tensor:
    x, like = tensor(input), tensor(other)
    if not (x.is_open or like.is_open):
        need_same(product(x.shape), product(like.shape), lambda: f"cannot arrange {x.text} as {like.text}", x, like)
    return x.arranged(like.shape, is_open=like.is_open)


@op("flatten")
def flatten(input: Any, start_dim: Any = 0, end_dim: Any = -1) -> Tensor:
    x = tensor(input)
    if x.is_open and end_dim == -1 and integer(start_dim) >= 0:
        return x.arranged((fresh() for _ in range(start_dim + 1)), is_open=False)
    if not x.shape and not x.is_open:
        return x.arranged((1,))
    first, last = axis(x, start_dim), axis(x, end_dim)
    result = x.arranged((*x.shape[:first], product(x.shape[first : last + 1]), *x.shape[last + 1 :]))
    result.merged = x if first < last == len(x.shape) - 1 else x.merged
    return result


op("ravel")(lambda input: flatten(input))
layer("Flatten")(lambda start_dim=1, end_dim=-1: Layer(lambda input: flatten(input, start_dim, end_dim)))


@op("unflatten")
def _unflatten(input: Any, dim: Any, sizes: Any) -> Tensor:
    at = axis(x := tensor(input), dim)
    return x.arranged(replaced(x, at, *reshape(Tensor((x.shape[at],)), sizes).shape))


layer("Unflatten")(lambda dim, unflattened_size: Layer(lambda input: _unflatten(input, dim, unflattened_size)))


@op("squeeze")
def squeeze(input: Any, dim: Any = None) -> Tensor:
    x = tensor(input)
    chosen = range(len(x.shape)) if dim is None else axes(x, dim)
    unclear = [at for at in chosen if isinstance(x.shape[at], Formula)]
    kept = [each for at, each in enumerate(x.shape) if at not in chosen or each != 1]
    if not unclear or all(_is_never_one(x.shape[at]) for at in unclear):
        return x.arranged(kept)
    if all((usual(x.shape[at]) or 0) > 1 for at in unclear):
        return x.arranged(kept[-1:] if not isinstance(kept[-1], Formula) else (), is_open=True)
    return x.arranged((), is_open=True)


def _is_never_one(size: Size) -> bool:
    return isinstance(size, Formula) and any(quotient(size, factor) for factor in (2, 3, 5))


@op("unsqueeze")
def unsqueeze(input: Any, dim: Any) -> Tensor:
    x = tensor(input)
    if x.is_open and not -len(x.shape) - 1 <= integer(dim) < 0:
        return x.arranged(x.shape if dim == 0 else ())
    at = axis(x, dim, extra=1)
    return x.arranged((*x.shape[:at], 1, *x.shape[at:]))


@op("permute")
def permute(input: Any, *given: Any, dims: Any = None) -> Tensor:
    x, order = tensor(input), sizes(given or (dims,))
    need_rank(x, len(order))
    if len(set(order)) < len(order):
        raise MisfitError(Flaw.SHAPE, "names one dimension twice")
    whole = Tensor((*(fresh() for _ in order[len(x.shape) :]), *x.shape))
    return x.arranged((whole.shape[at] for at in axes(whole, order)), is_open=False)


@method("transpose")
def _transpose_method(input: Any, *dims: Any, **named: Any) -> Tensor:
    if tensor(input).is_surely_tensor and (len(dims) > 2 or any(isinstance(each, tuple | list) for each in dims)):
        raise MisfitError(Flaw.CALL, "swaps just two dimensions of a tensor; use `permute`", input)
    return transpose(input, *dims, **named)


@declare("transpose", "torch")
@op("swapaxes swapdims")
def transpose(input: Any, dim0: Any, dim1: Any) -> Tensor:
    x = tensor(input)
    if x.is_open and not all(-len(x.shape) <= integer(each) < 0 for each in (dim0, dim1)):
        return x.arranged(())
    shape, first, second = list(x.shape), axis(x, dim0), axis(x, dim1)
    shape[first], shape[second] = shape[second], shape[first]
    result = x.arranged(shape)
    result.meaning = None if {first, second} == {len(shape) - 1, len(shape) - 2} else x.meaning
    return result


@op("t")
def _matrix_transpose(input: Any) -> Tensor:
    need_rank(x := tensor(input), 0, 1, 2)
    return reverse(x)


def reverse(x: Tensor) -> Tensor:
    return unshaped(x) if x.is_open else x.shaped(reversed(x.shape))


@op("movedim moveaxis")
def movedim(input: Any, source: Any, destination: Any) -> Tensor:
    x = tensor(input)
    shape = list(x.shape)
    shape.insert(axis(x, destination), shape.pop(axis(x, source)))
    return x.arranged(shape)


@op("broadcast_to")
@method("expand")
def _expand(input: Any, *given: Any, size: Any = None) -> Tensor:
    x, wanted = tensor(input), list(sizes(given or (size,)))

    def text() -> str:
        return f"cannot expand {x.text} to {Tensor(sizes(given or (size,))).text}"

    if len(wanted) < len(x.shape):
        raise MisfitError(Flaw.SHAPE, text(), x)
    for at, old in enumerate(x.shape, len(wanted) - len(x.shape)):
        if wanted[at] == -1:
            wanted[at] = old
        elif usual(old) not in (None, 1):
            need_same(old, wanted[at], text, x)
    return x.arranged((fresh() if each == -1 else each for each in wanted), is_open=False)


@method("expand_as")
def _expand_as(input: Any, other: Any) -> Tensor:
    like = tensor(other)
    return tensor(input).arranged(like.shape, is_open=True) if like.is_open else _expand(input, like.shape)


@method("repeat")
def _repeat(input: Any, *given: Any) -> Tensor:
    x, counts = tensor(input), sizes(given)
    if len(counts) < len(x.shape):
        raise MisfitError(Flaw.SHAPE, f"needs a count for each dimension of {x.text}, but gets {len(counts)}", x)
    old = (*(fresh() if x.is_open else 1 for _ in counts[len(x.shape) :]), *x.shape)
    return x.arranged(map(product, zip(old, counts, strict=True)), is_open=False)


@op("tile")
def tile(input: Any, *given: Any) -> Tensor:
    x, counts = closed(input), sizes(given)
    return _repeat(x, (*[1] * (len(x.shape) - len(counts)), *counts))


@op("repeat_interleave")
def repeat_interleave(input: Any, repeats: Any, dim: Any = None, **_: Any) -> Tensor:
    x = flatten(input) if dim is None else tensor(input)
    at = axis(x, dim or 0)
    return x.arranged(replaced(x, at, x.shape[at] * repeats if isinstance(repeats, int | Formula) else fresh()))


@op("narrow")
def _narrow(input: Any, dim: Any, start: Any, length: Any) -> Tensor:
    return (x := tensor(input)).shaped(replaced(x, axis(x, dim), size(length)))


@op("select")
def _select(input: Any, dim: Any, index: Any) -> Tensor:
    return (x := tensor(input)).shaped(replaced(x, axis(x, dim)))


@method("unfold")
def _windows(input: Any, dimension: Any, size: Any, step: Any) -> Tensor:
    at, (width, stride) = axis(x := tensor(input), dimension), sizes([size, step])
    return x.shaped((*replaced(x, at, (x.shape[at] - width) // (stride or 1) + 1), width))


@op("diag")
def _diag(input: Any, diagonal: Any = 0) -> Tensor:
    x = closed(input)
    if x.rank == 1:
        return x.shaped((x.shape[0] + abs(integer(diagonal)),) * 2)
    return x.shaped((x.shape[0] if diagonal == 0 and len(set(x.shape)) == 1 else fresh(),))


@declare("meshgrid", "torch")
def _meshgrid(*given: Any, indexing: Any = "ij") -> tuple[Tensor, ...]:
    parts = tensors(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)
    shape = [fresh() if each.is_open else product(each.shape) for each in parts]
    if indexing not in ("ij", "xy", None):
        raise UnsureError
    shape[:2] = reversed(shape[:2]) if indexing == "xy" else shape[:2]
    return tuple(each.shaped(shape, is_open=False) for each in parts)


@declare("broadcast_tensors", "torch")
def _broadcast_tensors(*given: Any) -> tuple[Tensor, ...]:
    return tuple(broadcast(*given).typed(tensor(each).dtype) for each in given)


@declare("view_as_real", "torch")
def _view_as_real(input: Any) -> Tensor:
    return (x := tensor(input)).shaped((*x.shape, 2)).typed(real(x.dtype))


@declare("view_as_complex", "torch")
def _view_as_complex(input: Any) -> Tensor:
    return (x := tensor(input)).shaped(x.shape[:-1]).typed({"float32": "complex64"}.get(x.dtype or ""))
