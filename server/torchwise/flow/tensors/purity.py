"""Expressions whose only effect is the tensor that they return, and the reasons to run one for nothing."""

from __future__ import annotations

import libcst as cst

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Binding, Call, Const, Entered, Loop, Op, Read, Return, Statement, Try, Value, With
from torchwise.flow.resolve import callers, calls, kinds, roles, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project
from torchwise.flow.tensors import copies
from torchwise.spec.kinds import Kind
from torchwise.spec.names import MODULE_CONVERSIONS
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS

#: The last names of the pure operations.
PURE_NAMES = frozenset({"numpy", *(name.rpartition(".")[2] for name, row in OPERATIONS.items() if row.is_pure)})

_ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "%", "**", "@", "&", "|", "~"})
_INERT = frozenset({"len", "int", "float", "min", "max", "round", "copy.deepcopy"})
_JOINS = frozenset({"cat", "concat", "stack", "hstack", "vstack", "pad_sequence"})
_CLOCKS = frozenset({"time", "perf_counter", "monotonic", "process_time", "default_timer", "now", "record"})
_MEASURES = ("profil", "timer", "timing", "timeit", "bench", "record_function", "flop", "warn", "capture", "graph")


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
    # Every array library's `squeeze` returns its result.
    is_unknown = receiver is not None and kinds.kind(receiver) is Kind.UNKNOWN
    return value.name == "squeeze" and is_unknown and not is_defined_in_project("squeeze") and _uses_torch(value)


def is_inert(value: Value) -> bool:
    """Evaluating it earlier, later or again changes nothing: it assigns no name, and calls only what merely builds."""
    found = (callee_name(each) for each in value.walk() if isinstance(each, Call))
    inner = (each for each in value.statement.values if isinstance(each, Binding | Return))
    acts = any(value.place.start <= each.place.start < value.place.end for each in inner)
    return not acts and all(name in _INERT or name.startswith(("torch.", "math.")) for name in found)


def input_of(value: Value) -> Read | None:
    """The place that a chain of operations starts from: `x` in `x.float().to(d)`, `torch.abs(x)` and `x * 2`."""
    inner: Value | None = value
    while isinstance(inner, Call | Op):
        if isinstance(inner, Op):
            inner = next((each for each in inner.operands if kinds.is_tensor(each)), None)
        elif callee_name(inner):
            row = kinds.operation(inner)
            inner = inner.argument(0, "input") if row and not (row.is_factory or inner.name in _JOINS) else None
        else:
            inner = inner.receiver if inner.name in TENSOR_METHODS else None
    return inner if isinstance(inner, Read) else None


def is_measured(value: Value) -> bool:
    """It runs to be timed, profiled or repeated as a warm-up."""
    statement, block = value.statement, value.block
    if _is_between_clocks(statement):
        return True
    if not all(isinstance(each.node, cst.Expr) for each in statement.siblings):
        return False
    if isinstance(block, Loop):
        return _only_repeats(block)
    if isinstance(block, With):
        names = [str(getattr(each, "name", "")).lower() for each in block.context.walk()]
        return any(word in name for name in names for word in _MEASURES)
    function = value.function
    return block is None and function.root is not function and not function.body.params


def may_probe(value: Value) -> bool:
    """It may run only to see whether it raises."""
    return is_tried(value) or roles.is_test(value.function)


def is_tried(value: Value) -> bool:
    """The program is ready for it to raise."""
    has_handler = any(isinstance(each, Try) and getattr(each.node, "handlers", ()) for each in value.blocks())
    return has_handler or roles.expects_failure(value)


def is_caught(value: Value, height: int = 3) -> bool:
    """A caller is ready for it to raise, so a program in which it does may still work."""
    sites = (frame.call for frame in callers.callers(value.function).frames if frame.call) if height else ()
    return any(is_tried(site) or is_caught(site, height - 1) for site in sites)


def is_displayed(whole: Value) -> bool:
    """A notebook shows the last expression of a cell, unless a semicolon follows it."""
    statement = whole.statement
    is_last = statement.parent is None and statement.unit.ends_cell and statement.function.is_module_level
    ends_line = isinstance(statement.line, cst.SimpleStatementLine) and statement.line.body[-1] is statement.node
    return is_last and ends_line and not isinstance(getattr(statement.node, "semicolon", None), cst.Semicolon)


def is_listed(whole: Value) -> bool:
    """It is one of several results that end a cell, as in notes that try operations out."""
    statement = whole.statement
    if statement.parent or not statement.function.is_module_level:
        return False
    for each in statement.siblings[statement.siblings.index(statement) :]:
        shown = next((value for value in each.values if value.is_discarded), None)
        if shown is None or (isinstance(shown, Call) and shown.name not in PURE_NAMES):
            return False
        if is_displayed(shown):
            return True
    return False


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


def _uses_torch(value: Value) -> bool:
    return bool(value.function.module.mentioning("torch"))


def _only_repeats(loop: Loop) -> bool:
    target = loop.element.parent if loop.element else None
    return loop.iterable is not None and callee_name(loop.iterable) == "range" and not getattr(target, "reads", True)


def _is_between_clocks(statement: Statement) -> bool:
    position = statement.siblings.index(statement)
    before, after = statement.siblings[:position][::-1], statement.siblings[position + 1 :]
    return _meets_clock(before) and _meets_clock(after)


def _meets_clock(neighbours: list[Statement]) -> bool:
    """A clock is read before anything but other bare operations."""
    for statement in neighbours:
        names = {each.name for each in statement.values if isinstance(each, Call)}
        if names & _CLOCKS:
            return True
        if not (isinstance(statement.node, cst.Expr) and (names <= PURE_NAMES or "synchronize" in names)):
            return False
    return False
