"""Which processes of a distributed run take a branch: the first rank, the others, or both."""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import Any

from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Branch, Call, Choice, Collection, Const, Item, Name, Op, Param, Value
from torchwise.flow.resolve import constants, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name
from torchwise.spec import frameworks as spec
from torchwise.spec.libraries.torch_distributed import RANK_VARIABLES, START, WORLD_SIZE_VARIABLES


class Side(enum.Enum):
    """Tests are tried out for the two processes of one machine. The value is the rank."""

    FIRST = 0
    OTHERS = 1


_WORLD_SIZE = len(Side)
_RANK_WORDS = tuple(sorted(spec.RANK_NAMES | spec.MAIN_RANK_NAMES | spec.ONE_RANK_DECORATOR_NAMES | RANK_VARIABLES))
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "-": operator.sub,
    "is": operator.eq,
    "is not": operator.ne,
    "in": lambda item, options: item in options,
    "not in": lambda item, options: item not in options,
}
_RANK_LITERALS = frozenset({"-1", "0", "1", "2", "True", "False"})
#: What a test comes to if neither constants nor the rank decide it.
_OPEN: Any = object()


def has_ranks() -> bool:
    """Whether the project can tell its processes apart at all, by its words."""
    return _has_any(spec.PARALLEL_WORDS) and _has_any(_RANK_WORDS)


@remembered(on_cycle=False, in_any_run=True)
def _has_any(words: tuple[str, ...]) -> bool:
    return any(map(is_mentioned, words))


def takes(guard: Ref, side: Side) -> bool | None:
    branch = guard.value
    assert isinstance(branch, Branch)
    found = _value((guard.at(branch.test), side))
    return None if found is _OPEN else bool(found) is branch.taken


def only_side(guard: Ref) -> Side | None:
    """The side that may take a branch, if the other never does."""
    assert isinstance(guard.value, Branch)
    if not _may_part_ranks(guard.value.test):
        return None
    able = [side for side in Side if takes(guard, side) is not False]
    return able[0] if len(able) == 1 else None


def _may_part_ranks(test: Value) -> bool:
    """By its form alone, which spares most tests a search for their values."""
    if isinstance(test, Choice):
        return any(map(_may_part_ranks, test.options))
    if isinstance(test, Op):
        if test.operator == "not":
            return _may_part_ranks(test.operands[0])
        literals = (each.value for each in test.operands if isinstance(each, Const))
        return test.operator == "%" or (test.operator in _OPERATORS and _RANK_LITERALS.issuperset(map(str, literals)))
    return not (isinstance(test, Call) and callee_name(test) in ("isinstance", "hasattr", "len", "any", "all"))


def is_rank(ref: Ref) -> bool:
    return all(_value((ref, side)) == side.value for side in Side) and not isinstance(_value((ref, Side.FIRST)), bool)


@remembered(on_cycle=_OPEN)
def _value(question: tuple[Ref, Side]) -> Any:
    ref, side = question
    value = ref.value
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Op):
        return _operated(ref, value, side)
    if isinstance(value, Choice) and value.test is None:
        options = [_value((ref.at(each), side)) for each in value.options]
        decisive = value.operator == "or"
        is_decided = any(each is not _OPEN and bool(each) is decisive for each in options)
        return decisive if is_decided else _OPEN if _OPEN in options else not decisive
    if isinstance(value, Collection):
        items = [_value((ref.at(each), side)) for each in value.items]
        return tuple(items) if value.is_exact and _OPEN not in items else _OPEN
    made = [each for each in _origins(ref) if each != ref]
    computed = [_value((each, side)) for each in made if not isinstance(each.value, Const)]
    # A constant beside a rank is the fallback for a single process.
    if known := [each for each in computed if each is not _OPEN]:
        return _agreed(known if _name_of(value) in spec.RANK_NAMES else computed)
    if (literal := constants.constant(ref)) and not _is_placeholder(ref, literal):
        return literal.value
    return _told(ref, side)


def _origins(ref: Ref) -> Iterable[Ref]:
    """Callers are searched only in a file that speaks of ranks."""
    module = ref.value.function.module
    return sources.sources(ref) if any(map(module.mentioning, spec.PARALLEL_WORDS)) else sources.local_sources(ref)


def _is_placeholder(ref: Ref, literal: Const) -> bool:
    """A default, such as `rank: int = 0` in a class of settings, that code elsewhere fills in."""
    return isinstance(ref.value, Attr) and literal.function is not ref.value.function


def _agreed(values: list[Any]) -> Any:
    return values[0] if all(each is not _OPEN and each == values[0] for each in values) else _OPEN


def _operated(ref: Ref, op: Op, side: Side) -> Any:
    if op.operator == "%" and is_rank(ref.at(op.operands[0])):
        return side.value  # by the number of GPUs in a machine
    if op.in_place or (op.operator != "not" and op.operator not in _OPERATORS):
        return _OPEN
    known = takewhile(lambda each: each is not _OPEN, (_value((ref.at(each), side)) for each in op.operands))
    if len(operands := list(known)) < len(op.operands):
        return _OPEN
    if op.operator == "not":
        return not operands[0]
    if op.operator == "-" and len(operands) == 1:
        operands.insert(0, 0)
    try:
        return _OPERATORS[op.operator](*operands)
    except TypeError:
        return _OPEN


def _told(ref: Ref, side: Side) -> Any:
    """What a library, the environment or a setting says, as far as its name or its use tells."""
    value = ref.value
    if isinstance(value, Call) and callee_name(value) in ("int", "bool") and len(value.args) == 1:
        inner = _value((ref.at(value.args[0]), side))
        return int(inner) if isinstance(inner, str) and inner.isdecimal() else inner
    if variable := _environment_variable(value):
        return (
            str(side.value)
            if variable in RANK_VARIABLES
            else str(_WORLD_SIZE)
            if variable in WORLD_SIZE_VARIABLES
            else _OPEN
        )
    if isinstance(value, Call) and value.arguments:
        return _OPEN  # the rank within a group
    name = _name_of(value)
    if name in spec.RANK_NAMES or _starts_group(ref):
        return side.value
    if name in spec.MAIN_RANK_NAMES:
        return side is Side.FIRST
    return _WORLD_SIZE if name in spec.WORLD_SIZE_NAMES else True if name in spec.DISTRIBUTED_NAMES else _OPEN


def _name_of(value: Value) -> str:
    if isinstance(value, Item):
        return str(value.index.value) if isinstance(value.index, Const) else ""
    return value.name.lower().lstrip("_") if isinstance(value, Name | Attr | Param | Call) else ""


def _environment_variable(value: Value) -> object:
    if isinstance(value, Call) and callee_name(value) in ("os.getenv", "os.environ.get"):
        return getattr(value.argument(0, "key"), "value", None)
    is_lookup = isinstance(value, Item) and qualified_name(value.base) == "os.environ"
    return getattr(value.index, "value", None) if is_lookup and isinstance(value, Item) else None


@fact(on_cycle=False)
def _starts_group(ref: Ref) -> bool:
    """Its function passes it on as the rank that joins the process group."""
    function = ref.value.function
    if not (isinstance(ref.value, Param) and function.mentions(START.rpartition(".")[2])):
        return False
    given = (call.argument(4, "rank") for call in function.body.calls if callee_name(call) == START)
    return any(ref in sources.local_sources(ref.at(each)) for each in given if each)
