"""A wrapper round a model, and the calls that run the model through it or past it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Part, Store
from torchwise.flow.resolve import constants, objects, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.spec.names import PREPARING_METHODS


class Wrapping(NamedTuple):
    call: Ref
    #: The argument, and the expression for its wrapper.
    inner: Ref
    outer: Ref


class Ways:
    """Where a wrapper and its model go."""

    def __init__(self, wrapping: Wrapping, *, is_parallel: bool) -> None:
        """`.module` and `unwrap_model` take off only a wrapper that `is_parallel`. Any other stays on."""
        self._wrapping = wrapping
        self._outer = uses.follow(wrapping.outer, _same_layer if is_parallel else _same_model)
        self._opened = [use.ref.at(inner) for use in self._outer.uses if is_parallel and (inner := _opening(use))]
        certain = (uses.follow(each, _same_layer) for each in self._opened if _always_opens(each, wrapping))
        self._bare = {use.ref for found in certain for use in (*found.uses, *found.passages)}
        #: The uses of the wrapper.
        self.through = [use for use in self._outer.uses if not (_opening(use) or use.ref in self._bare)]
        #: We lose sight of the wrapper somewhere.
        self.escapes = not all(map(_is_kept, self._outer.escapes))

    @cached_property
    def past(self) -> Sequence[Use]:
        """The uses of the model that do not go through the wrapper. These cost more to find."""
        outer, call = self._outer, self._wrapping.call.value
        # What holds the wrapper on some path, as `self.net` after `self.net = wrap(self.net)`, is no way past it.
        wrapped = {use.ref for use in (*outer.uses, *outer.passages)} - self._bare

        def onward(use: Use) -> list[Ref]:
            return [] if use.consumer is call or use.ref in wrapped else _same_layer(use)

        starts = (*_holders(self._wrapping.inner), *self._opened)
        found = (use for start in starts for use in uses.follow(start, onward).uses)
        return list(dict.fromkeys(use for use in found if use.ref not in wrapped))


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


def _always_opens(opening: Ref, wrapping: Wrapping) -> bool:
    """`net.module if is_wrapped else net` is bare either way, if that test tells whether `net` is wrapped."""
    theirs = wrapping.call.value.guards()
    return callee_name(opening) == "getattr" or any(
        guard.taken
        and (
            callee_name(guard.test) in ("isinstance", "hasattr")
            or any(each.taken and constants.is_same_expression(each.test, guard.test) for each in theirs)
        )
        for guard in opening.value.guards()[-1:]
    )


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


def _same_model(use: Use) -> list[Ref]:
    return [use.ref.at(inner)] if (inner := _opening(use)) else _same_layer(use)


def _opening(use: Use) -> Attr | Call | None:
    """`wrapper.module`, or `unwrap_model(wrapper)`."""
    taker = None if use.wrapping else use.consumer
    if isinstance(taker, Attr):
        return taker if taker.name == "module" else None
    if not (isinstance(taker, Call) and use.passed_to):
        return None
    is_lookup = callee_name(taker) == "getattr" and getattr(taker.argument(1), "value", None) == "module"
    return taker if is_lookup or taker.name.startswith("unwrap") else None
