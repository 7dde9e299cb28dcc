"""Backward passes: where they start, what they free, and what they share with one another."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.autograd import ancestry
from torchwise.flow.autograd.ancestry import History, Node
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir import allowance
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Block, Call, Collection, Const, Definition, Loop, Read, Return, Value
from torchwise.flow.resolve import callers, calls, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.pytorch.autograd import BACKWARD_RUNNERS, GRAPH_ATTRIBUTES, PASS_NAMES

#: The last names of the calls that run a pass.
NAMES = PASS_NAMES

_WORDS = sorted(NAMES)
_CALL = re.compile(r"(?:backward|\bgrad)\s*\(")


class Pass(NamedTuple):
    ref: Ref
    call: Call
    loss: Ref
    #: Whether it keeps the graph. None if that depends on a setting.
    retains: bool | None
    #: The `gradient=` or `grad_outputs=` that it is given.
    gradient: Value | None = None
    #: The tensors that it is limited to.
    inputs: Value | None = None

    @property
    def fills_gradients(self) -> bool:
        return self.call.name != "grad"


class Shared(NamedTuple):
    """A node with saved tensors that two passes run through."""

    node: Node
    certainty: Certainty

    def written_beside(self, found: Pass) -> Ref:
        """The node, or the call that leads to it, as near to a pass as it is written."""
        beside = (nesting.site_beside(self.node[0], site) for site in nesting.sites(found.ref))
        near = next(filter(None, beside), self.node[0])
        return near.at(near.value.value) if isinstance(near.value, Definition) else near


def in_contexts(call: Call) -> Iterator[Pass]:
    """The pass that a call runs, once for each of its function's callers."""
    if pass_at(call):
        for ref in allowance.first(Budget.CHAINS, callers.contexts(Ref(call))):
            if (found := pass_at(ref)) and conditions.may_run(ref) and not conditions.is_failure_expected(ref):
                yield found


@fact(on_cycle=None)
def pass_at(ref: Ref) -> Pass | None:
    call = ref.value
    if not isinstance(call, Call) or call.name not in NAMES or call.has_unpacking:
        return None
    name = callee_name(call)
    if name == "torch.autograd.grad":
        return _pass(ref, call, call.argument(0, "outputs"), 2, call.argument(1, "inputs"))
    if name == "torch.autograd.backward":
        return _pass(ref, call, call.argument(0, "tensors"), 1)
    if name or call.receiver is None or call.name == "grad" or calls.callees(ref):
        return None
    if call.args and (call.name == "manual_backward" or _is_framework(ref.at(call.receiver))):
        return _pass(ref, call, call.args[0], 1)
    is_tensor = kinds.is_tensor(ref.at(call.receiver)) or not (call.args or objects.is_self(call.receiver))
    return _pass(ref, call, _unscaled(call.receiver), 0) if is_tensor else None


def passes_around(ref: Ref) -> list[Pass]:
    return [found for call in timeline.calls_around(ref) if _may_be_pass(call.value) and (found := pass_at(call))]


def earlier_passes(later: Pass) -> list[Pass]:
    """Those that run before it whenever both can run. Nearest first."""
    around = passes_around(later.ref) if may_follow_another(later) else []
    return [each for each in reversed(around) if timeline.runs_before(each.ref, later.ref)]


def may_follow_another(found: Pass) -> bool:
    """A cheap test that spares most training loops the search through their helpers."""
    if found.ref.frame and len(callers.callers(found.call.function).frames) > 1:
        return True
    modules = dict.fromkeys(site.value.function.module for site in nesting.sites(found.ref))
    site = nesting.sites(found.ref)[-1].value
    beside = site.function.body.calls_near(site) if site.function.is_module_level else ()
    return sum(map(_may_be_pass, beside)) + sum(_count_passes(module.code) for module in modules) > 1


@shared(on_cycle=0)
def _count_passes(code: Function) -> int:
    """In the file's functions."""
    roots = {root for word in _WORDS for root in code.module.mentioning(word) if root.mentions(word)} - {code}
    return sum(len(_CALL.findall(unit.text)) for root in roots for unit in root.units)


def reached(found: Pass, loop: Ref | None = None) -> History:
    """The nodes that a pass runs. One that is limited to some inputs runs only those on the way to them."""
    everything = ancestry.history(found.loss, loop)
    if found.inputs is None:
        return everything
    listed = found.inputs.items if isinstance(found.inputs, Collection) else [found.inputs]
    goals = {(source,) for each in listed for source in sources.local_sources(found.ref.at(each))}
    return {
        node: certainty
        for node, certainty in everything.items()
        if len(node) == 1 and node not in goals and not goals.isdisjoint(ancestry.history(node[0], loop))
    }


def shared_buffers(first: Pass, second: Pass) -> Shared | None:
    common = ancestry.shared(reached(second), reached(first))
    return _surest({node: each for node, each in common.items() if _lasts(node, first.ref, second.ref)})


def repeated_buffers(found: Pass, loop: Ref) -> Shared | None:
    """What was computed once before a loop, and is run through on each of its turns."""
    return _surest(computed_before(found, loop))


def computed_before(found: Pass, loop: Ref) -> History:
    every = reached(found, loop).items()
    return {node: each for node, each in every if all(_is_made_before(option, loop) for option in node)}


def repeating_loops(found: Pass) -> Iterator[Ref]:
    """The loops on several of whose turns a pass runs, innermost first."""
    for loop in nesting.loops_around(found.ref):
        head, site = loop.value, nesting.site_beside(found.ref, loop)
        assert isinstance(head, Loop) and site is not None
        if not _comes_round(site.value, head) or any(_is_rare(test, loop) for test, _ in conditions.open_tests(site)):
            return
        if not _has_one_turn(loop, head):
            yield loop


def can_merge(first: Pass, second: Pass) -> bool:
    """They are plain passes of one suite, and nothing between them looks at gradients or changes the first loss."""
    ours, theirs = first.call, second.call
    if ours.statement.siblings is not theirs.statement.siblings or first.ref.frame is not second.ref.frame:
        return False
    if not (_is_plain(first) and _is_plain(second)) or (first.loss.value is ours.receiver) != (
        second.loss.value is theirs.receiver
    ):
        return False
    read = {each.path for each in first.loss.value.walk() if isinstance(each, Read)}
    between = ours.function.body.values[ours.order + 1 : theirs.statement.values[0].order]
    return not any(_interferes(second.ref.at(each), read) for each in between)


def _is_plain(found: Pass) -> bool:
    is_whole = found.gradient is None and found.inputs is None and found.fills_gradients
    return is_whole and found.call.is_discarded and not isinstance(found.loss.value, Collection)


def _interferes(ref: Ref, read: set[str | None]) -> bool:
    value = ref.value
    if isinstance(value, Call):
        return (value.is_discarded and callee_name(value) != "print") or bool(calls.helpers_called(ref))
    if isinstance(value, Definition):
        return value.path in read
    return isinstance(value, Block | Return) or (isinstance(value, Attr) and value.name in GRAPH_ATTRIBUTES)


def _pass(ref: Ref, call: Call, loss: Value | None, position: int, inputs: Value | None = None) -> Pass | None:
    """`position` is that of the gradient argument, which `retain_graph` and `create_graph` follow."""
    if loss is None:
        return None
    named = (call.argument(position, keyword) for keyword in ("gradient", "grad_outputs", "grad_tensors"))
    gradient = next((each for each in named if each and not _is_none(each)), None)
    flags = call.argument(position + 1, "retain_graph"), call.argument(position + 2, "create_graph")
    flag = next((each for each in (*flags, call.keywords.get("retain_variables")) if each and not _is_none(each)), None)
    retains = constants.truth(ref.at(flag)) if flag else False
    return Pass(ref, call, ref.at(loss), retains, gradient, inputs or call.keywords.get("inputs"))


def _is_none(value: Value) -> bool:
    return isinstance(value, Const) and value.value is None


def _may_be_pass(call: Value) -> bool:
    return isinstance(call, Call) and call.name in NAMES


def _is_framework(receiver: Ref) -> bool:
    makers = [callee_name(each) for each in sources.sources(receiver)]
    return bool(makers) and all(name.endswith(BACKWARD_RUNNERS) for name in makers)


def _unscaled(loss: Value) -> Value:
    is_scaled = isinstance(loss, Call) and loss.name == "scale" and loss.receiver and len(loss.args) == 1
    return loss.args[0] if isinstance(loss, Call) and is_scaled else loss


def _surest(found: History) -> Shared | None:
    best = None
    for node, certainty in ancestry.with_buffers(found):
        if certainty is Certainty.PROVEN:
            return Shared(node, certainty)
        best = best or (Shared(node, certainty) if certainty is Certainty.PRESUMED else None)
    return best


def _lasts(node: Node, first: Ref, second: Ref) -> bool:
    """No call between the two can have computed it anew, as another method does with an attribute."""
    foreign = {nesting.sites(each)[-1].value.function for each in node if not timeline.is_related(each, second)}
    if any(map(roles.is_on_forward_path, foreign)):
        return False
    between = timeline.calls_between(first, second) if foreign else []
    entered = {frame.function for call in between for frame in calls.callees(call)}
    names = {call.value.name for call in between if isinstance(call.value, Call)}
    return not any(function in entered or function.name in names for function in foreign)


def _is_made_before(ref: Ref, loop: Ref) -> bool:
    if loop in nesting.loops_around(ref):
        return False
    if timeline.is_related(ref, loop):
        return timeline.is_before(ref, loop)
    outermost = nesting.sites(ref)[-1].value
    return outermost.function.name == "__init__" or (outermost.function.is_module_level and not outermost.loops())


def _comes_round(value: Value, head: Loop) -> bool:
    pending = list(getattr(value, "after", ()))
    seen = set(pending)
    for step in pending:
        onward = [each for each in step.after if each not in seen and (each is head or head.holds(each))]
        seen.update(onward)
        pending += onward if head.holds(step) else []
    return head in seen


def _is_rare(test: Ref, loop: Ref) -> bool:
    """It may hold on one turn only, as `i == 0` does. `i % n == 0` comes again."""
    head = loop.value
    assert isinstance(head, Loop)
    parts = list(test.value.walk())
    if not head.holds(test.value) or any(getattr(part, "operator", "") == "%" for part in parts):
        return False
    assigned = (each for part in parts for each in (*getattr(part, "definitions", ()), *getattr(part, "carried", ())))
    is_opaque = any(isinstance(part, Call) or (isinstance(part, Attr) and objects.is_self(part.base)) for part in parts)
    return is_opaque or any(each and head.holds(each) for each in assigned)


def _has_one_turn(loop: Ref, head: Loop) -> bool:
    iterable = head.iterable
    if isinstance(iterable, Collection):
        return iterable.is_exact and len(iterable.items) < 2
    bounds: Sequence[Value] = iterable.args if isinstance(iterable, Call) and iterable.name == "range" else ()
    literal = constants.constant(loop.at(bounds[0])) if len(bounds) == 1 else None
    return literal is not None and literal.value in (0, 1)
