"""The state of one optimizer at a point: what last happened to it on each path, and what happens next."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Name, Value, With
from torchwise.flow.resolve import attributes, calls, classes, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership
from torchwise.flow.training.events import Action, Event, event
from torchwise.spec.pytorch.training import BYSTANDER_METHODS, BYSTANDER_PACKAGES, MODE_METHODS
from torchwise.text.words import definition_word

_TRAINING_WORDS = ("zero_grad", "grad", "backward", "unscale_", "optimizer", "step")


class Reached(NamedTuple):
    """The nearest event on each path."""

    events: list[Event]
    #: Some path has none.
    is_open: bool

    def of(self, *actions: Action) -> list[Event]:
        return [each for each in self.events if each.action in actions]

    def only(self, *actions: Action) -> list[Event]:
        """The events if all are of these kinds, else none."""
        return self.events if self.events == self.of(*actions) else []


class Watch(NamedTuple):
    """Follows one optimizer, or all if it is None. Searches also stop where unseen code gets hold of it."""

    optimizer: Ref | None
    #: The search stays in this loop, and follows its back edge. Without one it stays in the calls that lead there.
    loop: Ref | None = None
    scaler: Ref | None = None
    #: A further test for the events to stop at.
    accepts: Callable[[Event], bool] | None = None

    def last(self, start: Ref, *actions: Action, first_turn: bool = False) -> Reached:
        enters = partial(self._enters, start)
        return self._search(
            start, actions, lambda is_hit: paths.look_back(start, is_hit, first_turn=first_turn, enters=enters)
        )

    def next(self, start: Ref, *actions: Action) -> Reached:
        enters = partial(self._enters, start)
        return self._search(start, actions, lambda is_hit: paths.look_ahead(start, is_hit, enters=enters))

    def _search(
        self, start: Ref, actions: Collection[Action], look: Callable[[Callable[[Ref], bool]], paths.Found]
    ) -> Reached:
        outermost = nesting.sites(start)[-1]
        found = look(lambda ref: not self._is_in_bounds(ref, outermost) or bool(self._event(ref, actions)))
        inside = [ref for ref in found.hits if self._is_in_bounds(ref, outermost)]
        events = [each for ref in inside if (each := self._event(ref, actions))]
        events += [Event(Action.UNSEEN, ref) for ref in found.unparsed]
        return Reached(events, found.reaches_end or found.reaches_unseen or len(inside) < len(found.hits))

    def _enters(self, start: Ref, ref: Ref) -> bool:
        """Evaluation, logging and data loading make up most of a loop, and are not worth a search."""
        call = ref.value
        if not isinstance(call, Call):
            return False
        if any(site.value is call for site in nesting.sites(start)):
            return True
        given = (each for argument in call.arguments for each in _named_in(argument))
        names = frozenset[str]().union(*(_spellings(each) for each in (self.optimizer, self.scaler) if each))
        return _may_name_training(call.name) or any(getattr(each, "name", None) in names for each in given)

    def _is_in_bounds(self, ref: Ref, outermost: Ref) -> bool:
        if self.loop:
            return ref == self.loop or nesting.is_inside(ref, self.loop)
        return nesting.site_beside(ref, outermost) is not None

    def _event(self, ref: Ref, actions: Collection[Action]) -> Event | None:
        if found := event(ref):
            is_wanted = found.action in actions and self._may_concern(found)
            return found if is_wanted and (self.accepts is None or self.accepts(found)) else None
        return Event(Action.UNSEEN, ref) if isinstance(ref.value, Call) and self._escapes(ref, ref.value) else None

    def _may_concern(self, found: Event) -> bool:
        if found.action in (Action.STEP, Action.UNSCALE):
            return not (found.subject and self.optimizer and ownership.are_separate(found.subject, self.optimizer))
        if found.action is Action.CLEAR:
            return ownership.covers(found.subject, self.optimizer) is not False
        if found.action is Action.CLIP:
            return ownership.updates(self.optimizer, found.subject) is not False
        if found.action is Action.UPDATE and found.scaler and self.scaler:
            return not ownership.are_separate(found.scaler, self.scaler)
        return True

    def _escapes(self, ref: Ref, call: Call) -> bool:
        watched = [each for each in (self.optimizer, self.scaler) if each]
        if call.name in BYSTANDER_METHODS or _is_bystander(call) or not self._is_handed_over(ref, call, watched):
            return False
        frames = calls.helpers_called(ref)
        is_context = isinstance(call.parent, With) and any(frame.function.name == "__init__" for frame in frames)
        return is_context or not frames or any(frame.function.body.is_broken for frame in frames)

    def _is_handed_over(self, ref: Ref, call: Call, watched: list[Ref]) -> bool:
        if "grad" in call.name and call.is_discarded and call.name not in ("set_grad_enabled", "requires_grad_"):
            return True
        given = [each for argument in call.arguments for each in _named_in(argument)]
        names = frozenset[str]().union(*map(_spellings, watched))
        if any(getattr(each, "name", None) in names for each in given):
            return True
        if call.name in MODE_METHODS:
            return False
        if getattr(call.receiver, "name", None) in names:
            return True
        if not call.is_discarded:
            return False
        if any(map(objects.is_self, given)) or (call.receiver and objects.is_self(call.receiver)):
            return _gets_holder(call, given, watched)
        is_function = call.receiver is None or bool(callee_name(call))
        return is_function and not calls.helpers_called(ref) and any(self._is_model(ref.at(each)) for each in given)

    def _is_model(self, ref: Ref) -> bool:
        is_unknown = self.optimizer is None or not ownership.weights_of(self.optimizer).is_complete
        return kinds.is_module(ref) and (is_unknown or bool(ownership.covers(ref, self.optimizer)))


@fact(on_cycle=None)
def holding_class(ref: Ref) -> Class | None:
    """For something like `self.optimizer` or `self.policy.optimizers[0]`, or a name for one: the class of `self`."""
    reads = (each.value for each in sources.trail(ref, into_callers=False) if isinstance(each.value, Attr))
    held = next((read for read in reads if any(map(objects.is_self, read.walk()))), None)
    return attributes.enclosing_class(held.function) if held else None


def _is_bystander(call: Call) -> bool:
    package, dot, _ = callee_name(call).partition(".")
    return bool(package) and (not dot or package in BYSTANDER_PACKAGES or package in sys.stdlib_module_names)


def _gets_holder(call: Call, given: list[Value], watched: list[Ref]) -> bool:
    """The call gets `self`, which holds a watched object. Calling a layer or a stored function hands over nothing."""
    owner = attributes.enclosing_class(call.function)
    if owner is None:
        return False
    lineage = classes.lineage(owner)
    if not any(map(objects.is_self, given)) and attributes.assignments(lineage, call.name):
        return False
    holders = filter(None, map(holding_class, watched))
    return not watched or any(each in lineage or owner in classes.lineage(each) for each in holders)


@remembered(on_cycle=True)
def _may_name_training(name: str) -> bool:
    """Some file that defines this name speaks of gradients or steps, or we cannot tell where it is defined."""
    inquiry = current()
    defining = set(inquiry.program.files_mentioning(definition_word(name)))
    if not defining or inquiry.home.has_defining_word(definition_word(name)):
        return True
    return any(not defining.isdisjoint(inquiry.program.files_mentioning(word)) for word in _TRAINING_WORDS)


@fact(on_cycle=frozenset[str]())
def _spellings(ref: Ref) -> frozenset[str]:
    """The names that an object goes by. Comparing these is cheaper than asking what every argument is."""
    trail = sources.trail(ref, into_callers=False)
    return frozenset(each.value.name for each in trail if isinstance(each.value, Name | Attr))


def _named_in(argument: Value) -> list[Value]:
    if isinstance(argument, Name | Attr | Call):
        return [] if isinstance(argument, Call) else [argument]
    return [each for part in argument.children() for each in _named_in(part)]
