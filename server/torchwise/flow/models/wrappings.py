"""A wrapper round a model, and the calls that run the model through it or past it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Part, Store
from torchwise.flow.resolve import objects, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.spec.names import PREPARING_METHODS


class Wrapping(NamedTuple):
    call: Ref
    #: The argument, and the expression for its wrapper.
    inner: Ref
    outer: Ref


class Ways(NamedTuple):
    #: The uses of the wrapper, and those of the model that do not go through it.
    through: Sequence[Use]
    past: Sequence[Use]
    #: We lose sight of the wrapper somewhere.
    escapes: bool


def wrappings(ref: Ref) -> Iterator[Wrapping]:
    """For a call that wraps its first argument, or each of them. A result that is not unpacked is left out."""
    call = ref.value
    assert isinstance(call, Call)
    if callee_name(call) or len(call.args) == 1:
        inner = call.argument(0, "module") or call.keywords.get("model")
        yield from [Wrapping(ref, ref.at(inner), ref)] if inner else ()
        return
    for part in uses.consumers(call):
        if isinstance(part, Part) and (inner_ref := objects.unwrapped(ref.at(part))):
            yield Wrapping(ref, inner_ref, ref.at(part))


def ways(wrapping: Wrapping) -> Ways:
    outer = uses.follow(wrapping.outer, _same_layer)
    opened = [use.ref.at(inner) for use in outer.uses if (inner := _opening(use))]
    # What holds the wrapper on some path, as `self.net` after `self.net = wrap(self.net)`, is no way past it.
    wrapped = {use.ref for use in (*outer.uses, *outer.passages)}

    def onward(use: Use) -> list[Ref]:
        return [] if use.consumer is wrapping.call.value or use.ref in wrapped else _same_layer(use)

    starts = [*_holders(wrapping.inner), *opened]
    past = (use for start in starts for use in uses.follow(start, onward).uses if use.ref not in wrapped)
    through = [use for use in outer.uses if not _opening(use)]
    return Ways(through, list(dict.fromkeys(past)), not all(map(_is_kept, outer.escapes)))


def _is_kept(escape: Ref) -> bool:
    """It is stored in an attribute of `self` that nothing reads."""
    target = escape.value.target if isinstance(escape.value, Store) else None
    return isinstance(target, Attr) and objects.is_self(target.base)


def running_call(use: Use) -> Ref | None:
    """The call of the model itself, or of one of its methods."""
    is_called = isinstance(use.consumer, Call) and use.consumer.func is use.ref.value
    call = None if use.wrapping else use.consumer if is_called else use.method_call
    return use.ref.at(call) if call else None


@fact(on_cycle=())
def preparations(ref: Ref) -> Sequence[Ref]:
    """The calls of `prepare` and its kin that an object has passed through."""
    found: list[Ref] = []
    for source in sources.sources(ref):
        if inner := objects.unwrapped(source):
            call = source.value.base if isinstance(source.value, Part) else source.value
            is_preparing = isinstance(call, Call) and call.name in PREPARING_METHODS
            found += [*([source.at(call)] if is_preparing else []), *preparations(inner)]
    return list(dict.fromkeys(found))


def _holders(inner: Ref) -> list[Ref]:
    """Where the model starts, and each `.to()` or the like on the way, whose result is the same model."""
    found = list(sources.sources(inner))
    for source in found:
        is_move = isinstance(source.value, Call) and not callee_name(source)
        if is_move and (held := objects.unwrapped(source)):
            found += [each for each in sources.sources(held) if each not in found]
    return found


def _same_layer(use: Use) -> list[Ref]:
    """The result of `.to()`, `torch.compile` or another wrapper, whose call still runs this one."""
    call = None if use.wrapping or _opening(use) else use.method_call or use.passed_to
    results = [call, *uses.consumers(call)] if call else []
    return [
        use.ref.at(each)
        for each in results
        if not isinstance(each, Attr) and objects.unwrapped(use.ref.at(each)) == use.ref
    ]


def _opening(use: Use) -> Attr | Call | None:
    """`wrapper.module`, or `unwrap_model(wrapper)`."""
    taker = None if use.wrapping else use.consumer
    if isinstance(taker, Attr):
        return taker if taker.name == "module" else None
    return taker if isinstance(taker, Call) and use.passed_to and taker.name.startswith("unwrap") else None
