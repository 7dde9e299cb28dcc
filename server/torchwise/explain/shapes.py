"""Words a traced tensor or Module."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchwise.explain.markdown import code
from torchwise.flow.tensors.tracing import summaries
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Instance
from torchwise.spec.shapes.abstract import Tensor
from torchwise.spec.shapes.promotion import VAGUE
from torchwise.spec.shapes.sizes import Formula, may_be_short, usual

_MOST_LAYERS, _LONGEST_SHAPE = 12, 120


def dtype_of(x: Tensor) -> str | None:
    return None if x.dtype in VAGUE else x.dtype


def has_shape(held: Any) -> bool:
    """Enough is known of it to be worth showing."""
    return isinstance(held, Tensor) and (not held.is_open or any(str(each) != "?" for each in held.shape))


def tensor_phrase(x: Tensor) -> str:
    """Follows the word "Tensor"."""
    shape = "" if not has_shape(x) else " with no dimensions" if x.rank == 0 else f" of shape {_shape(x)}"
    return f"{shape}{', ' if shape else ' of '}{dtype}" if (dtype := dtype_of(x)) else shape


def batch_note(x: Tensor) -> str | None:
    first = x.shape[0] if x.shape else 1
    is_batch = isinstance(first, Formula) and str(first) == "batch" and may_be_short(first)
    return f"`batch` is {usual(first)}, or less in the last one" if is_batch else None


def module_facts(m: Machine, module: Instance) -> Iterator[str]:
    given, result = summaries.example(m, module)
    ends = [f"{verb} {_shape(each)}" for verb, each in (("takes", given), ("gives", result)) if has_shape(each)]
    if ends:
        yield ", and ".join(ends)
    if count := summaries.parameter_count(m, module):
        yield f"has {count:,} parameter{'s' * (count != 1)}"
    if children := summaries.children(m, module):
        listed = [code(f"{name}: {summaries.spelling(m, each)}") for name, each in children[:_MOST_LAYERS]]
        more = f" and {len(children) - _MOST_LAYERS} more" if len(children) > _MOST_LAYERS else ""
        yield f"holds {', '.join(listed)}{more}"


def _shape(x: Tensor) -> str:
    """A symbol's name is the user's text."""
    return x.text if all(str(each).isalnum() for each in x.shape) else code(x.text, _LONGEST_SHAPE)
