"""What comes out of a value that is looped over or unpacked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwise.flow.ir.values import Attr, Binding, Call, Name, Part, Value
from torchwise.flow.resolve import roles
from torchwise.flow.tensors.tracing import data, joining
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Instance, Key, Listing, Loader, Scope, Table
from torchwise.spec.shapes.abstract import Many, Tensor, Unknown
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.sizes import Size, fresh, usual
from torchwise.text.words import counted

Items = tuple[Any, ...] | Many

_LONGEST = 100


def items_of(m: Machine, value: Any, site: Value | None) -> Items:
    if isinstance(value, tuple | Many):
        return value
    if isinstance(value, range):
        return tuple(value) if len(value) <= _LONGEST else Many(fresh(), len(value))
    if isinstance(value, Table):
        return Many(Unknown()) if (entries := m.entries(value)) is None else tuple(entries)
    if isinstance(value, Tensor) and value.rank:
        row = value.shaped(value.shape[1:])
        row.origin, row.dtype_origin, row.is_presumed = value.origin, value.dtype_origin, value.is_presumed
        return Many(row, value.shape[0])
    if isinstance(value, Tensor) and value.rank == 0 and site and not value.is_array:
        m.report(MisfitError(Flaw.SHAPE, "needs items, but gets a tensor with no dimension", value), site, None, None)
    if isinstance(value, Loader) and site:
        return Many(data.batch(m, value, site))
    if isinstance(value, Listing | Instance) and isinstance(items := m.get(value, Key.ITEMS), tuple | Many):
        return items
    if isinstance(value, Instance) and site and not value.is_module:
        return Many(data.sample(m, value, site))
    m.lose(value)
    return Many(Unknown())


def as_many(m: Machine, items: Items) -> Many:
    return items if isinstance(items, Many) else Many(joining.join_all(m, items), len(items))


def length(items: Items) -> Size:
    return (fresh() if items.length is None else items.length) if isinstance(items, Many) else len(items)


def chained(m: Machine, first: Items, second: Items) -> Items:
    if isinstance(first, tuple) and isinstance(second, tuple) and len(first) + len(second) <= 4 * _LONGEST:
        return first + second
    parts = [as_many(m, each) for each in (first, second) if each != ()]
    is_counted = all(each.length is not None for each in parts)
    return Many(
        joining.join_all(m, (each.item for each in parts)), length(first) + length(second) if is_counted else None
    )


def unpack(m: Machine, scope: Scope, whole: Any, parts: Sequence[Part]) -> list[Any]:
    measured = measured_by(parts[0].base)
    star = next((at for at, each in enumerate(parts) if each.index is None), None)
    if isinstance(whole, Unknown) and measured and star is None:
        return _named_sizes(scope, measured, whole, parts)
    items = items_of(m, whole, parts[0])
    if isinstance(items, Many):
        if isinstance(whole, Tensor) and whole.rank and star is None and not whole.is_array:
            _need_rows(m, whole, parts)
        return [m.listing(Many(items.item)) if at == star else joining.another(items.item) for at in range(len(parts))]
    if star is None and len(items) == len(parts):
        return list(items)
    if star is not None and (end := len(items) - (len(parts) - star - 1)) >= star:
        return [*items[:star], m.listing(items[star:end]), *items[end:]]
    held = scope.names.get(measured.name) if isinstance(measured, Name) else None
    if measured and all(map(joining.is_integer, items)):
        text = f"is unpacked into {len(parts)} names, but the shape is {Tensor(items).text}"
        m.report(MisfitError(Flaw.SHAPE, text, held if isinstance(held, Tensor) else None), parts[0].base, None, None)
    elif star is None and not isinstance(whole, Table) and any(isinstance(each, Tensor) for each in items):
        text = f"has {counted(len(items), 'part')}, but is unpacked into {len(parts)} names"
        m.report(MisfitError(Flaw.CALL, text), parts[0].base, None, None)
    return [Unknown() for _ in parts]


def _need_rows(m: Machine, x: Tensor, parts: Sequence[Part]) -> None:
    if usual(x.shape[0]) not in (None, len(parts)):
        text = f"is one tensor of shape {x.text}, but is unpacked into {len(parts)} names"
        m.report(
            MisfitError(Flaw.SHAPE, text, x, is_presumed=not isinstance(x.shape[0], int)), parts[0].base, None, None
        )


def measured_by(value: Value) -> Value | None:
    """`x` in `x.shape` and `x.size()`."""
    if isinstance(value, Attr) and value.name == "shape":
        return value.base
    return value.receiver if isinstance(value, Call) and value.name == "size" and not value.arguments else None


def _named_sizes(scope: Scope, measured: Value, shape: Unknown, parts: Sequence[Part]) -> list[Any]:
    """After `b, t, c = x.shape`, `x` has three dimensions, and those are their names."""
    names = [each.parent.name if isinstance(each.parent, Binding) and each.parent.name != "_" else "" for each in parts]
    known = (shape.members.get(at) for at in range(-len(parts), 0))
    sizes: list[Any] = [
        each if joining.is_integer(each) else fresh(name) for each, name in zip(known, names, strict=True)
    ]
    old = scope.names.get(measured.name) if isinstance(measured, Name) else None
    if isinstance(measured, Name) and isinstance(old, Tensor):
        scope.names[measured.name] = old.arranged(sizes, is_open=False)
    elif isinstance(measured, Name) and isinstance(old, Unknown) and roles.is_on_forward_path(scope.function):
        scope.names[measured.name] = Tensor(tuple(sizes), meaning=old.meaning)
    return sizes
