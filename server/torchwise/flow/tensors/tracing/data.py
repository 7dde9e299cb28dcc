"""Where inputs come from: data sets and loaders."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torchwise.flow.ir.values import Value
from torchwise.flow.resolve import classes
from torchwise.flow.tensors.tracing import calling, iterating, joining
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Closure,
    Instance,
    Key,
    Listing,
    Loader,
    Scope,
    Table,
)
from torchwise.spec.shapes.abstract import Many, Some, Tensor, Unknown
from torchwise.spec.shapes.sizes import Formula, Role, Size, fresh, usual, with_role
from torchwise.spec.shapes.vision import DATA_SETS

_DATA = "torch.utils.data."
_TENSORS, _SUBSET = f"{_DATA}TensorDataset", f"{_DATA}Subset"
MAKERS = frozenset({_TENSORS, _SUBSET, f"{_DATA}DataLoader", f"{_DATA}random_split", *DATA_SETS})
_LOADER_SETTINGS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn")


def make(m: Machine, dotted: str, given: Arguments, site: Value) -> Any:
    if (not given.is_exact and not dotted.endswith("DataLoader")) or given.has_more_args:
        return calling.unseen(m, dotted, given, site)
    if dotted.endswith("DataLoader"):
        named = dict(zip((*_LOADER_SETTINGS, "pin_memory", "drop_last"), given.args, strict=False)) | given.kwargs
        return Loader(
            ({"batch_size": 1} if given.is_exact else {"batch_size": Unknown(), "drop_last": Unknown()}) | named
        )
    if dotted.endswith("random_split"):
        counts = iterating.items_of(m, given.get(1, "lengths"), site)
        if isinstance(counts, Many):
            return Many(_subset(m, given.get(0, "dataset"), None, site))
        return m.listing([_subset(m, given.get(0, "dataset"), each, site) for each in counts])
    if dotted == _SUBSET:
        count = iterating.length(iterating.items_of(m, given.get(1, "indices"), site))
        return _subset(m, given.get(0, "dataset"), count, site)
    made = Instance(m.now, None, dotted, site)
    if dotted == _TENSORS:
        m.put(made, "tensors", tuple(given.args))
        first = given.get(0)
        m.put(made, Key.LENGTH, first.shape[0] if isinstance(first, Tensor) and first.rank else fresh())
    elif dotted in DATA_SETS:
        lengths, is_training = DATA_SETS[dotted].lengths, given.get(1, "train", True)
        m.put(made, Key.LENGTH, lengths[not is_training] if lengths and isinstance(is_training, bool) else fresh())
        m.put(made, "transform", given.get(1 if dotted.endswith("Folder") else 2, "transform"))
        m.put(made, "target_transform", given.get(3, "target_transform"))
        if not given.kwargs.keys().isdisjoint(("loader", "transforms")):
            m.forget(made)
    return made


def length(m: Machine, held: Any, site: Value) -> Size:
    if isinstance(held, Instance):
        own = held.cls and classes.method(classes.lineage(held.cls), "__len__")
        found = calling.enter(m, Closure(own), Arguments([held]), site) if own else m.get(held, Key.LENGTH)
        if own or Key.ITEMS not in m.state(held):
            is_changed = held.base in DATA_SETS and not m.state(held).keys().isdisjoint(("data", "targets"))
            return found if joining.is_integer(found) and not is_changed else fresh()
    if isinstance(held, Unknown):
        return held.member("shape", ".shape").member(0, "[0]").size  # type: ignore[no-any-return]
    if isinstance(held, Loader) or (isinstance(held, Tensor) and not held.rank):
        return fresh()
    return len(held) if isinstance(held, str) else iterating.length(iterating.items_of(m, held, site))


def sample(m: Machine, dataset: Any, site: Value, index: Any = None) -> Any:
    """Any one, or the one at `index`."""
    if not isinstance(dataset, Instance):
        if isinstance(dataset, Tensor) and dataset.rank:
            return _row(dataset)
        is_listed = isinstance(dataset, Listing | tuple | Many)
        return iterating.as_many(m, iterating.items_of(m, dataset, site)).item if is_listed else Unknown()
    if dataset.cls:
        own = classes.method(classes.lineage(dataset.cls), "__getitem__")
        is_iterated = index is None and classes.method(classes.lineage(dataset.cls), "__iter__")
        given = Arguments([dataset, fresh() if index is None else index])
        return calling.enter(m, Closure(own), given, site) if own and not is_iterated else Unknown()
    if not (index is None or joining.is_integer(index)) or Key.OPEN in m.state(dataset):
        return Unknown()
    if dataset.base == _SUBSET:
        return _without_labels(sample(m, m.get(dataset, "dataset"), site))
    if dataset.base == _TENSORS and isinstance(held := m.get(dataset, "tensors"), tuple):
        return tuple(_row(each) if isinstance(each, Tensor) and each.rank else Unknown() for each in held)
    return _picture(m, dataset, site, is_collated=index is None) if dataset.base in DATA_SETS else Unknown()


def batch(m: Machine, loader: Loader, site: Value) -> Any:
    settings = loader.settings
    one, size = sample(m, settings.get("dataset"), site), _batch_size(m, settings, site)
    if settings["batch_size"] is None:
        return Unknown()
    if (collate := settings.get("collate_fn")) is None:
        return _collated(m, one, size, site)
    return calling.call(m, Scope(site.function), collate, Arguments([m.listing(Many(one, size))]), site)


def _subset(m: Machine, dataset: Any, count: Any, site: Value) -> Instance:
    made = Instance(m.now, None, _SUBSET, site)
    m.put(made, "dataset", dataset)
    m.put(made, Key.LENGTH, count if joining.is_integer(count) else fresh())
    return made


def _row(x: Tensor) -> Tensor:
    return replace(x, shape=x.shape[1:], is_registered=False, merged=None)


def _without_labels(held: Any) -> Any:
    """A subset may leave the highest labels out."""
    if isinstance(held, Tensor):
        return replace(held, top=None)
    return tuple(map(_without_labels, held)) if isinstance(held, tuple) else held


def _picture(m: Machine, dataset: Instance, site: Value, *, is_collated: bool) -> Any:
    image, label = DATA_SETS[dataset.base].sample
    label.origin = label.dtype_origin = dataset.made_at
    if not m.state(dataset).keys().isdisjoint(("data", "targets", "labels", "samples", "imgs")):
        return Unknown(), Unknown()
    found = [image, label if is_collated else fresh()]
    for at, name in enumerate(("transform", "target_transform")):
        if (transform := m.get(dataset, name)) is not None:
            given = Arguments([fresh() if at else image])
            found[at] = calling.call(m, Scope(site.function), transform, given, site)
    return tuple(found)


def _batch_size(m: Machine, settings: dict[str, Any], site: Value) -> Size:
    size = settings["batch_size"]
    if not joining.is_integer(size) or settings.get("batch_sampler") is not None or size == 0:
        return fresh("batch", Role.BATCH)
    drops = settings.get("drop_last", False)
    if isinstance(size, Formula):
        return size if drops is True else fresh("batch", Role.BATCH, usual(size) if drops is False else None)
    count = length(m, settings.get("dataset"), site) if settings.get("sampler") is None else fresh()
    if drops is True or size == 1 or (isinstance(count, int) and count % size == 0):
        return with_role(size, Role.BATCH)
    if isinstance(count, int) and count < size:
        return with_role(count, Role.BATCH)
    return fresh("batch", Role.BATCH, size if drops is False else None, is_sure=isinstance(count, int))


def _collated(m: Machine, one: Any, size: Size, site: Value, depth: int = 0) -> Any:
    if isinstance(one, Tensor):
        stacked = one.arranged(one.shape if one.is_open else (size, *one.shape))
        stacked.is_array, stacked.origin, stacked.dtype_origin = False, site, one.dtype_origin or site
        return stacked
    if isinstance(one, int | float | Formula) or one is Some.NUMBER:
        dtype = {bool: "bool", float: "float64", Some: None}.get(type(one), "int64")
        return Tensor((size,), dtype, origin=site, dtype_origin=site)
    if depth < 4 and isinstance(one, tuple | Listing) and isinstance(items := iterating.items_of(m, one, site), tuple):
        return m.listing([_collated(m, each, size, site, depth + 1) for each in items])
    if depth < 4 and isinstance(one, Table) and (entries := m.entries(one)) is not None:
        return m.table({key: _collated(m, each, size, site, depth + 1) for key, each in entries.items()})
    return Unknown()
