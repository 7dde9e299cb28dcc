"""Edits that take a softmax or sigmoid off a loss's input, or change the loss to match."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.fixes import expressions
from torchwise.fixes.fix import Change, Changes
from torchwise.fixes.imports import spell
from torchwise.flow.ir.derived import is_derived
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Delete, Item, Name, Value
from torchwise.flow.resolve import activations
from torchwise.flow.resolve.layers import SEQUENTIAL
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors import loss_calls, scores
from torchwise.flow.tensors.loss_calls import LossCall
from torchwise.flow.tensors.scores import Score
from torchwise.spec.pytorch.losses import LOSS_FUNCTIONS, SIGMOIDS, SOFTMAXES, Loss


def pass_logits(group: Sequence[LossCall]) -> Changes:
    """Gives each loss the activation's own input where that is at hand, and else removes the activation."""
    bypassed = joined([_bypass(each) for each in group])
    return bypassed if bypassed is not None else joined([_remove(each, group[0].loss) for each in group[0].scores])


def take_logarithm(found: LossCall) -> Changes:
    """Turns each softmax that feeds only this kind of loss into a log-softmax."""
    return joined([_as_log_softmax(each, found.loss) for each in found.scores])


def use_logits_loss(group: Sequence[LossCall]) -> Changes:
    """`BCELoss` to `BCEWithLogitsLoss`. None if the criterion is also called on something else."""
    calls = {each.call.value for each in group}
    makers = dict.fromkeys(maker.value for each in group for maker in each.makers)
    for maker in makers:
        if any(each.value not in calls for each in activations.calls_of(Ref(maker))):
            return None
    return joined([_with_logits(maker) for maker in makers])


def respell(read: Value, dotted: str) -> Changes:
    """Changes `nn.Old` to `nn.New`, or a bare `Old` to the file's way of spelling `dotted`."""
    if isinstance(read, Attr):
        return expressions.rename(read, dotted.rpartition(".")[2])
    spelling = spell(dotted, read)
    return joined([expressions.replace(read, spelling.text), spelling.changes])


def joined(parts: Sequence[Changes]) -> list[Change] | None:
    return None if None in parts else list(dict.fromkeys(change for part in parts for change in part or ()))


def _bypass(found: LossCall) -> Changes:
    given, step = found.input.value, found.scores[0].step
    inner = _input_of(found.scores[0])
    if inner is None or len(found.scores) > 1 or step.value.function is not given.function:
        return None
    if step.value in given.walk():
        return expressions.keep_only(step.value, inner)
    holder = step.value.parent
    if not (isinstance(given, Name) and isinstance(inner, Name) and given.definitions == (holder,)):
        return None
    assert isinstance(holder, Binding)
    between = given.function.body.values[inner.order + 1 : given.order]
    takers = (
        each.target if isinstance(each, Delete) else each for each in between if isinstance(each, Binding | Delete)
    )
    is_rebound = any(getattr(each, "name", "") == inner.name for each in takers)
    return None if is_rebound else expressions.replace(given, inner.name)


def _input_of(score: Score) -> Value | None:
    if is_derived(score.step.value) or score.name not in SOFTMAXES | SIGMOIDS or score.name.endswith("_"):
        return None
    given = scores.applied(score.step)[0].input
    return given.value if given else None


def _remove(score: Score, loss: Loss) -> Changes:
    if not loss_calls.only_feeds(score, loss):
        return None
    if inner := _input_of(score):
        return expressions.keep_only(score.step.value, inner)
    layer = score.origin.value
    is_stage = isinstance(layer.parent, Call) and callee_name(layer.parent) == SEQUENTIAL
    if is_stage and isinstance(layer.parent, Call) and len(layer.parent.args) > 1:
        is_indexed = any(isinstance(use.consumer, Item) for use in activations.module_uses(Ref(layer.parent)).uses)
        return None if is_indexed else expressions.remove_argument(layer.parent, layer)
    return None


def _as_log_softmax(score: Score, loss: Loss) -> Changes:
    origin = score.origin.value
    if score.name not in ("softmax", "Softmax") or not isinstance(origin, Call):
        return None
    if not loss_calls.only_feeds(score, loss):
        return None
    return respell(origin.func, "torch.nn.LogSoftmax" if score.name == "Softmax" else "torch.nn.functional.log_softmax")


def _with_logits(maker: Value) -> Changes:
    if isinstance(maker, Call) and callee_name(maker) == Loss.BCE.value:
        return respell(maker.func, Loss.BCE_WITH_LOGITS.value)
    is_function = qualified_name(maker) == LOSS_FUNCTIONS[Loss.BCE.value]
    return respell(maker, LOSS_FUNCTIONS[Loss.BCE_WITH_LOGITS.value]) if is_function else None
