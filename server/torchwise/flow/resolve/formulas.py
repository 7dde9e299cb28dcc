"""Turns a test into a formula. Two tests are the same if they read the same values, whatever these are called."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.runs import Formula, Junction, Literal
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Branch,
    Call,
    Choice,
    Collection,
    Const,
    Definition,
    Element,
    Item,
    Name,
    Op,
    Param,
    Part,
    Store,
    Value,
)
from torchwise.flow.resolve import classes, constants, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.names import TENSOR_MEMBERS
from torchwise.spec.pytorch.queries import CHANGING_ATTRIBUTES, FIXED_QUERIES, STATE_QUERIES

_OPPOSITES = {"is not": "is", "!=": "==", "not in": "in", ">=": "<", "<=": ">"}


class _Subject(NamedTuple):
    key: Hashable
    is_steady: bool


def of_branch(guard: Ref) -> Formula:
    branch = guard.value
    assert isinstance(branch, Branch)
    found = formula(guard.at(branch.test))
    return found if branch.taken else found.negated()


@fact(on_cycle=Junction(False, (Literal(None, None, True, False), Literal(None, None, False, False))), in_any_run=True)
def formula(test: Ref) -> Formula:
    end = _origin(test)
    value = end.value
    if isinstance(value, Choice) and value.test is None:
        return Junction(value.operator == "and", tuple(formula(end.at(each)) for each in value.options))
    if isinstance(value, Op) and value.operator == "not":
        return formula(end.at(value.operands[0])).negated()
    if isinstance(value, Op) and len(value.operands) == 2 and (compared := _comparison(end, value)):
        return compared._replace(constant=constants.truth(end))
    subject = _subject(end)
    return Literal(subject.key, None, True, subject.is_steady, constants.truth(end))


def _comparison(ref: Ref, op: Op) -> Literal | None:
    operator, holds = _OPPOSITES.get(op.operator, op.operator), op.operator not in _OPPOSITES
    if operator not in ("is", "==", "in", "<", ">"):
        return None
    left, right = (ref.at(each) for each in op.operands)
    if operator == ">" or (operator in ("is", "==") and isinstance(left.value, Const)):
        left, right = right, left
    other = _origin(right).value
    options = other.items if operator == "in" and isinstance(other, Collection) and not other.keys else [other]
    values = [each.value for each in options if isinstance(each, Const)]
    if (
        operator in ("is", "==", "in")
        and 0 < len(values) == len(options)
        and (operator == "in") is (other not in options)
    ):
        subject = _subject(left)
        if values in ([True], [False]) and isinstance(values[0], bool):
            return Literal(subject.key, None, holds is values[0], subject.is_steady)
        return Literal(subject.key, frozenset(values), holds, subject.is_steady)
    subject = _built("<" if operator == ">" else operator, (left, right))
    return Literal(subject.key, None, holds, subject.is_steady and not (operator == "in" and _is_repeated(ref)))


def _origin(ref: Ref) -> Ref:
    """Follows a value back for as long as it has one source, but not out into callers."""
    seen = {ref}
    while not sources.is_open_parameter(ref) and len(found := sources.upstream(ref)) == 1 and found[0] not in seen:
        if _is_assigned_later(found[0].value) and found[0].value.function is not ref.value.function:
            break
        seen.add(ref := found[0])
    return ref


@fact(on_cycle=_Subject(None, False))
def _subject(start: Ref) -> _Subject:
    if isinstance(start.value, Const):
        return _Subject(("literal", repr(start.value.value)), True)
    ref = _origin(start)
    value = ref.value
    if name := qualified_name(value):
        return _Subject(name, True)
    options = () if sources.is_open_parameter(ref) else [each for each in sources.upstream(ref) if each != ref]
    if options and not isinstance(value, Choice | Call):
        is_steady = not any(_is_repeated(each) or _is_assigned_later(each.value) for each in options)
        return _Subject(frozenset(options), is_steady and not _is_picked_anew(ref))
    if isinstance(value, Attr):
        holder = _subject(ref.at(value.base)) if value.name in TENSOR_MEMBERS else _holder(ref.at(value.base))
        may_change = value.name in CHANGING_ATTRIBUTES and _is_repeated(ref)
        return _Subject((holder.key, value.name), holder.is_steady and not may_change)
    if isinstance(value, Item):
        holder, index = _holder(ref.at(value.base)), _subject(ref.at(value.index))
        return _Subject((holder.key, index.key), holder.is_steady and index.is_steady)
    if isinstance(value, Op) and not value.in_place:
        return _built(value.operator, map(ref.at, value.operands))
    if isinstance(value, Collection) and value.form == "tuple":
        return _built("tuple", map(ref.at, value.items))
    if isinstance(value, Call) and (value.name in FIXED_QUERIES or value.name in STATE_QUERIES):
        name = callee_name(value)
        asked = [value.receiver] if value.receiver and not name else []
        found = _built(name or value.name, map(ref.at, (*asked, *value.arguments)))
        return found._replace(is_steady=False) if value.name in STATE_QUERIES and _is_repeated(ref) else found
    if isinstance(value, Name):
        return _Subject(_identity(value), not (any(value.definitions) and _is_repeated(ref)))
    return _Subject(ref, not (_is_repeated(ref) or isinstance(value, Collection)))


def _built(label: str, parts: Iterable[Ref]) -> _Subject:
    found = [_subject(each) for each in parts]
    return _Subject((label, *(each.key for each in found)), all(each.is_steady for each in found))


def _holder(ref: Ref) -> _Subject:
    """An object that holds settings is the same in every function that it is passed to."""
    found = sources.sources(ref)
    made = [each for each in found if not isinstance(each.value, Param) or each.value.is_receiver] or found
    if len(made) == 1 and isinstance(made[0].value, Attr | Item):
        return _subject(made[0])
    return _Subject(frozenset(_identity(each.value) for each in made), not any(map(_is_repeated, made)))


def _identity(source: Value) -> Hashable:
    if isinstance(source, Name):  # nothing that we see assigns it
        return source.function.module, source.name
    owner = source.function.owner
    return classes.lineage(owner)[-1] if owner and isinstance(source, Param) and source.is_receiver else source


def _is_repeated(ref: Ref) -> bool:
    frame = ref.frame
    if isinstance(ref.value, Const) and not isinstance(ref.value.parent, Definition):
        return False
    return bool(ref.value.loops() or (frame and frame.call and _is_repeated(Ref(frame.call, frame.caller))))


def _is_picked_anew(ref: Ref) -> bool:
    """Each turn of a loop may take another item of a container, however fixed the items are."""
    value = ref.value
    if isinstance(value, Item) and not _subject(ref.at(value.index)).is_steady:
        return True
    if isinstance(value, Item | Part):
        return _is_picked_anew(_origin(ref.at(value.base)))
    return isinstance(value, Element)


def _is_assigned_later(step: Value) -> bool:
    """It changes an object or a global that exists already, so tests before and after it differ."""
    if isinstance(step, Store):
        return step.function.owner is not None and step.function.name not in ("__init__", "__post_init__")
    return isinstance(step, Binding) and step.name in step.function.body.shared_names
