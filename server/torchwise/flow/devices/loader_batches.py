"""A DataLoader's batches are on the CPU, unless its dataset or its collation moves them."""

from __future__ import annotations

from torchwise.flow.devices import device_tests, placement, targets
from torchwise.flow.devices.device import UNKNOWN, Devices, Where, all_cpu, off_cpu, on_cpu
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Binding, Call, Const, Element, Item, Part, Read, Value
from torchwise.flow.resolve import classes, containers, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.kinds import Kind

_LOADERS = ("torch.utils.data.DataLoader", "torch_geometric.loader.DataLoader", "torch_geometric.data.DataLoader")
_SPLITS = ("torch.utils.data.random_split", "torch.utils.data.Subset", "torch.utils.data.ConcatDataset")
_HOST_LIBRARIES = (
    "torchvision.datasets.",
    "torchaudio.datasets.",
    "torchtext.",
    "datasets.",
    "torch_geometric.datasets.",
    "ogb.",
)
_PLACING_WORDS = ("cuda", "device", "to")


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
    found = placement.devices(ref.at(value.base))
    if all_cpu(found) and all(each.origin and _is_batch(each.origin) for each in found):
        is_row = (
            isinstance(value, Item) and not isinstance(value.base.parent, Part) and kinds.is_tensor(ref.at(value.base))
        )
        return () if is_row else tuple(each._replace(origin=ref) for each in found)
    if isinstance(value, Part) and not any(each.where is Where.NAMED for each in found) and _has_moved_sibling(value):
        return (on_cpu(ref, is_default=True)[0]._replace(is_presumed=True),)
    return ()


def of_field(found: Devices) -> Devices:
    """For `graph.x`, where the graph batch is on `found`. A field may as well be a number."""
    known = found if all(each.origin and _is_batch(each.origin) for each in found) and all_cpu(found) else ()
    known = known or tuple(each._replace(is_presumed=True) for each in off_cpu(found) if each.where is Where.NAMED)
    return tuple(each._replace(may_be_scalar=True) for each in known) or UNKNOWN


def is_host_transform(transform: Ref) -> bool:
    """It is torchvision's `ToTensor`, or a `Compose` of torchvision's transforms with one among them."""
    found = objects.objects(transform)
    names = [callee_name(value) for each in found for value in each.value.walk() if isinstance(value, Call)]
    is_closed = all(name.startswith("torchvision.transforms.") and not name.endswith("Lambda") for name in names)
    is_converted = any(name.endswith(".ToTensor") for name in names)
    return len(found) == 1 and is_closed and is_converted and not _may_place(transform)


def _is_loader(iterable: Ref) -> bool:
    kind = kinds.kind(iterable)
    if kind is Kind.LOADER:
        return True
    may_be = kind in (Kind.UNKNOWN, Kind.OTHER) and iterable.value.function.module.mentioning("torch_geometric")
    return bool(may_be) and any(callee_name(each) in _LOADERS for each in objects.objects(iterable))


def _is_batch(origin: Ref) -> bool:
    return isinstance(origin.value, Element | Part | Item)


def _of_loader(batch: Ref, loader: Ref) -> Devices:
    is_prepared = any(objects.unwrapped(each) for each in sources.sources(loader))
    makers = objects.objects(loader)
    if is_prepared or not makers or device_tests.default_may_differ(batch):
        return UNKNOWN
    return on_cpu(batch, is_default=True) if all(map(_loads_on_host, makers)) else UNKNOWN


def _loads_on_host(maker: Ref) -> bool:
    call = maker.value
    if not isinstance(call, Call) or callee_name(call) not in _LOADERS:
        return False
    if isinstance(pinned := call.keywords.get("pin_memory"), Const) and pinned.value:
        return True
    collate, dataset = call.keywords.get("collate_fn"), call.argument(0, "dataset")
    if collate and not _is_host_code(resolve(collate.func if isinstance(collate, Call) else collate)):
        return False
    workers = call.keywords.get("num_workers")
    has_workers = workers is not None and not (isinstance(workers, Const) and not workers.value)
    return has_workers or (dataset is not None and _is_host_data(maker.at(dataset)))


@fact(on_cycle=True)
def _is_host_data(dataset: Ref) -> bool:
    found = objects.objects(dataset)
    return bool(found) and all(map(_is_host_source, found))


def _is_host_source(source: Ref) -> bool:
    call = source.value.base if isinstance(source.value, Part | Item) else source.value
    if isinstance(source.value, Item) and isinstance(call, Read):
        return _is_host_data(source.at(call))
    if isinstance(call, Call) and call.name == "shuffle" and call.receiver:
        return _is_host_data(source.at(call.receiver))
    if not isinstance(call, Call):
        return all_cpu(placement.devices(source))
    name = callee_name(call)
    if name in _SPLITS and call.arguments:
        return _is_host_data(source.at(call.arguments[0]))
    if name == "torch.utils.data.TensorDataset":
        return all(all_cpu(placement.devices(source.at(each))) for each in call.args)
    cls = objects.class_of(source)
    if not (name.startswith(_HOST_LIBRARIES) or _is_host_code(cls)):
        return all_cpu(placement.devices(source))
    return not any(_may_place(source.at(each)) for each in call.arguments)


def _may_place(argument: Ref) -> bool:
    """It is a tensor on a device, or a transform that speaks of one."""
    if any(each.where is Where.NAMED for each in placement.devices(argument)):
        return True
    for source in sources.local_sources(argument):
        for value in source.value.walk():
            code = resolve(value)
            if isinstance(value, Call) and value.name == "ToDevice":
                return True
            if isinstance(code, Function) and code.name == "<lambda>":
                if any(map(targets.is_move, code.body.calls)):
                    return True
            elif isinstance(code, Function | Class) and not _is_host_code(code):
                return True
    return False


def _is_host_code(code: object) -> bool:
    if isinstance(code, Class):
        return all(_is_host_code(method) for cls in classes.lineage(code) for method in cls.methods)
    return isinstance(code, Function) and not any(map(code.mentions, _PLACING_WORDS))


def _has_moved_sibling(part: Part) -> bool:
    """In `for x, y in batches: x = x.to(device)`, the move of `x` shows that `y` arrives on the CPU too."""
    if not _is_loop_item(part.base):
        return False
    siblings = (each.parent for each in part.statement.values if isinstance(each, Part) and each.base is part.base)
    reads = (read for each in siblings if isinstance(each, Binding) and each.value is not part for read in each.reads)
    return any(_is_sent_to_device(read) for read in reads)


def _is_loop_item(value: Value) -> bool:
    if isinstance(value, Part):
        return isinstance(value.base, Element) and callee_name(value.base.base) == "enumerate"
    if not isinstance(value, Element):
        return False
    iterable = value.base
    return not isinstance(iterable, Call) or callee_name(iterable) in containers.ITERATION_WRAPPERS


def _is_sent_to_device(read: Value) -> bool:
    call = read.parent.parent if isinstance(read.parent, Attr) else None
    if not (isinstance(call, Call) and targets.is_move(call)):
        return False
    return any(each.where is Where.NAMED for each in targets.destination(call) or ())
