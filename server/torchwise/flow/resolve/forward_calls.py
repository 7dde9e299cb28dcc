"""Where a Module is called, which `callers` does not find for its `forward`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, remembered
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import callers, calls, uses
from torchwise.spec.names import RETURN_THEIR_MODULE


@remembered(on_cycle=())
def forward_frames(function: Function) -> Sequence[Frame]:
    """Some of the activations of a `forward`: the calls of instances that its own file makes."""
    cls = function.owner
    if cls is None or function.name != "forward":
        return ()
    found: list[Frame] = []
    for root in function.module.mentioning(cls.name):
        reads = (read for inner in root.with_nested() for read in inner.body.reads_of(cls.name))
        for made in (read.parent for read in reads if isinstance(read.parent, Call) and read.parent.func is read):
            for use in uses.follow(made, _same_module).uses:
                if isinstance(use.consumer, Call) and use.consumer.func is use.ref.value:
                    found += [each for each in calls.callees(use.ref.at(use.consumer)) if each.function is function]
    return found[: callers.MAX_CALL_SITES]


def _same_module(use: uses.Use) -> Iterator[Ref]:
    if (call := use.method_call) and call.name in RETURN_THEIR_MODULE:
        yield use.ref.at(call)
