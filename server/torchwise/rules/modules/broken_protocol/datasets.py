"""Datasets that a DataLoader, or `len`, cannot work with."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Element
from torchwise.flow.resolve import classes, objects, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.python_types import batches, inference, proof, targets
from torchwise.flow.tensors.python_types.targets import Role, Target
from torchwise.flow.tensors.python_types.typed import Typed, Types, agreed
from torchwise.flow.tensors.samples import Field
from torchwise.rules.modules.broken_protocol import special_methods
from torchwise.rules.rule import Finding, Related, quote
from torchwise.rules.wording import described
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.library_results import PROGRESS_BARS
from torchwise.spec.tables.signatures import Misfit

_ITERATORS = ("iter", "enumerate", "zip", "next")


def fault(call: Call) -> Finding | None:
    name = callee_name(call) if call.name in ("len", "DataLoader") else ""
    dataset = call.argument(0, "dataset") if name in ("len", table.LOADER) and not call.has_unpacking else None
    if dataset is None:
        return None
    if name == "len":
        return _lacking(call, inference.types(dataset), ["__len__"])
    found = agreed(map(inference.types, objects.objects(dataset)))
    if found and found[0].name == table.CLASS and proof.is_proven(dataset):
        return Finding(dataset, f"{quote(dataset)} is {described(found[0])}, but a DataLoader needs an instance of it")
    is_sampled = call.argument(3, "sampler") or call.argument(4, "batch_sampler")
    return _lacking(call, found, ["__getitem__"] if is_sampled else ["__getitem__", "__len__"]) or _uncollatable(call)


def _lacking(call: Call, found: Types, needed: list[str]) -> Finding | None:
    cls = found[0].cls if found and found[0].name == table.INSTANCE else None
    if cls is None or targets.base_of(cls) != table.DATASET or not targets.inherits(cls, "__getitems__"):
        return None
    dataset = call.arguments[0] if call.args else call.keywords["dataset"]
    for name in (each for each in needed if targets.inherits(cls, each) and not special_methods.stand_in(cls, each)):
        if proof.is_proven(dataset) and proof.is_settled(cls) and not proof.is_supplied(name, [cls.module]):
            message = f"{quote(call.func)} needs `{name}`, which `{cls.name}` does not have"
            return Finding(dataset, message, [Related(cls, "It is defined here", is_witness=False)])
    getter = targets.method_of(cls, "__getitem__", Role.METHOD) if "__getitem__" in needed else None
    if getter and getter.function and (flaw := _flaw(getter, getter.function)) and proof.is_proven(dataset):
        return Finding(
            dataset, f"`{cls.name}.__getitem__` {flaw}", [Related(getter.function, "It is defined here", False)]
        )
    return None


def _flaw(getter: Target, function: Function) -> str | None:
    if isinstance(getter.signatures[0].bind(1, ()), Misfit):
        return "must take one index"
    body = function.body
    is_empty = body.exit.before and not body.returns and not classes.is_abstract(function)
    return "returns nothing" if is_empty else None


def _uncollatable(call: Call) -> Finding | None:
    dataset = call.argument(0, "dataset")
    if dataset is None or not Field(call, Ref(call), ()).is_stacked:
        return None
    samples = batches.samples(dataset)
    refused = [next(_refused(each, depth=0), None) for each in samples or ()]
    if not (refused and all(refused) and refused[0]) or not (iteration := _iteration(call)):
        return None
    reader = iteration.value.function.module
    if reader is not call.function.module and reader.mentioning("collate_fn"):
        return None  # a trainer may put in its own
    made = batches.datasets(dataset)
    if (
        not proof.is_proven(dataset)
        or _may_be_given_transform(made[0])
        or call.function.module.mentioning("default_collate_fn_map")
    ):
        return None
    return Finding(
        dataset,
        f"A sample of {quote(dataset)} holds {described(refused[0])}, which the default collation cannot stack",
        [
            Related(refused[0].origin, "It comes from here"),
            Related(made[0], "The dataset is made here"),
            Related(iteration, "The loader is read here"),
        ],
    )


def _refused(typed: Typed, depth: int) -> Iterator[Typed]:
    is_plain_object = typed.name == table.INSTANCE and typed.cls is not None and targets.base_of(typed.cls) == ""
    if typed.name in table.UNCOLLATABLE or is_plain_object:
        yield typed
    made = typed.origin.value
    values = map(typed.origin.at, made.items) if isinstance(made, Collection) and made.form == "dict" else ()
    for slot in (typed.parts or (values if _is_returned(typed) else ())) if depth < 2 else ():
        found = inference.in_slot(slot)
        if found and (not isinstance(slot, Ref) or proof.is_proven(slot)):
            yield from _refused(found[0], depth + 1)


def _is_returned(typed: Typed) -> bool:
    """A dict that has a name first may be changed on its way."""
    made = typed.origin.value
    return made.parent in made.function.body.returns


def _may_be_given_transform(dataset: Ref) -> bool:
    return proof.is_supplied("transform", [dataset.value.function.module])


def _iteration(loader: Call) -> Ref | None:
    for use in uses.follow(loader).uses:
        if not use.wrapping and (
            isinstance(use.consumer, Element) or callee_name(use.consumer) in (*_ITERATORS, *PROGRESS_BARS)
        ):
            return use.ref
    return None
