"""Where inputs come from: data sets and loaders."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torchwise.flow.ir.values import Call, Value
from torchwise.flow.resolve import classes, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.tracing import applying, calling, iterating, joining, refusals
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
from torchwise.spec.shapes import joining as stacking
from torchwise.spec.shapes.abstract import Many, Some, Tensor, Unknown
from torchwise.spec.shapes.declaring import need_same
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.sizes import Formula, Role, Size, fresh, usual, with_role
from torchwise.spec.shapes.vision import DATA_SETS

_DATA = "torch.utils.data."
_TENSORS, _SUBSET, _JOINED = f"{_DATA}TensorDataset", f"{_DATA}Subset", f"{_DATA}ConcatDataset"
MAKERS = frozenset({_TENSORS, _SUBSET, _JOINED, f"{_DATA}DataLoader", f"{_DATA}random_split", *DATA_SETS})
_LOADER_SETTINGS = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn")


def make(m: Machine, dotted: str, given: Arguments, site: Value) -> Any:
    if (not given.is_exact and not dotted.endswith("DataLoader")) or given.has_more_args:
        return calling.unseen(m, dotted, given, site)
    if dotted.endswith("DataLoader"):
        named = dict(zip((*_LOADER_SETTINGS, "pin_memory", "drop_last"), given.args, strict=False)) | given.kwargs
        _check_loader(m, named, site)
        return Loader(
            ({"batch_size": 1} if given.is_exact else {"batch_size": Unknown(), "drop_last": Unknown()}) | named
        )
    if dotted.endswith("random_split"):
        counts = iterating.items_of(m, given.get(1, "lengths"), site)
        if isinstance(counts, Many):
            return Many(_subset(m, given.get(0, "dataset"), None, site))
        applying.check(m, site, _need_whole_split, counts, length(m, given.get(0, "dataset"), site))
        return m.listing([_subset(m, given.get(0, "dataset"), each, site) for each in counts])
    if dotted == _SUBSET:
        count = iterating.length(iterating.items_of(m, given.get(1, "indices"), site))
        return _subset(m, given.get(0, "dataset"), count, site)
    made = Instance(m.now, None, dotted, site)
    if dotted == _TENSORS:
        if not refusals.is_refused(m, given.args, site):
            applying.check(m, site, _need_one_length, given.args)
        m.put(made, "tensors", tuple(given.args))
        first = given.get(0)
        m.put(made, Key.LENGTH, first.shape[0] if isinstance(first, Tensor) and first.rank else fresh())
    elif dotted == _JOINED:
        m.put(made, "datasets", iterating.items_of(m, given.get(0, "datasets"), site))
    elif dotted in DATA_SETS:
        lengths, is_training = DATA_SETS[dotted].lengths, given.get(1, "train", True)
        m.put(made, Key.LENGTH, lengths[not is_training] if lengths and isinstance(is_training, bool) else fresh())
        m.put(made, "transform", given.get(1 if dotted.endswith("Folder") else 2, "transform"))
        m.put(made, "target_transform", given.get(3, "target_transform"))
        if not given.kwargs.keys().isdisjoint(("loader", "transforms")):
            m.forget(made)
    return made


def stored(m: Machine, dataset: Instance, name: str, site: Value) -> Tensor | None:
    """An attribute of one of torchvision's data sets, unless the program has changed it."""
    if dataset.cls or not m.state(dataset).keys().isdisjoint(("data", "targets", Key.OPEN)):
        return None
    found = DATA_SETS[dataset.base].stored(name, m.get(dataset, Key.LENGTH))
    return applying.finished(m, name, found, [], site)  # type: ignore[no-any-return]


def _check_loader(m: Machine, settings: dict[str, Any], site: Value) -> None:
    if settings.get("shuffle") is True and any(_is_made(site, each) for each in ("sampler", "batch_sampler")):
        m.report(MisfitError(Flaw.CALL, "takes a sampler or `shuffle=True`, but not both"), site, None, None)
    dataset, size = settings.get("dataset"), settings.get("batch_size")
    if isinstance(size, float):
        m.report(MisfitError(Flaw.CALL, f"needs an integer batch size, but gets {size}"), site, None, None)
    items = m.get(dataset, Key.ITEMS) if isinstance(dataset, Listing) else dataset
    is_plain = settings.keys() <= {"dataset", "batch_size", "shuffle", "num_workers", "pin_memory"}
    is_one_batch = is_plain and isinstance(items, tuple) and isinstance(size, int) and len(items) <= size
    if is_one_batch and all(isinstance(each, Tensor) for each in items or ()):
        applying.check(m, site, stacking.stack, items)


def _is_made(loader: Value, keyword: str) -> bool:
    """The argument is one of torch's samplers, and so not None."""
    given = loader.keywords.get(keyword) if isinstance(loader, Call) else None
    made = [each.value for each in sources.local_sources(given)] if given else []
    return bool(made) and all(
        isinstance(each, Call) and each.name.endswith("Sampler") and callee_name(each).startswith(_DATA)
        for each in made
    )


def _need_one_length(columns: list[Any]) -> None:
    known = [each for each in columns if isinstance(each, Tensor) and each.rank]
    for other in known[1:]:
        text = f"needs one row of each tensor for a sample, but gets {known[0].text} and {other.text}"
        need_same(other.shape[0], known[0].shape[0], text.__str__, other, known[0])


def _need_whole_split(counts: tuple[Any, ...], total: Size) -> None:
    """Numbers that add up to 1 are shares."""
    if not all(isinstance(each, int | float) for each in counts) or sum(counts) <= 1.001:
        return
    if any(isinstance(each, float) for each in counts):
        raise MisfitError(Flaw.CALL, "needs integer lengths, or shares that add up to 1")
    need_same(sum(counts), total, lambda: f"splits off {sum(counts)} samples, but the dataset has {total}")


def length(m: Machine, held: Any, site: Value) -> Size:
    if isinstance(held, Instance):
        own = held.cls and classes.method(classes.lineage(held.cls), "__len__")
        found = calling.enter(m, Closure(own), Arguments([held]), site) if own else m.get(held, Key.LENGTH)
        if own and (type(found) is tuple or isinstance(found, float)):
            text = f"needs an integer from `{held.name}.__len__`, but gets a {type(found).__name__}"
            m.report(MisfitError(Flaw.CALL, text), site, None, None)
        if own or Key.ITEMS not in m.state(held):
            is_changed = held.base in DATA_SETS and not m.state(held).keys().isdisjoint(("data", "targets"))
            return found if joining.is_integer(found) and not is_changed else fresh()
    if isinstance(held, Unknown):
        return held.member("shape", ".shape").member(0, "[0]").size  # type: ignore[no-any-return]
    if isinstance(held, Tensor) and held.rank == 0 and not held.is_array:
        m.report(
            MisfitError(Flaw.SHAPE, "gets a tensor with no dimension, which has no length", held), site, None, None
        )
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
    if dataset.base == _JOINED and isinstance(parts := m.get(dataset, "datasets"), tuple):
        return joining.join_all(m, (_without_labels(sample(m, each, site)) for each in parts))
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
        table = m.table({key: _collated(m, each, size, site, depth + 1) for key, each in entries.items()})
        table.is_batch = True
        return table
    return Unknown()
