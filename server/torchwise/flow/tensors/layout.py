"""The order of a tensor's dimensions in memory, once `permute` or `transpose` has changed it."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Item, Op, Part
from torchwise.flow.resolve import kinds, layers, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.tensors import reshaping, samples, shapes
from torchwise.flow.tensors.operands import Applied, applied
from torchwise.flow.tensors.reshaping import Shape
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import shapes as table

_REORDERING = table.SWAPS | table.MOVES | {"permute", "t"}
#: The result has the strides of the first operand.
_KEEP_STRIDES = (table.CONVERSIONS | table.UNARY | table.BROADCASTING) - {"type", "pin_memory"}
_MAKE_CONTIGUOUS = table.SIZED_FACTORIES | table.MATRIX_PRODUCTS | {"contiguous", "arange", "tensor", "randint"}


class Layout(NamedTuple):
    #: For each dimension, its place in memory. There may be more dimensions unless `is_rank_exact`.
    order: tuple[int, ...]
    sizes: Shape
    origin: Ref
    is_rank_exact: bool
    #: The tensor is known to have been contiguous before `origin`, and has not been sliced since.
    is_certain: bool

    def runs(self) -> list[Shape]:
        """The sizes of each stretch of dimensions that a view can merge. Those of size 1 are left out."""
        kept = [(place, size) for place, size in zip(self.order, self.sizes, strict=True) if size != 1]
        places = sorted(place for place, _ in kept)
        found = [[size] for _, size in kept[:1]]
        for (earlier, _), (place, size) in pairwise(kept):
            if places.index(place) != places.index(earlier) + 1:
                found.append([])
            found[-1].append(size)
        return [tuple(run) for run in found]


@fact(on_cycle=None)
def layout(ref: Ref) -> Layout | None:
    """None unless every path reorders the dimensions alike."""
    if shapes.is_reshaped_in_place(ref.value):
        return None
    first: Layout | None = None
    for each in sources.upstream(ref):
        found = _made(each) if each == ref else layout(each)
        if found is None or (first and first[:2] != found[:2]):
            return None
        first = first or found
    return first


def _made(ref: Ref) -> Layout | None:
    value = ref.value
    if step := applied(ref):
        if step.subject is None or step.is_numpy or "memory_format" in step.call.keywords:
            return None
        if step.name in _REORDERING:
            return _reordered(step, step.subject)
        return _same_rank(ref, layout(step.subject)) if step.name in _KEEP_STRIDES else None
    if isinstance(value, Op) and value.operator in ("+", "-", "*", "/", "**", "=="):
        first = next((each for each in map(ref.at, value.operands) if kinds.kind(each) is not Kind.NUMBER), None)
        return _same_rank(ref, layout(first)) if first else None
    if isinstance(value, Attr) and value.name == "T":
        sizes = shapes.shape(ref.at(value.base)) or (None, None)
        return _permuted(ref, ref.at(value.base), list(range(len(sizes)))[::-1], is_rank_exact=True)
    if isinstance(value, Item) and is_slice(value.index) and (whole := layout(ref.at(value.base))):
        return whole._replace(sizes=(None, *whole.sizes[1:]), is_certain=False) if _may_be_long(value) else None
    held = [each for field in samples.fields(ref) for each in samples.collated(field)]
    return layout(held[0]) if len(held) == 1 else None


def _may_be_long(item: Item) -> bool:
    bounds = [each.value for each in item.index.children() if isinstance(each, Const)]
    return len(item.index.children()) == 1 and not any(bound in (1, -1) for bound in bounds)


def _same_rank(ref: Ref, before: Layout | None) -> Layout | None:
    """Broadcasting can add dimensions, and widen those of size 1."""
    sizes = shapes.shape(ref) if before else None
    if before is None or 1 in before.sizes or (sizes is not None and len(sizes) != len(before.order)):
        return None
    return before


def _reordered(step: Applied, subject: Ref) -> Layout | None:
    earlier = layout(subject)
    rank = shapes.rank(subject) or (len(earlier.order) if earlier and earlier.is_rank_exact else None)
    if step.name in ("permute", "t"):
        rank = rank or (2 if step.name == "t" else len(reshaping.permuted_dims(step) or ()))
    is_exact = rank is not None
    if rank is None:
        first, second = step.integer(0, "dim0"), step.integer(1, "dim1")
        if first is None or second is None or (first < 0) != (second < 0):
            return None
        rank = max(first + 1, second + 1, -first, -second, _least_rank(subject))
    order = reshaping.permutation(step, rank)
    return _permuted(step.ref, subject, order, is_rank_exact=is_exact) if order else None


def _permuted(ref: Ref, subject: Ref, order: list[int], *, is_rank_exact: bool) -> Layout | None:
    before = layout(subject)
    if before is None:
        sizes = shapes.shape(subject)
        if _may_be_reordered(subject) or ((sizes is None or None in sizes) and _may_have_unit_size(subject, sizes)):
            return None
        before = Layout(tuple(range(len(order))), sizes or (None,) * len(order), ref, True, _is_contiguous(subject))
    if len(before.order) != len(order) or not before.is_rank_exact:
        return None
    places, sizes = (tuple(before.order[dim] for dim in order), tuple(before.sizes[dim] for dim in order))
    return Layout(places, sizes, ref, is_rank_exact, before.is_certain)


def _ancestors(ref: Ref) -> list[Ref]:
    """The sources of a tensor and of the inputs whose strides it may inherit."""
    found = list(sources.local_sources(ref))
    for source in found:
        value, step = source.value, applied(source)
        inputs: list[Ref] = []
        if step and step.subject and step.name not in _MAKE_CONTIGUOUS:
            inputs = [step.subject]
        elif isinstance(value, Op) and value.operator != "@":
            inputs = [source.at(each) for each in value.operands]
        elif isinstance(value, Item | Part | Attr) and getattr(value, "name", "data") == "data":
            inputs = [source.at(value.base)]
        elif isinstance(value, Call) and not step and not _is_linear(source):
            inputs = [source.at(each) for each in value.args[:1]]
        found += [each for one in inputs for each in sources.local_sources(one) if each not in found][: 40 - len(found)]
    return found


def _may_be_reordered(ref: Ref) -> bool:
    """An earlier reordering that we cannot work out may have been undone by this one."""
    names = (getattr(each.value, "name", "") for each in _ancestors(ref))
    return any(
        name in _REORDERING or name in ("T", "mT", "rearrange", "einsum", "unfold") or name in table.EXPANSIONS
        for name in names
    )


def _may_have_unit_size(ref: Ref, known: Shape | None) -> bool:
    """Something on its way makes a dimension of size 1, and we have lost track of which."""
    return (known is None or 1 not in known) and any(map(shapes.makes_unit_size, _ancestors(ref)))


def _is_linear(source: Ref) -> bool:
    layer = layers.called_layer(source)
    return layer is not None and layer.name in ("torch.nn.Linear", "torch.nn.Embedding")


@fact(on_cycle=False)
def _is_contiguous(ref: Ref) -> bool:
    return all(map(_is_made_contiguous, sources.local_sources(ref)))


def _is_made_contiguous(source: Ref) -> bool:
    step = applied(source)
    if step is None:
        return _is_linear(source) or (isinstance(source.value, Op) and source.value.operator == "@")
    if step.subject and step.name in ("view", "reshape", "float", "to", "cuda"):
        return _is_contiguous(step.subject)
    return step.name in _MAKE_CONTIGUOUS


@fact(on_cycle=0)
def _least_rank(ref: Ref) -> int:
    """A matrix product has the dimensions of its larger operand, also where the other is unknown."""
    found = []
    for source in sources.local_sources(ref):
        value, step = source.value, applied(source)
        operands: list[Ref] = []
        if isinstance(value, Op) and value.operator == "@":
            operands = [source.at(each) for each in value.operands]
        elif step and step.subject and step.name in table.MATRIX_PRODUCTS:
            operands = [step.subject, *map(source.at, step.args[:1])]
        found.append(shapes.rank(source) or max(map(_least_rank, operands), default=0))
    return min(found, default=0)
