"""Tests that ask about devices, known by what they read.

Two tests of one flag need nothing here: the gate pairs them, whatever the flag is called.
"""

from __future__ import annotations

from collections.abc import Iterable

from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Choice, Collection, Const, Name, Op, Read, Value
from torchwise.flow.resolve import constants, kinds, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import devices as table
from torchwise.spec.topics import Topic, suggests

_NEGATIONS = ("!=", "not in", "is not")


@fact(on_cycle=False, in_any_run=True)
def reads_device(test: Ref) -> bool:
    """Its outcome hangs on where something lies, or on which devices there are."""
    value = test.value
    if isinstance(value, Const):
        return isinstance(value.value, str) and table.names_device(value.value)
    if _own_outcome(value) is not None or getattr(value, "name", "") in table.DEVICE_MEMBERS:
        return True
    if isinstance(value, Op | Choice | Collection) or getattr(value, "name", "") in table.INSPECTORS:
        return any(reads_device(test.at(each)) for each in value.children())
    if not isinstance(value, Read | Call):
        return False
    if isinstance(value, Name | Attr) and suggests(value.name, Topic.DEVICE):
        return kinds.kind(test) not in (Kind.TENSOR, Kind.MODULE)
    is_variable = isinstance(value, Read) or not callee_name(value)
    return is_variable and any(each != test and reads_device(each) for each in sources.local_sources(test))


@fact(on_cycle=None, in_any_run=True)
def outcome_on_gpu(test: Ref) -> bool | None:
    """What a test of the device comes to where the GPU is used."""
    value = test.value
    if isinstance(value, Op):
        return _comparison(test, value)
    if isinstance(value, Choice):
        decisive = value.operator == "and"
        return decisive if decisive in (outcome_on_gpu(test.at(each)) for each in value.options) else None
    if (own := _own_outcome(value)) is not None:
        return own
    found = {outcome_on_gpu(each) for each in sources.local_sources(test) if each != test} - {None}
    return found.pop() if len(found) == 1 else _outcome_for_move(value)


def may_be_host_only(ref: Ref) -> bool:
    """A test of the device, here or on the way here, may keep GPU tensors away."""
    return _admit_only_host(conditions.known_at(ref))


def is_in_host_branch(ref: Ref) -> bool:
    """The same, by the branches of its own function alone."""
    return _admit_only_host((ref.at(test), outcome) for test, outcome in constants.conditions(ref.value))


def is_off_gpu(ref: Ref) -> bool:
    """A branch round it is surely not taken where the GPU is used."""
    tests = ((ref.at(test), outcome) for test, outcome in constants.conditions(ref.value))
    return any(reads_device(test) and outcome_on_gpu(test) is (not outcome) for test, outcome in tests)


def is_under_device_test(ref: Ref) -> bool:
    return any(reads_device(ref.at(guard.test)) for guard in ref.value.guards())


def is_under_type_test(value: Value) -> bool:
    """It stands in a branch for tensors, or in one for arrays."""
    parts = (each for test, _ in constants.conditions(value) for each in test.walk())
    return any(isinstance(each, Call) and each.name in table.TYPE_TESTS for each in parts)


def _admit_only_host(known: Iterable[tuple[Ref, bool]]) -> bool:
    asked = [(outcome_on_gpu(test), outcome) for test, outcome in known if reads_device(test)]
    verdicts = [on_gpu is outcome for on_gpu, outcome in asked if on_gpu is not None]
    return not all(verdicts) if verdicts else bool(asked)


def _own_outcome(value: Value) -> bool | None:
    return table.ANSWERS_ON_GPU.get(value.name if isinstance(value, Attr) else callee_name(value))


def _comparison(ref: Ref, op: Op) -> bool | None:
    first, *others = op.operands
    if op.operator == "not":
        inner = outcome_on_gpu(ref.at(first))
        return None if inner is None else not inner
    literals = [each.value for part in op.operands for each in part.walk() if isinstance(each, Const)]
    named = {table.names_gpu(each) for each in literals if isinstance(each, str) and table.names_device(each)}
    if len(named) == 1:
        return named.pop() is not (op.operator in _NEGATIONS)
    if op.operator in ("is", "is not") and literals == [None]:
        return op.operator == "is not"
    return outcome_on_gpu(ref.at(first)) if others and op.operator in (">", ">=") else None


def _outcome_for_move(flag: Value) -> bool | None:
    """A setting that we cannot see means the GPU with the outcome under which its function calls `.cuda()`."""
    moves = (call for call in flag.function.body.calls if call.name == "cuda")
    tests = (each for move in moves for each in constants.conditions(move))
    return next((outcome for test, outcome in tests if constants.is_same_expression(test, flag)), None)
