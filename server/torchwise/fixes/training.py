"""Edits that put a call in its place in the training step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, takewhile

from torchwise.fixes import statements
from torchwise.fixes.expressions import operand_text
from torchwise.fixes.fix import Changes
from torchwise.flow.autograd.fate import fate
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Branch, Call, Definition, Delete, Loop, Name, Read, Statement, Value
from torchwise.flow.resolve import calls, roles
from torchwise.flow.training.events import Action, Event, action, events_beside

_FINITENESS_TESTS = frozenset({"isfinite", "isnan", "isinf"})


def insert_clearing(step: Event, backward: Event) -> Changes:
    """Before the first backward pass of a step. After the step, if turns without a step must keep their gradients."""
    assert step.subject is not None
    optimizer, text = step.subject.value, clearing_text(step.subject)
    if not _is_plain(optimizer):
        return None
    first = first_backward(step, backward)
    if first and is_available(optimizer, first):
        return statements.insert_above(first, text)
    if not step.at.value.is_discarded or any(_gradients_read_after(step.at.value)):
        return None
    return statements.insert_below(optimizer.statement, text)


def insert_backward(loss: Ref, step: Event, clearings: Sequence[Event]) -> Changes:
    """Below the loss, or below a clearing that stands between the loss and the step."""
    assignment, site = loss.value, nesting.site_beside(step.at, loss)
    if not isinstance(assignment, Binding) or site is None or conditions.extra_guards(loss, step.at):
        return None
    function = assignment.function
    if roles.uses_framework(function) or fate(assignment.value).backward:
        return None
    late = [nesting.site_beside(each.at, loss) for each in clearings if timeline.is_before(loss, each.at)]
    between = [each.value for each in late if each and each.value.order <= site.value.order]
    rebound = (each for each in function.body.bindings_of(assignment.name) if each.order < site.value.order)
    last = max([assignment, *between], key=lambda each: each.order)
    if last is site.value or any(each.order > assignment.order for each in rebound):
        return None
    anchor = _beside(last, site.value)
    if anchor is None or (step.scaler and not is_available(step.scaler.value, anchor)):
        return None
    scaled = f"{operand_text(step.scaler.value)}.scale({assignment.name})" if step.scaler else assignment.name
    return statements.insert_below(anchor, f"{scaled}.backward()")


def insert_step(clearing: Event, backward: Event, others: Sequence[Event]) -> Changes:
    """Below a backward pass and the clipping that follows it, where the same turns clear the gradients."""
    assert clearing.subject is not None
    call, optimizer = backward.at.value, clearing.subject.value
    if backward.scaler or call.statement.siblings is not optimizer.statement.siblings or not _is_plain(optimizer):
        return None
    later = [each for each in others if timeline.is_before(backward.at, each.at)]
    if any(each.action is Action.BACKWARD or each.at.frame is not backward.at.frame for each in later):
        return None
    anchor = _beside(later[-1].at.value if later else call, call)
    is_cleared_first = anchor is not None and call.order < optimizer.order < anchor.values[0].order
    if anchor is None or is_cleared_first or anchor.siblings is not call.statement.siblings:
        return None
    return statements.insert_below(anchor, f"{operand_text(optimizer)}.step()")


def insert_schedule_step(scheduler: Definition, step: Value, loop: Loop | None) -> Changes:
    """Below an optimizer's step or, with a `loop`, below the statement of that loop which holds the step."""
    rebound = scheduler.function.body.bindings_of(scheduler.path or "")
    anchor = next((each for each in step.statement.lineage() if loop is None or each.parent is loop.statement), None)
    if anchor is None or len(rebound) > 1 or conditions.extra_guards(scheduler, step):
        return None
    following = anchor.siblings[anchor.siblings.index(anchor) + 1 :][:1]
    is_updated = any(action(each) is Action.UPDATE for statement in following for each in statement.values)
    return statements.insert_below(following[0] if is_updated else anchor, f"{scheduler.text}.step()")


def _beside(value: Value, other: Value) -> Statement | None:
    """The statement that holds a value, in the innermost suite that also holds the other."""
    suites = [each.siblings for each in other.statement.lineage()]
    return next((each for each in value.statement.lineage() if any(each.siblings is suite for suite in suites)), None)


def drop_gradient(update: Value, weight: Value) -> Changes:
    """After an update that is written by hand, unless the gradient is read again."""
    is_read_later = any(
        read.function is not update.function or getattr(read.base, "path", None) == getattr(weight, "path", "")
        for read in _gradients_read_after(update)
    )
    return None if is_read_later else statements.insert_below(update.statement, f"{weight.text}.grad = None")


def clearing_text(optimizer: Ref) -> str:
    return f"{operand_text(optimizer.value)}.zero_grad()"


def first_backward(step: Event, backward: Event) -> Statement | None:
    """The statement above which a clearing loses nothing that the step needs. None if gradients are accumulated."""
    site = nesting.site_beside(backward.at, step.at)
    if site is None or site.value.order > step.at.value.order or site != backward.at:
        return None
    if not all(map(_tests_finiteness, conditions.extra_guards(step.at, backward.at))) and not _has_twin(step):
        return None
    first = site.value
    for each in reversed(events_beside(step.at, Action.BACKWARD, Action.STEP)):
        if each.at.value.order < site.value.order:
            if each.action is Action.STEP or each.at.value.loops()[-1:] != site.value.loops()[-1:]:
                break
            first = each.at.value
    shared = [each.siblings for each in step.at.value.statement.lineage()]
    return next((each for each in first.statement.lineage() if any(each.siblings is suite for suite in shared)), None)


def switch_mode(model: Value, method: str, above: Statement) -> Changes:
    """None if the statement itself assigns the model, or tests whether to run it."""
    is_tested = any(guard.statement is model.statement for guard in model.guards())
    if is_tested or not is_available(model, above):
        return None
    return statements.insert_above(above, f"{model.text}.{method}()")


def whole_statement(call: Value) -> Statement | None:
    """The statement that makes a call, or the `if` around it that holds nothing else."""
    statement = call.statement
    parent = statement.parent
    if not call.is_discarded:
        return None
    if parent and len(statement.siblings) == 1 and isinstance(call.block, Branch) and call.block.statement is parent:
        return parent if getattr(parent.node, "orelse", True) is None else None
    return statement


def is_available(value: Value, statement: Statement) -> bool:
    """The names in an expression hold their values at a statement of the same function."""
    start = min((each.order for each in statement.values), default=0)
    reads = (each for each in value.walk() if isinstance(each, Read))
    assignments = (each for read in reads for each in read.definitions if each)
    passed = value.function.body.values[value.order : start]
    is_deleted = any(isinstance(each, Delete) and each.target.text == value.text for each in passed)
    return value.function is statement.function and not is_deleted and all(each.order < start for each in assignments)


def _gradients_read_after(update: Value) -> Iterator[Attr]:
    """Each `.grad` that its function or a helper reads later, or on the next turn before the backward pass."""
    turn = update.loops()[0].contents() if update.loops() else ()
    early = takewhile(lambda each: each is not update and getattr(each, "name", "") != "backward", turn)
    for value in (*update.function.body.values[update.order + 1 :], *early):
        helpers = [frame.function.body.reads_of("grad") for frame in calls.helpers_called(Ref(value))]
        yield from (each for each in chain([value], *helpers) if isinstance(each, Attr) and each.name == "grad")


def _is_plain(value: Value) -> bool:
    return isinstance(value, Name) or not any(isinstance(each, Call) for each in value.walk())


def _tests_finiteness(guard: Ref) -> bool:
    names = {getattr(each.value, "name", "") for each in nesting.ingredients(nesting.test_of(guard))}
    return not nesting.is_periodic(guard) and not names.isdisjoint(_FINITENESS_TESTS)


def _has_twin(step: Event) -> bool:
    """The other branch steps too, as with and without a scaler."""
    block = step.at.value.block
    others = (each.at.value.block for each in events_beside(step.at, Action.STEP))
    is_twin = any(
        isinstance(each, Branch) and each is not block and each.test is getattr(block, "test", None) for each in others
    )
    return is_twin and not any(map(nesting.is_periodic, nesting.guards_around(step.at)))
