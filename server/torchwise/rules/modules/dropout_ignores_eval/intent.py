"""Whether the program turns a dropout off by other means, or wants it on."""

from __future__ import annotations

import libcst as cst

from torchwise.flow.control import nesting
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Choice, Const, Definition, Name, Op, Param, Read, Store, Value
from torchwise.flow.resolve import activations, attributes, callers, constants, sources, uses
from torchwise.flow.tensors import purity
from torchwise.rules.remarks import comments_at
from torchwise.spec.pytorch.modules import speaks_of_lasting_dropout
from torchwise.spec.topics import Topic, suggests


@fact(on_cycle=False)
def is_switched(ref: Ref) -> bool:
    """A condition around it, its uses or every call of its function may tell training from evaluation."""
    reads = getattr(ref.value.parent, "reads", ())
    if _is_under_mode_test(ref.value) or (reads and all(map(_is_under_mode_test, reads))):
        return True
    frames = callers.callers(ref.value.function).frames
    return bool(frames) and all(each.call and is_switched(each.call) for each in frames)


def may_be_switched_off(rate: Value) -> bool:
    """The program can set the rate to 0 for evaluation."""
    for each in (step.value for step in sources.trail(rate)):
        is_late = each.function.name != "__init__"
        if _reads_training(each) or (is_late and isinstance(each, Definition | Const) and _is_under_mode_test(each)):
            return True
        if is_late and isinstance(each, Store) and not each.function.is_module_level:
            return True
    return any(
        isinstance(each.value, Param) and each.value.function.name != "__init__" for each in sources.sources(rate)
    )


def is_wanted(call: Call) -> bool:
    """The author says that it is meant to stay on, or the program draws several outputs for one input."""
    function, cls = call.function, attributes.enclosing_class(call.function)
    scopes = [function, cls.scope] if cls else [function]
    described = (each.node for each in scopes if isinstance(each.node, cst.FunctionDef | cst.ClassDef))
    texts = [comments_at(call), *(each.name for each in scopes), *(each.get_docstring() or "" for each in described)]
    return any(map(speaks_of_lasting_dropout, texts)) or _is_sampled(function)


@remembered(on_cycle=False, in_any_run=True)
def _is_sampled(function: Function) -> bool:
    sites = (frame.call for frame in activations.activations(function) if frame.call)
    return any(_draws_samples(site) or _is_sampled(site.function) for site in sites)


def _draws_samples(run: Call) -> bool:
    """A loop that trains nothing repeats it on the same input, and collects the outputs."""
    loop = next(iter(run.loops()), None)
    if loop is None or not run.args or not purity.only_repeats(loop):
        return False
    reads = (part for each in run.children() for part in each.walk() if isinstance(part, Read))
    if any(each and loop.holds(each) for read in reads for each in (*read.definitions, *read.carried)):
        return False
    if any(getattr(step.value, "name", "") in ("backward", "step") for step in nesting.steps_in(Ref(loop))):
        return False
    found = uses.follow(run, lambda use: [use.ref.at(step)] if (step := use.method_call or use.passed_to) else ())
    return any(use.wrapping or getattr(use.consumer, "operator", "") == "+" for use in (*found.uses, *found.passages))


def _is_under_mode_test(value: Value) -> bool:
    return any(_may_tell_mode(test) for test, _ in constants.conditions(value))


def _may_tell_mode(test: Value) -> bool:
    """It reads `training`, an argument of the pass, or an attribute that changes after construction."""
    if _reads_training(test) or (isinstance(test, Call) and test.name == "is_grad_enabled"):
        return True
    if isinstance(test, Choice):
        return any(map(_may_tell_mode, test.options))
    if isinstance(test, Op):
        subject, other = test.operands[0], test.operands[-1]
        is_choice = isinstance(other, Const) and isinstance(other.value, str | bool)
        return is_choice and (_names_mode(other.text) or _may_tell_mode(subject))
    return isinstance(test, Read) and any(_varies(each.value) for each in sources.trail(test, into_callers=False))


def _varies(value: Value) -> bool:
    if isinstance(value, Param | Store):
        return value.function.name != "__init__" and not getattr(value, "is_receiver", False)
    return isinstance(value, Name | Attr) and _names_mode(value.name)


def _names_mode(name: str) -> bool:
    return suggests(name, Topic.TRAINING) or suggests(name, Topic.EVALUATION)


def _reads_training(value: Value) -> bool:
    trails = (sources.trail(part, into_callers=False) for part in value.walk() if isinstance(part, Read))
    parts = (part for trail in trails for step in trail for part in step.value.walk())
    return any(isinstance(part, Attr) and part.name == "training" for part in parts)
