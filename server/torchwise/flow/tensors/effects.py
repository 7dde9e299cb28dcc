"""What running a stretch of code may change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import libcst as cst

from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Definition,
    Element,
    Item,
    Loop,
    Op,
    Part,
    Store,
    Unparsed,
    Value,
)
from torchwise.flow.resolve import calls, classes, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.spec.kinds import Kind
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS, Result

_QUERIES = frozenset(
    {"abs", "bool", "float", "format", "int", "isinstance", "len", "repr", "round", "str", "max", "min", "sum"}
    | {"enumerate", "range", "reversed", "zip", "torch.device", "torch.cuda.is_available", "torch.cuda.current_device"}
)
_PLAIN = frozenset({Kind.NUMBER, Kind.STRING, Kind.CONTAINER})


def only_reads(values: Iterable[Value]) -> bool:
    """Running them earlier, or not at all, changes nothing else."""
    return not any(
        isinstance(each, Definition) or _hands_over(Ref(each)) or (isinstance(each, Call) and not _is_query(Ref(each)))
        for each in values
    )


def stays_unchanged(tensor: Value, loop: Loop) -> Certainty:
    """How sure it is that a loop leaves a tensor's elements alone. `UNKNOWN` if we see a write that may reach them."""
    steps = _with_helpers(loop.contents())
    written = [target for step in steps for target in _written(step)]
    if written and not _storages([Ref(tensor)]).isdisjoint(_storages(written)):
        return Certainty.UNKNOWN
    return proven_if(not written and not any(map(_runs_other_code, steps)))


def is_at_hand(iterable: Ref) -> bool:
    """Stepping through it runs no code."""
    value = iterable.value
    if isinstance(value, Call) and callee_name(value) in ("enumerate", "range", "reversed", "zip"):
        return value.name == "range" or all(is_at_hand(iterable.at(each)) for each in value.args)
    return kinds.kinds(iterable) <= {Kind.TENSOR, Kind.ARRAY, Kind.STRING, Kind.NUMBER} or all(
        isinstance(each.value, Collection) and each.value.form != "generator" for each in sources.sources(iterable)
    )


def _is_query(call: Ref) -> bool:
    assert isinstance(call.value, Call)
    if row := kinds.operation(call):
        return (purity.is_pure(call.value) or row.result is Result.PYTHON) and not row.is_random
    name = callee_name(call)
    return (name in _QUERIES or name.startswith("math.")) and "key" not in call.value.keywords


def _hands_over(step: Ref) -> bool:
    """It runs other code without a call: a property, a generator, or whatever runs while it is suspended."""
    value = step.value
    if isinstance(value, Attr):
        return any(classes.method(classes.lineage(cls), value.name) for cls in objects.classes_of(step.at(value.base)))
    if isinstance(value, Loop) and value.iterable:
        return not is_at_hand(step.at(value.iterable))
    return isinstance(value, Unparsed) or isinstance(value.node, cst.Await) or getattr(value, "is_yield", False)


def _runs_other_code(step: Ref) -> bool:
    value = step.value
    if not isinstance(value, Call):
        return _hands_over(step)
    is_plain_method = value.receiver is not None and _is_plain(step.at(value.receiver))
    return not (is_plain_method or callee_name(value) == "print" or _is_query(step))


def _is_plain(ref: Ref) -> bool:
    return kinds.kinds(ref) <= _PLAIN


def _with_helpers(values: Iterable[Value]) -> list[Ref]:
    """They, and the values of the functions that they call. Each call in the text is entered once."""
    found, entered = list(map(Ref, values)), set[Value]()
    for step in found:
        if isinstance(step.value, Call) and step.value not in entered:
            entered.add(step.value)
            found += (Ref(each, frame) for frame in calls.callees(step) for each in frame.function.body.values)
    return found


def _written(step: Ref) -> Iterator[Ref]:
    """What a step changes in place, unless that is known to be no tensor."""
    value = step.value
    target: Value | None = None
    if isinstance(value, Store) and (isinstance(value.target, Item) or value.target.name == "data"):
        target = value.target.base
    elif isinstance(value, Op) and value.in_place:
        target = value.operands[0]
    elif isinstance(value, Call):
        is_in_place = (value.name.endswith("_") and not value.name.endswith("__")) or "inplace" in value.keywords
        target = _operand(value) if is_in_place else value.keywords.get("out")
    if target and not _is_plain(step.at(target)):
        yield step.at(target)


def _operand(call: Call) -> Value | None:
    return call.argument(0) if callee_name(call) else call.receiver


def _storages(tensors: list[Ref]) -> set[Value]:
    """The expressions that made these tensors, and those that they may be views of."""
    pending, seen = list(tensors), set(tensors)
    for tensor in pending:
        for each in sources.sources(tensor):
            fresh = {each, each.at(_viewed(each.value) or each.value)} - seen
            seen |= fresh
            pending += sorted(fresh, key=lambda ref: ref.value.order)
    return {each.value for each in seen}


def _viewed(value: Value) -> Value | None:
    if isinstance(value, Item | Part | Element) or (isinstance(value, Attr) and value.name in ("data", "T")):
        return value.base
    if not isinstance(value, Call):
        return None
    row = OPERATIONS.get(name) if (name := callee_name(value)) else TENSOR_METHODS.get(value.name)
    return _operand(value) if value.name == "numpy" or (row and row.result in (Result.VIEW, Result.IN_PLACE)) else None
