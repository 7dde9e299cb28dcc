"""Whether a value, or anything that autograd computes from it, is ever differentiated."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torchwise.flow.autograd.grad_mode import Mode, local_grad_mode
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Element, Item, Op, Part, Return, Store, Value, With
from torchwise.flow.models.model_calls import model_call_of
from torchwise.flow.resolve import callers, calls, constants, kinds, layers, objects, roles, uses
from torchwise.flow.resolve.containers import is_slice, takes_only_numbers
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.resolve.uses import Use
from torchwise.spec.kinds import Kind
from torchwise.spec.names import LAYER_TENSORS
from torchwise.spec.pytorch import autograd as spec
from torchwise.spec.tables.operations import TENSOR_METHODS, Result


@dataclass
class Fate:
    """The search ends at the first sign of differentiation, so the lists are complete only without one."""

    #: A call of `backward` or `autograd.grad` that reaches the value, or a return to a framework that makes one.
    backward: Ref | None = None
    #: Code counts on the graph in another way: it reads `.grad`, adds a hook, or draws the graph.
    is_inspected: bool = False
    #: Calls of code that we cannot see, which get the value with its graph.
    unseen: list[Ref] = field(default_factory=list)
    #: Returns and stores after which we lose sight of the value.
    escapes: list[Ref] = field(default_factory=list)
    #: Attributes that come to hold the value. Another file may read them.
    stores: list[Ref] = field(default_factory=list)
    #: Where its values go on without the graph: `.item()`, `.detach()`, `argmax`, a comparison, a print.
    cuts: list[Ref] = field(default_factory=list)
    #: Every operator, attribute and call that takes the value or a result of it.
    uses: list[Use] = field(default_factory=list)
    #: Steps of a loop that add it, with its graph, to a collection or a total.
    kept: list[Ref] = field(default_factory=list)

    @property
    def needs_graph(self) -> bool:
        return self.backward is not None or self.is_inspected

    @property
    def is_never_differentiated(self) -> bool:
        return not (self.needs_graph or self.unseen or self.escapes)


@fact(on_cycle=Fate(is_inspected=True))
def fate(ref: Ref) -> Fate:
    """Follows this one expression. For all the reads of a variable, ask about the value that is assigned to it."""
    found = Fate()
    followed = uses.follow(ref, lambda use: _results(use, found), until=lambda: found.backward is not None)
    found.uses = followed.uses
    for each in followed.escapes:
        (found.cuts if _fills_data(each.value) else found.escapes).append(each)
    found.stores = [use.ref.at(use.consumer) for use in followed.passages if _is_attribute_store(use.consumer)]
    found.kept = [use.ref.at(use.consumer) for use in (*followed.passages, *followed.uses) if _collects(use)]
    found.backward = found.backward or next((each for each in found.escapes if _is_hooks_loss(each.value)), None)
    return found


def fates_of_numbers(ref: Ref) -> Iterator[Fate]:
    """The value's fate, then those of its numbers wherever they go on without the graph."""
    pending = [ref]
    for each in pending:
        yield (found := fate(each))
        pending += [cut for cut in dict.fromkeys(outside_models(found.cuts)) if cut not in pending]


def feeds_loss(ref: Ref) -> bool:
    """Its numbers, with or without a graph, reach a backward pass: as a prediction, a target or an input."""
    return any(each.backward for each in fates_of_numbers(ref))


def outside_models(steps: Sequence[Ref]) -> list[Ref]:
    return [each for each in steps if model_call_of(each) == each]


def escapes_attached(ref: Ref) -> bool:
    """It escapes on a way that leads through no unseen call, and so has its graph for certain."""
    found = Fate()

    def seen_results(use: Use) -> Sequence[Ref]:
        unseen = len(found.unseen)
        results = _results(use, found)
        return results if len(found.unseen) == unseen else ()

    return bool(uses.follow(ref, seen_results).escapes)


def returns_to_unseen_callers(found: Fate) -> bool:
    """It is returned by a function that is handed on as a value."""
    return any(
        isinstance(each.value, Return) and callers.callers(each.value.function).escapes for each in found.escapes
    )


def is_differentiation(value: Value) -> bool:
    """`loss.backward()`, `accelerator.backward(loss)`, `autograd.grad(...)` and their kin."""
    return isinstance(value, Call) and (value.name in spec.BACKWARD_NAMES or spec.differentiates(callee_name(value)))


def is_integer_cast(call: Call) -> bool:
    """`x.to(torch.long)`, `x.type(torch.LongTensor)`, or any call with an integer `dtype=`."""
    options = call.arguments if call.name in ("to", "type") else [call.keywords.get("dtype")]
    return any(each and spec.is_integer_type(qualified_name(each)) for each in options)


def selects_indices(value: Value) -> bool:
    """It is the second result of `max`, `topk` or `sort`."""
    if not (isinstance(value, Item | Part) and isinstance(call := value.base, Call)):
        return False
    index = value.index.value if isinstance(value.index, Const) else value.index
    return index in (1, -1) and call.name in spec.RETURN_INDICES


def _fills_data(value: Value) -> bool:
    """`layer.weight.data = x` and `layer.weight.data[rows] = x` take only the numbers."""
    target = value.target if isinstance(value, Store) else value
    holder = target.base if isinstance(target, Attr) and target.name == "data" else None
    return isinstance(holder, Attr) and holder.name in LAYER_TENSORS


def _is_attribute_store(value: Value) -> bool:
    return isinstance(value, Store) and isinstance(value.target, Attr)


def _collects(use: Use) -> bool:
    step = use.consumer
    if not use.ref.value.loops():
        return False
    if isinstance(step, Store) and isinstance(step.target, Item):
        is_overwritten = isinstance(step.target.index, Const | Collection) or is_slice(step.target.index)
        return not (is_overwritten or takes_only_numbers(use.ref.at(step)))
    if isinstance(step, Op):
        return step.in_place and use.ref.value is step.operands[1]
    if isinstance(step, Collection):
        return not step.is_exact and step.form != "generator"
    return isinstance(step, Call) and step.name in ("append", "extend")


def _is_hooks_loss(value: Value) -> bool:
    function = value.function
    is_hook = isinstance(value, Return) and function.name in spec.LOSS_HOOKS
    return is_hook and roles.is_framework_method(function)


def _results(use: Use, found: Fate) -> Sequence[Ref]:
    """What a use computes that still has the graph."""
    consumer = use.ref.at(use.consumer)
    value = consumer.value
    if (use.ref.frame or current().run) and constants.is_dead(consumer):
        return ()
    if isinstance(value, Attr):
        results = _attribute(use, value, found)
    elif isinstance(value, Call):
        results = _passed(use, value, found) if use.passed_to else (consumer,)
    elif isinstance(value, Item | Part | Element):
        is_index = value.base is not use.ref.value or selects_indices(value)
        results = _cut(consumer, found) if is_index else (consumer,)
    elif isinstance(value, Op) and value.operator in spec.DIFFERENTIABLE_OPERATORS:
        results = (consumer,)
    elif isinstance(value, Op) and value.operator in ("is", "is not"):
        results = ()
    elif isinstance(value, With):
        results = [consumer.at(each) for each in value.contents()[:1] if each.statement is value.statement]
    else:
        results = _cut(consumer, found)
    mode = local_grad_mode(consumer) if results and isinstance(value, Op | Call) else None
    return _cut(consumer, found) if mode and mode.mode is Mode.OFF else results


def _cut(where: Ref, found: Fate) -> Sequence[Ref]:
    found.cuts.append(where)
    return ()


def _attribute(use: Use, read: Attr, found: Fate) -> Sequence[Ref]:
    call = use.method_call
    result = use.ref.at(call or read)
    if read.name == "backward":
        found.backward = result
    elif read.name in spec.GRAPH_ATTRIBUTES:
        found.is_inspected = True
    elif call is None:
        if read.name not in spec.METADATA:
            return _cut(result, found) if read.name in spec.DETACHED_ATTRIBUTES else (result,)
    elif read.name not in spec.READ_ONLY_FORM or (read.name == "type" and call.args):
        row = TENSOR_METHODS.get(read.name)
        is_cut = row and not row.keeps_graph and row.result is not Result.UNKNOWN
        if is_cut or read.name in spec.SAMPLES_WITHOUT_GRAPH or is_integer_cast(call):
            return () if read.name.startswith("new") else _cut(result, found)
        if row is None and read.name not in spec.DISTRIBUTION_RESULTS and not use.wrapping:
            found.unseen.append(result)
        return (result,)
    return ()


def _passed(use: Use, call: Call, found: Fate) -> Sequence[Ref]:
    result, name = use.ref.at(call), callee_name(call)
    if is_differentiation(call):
        found.backward = result
        return ()
    if name in ("zip", "enumerate") and (parts := _unpacked(use, call)):
        return parts
    if name:
        return _passed_to_library(result, call, name, found)
    if row := kinds.operation(result):
        if call.name in spec.TAKE_ONLY_FORM:
            return ()
        if row.result is Result.IN_PLACE and call.receiver:
            return (result, *uses.held_in(use.ref.at(call.receiver)))
        return (result,) if row.keeps_graph else _cut(result, found)
    if call.name in spec.REPORTING_METHODS and call.receiver and not calls.callees(result):
        return (*_cut(result, found), result) if call.name == "scatter" else _cut(result, found)
    if _runs_only_torch(result, call):
        return (result,)
    found.unseen.append(result)
    if call.receiver and call.is_discarded and not objects.is_self(call.receiver):
        # `memory.push(x)` may keep it for `memory.sample()`.
        return uses.held_in(use.ref.at(call.receiver))
    return (result,)


def _unpacked(use: Use, call: Call) -> Sequence[Ref]:
    """The loop target that takes the rows of a tensor from `zip` or `enumerate`."""
    if not isinstance(call.parent, Element) or use.ref.value not in call.args or call.has_unpacking:
        return ()
    position = call.args.index(use.ref.value) + (call.name == "enumerate")
    return [use.ref.at(each) for each in uses.consumers(call.parent) if getattr(each, "index", None) == position]


def _passed_to_library(result: Ref, call: Call, name: str, found: Fate) -> Sequence[Ref]:
    if spec.needs_graph(name):
        found.is_inspected = True
    elif not spec.only_reads(name):
        found.unseen.append(result)
    elif call.name in spec.READ_ONLY_FORM or call.name.endswith("_like"):
        return ()
    elif row := kinds.operation(result):
        is_cut = not row.keeps_graph and row.result is not Result.UNKNOWN and not name.endswith("Tensor")
        return _cut(result, found) if is_cut else (result,)
    elif name == "setattr":
        found.unseen.append(result)
    elif not spec.passes_graph(name):
        found.cuts.append(result)
        return () if kinds.kind(result) in (Kind.NUMBER, Kind.STRING, Kind.ARRAY) else (result,)
    return (result,)


def _runs_only_torch(ref: Ref, call: Call) -> bool:
    if call.name in spec.DISTRIBUTION_RESULTS:
        return True
    if call.name == "scale" and call.receiver:
        return kinds.kind(ref.at(call.receiver)) is Kind.SCALER
    names = [callee_name(each) or qualified_name(each) for each in layers.called_objects(ref)]
    return bool(names) and all("." in name and name != "torch.load" and spec.only_reads(name) for name in names)
