"""Operations that join, split and pad tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Many, Tensor, Unknown
from torchwise.spec.shapes.declaring import (
    axis,
    closed,
    declare,
    functional,
    integer,
    layer,
    misfit,
    need_rank,
    need_same,
    op,
    replaced,
    size,
    sizes,
    tensor,
    tensors,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.promotion import promoted
from torchwise.spec.shapes.sizes import (
    Formula,
    Size,
    fresh,
    quotient,
    usual,
)

_MOST_PIECES = 64


@declare("cat concat concatenate", "torch")
def cat(tensors: Any, dim: Any = 0) -> Tensor:
    for each in [tensors.item] if isinstance(tensors, Many) else tensors if isinstance(tensors, tuple | list) else ():
        if isinstance(each, Tensor) and each.rank == 0:
            raise MisfitError(Flaw.SHAPE, "gets a tensor with no dimension to join along; use `stack`", each)
    if isinstance(tensors, Many):
        x = tensor(tensors.item)
        at = axis(x, dim)
        is_counted = tensors.length is not None and isinstance(x.shape[at], int)
        return x.shaped(replaced(x, at, x.shape[at] * (tensors.length or 0) if is_counted else fresh()))
    parts = _aligned(tensors, skips_empty=True)
    first = parts[0]
    at = axis(first, dim)
    shape = _agreed(parts, f"cannot join {{}} and {{}} along dimension {dim}", at)
    shape[at] = sum((each.shape[at] for each in parts[1:]), first.shape[at])
    return Tensor(tuple(shape), promoted(tensors), first.is_open, first.is_array)


@declare("stack", "torch")
def stack(tensors: Any, dim: Any = 0) -> Tensor:
    if isinstance(tensors, Many):
        x, count = tensor(tensors.item), fresh() if tensors.length is None else tensors.length
    else:
        parts = _aligned(tensors, skips_empty=False)
        x, count = parts[0].shaped(_agreed(parts, "needs equal shapes, but gets {} and {}", None)), len(parts)
        x.dtype = promoted([Tensor((1,), each.dtype) for each in parts])
    at = axis(x, dim, extra=1)
    return x.shaped((*x.shape[:at], count, *x.shape[at:]))


def _aligned(given: Any, *, skips_empty: bool) -> list[Tensor]:
    """The tensors of a list, which all have one rank. Those of unknown rank get that of the others."""
    parts = tensors(given)
    parts = [each for each in parts if not (skips_empty and each.rank == 1 and _may_be_empty(each, parts))] or parts
    known = next((each for each in parts if not each.is_open), None)
    rank = max(len(each.shape) for each in parts) if known is None else len(known.shape)
    for each in parts:
        if known and (len(each.shape) > rank or each.rank not in (None, rank)):
            raise MisfitError(Flaw.SHAPE, f"needs one rank, but gets {known.text} and {each.text}", each, known)
    return [
        each.shaped((*(fresh() for _ in range(rank - len(each.shape))), *each.shape), is_open=known is None)
        if each.is_open
        else each
        for each in parts
    ]


def _may_be_empty(part: Tensor, parts: Sequence[Tensor]) -> bool:
    return part.shape == (0,) or (usual(part.shape[0]) is None and any(len(each.shape) > 1 for each in parts))


def _agreed(parts: Sequence[Tensor], text: str, free: int | None) -> list[Size]:
    first, shape = parts[0], list(parts[0].shape)
    for other in parts[1:]:
        for at in (at for at in range(len(shape)) if at != free):
            ours, theirs = shape[at], other.shape[at]
            if fault := misfit(theirs, ours, lambda other=other: text.format(first.text, other.text), other, first):  # type: ignore[misc]
                raise fault
            shape[at] = theirs if isinstance(theirs, int) and not isinstance(ours, int) else ours
    return shape


@declare("hstack", "torch")
def hstack(given: Any) -> Tensor:
    if not all(each.rank != 0 for each in tensors(given)):
        raise UnsureError
    return cat(given, min(len(closed(tensors(given)[0]).shape) - 1, 1))


@declare("vstack row_stack", "torch")
def vstack(given: Any) -> Tensor:
    return cat([each.shaped((1, 1, *each.shape)[-max(2, len(each.shape)) :]) for each in map(closed, tensors(given))])


@op("split")
def _split(input: Any, split_size: Any, dim: Any = 0) -> tuple[Tensor, ...] | Many:
    at = axis(x := tensor(input), dim)
    whole = x.shape[at]
    if isinstance(split_size, tuple | list):
        parts = sizes([split_size])
        need_same(sum(parts, 0), whole, lambda: f"cannot split the {whole} of {x.text} into {list(map(str, parts))}", x)
    elif isinstance(whole, int) and isinstance(split_size, int) and 0 < whole <= split_size * _MOST_PIECES:
        parts = tuple(min(split_size, whole - start) for start in range(0, whole, split_size))
    elif isinstance(split_size, Formula | Unknown) and (count := quotient(whole, size(split_size))) in (2, 3, 4):
        parts = (size(split_size),) * integer(count)
    else:
        return Many(x.shaped(replaced(x, at, 1 if split_size == 1 else fresh())))
    return tuple(x.shaped(replaced(x, at, each)) for each in parts)


@op("chunk")
def _chunk(input: Any, chunks: Any, dim: Any = 0) -> tuple[Tensor, ...] | Many:
    at = axis(x := tensor(input), dim)
    whole = x.shape[at]
    if not 0 < integer(chunks) <= _MOST_PIECES:
        raise UnsureError
    if isinstance(whole, int):
        return _split(x, -(-whole // chunks), dim)
    each = quotient(whole, chunks)
    return tuple(x.shaped(replaced(x, at, each)) for _ in range(chunks)) if each else _split(x, None, dim)


@op("unbind")
def unbind(input: Any, dim: Any = 0) -> tuple[Tensor, ...] | Many:
    at = axis(x := tensor(input), dim)
    count = x.shape[at]
    if isinstance(count, int) and count <= _MOST_PIECES:
        return tuple(x.shaped(replaced(x, at)) for _ in range(count))
    return Many(x.shaped(replaced(x, at)), count)


@functional("pad")
def pad(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> Tensor:
    x = tensor(input)
    if not isinstance(pad, tuple | list):
        return x.shaped(fresh() for _ in x.shape)
    shape, amounts = list(x.shape), sizes([pad])
    if len(amounts) % 2:
        raise MisfitError(Flaw.SHAPE, f"needs two amounts for each dimension, but gets {len(amounts)}")
    if x.rank is not None and len(amounts) > 2 * x.rank:
        raise MisfitError(Flaw.SHAPE, f"pads {len(amounts) // 2} dimensions, but its input has shape {x.text}", x)
    if mode in ("reflect", "replicate", "circular"):
        need_rank(x, len(amounts) // 2 + 1, len(amounts) // 2 + 2)
    for at, (before, after) in enumerate(list(zip(amounts[::2], amounts[1::2], strict=False))[: len(shape)], 1):
        shape[-at] = shape[-at] + before + after
    return x.shaped(shape)


def _padding_layer(count: int) -> Any:
    def make(padding: Any, value: Any = 0) -> Layer:
        return Layer(
            lambda input: pad(input, (padding,) * 2 * count if isinstance(padding, int | Formula) else padding)
        )

    return make


for _count in (1, 2, 3):
    for _kind in ("Zero", "Constant", "Reflection", "Replication", "Circular"):
        layer(f"{_kind}Pad{_count}d")(_padding_layer(_count))


@declare("pad_sequence", "torch.nn.utils.rnn")
def _pad_sequence(sequences: Any, batch_first: Any = False, *_: Any, **__: Any) -> Tensor:
    parts = [closed(sequences.item)] if isinstance(sequences, Many) else [closed(each) for each in tensors(sequences)]
    lengths = [each.shape[axis(each, 0)] for each in parts]
    known = [each for each in lengths if isinstance(each, int)]
    longest = max(known) if len(known) == len(lengths) else fresh("time")
    count = (sequences.length or fresh()) if isinstance(sequences, Many) else len(parts)
    return parts[0].shaped((*((count, longest) if integer(batch_first) else (longest, count)), *parts[0].shape[1:]))
