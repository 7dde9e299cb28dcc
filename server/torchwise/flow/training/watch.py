"""The state of one optimizer's gradients at a point: what last happened to them on each path, and what happens next."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.control.object_state import Aspect, Change, Reached, Setting, Watch
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Read
from torchwise.flow.resolve import calls, kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership
from torchwise.flow.training.events import Action, Event, event
from torchwise.spec.pytorch.bystanders import is_bystander
from torchwise.spec.pytorch.training import KEEP_THE_GRADIENTS
from torchwise.spec.topics import Topic, suggests


class Nearest(NamedTuple):
    """The nearest event on each path."""

    events: list[Event]
    #: Some path has none.
    is_open: bool

    def of(self, *actions: Action) -> list[Event]:
        return [each for each in self.events if each.action in actions]

    def only(self, *actions: Action) -> list[Event]:
        """The events if all are of these kinds, else none."""
        return self.events if self.events == self.of(*actions) else []


class Gradients(NamedTuple):
    """Those of one optimizer, or all if it is None. Searches also stop where unseen code gets hold of them."""

    optimizer: Ref | None = None
    #: The search stays in this loop, and follows its back edge. Without one it stays in the calls that lead there.
    loop: Ref | None = None
    scaler: Ref | None = None
    #: A further test for the events to stop at.
    accepts: Callable[[Event], bool] | None = None

    def last(self, start: Ref, *actions: Action, first_turn: bool = False) -> Nearest:
        return _nearest(self._watch(start).last(start, partial(self._wants, actions), first_turn=first_turn))

    def next(self, start: Ref, *actions: Action) -> Nearest:
        return _nearest(self._watch(start).next(start, partial(self._wants, actions)))

    def _watch(self, start: Ref) -> Watch[Event]:
        outermost = nesting.sites(start)[-1]
        bounds = self.loop or outermost.at(outermost.value.function.body.entry)
        return Watch(_GRADIENTS, self.optimizer, bounds, (self.scaler,) if self.scaler else ())

    def _wants(self, actions: Collection[Action], setting: Setting[Event]) -> bool:
        found = setting.state
        if found is None or found.action not in actions:
            return False
        is_other = (
            found.action is Action.UPDATE
            and found.scaler
            and self.scaler
            and ownership.are_separate(found.scaler, self.scaler)
        )
        return not is_other and (self.accepts is None or self.accepts(found))


def _nearest(reached: Reached[Event]) -> Nearest:
    events = [each.state or Event(Action.UNSEEN, each.at) for each in reached.settings]
    return Nearest(events, reached.is_open or reached.is_unseen)


def _changes(step: Ref) -> Iterator[Change[Event]]:
    call = step.value
    if found := event(step):
        yield Change(found, found.subject)
    elif isinstance(call, Call) and call.is_discarded and _is_unseen_routine(step, call):
        if suggests(call.name, Topic.GRADIENT):
            yield Change(None)
        elif call.receiver is None or callee_name(call):
            # Gradients live on the weights, so code that gets the model can clear them.
            given = (step.at(each) for each in call.arguments if isinstance(each, Read))
            yield from (Change(None, each) for each in given if kinds.is_module(each))


def _is_unseen_routine(step: Ref, call: Call) -> bool:
    return not (
        call.name in KEEP_THE_GRADIENTS or is_bystander(callee_name(call), call.name) or calls.helpers_called(step)
    )


def _concerns(change: Change[Event], optimizer: Ref) -> bool:
    action, target = change.state and change.state.action, change.target
    if action in (Action.STEP, Action.UNSCALE):
        return not (target and ownership.are_separate(target, optimizer))
    if action is Action.CLIP:
        return ownership.updates(optimizer, target) is not False
    return action not in (Action.CLEAR, None) or ownership.covers(target, optimizer) is not False


_GRADIENTS = Aspect(
    _changes,
    frozenset({"zero_grad", "grad", "backward", "unscale_", "optimizer", "step"}),
    concerns=_concerns,
    kept_by=KEEP_THE_GRADIENTS,
    is_open_to_methods=True,
)
