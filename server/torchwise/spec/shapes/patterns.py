"""einops."""

from __future__ import annotations

import re
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Tensor
from torchwise.spec.shapes.declaring import closed, declare, layer, need_same, size
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.joining import stack
from torchwise.spec.shapes.products import with_rank
from torchwise.spec.shapes.sizes import Size, fresh, product, quotient

_REST = "..."


@declare("rearrange repeat", "einops")
def _rearrange(tensor: Any, pattern: Any, **lengths: Any) -> Tensor:
    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise UnsureError
    left, right = map(_groups, pattern.split("->"))
    given = stack(tensor) if isinstance(tensor, tuple | list) else tensor
    x = closed(given) if [_REST] in left else with_rank(given, len(left))
    named: dict[str, Size] = {name: size(each) for name, each in lengths.items()}
    at, count = left.index([_REST]) if [_REST] in left else len(left), len(x.shape) - len(left) + 1
    if count < 0:
        raise UnsureError
    rest = x.shape[at : at + count]
    for group, whole in zip(left[:at] + left[at + 1 :], x.shape[:at] + x.shape[at + count :], strict=True):
        named |= {name: int(name) for name in group if name.isdigit()}
        known, missing = product(named[each] for each in group if each in named), [e for e in group if e not in named]
        text = f"cannot read the {whole} of {x.text} as `({' '.join(group)})`"
        if not missing:
            need_same(whole, known, lambda: text, x)  # noqa: B023
        elif len(missing) > 1:
            raise UnsureError
        elif isinstance(whole, int) and isinstance(known, int) and known and whole % known:
            raise MisfitError(Flaw.SHAPE, text, x)
        else:
            named[missing[0]] = whole if known == 1 else quotient(whole, known) or fresh(missing[0])
    named |= {_REST: product(rest)} | {name: int(name) for group in right for name in group if name.isdigit()}
    if any(name not in named for group in right for name in group):
        raise UnsureError
    sizes = (rest if group == [_REST] else [product(named[name] for name in group)] for group in right)
    return x.shaped(each for group in sizes for each in group)


def _groups(side: str) -> list[list[str]]:
    """An ellipsis in brackets gets a 1 beside it, to tell it from a bare one."""
    found = re.findall(r"\(([^)]*)\)|([^\s()]+)", side)
    return [[name] if name else ["1", _REST] if group.strip() == _REST else group.split() for group, name in found]


@declare("reduce", "einops")
def _reduce(tensor: Any, pattern: Any, reduction: Any, **lengths: Any) -> Tensor:
    result = _rearrange(tensor, pattern, **lengths)
    return result if reduction in ("mean", "max", "min") else result.typed(None)


layer("Rearrange", "einops.layers.torch")(
    lambda pattern, **named: Layer(lambda input: _rearrange(input, pattern, **named))
)
layer("Reduce", "einops.layers.torch")(lambda *given, **named: Layer(lambda input: _reduce(input, *given, **named)))
