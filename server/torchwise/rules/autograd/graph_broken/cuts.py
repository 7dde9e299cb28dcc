"""Where the path from the weights to a loss is cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchwise.flow.autograd import leaves
from torchwise.flow.autograd.fate import fate, is_integer_cast, selects_indices
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.autograd.graph import State, graph, is_attached
from torchwise.flow.ir.inquiry import Ref, current, fact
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
    Return,
    Value,
)
from torchwise.flow.models import trainable
from torchwise.flow.models.model_calls import called_module, may_be_model_call, model_call_of
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import containers, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.training import events, ownership
from torchwise.rules.autograd.graph_broken import gathering
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import autograd as spec

_ON_PURPOSE = frozenset({"detach", "data"})
_THRESHOLDS = frozenset({"<", "<=", ">", ">="})


class Cut(NamedTuple):
    #: The call, attribute or index whose result has no graph.
    at: Ref
    #: What it is given, which has one.
    given: Ref
    #: Nothing at all connects the loss to the weights.
    is_total: bool = False


@dataclass
class _Survey:
    cuts: list[Cut] = field(default_factory=list)
    #: Values that may bring a graph of their own.
    unknown: list[Ref] = field(default_factory=list)
    is_connected: bool = False


def cuts_before(loss: Ref) -> list[Cut]:
    """The cuts that leave a loss, or one term of it, without a gradient for the weights that it was computed from."""
    if any(map(_is_optimized, sources.trail(loss))):
        return []
    surveys = [_survey(term) for term in _terms(loss)]
    lost = [each for each in surveys if each.cuts and not each.is_connected and _are_data(each)]
    is_total = all(each in lost or not (each.is_connected or each.unknown) for each in surveys)
    if is_total:
        return [each.cuts[0]._replace(is_total=True) for each in lost]
    by_mistake = ([cut for cut in each.cuts if _is_mistake(cut)] for each in lost)
    return [cuts[0] for cuts in by_mistake if cuts]


def cut_between_layers(rebuilt: Ref) -> Cut | None:
    """For a call that makes a new tensor: the cut behind it, if that keeps a trained layer from ever learning."""
    call = rebuilt.value
    if not any(each.order < call.order and may_be_model_call(each) for each in call.function.body.calls):
        return None
    cuts = [each for each in _survey(rebuilt).cuts if each.at.value.function is call.function]
    cut = next((each for each in cuts if _loses_floats(each, rebuilt)), None)
    origin = graph(cut.given).origin if cut else None
    if cut is None or origin is None:
        return None
    model_call = model_call_of(origin)
    module = called_module(model_call)
    if module is None or model_call.frame or not fate(model_call).is_never_differentiated:
        return None
    return cut if _is_only_call(module) and _should_learn(module, rebuilt) else None


def is_only_cut(cut: Cut) -> bool:
    """Without it, the graph would reach the loss, and nothing would set a flag that only a leaf may have."""
    future = fate(cut.at)
    is_rebuilt = any(getattr(each.value, "name", "") in {"numpy", *spec.REBUILDERS} for each in future.cuts)
    is_flagged = any(getattr(use.consumer, "name", "") == "requires_grad" for use in future.uses)
    return bool(future.backward or future.escapes) and not (is_rebuilt or is_flagged)


def _terms(loss: Ref) -> Iterator[Ref]:
    pending, seen = [loss], {loss}
    for ref in pending:
        for source in sources.sources(ref):
            parts = _summands(source)
            fresh = [each for each in parts if each not in seen]
            seen.update(fresh)
            pending += fresh
            if not parts:
                yield source


def _summands(ref: Ref) -> Sequence[Ref]:
    value = ref.value
    if isinstance(value, Op) and value.operator in ("+", "-"):
        return [ref.at(each) for each in value.operands]
    if isinstance(value, Op) and value.operator in ("*", "/"):
        factors = [ref.at(each) for each in value.operands if kinds.kind(ref.at(each)) is not Kind.NUMBER]
        return factors if len(factors) == 1 and is_attached(factors[0]) else ()
    is_scaled = isinstance(value, Call) and value.name == "scale" and value.receiver and len(value.args) == 1
    return [ref.at(value.args[0])] if is_scaled and isinstance(value, Call) else ()


def _survey(term: Ref) -> _Survey:
    """Walks back from a value until it meets a graph that is whole. Behind a rebuilt tensor, only cuts matter."""
    found = _Survey()
    pending = [(term, False)]
    seen = set(pending)
    for ref, is_behind in pending:
        if any(map(_is_optimized, sources.trail(ref))):
            return _Survey(is_connected=True)
        for source in sources.sources(ref):
            current().spend()
            earlier = _visit(source, found, is_behind=is_behind)
            if found.is_connected:
                return found
            pending += (each for each in earlier if each not in seen)
            seen.update(earlier)
    return found


def _is_weight(ref: Ref) -> bool:
    """It is taken from a trainable model's `parameters()`."""
    return isinstance(ref.value, Name) and graph(ref).state is State.LEAF and leaves.is_listed_parameter(ref)


def _is_optimized(ref: Ref) -> bool:
    """It is a new leaf whose gradient is wanted: to be looked at, carried over by hand, or given to an optimizer."""
    for read in ref.value.reads if isinstance(ref.value, Definition) else ():
        use = read.parent
        if isinstance(use, Attr) and use.name in ("grad", "register_hook"):
            return True
        if isinstance(use, Collection) and use.parent and kinds.kind(ref.at(use.parent)) is Kind.OPTIMIZER:
            return True
    return False


def _visit(ref: Ref, found: _Survey, *, is_behind: bool) -> list[tuple[Ref, bool]]:
    value, own = ref.value, graph(ref)
    inputs = _inputs(ref)
    if gathered := gathering.gathered(ref):
        call, part = gathered
        if is_attached(part) and grad_mode(call).mode is Mode.ON:
            found.cuts.append(Cut(call, part))
        else:
            found.unknown.append(ref)
        return [(each, is_behind) for each in gathering.put_back(ref)]
    if inputs is not None and _cuts(ref) and not (own.state is State.ATTACHED and own.origin != ref):
        given = next((each for each in inputs if is_attached(each) or _is_weight(each)), None)
        if given and grad_mode(ref).mode is Mode.ON:
            found.cuts.append(Cut(ref, given))
            return []
        if own.state is State.LEAF and not is_behind:
            # A leaf that is made of a cut value only hides the cut. Any other is there to be trained.
            found.is_connected = not any(_survey(each).cuts for each in inputs)
        return [(each, True) for each in inputs]
    if inputs is not None and (own.state < State.LEAF or _starts_at_rebuilt(own.leaf)):
        return [] if grad_mode(ref).mode is Mode.OFF else [(each, is_behind) for each in inputs]
    if not is_behind and own.state >= State.LEAF:
        found.is_connected = True
    elif not is_behind and own.state is State.UNKNOWN and not isinstance(value, Const):
        found.unknown.append(ref)
    return []


def _starts_at_rebuilt(origin: Ref | None) -> bool:
    return origin is not None and getattr(origin.value, "name", "") in (*spec.REBUILDERS, "requires_grad_")


def _cuts(ref: Ref) -> bool:
    value = ref.value
    if isinstance(value, Attr):
        return value.name in ("data", "indices")
    if isinstance(value, Op):
        return value.operator in _THRESHOLDS
    if not isinstance(value, Call):
        return selects_indices(value)
    name = callee_name(value)
    if name.startswith(spec.LEAVE_TORCH) or name in ("float", "int"):
        return True
    return value.name in {"requires_grad_", *spec.CUTTERS, *spec.REBUILDERS} or is_integer_cast(value)


def _inputs(ref: Ref) -> list[Ref] | None:
    """What a value's numbers are computed from. None where we cannot tell, as for a model or unseen code."""
    value = ref.value
    if isinstance(value, Op):
        is_numeric = value.operator in spec.DIFFERENTIABLE_OPERATORS | _THRESHOLDS
        return [ref.at(each) for each in value.operands] if is_numeric else []
    if isinstance(value, Collection):
        return [entry.value for entry in containers.entries(ref)]
    if isinstance(value, Item | Part | Element):
        return None if _is_batch(ref) else [ref.at(value.base)]
    if isinstance(value, Attr):
        is_plain = value.name in spec.METADATA or qualified_name(value)
        return [] if is_plain else [ref.at(value.base)] if value.name in ("data", "T", "values", "indices") else None
    if not isinstance(value, Call):
        return None
    if value.name in spec.READ_ONLY_FORM or value.name.endswith("_like") or value.name.startswith("new_"):
        return []
    name, layer = callee_name(value), layers.called_layer(ref)
    if name == "list":
        return [*map(ref.at, value.args), *gathering.put_back(ref)]
    if name or (layer and layer.is_loss):
        is_known = layer or (spec.only_reads(name) and name != "torch.nn.Parameter")
        return [ref.at(each) for each in value.arguments] if is_known else None
    is_operation = kinds.operation(ref) or gathering.may_be_operation(value)
    if value.receiver and (is_operation or value.name in spec.CUTTERS or kinds.kind(ref) is Kind.ARRAY):
        given = [] if value.name in spec.TAKE_ONLY_FORM | spec.RESHAPE else value.args
        return [ref.at(each) for each in (value.receiver, *given)]
    return None


def _is_batch(ref: Ref) -> bool:
    return graph(ref).state is State.UNKNOWN and _batch_of(ref) is not None


@fact(on_cycle=None)
def _batch_of(ref: Ref) -> Ref | None:
    """The element of a loop that a value is a part of."""
    for source in sources.sources(ref):
        value = source.value
        if isinstance(value, Element):
            return source
        if isinstance(value, Item | Part):
            return _batch_of(source.at(value.base))
        if isinstance(value, Call) and value.receiver and value.name in spec.TAKE_ONLY_FORM | spec.RESHAPE:
            return _batch_of(source.at(value.receiver))
    return None


def _are_data(survey: _Survey) -> bool:
    """What we know nothing of comes from the same batch as the model's input, and so brings no graph."""
    origins = (graph(cut.given).origin for cut in survey.cuts if survey.unknown)
    passes = [model_call_of(each) for each in origins if each]
    fed = {_batch_of(call.at(each)) for call in passes for each in getattr(call.value, "args", ())} - {None}
    return all(_batch_of(_unconverted(each)) in fed for each in survey.unknown)


def _unconverted(ref: Ref) -> Ref:
    call = ref.value
    is_converted = isinstance(call, Call) and call.receiver and call.name in ("float", "long", "double")
    return ref.at(call.receiver) if is_converted and isinstance(call, Call) and call.receiver else ref


def _is_mistake(cut: Cut) -> bool:
    """The cut is not a plain `detach()`, and the value reaches the loss in no other way."""
    if _is_weight(cut.given):
        return True  # a penalty on the weights is there for its gradient alone
    if getattr(cut.at.value, "name", "") in _ON_PURPOSE and not _goes_to_numpy(cut.at.value):
        return False
    return not any(fate(each).needs_graph for each in sources.sources(cut.given))


def _goes_to_numpy(value: Value) -> bool:
    while isinstance(method := value.parent, Attr) and method.parent:
        if method.name in ("numpy", "item", "tolist"):
            return True
        value = method.parent if isinstance(method.parent, Call) else method
    return False


def _loses_floats(cut: Cut, rebuilt: Ref) -> bool:
    name = getattr(cut.at.value, "name", "")
    is_discrete = name not in {"item", "numpy", "tolist", "float", *_ON_PURPOSE, *spec.REBUILDERS}
    is_plain_detach = name in _ON_PURPOSE and not _goes_to_numpy(cut.at.value)
    return not (is_discrete or is_plain_detach) and not _is_made_integer(rebuilt)


def _is_made_integer(ref: Ref) -> bool:
    call, method = ref.value, ref.value.parent
    return (isinstance(call, Call) and is_integer_cast(call)) or getattr(method, "name", "") in ("long", "int", "bool")


def _is_only_call(module: Ref) -> bool:
    read = module.value
    name = getattr(read, "name", "")
    functions = (inner for root in read.function.module.mentioning(name) for inner in root.with_nested())
    others = [each for function in functions for each in function.body.reads_of(name) if each is not read]
    return bool(name) and not any(map(_may_run, others))


def _may_run(module: Value) -> bool:
    use = module.parent
    if isinstance(use, Attr):
        return use.name == "forward"
    return isinstance(use, Call) and (use.func is module or not callee_name(use))


def _should_learn(module: Ref, rebuilt: Ref) -> bool:
    function, future = rebuilt.value.function, fate(rebuilt)
    if not roles.is_on_forward_path(function):
        steps = events.events_beside(future.backward, events.Action.STEP) if future.backward else []
        return any(each.subject and ownership.owns(each.subject, module) for each in steps)
    is_returned = any(isinstance(each.value, Return) for each in future.escapes)
    is_trained = function.module.mentioning("backward") or current().program.files_mentioning("backward")
    is_own = all(layers.layer_of(each) for each in objects.objects(module))
    return bool(is_returned and is_trained and is_own) and trainable.weights(module) is Weights.TRAINABLE
