"""What a library's trainer is given to train. Its `train()` or `fit()` stands for a whole loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const
from torchwise.flow.resolve import (
    activations,
    calls,
    classes,
    constants,
    containers,
    library_objects,
    objects,
    sources,
    uses,
)
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.resolve.uses import Use
from torchwise.spec.libraries import lightning, transformers
from torchwise.spec.training_stack import FITTING_METHODS, SCALING_PRECISIONS

_PACKAGES = ("transformers", "trl", "lightning", "pytorch_lightning")


class Fit(NamedTuple):
    at: Ref
    trainer: Ref
    #: The call that hands the model over. The trainer gets it in the state that it has there.
    start: Ref
    model: Ref
    #: None if the trainer builds its own.
    optimizer: Ref | None
    #: The setting that makes it scale the loss for float16.
    scaling: Ref | None


def fits(call: Call) -> Iterator[Fit]:
    """For a call that runs a trainer's loop: what it trains, under each chain of callers."""
    if call.name not in FITTING_METHODS.values() or call.receiver is None or not any(map(is_mentioned, _PACKAGES)):
        return
    kind = library_objects.library_class(call.receiver)
    for ref in nesting.contexts(call) if FITTING_METHODS.get(kind) == call.name else ():
        trainer = ref.at(call.receiver)
        made = objects.objects(trainer)
        if len(made) == 1 and isinstance(made[0].value, Call) and not _builds_in_own_way(made[0]):
            found = (
                _of_lightning(ref, trainer) if kind == lightning.TRAINER else _of_transformers(ref, trainer, made[0])
            )
            yield from [found] if found else ()


def fits_of(owner: Class) -> Iterator[Fit]:
    """The known ones that are given an instance of a LightningModule, or whose trainer has one of a callback."""
    for instance in activations.instances(owner):
        for use in uses.follow(instance, _module_or_trainer).uses:
            call = use.passed_to or use.method_call
            yield from fits(call) if call else ()


def _module_or_trainer(use: Use) -> Iterator[Ref]:
    is_callback = use.passed_to and callee_name(use.passed_to) == lightning.TRAINER
    yield from [use.ref.at(use.consumer)] if is_callback else activations.same_module(use)


def builds_no_optimizer(made: Ref) -> bool:
    """A call makes a trainer, and gives it the optimizer to use."""
    is_given = isinstance(made.value, Call) and "optimizers" in made.value.keywords
    return is_given and library_objects.library_class(made) == transformers.TRAINER and not _builds_in_own_way(made)


def _builds_in_own_way(made: Ref) -> bool:
    cls = objects.class_of(made)
    methods = ("__init__", "create_optimizer", "create_optimizer_and_scheduler", *FITTING_METHODS.values())
    return cls is not None and any(classes.method(classes.lineage(cls), each) for each in methods)


def _of_lightning(ref: Ref, trainer: Ref) -> Fit | None:
    model = calls.option(ref, 0, "model")
    if model is None:
        return None
    is_plain = all(map(_is_plain_strategy, library_objects.settings(trainer, "strategy")))
    precisions = library_objects.settings(trainer, "precision") if is_plain else []
    scaling = next((each for each in precisions if _text(each) in SCALING_PRECISIONS), None)
    return Fit(ref, trainer, ref, model, None, scaling)


def _is_plain_strategy(setting: Ref) -> bool:
    return _text(setting).startswith(("ddp", "auto"))


def _text(setting: Ref) -> str:
    literal: Const | None = constants.constant(setting)
    return str(literal.value) if literal else ""


def _of_transformers(ref: Ref, trainer: Ref, made: Ref) -> Fit | None:
    assert isinstance(made.value, Call)
    model, arguments = calls.option(made, 0, "model"), calls.option(made, 1, "args")
    if model is None or made.value.has_unpacking or "peft_config" in made.value.keywords:
        return None  # with that, the trainer adds adapters
    pair = calls.option(made, None, "optimizers")
    firsts = [each for source in sources.sources(pair) for each in containers.select((source, 0)) or ()] if pair else []
    flags = library_objects.settings(arguments, "fp16") if arguments else []
    scaling = flags[0] if flags and all(map(constants.truth, flags)) else None
    return Fit(ref, trainer, made, model, firsts[0] if len(firsts) == 1 else None, scaling)
