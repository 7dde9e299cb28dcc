"""torch's own layers, and calls through `nn.Sequential`."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow import containers, objects, sources
from torchwise.flow.derived import call_of, element_of, part_of
from torchwise.flow.inquiry import Ref, as_ref, fact
from torchwise.flow.names import callee_name, is_defined_in_project, resolve
from torchwise.flow.values import Attr, Call, Collection, Element, Name, Op, Value
from torchwise.spec.operations import LAYERS, TENSOR_METHODS, Layer

SEQUENTIAL = "torch.nn.Sequential"


def layer_of(source: Ref) -> Layer | None:
    """The table's row for one of `objects`, if that constructs one of torch's layers."""
    return LAYERS.get(callee_name(source))


@fact(on_cycle=())
def called_objects(ref: Ref) -> Sequence[Ref]:
    """For `model(x)` or `self.fc(x)`, the `prototypes` of what is called. Empty for a known function or class."""
    call = ref.value
    if not isinstance(call, Call):
        return ()
    func = call.func
    if isinstance(func, Name | Attr) and resolve(func) is not None:
        return ()
    if isinstance(func, Attr) and not objects.is_self(func.base):
        if func.name == "forward":
            return objects.prototypes(ref.at(func.base))
        if func.name in TENSOR_METHODS or not is_defined_in_project(func.name):
            return ()
    return objects.prototypes(ref.at(func))


def called_layer(subject: Value | Ref) -> Layer | None:
    """The one kind of torch layer that a call runs, if it is certain."""
    found = {layer_of(each) for each in called_objects(subject)}
    return found.pop() if len(found) == 1 else None


def sequential_result(ref: Ref) -> Sequence[Ref]:
    """A Sequential's call, unrolled to a derived call of its last stage. Empty for other calls."""
    call = ref.value
    assert isinstance(call, Call)
    if len(call.args) != 1:
        return ()
    results = []
    for sequential in called_objects(ref):
        if callee_name(sequential) != SEQUENTIAL or not (chain := stages(sequential)):
            return ()
        result = ref.at(call.args[0])
        for stage in chain:
            result = call_of(stage, result, ref)
        results.append(result)
    return results


@fact(on_cycle=())
def stages(sequential: Ref) -> Sequence[Ref]:
    """The layers of a Sequential in order. One that may be absent or repeated stands once; the last is certain."""
    call = sequential.value
    assert isinstance(call, Call)
    if _is_extended(sequential):
        return ()
    found: list[Ref] = []
    for argument in call.args:
        if isinstance(argument, Element):
            found += _listed(sequential.at(argument.base)) or [sequential.at(argument)]
        elif callee_name(argument) == "collections.OrderedDict" and isinstance(argument, Call):
            pairs = _listed(sequential.at(argument.args[0])) if len(argument.args) == 1 else []
            if not pairs:
                return ()
            found += [part_of(pair, 1) for pair in pairs]
        else:
            found.append(sequential.at(argument))
    return found


def _listed(ref: Ref) -> list[Ref]:
    """The items of a list in order, if it is built in one function and its last item is always there."""
    found = sources.local_sources(as_ref(ref))
    if len(found) != 1:
        return []
    source, value = found[0], found[0].value
    if isinstance(value, Op) and value.operator == "+" and not value.in_place:
        first, second = (source.at(operand) for operand in value.operands)
        return (_listed(first) or [element_of(first)]) + (_listed(second) or [element_of(second)])
    if not isinstance(value, Collection) or value.form == "dict":
        return []
    entries = containers.entries(source)
    last = entries[-1].where if entries else None
    is_certain = last and last.function is value.function and set(last.guards()) <= set(value.guards())
    is_inserted = any(isinstance(entry.where, Call) and entry.where.name == "insert" for entry in entries)
    return [entry.value for entry in entries] if is_certain and not is_inserted else []


def _is_extended(sequential: Ref) -> bool:
    reads = getattr(sequential.value.parent, "reads", ())
    return any(
        isinstance(read.parent, Attr) and read.parent.name in ("add_module", "append", "extend") for read in reads
    )
