"""The types of a dataset's samples, and of the batches that a DataLoader makes of them."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.ir.derived import element_of
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Collection, Const, Item, Part
from torchwise.flow.resolve import calls, containers, objects, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, is_mentioned
from torchwise.flow.tensors.python_types import inference, targets
from torchwise.flow.tensors.python_types.targets import Role
from torchwise.flow.tensors.python_types.typed import Stacked, Typed, Types, agreed
from torchwise.flow.tensors.samples import Field
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.library_results import PROGRESS_BARS
from torchwise.spec.pytorch.vision_data import COMPOSE, LABELLED_IMAGES, SAMPLE_OPTIONS, TRANSFORMS

_PASS_ON = PROGRESS_BARS | {"iter", "itertools.cycle", "itertools.islice"}


def element(iterable: Ref, where: Ref) -> Types:
    """What iterating gives. A loader is followed through callers."""
    value = iterable.value
    if isinstance(value, Call) and value.name in ("range", "items", "keys", "values", "split", "parameters"):
        return None
    if isinstance(value, Call) and value.name.startswith("named_"):
        is_torch = value.name in table.METHOD_RESULTS[table.MODULE] and not is_defined_in_project(value.name)
        return (Typed(table.TUPLE, iterable, parts=(None, None)),) if is_torch else None
    if not is_mentioned("DataLoader"):
        return None
    return agreed(_element_of_source(each, where) for each in objects.objects(iterable)) or None


def _element_of_source(source: Ref, where: Ref) -> Types:
    call, name = source.value, callee_name(source)
    if not isinstance(call, Call) or call.has_unpacking:
        return None
    if name == table.LOADER:
        dataset = call.argument(0, "dataset")
        is_default = dataset and Field(call, source, ()).is_stacked
        return collated(samples(source.at(dataset)), source) if dataset and is_default else None
    inner = [element_of(source.at(each)) for each in call.args]
    if inner and name in ("enumerate", "zip"):
        parts = (Typed(table.INT, source), inner[0]) if name == "enumerate" else tuple(inner)
        return (Typed(table.TUPLE, source, parts=parts),)
    return inference.types(inner[0]) if inner and name in _PASS_ON else None


def collated(found: Types, loader: Ref) -> Types:
    """What the default collation makes of such samples."""
    if not found:
        return None
    name = found[0].name
    if name in (table.TENSOR, table.ARRAY, table.NUMBER, *table.NUMBERS):
        return (Typed(table.TENSOR, loader),)
    if name == table.STRING:  # strings are not stacked
        return (Typed(table.TUPLE, found[0].origin),)
    if name == table.DICT:
        return found
    if name != table.TUPLE or not all(each.parts for each in found):
        return None
    return tuple(
        Typed(table.LIST, loader, parts=tuple(Stacked(part, loader) for part in each.parts or ())) for each in found
    )


@fact(on_cycle=None)
def samples(dataset: Ref) -> Types:
    return agreed(map(_samples_of_source, datasets(dataset))) or None


@fact(on_cycle=())
def datasets(ref: Ref) -> Sequence[Ref]:
    """The sources of a dataset, seen through `Subset` and `random_split`."""
    found: list[Ref] = []
    for source in sources.sources(ref):
        maker = source.value.base if isinstance(source.value, Part | Item) else source.value
        wanted = "Subset" if maker is source.value else "random_split"
        whole = maker.argument(0, "dataset") if isinstance(maker, Call) else None
        found += datasets(source.at(whole)) if whole and callee_name(maker) == table.DATA + wanted else (source,)
    return found


def _samples_of_source(source: Ref) -> Types:
    call, made = source.value, inference.type_of(source)
    if made is None or not isinstance(call, Call):
        return None
    if made.cls and made.name == table.INSTANCE:
        getter = targets.method_of(made.cls, "__getitem__", Role.METHOD)
        is_indexed = targets.base_of(made.cls) in (table.DATASET, "") and targets.inherits(made.cls, "__getitems__")
        if not (getter and getter.function and is_indexed):
            return None
        return agreed(map(inference.types, calls.returned(calls.enter(getter.function, None, None, source)))) or None
    if call.has_unpacking:
        return None
    if made.name == f"{table.DATA}TensorDataset" and call.args:
        return (Typed(table.TUPLE, source, parts=(Typed(table.TENSOR, source),) * len(call.args)),)
    if made.name in LABELLED_IMAGES and SAMPLE_OPTIONS.isdisjoint(call.keywords):
        position = LABELLED_IMAGES[made.name]
        transform = call.argument(position, "transform")
        is_bare = transform is None or inference.name_of(source.at(transform)) == table.NONE
        image = transformed(source.at(transform), table.IMAGE) if transform and not is_bare else table.IMAGE
        parts = (Typed(image, source) if image else None, Typed(table.INT, source))
        return (Typed(table.TUPLE, source, parts=parts),) if len(call.args) <= position + 1 else None
    return None


def has_string_keys(mapping: Typed) -> bool:
    value = mapping.origin.value
    keys = value.keys if isinstance(value, Collection) else ()
    return bool(keys) and all(isinstance(each, Const) and isinstance(each.value, str) for each in keys)


def transformed(transform: Ref, given: str) -> str:
    """The type that a transform makes of this one. "" is unknown."""
    for step in steps(transform) or (transform,):
        known = TRANSFORMS.get(inference.name_of(step))
        given = known.gives or given if known else ""
    return given


def steps(transform: Ref) -> Sequence[Ref]:
    """The transforms of a `Compose` that is written out, and never added to."""
    found = inference.types(transform)
    if not found or len(found) > 1 or found[0].name != COMPOSE or not isinstance(call := found[0].origin.value, Call):
        return ()
    listed = call.argument(0, "transforms")
    if not (isinstance(listed, Collection) and listed.form == "list" and listed.is_exact) or _is_extended(call):
        return ()
    return [each.value for each in containers.entries(found[0].origin.at(listed))]


def _is_extended(compose: Call) -> bool:
    takers = (read.parent for read in getattr(compose.parent, "reads", ()))
    return any(getattr(each, "name", "") == "transforms" for each in takers)
