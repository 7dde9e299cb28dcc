"""What lies between a model's input and its loss. A Module's call is one stop on the way, and is not entered."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.autograd import nodes
from torchwise.flow.autograd.fate import selects_indices
from torchwise.flow.autograd.grad_mode import Mode, local_grad_mode
from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Element, Item, Name, Op, Param, Part, Store
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.resolve import calls, classes, containers, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import autograd as spec
from torchwise.spec.training_stack import LOSS_NAMES


@fact(on_cycle=())
def gradient_path(loss: Ref) -> Sequence[Ref]:
    """The values that a backward pass may run through, nearest first. Unseen code is taken to pass gradients on."""
    depth = len(_model_calls_around(loss))
    found, pending, seen = [], [loss], {loss}
    for ref in pending:
        current().spend()
        if isinstance(ref.value, Call | Op) and _is_unrecorded(ref):
            continue
        found.append(ref)
        for each in _earlier(ref):
            outside = [*_model_calls_around(each)[depth:], each][0]
            if outside not in seen and not _is_in_sibling(outside, loss):
                seen.add(outside)
                pending.append(outside)
    return found


def passes_to(loss: Ref) -> list[tuple[Ref, Ref]]:
    """Each call on the way that runs a Module or an unknown callable, with what it calls."""
    return [(each, callee) for each in gradient_path(loss) if (callee := called(each))]


@fact(on_cycle=None)
def called(ref: Ref) -> Ref | None:
    """`model` in `model(x)`, unless that is known to be something else than a Module."""
    call = ref.value
    if not isinstance(call, Call) or callee_name(call):
        return None
    if module := called_module(ref):
        return module
    is_held = isinstance(call.func, Name) or (call.receiver is not None and objects.is_self(call.receiver))
    return ref.at(call.func) if is_held and call.arguments and not calls.callees(ref) else None


def loss_name(ref: Ref) -> str:
    """The function or class of torch's loss that a call runs, if it does."""
    names = {callee_name(ref)} if callee_name(ref) else set(map(callee_name, layers.called_objects(ref)))
    return min(names) if names and names <= LOSS_NAMES else ""


def is_loss(ref: Ref) -> bool:
    """It reduces a model's output: by a loss function, a criterion, a mean or a sum, or inside the model."""
    path = gradient_path(ref)
    passes = [each for each in path if called(each) and not loss_name(each)]
    if passes:
        return any(_reduces(each, passes) for each in path)
    return any(map(loss_name, path)) and any(map(_is_unseen_method, path))


def _is_unseen_method(ref: Ref) -> bool:
    """Such as `model.encode(x)`, where we cannot see the model's class."""
    call = ref.value
    is_method = isinstance(call, Call) and call.receiver and call.arguments and not callee_name(call)
    return bool(is_method) and not (nodes.operation(ref) or calls.callees(ref) or called(ref))


def _reduces(ref: Ref, passes: Sequence[Ref]) -> bool:
    value = ref.value
    if isinstance(value, Item):
        return isinstance(value.index, Const) and value.index.value == "loss"
    if not isinstance(value, Call):
        return isinstance(value, Attr) and value.name == "loss"
    if value.name in ("mean", "sum"):
        return len(value.arguments) == bool(callee_name(value))
    if loss_name(ref) or "labels" in value.keywords:
        return True
    is_criterion = ref in passes and len(value.args) > 1
    return is_criterion and any(each in passes for each in gradient_path(ref.at(value.args[0])))


def _model_calls_around(ref: Ref) -> list[Ref]:
    """Outermost first."""
    frames = (site.frame for site in reversed(nesting.sites(ref)) if site.value.function.name == "forward")
    return [Ref(each.call, each.caller) for each in frames if each and each.call and roles.module_class(each.function)]


def _is_in_sibling(ref: Ref, start: Ref) -> bool:
    """Through a base class, `self` has led to a subclass other than the one that we started in."""
    ours, theirs = start.value.function.owner, ref.value.function.owner
    receiver = ref.frame and ref.frame.receiver
    if not (ours and theirs) or ours is theirs or (receiver and not isinstance(receiver.value, Param)):
        return False
    first, second = classes.lineage(ours), classes.lineage(theirs)
    return theirs not in first and ours not in second and not set(first).isdisjoint(second)


def _is_unrecorded(ref: Ref) -> bool:
    found = next(filter(None, map(local_grad_mode, nesting.sites(ref))), None)
    return found is not None and found.mode is Mode.OFF


def _earlier(ref: Ref) -> Iterator[Ref]:
    value = ref.value
    if sources.is_open_parameter(ref) or (isinstance(value, Attr) and value.name in spec.METADATA):
        return
    if isinstance(value, Call):
        yield from _operands(ref, value)
    elif isinstance(value, Op):
        yield from map(ref.at, value.operands if value.operator in spec.DIFFERENTIABLE_OPERATORS else ())
    elif isinstance(value, Collection):
        yield from (each.value for each in containers.entries(ref))
    elif not selects_indices(value):
        yield from (earlier := sources.upstream(ref))
        if isinstance(value, Attr | Item | Part | Element) and ref in earlier:
            yield from [ref.at(value.base)] if not isinstance(value, Attr) or _keeps_graph(ref, value) else ()
        elif isinstance(value, Name) and kinds.kind(ref) in (Kind.TENSOR, Kind.UNKNOWN):
            yield from _written_into(ref, value)


def _keeps_graph(ref: Ref, read: Attr) -> bool:
    """It is a view of a tensor, or a field of a model's output."""
    assigned = [each.value for each in getattr(read.base, "definitions", ()) if each]
    is_field = read.name not in spec.DETACHED_ATTRIBUTES and any(called(ref.at(each)) for each in assigned)
    return is_field or read.name in spec.ATTACHED_ATTRIBUTES


def _operands(ref: Ref, call: Call) -> Sequence[Ref]:
    given = [ref.at(each) for each in call.arguments]
    if called(ref):
        return given
    if frames := calls.callees(ref) if call.name == "forward" else calls.helpers_called(ref):
        return [each for frame in frames for each in calls.returned(frame)]
    if row := nodes.operation(ref):
        operands = nodes.arguments(ref)
        is_cut = not row.keeps_graph or row.is_factory or call.name.endswith("_like")
        return () if is_cut else operands[:1] if call.name in spec.TAKE_ONLY_FORM | spec.RESHAPE else operands
    if name := callee_name(call):
        return given if name.startswith("torch.nn.") or spec.passes_graph(name) else ()
    if call.receiver and call.name in spec.DISTRIBUTION_RESULTS:
        return [ref.at(call.receiver)]
    return () if call.name in spec.SAMPLES_WITHOUT_GRAPH else given


def _written_into(ref: Ref, read: Name) -> Iterator[Ref]:
    """What `x[i][j] = y` has put into a tensor."""
    for other in (each for definition in read.definitions if definition for each in definition.reads):
        target = other if other.order < read.order else None
        while target and isinstance(target.parent, Item) and target.parent.base is target:
            target = target.parent
        if isinstance(target, Item) and isinstance(store := target.parent, Store) and store.target is target:
            yield ref.at(store.value)
