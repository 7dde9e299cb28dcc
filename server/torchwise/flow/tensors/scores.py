"""Whether a tensor holds logits, probabilities or log-probabilities."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchwise.flow.control import conditions
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.derived import call_of, element_of
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Item, Name, Op, Return, Store, Value
from torchwise.flow.resolve import activations, attributes, calls, classes, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.kinds import Kind
from torchwise.spec.names import returns_one_tensor
from torchwise.spec.pytorch.losses import HEADS, KEEP_SCALE, OPERATION_PACKAGES, SCALES, Scale, is_linear_graph_layer
from torchwise.spec.tables.operations import TENSOR_METHODS

_OFFSET = 1e-3


class Score(NamedTuple):
    scale: Scale
    #: The call that gave the values this scale. For a stage of a Sequential it is a derived one.
    step: Ref
    #: What the text shows of it: the construction of a layer, or else the call itself.
    origin: Ref
    #: The last name of that layer, function or method.
    name: str


class Applied(NamedTuple):
    """A call of a library's layer, function or Tensor method."""

    name: str
    origin: Ref
    input: Ref | None


def scale(subject: Value | Ref) -> Scale | None:
    """The one scale that a value has on every path."""
    found = {each.scale for each in scores(subject) or ()}
    return found.pop() if len(found) == 1 else None


@fact(on_cycle=())
def scores(ref: Ref) -> Sequence[Score] | None:
    """One for each way in which the value is made. None if any of them is unknown."""
    if isinstance(ref.value, Definition) and _is_changed_in_place(ref.value):
        return None
    return _joined(_made(each) if each == ref else scores(each) for each in sources.upstream(ref))


def scores_at(ref: Ref, place: Ref) -> Sequence[Score] | None:
    """Like `scores`, without the alternatives that the conditions at a place rule out."""
    found = scores(ref)
    if (found and len({each.scale for each in found}) == 1) or not conditions.literals_at(place):
        return found
    queue, ends = [ref], []
    for each in queue:
        if isinstance(each.value, Definition) and _is_changed_in_place(each.value):
            return None
        for option in sources.upstream(each):
            if option == each:
                ends.append(each)
            elif option not in queue and not _is_ruled_out(option, place):
                queue.append(option)
    return _joined(map(_made, ends))


def _is_ruled_out(option: Ref, place: Ref) -> bool:
    """An assignment may date from a turn in which a setting had another value. What a call returns is fresh."""
    is_returned = isinstance(option.value.parent, Return)
    return conditions.exclude_each_other(option, place) if is_returned else conditions.never_runs(option, place)


def scores_by_model(output: Ref) -> list[tuple[Class | None, Sequence[Score]]]:
    """For the output of a model that may be of several classes, the scores of each class by itself."""
    while isinstance(read := output.value, Name) and len(read.definitions) == 1 and read.definitions[0]:
        output = output.at(read.definitions[0].value)
    frames = [frame for frame in calls.callees(output) if frame.function.name == "forward"]
    if len({frame.function for frame in frames}) < 2:
        return []
    return [(frame.function.owner, _joined(map(scores, calls.returned(frame))) or ()) for frame in frames]


@fact(on_cycle=())
def applied(ref: Ref) -> Sequence[Applied]:
    """What a call may apply. Empty unless all of that is known."""
    call = ref.value
    if not isinstance(call, Call):
        return ()
    first = call.argument(0, "input")
    argument = ref.at(first) if first else None
    if name := callee_name(call):
        return [Applied(_last(name), ref, argument)] if name.startswith(OPERATION_PACKAGES) else ()
    if call.receiver and call.name in TENSOR_METHODS and not _may_be_layer(ref, call):
        return [Applied(call.name, ref, ref.at(call.receiver))]
    called = layers.called_objects(ref)
    names = [callee_name(each) or qualified_name(each) for each in called]
    if not all(name.startswith("torch.") for name in names):
        return ()
    return [Applied(_last(name), each, argument) for name, each in zip(names, called, strict=True)]


def _last(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _may_be_layer(ref: Ref, call: Call) -> bool:
    """`self.softmax(x)` is no method of a Tensor."""
    assert call.receiver
    return objects.is_self(call.receiver) or bool(call.name in SCALES and objects.classes_of(ref.at(call.receiver)))


def _joined(options: Iterable[Sequence[Score] | None]) -> Sequence[Score] | None:
    found: list[Score] = []
    for each in options:
        if each is None:
            return None
        found += each
    return list(dict.fromkeys(found))


def _is_changed_in_place(definition: Definition) -> bool:
    for read in definition.reads:
        use = read.parent
        if (
            isinstance(use, Attr)
            and use.name.endswith("_")
            and isinstance(use.parent, Call)
            and use.parent.is_discarded
        ):
            return use.name not in ("squeeze_", "unsqueeze_", "requires_grad_")
        if isinstance(use, Item) and use.base is read and (isinstance(use.parent, Store) and use.parent.target is use):
            return True
    return False


def _made(ref: Ref) -> Sequence[Score] | None:
    value = ref.value
    if isinstance(value, Const) and value.value is None:
        return ()
    if isinstance(value, Item) and not isinstance(getattr(value.index, "value", None), str):
        return scores(ref.at(value.base))
    if isinstance(value, Attr) and value.name in ("T", "data"):
        return scores(ref.at(value.base))
    if isinstance(value, Op):
        return _operator(ref, value)
    if not isinstance(value, Call):
        return None
    if callee_name(value) == "torch.nn.parallel.data_parallel" and len(value.args) > 1:
        return scores(call_of(ref.at(value.args[0]), ref.at(value.args[1]), ref))
    if found := applied(ref):
        return _joined(_result(ref, each) for each in found)
    return _joined(_classifier(ref, each) for each in layers.called_objects(ref)) or None


def _result(ref: Ref, step: Applied) -> Sequence[Score] | None:
    if step.name in SCALES:
        return [Score(SCALES[step.name], ref, step.origin, step.name)]
    if step.input is None:
        return None
    if step.name in KEEP_SCALE:
        return scores(step.input)
    if step.name in ("cat", "stack", "concat"):
        return scores(element_of(step.input))
    before = scale(step.input) if step.name in ("log", "exp", "clamp", "clip") else None
    if before is Scale.PROBABILITIES and step.name != "exp":
        return [Score(Scale.LOG_PROBABILITIES, ref, ref, step.name)] if step.name == "log" else scores(step.input)
    if before is Scale.LOG_PROBABILITIES and step.name == "exp":
        return [Score(Scale.PROBABILITIES, ref, ref, step.name)]
    return None


def _operator(ref: Ref, op: Op) -> Sequence[Score] | None:
    if op.operator not in ("+", "*", "/") or len(op.operands) != 2:
        return None
    first, second = map(ref.at, op.operands)
    if op.operator != "+":
        return scores(first) if scale(first) is Scale.LOGITS and kinds.kind(second) is Kind.NUMBER else None
    offset = second.value.value if isinstance(second.value, Const) else None
    if isinstance(offset, float) and abs(offset) <= _OFFSET:
        return scores(first)
    pairs = ((second, first), (first, second))
    return next((scores(one) for one, other in pairs if scale(one) is Scale.LOGITS and not _may_normalise(other)), None)


def _may_normalise(term: Ref) -> bool:
    parts = (part for each in sources.local_sources(term) for part in each.value.walk())
    return any(isinstance(part, Call) and part.name in ("log", "logsumexp") for part in parts)


def _classifier(ref: Ref, model: Ref) -> Sequence[Score] | None:
    """The output of a library's model is that of its head, which the program may have replaced."""
    call = ref.value
    assert isinstance(call, Call)
    if not call.args:
        return None
    if cls := objects.class_of(model):
        inherited = [base for base in classes.library_bases(cls) if _last(base) in SCALES and base.startswith("torch.")]
        is_plain = inherited and not calls.callees(ref)
        return [Score(SCALES[_last(inherited[0])], ref, model, _last(inherited[0]))] if is_plain else None
    if is_linear_graph_layer(callee_name(model)):
        return [Score(Scale.LOGITS, ref, model, _last(callee_name(model)))]
    if not returns_one_tensor(callee_name(model)):
        return None
    heads = [store for name in HEADS for store in attributes.outside_stores(model, name)]
    touched = (use.consumer for use in activations.module_uses(model).uses)
    for read in (each for each in touched if isinstance(each, Attr) and each.name in HEADS):
        is_inspected = isinstance(read.parent, Attr) and read.parent.name in ("in_features", "parameters")
        if not is_inspected and all(read.parent is not head.value for head in heads):
            return None
    if not heads:
        return [Score(Scale.LOGITS, ref, model, call.name)]
    return _joined(scores(call_of(head, ref.at(call.args[0]), ref)) for head in heads)
