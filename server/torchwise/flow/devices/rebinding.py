"""What would come of assigning to a place that the program only reads."""

from __future__ import annotations

from torchwise.flow.autograd import graph
from torchwise.flow.control import conditions
from torchwise.flow.devices import placement, targets
from torchwise.flow.devices.device import Where, all_cpu, off_cpu
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Element,
    Item,
    Name,
    Op,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import attributes, classes, containers, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors import arrays, samples, scalars
from torchwise.spec.kinds import Kind
from torchwise.spec.names import LAYER_TENSORS, TENSOR_ATTRIBUTES


def next_read(read: Read) -> Read | None:
    """The first read of the same value, under the same spelling, that can run after this one's statement."""
    if read.path is None:
        return None
    later = read.statement.values[-1].order
    others = [each for each in _same_reads(read) if each.statement is not read.statement]
    ahead = (each for each in others if each.order > later and not conditions.exclude_each_other(read, each))
    repeated = [
        loop for loop in read.loops() if any(not each or not loop.holds(each) for each in _root(read).definitions)
    ]
    return next(ahead, None) or next((each for each in others if repeated and repeated[-1].holds(each)), None)


def needs_old_value(read: Read, result: Value) -> bool:
    """A later use works only because `result` has not replaced it: it needs a tensor, or one on the old device."""
    later = [
        each
        for each in _same_reads(read)
        if each.order > result.order and not conditions.exclude_each_other(read, each)
    ]
    if getattr(result, "name", "") == "numpy":
        return any(scalars.is_used_as_tensor(Ref(each)) for each in later)
    side = _side(Ref(read))
    if side is None or _side(Ref(result)) in (side, None):
        return False
    return any(_ties_to(side, use) for each in later for use in uses.follow(each, _same_device).uses)


def is_borrowed(read: Ref) -> bool:
    """The name stands for something that a caller, a container or an object holds too."""
    steps = [each for each in getattr(read.value, "definitions", ()) if each]
    return not steps or any(not isinstance(each.value, Call | Op) for each in steps)


def is_outer_name(name: Name) -> bool:
    """It belongs to an enclosing scope, so that an assignment here would make it a new, unbound local."""
    function = name.function
    is_local = function.body.bindings_of(name.name) or name.name in function.body.shared_names
    return not (function.is_module_level or is_local)


def may_be_leaf(ref: Ref) -> bool:
    """It may be a Parameter, or another tensor whose `.grad` the program wants."""
    if graph.graph(ref).state is graph.State.LEAF:
        return True
    for each in sources.trail(ref):
        if _is_parameter(each) or any(map(_marks_leaf, getattr(each.value, "reads", ()))):
            return True
    return False


def accepts_assignment(ref: Ref) -> bool:
    """Whether `place = ..` works for an attribute or an item, and replaces what it holds."""
    place = ref.value
    assert isinstance(place, Attr | Item)
    if any(isinstance(each, Call) for each in place.walk()):
        return False
    return _accepts_attribute(ref, place) if isinstance(place, Attr) else _accepts_item(ref, place)


def _same_device(use: uses.Use) -> list[Ref]:
    result = use.ref.at(use.method_call or use.consumer)
    is_move = isinstance(result.value, Call) and targets.is_move(result.value)
    return [result] if not is_move and isinstance(result.value, Call | Op | Item) and kinds.is_tensor(result) else []


def _side(ref: Ref) -> Where | None:
    """The CPU, or some other device."""
    found = placement.devices(ref)
    if all_cpu(found):
        return None if any(each.may_be_scalar for each in found) else Where.CPU
    return Where.NAMED if off_cpu(found) else None


def _ties_to(side: Where, use: uses.Use) -> bool:
    """It goes to NumPy, or meets something on that side that is meant to stay."""
    step = use.method_call or use.consumer
    if isinstance(step, Call) and any(each.value is use.ref.value for each in arrays.converted(step)):
        return side is Where.CPU
    parts = [step.receiver or step.func, *step.args] if isinstance(step, Call) else getattr(step, "operands", ())
    others = (use.ref.at(each) for each in parts if each is not use.ref.value)
    return any(attempt(_side, each, None) is side and not _is_moved_in_vain(each) for each in others)


def _is_moved_in_vain(ref: Ref) -> bool:
    return any(each.origin and each.origin.value.is_discarded for each in placement.devices(ref))


def _same_reads(read: Read) -> list[Read]:
    root = _root(read)
    shared = {*root.definitions, *root.carried}
    candidates = (
        read.function.body.values if isinstance(read, Item) else read.function.body.reads_of(getattr(read, "name", ""))
    )
    return [
        each
        for each in candidates
        if isinstance(each, Read)
        and each.path == read.path
        and not shared.isdisjoint((*_root(each).definitions, *_root(each).carried))
    ]


def _root(read: Read) -> Read:
    while isinstance(read, Attr | Item) and isinstance(read.base, Read):
        read = read.base
    return read


def _is_parameter(ref: Ref) -> bool:
    value = ref.value
    if isinstance(value, Call):
        wanted = value.keywords.get("requires_grad")
        is_wanted = wanted is not None and not (isinstance(wanted, Const) and not wanted.value)
        return is_wanted or value.name in ("Parameter", "requires_grad_", "get_parameter")
    if isinstance(value, Attr):
        return value.name in LAYER_TENSORS and ref in sources.upstream(ref)
    holder = value.base if isinstance(value, Part | Element) else None
    holder = holder.base if isinstance(holder, Element) else holder
    if isinstance(holder, Item):
        return isinstance(holder.index, Const) and holder.index.value == "params"
    return isinstance(holder, Call) and holder.name in ("parameters", "named_parameters")


def _marks_leaf(read: Read) -> bool:
    use = read.parent
    if isinstance(use, Collection) and isinstance(use.parent, Call):
        return callee_name(use.parent).startswith("torch.optim.")
    if not isinstance(use, Attr):
        return False
    is_set = isinstance(use.parent, Store) and use.parent.target is use
    return use.name in ("grad", "requires_grad_") or (use.name == "requires_grad" and is_set)


def _accepts_attribute(ref: Ref, place: Attr) -> bool:
    base = ref.at(place.base)
    if qualified_name(place) or (
        place.name in TENSOR_ATTRIBUTES | {"values", "indices"} and not objects.is_self(place.base)
    ):
        return False
    owners = objects.classes_of(base)
    if not owners:
        is_named_tuple = any(attributes.record_fields(each, None) for each in objects.objects(base))
        return kinds.kind(base) in (Kind.UNKNOWN, Kind.OTHER) and not is_named_tuple
    return not any(_is_read_only(cls, place.name) for cls in owners)


def _is_read_only(cls: Class, name: str) -> bool:
    is_frozen = any(isinstance(each, Call) and "frozen" in each.keywords for each in cls.scope.body.decorators)
    is_tuple = "typing.NamedTuple" in classes.library_bases(cls)
    return is_frozen or is_tuple or classes.method(classes.lineage(cls), name) is not None


def _accepts_item(ref: Ref, place: Item) -> bool:
    if kinds.kind(ref.at(place.index)) is Kind.STRING or _is_own_key(ref, place):
        return True
    holders = sources.sources(ref.at(place.base))
    return bool(holders) and all(map(_is_mutable_container, holders)) and not containers.is_slice(place.index)


def _is_own_key(ref: Ref, place: Item) -> bool:
    """`batch[key]` in `for key in batch`, which only a mapping allows."""
    found = [each.value for each in sources.local_sources(ref.at(place.index))]
    walked = found[0].base if len(found) == 1 and isinstance(found[0], Element) else None
    walked = walked.receiver if isinstance(walked, Call) and walked.name == "keys" else walked
    return isinstance(walked, Read) and walked.path is not None and walked.path == getattr(place.base, "path", None)


def _is_mutable_container(source: Ref) -> bool:
    value = source.value
    if isinstance(value, Collection):
        return value.form in ("list", "dict")
    # The default collation turns tuples into lists.
    fields = samples.fields(source)
    is_collated_list = bool(fields) and all(each.is_stacked and not each.keys for each in fields)
    return (
        callee_name(value) in ("list", "sorted")
        or containers.is_mapping(source)
        or getattr(value, "name", "") == "state_dict"
        or (is_collated_list and not kinds.is_tensor(source))
    )
