"""What a saved object is: a Module's state, a dict of such things, or a whole Module."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Delete, Element, Item, Store, Value
from torchwise.flow.models import members
from torchwise.flow.resolve import attributes, calls, classes, containers, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.flow.training import handling
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import PREPARING_METHODS
from torchwise.spec.training_stack import ONLOOKERS, WRAPPER_PREFIXES

#: The attributes of the wrappers round a Module, outermost first.
Prefix = tuple[str, ...]
_READERS = ONLOOKERS | {"load_state_dict", "len", "list", "deepcopy", "save_file"}


class Content(NamedTuple):
    #: For a state: whose it is.
    owner: Ref | None = None
    #: For a dict: what it holds.
    entries: Mapping[object, Ref] | None = None
    #: The dict has no other keys.
    is_closed: bool = False
    is_module: bool = False
    #: For a dict that a library writes: the key of the Module's state.
    state_key: str = ""


@fact(on_cycle=None)
def content(ref: Ref) -> Content | None:
    made = sources.sources(ref)
    if len(made) != 1:
        return None
    source, value = made[0], made[0].value
    if isinstance(value, Call) and callee_name(value) == "copy.deepcopy" and value.args:
        return content(source.at(value.args[0]))
    if isinstance(value, Call) and value.name == "state_dict" and value.receiver and not value.arguments:
        return Content(owner=source.at(value.receiver)) if is_left_as_it_is(uses.follow(source).uses) else None
    if not containers.is_mapping(source):
        return Content(is_module=True) if kinds.is_module(ref) else None
    held = containers.entries(source)
    written = {each.where for each in held}
    others = (use for use in uses.follow(source).uses if use.consumer.parent not in written)
    is_spread = any(isinstance(each, Element) for each in value.children())
    is_closed = not is_spread and all(isinstance(each.key, str) for each in held) and is_left_as_it_is(others)
    return Content(entries={each.key: each.value for each in held}, is_closed=is_closed)


def is_left_as_it_is(found: Iterable[Use]) -> bool:
    """No key of the mapping is added, dropped or renamed."""
    for use in found:
        step = use.consumer
        is_written = isinstance(step, Item) and isinstance(step.parent, Store | Delete) and step.parent.target is step
        is_changed = isinstance(step, Attr) and step.name in ("pop", "popitem", "update", "setdefault", "clear")
        if is_written or is_changed or (use.passed_to and use.passed_to.name not in _READERS):
            return False
    return True


@fact(on_cycle=frozenset[Prefix]())
def prefixes(module: Ref) -> frozenset[Prefix] | None:
    """Each that the keys of a Module's state may start with. None if we cannot tell."""
    if any(_is_still_to_come(each.value, module) for each in sources.trail(module)):
        return None
    found = [_prefixes(each) for each in sources.sources(module)]
    return None if None in found else frozenset(prefix for each in found for prefix in each or ())


def holding_attribute(whole: Ref, part: Ref) -> str | None:
    """The attribute in which one Module always keeps another of the same class as `part`, which is not its own."""
    made, wanted = objects.objects(whole), objects.classes_of(part)
    owner = objects.class_of(made[0]) if len(made) == 1 else None
    if owner is None or len(wanted) != 1 or not set(classes.lineage(owner)).isdisjoint(classes.lineage(wanted[0])):
        return None
    for frame in attributes.construction(made[0]):
        for store in (each for each in frame.function.body.stores if handling.holder_class(each) and not each.guards()):
            if objects.classes_of(Ref(store.value, frame)) == wanted and members.builds_weights(wanted[0]):
                return getattr(store.target, "name", None)
    return None


def _is_still_to_come(step: Value, read: Ref) -> bool:
    """A method reads an attribute that its caller assigns again afterwards, as a constructor that resumes may."""
    callers = (each.value for each in nesting.sites(read)[1:])
    return isinstance(step, Store) and any(
        each.function is step.function and each.order < step.order for each in callers
    )


def _prefixes(source: Ref) -> frozenset[Prefix] | None:
    value, name = source.value, callee_name(source)
    inner = objects.unwrapped(source)
    if isinstance(value, Call) and (name in WRAPPER_PREFIXES or name == "copy.deepcopy"):
        given = value.argument(0, "module") or value.keywords.get("model")
        held = None if given is None or "disable" in value.keywords else prefixes(source.at(given))
        added = (WRAPPER_PREFIXES[name],) if name in WRAPPER_PREFIXES else ()
        return held and frozenset((*added, *each) for each in held)
    if inner and isinstance(value, Attr):
        held = prefixes(inner)
        return held and frozenset(each[each.index(value.name) + 1 :] for each in held if value.name in each)
    if not isinstance(value, Call) or value.name in PREPARING_METHODS:
        return None
    if inner:
        return None if name else prefixes(inner)
    if cls := objects.class_of(source):
        is_wrapper = any(attributes.attribute_of((source, each)) for each in WRAPPER_PREFIXES.values())
        return frozenset({()}) if kinds.is_module(source) and not is_wrapper and not _has_own_state(cls) else None
    is_plain = kind_made_by(name) is Kind.MODULE and not calls.callees(source) and not name.startswith("torch.jit.")
    return frozenset({()}) if is_plain else None


def _has_own_state(cls: Class) -> bool:
    family = classes.lineage(cls)
    is_overridden = any(
        classes.method(family, each) for each in ("state_dict", "load_state_dict", "_load_from_state_dict")
    )
    return is_overridden or any(attributes.methods_mentioning(family, "register_load_state_dict_pre_hook"))
