"""Transforms that are not constructed, or that get what they cannot take."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.tensors.python_types import batches, inference, proof
from torchwise.flow.tensors.python_types.targets import Target
from torchwise.flow.tensors.python_types.typed import Typed
from torchwise.rules.api.wrong_call.repairs import instantiate
from torchwise.rules.rule import Finding, quote
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import COMPOSE, DATASETS, TRANSFORMS

_PICTURES = frozenset({table.TENSOR, table.ARRAY, table.IMAGE})


def fault(ref: Ref, target: Target) -> Finding | None:
    call = ref.value
    assert isinstance(call, Call)
    if target.name == COMPOSE:
        steps = batches.steps(ref)
    elif target.name.startswith(DATASETS) and "transform" in call.keywords:
        steps = [ref.at(call.keywords["transform"])]
        if inference.name_of(steps[0]) == table.LIST and proof.is_proven(steps[0]):
            return Finding(steps[0], f"{quote(steps[0])} is a list, which cannot be called; put it in a `Compose`")
    else:
        return None
    for step in steps:
        if inference.name_of(step) == table.CLASS and proof.is_proven(step):
            message = f"{quote(step)} is a class, so each sample would be given to its constructor"
            return Finding(step, message, fixes=[instantiate(step.value)])
    refused = _first_refusal(steps, "")
    return (
        Finding(refused[0], f"The steps before it give {table.DESCRIPTIONS[refused[1]]}, but {_needs(refused[0])}")
        if refused
        else None
    )


def refusal(target: Target, typed: Typed) -> str | None:
    """Why the transform that is called does not take such an argument."""
    if typed.name not in _PICTURES or len(target.instances) != 1:
        return None
    transform = target.instances[0].origin
    steps = batches.steps(transform) or (transform,)
    refused = _first_refusal(steps, typed.name)
    return _needs(refused[0]) if refused and not _first_refusal(steps, "") else None


def _first_refusal(steps: Sequence[Ref], given: str) -> tuple[Ref, str] | None:
    for step in steps:
        known = TRANSFORMS.get(inference.name_of(step))
        if known and given and given not in known.takes:
            return (step, given) if proof.is_proven(step) else None
        given = known.gives or given if known else ""
    return None


def _needs(step: Ref) -> str:
    takes = sorted(TRANSFORMS[inference.name_of(step)].takes)
    return f"{quote(step)} needs {' or '.join(table.DESCRIPTIONS[each] for each in takes)}"
