"""The edits for calls that have one obvious reading."""

from __future__ import annotations

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.ir.values import Attr, Call, Const, Name, Value
from torchwise.flow.tensors.python_types import inference, targets
from torchwise.flow.tensors.python_types.targets import Target
from torchwise.flow.tensors.python_types.typed import Typed
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import COMPOSE
from torchwise.spec.tables.signatures import Misfit, Want


def for_argument(call: Call, target: Target, argument: Value, typed: Typed, want: Want) -> Fix | None:
    if want is Want.TENSORS:
        return listed_arguments(call, target)
    if typed.name == table.ARRAY and want in (Want.TENSOR, Want.TENSOR_OR_NUMBER):
        function = spell("torch.from_numpy", call)
        return unsafe(
            "from-numpy", "Make a tensor of it", expressions.wrap_in_call(argument, function.text), function.changes
        )
    if target.name == table.SEQUENTIAL and typed.name in (table.LIST, table.TUPLE, table.GENERATOR):
        is_bare = argument.place.start == call.func.place.end or (
            typed.name == table.GENERATOR and argument is typed.origin.value
        )
        star = None if is_bare else expressions.insert_before(expressions.with_parentheses(argument), "*")
        return unsafe("spread", "Pass the layers one by one", star)
    if want is Want.PARAMETERS and typed.family == table.MODULE:
        return unsafe("parameters", "Pass its parameters", expressions.append(argument, ".parameters()"))
    return for_item(argument, typed, want)


def for_item(item: Value, typed: Typed, want: Want) -> Fix | None:
    return instantiate(item) if typed.name == table.CLASS and want in (Want.MODULE, Want.MODULES) else None


def instantiate(cls: Value) -> Fix | None:
    """Only for a class that needs no arguments."""
    constructor = targets.of_instance(inference.types(cls)) if isinstance(cls, Name | Attr) else None
    fits = constructor and any(not isinstance(each.bind(0, ()), Misfit) for each in constructor.signatures)
    return unsafe("instantiate", "Construct it", expressions.append(cls, "()")) if fits else None


def listed_arguments(call: Call, target: Target) -> Fix | None:
    """`torch.cat(a, b, dim=1)` to `torch.cat([a, b], dim=1)`."""
    first = [each.positional[0].want for each in target.signatures[:1] if each.positional]
    if first not in ([Want.TENSORS], [Want.MODULES]) and target.name != COMPOSE:
        return None
    items = call.args[:-1] if call.args and isinstance(call.args[-1], Const) else call.args
    kinds = {typed.family for each in items if (typed := inference.type_of(each))}
    if len(items) < 2 or not kinds.isdisjoint(table.BUILTINS) or table.ARRAY in kinds:
        return None
    opening, closing = expressions.with_parentheses(items[0]), expressions.with_parentheses(items[-1])
    return unsafe(
        "list", "Put them in a list", expressions.insert_before(opening, "["), expressions.insert_after(closing, "]")
    )
