"""The commonest distributions. Each holds a tensor that is like one of its samples."""

from __future__ import annotations

from typing import Any

from torchwise.spec.shapes.abstract import Record, Tensor
from torchwise.spec.shapes.declaring import broadcast, declare, sizes, tensor
from torchwise.spec.shapes.promotion import FLOATING

_KIND, _HOME = "distribution", "torch.distributions"


@declare("Normal normal.Normal", _HOME)
def _normal(loc: Any, scale: Any, validate_args: Any = None) -> Record:
    return Record(_KIND, broadcast(loc, scale).typed(FLOATING))


@declare("Categorical categorical.Categorical", _HOME)
def _categorical(probs: Any = None, logits: Any = None, validate_args: Any = None) -> Record:
    x = tensor(logits if probs is None else probs)
    return Record(_KIND, x.shaped(x.shape[:-1]).typed("int64"))


@declare("sample rsample", _KIND)
def _sample(distribution: Record, sample_shape: Any = ()) -> Tensor:
    x, leading = tensor(distribution.held), sizes([sample_shape])
    return x.shaped(x.shape if x.is_open else (*leading, *x.shape))


declare("log_prob", _KIND)(lambda distribution, value: broadcast(distribution.held, value).typed(FLOATING))
declare("entropy", _KIND)(lambda distribution: distribution.held.typed(FLOATING))
