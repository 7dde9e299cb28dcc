"""What each loss needs of its input and target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Tensor, anything
from torchwise.spec.shapes.declaring import (
    broadcast,
    functional,
    layer,
    need_below,
    need_dtype,
    need_float,
    need_indices,
    need_rank,
    need_shape,
    tensor,
)
from torchwise.spec.shapes.elementwise import need_alternatives
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.promotion import VAGUE, floated, is_float, is_whole, promoted
from torchwise.spec.shapes.sizes import Role, role_of, usual

#: Gives the loss of each element, before any reduction.
_Unreduced = Callable[..., Tensor]
_REDUCTIONS = ("none", "mean", "sum", "batchmean", "elementwise_mean")
_LEGACY = ("reduce", "size_average")
_WEIGHTS_FIRST = ("CrossEntropyLoss", "NLLLoss", "BCELoss")


def _loss(functions: str, layers: str, inputs: int = 2) -> Callable[[_Unreduced], _Unreduced]:
    def declare(unreduced: _Unreduced) -> _Unreduced:
        def function(*given: Any, reduction: Any = "mean", **options: Any) -> Tensor:
            if isinstance(reduction, str) and reduction not in _REDUCTIONS and options.keys().isdisjoint(_LEGACY):
                raise MisfitError(Flaw.CALL, f'takes the reduction "none", "mean" or "sum", but gets "{reduction}"')
            each = unreduced(*given[:inputs], **options)
            is_unclear = len(given) > inputs + 1 or "reduce" in options or not isinstance(reduction, str)
            return anything(each.dtype) if is_unclear else each if reduction == "none" else Tensor((), each.dtype)

        def make(*settings: Any, **options: Any) -> Layer:
            if len(settings) == 1 and layers.startswith(_WEIGHTS_FIRST):
                options["weight"] = settings[0]
            options |= {"reduce": True} if len(settings) > 1 else {}
            return Layer(lambda *given, **named: function(*given, **options | named))

        functional(functions)(function)
        layer(layers)(make)
        return unreduced

    return declare


def need_pairs(x: Tensor, y: Tensor) -> None:
    """A column against a row of the same length broadcasts to a square."""
    for column, row in ((x, y), (y, x)):
        is_pair = (column.rank, row.rank) == (2, 1) and column.shape[1] == 1 and 1 not in (column.shape[0], *row.shape)
        if (is_pair and not usual(column.shape[0] - row.shape[0])) or _is_score_per_sample(column, row):
            text = f"compares {x.text} with {y.text}, so every prediction meets every target"
            raise MisfitError(Flaw.LOSS_BROADCAST, text, column, row, conversion=".squeeze(-1)")


def _is_score_per_sample(x: Tensor, y: Tensor) -> bool:
    """A layer gave one score for each sample of an unknown input, and `y` has one number for each."""
    is_single = x.is_open and x.shape == (1,) and role_of(x.shape[0]) is Role.FEATURES
    return is_single and y.rank == 1 and y.shape[0] != 1


@_loss("mse_loss l1_loss smooth_l1_loss huber_loss", "MSELoss L1Loss SmoothL1Loss HuberLoss")
def _distance(input: Any, target: Any, **_: Any) -> Tensor:
    x, y = tensor(input), tensor(target)
    need_pairs(x, y)
    if is_whole(y.dtype):
        need_float(x)
    return broadcast(x, y).typed(promoted([x.shaped((1,)), y.shaped((1,))]) if x.dtype == y.dtype else None)


@_loss(
    "kl_div poisson_nll_loss soft_margin_loss hinge_embedding_loss",
    "KLDivLoss PoissonNLLLoss SoftMarginLoss HingeEmbeddingLoss",
)
def _pointwise(input: Any, target: Any, **_: Any) -> Tensor:
    x, y = tensor(input), tensor(target)
    return broadcast(x, y).typed(floated(x) if x.dtype == y.dtype else None)


@_loss("binary_cross_entropy", "BCELoss")
def _of_probabilities(input: Any, target: Any, **options: Any) -> Tensor:
    result, x, y = _binary(input, target, **options), tensor(input), tensor(target)
    try:
        need_dtype(y, x.dtype, "its probabilities are", x)
    except MisfitError as fault:
        fault.flaw = Flaw.TARGET_DTYPE
        raise
    return result


@_loss("binary_cross_entropy_with_logits", "BCEWithLogitsLoss")
def _binary(input: Any, target: Any, *, weight: Any = None, pos_weight: Any = None, **_: Any) -> Tensor:
    x, y = tensor(input), tensor(target)
    for each in (weight, pos_weight):
        if isinstance(each, Tensor):
            broadcast(x, each)
    if _is_score_per_sample(x, y):
        text = f"needs a target of shape {x.text}, but gets {y.text}"
        raise MisfitError(Flaw.SHAPE, text, y, x, not isinstance(y.shape[0], int), ".unsqueeze(-1)")
    if not x.is_open:
        try:
            need_shape(y, x.shape, "a target", x)
        except MisfitError as fault:
            fault.conversion = (
                ".unsqueeze(-1)" if x.shape == (*y.shape, 1) else ".squeeze(-1)" if y.shape == (*x.shape, 1) else None
            )
            raise
    if is_whole(y.dtype) and not y.is_array:
        raise MisfitError(Flaw.TARGET_DTYPE, f"needs float targets, but gets {y.dtype}", y, conversion=".float()")
    need_float(x)
    return x.typed(x.dtype if y.dtype in (x.dtype, None) else None)


def _need_class_weights(x: Tensor, weight: Any) -> None:
    if isinstance(weight, Tensor) and x.rank:
        need_shape(weight, (x.shape[min(1, x.rank - 1)],), "class weights", x)


@_loss("nll_loss multi_margin_loss", "NLLLoss NLLLoss2d MultiMarginLoss")
def _by_index(input: Any, target: Any, *, ignore_index: Any = -100, weight: Any = None, **_: Any) -> Tensor:
    x, y = tensor(input), tensor(target)
    need_float(x)
    if x.rank and not (x.rank == 1 and y.shape == (1,)):
        try:
            need_shape(y, (x.shape[0], *x.shape[2:]) if x.rank > 1 else (), "class indices", x)
        except MisfitError as fault:
            fault.text += f", for scores of shape {x.text}"
            fault.conversion = ".squeeze(1)" if y.rank == x.rank > 1 and y.shape[1] == 1 else None
            raise
    if y.dtype not in (None, "int64", "uint8") and not y.is_array:
        text = f"needs int64 class indices, but gets {'floats' if y.dtype in VAGUE else y.dtype}"
        raise MisfitError(Flaw.TARGET_DTYPE, text, y, conversion=".long()")
    _need_class_weights(x, weight)
    # A criterion's weights are a buffer, which `.float()` on the criterion would convert from another float.
    if isinstance(weight, Tensor) and weight.dtype != "float32":
        try:
            need_dtype(weight, x.dtype, "as weights for scores of", x)
        except MisfitError as fault:
            fault.text = f"has class weights of {weight.dtype}, which must have the scores' dtype"
            fault.is_presumed = is_float(weight.dtype)
            raise
    if x.rank and isinstance(ignore_index, int) and ignore_index != y.top:
        need_below(y, x.shape[min(1, x.rank - 1)], "classes")
    return y.typed(x.dtype) if x.is_open else x.shaped((*x.shape[: x.rank != 1], *x.shape[2:]))


@_loss("cross_entropy", "CrossEntropyLoss")
def _cross_entropy(input: Any, target: Any, **options: Any) -> Tensor:
    """A float target of the scores' own shape holds probabilities."""
    x, y = tensor(input), tensor(target)
    if x.rank == y.rank == 2 and is_float(y.dtype) and y.shape[1] == 1:
        need_alternatives(x, 1, "the loss is always 0", None)
    is_other_rank = None not in (x.rank, y.rank) and x.rank != y.rank
    if is_whole(y.dtype) or is_other_rank or (x.is_open and y.rank == 1 and len(x.shape) > 1):
        return _by_index(x, y, **options)
    if x.is_open or y.is_open:
        return anything(x.dtype)
    if x.rank == 2 and y.shape[1] == 1 and isinstance(x.shape[1], int) and x.shape[1] > 1:
        return _by_index(x, y, **options)
    if is_float(y.dtype):
        need_shape(y, x.shape, "probabilities", x)
    _need_class_weights(x, options.get("weight"))
    return x.shaped((*x.shape[: x.rank != 1], *x.shape[2:])).typed(x.dtype if y.dtype in (x.dtype, None) else None)


def _unchecked(input: Any, *_: Any, **__: Any) -> Tensor:
    return anything(floated(tensor(input)))


@_loss("multilabel_margin_loss", "MultiLabelMarginLoss")
def _by_labels(input: Any, target: Any, **_: Any) -> Tensor:
    need_indices(tensor(target), ["int64"])
    return _unchecked(input)


@_loss("multilabel_soft_margin_loss", "MultiLabelSoftMarginLoss")
def _by_each_label(input: Any, target: Any, **_: Any) -> Tensor:
    broadcast(input, target)
    return _unchecked(input)


@_loss("triplet_margin_loss margin_ranking_loss", "TripletMarginLoss MarginRankingLoss", 3)
def _of_one_rank(*given: Any, **_: Any) -> Tensor:
    first, *others = map(tensor, given)
    for each in others if first.rank is not None else ():
        need_rank(each, len(first.shape), what="another of its inputs")
    broadcast(*given)
    return _unchecked(first)


@_loss("cosine_embedding_loss", "CosineEmbeddingLoss", 3)
def _by_angle(input1: Any, input2: Any, target: Any, **_: Any) -> Tensor:
    need_rank(y := tensor(target), 0, 1, what="its target")
    for each in (input1, input2):
        need_rank(tensor(each), *((1, 2) if y.rank is None else (y.rank + 1,)))
    broadcast(input1, input2)
    return _unchecked(input1)


@_loss("ctc_loss", "CTCLoss", 4)
def _aligned(log_probs: Any, targets: Any, input_lengths: Any, target_lengths: Any, **_: Any) -> Tensor:
    need_rank(x := tensor(log_probs), 2, 3)
    for each in (input_lengths, target_lengths):
        if isinstance(each, Tensor) and each.rank == 1 and x.rank:
            need_shape(each, x.shape[1:2] if x.rank == 3 else (1,), "lengths", x)
    return _unchecked(x)


_loss("gaussian_nll_loss", "GaussianNLLLoss", 3)(_unchecked)
_loss("triplet_margin_with_distance_loss", "TripletMarginWithDistanceLoss", 3)(_unchecked)
