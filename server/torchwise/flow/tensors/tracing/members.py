"""Reads and assigns attributes and items."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.values import Attr, Item, Store, Value
from torchwise.flow.resolve import classes
from torchwise.flow.resolve.names import Package
from torchwise.flow.tensors.tracing import (
    applying,
    data,
    expressions,
    instances,
    iterating,
    joining,
    modules,
    refusals,
    scalars,
    script,
)
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Instance,
    Key,
    Library,
    Listing,
    Loader,
    Method,
    Mutable,
    Scope,
    Super,
    Table,
)
from torchwise.spec.shapes import arrays, indexing, reducing
from torchwise.spec.shapes.abstract import Many, Ranked, Record, Some, Tensor, Unknown
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.promotion import dtype_named
from torchwise.spec.shapes.sizes import Formula
from torchwise.spec.shapes.vision import DATA_SETS
from torchwise.spec.tables.operations import TENSOR_METHODS

_CONSTANTS = {"math.pi": math.pi, "numpy.pi": math.pi, "torch.pi": math.pi, "numpy.newaxis": None}
_MISSING: Any = object()


def library_value(dotted: str) -> Any:
    return _CONSTANTS[dotted] if dotted in _CONSTANTS else dtype_named(dotted) or Library(dotted)


def attribute(m: Machine, base: Any, name: str, site: Value) -> Any:
    if isinstance(base, Library):
        return library_value(f"{base.dotted}.{name}")
    if isinstance(base, Instance):
        refusals.check_layer_attribute(m, base, name, site)
        stored = data.stored(m, base, name, site) if base.base in DATA_SETS else None
        return stored or instances.attribute(m, base, name, site)
    if isinstance(base, Unknown):
        return Method(base, name) if name in TENSOR_METHODS and _is_called(site) else base.member(name, f".{name}")
    refusals.check_attribute(m, base, name, site)
    if isinstance(base, Tensor | Record):
        with suppress(UnsureError, MisfitError):
            found = reducing.attribute(base, name) if isinstance(base, Tensor) else arrays.record_attribute(base, name)
            return applying.finished(m, name, found, [base], site)
    elif isinstance(base, Class):
        return instances.class_attribute(m, base, classes.lineage(base), name, None, site)
    elif isinstance(base, Super):
        return instances.inherited(m, base, name, site)
    elif isinstance(base, Package):
        return script.package_member(m, site) if isinstance(site, Attr) else Unknown()
    elif isinstance(base, Ranked) and name in ("values", "indices"):
        return base[name == "indices"]
    elif isinstance(base, Loader) and name in ("dataset", "batch_size"):
        return base.settings.get(name, Unknown())
    return Method(base, name) if _is_called(site) else Unknown()


def item(m: Machine, base: Any, index: Any, site: Value) -> Any:
    if isinstance(base, Tensor):
        return applying.declared(m, "subscript", indexing.subscript, Arguments([base, index]), site, base)
    if isinstance(base, Unknown):
        if isinstance(index, int | str):
            return base.member(index, f"[{index!r}]")
        return Unknown(meaning=base.meaning)
    if isinstance(base, Record):
        return applying.declared(m, "subscript", arrays.record_item, Arguments([base, index]), site)
    if isinstance(base, Table) or (isinstance(base, Instance) and base.base in modules.DICTS):
        found = m.get(base, index, _MISSING) if isinstance(index, str | int) else _MISSING
        if found is _MISSING and isinstance(base, Table) and base.is_batch and isinstance(index, str | int):
            _report_key(m, base, site)
        if found is not _MISSING or isinstance(index, str | int):
            return Unknown() if found is _MISSING else found
        return joining.join_all(m, (m.entries(base) or {}).values())
    if isinstance(base, Instance) and not base.is_module:
        return data.sample(m, base, site, index)
    if not isinstance(base, tuple | Many | Listing | Instance | range):
        return Some.TEXT if isinstance(base, str) or base is Some.TEXT else Unknown()
    if not isinstance(base, Instance):
        _check_position(m, base, index, site)
    found = _selected(m, iterating.items_of(m, base, site), index)
    if not isinstance(index, slice) or isinstance(base, tuple | Many | range):
        return found
    return m.listing(found) if isinstance(base, Listing) else modules.like_container(m, base, found, site)


def _report_key(m: Machine, batch: Table, site: Value) -> None:
    if keys := m.entries(batch):
        text = f"has no entry in a batch with the keys {', '.join(map(repr, keys))}"
        m.report(MisfitError(Flaw.CALL, text), site, None, None)


def _check_position(m: Machine, base: Any, index: Any, site: Value) -> None:
    if isinstance(index, Tensor):
        scalars.as_index(m, index, site)
    elif isinstance(index, str) and isinstance(base, Listing | tuple):
        items = iterating.items_of(m, base, site)
        if isinstance(items, tuple) and any(isinstance(each, Tensor) for each in items):
            m.report(MisfitError(Flaw.CALL, f"looks a name up in {refusals.foreign(base)}"), site, None, None)
    elif isinstance(base, tuple) and isinstance(index, int) and not -len(base) <= index < len(base):
        is_shape = isinstance(site, Item) and iterating.measured_by(site.base) and all(map(joining.is_integer, base))
        if is_shape and m.home.mentioning("torch"):
            m.report(MisfitError(Flaw.SHAPE, f"is beyond the shape {Tensor(base).text}"), site, None, None)


def _selected(m: Machine, items: iterating.Items, index: Any) -> Any:
    if isinstance(items, tuple):
        parts = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
        with suppress(IndexError, ValueError, TypeError):
            if all(each is None or isinstance(each, int) for each in parts):
                return items[index]
        if not items or isinstance(index, int):
            return Many(Unknown()) if isinstance(index, slice) else Unknown()
    one = iterating.as_many(m, items).item
    return Many(one) if isinstance(index, slice) else joining.another(one)


def store(m: Machine, scope: Scope, step: Store, value: Any) -> None:
    target = step.target
    base = expressions.evaluate(m, scope, target.base)
    if isinstance(target, Item):
        _store_item(m, base, expressions.evaluate(m, scope, target.index), value, target)
    elif isinstance(base, Tensor):
        if target.name == "data" and not (isinstance(value, Tensor) and joining.covers(m, base, value)):
            _replace_data(m, scope, target, base)
    else:
        if isinstance(base, Instance) and base.is_module:
            refusals.check_parameter(m, base, target.name, value, step)
        set_attribute(m, base, target.name, value)
    m.see(target, value)


def set_attribute(m: Machine, base: Any, name: str, value: Any) -> None:
    if isinstance(base, Instance):
        instances.set_attribute(m, base, name, value)
    elif isinstance(base, Class):
        m.put(instances.class_state(m, base), name, value)
    elif isinstance(base, Unknown):
        base.forget(name)
        m.lose(value)
    elif isinstance(base, Loader):
        base.settings[name] = Unknown()
    elif isinstance(base, Package):
        m.memory[Package, base.path, name] = Unknown()


def _replace_data(m: Machine, scope: Scope, target: Attr, old: Tensor) -> None:
    old.shape, old.is_open, old.dtype = (), True, None
    if isinstance(target.base, Attr):
        owner = expressions.evaluate(m, scope, target.base.base)
        if isinstance(owner, Instance) and Key.LAYER in m.state(owner):
            m.put(owner, Key.LAYER, Unknown())


def _store_item(m: Machine, base: Any, index: Any, value: Any, target: Item) -> None:
    if isinstance(base, Tensor):
        applying.declared(m, "subscript", indexing.assign, Arguments([base, index, value]), target)
        base.top = base.meaning = None
    elif isinstance(base, Table) or (isinstance(base, Instance) and base.base in modules.DICTS):
        if isinstance(index, str | int):
            m.put(base, index, value)
        else:
            m.lose(value)
            m.forget(base)
    elif isinstance(base, Mutable) and isinstance(items := m.state(base).get(Key.ITEMS), tuple | Many):
        if isinstance(index, int) and isinstance(items, tuple) and -len(items) <= index < len(items):
            at = index % len(items)
            modules.set_children(m, base, (*items[:at], value, *items[at + 1 :]))
        elif isinstance(index, int | Formula):
            old = iterating.as_many(m, items)
            modules.set_children(m, base, Many(joining.join(m, old.item, value), old.length))
        else:
            m.forget(base)
    elif isinstance(base, Unknown):
        base.members.clear()
        m.lose(value)


def _is_called(site: Value) -> bool:
    return getattr(site.parent, "func", None) is site
