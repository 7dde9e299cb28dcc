"""What is known of a value that is one of two."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from torchwise.flow.tensors.tracing.objects import Instance, Key, Listing, Sometimes, Table
from torchwise.spec.shapes.abstract import Layer, Many, Record, Some, Tensor, Unknown
from torchwise.spec.shapes.promotion import FLOATING, is_float
from torchwise.spec.shapes.sizes import Formula, Role, Size, fresh, role_of

if TYPE_CHECKING:
    from torchwise.flow.tensors.tracing.machine import Machine

_DEVICES = (Some.MPS, Some.DEVICE, Some.TEXT)
_DEEPEST = 8


def join(m: Machine, first: Any, second: Any, depth: int = 0) -> Any:
    if first is second:
        return first
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.is_array == second.is_array:
        return _tensor(first, second)
    if depth < _DEEPEST and (held := _holder(m, first, second, depth + 1)) is not None:
        return held
    if isinstance(first, Unknown) and not isinstance(second, Unknown) and not first.name and not first.members:
        m.lose(second)
        return Unknown()
    if _is_equal(m, first, second, depth):
        return first
    if is_integer(first) and is_integer(second):
        return fresh()
    if is_number(first) and is_number(second):
        return Some.NUMBER
    if all(isinstance(each, str) or each in _DEVICES for each in (first, second)):
        return Some.MPS if "mps" in (first, second) else next((e for e in _DEVICES if e in (first, second)), Some.TEXT)
    m.lose(first)
    m.lose(second)
    return Unknown()


def join_all(m: Machine, values: Iterable[Any]) -> Any:
    found = list(values)
    return reduce(partial(join, m), found) if found else Unknown()


def join_names(m: Machine, paths: Sequence[dict[str, Any]], *, is_top_level: bool) -> dict[str, Any]:
    if len(paths) == 1:
        return paths[0]
    merged = {}
    for name in dict.fromkeys(name for names in paths for name in names):
        held = [names[name] for names in paths if name in names]
        is_partial = (is_top_level and len(held) < len(paths)) or any(isinstance(each, Sometimes) for each in held)
        value = held[0] if len(held) == 1 or all(each is held[0] for each in held) else None
        if value is None:
            value = join_all(m, (each.value if isinstance(each, Sometimes) else each for each in held))
        merged[name] = Sometimes(value) if is_partial and not isinstance(value, Sometimes) else value
    return merged


def covers(m: Machine, old: Any, new: Any, depth: int = 0) -> bool:
    """Another turn of a loop with `new` in place of `old` would show nothing more."""
    if old is new or isinstance(old, Unknown):
        return True
    if isinstance(old, Formula) and str(old) == "?":
        return is_integer(new)
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        is_like = (old.is_open, len(old.shape), old.dtype) == (new.is_open, len(new.shape), new.dtype)
        return is_like and all(
            covers(m, *pair) or _are_batches(*pair) for pair in zip(old.shape, new.shape, strict=True)
        )
    if depth > _DEEPEST:
        return False
    if isinstance(old, Listing) and isinstance(new, Listing):
        old, new = m.state(old)[Key.ITEMS], m.state(new)[Key.ITEMS]
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(covers(m, *pair, depth + 1) for pair in zip(old, new, strict=True))
    if isinstance(old, Many) and isinstance(new, Many):
        return old.length in (None, new.length) and covers(m, old.item, new.item, depth + 1)
    return _is_equal(m, old, new, depth)


def in_every_run(first: Any, second: Any) -> Any:
    """Like `join`, for what is shown. Sizes of separate runs agree if they are spelled alike."""
    if isinstance(first, Tensor) and isinstance(second, Tensor) and first.is_array == second.is_array:
        spelled = {str(each): each for each in first.shape if isinstance(each, Formula)}
        return _tensor(first, replace(second, shape=tuple(spelled.get(str(each), each) for each in second.shape)))
    if isinstance(first, Instance) and isinstance(second, Instance) and first.is_module and second.is_module:
        return first if first is second else Instance(first.born, None, "", None)
    return first if first is second else Unknown()


def another(item: Any) -> Any:
    """One item of a `Many` shares no unknown with the next."""
    if isinstance(item, Formula | Unknown):
        return fresh() if isinstance(item, Formula) else Unknown()
    if isinstance(item, Tensor):
        return replace(item, shape=tuple(fresh() if str(each) == "?" else each for each in item.shape))
    return tuple(map(another, item)) if type(item) is tuple else item


def is_integer(value: Any) -> bool:
    return isinstance(value, int | Formula) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return is_integer(value) or isinstance(value, float) or value is Some.NUMBER


def _holder(m: Machine, first: Any, second: Any, depth: int) -> Any:
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
        return tuple(join(m, *pair, depth) for pair in zip(first, second, strict=True))
    if isinstance(first, tuple | Many) and isinstance(second, tuple | Many):
        items = [item for each in (first, second) for item in ([each.item] if isinstance(each, Many) else each)]
        lengths = {each.length if isinstance(each, Many) else len(each) for each in (first, second)}
        return Many(reduce(lambda a, b: join(m, a, b, depth), items), lengths.pop() if len(lengths) == 1 else None)
    if isinstance(first, Listing) and isinstance(second, Listing):
        joined = join(m, m.get(first, Key.ITEMS), m.get(second, Key.ITEMS), depth)
        return m.listing(Many(joined) if isinstance(joined, Unknown) else joined)
    if isinstance(first, Table) and isinstance(second, Table):
        ours, theirs = m.state(first), m.state(second)
        common = {key: join(m, held, theirs[key], depth) for key, held in ours.items() if key in theirs}
        return m.table(common, is_open=ours.keys() != theirs.keys() or bool(first.optional or second.optional))
    if isinstance(first, Record) and isinstance(second, Record) and first.kind == second.kind:
        held = join(m, first.held, second.held, depth)
        return None if isinstance(held, Unknown) else Record(first.kind, held)
    return None


def _tensor(first: Tensor, second: Tensor) -> Tensor:
    pairs = zip(reversed(first.shape), reversed(second.shape), strict=False)
    shape = [a if a == b or _are_batches(a, b) else fresh() for a, b in pairs]
    vague = FLOATING if is_float(first.dtype) and is_float(second.dtype) else None
    same = {name: getattr(first, name) for name in ("top", "meaning") if getattr(first, name) == getattr(second, name)}
    return Tensor(
        tuple(reversed(shape)),
        first.dtype if first.dtype == second.dtype else vague,
        first.is_open or second.is_open or len(first.shape) != len(second.shape),
        first.is_array,
        first.is_presumed or second.is_presumed,
        first.is_registered and second.is_registered,
        origin=first.origin,
        dtype_origin=first.dtype_origin,
        may_be_tensor=first.may_be_tensor or second.may_be_tensor,
        **same,
    )


def _are_batches(first: Size, second: Size) -> bool:
    return all(isinstance(each, Formula) and role_of(each) is Role.BATCH for each in (first, second))


def _is_equal(m: Machine, first: Any, second: Any, depth: int) -> bool:
    """Instances are equal if one call has made them from equal arguments."""
    if isinstance(first, Instance) and isinstance(second, Instance):
        ours, theirs = m.state(first), m.state(second)
        is_twin = first.made_at is second.made_at and first.cls is second.cls and ours.keys() == theirs.keys()
        return is_twin and depth < _DEEPEST and all(_is_equal(m, ours[key], theirs[key], depth + 1) for key in ours)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return (first.shape, first.dtype, first.is_open) == (second.shape, second.dtype, second.is_open)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(
            _is_equal(m, *pair, depth + 1) for pair in zip(first, second, strict=True)
        )
    if isinstance(first, Layer) and isinstance(second, Layer):  # its arguments are compared beside it
        return True
    is_same_type = type(first) is type(second) or (is_integer(first) and is_integer(second))
    return first is second or (is_same_type and bool(first == second))
