"""Values that the text implies but does not spell, such as the batch inside `enumerate(loader)`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import Call, Collection, Element, Part, Value

V = TypeVar("V", bound=Value)


class Proxy(Value):
    """Stands in one function for a value of another."""

    __slots__ = ("target",)

    def __init__(self, target: Ref) -> None:
        self.target = target


def element_of(ref: Ref) -> Ref:
    return ref.at(_selection((ref.value, None)))


def part_of(ref: Ref, index: int) -> Ref:
    return ref.at(_selection((ref.value, index)))


def call_of(callee: Ref, argument: Ref, where: Ref) -> Ref:
    """`callee(argument)`, as if it were written at `where`."""
    return where.at(_call((callee, argument, where.value)))


def call_instead(call: Ref, callee: Ref) -> Ref:
    """The call with its own arguments, as if it named `callee`."""
    return call.at(_other_call((call.value, callee)))


def written(value: Value) -> Value:
    """What the text has in the place of a derived value."""
    return value.function.body.values[value.order]


def list_of(item: Ref) -> Ref:
    """A list of any number of such items."""
    return item.at(_list(item.value))


def tuple_of(items: Sequence[Ref]) -> Ref:
    """These items, as if a tuple of them stood where the first does."""
    return items[0].at(_tuple(tuple(items)))


def is_derived(value: Value) -> bool:
    return written(value) is not value


@remembered(on_cycle=Value(), in_any_run=True)
def _selection(subject: tuple[Value, int | None]) -> Value:
    base, index = subject
    return _placed(Element(base) if index is None else Part(base, index), base)


@remembered(on_cycle=Value(), in_any_run=True)
def _call(subject: tuple[Ref, Ref, Value]) -> Value:
    callee, argument, where = subject
    call = _placed(Call(_placed(Proxy(callee), where), [_placed(Proxy(argument), where)]), where)
    call.before, call.after = (where.before, where.after) if isinstance(where, Call) else ([], [])
    call.func.parent = call.args[0].parent = call
    return call


@remembered(on_cycle=Value(), in_any_run=True)
def _list(item: Value) -> Value:
    return _placed(Collection("list", [item], is_exact=False), item)


@remembered(on_cycle=Value(), in_any_run=True)
def _tuple(items: tuple[Ref, ...]) -> Value:
    anchor = items[0].value
    return _placed(Collection("tuple", [_placed(Proxy(each), anchor) for each in items]), anchor)


@remembered(on_cycle=Value(), in_any_run=True)
def _other_call(subject: tuple[Value, Ref]) -> Value:
    original, callee = subject
    assert isinstance(original, Call)
    call = _placed(Call(_placed(Proxy(callee), original), original.args, original.keywords), original)
    call.before, call.after, call.parent, call.func.parent = original.before, original.after, original.parent, call
    call.func.node, call.name = original.func.node, getattr(callee.value, "name", "")
    return call


def _placed(value: V, anchor: Value) -> V:
    value.node, value.statement, value.block = anchor.node, anchor.statement, anchor.block
    value.function, value.order, value.parent = anchor.function, anchor.order, None
    return value
