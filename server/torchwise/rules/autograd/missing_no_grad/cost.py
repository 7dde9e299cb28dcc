"""Whether the graph of an idle pass costs enough for a warning."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from torchwise.flow.autograd.fate import fate, fates_of_numbers, feeds_loss, outside_models
from torchwise.flow.autograd.lineage import lineage
from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import Call, Collection, Const, Element, Item, Loop, Param, Read, Value
from torchwise.flow.models import trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.resolve import sources
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.autograd.missing_no_grad.idle_passes import (
    IdlePass,
    computes_for_others,
    idle_pass,
    stands_in_training,
)
from torchwise.rules.autograd.missing_no_grad.model_size import is_light
from torchwise.spec.pytorch.autograd import CHOICES, MADE_UP, TAKE_ONLY_FORM
from torchwise.spec.topics import Topic, suggests

_SIZES = ("shape", "size", "numel")


@remembered(on_cycle=False, in_any_run=True)
def is_costly(call: Call) -> bool:
    idle = idle_pass(call)
    assert idle is not None
    if idle.fate.backward or computes_for_others(call.function) or _is_only_checked(idle) or _is_probe(idle):
        return False
    return any(_is_costly_in(each, idle) for each in nesting.activations(idle.model_call, _loops))


def _is_costly_in(context: Ref, idle: IdlePass) -> bool:
    is_in_step, loops = _is_in_training_step(context), _loops(context)
    if feeds_loss(idle.model_call):
        return False  # a target: the step's own graph is as large
    assert isinstance(context.value, Call)
    given = [context.at(each) for each in context.value.arguments]
    inputs = list(lineage(given))
    is_single = any(_adds_batch_of_one(each.value) for each in inputs) or _gives_one_choice(idle)
    is_one_sample = is_single or _steers_environment(idle) or _is_one_sequence(context, loops, inputs)
    if is_one_sample and (module := called_module(context)) and is_light(module):
        is_prediction = bool(idle.switch) and not _steers_environment(idle)
        return is_prediction and _predicts_with_loaded_weights(context, is_made_up=False)
    if outside_models(idle.fate.kept):
        return True
    if (is_in_step and not idle.switch) or _steers_environment(idle):
        return False
    signs = bool(loops and idle.switch), any(_draws_data(each, inputs) for each in loops)
    # A helper for one sample, in a loop of its callers, needs both.
    if all(signs) or (any(signs) and (idle.call.loops() or not is_single)):
        return True
    is_made_up = all(map(_is_made_up, given))
    if _predicts_with_loaded_weights(context, is_made_up=is_made_up):
        return bool(idle.switch) or not is_single
    # A function that nobody is seen to call is judged as if it ran over data.
    outermost = nesting.sites(context)[-1].value.function
    is_open = not loops and any(isinstance(each.value, Param) and each.value.function is outermost for each in inputs)
    return is_open and not (is_single or is_made_up) and bool(idle.switch or suggests(outermost.name, Topic.EVALUATION))


def _is_one_sequence(context: Ref, loops: Sequence[Ref], inputs: Sequence[Ref]) -> bool:
    """Its loop feeds each output back in, and no loop around that one draws batches."""
    site = nesting.site_beside(context, loops[0]) if loops else None
    reads = (each for each in site.value.walk() if isinstance(each, Read)) if site else ()
    is_fed_back = site and any(each.order > site.value.order for read in reads for each in read.carried)
    return bool(is_fed_back) and not any(_draws_data(each, inputs) for each in loops[1:])


def _loops(context: Ref) -> list[Ref]:
    return [each for each in nesting.loops_around(context) if _is_long(each.value)]


def _is_long(loop: Value) -> bool:
    """A loop that is left at once, or runs over a few things that are written out, is as good as none."""
    assert isinstance(loop, Loop)
    return loop.repeats and not (isinstance(loop.iterable, Collection) and loop.iterable.is_exact)


def _is_in_training_step(context: Ref) -> bool:
    for site in nesting.sites(context):
        if (is_in := stands_in_training(site)) or site.value.loops():
            return is_in
    return False


def _is_only_checked(idle: IdlePass) -> bool:
    """A smoke test, or the check of an export."""
    statements = [each.value.statement for each in outside_models(idle.fate.cuts)]
    checks = (isinstance(each.node, cst.Assert) or any(map(_compares, each.values)) for each in statements)
    return bool(statements) and not idle.fate.unseen and all(checks)


def _is_probe(idle: IdlePass) -> bool:
    """Only the size of its output is used."""
    later = [fate(each) for each in outside_models(idle.fate.cuts)]
    is_measured = (any(getattr(use.consumer, "name", "") in _SIZES for use in each.uses) for each in later)
    goes_on = (each.cuts or each.unseen or each.escapes or each.kept or each.backward for each in later)
    is_handed_on = idle.fate.kept or not all(map(called_module, idle.fate.unseen))
    return bool(later) and all(is_measured) and not (any(goes_on) or is_handed_on)


def _compares(value: Value) -> bool:
    name = callee_name(value)
    return name.startswith(("torch.testing.", "numpy.testing.")) or name in ("torch.allclose", "numpy.allclose")


def _steers_environment(idle: IdlePass) -> bool:
    """Its numbers are the action in `environment.step(action)`, and it is no loss that a scheduler steps on."""
    taken = (each.value for found in fates_of_numbers(idle.model_call) for each in found.unseen)
    return any(isinstance(each, Call) and each.name == "step" and not each.is_discarded for each in taken)


def _draws_data(loop: Ref, inputs: Sequence[Ref]) -> bool:
    """The input is the loop's element, the next one of an iterator, or is picked by the loop's index."""
    head = loop.value
    assert isinstance(head, Loop)
    inside = [each for each in inputs if nesting.is_inside(each, loop)]
    if head.iterable is None or callee_name(head.iterable) == "range":
        picks = (each.at(each.value.index) for each in inside if isinstance(each.value, Item))
        return any(callee_name(each) == "next" for each in inside) or any(
            each.value is head.element for each in lineage(picks)
        )
    return any(isinstance(each.value, Element) and each.value.base is head.iterable for each in inputs)


def _adds_batch_of_one(value: Value) -> bool:
    """`x.unsqueeze(0)`, `x[None]`, `x.view(1, -1)` or `torch.tensor([x])`."""
    if isinstance(value, Item):
        index = value.index.items[0] if isinstance(value.index, Collection) and value.index.items else value.index
        return _is_literal(index, None) or getattr(index, "name", "") == "newaxis"
    if not (isinstance(value, Call) and value.arguments):
        return False
    given = value.arguments[0]
    if value.name in ("unsqueeze", "unsqueeze_", "expand_dims"):
        return _is_literal(value.arguments[-1], 0)
    if value.name in ("tensor", "FloatTensor", "Tensor", "array"):
        return isinstance(given, Collection) and given.is_exact and len(given.items) == 1
    return value.name in ("view", "reshape") and _is_literal(given, 1)


def _is_literal(value: Value, literal: object) -> bool:
    return isinstance(value, Const) and value.value == literal


def _gives_one_choice(idle: IdlePass) -> bool:
    """`argmax().item()` works only for one sample."""
    choices = (each for each in outside_models(idle.fate.cuts) if getattr(each.value, "name", "") in CHOICES)
    takers = (use.consumer for each in choices for use in fate(each).uses if use.ref.value is each.value)
    return any(getattr(each, "name", "") in ("item", "int") for each in takers)


def _is_made_up(given: Ref) -> bool:
    for source in sources.local_sources(given):
        value = source.value
        if isinstance(value, Call) and value.name in TAKE_ONLY_FORM and value.receiver:
            return _is_made_up(source.at(value.receiver)) if value.receiver.order < given.value.order else True
        if not (isinstance(value, Const) or callee_name(value) in MADE_UP):
            return False
    return True


def _predicts_with_loaded_weights(context: Ref, *, is_made_up: bool) -> bool:
    """A script that also trains needs that memory anyway, and a demo on noise gets its weights from a factory."""
    module = called_module(context)
    outermost = nesting.sites(context)[-1].value.function
    if module is None or (outermost.is_module_level and outermost.module.mentioning("backward")):
        return False
    return any(not is_made_up or each.value.function is outermost for each in trainable.loadings(module))
