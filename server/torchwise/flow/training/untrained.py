"""Modules that keep the random weights which they were built with."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from torchwise.flow.ir import values
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Store, Value
from torchwise.flow.models import members
from torchwise.flow.resolve import activations, calls, classes, kinds, layers, objects, roles
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.flow.resolve.uses import Use
from torchwise.flow.training import handling, trainers
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import WEIGHT_LOADERS
from torchwise.spec.pytorch.training import CLIPPING_NAMES
from torchwise.spec.training_stack import (
    BLANK_TENSORS,
    EVALUATING_METHODS,
    KEEP_THE_WEIGHTS,
    OWN_WEIGHT_WORDS,
    REACH_THE_WEIGHTS,
    RESTORING_METHOD,
)

_CONTAINERS = (layers.SEQUENTIAL, "torch.nn.ModuleList", "torch.nn.ModuleDict")
#: The attributes that lead from a holder down to the Module in question.
Path = tuple[str, ...]


def is_random(made: Ref) -> bool:
    """A call builds a Module whose weights are all new, and mean nothing until they are trained."""
    call = made.value
    if not isinstance(call, Call) or members.content(made) is not members.Content.WEIGHTS:
        return False
    if callee_name(call) == layers.SEQUENTIAL:
        stages = [each for stage in layers.possible_stages(made) for each in objects.objects(stage)]
        weighted = [each for each in stages if members.content(each) not in _WEIGHTLESS]
        return all(each.value.statement is call.statement and is_random(each) for each in weighted)
    if any(kinds.is_module(made.at(each)) for each in call.arguments):
        return False
    cls = objects.class_of(made)
    return _builds_at_random(cls) if cls else layers.layer_of(made) is not None


_WEIGHTLESS = (members.Content.NOTHING, members.Content.MODE)


def is_out_of_reach(made: Ref, listings: Collection[Value | None] = (), path: Path = ()) -> bool:
    """Nothing but `listings` takes or sets its weights: no optimizer, no update by hand, and no unseen code.

    Without `listings`, loading weights into it counts too.
    """
    return all(use and _is_harmless(use, listings, path) for use in handling.every_use(made))


def _is_harmless(use: Use, listings: Collection[Value | None], path: Path) -> bool:
    step = use.consumer
    if isinstance(step, Store) and isinstance(step.target, Attr) and (owner := handling.holder_class(step)):
        return step.target.name not in path and _holder_keeps(owner, listings, (step.target.name, *path))
    if isinstance(step, Attr):
        return step in listings or _is_harmless_member(use, step, listings, path)
    if use.passed_to and callee_name(step) in _CONTAINERS:
        return is_out_of_reach(use.ref.at(step), listings)
    if use.passed_to and not listings and trainers.builds_no_optimizer(use.ref.at(step)):
        return True
    return handling.is_onlooker(use) or (isinstance(step, Call) and not use.passed_to)


def _is_harmless_member(use: Use, read: Attr, listings: Collection[Value | None], path: Path) -> bool:
    if read.name == "state_dict":  # its tensors are the weights themselves
        return isinstance(read.parent and read.parent.parent, Call | values.Collection)
    if read.name in KEEP_THE_WEIGHTS or (bool(listings) and read.name in WEIGHT_LOADERS):
        return True
    if read.name in REACH_THE_WEIGHTS:
        names = {each.name for each in read.statement.values if isinstance(each, Call)}
        return read.name == "parameters" and not names.isdisjoint({"numel", *CLIPPING_NAMES})
    if path:
        return read.name != path[0] or is_out_of_reach(use.ref.at(read), listings, path[1:])
    if call := use.method_call:
        frames = calls.callees(use.ref.at(call))
        return bool(frames) and not any(each.function.mentions(word) for each in frames for word in REACH_THE_WEIGHTS)
    return kinds.kind(use.ref.at(read)) is Kind.NUMBER


def _holder_keeps(owner: Class, listings: Collection[Value | None], path: Path) -> bool:
    """A Module also hands out the weights of what it holds."""
    if not classes.is_module_class(owner):
        return not handling.has_foreign_base(owner)
    is_driven = roles.is_framework_method(owner.methods[0])
    if classes.subclasses(owner) or (handling.has_foreign_base(owner) and not is_driven):
        return False
    selves = [Ref(each) for method in _methods(owner) for each in method.body.params[:1] if each.is_receiver]
    outside = [] if is_driven else list(activations.instances(owner))
    is_loaded = is_driven and _may_be_loaded(owner)
    is_seen = (is_driven or bool(outside)) and not is_loaded
    return is_seen and all(_keeps_part(each, listings, path) for each in (*selves, *outside))


def _may_be_loaded(owner: Class) -> bool:
    """Its file loads weights, other than into a new Module that is then only evaluated."""
    roots = ((word, root) for word in sorted(WEIGHT_LOADERS) for root in owner.module.mentioning(word))
    reads = (read for word, root in roots for inner in root.with_nested() for read in inner.body.reads_of(word))
    return not all(getattr(each, "name", "") == RESTORING_METHOD and _is_only_evaluated(each.parent) for each in reads)


def _is_only_evaluated(call: Value | None) -> bool:
    if not isinstance(call, Call):
        return False
    found = handling.every_use(Ref(call))
    return all(use and (use.passed_to is None or use.passed_to.name in EVALUATING_METHODS) for use in found)


def _keeps_part(holder: Ref, listings: Collection[Value | None], path: Path) -> bool:
    found = (use for use in handling.every_use(holder) if not (use and callee_name(use.consumer) == "super"))
    return all(use and _is_harmless(use, listings, path) for use in found)


def _methods(cls: Class) -> Iterator[Function]:
    return (method for each in classes.lineage(cls) for method in each.methods)


@remembered(on_cycle=True, in_any_run=True)
def _builds_at_random(cls: Class) -> bool:
    if handling.has_foreign_base(cls) or any(
        each.mentions(word) for each in _methods(cls) for word in OWN_WEIGHT_WORDS
    ):
        return False
    constructors = [each for each in _methods(cls) if each.name == "__init__"]
    if any(_sets_weight(store) for each in _methods(cls) for store in each.body.stores):
        return False
    return all(_is_blank(call) for each in constructors for call in each.body.calls)


def _sets_weight(store: Store) -> bool:
    """`self.weight = ...` only makes one."""
    is_made = handling.holder_class(store) and callee_name(store.value) == members.PARAMETER
    return not is_made and any(
        isinstance(each, Attr) and each.name in ("weight", "data") for each in store.target.walk()
    )


def _is_blank(call: Call) -> bool:
    """A call in a constructor brings in no weights that mean something already."""
    target, name = resolve(call.func), callee_name(call)
    if isinstance(target, Class):
        return _builds_at_random(target)
    if isinstance(target, Function):
        return not any(map(target.mentions, OWN_WEIGHT_WORDS)) and all(_is_own(each) for each in target.body.calls)
    if name == members.PARAMETER:
        inner = [each for argument in call.args[:1] for each in argument.walk() if isinstance(each, Call)]
        return any(each.name in BLANK_TENSORS or (each.args and isinstance(each.args[0], Const)) for each in inner)
    return _is_own(call)


def _is_own(call: Call) -> bool:
    package, dot, _ = callee_name(call).partition(".")
    return not dot or package in ("torch", "math", "numpy", "collections")
