"""Whether a Module or a tensor is still as it was made, its numbers aside."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Binding, Call, Element, Imported, Item, Op, Param, Part, Return, Store
from torchwise.flow.resolve import classes, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch.shapes import RESHAPE_IN_PLACE

_GIVE_PARTS = {f"{prefix}{part}" for prefix in ("", "named_") for part in ("parameters", "modules", "children")}
#: These give their receiver or argument other tensors or sizes.
_REPLACE = RESHAPE_IN_PLACE | {"setattr", "vector_to_parameters", "swap_tensors", "register_parametrization", "_apply"}
#: What these do to it we cannot follow.
_OBSCURE = ("register_forward_hook", "register_forward_pre_hook", "getattr", "vars")


@fact(on_cycle=Certainty.PROVEN)
def unchanged(ref: Ref) -> Certainty:
    """`UNKNOWN` if we see a part of it replaced, and `PRESUMED` if code that we cannot see gets hold of it."""
    trail = list(sources.trail(ref))
    if any(_is_rebound(each.value) for each in trail if isinstance(each.value, Binding)):
        return Certainty.UNKNOWN
    imports = (each for each in trail if isinstance(each.value, Imported))
    verdicts = [Certainty.PROVEN]
    for start in (*objects.objects(ref), *imports, *_own_parts(ref)):
        found = uses.follow(start, _parts)
        verdicts += [*map(_verdict, found.uses), proven_if(not escapes(start, found))]
    return min(verdicts)


def escapes(start: Ref, found: uses.Uses) -> bool:
    """Code that we cannot see may get hold of it, other than as the result of the function that makes it."""
    returns = (each for each in found.escapes if isinstance(each.value, Return) and not each.value.is_yield)
    results = [each for each in returns if each.value.function is start.value.function]
    takers = (callee_name(call) for use in found.uses if (call := use.passed_to) and not _is_run(use.ref.at(call)))
    return len(found.escapes) > len(results) or any(
        ("." in name and not name.startswith("torch.")) or not name for name in takers
    )


def is_in_sight(ref: Ref) -> bool:
    """It comes through plain names only, so no other caller and no holder of an object can have put in another."""
    queue = list(sources.trail(ref, into_callers=False))
    for each in queue:
        value = each.value
        if isinstance(value, Attr | Item | Part | Element) or (isinstance(value, Param) and each.frame is None):
            return False
        for operand in value.operands if isinstance(value, Op) else ():
            queue += [step for step in sources.trail(each.at(operand), into_callers=False) if step not in queue]
    return True


def _is_rebound(binding: Binding) -> bool:
    """Another function assigns the name, through `global` or `nonlocal`."""
    function, name = binding.function, binding.name
    roots = function.module.mentioning(name) if function.is_module_level else [function]
    others = (inner.body for root in roots for inner in root.with_nested() if inner is not function)
    return any(name in body.shared_names and body.bindings_of(name) for body in others)


def _own_parts(ref: Ref) -> Iterator[Ref]:
    """Each `self.parameters()` and the like, in the methods of its class."""
    lineage = (each for cls in objects.classes_of(ref) for each in classes.lineage(cls))
    found = (call for cls in lineage for method in cls.methods for call in method.body.calls)
    return (
        Ref(call) for call in found if call.name in _GIVE_PARTS and call.receiver and objects.is_self(call.receiver)
    )


def _is_run(call: Ref) -> bool:
    """It is a tensor operation, or formats text."""
    return bool(kinds.operation(call)) or getattr(call.value, "name", "") == "format"


def _parts(use: uses.Use) -> Iterator[Ref]:
    """What shares the object's state: its members, and the Modules that hold it."""
    consumer = use.ref.at(use.consumer)
    if call := use.method_call:
        if call.name in _GIVE_PARTS or call.name in RETURN_THEIR_MODULE:
            yield use.ref.at(call)
        if call.name == "apply" and call.args and isinstance(visitor := resolve(call.args[0]), Function):
            yield from map(Ref, visitor.body.params[:1])
    elif use.passed_to:
        if kinds.is_module(consumer) or callee_name(consumer) in ("list", "next", "zip", "enumerate"):
            yield consumer
    elif isinstance(use.consumer, Attr | Item | Part | Element) and not kinds.is_tensor(use.ref):
        yield consumer


def _verdict(use: uses.Use) -> Certainty:
    consumer, store = use.consumer, use.consumer.parent
    call = use.method_call or use.passed_to
    if isinstance(call, Call):
        is_replaced = call.name in _REPLACE or call.name in _OBSCURE or "assign" in call.keywords
        is_replaced |= call.name == "apply" and not (call.args and isinstance(resolve(call.args[0]), Function))
        return Certainty.UNKNOWN if is_replaced else Certainty.PROVEN
    is_assigned = isinstance(store, Store) and store.target is consumer and not getattr(store.value, "in_place", False)
    is_state = (
        consumer.name not in ("requires_grad", "grad") if isinstance(consumer, Attr) else kinds.is_module(use.ref)
    )
    return Certainty.UNKNOWN if is_assigned and is_state else Certainty.PROVEN
