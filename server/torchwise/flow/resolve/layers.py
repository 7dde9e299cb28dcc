"""torch's own layers, and calls through `nn.Sequential`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.derived import call_of, element_of, part_of
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.installed import is_installed
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Definition,
    Delete,
    Element,
    Item,
    Name,
    Op,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import containers, objects, sources
from torchwise.flow.resolve.names import callee_name, is_attribute_in_project, resolve
from torchwise.spec.tables.operations import LAYERS, TENSOR_METHODS, Layer

SEQUENTIAL = "torch.nn.Sequential"
_ADDERS = ("add_module", "append", "insert", "extend")


def layer_of(source: Ref) -> Layer | None:
    """The table's row for one of `objects`, if that constructs one of torch's layers."""
    return LAYERS.get(callee_name(source))


@fact(on_cycle=())
def called_objects(ref: Ref) -> Sequence[Ref]:
    """For `model(x)` or `self.fc(x)`, the `prototypes` of what is called. Empty for a known function or class."""
    call = ref.value
    if not isinstance(call, Call):
        return ()
    func = call.func
    if isinstance(func, Name | Attr) and resolve(func) is not None:
        return ()
    if isinstance(func, Attr) and not objects.is_self(func.base):
        if func.name == "forward":
            return objects.prototypes(ref.at(func.base))
        may_be_key = isinstance(func.base, Attr) and func.function.module.mentioning("ModuleDict")
        may_be_layer = may_be_key or is_attribute_in_project(func.name) or is_installed(func.function.module)
        if func.name in TENSOR_METHODS or not may_be_layer:
            return ()
    elif objects.is_own_method(func):
        return ()
    return objects.prototypes(ref.at(func))


def called_layer(subject: Value | Ref) -> Layer | None:
    """The one kind of torch layer that a call runs, if it is certain."""
    found = {layer_of(each) for each in called_objects(subject)}
    return found.pop() if len(found) == 1 else None


def sequential_result(ref: Ref) -> Sequence[Ref]:
    """A Sequential's call, unrolled to a derived call of its last stage. Empty for other calls."""
    call = ref.value
    assert isinstance(call, Call)
    if len(call.args) != 1:
        return ()
    results = []
    for sequential in called_objects(ref):
        if callee_name(sequential) != SEQUENTIAL or not (chain := stages(sequential)):
            return ()
        result = ref.at(call.args[0])
        for stage in chain:
            result = call_of(stage, result, ref)
        results.append(result)
    return results


@fact(on_cycle=())
def stages(sequential: Ref) -> Sequence[Ref]:
    """The layers of a Sequential in order. One that may be absent or repeated stands once; the last is certain."""
    chain = _chain(sequential)
    return [each.layer for each in chain] if chain and chain[-1].is_certain else ()


def possible_stages(sequential: Ref) -> list[Ref]:
    """Every layer that a Sequential may hold, also where their order is not known."""
    return [each.layer for each in _chain(sequential)]


class _Stage(NamedTuple):
    layer: Ref
    #: It is always there, and comes after those before it.
    is_certain: bool


def _chain(sequential: Ref) -> list[_Stage]:
    call = sequential.value
    assert isinstance(call, Call)
    found: list[_Stage] = []
    for argument in call.args:
        if isinstance(argument, Element):
            found += _listed(sequential.at(argument.base))
        elif len(call.args) == 1 and (named := _named(sequential.at(argument))):
            found += named
        else:
            found.append(_Stage(sequential.at(argument), True))
    return found + list(_added(sequential))


def _named(ref: Ref) -> list[_Stage]:
    """The layers of an OrderedDict."""
    found = sources.local_sources(ref)
    if len(found) != 1 or callee_name(source := found[0]) != "collections.OrderedDict":
        return []
    call = source.value
    assert isinstance(call, Call)
    entries = containers.entries(source)
    pairs = call.argument(0)
    if pairs is None or any(map(containers.is_mapping, sources.local_sources(source.at(pairs)))):
        return [_Stage(entry.value, _is_certain(entry.where, call)) for entry in entries]
    first = [_Stage(part_of(each.layer, 1), each.is_certain) for each in _listed(source.at(pairs))]
    return first + [_Stage(each.value, _is_certain(each.where, call)) for each in entries if each.where is not call]


def _listed(ref: Ref, depth: int = 0) -> list[_Stage]:
    """The items of a list, in order as far as one function builds it."""
    found = sources.local_sources(ref)
    # After `layers += [...]` the name holds the last sum, and an earlier one only if a loop never ran.
    is_grown = any(isinstance(each.value, Op) and each.value.in_place for each in found)
    if not found or not allows(Budget.CALL_DEPTH, depth) or (len(found) > 1 and not is_grown):
        return [_Stage(element_of(ref), False)]
    source = max(found, key=lambda each: each.value.order)
    value = source.value
    if isinstance(value, Op) and value.operator == "+":
        first, second = (source.at(operand) for operand in value.operands)
        is_carried = any(each.value.order >= value.order for each in sources.local_sources(first))
        items = [_Stage(element_of(first), False)] if is_carried else _listed(first, depth + 1)
        is_always = set(value.guards()) <= set(ref.value.guards()) or value.function is not ref.value.function
        items += [_Stage(each.layer, each.is_certain and is_always) for each in _listed(second, depth + 1)]
    elif isinstance(value, Collection) and value.form != "dict":
        items = []
    else:
        return [_Stage(element_of(ref), False)]
    for entry in containers.entries(source):
        is_single = not isinstance(entry.value.value, Element)
        items.append(_Stage(entry.value, is_single and _is_certain(entry.where, value)))
    is_shortened = any(_is_shortened(each) for each in found)
    return [_Stage(each.layer, False) for each in items] if is_shortened else items


def _added(sequential: Ref) -> Iterator[_Stage]:
    """What `add_module`, `append`, an assignment to an index and their kin put into a Sequential afterwards.

    After a removal, any stage may be the last.
    """
    for read in _reads(sequential):
        taker = read.parent
        step = taker.parent if taker else None
        if isinstance(taker, Item) and isinstance(step, Store) and step.target is taker:
            yield _Stage(_beside(sequential, step.value), False)
        elif isinstance(step, Delete) or (isinstance(taker, Attr) and taker.name == "pop"):
            yield _Stage(_beside(sequential, taker or read), False)
        elif isinstance(taker, Attr) and isinstance(step, Call) and taker.name in _ADDERS and step.arguments:
            added = _beside(sequential, step.arguments[-1])
            is_certain = step.name != "extend" and _is_certain(step, sequential.value)
            yield _Stage(element_of(added) if step.name == "extend" else added, is_certain)


def _beside(container: Ref, value: Value) -> Ref:
    return container.at(value) if value.function is container.value.function else Ref(value)


def _is_certain(step: Value, container: Value) -> bool:
    is_in_order = step is container or not isinstance(step, Call) or step.name != "insert"
    return is_in_order and step.function is container.function and set(step.guards()) <= set(container.guards())


def _is_shortened(container: Ref) -> bool:
    takers = (read.parent for read in _reads(container))
    return any(isinstance(each, Attr) and each.name in ("pop", "remove", "reverse") for each in takers)


def _reads(container: Ref) -> list[Read]:
    """Of the name or attribute that a new container is assigned to."""
    holder = container.value.parent
    if not isinstance(holder, Definition):
        return []
    target, owner = getattr(holder, "target", None), holder.function.owner
    if not (owner and isinstance(target, Attr) and objects.is_self(target.base)):
        return holder.reads
    # Only a method that names an adder can change it, so the others stay unparsed.
    changers = (each for each in owner.methods if each is not holder.function and any(map(each.mentions, _ADDERS)))
    others = (read for each in changers if each.mentions(target.name) for read in each.body.reads_of(target.name))
    return [*holder.reads, *(read for read in others if read.path == holder.path)]
