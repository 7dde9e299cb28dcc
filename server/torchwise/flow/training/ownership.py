"""Which weights an optimizer owns, and whether two things hold the same gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Element, Item, Op, Part, Read, Value
from torchwise.flow.resolve import attributes, containers, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind

_POURS_ARGUMENTS = frozenset({"list", "tuple", "set", "iter", "sorted", "itertools.chain"})


class Weights(NamedTuple):
    #: The Modules whose parameters are meant, all or some, and tensors that are listed singly.
    holders: Sequence[Ref] = ()
    #: There are no others.
    is_complete: bool = False


@fact(on_cycle=Weights())
def weights_of(optimizer: Ref) -> Weights:
    """What an optimizer was built over."""
    found: list[Weights] = []
    for made in objects.objects(optimizer):
        given = made.value.argument(0, "params") if isinstance(made.value, Call) else None
        found.append(listed_weights(made.at(given)) if given else Weights())
    return _joined(found)


@fact(on_cycle=Weights((), True))
def listed_weights(ref: Ref) -> Weights:
    """What an iterable of parameters, or of parameter groups, holds."""
    return _joined([_listed(source) for source in sources.sources(ref)])


def owns(optimizer: Ref, holder: Ref) -> bool:
    """The optimizer is known to update some weights of a Module, or this tensor."""
    return any(overlap(each, holder) for each in weights_of(optimizer).holders)


def overlap(first: Ref, second: Ref) -> bool:
    return objects.is_part_of(first, second) or objects.is_part_of(second, first)


def is_same(first: Ref, second: Ref) -> bool:
    """Like `objects.may_be_same`, but spares the search for callers where the two are spelled alike."""
    ours, theirs = first.value, second.value
    is_alike = isinstance(ours, Read) and isinstance(theirs, Read) and ours.path and ours.path == theirs.path
    if is_alike and ours.function is theirs.function and first.frame is second.frame:
        assert isinstance(ours, Read)
        assert isinstance(theirs, Read)
        if not set(ours.definitions).isdisjoint(theirs.definitions):
            return True
    return objects.may_be_same(first, second)


def covers(holder: Ref | None, optimizer: Ref | None) -> bool | None:
    """Whether an optimizer or Module holds all of an optimizer's gradients (True) or none (False). Else None."""
    if holder is None or optimizer is None:
        return None
    if is_same(holder, optimizer):
        return True
    if kinds.kind(holder) is Kind.OPTIMIZER:
        return False if are_separate(holder, optimizer) else None
    owned = weights_of(optimizer)
    if not (owned.is_complete and owned.holders):
        return None
    if all(objects.is_part_of(each, holder) for each in owned.holders):
        return True
    return False if all(are_disjoint(each, holder) for each in owned.holders) else None


def updates(optimizer: Ref | None, parameters: Ref | None) -> bool | None:
    """Whether an optimizer owns some of an iterable of parameters. None if we cannot tell."""
    if optimizer is None or parameters is None:
        return None
    ours, theirs = weights_of(optimizer), listed_weights(parameters)
    pairs = [(first, second) for first in ours.holders for second in theirs.holders]
    if any(overlap(*pair) for pair in pairs):
        return True
    is_known = pairs and ours.is_complete and theirs.is_complete
    return False if is_known and all(are_disjoint(*pair) for pair in pairs) else None


def are_separate(first: Ref, second: Ref) -> bool:
    """They are two optimizers, and nothing suggests that one wraps the other or that they share weights."""
    if is_same(first, second) or overlap(first, second) or _is_built_from(first, second):
        return False
    if _is_built_from(second, first) or any(owns(first, each) for each in weights_of(second).holders):
        return False
    made = [each.value for ref in (first, second) for each in objects.objects(ref)]
    if objects.objects(first) and objects.objects(second) and all(isinstance(each, Call) for each in made):
        return True
    is_picked = any(
        isinstance(each, Element) or (isinstance(each, Item) and not isinstance(each.index, Const)) for each in made
    )
    return not is_picked and _are_named_apart(first, second)


def _are_named_apart(first: Ref, second: Ref) -> bool:
    """One function, or one class, calls them by two names."""
    ours, theirs = first.value, second.value
    if not (isinstance(ours, Read) and isinstance(theirs, Read) and ours.path and theirs.path != ours.path):
        return False
    if ours.function is theirs.function:
        return True
    are_attributes = all(isinstance(each, Attr) and objects.is_self(each.base) for each in (ours, theirs))
    return are_attributes and attributes.enclosing_class(ours.function) is attributes.enclosing_class(theirs.function)


def are_disjoint(first: Ref, second: Ref) -> bool:
    """Two Modules that are known to share no weights."""
    made = [objects.objects(first), objects.objects(second)]
    is_known = all(found and all(isinstance(each.value, Call) for each in found) for found in made)
    return is_known and not (overlap(first, second) or _is_built_from(first, second) or _is_built_from(second, first))


def _is_built_from(whole: Ref, part: Ref) -> bool:
    for made in objects.objects(whole):
        call = made.value.base if isinstance(made.value, Part) else made.value
        given = (each for argument in getattr(call, "arguments", ()) for each in _mentioned(argument))
        if any(objects.is_part_of(part, made.at(each)) for each in given):
            return True
    return False


def _mentioned(value: Value) -> Iterator[Value]:
    """`self.net` for `self.net.parameters()`, but not `self`."""
    if isinstance(value, Read):
        yield from () if objects.is_self(value) else (value,)
        return
    parts = [value.receiver, *value.arguments] if isinstance(value, Call) else value.children()
    yield from (each for part in parts if part for each in _mentioned(part))


def _listed(source: Ref) -> Weights:
    value = source.value
    if isinstance(value, Call) and value.name in ("parameters", "named_parameters") and value.receiver:
        return Weights([source.at(value.receiver)], True)
    if parts := list(_parts(source)):
        return _joined([listed_weights(each) for each in parts])
    if isinstance(value, Collection):
        return Weights((), True)
    return Weights([source], True) if kinds.is_tensor(source) else Weights()


def _parts(source: Ref) -> Iterator[Ref]:
    value, name = source.value, callee_name(source)
    if isinstance(value, Collection) or name == "dict":
        is_group = containers.is_mapping(source)
        yield from (each.value for each in containers.entries(source) if not is_group or each.key == "params")
    elif isinstance(value, Op) and value.operator == "+" and not kinds.is_tensor(source):
        yield from map(source.at, value.operands)
    elif isinstance(value, Element | Part):
        yield source.at(value.base)
    elif isinstance(value, Call) and (name in _POURS_ARGUMENTS or name == "filter"):
        yield from map(source.at, value.args[name == "filter" :])


def _joined(found: Sequence[Weights]) -> Weights:
    holders = dict.fromkeys(holder for each in found for holder in each.holders)
    return Weights(list(holders), bool(found) and all(each.is_complete for each in found))
