"""Whether the program may have switched off the gradients of some weights. It errs towards yes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from torchwise.flow import kinds, objects, sources
from torchwise.flow.autograd import timeline
from torchwise.flow.definitions import Function
from torchwise.flow.inquiry import Ref, fact, remembered
from torchwise.flow.modules import Module
from torchwise.flow.names import callee_name
from torchwise.flow.values import Attr, Call, Const, Element, Item, Part, Value

_WORDS = ("requires_grad", "requires_grad_", "detach_", "freeze")
#: Helpers of other files and libraries that are named for freezing. A name only ever silences a rule.
_FREEZER = re.compile(r"freez|frozen|requires?_grad|toggle_|disable_grad|detach_$")
_MEMBERS = re.compile(r"(?:named_)?(?:parameters|modules|children)$")
_MAX_CLIMB = 6


@fact(on_cycle=False)
def may_be_frozen(ref: Ref) -> bool:
    """Of a Module, a leaf, or the call of a layer."""
    owners = [*_owners(ref), *called_modules(ref)]
    around = [*timeline.sites(ref), *(each for owner in owners for each in objects.objects(owner))]
    functions = dict.fromkeys(site.value.function for each in around for site in timeline.sites(each))
    frozen = [
        *(each for module in dict.fromkeys(function.module for function in functions) for each in _in_file(module)),
        *(each for function in functions for each in _in_function(function)),
    ]
    # What is frozen may hold the weights, or be part of the nearest thing that does.
    return any(objects.is_part_of(owner, each) for each in frozen for owner in owners) or any(
        objects.is_part_of(each, owners[0]) for each in frozen if owners
    )


def called_modules(ref: Ref) -> list[Ref]:
    """What is called on the way to a value, innermost first. A stage of a Sequential is followed by the Sequential."""
    found = []
    for site in timeline.sites(ref):
        for call in dict.fromkeys((site.value, site.value.function.body.values[site.value.order])):
            if isinstance(call, Call) and not callee_name(call):
                found.append(site.at(call.func))
    return found


def _owners(ref: Ref, depth: int = 0) -> list[Ref]:
    """The Modules that a parameter is taken from, else the value itself."""
    found: list[Ref] = []
    for source in sources.sources(ref) if depth < _MAX_CLIMB else ():
        if (holder := _holder(source.value)) is not None:
            found += _owners(source.at(holder), depth + 1)
    is_layer_call = depth == 0 and isinstance(ref.value, Call) and not callee_name(ref)
    return found or ([] if is_layer_call else [ref])


def _holder(value: Value) -> Value | None:
    if isinstance(value, Element | Part | Item) or (isinstance(value, Attr) and value.name in ("weight", "bias")):
        return value.base
    if isinstance(value, Call) and _MEMBERS.match(value.name):
        return value.receiver
    return value.argument(0) if isinstance(value, Call) and value.name in ("list", "enumerate") else None


@remembered(on_cycle=())
def _in_file(module: Module) -> Sequence[Ref]:
    roots = dict.fromkeys(root for word in _WORDS for root in module.mentioning(word))
    return [each for root in roots for function in root.with_nested() for each in _in_function(function)]


@remembered(on_cycle=())
def _in_function(function: Function) -> Sequence[Ref]:
    return [owner for target in _targets(function) for owner in _owners(Ref(target), 1)]


def _targets(function: Function) -> Iterator[Value]:
    for store in function.body.stores:
        target = store.target
        is_flag = isinstance(target, Attr) and target.name == "requires_grad"
        if is_flag and not _is_true(store.value) and not kinds.is_module(target.base):
            yield target.base
    for call in function.body.calls:
        if call.name == "requires_grad_":
            yield from [call.receiver] if call.receiver and not all(map(_is_true, call.arguments)) else []
        elif _FREEZER.search(call.name):
            given = [each for each in call.args if not isinstance(each, Const)]
            yield from given or filter(None, [call.receiver])


def _is_true(value: Value) -> bool:
    return isinstance(value, Const) and value.value is True
