"""What a DataLoader's batch is made of: the dataset's samples, or what its `collate_fn` returns."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torchwise.flow.ir.derived import call_of, element_of
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Call, Const, Element, Item, Part
from torchwise.flow.resolve import calls, classes, constants, containers, objects, sources
from torchwise.flow.resolve.names import callee_name

_DATA = "torch.utils.data."


class Field(NamedTuple):
    """A batch, or the part of it under `keys`."""

    loader: Call
    where: Ref
    keys: tuple[Hashable, ...]

    @property
    def is_stacked(self) -> bool:
        """The default collation stacks the samples along a new first dimension."""
        loader, size = self.loader, self.loader.argument(1, "batch_size")
        is_unbatched = isinstance(size, Const) and size.value is None
        return not (is_unbatched or loader.has_unpacking or loader.argument(6, "collate_fn"))

    @property
    def batch_size(self) -> int | None:
        """That of every batch but perhaps the last."""
        size = self.loader.argument(1, "batch_size")
        if size is None:
            return None if self.loader.argument(4, "batch_sampler") else 1
        literal = constants.constant(self.where.at(size))
        return literal.value if literal and type(literal.value) is int else None


@fact(on_cycle=())
def fields(source: Ref) -> Sequence[Field]:
    """For a source: the fields that it may be. Empty unless each of them comes from a visible DataLoader."""
    value = source.value
    if not isinstance(value, Element | Part | Item):
        return ()
    base = source.at(value.base)
    if isinstance(value, Element):
        makers = objects.objects(base)
        loaders = [Field(each.value, each, ()) for each in makers if isinstance(each.value, Call)]
        is_known = all(callee_name(each) == f"{_DATA}DataLoader" for each in makers)
        return loaders if is_known else ()
    key = value.index if isinstance(value, Part) else value.index.value if isinstance(value.index, Const) else None
    wholes = [fields(each) for each in sources.sources(base)] if key is not None else []
    return [each._replace(keys=(*each.keys, key)) for whole in wholes for each in whole] if all(wholes) else ()


def samples(field: Field) -> Sequence[Ref]:
    """The values that the default collation stacks into a field. Empty if any of them is out of sight."""
    dataset = field.loader.argument(0, "dataset")
    return _samples(field.where.at(dataset), field.keys) if dataset and field.is_stacked else ()


def collated(field: Field) -> Sequence[Ref]:
    """What the loader's own `collate_fn` returns for a field."""
    function, dataset = field.loader.argument(6, "collate_fn"), field.loader.argument(0, "dataset")
    if function is None or dataset is None:
        return ()
    # The dataset stands in for the list of its samples.
    call = call_of(field.where.at(function), field.where.at(dataset), field.where)
    return _selected([call], field.keys) if calls.callees(call) else ()


def _samples(dataset: Ref, keys: tuple[Hashable, ...]) -> Sequence[Ref]:
    found = [_samples_of_source((each, keys)) for each in sources.sources(dataset)]
    return [each for some in found for each in some] if all(found) else ()


@remembered(on_cycle=())
def _samples_of_source(subject: tuple[Ref, tuple[Hashable, ...]]) -> Sequence[Ref]:
    source, keys = subject
    value = source.value
    maker = value.base if isinstance(value, Part) else value
    name = callee_name(maker).removeprefix(_DATA)
    if isinstance(maker, Call) and name in ("Subset", "random_split") and (whole := maker.argument(0, "dataset")):
        return _samples(source.at(whole), keys)
    if isinstance(value, Call) and name == "TensorDataset":
        position = keys[0] if len(keys) == 1 else None
        column = value.argument(position) if isinstance(position, int) and position >= 0 else None
        return [element_of(source.at(column))] if column else ()
    if cls := objects.class_of(source):
        method = classes.method(classes.lineage(cls), "__getitem__")
        return _selected(calls.returned(calls.enter(method, None, None, source)), keys) if method else ()
    return _selected([element_of(source)], keys)


def _selected(holders: Sequence[Ref], keys: Sequence[Hashable]) -> Sequence[Ref]:
    for key in keys:
        held = [containers.select((source, key)) for holder in holders for source in sources.sources(holder)]
        if not all(held):
            return ()
        holders = [each for some in held for each in some or ()]
    return holders
