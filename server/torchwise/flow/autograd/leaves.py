"""Leaves that require grad, and the views that share their storage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd import graph, nodes
from torchwise.flow.control import conditions
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Definition,
    Element,
    Item,
    Name,
    Op,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.models import freezing
from torchwise.flow.resolve import classes, constants, kinds, layers, objects, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.saving import MUTATORS, VIEWS

PARAMETER = "torch.nn.Parameter"

LEAF_MAKERS = frozenset({"Parameter", "requires_grad_", "parameters", "named_parameters"})


class Leaf(NamedTuple):
    origin: Ref
    #: Presumed for weights of a Module that is built out of sight, where they may have been frozen.
    certainty: Certainty = Certainty.PROVEN


class Change(NamedTuple):
    """`step` writes into `target`, or into some of its elements."""

    step: Op | Call | Store
    target: Value


def change_at(value: Value) -> Change | None:
    """For `x += y`, `x[i] = y` and `x.add_(y)`, whatever `x` is."""
    if isinstance(value, Op):
        return Change(value, value.operands[0]) if value.in_place else None
    if isinstance(value, Call):
        return Change(value, value.receiver) if value.name in MUTATORS and value.receiver else None
    if isinstance(value, Store) and isinstance(value.target, Item):
        is_augmented = isinstance(value.value, Op) and value.value.in_place
        return None if is_augmented else Change(value, value.target.base)
    return None


def is_python_value(change: Change) -> bool:
    """A cheap test for the counters, lists and dicts that most changes are made to."""
    step, target = change
    if isinstance(step, Store) and isinstance(step.target, Item) and isinstance(step.target.index, Const):
        return isinstance(step.target.index.value, str) or _starts_as_literal(target)
    return _starts_as_literal(target)


def may_be_leaf(tensor: Value) -> bool:
    """A cheap test, on the function's own text, that spares most tensors the search for their sources."""
    pending, seen = [tensor], {tensor}
    for value in pending:
        if _shows_leaf(value):
            return True
        onward = [each for each in _written_behind(value) if each not in seen]
        seen.update(onward)
        pending += onward
    return False


def is_listed_parameter(tensor: Ref) -> bool:
    """It is an element of some `parameters()`, whatever that is called on."""
    found = storages(tensor)
    return bool(found) and all(_parameter_list(each) for each in found)


def leaf_behind(tensor: Ref) -> Leaf | None:
    """The leaf that a tensor is, or is a view of, on every path."""
    found = [leaf(each) for each in storages(tensor)]
    known = [each for each in found if each]
    if not known or len(known) < len(found) or _is_switched_off(tensor):
        return None
    return Leaf(known[0].origin, min(each.certainty for each in known))


def _is_switched_off(tensor: Ref) -> bool:
    """The last `layer.weight.requires_grad = ..` above it may have said no."""
    read = tensor.value
    flag = f"{getattr(read, 'path', None)}.requires_grad"
    earlier = [store for store in read.function.body.stores if store.path == flag and store.order < read.order]
    return bool(earlier) and constants.truth(tensor.at(earlier[-1].value)) is not True


@fact(on_cycle=())
def storages(tensor: Ref) -> Sequence[Ref]:
    """The sources of a tensor, seen through views and changes in place. A read that was made a leaf is one."""
    found: list[Ref] = []
    pending, seen = [tensor], {tensor}
    for ref in pending:
        onward = [ref] if switches(ref) else sources.upstream(ref)
        if ref in onward:
            base = None if switches(ref) else viewed(ref)
            found += [] if base or _is_none(ref.value) else [ref]
            onward = [*onward, *filter(None, [base])]
        pending += [each for each in onward if each not in seen]
        seen.update(onward)
    return found


def viewed(source: Ref) -> Ref | None:
    """The tensor whose storage a source certainly shares."""
    value = source.value
    if isinstance(value, Op):
        return source.at(value.operands[0]) if value.in_place else None
    if isinstance(value, Attr):
        return source.at(value.base) if value.name in ("T", "mT") else None
    if isinstance(value, Item):
        return source.at(value.base) if _is_basic(source.at(value.index)) and not _is_listing(source, value) else None
    is_view = isinstance(value, Call) and (value.name in VIEWS or value.name in MUTATORS) and not callee_name(value)
    return source.at(value.receiver) if is_view and isinstance(value, Call) and value.receiver else None


@fact(on_cycle=None)
def leaf(source: Ref) -> Leaf | None:
    """For one of `storages`."""
    value = source.value
    if found := switches(source):
        return _switched(source, found)
    if isinstance(value, Call):
        held = source.at(value.parent) if isinstance(value.parent, Definition) else source
        return Leaf(source) if makes_leaf(source) and freezing.is_frozen(held) is False else None
    if is_optimised(source.value):
        return Leaf(source)
    owner = _owner(source)
    if owner is None or freezing.is_frozen(source) is not False or freezing.is_frozen(owner) is not False:
        return None
    made = objects.objects(owner)
    if any(each.value.function.module.mentioning("detach_") for each in (source, *made)):
        return None  # an older way to freeze
    is_seen = all(layers.layer_of(each) or objects.class_of(each) or _is_sequential(each) for each in made)
    return Leaf(source, proven_if(made and is_seen and not freezing.may_be_changed_unseen(owner)))


def is_optimised(value: Value) -> bool:
    """It is an element of `group["params"]`, in the `step` of a subclass of Optimizer."""
    listed, function = getattr(value, "base", None), value.function
    if not (isinstance(value, Element) and isinstance(listed, Item) and function.name == "step" and function.owner):
        return False
    return getattr(listed.index, "value", None) == "params" and classes.instance_kind(function.owner) is Kind.OPTIMIZER


def makes_leaf(ref: Ref) -> bool:
    """The call gives a leaf that requires grad."""
    call = ref.value
    if not isinstance(call, Call) or "**" in call.keywords:
        return False
    name = callee_name(call)
    if name == PARAMETER or call.name == "requires_grad_":
        flag = call.argument(int(name == PARAMETER), "requires_grad")
        is_wanted = flag is None or constants.truth(ref.at(flag)) is True
        return is_wanted and (name == PARAMETER or (call.receiver is not None and _is_plain(ref.at(call.receiver))))
    flag = call.keywords.get("requires_grad")
    return flag is not None and constants.truth(ref.at(flag)) is True and kinds.operation(ref) is not None


def switches(ref: Ref) -> list[Store | Call]:
    """The statements that set `requires_grad` on what a read sees."""
    read = ref.value
    if not isinstance(read, Read) or not any(read.function.mentions(w) for w in ("requires_grad", "requires_grad_")):
        return []
    # A switch at the top of a loop reaches the value from the loop's end only if another turn follows.
    found = [
        [step for other in each.reads if other is not read and each not in other.carried for step in _switch_on(other)]
        for each in filter(None, read.definitions)
    ]
    return list(dict.fromkeys(step for steps in found for step in steps)) if all(found) else []


def _switch_on(read: Read) -> Iterator[Store | Call]:
    use = read.parent
    step = use.parent if isinstance(use, Attr) and use.name in ("requires_grad", "requires_grad_") else None
    if (isinstance(step, Store) and step.target is use) or (isinstance(step, Call) and step.func is use):
        yield step


def _switched(ref: Ref, steps: Sequence[Store | Call]) -> Leaf | None:
    """One switch that has certainly run. With several, the order of a loop's turns would matter."""
    step, read = steps[0], ref.value
    if len(steps) > 1 or step.order > read.order or conditions.extra_guards(step, read):
        return None
    is_on = constants.truth(ref.at(step.value)) if isinstance(step, Store) else makes_leaf(ref.at(step))
    return Leaf(ref.at(step)) if is_on else None


def _is_plain(tensor: Ref) -> bool:
    """It has no graph. On a tensor that has one, `requires_grad_()` makes no leaf."""
    return kinds.kind(tensor) is not Kind.MODULE and graph.graph(tensor).state is graph.State.NONE


def _owner(source: Ref) -> Ref | None:
    """The Module of `module.weight`, or of an element of `module.parameters()`."""
    value = source.value
    if isinstance(value, Attr) and value.name in ("weight", "bias"):
        base = source.at(value.base)
        is_layer = kinds.is_module(base) and not objects.classes_of(base)
        return base if is_layer or _is_assigned_parameter(value) else None
    module = _parameter_list(source)
    return module if module and kinds.is_module(module) else None


def _parameter_list(source: Ref) -> Ref | None:
    value = source.value
    if isinstance(value, Part) and value.index == 1:
        pairs = [each for each in sources.local_sources(source.at(value.base)) if isinstance(each.value, Element)]
        return _listed_by(pairs[0], "named_parameters") if len(pairs) == 1 else None
    return _listed_by(source, "parameters") if isinstance(value, Element) else None


def _listed_by(element: Ref, method: str) -> Ref | None:
    assert isinstance(element.value, Element)
    makers = sources.sources(element.at(element.value.base))
    call = makers[0].value if len(makers) == 1 else None
    is_listing = isinstance(call, Call) and call.name == method
    return makers[0].at(call.receiver) if is_listing and isinstance(call, Call) and call.receiver else None


def _shows_leaf(value: Value) -> bool:
    if isinstance(value, Call):
        return "requires_grad" in value.keywords or value.name in LEAF_MAKERS
    if not isinstance(value, Name | Attr):
        return is_optimised(value)
    if (isinstance(value, Attr) and value.name in ("weight", "bias")) or switches(Ref(value)):
        return True
    if isinstance(value, Attr):
        owner = value.function.owner
        return None in value.definitions and owner is not None and _holds_leaf(owner, value.name)
    return None in value.definitions and bool(value.function.module.mentioning("requires_grad"))


def _holds_leaf(owner: Class, name: str) -> bool:
    methods = (each for each in owner.methods if each.mentions("Parameter") or each.mentions("requires_grad"))
    stores = (store for method in methods if method.mentions(name) for store in method.body.stores)
    return any(
        getattr(store.target, "name", "") == name
        and any(_shows_leaf(each) for each in store.value.walk() if isinstance(each, Call))
        for store in stores
    )


def _written_behind(value: Value) -> Sequence[Value]:
    if isinstance(value, Name | Attr):
        own = [each.value for each in value.definitions if each]
        return [*own, value.base] if isinstance(value, Attr) and value.name in ("T", "mT") else own
    if isinstance(value, Item | Part | Element):
        return [value.base]
    if isinstance(value, Call):
        is_view = value.receiver and (value.name in VIEWS or value.name in MUTATORS)
        return (
            value.args
            if value.name in ("zip", "enumerate", "list")
            else [value.receiver]
            if value.receiver and is_view
            else []
        )
    if isinstance(value, Op):
        return value.operands[:1] if value.in_place else []
    return value.items if isinstance(value, Collection) else []


def _starts_as_literal(target: Value) -> bool:
    assigned = (each.value for each in getattr(target, "definitions", ()) if each)
    return any(isinstance(each, Collection) or (isinstance(each, Const) and not _is_none(each)) for each in assigned)


def _is_assigned_parameter(read: Attr) -> bool:
    """Its function puts a Parameter in the same place, so the owner is a Module."""
    stores = read.function.body.stores
    return any(each.path == read.path and callee_name(each.value) == PARAMETER for each in stores if read.path)


def _is_sequential(source: Ref) -> bool:
    return callee_name(source) == layers.SEQUENTIAL


def _is_basic(index: Ref) -> bool:
    """Integers and slices give a view. Masks, lists and tensors give a copy."""
    value = index.value
    if isinstance(value, Collection):
        return value.form == "tuple" and all(_is_basic(index.at(item)) for item in value.items)
    if isinstance(value, Const):
        return not isinstance(value.value, str | bool)
    return is_slice(value) or kinds.kind(index) is Kind.NUMBER


def _is_listing(source: Ref, item: Item) -> bool:
    base = source.at(item.base)
    return kinds.kind(base) not in (Kind.TENSOR, Kind.UNKNOWN) or not (
        kinds.is_tensor(base) or isinstance(item.index, Collection) or all(map(nodes.operation, sources.sources(base)))
    )


def _is_none(value: Value) -> bool:
    return isinstance(value, Const) and value.value is None
