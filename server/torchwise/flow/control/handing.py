"""Which objects a call is given, and which objects hold one another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Choice, Collection, Const, Element, Item, Name, Param, Part, Read
from torchwise.flow.resolve import calls, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.pytorch.modes import copies_module


def reaches(target: Ref, subject: Ref) -> bool | None:
    """Whether what is done to `target` is done to all of `subject`, or to none of it. Else None."""
    if objects.is_part_of(subject, target) or _is_held_by((subject, target)):
        return True
    is_partial = objects.is_part_of(target, subject) or _is_held_by((target, subject))
    return None if is_partial or _is_anonymous(target) or _is_anonymous(subject) else False


def is_given(subject: Ref, call: Ref, *, as_receiver: bool = False) -> bool:
    """The call gets the object, or something that holds it.

    Names are compared first, since asking what every argument is would mean reading each model that made one.
    """
    value = call.value
    assert isinstance(value, Call)
    given = [value.receiver] if as_receiver else value.arguments
    is_near = nesting.site_beside(call, nesting.sites(subject)[-1]) is not None
    names = _spellings((subject, not is_near))
    reads = (each for argument in given if argument for each in _aliases(call.at(argument)))
    return any(getattr(each.value, "name", "") in names and objects.is_part_of(subject, each) for each in reads)


@remembered(on_cycle=frozenset[str]())
def _spellings(question: tuple[Ref, bool]) -> frozenset[str]:
    """The names that an object and its holders go by."""
    ref, into_callers = question
    names: set[str] = set()
    for each in sources.trail(ref, into_callers=into_callers):
        value = each.value
        names.update([value.name] if isinstance(value, Name | Attr) else ())
        inner = each.at(value.base) if isinstance(value, Attr | Item) else objects.unwrapped(each)
        names.update(_spellings((inner, into_callers)) if inner else ())
    return frozenset(names)


@fact(on_cycle=())
def _aliases(ref: Ref) -> Sequence[Ref]:
    """The reads that an argument stands for or lists, as far as no call has to be followed."""
    value = ref.value
    found: list[Ref | None] = []
    if isinstance(value, Read):
        found += (ref.at(each.value) for each in value.definitions if each)
    elif isinstance(value, Param) and ref.frame:
        found.append(calls.argument_for(value, ref.frame))
    elif isinstance(value, Collection | Choice | Element):
        found += map(ref.at, value.children())
    elif isinstance(value, Call | Part):
        found.append(objects.unwrapped(ref))
    own = [ref] if isinstance(value, Read) else []
    return list(dict.fromkeys([*own, *(each for part in found if part for each in _aliases(part))]))


@remembered(on_cycle=False)
def _is_held_by(pair: tuple[Ref, Ref]) -> bool:
    """The first was given to the call that made the second, as in `Seq2Seq(encoder, decoder)`."""
    part, whole = pair
    makers = (each for each in objects.objects(whole) if not copies_module(callee_name(each)))
    return any(
        objects.is_part_of(part, each) or _is_held_by((part, each)) for maker in makers for each in given_to(maker)
    )


def given_to(call: Ref) -> Iterator[Ref]:
    """The arguments that exist apart from the call, also inside a list."""
    for argument in call.value.arguments if isinstance(call.value, Call) else ():
        items = argument.items if isinstance(argument, Collection) else [argument]
        yield from (call.at(each) for each in items if isinstance(each, Read | Element))


def _is_anonymous(ref: Ref) -> bool:
    """It is taken from a container or looked up by name, so it may be any object."""
    return any(
        isinstance(value, Element)
        or (isinstance(value, Item) and not isinstance(value.index, Const))
        or (isinstance(value, Part) and isinstance(value.base, Element))
        or callee_name(value) == "getattr"
        for value, _ in objects.objects(ref)
    )
