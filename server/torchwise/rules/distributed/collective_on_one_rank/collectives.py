"""The collectives that some calls lead to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import libcst as cst

from torchwise.flow.control import nesting, ranks
from torchwise.flow.control.ranks import Side
from torchwise.flow.control.versions import version_of
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Call, Const, Handler
from torchwise.flow.resolve import activations, calls, library_objects, objects, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, qualified_name
from torchwise.spec import frameworks as spec
from torchwise.spec.library import Collective


class Reach(NamedTuple):
    site: Call
    #: The site itself, or a call in a function that it leads to.
    collective: Ref


def may_lead_to_collective(call: Call) -> bool:
    """By the word index alone."""
    name = call.function.module.renames.get(call.name, call.name)
    return name in spec.COLLECTIVE_NAMES or (bool(name) and is_defined_in_project(name))


def reached(sites: Iterable[Call], side: Side, *, is_certain: bool = True) -> Iterator[Reach]:
    """With `is_certain`, a helper's collective counts only if no open condition inside that helper stands round it."""
    for site in sites:
        if not _is_ruled_out(Ref(site), side):
            yield from (Reach(site, each) for each in _collectives(Ref(site), side, is_certain))


def _collectives(ref: Ref, side: Side, is_certain: bool) -> Iterator[Ref]:
    current().spend()
    if _is_collective(ref):
        yield ref
    for frame in calls.helpers_called(ref):
        for call in filter(may_lead_to_collective, frame.function.body.calls):
            inner = Ref(call, frame)
            if not _is_ruled_out(inner, side) and not (is_certain and _is_optional(inner, side)):
                yield from _collectives(inner, side, is_certain)


def _is_ruled_out(ref: Ref, side: Side) -> bool:
    return any(ranks.takes(ref.at(each), side) is False for each in ref.value.guards())


def _is_optional(ref: Ref, side: Side) -> bool:
    """The caller may well know that the condition fails."""
    guards = (ref.at(each) for each in ref.value.guards() if not isinstance(each.statement.node, cst.Assert))
    is_asked = any(ranks.takes(each, side) is None and not nesting.is_periodic(each) for each in guards)
    return is_asked or any(isinstance(each, Handler) for each in ref.value.blocks())


def _is_collective(ref: Ref) -> bool:
    call = ref.value
    assert isinstance(call, Call)
    if call.function.module.renames.get(call.name, call.name) not in spec.COLLECTIVE_NAMES:
        return False
    name = library_objects.api_name(ref) or f".{call.name}"
    found = spec.collective(name)
    if found is None or (found.since and version_of(name.partition(".")[0]) < found.since):
        return False
    if found.only_with and not library_objects.is_on(ref, found.only_with):
        return False
    if found.unless and library_objects.is_on(ref, found.unless) is not False:
        return False
    return _is_for_all(ref, call, found) and not (found.needs_shards and not _is_sharded(ref, call))


def _is_for_all(ref: Ref, call: Call, found: Collective) -> bool:
    for made in objects.objects(ref.at(call.receiver)) if call.receiver and found.made_without else ():
        if isinstance(made.value, Call) and not _syncs_with_all(made, made.value, found.made_without):
            return False
    group = call.argument(found.group, "group") or call.keywords.get("process_group")
    groups = sources.local_sources(ref.at(group)) if group else ()
    is_world = (isinstance(each.value, Const) or qualified_name(each).endswith(".WORLD") for each in groups)
    return all(is_world) and not (found.group is not None and call.has_unpacking)


def _syncs_with_all(made: Ref, maker: Call, switch: str) -> bool:
    return bool(library_objects.is_on(made, switch, by_default=True)) and "process_group" not in maker.keywords


def _is_sharded(ref: Ref, call: Call) -> bool:
    model = call.argument(0, "model")
    for made in objects.objects(ref.at(model)) if model else ():
        takers = (use.passed_to for use in activations.module_uses(made).uses)
        if any(each and spec.shards_model(callee_name(each)) for each in chain([made.value], takers)):
            return True
    return False
