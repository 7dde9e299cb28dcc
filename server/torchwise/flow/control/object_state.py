"""Which events on an object can be the last before a point, or the first after it.

An aspect of an object's state is declared by what one step does, and to which object::

    def _freezing(step: Ref) -> Iterator[Change[bool]]:
        call = step.value
        if isinstance(call, Call) and call.name == "requires_grad_" and call.receiver and call.args:
            yield Change(constants.truth(step.at(call.args[0])), step.at(call.receiver))

    TRAINABLE = Aspect(_freezing, words=frozenset({"requires_grad_"}), initial=lambda maker: True)

A rule then asks::

    reached = Watch(TRAINABLE, model).last(forward_call)
    if reached.state is False:
        yield Finding(.., related=[Related(reached.settings[0].at, ..)], certainty=reached.certainty)

The rest is done here: aliases, parts and holders of the object; its creation; helpers and callers; and code that we
cannot follow, which leaves the state None unless it is known to be a bystander.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from torchwise.flow.control import handing, nesting, paths
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Frame, Ref, current, remembered
from torchwise.flow.ir.values import Attr, Call, Loop, Name, Value, With
from torchwise.flow.resolve import calls, classes, objects
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.pytorch.bystanders import is_bystander
from torchwise.text.words import definition_word

S = TypeVar("S")


@dataclass(frozen=True)
class Change(Generic[S]):
    #: None if the step changes the aspect, but we cannot tell to what.
    state: S | None
    #: None if it concerns every object, as a global switch does.
    target: Ref | None = None


@dataclass(frozen=True, eq=False)
class Aspect(Generic[S]):
    #: What a step does by itself. It is asked of every step, so it looks at names first. A change by a `With` step
    #: lasts for that block. For a call of the project's own function give nothing: its steps are asked next.
    changes: Callable[[Ref], Iterable[Change[S]]]
    #: Code that holds none of these words makes no change itself.
    words: frozenset[str]
    #: The state in which a call leaves the object that it makes. Without this, creation is no event.
    initial: Callable[[Ref], S | None] | None = None
    #: Whether a change reaches all of the watched object (True) or none of it. None makes the state unknown.
    concerns: Callable[[Change[S], Ref], bool | None] | None = None
    #: Names of functions and methods that leave this aspect alone, besides the bystanders of every aspect.
    kept_by: frozenset[str] = frozenset()
    #: Whether a method that we cannot see, of the object or of its holder, may change it.
    is_open_to_methods: bool = False


@dataclass(frozen=True)
class Setting(Generic[S]):
    #: None if unknown.
    state: S | None
    at: Ref
    is_creation: bool = False


@dataclass(frozen=True)
class Reached(Generic[S]):
    """The nearest setting on each path."""

    settings: Sequence[Setting[S]] = ()
    #: Some path has none: it reaches an end of the program, or of the watch's bounds.
    is_open: bool = False
    #: Some path goes on in a caller that we cannot see.
    is_unseen: bool = False

    def of(self, *states: S | None) -> list[Setting[S]]:
        return [each for each in self.settings if each.state in states]

    def only(self, *states: S | None) -> list[Setting[S]]:
        """The settings if all have one of these states, else none."""
        found = self.of(*states)
        return found if len(found) == len(self.settings) else []

    @property
    def state(self) -> S | None:
        """What all settings agree on. Paths without one lower only the `certainty`."""
        return self.settings[0].state if self.settings and self.only(self.settings[0].state) else None

    @property
    def certainty(self) -> Certainty:
        """Of a claim that the state is one of those found."""
        if not self.settings or self.of(None):
            return Certainty.UNKNOWN
        return proven_if(not (self.is_open or self.is_unseen))


@dataclass(frozen=True)
class Watch(Generic[S]):
    """Follows one aspect of one object or, with no `subject`, of the program as a whole."""

    aspect: Aspect[S]
    subject: Ref | None = None
    #: Searches stay in this loop, and follow its back edge; or, for any other value, in its activation.
    bounds: Ref | None = None
    #: Unseen code that gets one of these can change the subject too.
    companions: tuple[Ref, ...] = ()

    def last(
        self, start: Ref, wanted: Callable[[Setting[S]], bool] | None = None, *, first_turn: bool = False
    ) -> Reached[S]:
        """Passes by the known settings that are not `wanted`. With `first_turn`, loops around `start` do not repeat."""
        return self._search(start, wanted, partial(paths.look_back, first_turn=first_turn))

    def next(self, start: Ref, wanted: Callable[[Setting[S]], bool] | None = None) -> Reached[S]:
        return self._search(start, wanted, paths.look_ahead)

    def settings_by(self, step: Ref) -> Sequence[Setting[S]]:
        """What one step does to the object. Empty if nothing, or if only its callee can tell."""
        if not (isinstance(step.value, Call) or any(self.aspect.changes(step))):
            return ()
        found: Sequence[Setting[S]] = _settings_by((self.aspect, self.subject, self.companions, step))
        return found

    def _search(
        self, start: Ref, wanted: Callable[[Setting[S]], bool] | None, look: Callable[..., paths.Found]
    ) -> Reached[S]:
        def stops(step: Ref) -> list[Setting[S]]:
            found = self.settings_by(step)
            if not found or (isinstance(step.value, With) and not nesting.is_inside(start, step)):
                return []
            return [each for each in found if each.state is None or wanted is None or wanted(each)]

        if any(_is_wrapped((self.aspect, site.value.function)) for site in nesting.sites(start)):
            return Reached([Setting(None, start)])
        enters = None if self.aspect.initial else partial(self._enters, start)
        found = look(start, lambda step: not self._is_in_bounds(step) or bool(stops(step)), enters=enters)
        inside = [step for step in found.hits if self._is_in_bounds(step)]
        settings = [
            *(each for step in inside for each in stops(step)),
            *(Setting[S](None, at) for at in found.unparsed),
        ]
        is_open = len(inside) < len(found.hits) or (found.reaches_end and not self._is_always_made())
        return Reached(settings, is_open, found.reaches_unseen)

    def _is_in_bounds(self, step: Ref) -> bool:
        if self.bounds is None or step == self.bounds:
            return True
        if isinstance(self.bounds.value, Loop):
            return nesting.is_inside(step, self.bounds)
        return nesting.site_beside(step, self.bounds) is not None

    def _is_always_made(self) -> bool:
        """Then the name is unbound on a path that passes none of its makers, as after an `if` with no `else`."""
        made = objects.objects(self.subject) if self.subject and self.aspect.initial else ()
        return bool(made) and all(isinstance(each.value, Call) for each in made)

    def _enters(self, start: Ref, step: Ref) -> bool:
        """Evaluation, logging and data loading make up most of a loop, and are not worth a search."""
        call = step.value
        if not isinstance(call, Call):
            return False
        if _may_speak_of((self.aspect, call.name)) or any(site.value is call for site in nesting.sites(start)):
            return True
        watched = filter(None, (self.subject, *self.companions))
        return any(handing.is_given(each, step, as_receiver=way) for each in watched for way in (False, True))


@remembered(on_cycle=())
def _settings_by(question: tuple[Aspect[Any], Ref | None, tuple[Ref, ...], Ref]) -> Sequence[Setting[Any]]:
    aspect, subject, companions, step = question
    verdicts = [(each.state, _concerns(aspect, each, subject)) for each in aspect.changes(step)]
    found = [Setting(state if verdict else None, step) for state, verdict in verdicts if verdict is not False]
    if found or not isinstance(step.value, Call) or any(state is not None for state, _ in verdicts):
        return found
    if subject and aspect.initial and (states := dict.fromkeys(_initial_states(aspect, subject, step))):
        return [Setting(state, step, is_creation=True) for state in states]
    watched = [each for each in (subject, *companions) if each]
    return (Setting(None, step),) if _may_change_unseen(aspect, step, step.value, watched) else ()


def _initial_states(aspect: Aspect[S], subject: Ref, step: Ref) -> Iterator[S | None]:
    """Of the objects that a call makes: itself, as one of several classes, or in a callee that no search enters."""
    assert aspect.initial is not None
    for maker in objects.objects(subject):
        sites = nesting.sites(maker)
        depth = next((index for index, each in enumerate(sites) if _stands_for(each.value, step.value)), None)
        if depth == 0:
            yield aspect.initial(step.at(maker.value))
        elif depth and not calls.helpers_called(step) and isinstance(maker.value, Call):
            is_changed = any(_speaks_of(aspect, each.value.function) for each in sites[:depth])
            yield None if is_changed else aspect.initial(maker)


def _stands_for(value: Value, step: Value) -> bool:
    return value is step or (
        isinstance(value, Call) and value.node is step.node and value.args is getattr(step, "args", None)
    )


def _concerns(aspect: Aspect[S], change: Change[S], subject: Ref | None) -> bool | None:
    if subject is None or change.target is None:
        return True
    return aspect.concerns(change, subject) if aspect.concerns else handing.reaches(change.target, subject)


def _may_change_unseen(aspect: Aspect[S], step: Ref, call: Call, watched: Sequence[Ref]) -> bool:
    frames = calls.helpers_called(step)
    if any(_hides_change(aspect, frame, watched) for frame in frames):
        return True
    if frames and not any(frame.function.body.is_broken for frame in frames):
        return False
    if call.name in aspect.kept_by or is_bystander(callee_name(call), call.name) or objects.unwrapped(step):
        return False
    callbacks = (resolve(each) for each in call.arguments if isinstance(each, Name | Attr))
    if any(isinstance(each, Function) and _makes_change(aspect, each) for each in callbacks):
        return True
    is_method = aspect.is_open_to_methods and call.is_discarded
    if is_method and any(handing.is_given(each, step, as_receiver=True) for each in watched):
        # Calling a layer or a stored function, as in `self.hook()`, hands over nothing.
        return step.at(call.func) in objects.objects(step.at(call.func))
    return any(handing.is_given(each, step) for each in watched) and not _calls_harmless_object(aspect, step)


def _calls_harmless_object(aspect: Aspect[S], step: Ref) -> bool:
    """It runs an instance of a class that never speaks of the aspect, such as a loss or one for early stopping."""
    owners = [frame.function.owner for frame in calls.callees(step)]
    return bool(owners) and all(
        owner and not any(_speaks_of(aspect, each) for each in classes.lineage(owner)) for owner in owners
    )


def _hides_change(aspect: Aspect[S], frame: Frame, watched: Sequence[Ref]) -> bool:
    """The callee makes a change, but not in the order in which its text reads: by a decorator, context or closure."""
    function, call = frame.function, frame.call
    if _is_wrapped((aspect, function)):
        return True
    if function.name == "__init__" and function.owner:
        hooks = (classes.method(classes.lineage(function.owner), name) for name in ("__enter__", "__exit__"))
        return any(each and _speaks_of(aspect, each) for each in hooks)
    if not _speaks_of(aspect, function):
        return False
    returned = (resolve(each.value) for each in function.body.returns if isinstance(each.value, Name))
    if any(isinstance(each, Function) and each.parent is function and _makes_change(aspect, each) for each in returned):
        return True
    if not (call and function.body.is_generator and _makes_change(aspect, function)):
        return False
    block = call.parent
    inside = (isinstance(block, With) and block.holds(site.value) for each in watched for site in nesting.sites(each))
    return not isinstance(block, With) or not watched or any(inside)


@remembered(on_cycle=False, in_any_run=True)
def _is_wrapped(question: tuple[Aspect[Any], Function]) -> bool:
    """One of the project's decorators may make a change around each of its calls."""
    aspect, function = question
    targets = (resolve(each.func if isinstance(each, Call) else each) for each in function.body.decorators)
    return any(isinstance(each, Function | Class) and _speaks_of(aspect, each) for each in targets)


def _makes_change(aspect: Aspect[S], function: Function) -> bool:
    steps = (*function.body.calls, *function.body.stores) if _speaks_of(aspect, function) else ()
    return any(True for step in steps for _ in aspect.changes(Ref(step)))


def _speaks_of(aspect: Aspect[S], code: Function | Class) -> bool:
    functions = code.methods if isinstance(code, Class) else [code]
    return any(function.mentions(word) for function in functions for word in aspect.words)


@remembered(on_cycle=True, in_any_run=True)
def _may_speak_of(question: tuple[Aspect[Any], str]) -> bool:
    """Some file that defines this name holds one of the aspect's words, or we cannot tell where it is defined."""
    aspect, name = question
    inquiry = current()
    defining = set(inquiry.program.files_mentioning(definition_word(name)))
    if not defining or inquiry.home.has_defining_word(definition_word(name)):
        return True
    return any(not defining.isdisjoint(inquiry.program.files_mentioning(word)) for word in sorted(aspect.words))
