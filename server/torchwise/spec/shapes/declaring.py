"""How operations are declared, and the checks that declarations share.

A declaration is a function with the operation's own signature. It raises `MisfitError` only for what is wrong for
every value of the symbols, and `UnsureError` where an argument is not known well enough.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

from torchwise.spec.shapes.abstract import Layer, Many, Some, Tensor, Unknown, anything
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.promotion import VAGUE, cast_to, is_float, is_whole
from torchwise.spec.shapes.sizes import Formula, Size, always_differ, fresh, may_be_short, symbols, usual

F = TypeVar("F", bound=Callable[..., Any])

#: By qualified name. Methods are `Tensor.name`, `ndarray.name`, or those of a `Record`.
OPERATIONS: dict[str, Callable[..., Any]] = {}
LAYERS: dict[str, Callable[..., Layer]] = {}


def declare(names: str, *owners: str) -> Callable[[F], F]:
    def register(declaration: F) -> F:
        OPERATIONS.update({f"{owner}.{name}": declaration for owner in owners for name in names.split()})
        return declaration

    return register


def op(names: str) -> Callable[[F], F]:
    """A function of `torch` and the method of that name."""
    return declare(names, "torch", "Tensor")


def method(names: str) -> Callable[[F], F]:
    return declare(names, "Tensor")


def functional(names: str) -> Callable[[F], F]:
    return declare(names, "torch.nn.functional")


def layer(names: str, owner: str = "torch.nn") -> Callable[[F], F]:
    def register(declaration: F) -> F:
        LAYERS.update({f"{owner}.{name}": declaration for name in names.split()})
        return declaration

    return register


def tensor(given: Any) -> Tensor:
    if isinstance(given, Unknown):
        return Tensor(is_open=True, meaning=given.meaning)
    if not isinstance(given, Tensor):
        raise UnsureError
    return given


def closed(given: Any) -> Tensor:
    """A tensor whose rank is known."""
    if (x := tensor(given)).is_open:
        raise UnsureError
    return x


def tensors(given: Any) -> list[Tensor]:
    if not isinstance(given, tuple | list) or not given:
        raise UnsureError
    return [tensor(each) for each in given]


def size(given: object) -> Size:
    if isinstance(given, int | Formula):
        return given
    if isinstance(given, Unknown):
        return given.size
    if given is Some.NUMBER or isinstance(given, Tensor):
        return fresh()
    if isinstance(given, float):
        raise MisfitError(Flaw.CALL, f"needs integer sizes, but gets the float {given}")
    raise UnsureError


def sizes(given: Sequence[Any]) -> tuple[Size, ...]:
    """Those of `f(2, 3)` and of `f((2, 3))`."""
    if len(given) == 1 and isinstance(given[0], Unknown | Many | Tensor):
        raise UnsureError
    if len(given) > 1 and any(type(each) is tuple for each in given):
        raise MisfitError(Flaw.CALL, "gets a whole shape as one of several sizes")
    return tuple(map(size, given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given))


def per_axis(given: Any, count: int) -> tuple[Size | None, ...]:
    """A setting such as `stride`, which is one number or one for each axis. None where it is unknown."""
    listed = given if isinstance(given, tuple | list) else [given]
    if len(listed) not in (1, count):
        raise MisfitError(
            Flaw.SHAPE, f"works along {count} of the dimensions, but one setting has {len(listed)} numbers"
        )
    for each in listed:
        if isinstance(each, float):
            size(each)
    return tuple(each if isinstance(each, int | Formula) else None for each in listed) * (count // len(listed))


def integer(given: Any) -> int:
    if not isinstance(given, int):
        raise UnsureError
    return given


def flag(given: Any) -> bool:
    return given is not None and bool(integer(given))


def axis(x: Tensor, dim: Any, *, extra: int = 0) -> int:
    """The position in `x.shape` that `dim` names. `extra` counts the dimensions that the operation adds."""
    at, rank = integer(dim), len(x.shape) + extra
    if x.is_open and not -rank <= at < 0:
        raise UnsureError
    if not -max(rank, 1) <= at < max(rank, 1):
        raise MisfitError(Flaw.SHAPE, f"uses dimension {dim}, but its input has shape {x.text}", x)
    if not rank:
        raise UnsureError
    return at % rank


def axes(x: Tensor, dims: Any) -> list[int]:
    return [axis(x, each) for each in (dims if isinstance(dims, tuple | list) else [dims])]


def replaced(x: Tensor, at: int, *new: Size) -> tuple[Size, ...]:
    return (*x.shape[:at], *new, *x.shape[at + 1 :])


def need_rank(x: Tensor, *ranks: int, what: str = "its input") -> None:
    if len(x.shape) > max(ranks) or (not x.is_open and len(x.shape) not in ranks):
        wanted = " or ".join(map(str, ranks))
        count = f"{wanted} dimension{'s' * (wanted != '1')}"
        raise MisfitError(Flaw.SHAPE, f"needs {count}, but {what} has shape {x.text}", x)


def misfit(got: Size, wanted: Size, text: Callable[[], str], *given: Tensor) -> MisfitError | None:
    """Of two sizes that must be equal."""
    if got == wanted:
        return None
    culprit, other = (*given, None, None)[:2]
    if always_differ(got, wanted):
        return MisfitError(Flaw.SHAPE, text(), culprit, other)
    ours, theirs = usual(got), usual(wanted)
    if ours is None or theirs is None:
        return None
    if ours != theirs:
        is_sure = all(each.is_sure for each in (*symbols(got), *symbols(wanted)))
        return MisfitError(Flaw.SHAPE, text(), culprit, other, is_presumed=not is_sure)
    if may_be_short(got) == may_be_short(wanted):
        return None
    fixed = other if may_be_short(got) else culprit
    return MisfitError(Flaw.FIXED_BATCH, f"needs a full batch of {ours}, but the loader's last one can be short", fixed)


def need_same(got: Size, wanted: Size, text: Callable[[], str], *given: Tensor) -> Size:
    """Returns the better known of the two."""
    if fault := misfit(got, wanted, text, *given):
        raise fault
    return got if isinstance(got, int) or str(wanted) == "?" else wanted if isinstance(wanted, int) else got


def need_shape(x: Tensor, wanted: Sequence[Size], what: str, beside: Tensor | None = None) -> None:
    def text() -> str:
        return f"needs {what} of shape {Tensor(tuple(wanted)).text}, but gets {x.text}"

    if len(x.shape) > len(wanted) or (not x.is_open and len(x.shape) != len(wanted)):
        raise MisfitError(Flaw.SHAPE, text(), x, beside)
    for got, each in zip(reversed(x.shape), reversed(wanted), strict=False):
        need_same(got, each, text, x, *filter(None, [beside]))


def need_float(x: Tensor) -> None:
    if is_whole(x.dtype) and not x.is_array:
        raise MisfitError(Flaw.DTYPE, f"needs floats, but gets {x.dtype}", x, conversion=".float()")


def need_indices(x: Tensor, allowed: Sequence[str] = ("int64", "int32")) -> None:
    if x.dtype and x.dtype not in allowed and not x.is_array:
        got = "floats" if x.dtype in VAGUE else x.dtype
        raise MisfitError(Flaw.DTYPE, f"needs integer indices, but gets {got}", x, conversion=".long()")


def need_mask(x: Any, allowed: Sequence[str] = ("bool",)) -> None:
    if isinstance(x, Tensor) and x.dtype and x.dtype not in allowed and not x.is_array:
        text = f"needs a bool mask, but gets {'floats' if x.dtype in VAGUE else x.dtype}"
        # Releases before 2.0 took bytes.
        raise MisfitError(Flaw.DTYPE, text, x, is_presumed=x.dtype == "uint8", conversion=".bool()")


def need_multiple(whole: Any, parts: Any, what: str, of: str) -> None:
    if isinstance(whole, int) and isinstance(parts, int) and parts > 0 and whole % parts:
        raise MisfitError(Flaw.SHAPE, f"cannot divide {whole} {what} into {parts} {of}")


def need_dtype(x: Tensor, wanted: str | None, what: str, other: Tensor | None = None) -> None:
    """For the operations that do not promote."""
    if not (x.dtype and wanted) or x.dtype == wanted or x.is_array:
        return
    if is_float(x.dtype) and is_float(wanted) and (x.dtype in VAGUE or wanted in VAGUE):
        return
    ours, theirs = ("floats" if each in VAGUE else each for each in (x.dtype, wanted))
    conversion = cast_to("float32" if wanted in VAGUE else wanted)
    raise MisfitError(Flaw.DTYPE, f"gets {ours}, but {what} {theirs}", x, other, conversion=conversion)


def need_below(x: Tensor, count: Size, what: str) -> None:
    if x.top is not None and isinstance(gap := x.top - count, int) and gap >= 0:
        raise MisfitError(Flaw.INDEX, f"has {count} {what}, numbered from 0, but gets values up to {x.top}", x)


def broadcast(*operands: Any) -> Tensor:
    """The common shape of tensors and numbers. Its dtype is left unknown."""
    given = [tensor(each) for each in operands if not (isinstance(each, int | float | Formula) or each is Some.NUMBER)]
    result = given[0] if given else Tensor()
    for other in given[1:]:
        if other.shape != result.shape or other.is_open != result.is_open:
            result = _broadcast_pair(result, other)
    is_array = {each.is_array for each in operands if isinstance(each, Tensor)} == {True}
    return Tensor(result.shape, None, result.is_open, is_array)


def _broadcast_pair(first: Tensor, second: Tensor) -> Tensor:
    shape: list[Size] = []
    for ours, theirs in zip_longest(reversed(first.shape), reversed(second.shape)):
        if ours is None or theirs is None:
            known, shorter = (theirs, first) if ours is None else (ours, second)
            shape.append(fresh() if shorter.is_open and known == 1 else known)
        elif ours == 1 or theirs == 1:
            shape.append(theirs if ours == 1 else ours)
        elif usual(ours) in (None, 1) or usual(theirs) in (None, 1):
            shape.append(theirs if isinstance(theirs, int) or str(ours) == "?" else ours)
        else:
            shape.append(
                need_same(ours, theirs, lambda: f"cannot combine {first.text} with {second.text}", first, second)
            )
    return Tensor(tuple(reversed(shape)), is_open=first.is_open or second.is_open)


def unshaped(x: Tensor) -> Tensor:
    result = anything(x.dtype)
    result.is_array = x.is_array
    return result
