"""Objects that are called, indexed or unpacked, and do not allow it."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.autograd import graph
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Definition, Item, Name, Op, Part, Store, Value
from torchwise.flow.resolve import classes, containers, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, resolve
from torchwise.flow.tensors.python_types import inference, members, proof, results, targets
from torchwise.flow.tensors.python_types.targets import Role
from torchwise.flow.tensors.python_types.typed import Typed, agreed
from torchwise.rules.rule import Finding, Related, quote
from torchwise.rules.wording import described, origin_of
from torchwise.spec.kinds import Kind
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.tables.operations import LAYERS, OPERATIONS
from torchwise.text.words import counted

_OF_INSTANCES = RETURN_THEIR_MODULE | {*table.METHOD_RESULTS[table.MODULE], "load_state_dict", "zero_grad"}


def call_fault(ref: Ref, call: Call) -> Finding | None:
    func = call.func
    if call.name in ("mean", "sum") and callee_name(call) in table.NUMPY_DELEGATORS:
        return _delegated(call)
    if isinstance(func, Attr) and not objects.is_self(func.base):
        if func.name in table.TENSOR_VALUES or func.name in ("size", "view"):
            return _value_called(call, func)
        if func.name == "step" and not call.arguments and call.function.module.mentioning("LBFGS"):
            return _without_closure(call, func)
        if func.name in _OF_INSTANCES:
            return _class_for_instance(call, func) or _added_generators(call)
    elif isinstance(func, Name) and func.name in ("next", "len", "super"):
        return _builtin_fault(call) if func.name != "super" else _other_super(call)
    elif isinstance(func, Name) and func.carried:
        return _overwritten(call, func)
    found = targets.called(ref) if call.name != "forward" else None
    if not found or found[0].name not in table.NOT_CALLABLE or not proof.is_proven(func):
        return None
    return Finding(call, f"{quote(func)} is {described(found[0])}, which cannot be called", [origin_of(found[0])])


def member_complaint(owner: Typed, read: Attr) -> str | None:
    """Why an attribute that a tensor has cannot be used in this way on the owner."""
    call = read.parent if isinstance(read.parent, Call) and read.parent.func is read else None
    if owner.name == table.ARRAY and call and read.name == "view":
        is_shape = len(call.args) > 2 or any(inference.name_of(each) == table.INT for each in call.args)
        return "whose `view` takes a dtype; use `reshape`" if is_shape else None
    if call and table.PROPERTIES.get(owner.name, {}).get(read.name):
        return f"whose `{read.name}` is no method"
    return f"which has no `{read.name}`" if members.lacks(owner, read.name) else None


def _without_closure(call: Call, func: Attr) -> Finding | None:
    owner = inference.type_of(func.base)
    if not (owner and owner.name == "torch.optim.LBFGS" and proof.is_proven(func.base)):
        return None
    message = f"{quote(func.base)} is an LBFGS, whose `step` needs a closure that computes the loss"
    return Finding(call, message, [origin_of(owner)])


def _delegated(call: Call) -> Finding | None:
    given = call.argument(0)
    if given is None or inference.name_of(given) != table.TENSOR or not proof.is_proven(given):
        return None
    return Finding(
        given, f"{quote(given)} is a tensor, which {quote(call.func)} does not take; use `torch.{call.name}`"
    )


def parameter_fault(store: Store) -> Finding | None:
    """A layer refuses a plain tensor in the place of a parameter."""
    target, value = store.target, store.value
    if not (isinstance(target, Attr) and target.name in ("weight", "bias")) or store.function.mentions("del"):
        return None
    made = [each.value for each in sources.local_sources(value)]
    is_fresh = all(isinstance(each, Op) or _is_factory(callee_name(each)) for each in made)
    layer = inference.name_of(target.base) if made and is_fresh and inference.name_of(value) == table.TENSOR else ""
    if not (layer in LAYERS and LAYERS[layer].has_weights and layer.endswith(table.WEIGHTED_LAYERS)):
        return None
    if not (proof.is_proven(target.base) and proof.is_proven(value)) or store.function.module.mentioning("delattr"):
        return None
    return Finding(value, f"{quote(target)} is a parameter, and takes no plain tensor; wrap it in `nn.Parameter`")


def flag_fault(store: Store) -> Finding | None:
    """Only a leaf lets its `requires_grad` be assigned. If a caller turns autograd off, all are leaves."""
    target = store.target
    if not (isinstance(target, Attr) and target.name == "requires_grad" and isinstance(target.base, Name | Item)):
        return None
    made = [each.value for each in sources.local_sources(target.base)]
    if not (made and all(map(_is_computed, made))):
        return None
    if not (all(map(graph.is_attached, made)) and graph.is_attached(target.base) and graph.is_proven(Ref(target.base))):
        return None
    message = f"{quote(target.base)} is computed from a tensor that requires gradients, and only a leaf takes this flag"
    return Finding(target, f"{message}; use `detach()`", certainty=Certainty.PRESUMED)


def _is_computed(value: Value) -> bool:
    """Other operations, such as `to`, may hand the leaf itself back."""
    if isinstance(value, Item):
        return inference.name_of(value.base) == table.TENSOR
    return (isinstance(value, Op) and not value.in_place) or (isinstance(value, Call) and bool(targets.called(value)))


def _is_factory(name: str) -> bool:
    """Other functions may hand back the Parameter that they are given."""
    row = OPERATIONS.get(name) if name.count(".") == 1 else None
    return row is not None and name != "torch.as_tensor" and (row.is_factory or name == "torch.from_numpy")


def _value_called(call: Call, func: Attr) -> Finding | None:
    owner = inference.type_of(func.base)
    if owner and owner.name in (table.ARRAY, table.IMAGE):
        complaint = None if members.lacks(owner, func.name) else member_complaint(owner, func)
        if not (complaint and proof.is_proven(func.base)):
            return None
        return Finding(call, f"{quote(func.base)} is {described(owner)}, {complaint}", [origin_of(owner)])
    if func.name not in table.TENSOR_VALUES:
        return None
    is_tensor = owner.name == table.TENSOR if owner else resolve(func) is None and kinds.is_tensor(func.base)
    if not is_tensor or (owner and not proof.is_proven(func.base)):
        return None
    fix = None if call.arguments else unsafe("remove-call", "Remove `()`", expressions.keep_only(call, func))
    return Finding(
        call, f"{quote(func)} is an attribute of the tensor, not a method", fixes=[fix], certainty=proven_if(owner)
    )


def _class_for_instance(call: Call, func: Attr) -> Finding | None:
    owner = inference.type_of(func.base)
    if not (owner and owner.name == table.CLASS and owner.cls) or call.has_unpacking or "self" in call.keywords:
        return None
    if targets.base_of(owner.cls) not in LAYERS or not targets.inherits(owner.cls, func.name):
        return None
    lacks_one = func.name == "load_state_dict" and len(call.arguments) == 1
    if call.args and not lacks_one and kinds.kind(call.args[0]) not in (Kind.DEVICE, Kind.STRING, Kind.DTYPE):
        return None
    message = f"{quote(func.base)} is {described(owner)}, but `{func.name}` needs an instance of it"
    return Finding(call, message, [origin_of(owner)]) if proof.is_proven(func.base) else None


def _added_generators(call: Call) -> Finding | None:
    total = call.parent
    if not (call.name == "parameters" and isinstance(total, Op) and total.operator == "+" and call.receiver):
        return None
    if total.in_place and call is total.operands[1]:  # a list is extended by anything iterable
        return None
    is_first = call is next(each for each in total.operands if getattr(each, "name", "") == call.name)
    if not is_first or is_defined_in_project("parameters") or not kinds.is_module(call.receiver):
        return None
    return Finding(call, f"{quote(call)} is a generator, which `+` does not take; wrap it in `list()`")


def _builtin_fault(call: Call) -> Finding | None:
    argument = call.argument(0)
    if argument is None or callee_name(call) != call.name:
        return None
    if call.name == "len":
        found = inference.type_of(argument) if isinstance(argument, Call) else None
        is_lazy = found and found.name == table.GENERATOR and proof.is_proven(argument)
        return Finding(call, f"{quote(argument)} is a generator, which has no length") if is_lazy else None
    loaders = agreed(map(inference.types, objects.objects(argument)))
    if not (loaders and loaders[0].name == table.LOADER and proof.is_proven(argument)):
        return None
    # In a loop, a new iterator would give the first batch each time.
    wrapped = None if call.loops() else expressions.wrap_in_call(argument, "iter")
    message = f"{quote(argument)} is a DataLoader, but `next` needs an iterator over it"
    return Finding(call, message, [origin_of(loaders[0])], [unsafe("iter", "Make an iterator", wrapped)])


def _other_super(call: Call) -> Finding | None:
    owner = call.function.owner
    if not (owner and len(call.args) == 2 and objects.is_self(call.args[1])):
        return None
    named = resolve(call.args[0])
    if not isinstance(named, Class) or not targets.base_of(owner) or not proof.is_proven(call.args[0]):
        return None
    family = (each for cls in (owner, *classes.subclasses(owner)) for each in classes.lineage(cls))
    if any(each.name == named.name for each in family) or not proof.is_settled(owner):
        return None
    return Finding(call, f"`{owner.name}` does not inherit from `{named.name}`, so {quote(call)} raises")


def _overwritten(call: Call, func: Name) -> Finding | None:
    """As in `loss = loss(output, target)` inside a loop."""
    holder, loops = call.parent, call.loops()
    if func.carried != (holder,) or not (loops and loops[0].repeats and call.block is loops[0]):
        return None
    first = agreed(inference.types(each) if each else None for each in func.definitions)
    target = targets.of_instance(first)
    if target and target.role is Role.FORWARD and not target.function:
        made = results.of_layer(Ref(call), target.instances)
    else:
        made = inference.types(call)
    if not (made and made[0].name in table.NOT_CALLABLE and proof.is_proven(func)):
        return None
    message = f"{quote(func)} is overwritten by its own result, so the next turn calls {described(made[0])}"
    return Finding(call, message, [Related(func.definitions[0], "It is first assigned here")])


def index_fault(item: Item) -> Finding | None:
    base = item.base
    typed = inference.type_of(base) if isinstance(base, Name | Call) else None
    if typed is None:
        return None
    if typed.name == table.TENSOR:
        indices = item.index.items if isinstance(item.index, Collection) else [item.index]
        is_refused, complaint = any(map(_runs_backwards, indices)), "which takes no negative step; use `flip`"
    elif typed.name in (table.LIST, table.TUPLE, table.NAMED):
        is_refused = isinstance(item.index, Collection) and item.index.form == "tuple"
        complaint = "which takes only one index"
    else:
        is_module = typed.family == table.MODULE and not any(
            members.has_protocol(typed, each) for each in ("__getitem__", "__getattr__")
        )
        is_lazy = typed.name in (table.LOADER, table.GENERATOR, table.NONE) and not members.is_literal_none(typed)
        is_refused, complaint = (is_module or is_lazy) and not isinstance(item.parent, Store), "which cannot be indexed"
        is_refused |= is_lazy and typed.name == table.LOADER
    if not is_refused or not proof.is_proven(base):
        return None
    return Finding(item, f"{quote(base)} is {described(typed)}, {complaint}", [origin_of(typed)])


def _runs_backwards(index: Value) -> bool:
    step = index.children()[-1] if getattr(index.node, "step", None) else None
    return isinstance(step, Const) and isinstance(step.value, int) and step.value < 0


def unpacking_fault(part: Part) -> Finding | None:
    found = inference.types(part.base) if part.index == 0 else None
    if not found:
        return None
    typed = found[0]
    parts = [each for each in part.statement.values if isinstance(each, Part) and each.base is part.base]
    if [each.index for each in parts] != list(range(len(parts))):
        return None
    sizes = {None if each.parts is None else len(each.parts) for each in found}
    if typed.name == table.NONE and not members.is_literal_none(typed):
        held = "is None"
    elif None not in sizes and len(parts) not in sizes:
        held = f"has {counted(len(typed.parts or ()), 'part')}"
    else:
        return None
    if not proof.is_proven(part.base):
        return None
    subject = quote(part.base) if isinstance(part.base, Name | Attr | Call) else "The value"
    subject = "Each batch" if typed.name == table.LIST and subject == "The value" else subject
    where = part.place._replace(end=parts[-1].place.end)
    return Finding(where, f"{subject} {held}, but is unpacked into {counted(len(parts), 'name')}", [origin_of(typed)])


def tensor_keys(mapping: Collection) -> Iterator[Finding]:
    """A tensor is hashed by its identity, so it equals no number that is a key."""
    if not (mapping.keys and mapping.is_exact and isinstance(mapping.parent, Definition)):
        return
    if not all(isinstance(each, Const) and type(each.value) is int for each in mapping.keys):
        return
    lookups = [each for each in uses.follow(mapping).uses if isinstance(each.consumer, Item) and not each.wrapping]
    if any(each.key is containers.ANY_KEY for each in containers.entries(mapping)):
        return
    for use in lookups:
        item = use.consumer
        assert isinstance(item, Item)
        if item.base is not use.ref.value or item.function.module is not mapping.function.module:
            continue
        keys = agreed(map(inference.types, sources.sources(use.ref.at(item.index))))
        is_only = [each.value for each in sources.sources(use.ref)] == [mapping]
        if not (keys and keys[0].name == table.TENSOR and is_only and proof.must_run_as_written(use.ref.at(item))):
            continue
        if proof.is_proven(use.ref) and proof.is_proven(use.ref.at(item.index)):
            message = f"{quote(item.index)} is a tensor, which never equals a key of {quote(item.base)}; use `.item()`"
            yield Finding(item, message, [origin_of(keys[0])])
