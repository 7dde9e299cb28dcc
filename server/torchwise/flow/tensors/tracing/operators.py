"""Python's operators and truth, on abstract values."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.values import Op, Value
from torchwise.flow.tensors.tracing import applying, iterating, scalars
from torchwise.flow.tensors.tracing.joining import is_integer, is_number, join_all
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Bound,
    Closure,
    Doubtful,
    Instance,
    Key,
    Library,
    Listing,
    Table,
)
from torchwise.spec.shapes.abstract import Dtype, Many, Meaning, Ranked, Some, Tensor, Unknown
from torchwise.spec.shapes.catalogue import LAYERS
from torchwise.spec.shapes.elementwise import need_in_place
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.losses import need_pairs
from torchwise.spec.shapes.sizes import Formula, always_differ, fresh, quotient, symbols
from torchwise.spec.topics import Topic, suggests

#: Each with torch's function for it.
_ARITHMETIC: dict[str, tuple[Callable[[Any, Any], Any], str]] = {
    "+": (operator.add, "add"),
    "-": (operator.sub, "sub"),
    "*": (operator.mul, "mul"),
    "/": (operator.truediv, "div"),
    "//": (operator.floordiv, "floor_divide"),
    "%": (operator.mod, "remainder"),
    "**": (operator.pow, "pow"),
    "@": (operator.matmul, "matmul"),
    "&": (operator.and_, "bitwise_and"),
    "|": (operator.or_, "bitwise_or"),
    "^": (operator.xor, "bitwise_xor"),
    ">>": (operator.rshift, "bitwise_or"),
}
_COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_LARGEST_NUMBER, _LONGEST = 1 << 62, 256


def truth(m: Machine, value: Any) -> bool | None:
    if value is None or isinstance(value, int | float | str | tuple | range):
        return bool(value)
    if isinstance(value, Listing):
        return truth(m, m.get(value, Key.ITEMS))
    if isinstance(value, Table):
        return truth(m, None if (entries := m.entries(value)) == {} else Unknown() if entries is None else True)
    if isinstance(value, Instance):
        return truth(m, m.get(value, Key.ITEMS, True)) if value.is_module else None
    return True if isinstance(value, Closure | Bound | Class) else None


def operate(m: Machine, op: Op, operands: list[Any]) -> Any:
    symbol, first = op.operator, operands[0]
    if len(operands) == 1:
        return _unary(m, op, first)
    if len(operands) > 2:
        return Doubtful()
    second = operands[1]
    if symbol in ("is", "is not", "in", "not in"):
        verdict = _is_same(first, second) if symbol.startswith("is") else _is_among(m, first, second)
        return verdict is ("not" not in symbol) if isinstance(verdict, bool) else verdict
    if symbol in _COMPARISONS:
        return _comparison(m, op, first, second)
    if symbol not in _ARITHMETIC:
        return Unknown()
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return _on_tensors(m, op, first, second)
    if isinstance(first, Listing | tuple | Many) or isinstance(second, Listing | tuple):
        return _on_sequences(m, op, first, second)
    return arithmetic(symbol, first, second)


def arithmetic(symbol: str, first: Any, second: Any) -> Any:
    compute = _ARITHMETIC[symbol][0]
    if isinstance(first, int | float) and isinstance(second, int | float):
        with suppress(ArithmeticError, TypeError, ValueError):
            if symbol != "**" or abs(second) < 64:
                found = compute(first, second)
                return found if isinstance(found, int | float) and abs(found) < _LARGEST_NUMBER else Some.NUMBER
        return Some.NUMBER
    if isinstance(first, str) or first is Some.TEXT:
        return _text(symbol, first, second)
    sizes = [each.size if isinstance(each, Unknown) else each for each in (first, second)]
    is_unknown = isinstance(first, Unknown) or isinstance(second, Unknown)
    if all(map(is_integer, sizes)) and symbol in ("+", "-", "*", "//") and (symbol != "//" or second != 0):
        return Unknown(size=compute(*sizes)) if is_unknown else compute(*sizes)
    if is_integer(first) and is_integer(second) and symbol == "%":
        return 0 if quotient(first, second) is not None else fresh()
    return Some.NUMBER if is_number(first) and is_number(second) else Unknown()


def _text(symbol: str, first: object, second: object) -> object:
    """Enough for the names that layers are registered under."""
    if not (isinstance(first, str) and isinstance(second, str | int) and len(first) < _LONGEST):
        return Some.TEXT
    if symbol == "%" and first.count("%") == 1 and first.endswith(("%d", "%s")):
        return f"{first[:-2]}{second}"
    return first + second if symbol == "+" and isinstance(second, str) else Some.TEXT


def _unary(m: Machine, op: Op, operand: Any) -> Any:
    if op.operator == "not":
        scalars.as_truth(m, operand, op.operands[0])
        verdict = truth(m, operand)
        return (
            (Doubtful() if isinstance(operand, Doubtful | Formula) else Unknown()) if verdict is None else not verdict
        )
    if isinstance(operand, Tensor):
        return applying.operation(
            m, "torch.bitwise_not" if op.operator == "~" else "torch.neg", Arguments([operand]), op
        )
    if op.operator == "~":
        return Unknown(meaning=operand.meaning.opposite if isinstance(operand, Unknown) and operand.meaning else None)
    return arithmetic(op.operator, 0, operand)


def _on_tensors(m: Machine, op: Op, first: Any, second: Any) -> Any:
    if not all(isinstance(each, Tensor | Unknown | bool) or is_number(each) for each in (first, second)):
        _check_sequence(m, op, first, second)
        return Unknown()
    if op.operator == "-" and _is_error_term(op):
        _check_pairs(m, op, first, second)
    result = applying.operation(m, f"torch.{_ARITHMETIC[op.operator][1]}", Arguments([first, second]), op)
    if not isinstance(result, Tensor):
        return result
    if isinstance(first, Tensor) and first.top is not None and op.operator in "+-" and is_integer(second):
        result.top = first.top + (second if op.operator == "+" else -second)
    elif op.operator == "-" and first == 1 and isinstance(second, Tensor) and second.meaning:
        result.meaning = second.meaning.opposite
    if op.in_place and isinstance(first, Tensor):
        if op.operator != "@" and not getattr(second, "is_array", False):
            applying.check(m, op, need_in_place, first, result)
        first.top = first.meaning = None
        result.dtype = first.dtype
    return result


def _check_pairs(m: Machine, op: Op, first: Any, second: Any) -> None:
    try:
        if all(isinstance(each, Tensor) and not each.is_array for each in (first, second)):
            need_pairs(first, second)
    except MisfitError as misfit:
        m.report(misfit, op, None, op.operands[misfit.culprit is second])


def _is_winner(x: Any) -> bool:
    """A column of predicted classes. Other columns are compared with a row on purpose, for a mask of pairs."""
    return isinstance(x, Tensor) and x.rank == 2 and getattr(x.origin, "name", "") in ("topk", "max", "argmax")


def _check_sequence(m: Machine, op: Op, first: Any, second: Any) -> None:
    """A list may be extended by a tensor, and repeated as often as one integer says."""
    x, other = (first, second) if isinstance(first, Tensor) else (second, first)
    if isinstance(other, Instance) and other.is_module and other.base in LAYERS and not other.cls:
        m.report(
            MisfitError(Flaw.CALL, f"computes with a {other.name}, which is a layer and no tensor"), op, None, None
        )
    if x.is_array or not isinstance(other, Listing | tuple) or (op.in_place and other is first):
        return
    if op.operator == "*":
        scalars.as_index(m, x, op)
    else:
        text = f"combines a tensor with a {'list' if isinstance(other, Listing) else 'tuple'}"
        m.report(MisfitError(Flaw.CALL, text), op, None, None)


def _is_error_term(difference: Op) -> bool:
    """It is squared or made positive, and then averaged as a whole."""
    steps: list[Value] = []
    value: Value | None = difference.parent
    while value and len(steps) < 6:
        steps.append(value)
        value = value.parent
    names = [getattr(each, "name", None) or getattr(each, "operator", "") for each in steps]
    whole = (each for each in steps if getattr(each, "name", "") in ("mean", "sum") and hasattr(each, "keywords"))
    is_reduced = any(len(each.children()) <= 2 - (each.children()[0] in steps) for each in whole)
    is_pairwise = any(getattr(each, "name", "") in ("unsqueeze", "view") for each in difference.walk())
    return (
        is_reduced and names[0] in ("**", "pow", "square", "abs") and not is_pairwise and "None" not in difference.text
    )


def _on_sequences(m: Machine, op: Op, first: Any, second: Any) -> Any:
    first, second = (second, first) if op.operator == "*" and is_integer(first) else (first, second)
    if not isinstance(first, Listing | tuple | Many) or op.operator not in ("+", "*"):
        return Unknown()
    ours = m.get(first, Key.ITEMS) if isinstance(first, Listing) else first
    if op.operator == "+":
        found = iterating.chained(m, ours, iterating.items_of(m, second, op))
    elif isinstance(ours, tuple) and isinstance(second, int) and len(ours) * second <= _LONGEST:
        found = ours * second
    else:
        length = len(ours) * second if isinstance(ours, tuple) and is_integer(second) else None
        found = Many(ours.item if isinstance(ours, Many) else join_all(m, ours), length)
    if isinstance(first, Listing) and op.in_place:
        m.put(first, Key.ITEMS, found)
        return first
    return m.listing(found) if isinstance(first, Listing) else found


def _comparison(m: Machine, op: Op, first: Any, second: Any) -> Any:
    symbol = op.operator
    if {type(first), type(second)} == {Ranked, Tensor} and not any(
        getattr(each, "is_array", False) for each in (first, second)
    ):
        m.report(MisfitError(Flaw.CALL, "compares a tensor with a pair of values and indices"), op, None, None)
    meaning = _mask_meaning(op, first, second)
    if symbol in ("==", "!=") and second is None and isinstance(first, Tensor) and not first.is_array:
        return symbol == "!="
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        if not all(isinstance(each, Tensor | Unknown | bool) or is_number(each) for each in (first, second)):
            return Unknown()
        if isinstance(result := applying.operation(m, "torch.eq", Arguments([first, second]), op), Tensor):
            result.meaning = meaning
        if symbol == "==" and any(map(_is_winner, (first, second))):
            _check_pairs(m, op, first, second)
        return result
    if is_integer(first) and is_integer(second) and isinstance(gap := first - second, int):
        return _COMPARISONS[symbol](gap, 0)
    if isinstance(first, int | float) and isinstance(second, int | float):
        return _COMPARISONS[symbol](first, second)
    if symbol in ("==", "!=") and (verdict := is_equal(m, first, second)) is not None:
        return verdict is (symbol == "==")
    for each in (part for side in (first, second) for part in (side if isinstance(side, tuple) else [side])):
        for found in symbols(each.size if isinstance(each, Unknown) else each if isinstance(each, Formula) else 0):
            found.is_tested = True
    is_of_data = any(
        isinstance(each, Formula | tuple | Dtype | Doubtful) or each is Some.MPS for each in (first, second)
    )
    return Doubtful() if is_of_data else Unknown(meaning=meaning)


def _mask_meaning(op: Op, first: Any, second: Any) -> Meaning | None:
    """`ids != pad` is True for what is kept, and `mask == 0` turns a mask round."""
    if op.operator not in ("==", "!=") or not isinstance(first, Tensor | Unknown):
        return None
    is_padding = suggests(getattr(op.operands[1], "name", ""), Topic.PADDING)
    if first.meaning and second in (0, 1):
        return first.meaning if (op.operator == "==") == bool(second) else first.meaning.opposite
    is_zero_id = second == 0 and isinstance(first, Tensor) and first.rank == 2 and (first.top or 0) not in (0, 1)
    return (Meaning.KEEP if op.operator == "!=" else Meaning.IGNORE) if is_padding or is_zero_id else None


def is_equal(m: Machine, first: Any, second: Any) -> bool | None:
    if is_integer(first) and is_integer(second):
        return True if first == second else False if always_differ(first, second) else None
    if isinstance(first, tuple) and isinstance(second, tuple):
        verdicts = {is_equal(m, *pair) for pair in zip(first, second, strict=False)}
        return False if len(first) != len(second) or False in verdicts else None if None in verdicts else True
    if all(each is None or isinstance(each, int | float | str | Dtype | Class | Library) for each in (first, second)):
        is_alias = isinstance(first, Library) and isinstance(second, Library) and first.dotted != second.dotted
        return None if is_alias and first.dotted.split(".")[-1] == second.dotted.split(".")[-1] else first == second
    return (
        verdict if (first is None or second is None) and isinstance(verdict := _is_same(first, second), bool) else None
    )


def _is_same(first: Any, second: Any) -> bool | Unknown:
    if isinstance(first, Unknown) or isinstance(second, Unknown):
        return first is second or Unknown()
    if any(each is None or isinstance(each, bool) for each in (first, second)):
        return Unknown() if Some.NUMBER in (first, second) and None not in (first, second) else first is second
    return first == second if isinstance(first, Class | Dtype) else first is second or Doubtful()


def _is_among(m: Machine, wanted: Any, holder: Any) -> bool | Unknown:
    if isinstance(wanted, str) and isinstance(holder, str):
        return wanted in holder
    is_listed = isinstance(holder, tuple | Listing | Table)
    items = iterating.items_of(m, holder, None) if is_listed else Many(None)
    verdicts = {None} if isinstance(items, Many) else {is_equal(m, wanted, each) for each in items}
    if True in verdicts or None not in verdicts:
        return True in verdicts
    return Unknown() if isinstance(wanted, Unknown) else Doubtful()
