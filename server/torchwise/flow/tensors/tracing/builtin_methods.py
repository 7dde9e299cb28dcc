"""The methods of Python's lists, dicts and strings."""

from __future__ import annotations

from contextlib import suppress
from string import Formatter
from typing import Any

from torchwise.flow.ir.values import Value
from torchwise.flow.tensors.tracing import iterating, members, scalars
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Key,
    Listing,
    Mutable,
    Table,
)
from torchwise.spec.shapes.abstract import Many, Some, Tensor, Unknown

_TEXT_METHODS = frozenset({"lower", "upper", "startswith", "endswith", "replace", "strip", "capitalize", "title"})


def method(m: Machine, receiver: Any, name: str, given: Arguments, site: Value) -> Any:
    if isinstance(receiver, Listing):
        return list_method(m, receiver, name, given, site)
    if isinstance(receiver, Table):
        return table_method(m, receiver, name, given, site)
    if isinstance(receiver, str) and name == "format" and any(isinstance(each, Tensor) for each in given.args):
        _check_format(m, receiver, given, site)
    if isinstance(receiver, str) and all(isinstance(each, str | int) for each in given.values) and given.is_exact:
        if name == "format" and receiver.count("{") == receiver.count("{}") == len(given.values):
            return receiver.format(*given.values)
        with suppress(TypeError):
            return getattr(receiver, name)(*given.args) if name in _TEXT_METHODS else Unknown()
    return Some.TEXT if name == "format" else Unknown()


def _check_format(m: Machine, template: str, given: Arguments, site: Value) -> None:
    with suppress(ValueError):
        fields = [each[1:] for each in Formatter().parse(template) if each[1] is not None]
        if not any(name or "{" in (spec or "") for name, spec, _ in fields):
            for (_, spec, conversion), held in zip(fields, given.args, strict=False):
                if spec and not conversion:
                    scalars.as_formatted(m, held, site)


def list_method(m: Machine, holder: Mutable, name: str, given: Arguments, site: Value) -> Any:
    items, first = m.state(holder)[Key.ITEMS], given.get(0)
    if name in ("append", "extend"):
        added = (first,) if name == "append" else iterating.items_of(m, first, site)
        m.put(holder, Key.ITEMS, iterating.chained(m, items, added))
    elif name == "insert" and isinstance(items, tuple) and isinstance(first, int):
        m.put(holder, Key.ITEMS, (*items[:first], given.get(1), *items[first:]))
    elif name == "pop":
        taken = members.item(m, holder, -1 if first is None else first, site)
        at = -1 if first is None else first
        is_known = isinstance(items, tuple) and isinstance(at, int) and -len(items) <= at < len(items)
        left = tuple(each for n, each in enumerate(items) if n != at % len(items)) if is_known else None
        m.put(holder, Key.ITEMS, Many(iterating.as_many(m, items).item) if left is None else left)
        return taken
    elif name == "reverse" and isinstance(items, tuple):
        m.put(holder, Key.ITEMS, items[::-1])
    elif name == "copy":
        return m.listing(m.get(holder, Key.ITEMS))
    elif name not in ("index", "count"):
        m.forget(holder)
    return Unknown()


def table_method(m: Machine, table: Mutable, name: str, given: Arguments, site: Value) -> Any:
    entries, key = m.entries(table), given.get(0)
    if name == "update":
        return update(m, table, given, site)
    if name in ("keys", "values", "items"):
        return Many(Unknown()) if entries is None else tuple(getattr(entries, name)())
    if name == "copy":
        return m.table(entries or {}, is_open=entries is None)
    if name in ("get", "pop", "setdefault") and entries is not None and isinstance(key, str | int):
        if name == "setdefault" and key not in entries:
            m.put(table, key, given.get(1))
        elif name == "pop" and key in entries:
            m.remove(table, key)
        return entries.get(key, given.get(1))
    if name != "get":
        m.forget(table)
    return Unknown()


def update(m: Machine, table: Mutable, given: Arguments, site: Value) -> None:
    source = given.get(0, default=()) or ()
    pairs = m.entries(source) if isinstance(source, Table) else None
    if not isinstance(source, Table) and isinstance(listed := iterating.items_of(m, source, site), tuple):
        found = [iterating.items_of(m, each, site) for each in listed]
        if all(isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], str | int) for each in found):
            pairs = dict(found)  # type: ignore[arg-type]
    if pairs is None or not given.is_exact:
        m.lose(source)
        m.forget(table)
    for key, held in ((pairs or {}) | given.kwargs).items():
        m.put(table, key, held)
