"""Expressions whose only effect is the tensor that they return, and code that is ready for one to fail."""

from __future__ import annotations

import libcst as cst

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.interpreter.statements import is_unconditional
from torchwise.flow.ir.values import Binding, Call, Const, Entered, Loop, Op, Read, Return, Statement, Try, Value
from torchwise.flow.resolve import callers, calls, constants, kinds, layers, roles, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project
from torchwise.flow.tensors import copies
from torchwise.spec.kinds import Kind
from torchwise.spec.names import MODULE_CONVERSIONS
from torchwise.spec.pytorch.shapes import CONVERSIONS
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS

#: The last names of the pure operations.
PURE_NAMES = frozenset({"numpy", *(name.rpartition(".")[2] for name, row in OPERATIONS.items() if row.is_pure)})

_ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "~"})
_INERT = frozenset({"len", "int", "float", "min", "max", "round", "copy.deepcopy"})
_JOINS = frozenset({"cat", "concat", "stack", "hstack", "vstack", "pad_sequence"})
#: No tensor operation raises these.
_UNRELATED_ERRORS = frozenset({"KeyboardInterrupt", "SystemExit", "StopIteration", "FileNotFoundError", "OSError"})


def is_pure(value: Value) -> bool:
    if isinstance(value, Op):
        return value.operator in _ARITHMETIC and not value.in_place and kinds.is_tensor(value)
    if not isinstance(value, Call) or value.name not in PURE_NAMES or _may_write(value):
        return False
    receiver = None if callee_name(value) else value.receiver
    if receiver and value.name in MODULE_CONVERSIONS:
        is_query = value.name == "type" and not value.arguments
        return not is_query and not _moves_nowhere(value) and copies.converts_a_copy(Ref(receiver))
    if row := kinds.operation(value):
        return (row.is_pure or value.name == "numpy") and not calls.callees(value)
    if receiver is None or kinds.kind(receiver) is not Kind.UNKNOWN or is_defined_in_project(value.name):
        return False
    if value.name in CONVERSIONS:
        return copies.converts_a_copy(Ref(receiver))
    # Every array library's `squeeze` returns its result.
    return value.name == "squeeze" and bool(value.function.module.mentioning("torch"))


def is_inert(value: Value) -> bool:
    """Evaluating it earlier, later or again changes nothing: it assigns no name, and calls only what merely builds."""
    found = (callee_name(each) for each in value.walk() if isinstance(each, Call))
    inner = (each for each in value.statement.values if isinstance(each, Binding | Return))
    acts = any(value.place.start <= each.place.start < value.place.end for each in inner)
    return not acts and all(name in _INERT or name.startswith(("torch.", "math.")) for name in found)


def input_of(value: Value) -> Read | None:
    """The place that a chain of operations starts from: `x` in `x.float().to(d)`, `torch.abs(x)` and `x * 2`."""
    steps = steps_of(value)
    start = _operand(steps[-1]) if steps else value
    return start if isinstance(start, Read) else None


def steps_of(value: Value | None) -> list[Call | Op]:
    """The operations of such a chain, the last one first."""
    found: list[Call | Op] = []
    while isinstance(value, Call | Op):
        found.append(value)
        value = _operand(value)
    return found


def layer_input(call: Value) -> Read | None:
    """`x` in `layer(x)`, for one of torch's layers that leaves it as it is."""
    first = call.argument(0) if isinstance(call, Call) else None
    layer = layers.called_layer(call) if isinstance(first, Read) else None
    if layer is None or not isinstance(first, Read):
        return None
    makers = (each.value for each in layers.called_objects(call))
    may_write = not layer.has_weights and any(isinstance(each, Call) and _may_be_in_place(each) for each in makers)
    return None if may_write else first


def only_repeats(loop: Loop) -> bool:
    """It counts its turns, and reads no counter."""
    target = loop.element.parent if loop.element else None
    return loop.iterable is not None and callee_name(loop.iterable) == "range" and not getattr(target, "reads", True)


def is_tried(value: Value) -> bool:
    """The program is ready for it to raise."""
    caught = (roles.caught_names(each) for each in value.blocks() if isinstance(each, Try))
    return any(each - _UNRELATED_ERRORS for each in caught) or roles.expects_failure(value)


def is_caught(value: Value) -> bool:
    """A caller is ready for it to raise, so a program in which it does may still work."""
    return _is_called_in_try(value.function)


@remembered(on_cycle=False)
def _is_called_in_try(function: Function) -> bool:
    return any(each.call and (is_tried(each.call) or is_caught(each.call)) for each in callers.callers(function).frames)


def _operand(step: Call | Op) -> Value | None:
    if isinstance(step, Op):
        return next(filter(kinds.is_tensor, step.operands), None)
    if not callee_name(step):
        return step.receiver if step.name in TENSOR_METHODS else None
    row = kinds.operation(step)
    return step.argument(0, "input") if row and not (row.is_factory or step.name in _JOINS) else None


def stands_in_cell(statement: Statement) -> bool:
    """No function, loop or branch lies around it."""
    outer = statement.parent
    return statement.function.is_module_level and (not outer or (not outer.parent and is_unconditional(outer.node)))


def is_displayed(whole: Value) -> bool:
    """A notebook shows the last expression of a cell, unless a semicolon follows it."""
    statement = whole.statement
    is_last = stands_in_cell(statement) and statement.unit.ends_cell
    is_last &= statement.parent is None or statement is statement.siblings[-1]
    ends_line = isinstance(statement.line, cst.SimpleStatementLine) and statement.line.body[-1] is statement.node
    return is_last and ends_line and not isinstance(getattr(statement.node, "semicolon", None), cst.Semicolon)


def _may_write(call: Call) -> bool:
    for keyword in ("out", "inplace", "max_norm", "**"):
        setting = call.keywords.get(keyword)
        if setting and not (isinstance(setting, Const) and not setting.value):
            return keyword != "**" or call.name not in MODULE_CONVERSIONS
    is_activation = (
        "elu" in call.name or "dropout" in call.name or call.name.startswith(("hard", "thres", "silu", "mish"))
    )
    has_flag = any(not isinstance(each, Const) or each.value is True for each in call.args[1:][-1:])
    return is_activation and has_flag and not ("dropout" in call.name and len(call.args) < 4)


def _moves_nowhere(call: Call) -> bool:
    """`x.to(None)` is `x`, and `with torch.cuda.device(0) as d` binds None."""
    device = call.argument(0, "device") if call.name == "to" and len(call.arguments) == 1 else None
    origins = [each.value for each in sources.sources(device)] if device else []
    return bool(origins) and all(
        (isinstance(each, Const) and each.value is None)
        or (isinstance(each, Entered) and callee_name(each.context) == "torch.cuda.device")
        for each in origins
    )


def _may_be_in_place(maker: Call) -> bool:
    """For the construction of an activation or a dropout, whose last option is `inplace`."""
    options = [each for key, each in maker.keywords.items() if key in ("inplace", "**")]
    flags = [each for each in maker.args if kinds.kind(each) is not Kind.NUMBER or each.text == "True"]
    return any(constants.truth(each) is not False for each in (*options, *flags))
