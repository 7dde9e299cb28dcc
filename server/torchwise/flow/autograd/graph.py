"""Whether a tensor carries an autograd graph."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torchwise.flow.autograd import graph_guards, loss_terms
from torchwise.flow.autograd.fate import is_integer_cast, selects_indices
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.control.nesting import sites
from torchwise.flow.ir.certainty import Certainty, proven_if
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
    Param,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.models import freezing, trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import callers, calls, constants, containers, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.kinds import Kind
from torchwise.spec.names import makes_module
from torchwise.spec.pytorch import autograd as spec
from torchwise.spec.tables.operations import TENSOR_METHODS, Operation, Result

_PLAIN = (Kind.NUMBER, Kind.ARRAY, Kind.STRING, Kind.DEVICE, Kind.DTYPE)
_ADD_IN_PLACE = frozenset({"add_", "sub_", "mul_", "copy_", "index_add_", "scatter_", "scatter_add_", "addcmul_"})


class State(enum.IntEnum):
    """Ordered so that the highest wins where paths or operands meet."""

    NONE = 0
    UNKNOWN = 1
    LEAF = 2  # requires grad, and was not computed from anything that does
    ATTACHED = 3


class Graph(NamedTuple):
    state: State
    #: Where the graph starts, or where it was cut.
    origin: Ref | None = None
    #: Presumed where it comes from a model whose layers we cannot see.
    certainty: Certainty = Certainty.PROVEN
    #: The leaf that the operation at `origin` takes, if that is no model's call.
    leaf: Ref | None = None


_NONE, _UNKNOWN = Graph(State.NONE), Graph(State.UNKNOWN)


@fact(on_cycle=_NONE)
def graph(ref: Ref) -> Graph:
    """`ATTACHED` if the value, or something that it contains, has a graph on some path."""
    value = ref.value
    if selects_indices(value) and _returns_several(ref):
        return Graph(State.NONE, ref)
    if isinstance(value, Read) and graph_guards.is_shown_plain(value):
        return _NONE
    found = _highest(_made(each) if each == ref else _arriving(ref, each) for each in sources.upstream(ref))
    if found.state is State.ATTACHED and isinstance(value, Name) and graph_guards.is_in_doubt(ref, value):
        return _UNKNOWN
    if (
        found.state is State.ATTACHED
        and isinstance(value, Item | Part | Element)
        and graph_guards.may_be_other_entry(ref)
    ):
        return _UNKNOWN
    if found.state is State.ATTACHED and isinstance(value, Call) and _runs_frozen_module(ref, value):
        return _UNKNOWN
    if found.state is not State.UNKNOWN:
        return found
    if isinstance(value, Call) and calls.callees(ref) and _is_model_call(ref):
        return _model_output(ref, value)._replace(certainty=Certainty.PRESUMED) if _is_float_result(ref) else found
    if isinstance(value, Attr | Item | Part | Element) and (holder := loss_terms.backpropagated_holder(value)):
        return _recorded(ref, Graph(State.ATTACHED, ref.at(holder.value), Certainty.PRESUMED))
    if isinstance(value, Definition) and _is_backpropagated(ref, value) and grad_mode(ref).mode is not Mode.OFF:
        return Graph(State.ATTACHED, ref.at(value.value))
    return found


def is_attached(subject: Value | Ref) -> bool:
    return graph(subject).state is State.ATTACHED


def requires_grad(subject: Value | Ref) -> bool:
    return graph(subject).state >= State.LEAF


def is_proven(ref: Ref) -> bool:
    """Of a value that requires grad: we see the weights that this comes from, and all that is done to them."""
    found = graph(ref)
    if not (found.certainty is Certainty.PROVEN and found.origin):
        return False
    models = [module for site in sites(found.origin) if (module := called_module(site))]
    starts = [*models, found.leaf] if found.leaf else models or [found.origin]
    return not any(map(freezing.may_be_changed_unseen, starts))


def _highest(options: Iterable[Graph]) -> Graph:
    best = _NONE
    for each in options:
        if (each.state, each.certainty, bool(each.origin)) > (best.state, best.certainty, bool(best.origin)):
            best = each
        if best.state is State.ATTACHED and best.certainty is Certainty.PROVEN:
            break
    return best


def _is_backpropagated(ref: Ref, definition: Definition) -> bool:
    """It is a loss, or a term of one that an unseen model gives, or an unseen criterion given an attached tensor."""
    share, value = loss_terms.shares(definition.function).get(definition), definition.value
    call = value.base if isinstance(value, Part) else value
    given = call.arguments if share and isinstance(call, Call) else ()
    if share and given and call is not value and _is_model_call(ref.at(call)) and not calls.callees(ref.at(call)):
        return True
    return share is not None and (not share.is_term or any(is_attached(ref.at(each)) for each in given))


def _runs_frozen_module(ref: Ref, call: Call) -> bool:
    """Seen from inside its `forward`, the weights of a frozen copy look like those of the original."""
    if not call.function.mentions("requires_grad_") or (module := called_module(ref)) is None:
        return False
    return bool(freezing.is_frozen(module)) and not any(requires_grad(ref.at(each)) for each in call.arguments)


def _arriving(ref: Ref, earlier: Ref) -> Graph:
    """The graph of an assignment as a read finds it, after what has been done to the tensor in place."""
    found = graph(earlier)
    if not (isinstance(ref.value, Read) and isinstance(earlier.value, Definition)):
        return found
    read = ref.value
    is_left_behind = isinstance(earlier.value, Store) and earlier.value.function is not read.function
    if found.state is State.ATTACHED and is_left_behind and grad_mode(earlier).mode is Mode.MIXED:
        return _UNKNOWN  # it depends on which caller ran last
    if graph_guards.is_replaced_if_tensor(read, earlier.value):
        return _NONE
    for other in earlier.value.reads:
        if other.function is not read.function or other.order < read.order:
            found = _changed(earlier.at(other), found)
    return found


def _changed(ref: Ref, found: Graph) -> Graph:
    use = ref.value.parent
    step = use.parent if isinstance(use, Attr | Item) and use.base is ref.value else None
    is_store = isinstance(step, Store) and step.target is use
    if isinstance(use, Item) and isinstance(step, Store) and is_store:
        return found if found.state is State.ATTACHED else _highest([found, _written(ref, [step.value])])
    if not (isinstance(use, Attr) and isinstance(step, Store | Call)):
        return found
    if isinstance(step, Store):
        return _flagged(ref.at(step), step.value, found) if use.name == "requires_grad" and is_store else found
    if use.name == "requires_grad_":
        return _flagged(ref.at(step), step.argument(0, "requires_grad"), found)
    if use.name in _ADD_IN_PLACE and found.state < State.LEAF:
        return _highest([found, _written(ref, step.args)])
    return Graph(State.NONE, ref.at(step)) if use.name == "detach_" else found


def _written(target: Ref, values: Iterable[Value]) -> Graph:
    """A NumPy array takes only the numbers."""
    found = _computed(target, map(target.at, values))
    return _NONE if found.state is State.NONE or kinds.kind(target) is Kind.ARRAY else found


def _flagged(step: Ref, setting: Value | None, before: Graph) -> Graph:
    verdict = constants.truth(step.at(setting)) if setting else True
    if verdict is None:
        return _UNKNOWN
    if not verdict:
        return Graph(State.NONE, step)
    return before if before.state is State.ATTACHED else Graph(State.LEAF, step)


def _made(ref: Ref) -> Graph:
    value = ref.value
    if isinstance(value, Call):
        return _call(ref, value)
    if isinstance(value, Op):
        is_differentiable = value.operator in spec.DIFFERENTIABLE_OPERATORS
        return _computed(ref, map(ref.at, value.operands)) if is_differentiable else _NONE
    if isinstance(value, Collection):
        return _highest(graph(entry.value) for entry in containers.entries(ref))
    if isinstance(value, Attr):
        return _attribute(ref, value)
    if isinstance(value, Item | Part | Element):
        return _selection(ref, value)
    if isinstance(value, Param) and value.star == "*":
        return _highest([_UNKNOWN, *map(graph, _extra_arguments(ref, value))])
    return _NONE if isinstance(value, Const) or roles.is_hooks_batch(value) else _UNKNOWN


def _extra_arguments(ref: Ref, param: Param) -> Iterator[Ref]:
    for frame in [ref.frame] if ref.frame else callers.callers(param.function).frames:
        given = frame.call.args if frame.call else ()
        yield from (Ref(each, frame.caller) for each in given if calls.parameter_for(each, frame) is None)


def _attribute(ref: Ref, read: Attr) -> Graph:
    base = ref.at(read.base)
    if read.name in spec.METADATA | spec.DETACHED_ATTRIBUTES or read.name in ("running_mean", "running_var"):
        return Graph(State.NONE, ref)
    if read.name in ("weight", "bias") and kinds.is_tensor(ref):
        return _leaf(ref)
    if read.name == "weight" and _is_layer_of_library_model(base):
        return _leaf(ref)._replace(certainty=Certainty.PRESUMED)
    if read.name in spec.ATTACHED_ATTRIBUTES:
        return _computed(ref, [base])
    return _NONE if qualified_name(read) else _UNKNOWN


def _is_layer_of_library_model(ref: Ref) -> bool:
    root = ref.value
    while isinstance(root, Attr | Item):
        root = root.base
    made = objects.objects(ref.at(root)) if root is not ref.value else ()
    return bool(made) and all(makes_module(callee_name(each)) for each in made)


def listed_parameters(ref: Ref) -> Ref | None:
    """The Module, for a value that a loop takes from its `parameters()` or `named_parameters()`."""
    value, name = ref.value, "parameters"
    if isinstance(value, Part) and value.index == 1:
        value, name = value.base, "named_parameters"
    call = value.base if isinstance(value, Element) else None
    return ref.at(call.receiver) if isinstance(call, Call) and call.name == name and call.receiver else None


def _leaf(ref: Ref) -> Graph:
    frozen = freezing.is_frozen(ref)
    return _UNKNOWN if frozen is None else Graph(State.NONE if frozen else State.LEAF, ref)


def _selection(ref: Ref, value: Item | Part | Element) -> Graph:
    base = ref.at(value.base)
    if module := listed_parameters(ref):
        held = trainable.weights(module)
        return Graph(State.LEAF, ref, proven_if(held is Weights.TRAINABLE)) if held >= Weights.LIKELY else _UNKNOWN
    if kinds.batch_loader(ref):
        return _NONE
    found = _computed(ref, [base])
    if found.origin == ref and found.state is State.NONE and not kinds.is_tensor(base):
        return _UNKNOWN  # what is taken from a list keeps its graph, even with autograd off
    if found.state is not State.ATTACHED or isinstance(value, Element):
        return found
    # Beside its result, a model may return labels, masks or counts.
    index = value.index.value if isinstance(value.index, Const) else value.index
    if isinstance(index, str):
        return found if not spec.RESULT_KEYS.isdisjoint((index, *index.split("_"))) else _UNKNOWN
    is_result = index == 0 or isinstance(index, Value)
    return found if is_result or kinds.is_tensor(base) or kinds.is_tensor(ref) else _UNKNOWN


def _returns_several(ref: Ref) -> bool:
    call = ref.value.base if isinstance(ref.value, Item | Part) else None
    return isinstance(call, Call) and (bool(call.arguments) or call.name not in ("max", "min"))


def _call(ref: Ref, call: Call) -> Graph:
    name = callee_name(call)
    if name == "torch.nn.Parameter":
        held = trainable.weights(ref.at(call.parent) if isinstance(call.parent, Definition) else ref)
        return _UNKNOWN if held is Weights.UNKNOWN else Graph(State.LEAF if held else State.NONE, ref)
    if call.name == "requires_grad_" and call.receiver:
        return _flagged(ref, call.argument(0, "requires_grad"), graph(ref.at(call.receiver)))
    if "requires_grad" in call.keywords:
        return _flagged(ref, call.keywords["requires_grad"], _NONE)
    if row := kinds.operation(ref) or _method_row(ref, call):
        return _operation(ref, call, row)
    if name:
        return _library_result(ref, call, name)
    if call.name == "register_buffer":
        return Graph(State.NONE, ref)
    if call.receiver and call.name in spec.DISTRIBUTION_RESULTS | spec.SAMPLES_WITHOUT_GRAPH and kinds.is_tensor(ref):
        is_sampled = call.name in spec.SAMPLES_WITHOUT_GRAPH
        return Graph(State.NONE, ref) if is_sampled else _computed(ref, map(ref.at, [call.receiver, *call.args]))
    if call.name == "scale" and call.receiver and kinds.kind(ref.at(call.receiver)) is Kind.SCALER:
        return _computed(ref, map(ref.at, call.args))
    if called_module(ref):
        return _model_output(ref, call)
    if kinds.kind(ref) in _PLAIN:
        return _NONE
    return Graph(State.NONE, ref) if _makes_new_tensor_without_graph(ref, call) else _UNKNOWN


def _makes_new_tensor_without_graph(ref: Ref, call: Call) -> bool:
    """With autograd off, unseen code gives no graph unless it turns it on or hands back what it was given."""
    is_off = grad_mode(ref).mode is Mode.OFF
    return is_off and not calls.callees(ref) and not any(requires_grad(ref.at(each)) for each in call.arguments)


def _method_row(ref: Ref, call: Call) -> Operation | None:
    """For a method of something that is not known to be a Tensor, but has a graph or is cut from one."""
    row = TENSOR_METHODS.get(call.name)
    if row is None or call.receiver is None or callee_name(call) or objects.is_self(call.receiver):
        return None
    is_cut = call.name in ("detach", "item", "numpy", "tolist", "argmax", "argmin", "long", "size")
    return row if is_cut or graph(ref.at(call.receiver)).state is not State.UNKNOWN else None


def _operation(ref: Ref, call: Call, row: Operation) -> Graph:
    if row.result is Result.UNKNOWN:
        return _UNKNOWN
    if row.name.endswith("Tensor") and not row.dtype and len(call.args) == 1:
        # Given a tensor, a legacy constructor returns an alias of it.
        given = ref.at(call.args[0])
        return _computed(ref, [given]) if kinds.is_tensor(given) else Graph(State.NONE, ref)
    if not row.keeps_graph or row.is_factory or is_integer_cast(call):
        return Graph(State.NONE, ref)
    if call.name in ("as_tensor", "asarray") and call.args and not kinds.is_tensor(ref.at(call.args[0])):
        return _UNKNOWN if kinds.kind(ref.at(call.args[0])) is Kind.UNKNOWN else Graph(State.NONE, ref)
    own = [call.receiver] if call.receiver and not callee_name(call) else []
    if own and (call.name in spec.TAKE_ONLY_FORM or call.name in spec.RESHAPE):
        return _computed(ref, map(ref.at, own))
    given_by_name = [value for keyword, value in call.keywords.items() if keyword not in spec.SETTINGS]
    return _computed(ref, map(ref.at, [*own, *call.args, *given_by_name]))


def _library_result(ref: Ref, call: Call, name: str) -> Graph:
    if spec.passes_graph(name):
        return _computed(ref, map(ref.at, call.arguments))
    if name in ("list", "tuple", "dict", "collections.deque", "collections.defaultdict", "collections.OrderedDict"):
        return _highest(graph(entry.value) for entry in containers.entries(ref))
    return Graph(State.NONE, ref) if kinds.kind(ref) in _PLAIN or name == "range" else _UNKNOWN


def _is_model_call(ref: Ref) -> bool:
    module = called_module(ref)
    return module is not None and trainable.weights(module) >= Weights.LIKELY


def _is_float_result(ref: Ref) -> bool:
    """Its `forward` shows nothing that would take the graph off its result."""
    words = (*spec.SWITCH_WORDS, "detach", "argmax", "numpy")
    return not any(frame.function.mentions(word) for frame in calls.callees(ref) for word in words)


def _model_output(ref: Ref, call: Call) -> Graph:
    module = called_module(ref)
    assert module is not None
    held = trainable.weights(module)
    if held >= Weights.LIKELY:
        is_seen = all(callee_name(each) for each in objects.prototypes(module))
        return _recorded(ref, Graph(State.ATTACHED, ref, proven_if(is_seen and held is Weights.TRAINABLE)))
    found = _highest(graph(ref.at(each)) for each in call.arguments)
    is_transparent = held is Weights.NONE or (found.state >= State.LEAF and layers.called_layer(ref))
    return _recorded(ref, found if is_transparent else _UNKNOWN)


def _computed(ref: Ref, inputs: Iterable[Ref]) -> Graph:
    return _recorded(ref, _highest(map(graph, inputs)))


def _recorded(ref: Ref, found: Graph) -> Graph:
    if found.state is State.NONE:
        return found
    mode = grad_mode(ref).mode
    if mode is Mode.OFF:
        return Graph(State.NONE, ref)
    if found.state is State.UNKNOWN or mode is Mode.UNKNOWN:
        return _UNKNOWN
    return Graph(State.ATTACHED, ref, leaf=found.origin) if found.state is State.LEAF else found
