"""Which layers and parameters a Module holds only through a plain list or dict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import conditions
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.derived import element_of
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Attr, Call, Choice, Collection, Const, Element, Item, Name, Op, Param, Store, Value
from torchwise.flow.models import members
from torchwise.flow.models.members import Content
from torchwise.flow.resolve import (
    activations,
    attributes,
    classes,
    constants,
    kinds,
    layers,
    objects,
    roles,
    sources,
    uses,
)
from torchwise.flow.resolve.containers import ANY_KEY, Entry
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.pytorch.modules import CONTAINER_METHODS, MODULE_ATTRIBUTES, is_called_a_module

_WEIGHT_NAMES = frozenset({"weight", "parameters", "named_parameters", "reset_parameters"})
_REGISTERING_CALLS = attributes.REGISTERS | {"setattr", "__setattr__", "__init__"}
_INSPECTING = frozenset({"len", "isinstance", "hasattr", "getattr", "type", "id", "str", "repr", "print"})
#: A class that overrides one of these to visit the container keeps its own books.
_BOOKKEEPING = ("parameters", "named_parameters", "state_dict", "_apply", "to")
_CONTAINER_USES = frozenset({"items", "values", "enumerate", "zip", "reversed", "append"})


class Unregistered(NamedTuple):
    #: The plain containers that the attribute may be.
    containers: Sequence[Ref]
    entries: Sequence[Entry]
    #: The plain containers inside those.
    inner: Sequence[Ref]
    #: Every object in them, and those that have weights or a mode and are registered nowhere else.
    held: Sequence[Ref]
    lost: Sequence[Ref]
    #: The reads of the attribute.
    reads: Sequence[Value]


def unregistered(store: Store) -> Unregistered | None:
    """For `module.name = [...]`, and any other way of giving a Module's attribute a plain container."""
    target, value = store.target, store.value
    if not isinstance(target, Attr) or isinstance(value, Const | Attr) or (isinstance(value, Op) and value.in_place):
        return None
    owner = attributes.enclosing_class(store.function) if objects.is_self(target.base) else None
    if not (_may_be_container(value, owner, target.name) and _is_module(target.base, owner)):
        return None
    found = [each for each in sources.sources(value) if members.is_plain_container(each)]
    # A container that is read from an attribute is reported there.
    if not found or any(isinstance(each.value, Attr) for each in sources.trail(value)):
        return None
    if all(_is_fixed_data(each.value) for each in found):
        return None
    entries = [*(entry for each in found for entry in members.entries(each)), *_late_entries(value)]
    held, inner = members.leaves(entry.value for entry in entries)
    stateful = [each for each in held if _has_state(each) or _shows_weights(each)]
    if not stateful or _is_borrowed(entries):
        return None
    reads: Sequence[Value] = list(attributes.self_reads(members.family(owner), target.name)) if owner else store.reads
    keeps_own_books = any(read.function.name in _BOOKKEEPING and read.function.owner for read in reads)
    if keeps_own_books or _hides_one(store, found, entries, reads):
        return None
    lost = [each for each in stateful if not _is_looked_after(each, store)]
    return Unregistered(found, entries, inner, held, lost, reads) if lost else None


def rejected_lists(call: Call) -> list[Ref]:
    """The plain containers of layers that a call puts into a ModuleList, ModuleDict or Sequential."""
    name = callee_name(call)
    if name in ("torch.nn.ModuleList", "torch.nn.ModuleDict"):
        given = [entry.value for entry in members.entries(Ref(call))]
    elif name == "torch.nn.Sequential":
        given = [Ref(each) for each in call.args if not isinstance(each, Element)]
    else:
        return []
    alternatives = [objects.objects(each) for each in given]
    plain = [each for found in alternatives if all(map(members.is_plain_container, found)) for each in found]
    if name == "torch.nn.Sequential":
        plain = [each for each in plain if callee_name(each) != "collections.OrderedDict"]
    return [each for each in dict.fromkeys(plain) if any(map(_is_layer, members.leaves([each])[0]))]


def _is_layer(source: Ref) -> bool:
    return isinstance(source.value, Call) and (kinds.is_module(source) or _has_state(source))


def _has_state(source: Ref) -> bool:
    return members.content(source) > Content.UNKNOWN


def _shows_weights(member: Ref) -> bool:
    """We cannot see its class, but the program calls it, and copies it or reads its weights."""
    if not isinstance(member.value, Call) or members.content(member) is not Content.UNKNOWN:
        return False
    if callee_name(member).startswith("torch.") or not kinds.kinds(member) <= {Kind.MODULE, Kind.UNKNOWN}:
        return False
    takers = (use.consumer for use in activations.module_uses(member).uses if not use.wrapping)
    reads_weights = any(isinstance(each, Attr) and each.name in _WEIGHT_NAMES for each in takers)
    # Only something with a state of its own is worth copying.
    return (reads_weights or callee_name(member) == "copy.deepcopy") and bool(activations.calls_of(member))


def _is_fixed_data(value: Value) -> bool:
    """A tuple or list of sizes, names and the like."""
    items = value.items if isinstance(value, Collection) and not value.keys else ()
    return bool(items) and all(isinstance(each, Const) and each.value is not None for each in items)


def _may_be_container(value: Value, owner: Class | None, name: str) -> bool:
    if _is_written_out(value):
        return True
    if owner is None or callee_name(value) or (isinstance(value, Call) and isinstance(resolve(value.func), Class)):
        return False
    return _is_module_class(owner) and _is_used_as_container(owner, name)


def _is_written_out(value: Value) -> bool:
    if isinstance(value, Choice):
        return any(map(_is_written_out, value.options))
    written = [each.value for each in value.definitions if each] if isinstance(value, Name) else [value]
    return any(
        isinstance(each, Collection)
        or (isinstance(each, Op) and any(isinstance(operand, Collection) for operand in each.operands))
        or (isinstance(each, Call) and members.is_plain_container(Ref(each)))
        for each in written
    )


def _is_used_as_container(owner: Class, name: str) -> bool:
    for read in attributes.self_reads(classes.lineage(owner), name):
        taker = read.parent
        if isinstance(taker, Element) or (isinstance(taker, Item) and taker.base is read):
            return True
        if isinstance(taker, Attr | Call) and taker.name in _CONTAINER_USES:
            return True
    return False


def _is_module(base: Value, owner: Class | None) -> bool:
    return _is_module_class(owner) if owner else kinds.is_module(base)


def _is_module_class(owner: Class) -> bool:
    if classes.is_module_class(owner):
        return True
    # A mixin.
    children = members.family(owner) if _builds_layers(owner) else ()
    return any(map(classes.is_module_class, children))


def _builds_layers(owner: Class) -> bool:
    return any(method.mentions("nn") or method.mentions("Parameter") for method in owner.methods)


def _late_entries(container: Value) -> Iterator[Entry]:
    """What any method or helper puts into the container, or into another inside it."""
    for use in uses.follow(container, _inner_container).uses:
        taker, call = use.consumer, use.method_call
        if use.wrapping or _is_namesake(use.ref):
            continue
        if isinstance(taker, Item) and isinstance(taker.parent, Store) and taker.parent.target is taker:
            yield Entry(ANY_KEY, use.ref.at(taker.parent.value), taker.parent)
        elif isinstance(taker, Op) and taker.in_place and taker.operands[0] is use.ref.value:
            yield Entry(ANY_KEY, element_of(use.ref.at(taker.operands[1])), taker)
        elif call and call.args and call.name in ("append", "insert", "add_module", "extend"):
            added = use.ref.at(call.args[-1])
            yield Entry(ANY_KEY, element_of(added) if call.name == "extend" else added, call)


def _is_namesake(ref: Ref) -> bool:
    """It is read from an unknown object, under the name of the attribute that we follow."""
    ends = (each.value for each in sources.sources(ref))
    return any(isinstance(each, Attr) and not objects.is_self(each.base) for each in ends)


def _inner_container(use: uses.Use) -> Iterator[Ref]:
    taker = use.consumer
    is_inner = isinstance(taker, Item) and taker.base is use.ref.value and isinstance(taker.parent, Attr | Item)
    if is_inner and not use.wrapping and getattr(taker.parent, "name", "append") in ("append", "extend"):
        yield use.ref.at(taker)


def _hides_one(store: Store, found: Sequence[Ref], entries: Sequence[Entry], reads: Sequence[Value]) -> bool:
    """`self.teacher = [teacher]` is the usual way to keep a Module from being registered."""
    written = [each.value for each in found]
    if len(entries) > len(found) or not all(_is_one_item(each) for each in written):
        return False
    is_given = any(isinstance(step.value, Param) for entry in entries for step in sources.trail(entry.value))
    takers = [read.parent for read in reads]
    is_walked = any(
        isinstance(each, Element) or (isinstance(each, Item) and not constants.constant(each.index)) for each in takers
    )
    return is_given or not (is_walked or members.rivals(store))


def _is_one_item(value: Value) -> bool:
    return isinstance(value, Collection) and value.is_exact and not value.keys and len(value.items) == 1


def _is_borrowed(entries: Sequence[Entry]) -> bool:
    """Its members are read from attributes, so they belong to those."""
    return all(any(isinstance(each.value, Attr) for each in sources.trail(entry.value)) for entry in entries)


def _is_looked_after(member: Ref, store: Store) -> bool:
    """It, or its `parameters()`, is or may be registered elsewhere, or is frozen or trained by hand."""
    own = activations.module_uses(member)
    stages = layers.possible_stages(member) if callee_name(member) == layers.SEQUENTIAL else []
    parts = (activations.module_uses(each) for stage in stages for each in objects.objects(stage))
    taken = [use for each in (own, *parts) for use in each.uses]
    listings = [use.ref.at(call) for use in taken if (call := use.method_call) and call.name == "parameters"]
    for found in (own, *(uses.follow(each, _same_items) for each in listings)):
        if any(_registers(use) and not _is_alternative(use, store) for use in found.passages):
            return True
        beside = (use for use in found.uses if not _is_alternative(use, store))
        if any(_registers(use) or _may_register(use) or _freezes(use) or _is_optimised(use) for use in beside):
            return True
    made = (call for frame in attributes.construction(member) for call in frame.function.body.calls)
    return any(map(_makes_optimizer, made))


def _is_alternative(use: uses.Use, store: Store) -> bool:
    """It stands in another branch of the constructor."""
    return use.consumer.function is store.function and conditions.exclude_each_other(use.consumer, store)


def _same_items(use: uses.Use) -> Iterator[Ref]:
    if isinstance(use.consumer, Op | Element) or callee_name(use.consumer) in ("list", "itertools.chain"):
        yield use.ref.at(use.consumer)


def _is_optimised(use: uses.Use) -> bool:
    call = use.passed_to
    return call is not None and (_makes_optimizer(call) or callee_name(call) == "torch.autograd.grad")


def _makes_optimizer(call: Call) -> bool:
    return kind_made_by(callee_name(call)) is Kind.OPTIMIZER


def _registers(use: uses.Use) -> bool:
    step = use.consumer
    if isinstance(step, Store):
        target = step.target
        return not use.wrapping if isinstance(target, Attr) else _is_registering(use.ref.at(target.base))
    if isinstance(step, Op):
        return step.in_place and _is_registering(use.ref.at(step.operands[0]))
    if isinstance(step, Call):
        holder = step.receiver if step.name in ("append", "extend", "insert", "update") else None
        return callee_name(step) in CONTAINER_METHODS or (holder is not None and _is_registering(use.ref.at(holder)))
    return False


def _is_registering(container: Ref) -> bool:
    if isinstance(container.value, Attr) and container.value.name in ("_modules", "_parameters"):
        return True
    return any(kinds.is_module(each) for each in objects.objects(container))


def _may_register(use: uses.Use) -> bool:
    call = use.passed_to
    if call is None or any(activations.same_module(use)) or _is_namesake(use.ref):
        return False
    name = callee_name(call)
    if call.name == "add_module" and call.receiver and not objects.is_self(call.receiver):
        return not all(map(members.is_plain_container, sources.sources(use.ref.at(call.receiver))))
    if call.name in _REGISTERING_CALLS or name in CONTAINER_METHODS or name == "torch.nn.Sequential":
        return True
    if name.startswith(("torch.", "copy.")) or name in _INSPECTING or (not use.wrapping and any(_same_items(use))):
        return False
    return (not call.is_discarded or _is_own_method(call)) and not roles.is_on_forward_path(call.function)


def _is_own_method(call: Call) -> bool:
    """Such as the `extend` that a subclass of ModuleList inherits."""
    return call.receiver is not None and objects.is_self(call.receiver)


def _freezes(use: uses.Use) -> bool:
    """The constructor says `layer.eval()`, `layer.requires_grad_(False)` or `parameter.requires_grad = False`."""
    read = use.consumer
    if use.wrapping or not isinstance(read, Attr) or read.function.name != "__init__":
        return False
    step = read.parent
    given = step.arguments if isinstance(step, Call) else [step.value] if isinstance(step, Store) else []
    is_off = any(isinstance(each, Const) and each.value is False for each in given)
    return read.name == "eval" or (is_off and read.name in ("requires_grad", "requires_grad_"))


def is_only_like_module(cls: Class) -> bool:
    """It has a `forward` and a base that we cannot see, and nothing else shows that it is a Module."""
    bases, lineage = classes.library_bases(cls), classes.lineage(cls)
    forward = classes.method(lineage, "forward")
    if forward is None or not classes.is_module_class(cls):
        return False
    if any(kind_made_by(base) is Kind.MODULE or is_called_a_module(base) for base in bases):
        return False
    inherited = (name for name in sorted(MODULE_ATTRIBUTES) if not classes.class_attribute(lineage, name))
    if any(any(attributes.self_reads(lineage, name)) for name in inherited):
        return False
    if any(attributes.methods_mentioning(lineage, "ModuleList")):
        return False
    if any(current().program.result_kind(base) == "module" for base in bases if base != classes.UNKNOWN_BASE):
        return False
    return all(frame.call and frame.call.name == "forward" for frame in activations.activations(forward))
