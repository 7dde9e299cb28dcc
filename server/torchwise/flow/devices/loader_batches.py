"""A DataLoader's batches are on the CPU, unless its dataset, its collation or the loop moves them."""

from __future__ import annotations

from torchwise.flow.devices import device_tests, placement, programs, targets
from torchwise.flow.devices.device import UNKNOWN, Devices, Where, all_cpu, off_cpu, on_cpu, presumed
from torchwise.flow.devices.module_history import is_part_placed
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Call,
    Const,
    Element,
    Item,
    Name,
    Param,
    Part,
    Read,
    Return,
    Store,
    Value,
)
from torchwise.flow.resolve import calls, classes, constants, containers, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import devices as table


def of_batch(ref: Ref) -> Devices:
    """For a batch, or a part or entry of one. Empty for any other value."""
    value = ref.value
    if isinstance(value, Item) and not isinstance(value.index, Const):
        return ()
    if isinstance(value, Element):
        loader = ref.at(value.base)
        return _of_loader(ref, loader) if _is_loader(loader) else ()
    assert isinstance(value, Item | Part)
    if ref not in sources.upstream(ref):
        return ()
    base = ref.at(value.base)
    if _is_host_batch(found := placement.devices(base)):
        is_row = isinstance(value, Item) and not isinstance(value.base.parent, Part) and kinds.is_tensor(base)
        return () if is_row else tuple(each._replace(origin=ref) for each in found)
    is_shown = isinstance(value, Part) and _has_moved_sibling(value) and _is_left_to_callers(base)
    return presumed(on_cpu(ref, is_default=True)) if is_shown else ()


def of_field(found: Devices) -> Devices:
    """For `graph.x`, where the graph batch is on `found`. A field may as well be a number."""
    known = found if _is_host_batch(found) else presumed(each for each in off_cpu(found) if each.where is Where.NAMED)
    return tuple(each._replace(may_be_scalar=True) for each in known) or UNKNOWN


def is_host_transform(transform: Ref) -> bool:
    """It turns a picture into a tensor, by a library's transforms alone."""
    found = objects.objects(transform)
    names = [callee_name(value) for each in found for value in each.value.walk() if isinstance(value, Call)]
    return len(found) == 1 and table.makes_host_tensor(names) and not _may_place(transform)


def may_be_refilled(ref: Ref, read: Read) -> bool:
    """A container's entries may have been replaced by moved ones: by `batch[key] = ..`, or by a helper."""
    earlier = (each for made in read.definitions if made for each in made.reads if each.order < read.order)
    is_whole = isinstance(read.parent, Return | Element)
    return any(_refills(ref.at(each), is_whole=is_whole) and not kinds.is_tensor(each) for each in earlier)


def _refills(ref: Ref, *, is_whole: bool) -> bool:
    use = ref.value.parent
    if isinstance(use, Item | Attr):
        step = use.parent
        is_unseen = isinstance(step, Store) and step.target is use and (is_whole or step.path is None)
        if isinstance(step, Store) and is_unseen:
            return not all(each.is_cpu for each in placement.devices(ref.at(step.value)))
        return isinstance(step, Call) and step.func is use and step.name == "update"
    if not (isinstance(use, Call) and use.is_discarded and use.func is not ref.value) or callee_name(use):
        return False
    is_given_device = any(device_tests.reads_device(ref.at(each)) for each in use.arguments)
    is_placing = is_given_device or any(targets.may_place(frame.function) for frame in calls.callees(ref.at(use)))
    return is_placing and kinds.kind(ref) is not Kind.MODULE


def _is_loader(iterable: Ref) -> bool:
    kind = kinds.kind(iterable)
    if kind is Kind.LOADER:
        return True
    module = iterable.value.function.module
    may_be = kind in (Kind.UNKNOWN, Kind.OTHER) and any(map(module.mentioning, table.LOADER_PACKAGES))
    return may_be and any(callee_name(each) in table.LOADERS for each in objects.objects(iterable))


def _is_host_batch(found: Devices) -> bool:
    return all_cpu(found) and all(
        each.origin and isinstance(each.origin.value, Element | Part | Item) for each in found
    )


def _of_loader(batch: Ref, loader: Ref) -> Devices:
    is_prepared = any(objects.unwrapped(each) for each in sources.sources(loader))
    makers = objects.objects(loader)
    if is_prepared or not makers or programs.default_may_differ(batch):
        return UNKNOWN
    if not all(map(_loads_on_host, makers)):
        return UNKNOWN
    # Of the project's own dataset we know only that we have seen it move nothing.
    datasets = (each.at(given) for each in makers for given in getattr(each.value, "arguments", ()))
    found = on_cpu(batch, is_default=True)
    return presumed(found) if any(map(objects.classes_of, datasets)) else found


def _loads_on_host(maker: Ref) -> bool:
    """Only CPU tensors can be pinned, and a worker process cannot use its parent's GPU."""
    call = maker.value
    if not isinstance(call, Call) or callee_name(call) not in table.LOADERS:
        return False
    pinned, workers = (call.keywords.get(key) for key in ("pin_memory", "num_workers"))
    if pinned and constants.truth(maker.at(pinned)):
        return True
    collate, dataset = call.keywords.get("collate_fn"), call.argument(0, "dataset")
    if collate and not _is_host_code(resolve(collate.func if isinstance(collate, Call) else collate)):
        return False
    if workers and constants.truth(maker.at(workers)):
        return True
    return dataset is not None and not call.has_unpacking and _is_host_data(maker.at(dataset))


@fact(on_cycle=True)
def _is_host_data(dataset: Ref) -> bool:
    if any(each.where is Where.NAMED for each in placement.devices(dataset)):  # a tensor that has been moved
        return False
    found = objects.objects(dataset)
    return bool(found) and all(_is_host_source(each) and not _is_changed(each) for each in found)


def _is_changed(dataset: Ref) -> bool:
    """As by `dataset.data = dataset.data.to(device)`."""
    parts = (use.consumer for use in uses.follow(dataset).uses if isinstance(use.consumer, Attr))
    return not kinds.is_tensor(dataset) and any(map(is_part_placed, parts))


def _is_host_source(source: Ref) -> bool:
    call = source.value.base if isinstance(source.value, Part | Item) else source.value
    if isinstance(source.value, Item) and isinstance(call, Read):
        return _is_host_data(source.at(call))
    if not isinstance(call, Call):
        return all_cpu(placement.devices(source))
    name = callee_name(call)
    if whole := call.receiver if call.name == "shuffle" else call.argument(0) if name in table.SPLITS else None:
        return _is_host_data(source.at(whole))
    if name == "torch.utils.data.TensorDataset":
        return all(all_cpu(placement.devices(source.at(each))) for each in call.args)
    if not (name.startswith(table.HOST_DATASETS) or _is_host_code(objects.class_of(source))):
        return all_cpu(placement.devices(source))
    return not any(_may_place(source.at(each)) for each in call.arguments)


def _may_place(argument: Ref) -> bool:
    """It is a tensor on a device, or a transform that puts one there."""
    if any(each.where is Where.NAMED for each in placement.devices(argument)):
        return True
    parts = [value for source in sources.local_sources(argument) for value in source.value.walk()]
    codes = (each for each in map(resolve, parts) if isinstance(each, Function | Class))
    return any(getattr(each, "name", "") in table.MOVING_TRANSFORMS for each in parts) or not all(
        map(_is_host_code, codes)
    )


def _is_host_code(code: object) -> bool:
    if isinstance(code, Class):
        return all(_is_host_code(method) for cls in classes.lineage(code) for method in cls.methods)
    if not isinstance(code, Function) or targets.may_place(code):
        return False
    returned = (each.value for each in code.body.returns if each.value)
    return not any(device.where is Where.NAMED for each in returned for device in placement.devices(each))


def _has_moved_sibling(part: Part) -> bool:
    """In `for x, y in batches: x = x.to(device)`, the plain move of `x` suggests that `y` arrives on the CPU too."""
    siblings = (each.parent for each in part.statement.values if isinstance(each, Part) and each.base is part.base)
    reads = (read for each in siblings if isinstance(each, Binding) and each.value is not part for read in each.reads)
    return any(map(_is_only_sent_to_device, reads))


def _is_only_sent_to_device(read: Value) -> bool:
    call = read.parent.parent if isinstance(read.parent, Attr) else None
    if not (isinstance(call, Call) and targets.is_move(call)):
        return False
    is_plain = len(call.arguments) - ("non_blocking" in call.keywords) <= 1
    return is_plain and any(each.where is Where.NAMED for each in targets.destination(call) or ())


def _is_left_to_callers(batch: Ref) -> bool:
    """It is an item of a loop over an argument that no call fills yet. Any loader that we do see speaks for itself."""
    value = batch.value
    if isinstance(value, Part) and isinstance(value.base, Element) and callee_name(value.base.base) == "enumerate":
        return all(map(_is_left_to_callers, sources.upstream(batch))) if batch not in sources.upstream(batch) else False
    if not isinstance(value, Element):
        return False
    return all(map(_is_open_iterable, sources.sources(batch.at(value.base))))


def _is_open_iterable(source: Ref) -> bool:
    value = source.value
    is_relay = (
        callee_name(value) in containers.ITERATION_WRAPPERS or callee_name(value) == "torch.utils.data.DataLoader"
    )
    if isinstance(value, Call) and is_relay and value.args and "collate_fn" not in value.keywords:
        return all(map(_is_open_iterable, sources.sources(source.at(value.args[0]))))
    return isinstance(value, Param | Name)
