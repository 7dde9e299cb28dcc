"""Holds a declaration against what torch really does with the same arguments."""

import torch

from torchwise.flow.tensors.tracing.applying import UNFIT
from torchwise.spec.shapes.abstract import Dtype, Many, Tensor, Unknown
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.promotion import VAGUE

RAISING = (Flaw.SHAPE, Flaw.DTYPE, Flaw.INDEX, Flaw.OVERFLOW, Flaw.TARGET_DTYPE, Flaw.ITEM, Flaw.ZERO_DIM)


def abstract(value):
    if isinstance(value, torch.Tensor):
        return Tensor(tuple(value.shape), str(value.dtype).removeprefix("torch."))
    if isinstance(value, torch.dtype):
        return Dtype(str(value).removeprefix("torch."))
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(abstract, value))
    if isinstance(value, dict):
        return {key: abstract(each) for key, each in value.items()}
    return value if value is None or value is ... or isinstance(value, int | float | str | slice) else Unknown()


def declared(declaration, args, kwargs):
    """Its result, its fault if it says that torch raises, or None if it does not know."""
    try:
        return declaration(*abstract(args), **abstract(kwargs))
    except MisfitError as fault:
        return fault if fault.flaw in RAISING else None
    except UNFIT:
        return None


def agrees(claim, real):
    if isinstance(claim, MisfitError):
        return False
    if isinstance(claim, Many):
        return all(agrees(claim.item, each) for each in real)
    if isinstance(claim, tuple | list):
        return isinstance(real, tuple | list) and len(claim) == len(real) and all(map(agrees, claim, real))
    if not isinstance(claim, Tensor):
        return not isinstance(claim, int) or claim == real
    if not isinstance(real, torch.Tensor) or claim.rank not in (None, real.dim()) or len(claim.shape) > real.dim():
        return False
    sizes = zip(reversed(claim.shape), reversed(real.shape), strict=False)
    is_typed = real.is_floating_point() if claim.dtype in VAGUE else claim.dtype in (None, abstract(real).dtype)
    return is_typed and all(ours == theirs for ours, theirs in sizes if isinstance(ours, int))


def is_complete(claim):
    if isinstance(claim, tuple | list):
        return all(map(is_complete, claim))
    return isinstance(claim, Tensor) and not claim.is_open and all(isinstance(each, int) for each in claim.shape)
