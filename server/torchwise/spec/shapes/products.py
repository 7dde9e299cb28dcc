"""Matrix products, einsum, attention and spectra."""

from __future__ import annotations

from typing import Any

from torchwise.spec.shapes.abstract import Layer, Meaning, Tensor, anything
from torchwise.spec.shapes.declaring import (
    axis,
    broadcast,
    closed,
    declare,
    flag,
    functional,
    layer,
    misfit,
    need_below,
    need_dtype,
    need_float,
    need_indices,
    need_rank,
    need_same,
    op,
    replaced,
    size,
    tensor,
    tensors,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.promotion import chosen, floated, promoted, real
from torchwise.spec.shapes.sizes import Role, Size, fresh, spelled, usual, with_role


@op("matmul")
def matmul(input: Any, other: Any) -> Tensor:
    a, b = tensor(input), tensor(other)
    dtype = promoted([a, b]) if a.is_array else a.dtype or b.dtype

    def text() -> str:
        return f"cannot multiply {a.text} by {b.text}"

    if 0 in (a.rank, b.rank):
        raise MisfitError(Flaw.SHAPE, text(), a, b)
    if b.is_open and len(b.shape) < 2:
        return anything(dtype)
    if a.shape:
        need_same(a.shape[-1], b.shape[-min(2, len(b.shape))], text, a, b)
    need_dtype(a, b.dtype, "its other factor has", b)
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    if a.is_open and len(a.shape) < 2:
        return Tensor(columns, dtype, is_open=True, is_array=a.is_array)
    try:
        batch = broadcast(a.shaped(a.shape[:-2]), b.shaped(b.shape[:-2]))
    except MisfitError as fault:
        raise MisfitError(fault.flaw, text(), a, b, fault.is_presumed) from None
    return batch.shaped((*batch.shape, *a.shape[-2:-1], *columns)).typed(dtype)


def _of_ranks(first: int, second: int) -> Any:
    def multiply(input: Any, mat2: Any) -> Tensor:
        a, b = with_rank(input, first), with_rank(mat2, second)
        if first == 3:
            need_same(a.shape[0], b.shape[0], lambda: f"cannot multiply {a.text} by {b.text}", a, b)
        return matmul(a, b)

    return multiply


def with_rank(given: Any, rank: int) -> Tensor:
    need_rank(x := tensor(given), rank)
    return x.arranged((*(fresh() for _ in range(rank - len(x.shape))), *x.shape), is_open=False) if x.is_open else x


for _name, _ranks in {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}.items():
    op(_name)(_of_ranks(*_ranks))
op("addmm")(lambda input, mat1, mat2, **_: _of_ranks(2, 2)(mat1, mat2))
op("baddbmm")(lambda input, batch1, batch2, **_: _of_ranks(3, 3)(batch1, batch2))


@op("outer ger")
def _outer(input: Any, vec2: Any) -> Tensor:
    a, b = with_rank(input, 1), with_rank(vec2, 1)
    return a.shaped((*a.shape, *b.shape)).typed(promoted([a, b]))


@op("inverse")
@declare("inv cholesky", "torch.linalg")
def _of_square(input: Any, **_: Any) -> Tensor:
    need_float(x := tensor(input))
    text = f"needs square matrices, but gets shape {x.text}"
    if x.rank in (0, 1):
        raise MisfitError(Flaw.SHAPE, text, x)
    if len(x.shape) > 1:
        need_same(x.shape[-2], x.shape[-1], lambda: text, x)
    return x.typed(x.dtype)


@declare("cdist", "torch")
def _cdist(x1: Any, x2: Any, *_: Any, **__: Any) -> Tensor:
    if len((b := tensor(x2)).shape) < 2:
        raise UnsureError
    need_float(b)
    return matmul(x1, b.shaped((*b.shape[:-2], b.shape[-1], b.shape[-2])))


@declare("einsum", "torch")
def _einsum(equation: Any, *operands: Any) -> Tensor:
    given = tensors(operands[0] if len(operands) == 1 and isinstance(operands[0], tuple | list) else operands)
    if not isinstance(equation, str):
        raise UnsureError
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms, named, rests = left.split(","), dict[str, Size](), list[Tensor]()
    if len(terms) != len(given):
        raise UnsureError
    for term, x in zip(terms, given, strict=True):
        head, dots, tail = term.partition(".")
        if dots and len(closed(x).shape) < len(head + tail):
            raise UnsureError
        shape = x.shape if dots else with_rank(x, len(term)).shape
        end = len(shape) - len(tail)
        rests.append(Tensor(shape[len(head) : end]))
        for letter, each in zip(head + tail, (*shape[: len(head)], *shape[end:]), strict=True):
            old = named.setdefault(letter, each)
            if usual(old) not in (None, 1) and usual(each) not in (None, 1):
                need_same(old, each, lambda: f"gets both {old} and {each} for `{letter}`", x)  # noqa: B023
            named[letter] = each if old == 1 or (each != 1 and not isinstance(old, int)) else old
    right = right if arrow else "." + "".join(sorted(each for each in named if left.count(each) == 1))
    if not set(right) <= {".", *named}:
        raise UnsureError
    shape = tuple(each for letter in right for each in (broadcast(*rests).shape if letter == "." else [named[letter]]))
    return Tensor(shape, promoted(given))


def need_features(x: Tensor, wanted: Size, setting: Setting, at: int = -1, what: str = "features") -> None:
    got = x.shape[at] if len(x.shape) >= -at else wanted
    fault = misfit(got, wanted, lambda: f"takes {spelled(wanted)} {what}, but gets {spelled(got)}", x)
    if fault and fault.flaw is Flaw.SHAPE:
        fault.setting = setting._replace(text=str(got) if isinstance(got, int) else "")
        raise fault


@layer("Linear")
def linear(in_features: Any, out_features: Any, bias: Any = True, *_: Any, **__: Any) -> Layer:
    wanted, given = size(in_features), with_role(size(out_features), Role.FEATURES)

    def run(input: Any) -> Tensor:
        need_features(x := tensor(input), wanted, Setting(0, "in_features", ""))
        if x.rank == 0:
            need_rank(x, 1, 2)
        return x.shaped((*x.shape[:-1], given))

    return Layer(run, {"weight": (given, wanted)} | ({"bias": (given,)} if bias else {}), is_strict=True)


layer("LazyLinear")(lambda out_features, *_, **__: linear(fresh(), out_features))


@functional("linear")
def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
    return matmul(input, (weights := closed(weight)).shaped(reversed(weights.shape)))


@layer("Bilinear")
def _bilinear(in1_features: Any, in2_features: Any, out_features: Any, bias: Any = True, **_: Any) -> Layer:
    first, second = linear(in1_features, out_features), linear(in2_features, out_features)

    def run(input1: Any, input2: Any) -> Tensor:
        need_features(tensor(input2), second.weights["weight"][1], Setting(1, "in2_features", ""))
        return tensor(first.run(input1))

    weights = {"weight": (*first.weights["weight"], size(in2_features))}
    return Layer(run, weights | ({"bias": (size(out_features),)} if bias else {}), is_strict=True)


@functional("embedding")
def _embedding(input: Any, weight: Any, *_: Any, **__: Any) -> Tensor:
    x, table = tensor(input), with_rank(weight, 2)
    need_indices(x)
    need_below(x, table.shape[0], "rows")
    return Tensor((*x.shape, table.shape[1]), table.dtype, x.is_open)


@layer("Embedding")
def _embedding_layer(num_embeddings: Any, embedding_dim: Any, padding_idx: Any = None, *_: Any, **__: Any) -> Layer:
    shape = size(num_embeddings), size(embedding_dim)
    if isinstance(padding_idx, int) and isinstance(shape[0], int) and padding_idx >= shape[0] > 0:
        raise MisfitError(Flaw.INDEX, f"has {shape[0]} rows, numbered from 0, but pads with row {padding_idx}")
    return Layer(lambda input: _embedding(input, Tensor(shape)), {"weight": shape})


@layer("EmbeddingBag")
def _embedding_bag(num_embeddings: Any, embedding_dim: Any, *_: Any, **__: Any) -> Layer:
    shape = size(num_embeddings), size(embedding_dim)

    def run(input: Any, *_: Any, **__: Any) -> Tensor:
        rows = _embedding(input, Tensor(shape))
        return Tensor((rows.shape[0] if rows.rank == 3 else fresh(), shape[1]))

    return Layer(run, {"weight": shape})


def need_meaning(mask: Any, wanted: Meaning, name: str) -> None:
    meaning, dtype = getattr(mask, "meaning", None), getattr(mask, "dtype", "bool")
    if meaning is wanted.opposite and dtype == "bool":
        text = f'reads True in `{name}` as "{wanted.value}", but this mask has True for "{wanted.opposite.value}"'
        raise MisfitError(Flaw.MASK, text, mask if isinstance(mask, Tensor) else None, setting=Setting(None, name, "~"))


@functional("scaled_dot_product_attention")
def _attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *_: Any, **options: Any) -> Tensor:
    q, k, v = map(tensor, (query, key, value))
    if q.shape and k.shape:
        need_same(q.shape[-1], k.shape[-1], lambda: f"gets queries {q.text} and keys {k.text}", q, k)
    if min(len(q.shape), len(k.shape), len(v.shape)) < 2:
        need_meaning(attn_mask, Meaning.KEEP, "attn_mask")
        return anything(q.dtype)
    others = [] if flag(options.get("enable_gqa")) else [k, v]
    batch = broadcast(*(each.shaped(each.shape[:-2]) for each in (q, *others)))
    if isinstance(attn_mask, Tensor):
        broadcast(batch.shaped((*batch.shape, q.shape[-2], k.shape[-2])), attn_mask)
    need_meaning(attn_mask, Meaning.KEEP, "attn_mask")
    return batch.shaped((*batch.shape, q.shape[-2], v.shape[-1])).typed(q.dtype)


def _complex_of(x: Tensor) -> str | None:
    dtype = real(floated(x))
    return chosen({"float32": "complex64", "float64": "complex128"}.get(dtype or ""), None)


def _transform(length: Any, dtype: Any) -> Any:
    def run(input: Any, n: Any = None, dim: Any = -1, norm: Any = None) -> Tensor:
        at = axis(x := tensor(input), dim)
        return x.shaped(replaced(x, at, length(x.shape[at], n if n is None else size(n)))).typed(dtype(x))

    return run


declare("fft ifft", "torch.fft")(_transform(lambda old, n: n or old, _complex_of))
declare("rfft", "torch.fft")(_transform(lambda old, n: (n or old) // 2 + 1, _complex_of))
declare("irfft", "torch.fft")(_transform(lambda old, n: n or 2 * (old - 1), lambda x: real(floated(x))))


@op("stft")
def _stft(input: Any, n_fft: Any, hop_length: Any = None, *_: Any, center: Any = True, **options: Any) -> Tensor:
    x, width = closed(input), size(n_fft)
    if not x.shape or len(_) > 2 or x.dtype not in ("float32", "float64") or options.get("return_complex") is not True:
        raise UnsureError
    hop = width // 4 if hop_length is None else size(hop_length)
    frames = (x.shape[-1] + (width // 2 * 2 if flag(center) else 0) - width) // (hop or 1) + 1
    bins = width // 2 + 1 if options.get("onesided") is None or flag(options["onesided"]) else width
    return Tensor((*x.shape[:-1], bins, frames), _complex_of(x))
