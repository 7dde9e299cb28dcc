"""Python asks a tensor for one value: its truth, a number, an index or a format."""

from __future__ import annotations

from typing import Any

from torchwise.flow.ir.values import Op, Value
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.spec.shapes.abstract import Tensor
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.promotion import is_float
from torchwise.spec.shapes.reducing import need_one_element


def as_number(m: Machine, held: Any, site: Value, use: str = "") -> None:
    if isinstance(held, Tensor) and not held.is_array:
        try:
            need_one_element(held, Flaw.SHAPE)
        except MisfitError as misfit:
            misfit.text = f"{use}, but has shape {held.text}" if use else misfit.text
            m.report(misfit, site, None, None)


def as_truth(m: Machine, held: Any, site: Value) -> None:
    if not isinstance(held, Tensor):
        return
    # A tensor that is compared with a string or a list gives a plain bool.
    if not (held.is_open and any(isinstance(each, Op) and each.operator in ("==", "!=") for each in site.walk())):
        as_number(m, held, site, "must be true or false as a whole")


def as_index(m: Machine, held: Any, site: Value) -> None:
    if isinstance(held, Tensor) and not held.is_array and is_float(held.dtype):
        m.report(MisfitError(Flaw.DTYPE, "needs an integer, but gets a tensor of floats", held), site, None, None)
    else:
        as_number(m, held, site)


def as_formatted(m: Machine, held: Any, site: Value) -> None:
    """A format such as `.3f` refuses even one element, if it has a dimension."""
    if isinstance(held, Tensor) and held.shape and not held.is_array:
        m.report(MisfitError(Flaw.SHAPE, f"formats a tensor of shape {held.text} as a number", held), site, None, None)
