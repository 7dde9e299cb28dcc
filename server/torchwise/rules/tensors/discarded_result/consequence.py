"""Whether the program would do the same if it kept a result that it throws away."""

from __future__ import annotations

from torchwise.flow.autograd import graph
from torchwise.flow.control import conditions
from torchwise.flow.devices import rebinding
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import Call, Definition, Item, Name, Op, Part, Read, Value
from torchwise.flow.resolve import constants, kinds, layers, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.spec.pytorch.dtypes import MAKES_FLOATS
from torchwise.spec.pytorch.shapes import BARE_REDUCTIONS, CONVERSIONS, REDUCTIONS

_MOVES = frozenset({"to", "cuda", "cpu"})
_MAY_MOVE = _MOVES | {"type", "type_as", "numpy", "item", "tolist"}


def is_harmless(value: Value, subject: Read | None) -> bool:
    """`subject` is the tensor that the result was meant to replace, if there is one."""
    steps = purity.steps_of(value)
    name = getattr(value, "name", "")
    is_straight_script = value.function.is_module_level and value.block is None
    if subject is None or name in REDUCTIONS | BARE_REDUCTIONS:
        return is_straight_script  # left over from a session that showed it
    if name == "numpy" and rebinding.needs_old_value(subject, value):
        return True
    conversions = [each for each in steps if isinstance(each, Call) and each.name in CONVERSIONS]
    if conversions == steps:
        return all(_holds_already((Ref(subject), each)) or _is_done_again(subject, each) for each in conversions)
    return not _is_read_again(subject)


def _is_read_again(subject: Read) -> bool:
    if not isinstance(subject, Name) or rebinding.is_borrowed(Ref(subject)) or rebinding.next_read(subject):
        return True
    reads = (read for each in subject.definitions if each for read in uses.reads_of(Ref(each)))
    return any(read.value.function is not subject.function or read.value.order < subject.order for read in reads)


def _is_done_again(subject: Read, conversion: Call) -> bool:
    """Whatever reads the tensor later converts it first."""
    seen = {subject}
    later = rebinding.next_read(subject)
    while later and later not in seen:
        seen.add(later)
        again = later.parent.parent if later.parent else None
        if not (isinstance(again, Call) and again.receiver is later and _is_same(again, conversion)):
            return False
        if isinstance(again.parent, Definition) and again.parent.path == subject.path:
            return not conditions.extra_guards(again, conversion)
        later = rebinding.next_read(later)
    return any(each.parent and each.parent.parent and not each.parent.parent.is_discarded for each in seen - {subject})


@remembered(on_cycle=True)
def _holds_already(subject: tuple[Ref, Call]) -> bool:
    tensor, conversion = subject
    if conversion.name == "detach":
        return isinstance(tensor.value, Name) and graph.graph(tensor).state is graph.State.NONE
    made = sources.local_sources(tensor)
    return conversion.name == "clone" or (bool(made) and all(_gives(each, conversion) for each in made))


def _gives(source: Ref, conversion: Call) -> bool:
    """The tensor that it makes is as the conversion would leave it."""
    value = source.value
    if isinstance(value, Call) and _is_same(value, conversion):
        return True
    if conversion.name == "float":
        is_default = isinstance(value, Call) and "dtype" not in value.keywords and callee_name(value) in MAKES_FLOATS
        return is_default or bool((layer := layers.called_layer(source)) and (layer.has_weights or layer.is_loss))
    if conversion.name not in _MOVES:
        return False
    if isinstance(value, Call) and (device := value.keywords.get("device")):
        wanted = conversion.argument(0, "device")
        return wanted is not None and constants.is_same_expression(device, wanted)
    if (row := kinds.operation(source)) and row.is_factory and callee_name(value):
        return conversion.name == "cpu" and not row.name.endswith("_like")
    return any(_holds_already((source.at(each), conversion)) for each in _inputs_on_same_device(source))


def _inputs_on_same_device(source: Ref) -> list[Value]:
    value = source.value
    if isinstance(value, Op | Item | Part):
        return list(value.operands) if isinstance(value, Op) else [value.base]
    if not isinstance(value, Call) or value.name in _MAY_MOVE:
        return []
    if value.receiver and not callee_name(value) and kinds.operation(source):
        return [value.receiver]
    return list(value.args) if kinds.is_tensor(source) or kinds.is_module(source.at(value.func)) else []


def _is_same(first: Call, second: Call) -> bool:
    ours, theirs = first.argument(0, "device"), second.argument(0, "device")
    is_same_target = constants.is_same_expression(ours, theirs) if ours and theirs else ours is theirs
    is_plain = len(second.args) < 2 and "dtype" not in second.keywords
    return first.name == second.name and first.receiver is not None and is_same_target and is_plain
