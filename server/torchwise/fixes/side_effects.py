"""What an edit must not lose: the calls in the text that it takes out, which may do more than give a value."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import takewhile

from torchwise.flow.ir.values import Call, Collection, Value
from torchwise.flow.resolve.names import callee_name, is_defined_in_project
from torchwise.spec.tables.operations import TENSOR_METHODS

_PLAIN_BUILTINS = frozenset(
    {"abs", "bool", "float", "getattr", "hasattr", "int", "isinstance", "len", "max", "min", "range", "round", "str"}
)


def effects_of(values: Iterable[Value]) -> tuple[str, ...]:
    whole = (each for value in values for each in (value, *_clauses(value)))
    return tuple(each.text for each in whole if isinstance(each, Call) and not _only_gives_a_value(each))


def _clauses(value: Value) -> Iterator[Value]:
    """What a comprehension loops over and tests, which is not among its children."""
    blocks = value.items[0].blocks() if isinstance(value, Collection) and value.items else iter(())
    for block in takewhile(lambda each: each is not value.block, blocks):
        if clause := getattr(block, "iterable", None) or getattr(block, "test", None):
            yield from (each for inner in clause.walk() for each in (inner, *_clauses(inner)))


def _only_gives_a_value(call: Call) -> bool:
    if call.name.endswith("_") or "out" in call.keywords or call.name in ("backward", "manual_seed"):
        return False
    if name := callee_name(call):
        return name in _PLAIN_BUILTINS or name.startswith(("torch.", "numpy.", "math."))
    return call.receiver is not None and call.name in TENSOR_METHODS and not is_defined_in_project(call.name)
