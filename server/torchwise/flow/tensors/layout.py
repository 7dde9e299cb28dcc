"""The order of a tensor's dimensions in memory, once `permute` or `transpose` has changed it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torchwise.flow.control.versions import torch_version
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Item, Op, Part, Value
from torchwise.flow.resolve import activations, kinds, layers, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.resolve.names import is_mentioned, qualified_name
from torchwise.flow.tensors import reshaping, samples, shapes
from torchwise.flow.tensors.operands import Applied, applied
from torchwise.flow.tensors.reshaping import Shape
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import shapes as table

_REORDERING = table.SWAPS | table.MOVES | {"permute", "t"}
_SET_STRIDES = _REORDERING | table.EXPANSIONS | table.OTHER_STRIDES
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
        first = first if first and not first.is_certain else found
    return first


def _made(ref: Ref) -> Layout | None:
    value = ref.value
    if step := applied(ref):
        if step.subject is None or step.is_numpy or "memory_format" in step.call.keywords:
            return None
        if step.name in _REORDERING:
            return _reordered(step, step.subject)
        is_kept = step.name in _KEEP_STRIDES and (step.name != "eq" or _comparisons_keep_strides())
        return _same_rank(ref, layout(step.subject)) if is_kept else None
    if isinstance(value, Op) and (
        value.operator in ("+", "-", "*", "/", "**") or (value.operator == "==" and _comparisons_keep_strides())
    ):
        first = next((each for each in map(ref.at, value.operands) if kinds.kind(each) is not Kind.NUMBER), None)
        return _same_rank(ref, layout(first)) if first else None
    if isinstance(value, Attr) and value.name == "T":
        sizes = shapes.shape(ref.at(value.base)) or (None, None)
        return _permuted(ref, ref.at(value.base), list(range(len(sizes)))[::-1], is_rank_exact=True)
    if isinstance(value, Item) and is_slice(value.index) and (whole := layout(ref.at(value.base))):
        return (
            whole._replace(sizes=(None, *whole.sizes[1:]), is_certain=False)
            if _may_be_long(ref.at(value.index))
            else None
        )
    held = [each for field in samples.fields(ref) for each in samples.collated(field)]
    return layout(held[0]) if len(held) == 1 else None


def _comparisons_keep_strides() -> bool:
    """Older releases gave a contiguous result, which the usual top-k accuracy relied on."""
    return not torch_version() < (1, 7)


def _may_be_long(index: Ref) -> bool:
    return len(index.value.children()) == 1 and not shapes.selects_one(index)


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
        if _may_be_reordered(subject, order) or (
            (sizes is None or None in sizes) and _may_have_unit_size(subject, sizes)
        ):
            return None
        before = Layout(tuple(range(len(order))), sizes or (None,) * len(order), ref, True, _is_contiguous(subject))
    if len(before.order) != len(order) or not before.is_rank_exact:
        return None
    places, sizes = (tuple(before.order[dim] for dim in order), tuple(before.sizes[dim] for dim in order))
    return Layout(places, sizes, ref, is_rank_exact, before.is_certain)


def _ancestors(ref: Ref) -> list[Ref]:
    """The sources of a tensor and of the inputs whose strides it may inherit. In a known call, also the callers'."""
    found = dict.fromkeys(sources.local_sources(ref))
    queue = list(found)
    for source in queue:
        if sources.is_open_parameter(source):
            given = [each for each in activations.contexts(source) if each != source] if ref.frame else []
        else:
            given = _strides_from(source)
        fresh = dict.fromkeys(each for one in given for each in sources.local_sources(one) if each not in found)
        found.update(fresh)
        queue += fresh
    return queue


def _strides_from(source: Ref) -> list[Ref]:
    value, step = source.value, applied(source)
    if step:
        return [step.subject] if step.subject and step.name not in _MAKE_CONTIGUOUS else []
    if isinstance(value, Op):
        return [] if value.operator == "@" else [source.at(each) for each in value.operands]
    if isinstance(value, Item | Part | Attr):
        return [source.at(value.base)] if getattr(value, "name", "data") == "data" else []
    first = value.argument(0) if isinstance(value, Call) and not _is_linear(source) else None
    return [source.at(first)] if first else []


def _may_be_reordered(ref: Ref, order: Sequence[int]) -> bool:
    """An earlier reordering or a memory format, which we cannot work out, may be undone by this one."""
    is_to_channels_last = list(order) == [0, *range(2, len(order)), 1] and len(order) > 3
    if is_to_channels_last and not _is_contiguous(ref) and any(map(is_mentioned, table.CHANNELS_LAST)):
        return True  # a model in that format gives it to its outputs
    return any(
        getattr(each.value, "name", "") in _SET_STRIDES or _has_memory_format(each.value) for each in _ancestors(ref)
    )


def _has_memory_format(value: Value) -> bool:
    chosen = value.keywords.get("memory_format") if isinstance(value, Call) else None
    return chosen is not None and qualified_name(chosen) != "torch.contiguous_format"


def _may_have_unit_size(ref: Ref, known: Shape | None) -> bool:
    """Something on its way makes a dimension of size 1, and we have lost track of which."""
    if known is not None and 1 in known:
        return False
    found = _ancestors(ref)
    found += [each for source in found for factor in _factors(source) for each in sources.local_sources(factor)]
    return any(shapes.makes_unit_size(each) or _is_state_of_one_layer(each) for each in found)


def _is_state_of_one_layer(source: Ref) -> bool:
    """The first size of a recurrent layer's state counts its layers and directions."""
    value = source.value
    run = source.at(value.base) if isinstance(value, Part) and value.index == 1 else None
    layer = layers.called_layer(run) if run else None
    if not (run and layer and layer.name in ("torch.nn.RNN", "torch.nn.GRU", "torch.nn.LSTM")):
        return False
    makers = (each.value for each in layers.called_objects(run))
    return not any(isinstance(each, Call) and "bidirectional" in each.keywords for each in makers)


def _factors(source: Ref) -> list[Ref]:
    """The operands of a matrix product."""
    value, step = source.value, applied(source)
    if step and step.subject and step.name in table.MATRIX_PRODUCTS:
        return [step.subject, *map(source.at, step.args)]
    return [source.at(each) for each in value.operands] if isinstance(value, Op) and value.operator == "@" else []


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
    if _has_memory_format(step.call):
        return False
    if step.subject and step.name in ("view", "reshape", "float", "to", "cuda"):
        return _is_contiguous(step.subject)
    return step.name in _MAKE_CONTIGUOUS


@fact(on_cycle=0)
def _least_rank(ref: Ref) -> int:
    """A matrix product has the dimensions of its larger operand, also where the other is unknown."""
    made = sources.local_sources(ref)
    return min((shapes.rank(each) or max(map(_least_rank, _factors(each)), default=0) for each in made), default=0)
