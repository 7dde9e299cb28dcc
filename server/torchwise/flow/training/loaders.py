"""The DataLoader that a loop reads, and its sampler."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Loop, Value
from torchwise.flow.resolve import objects, sources
from torchwise.flow.resolve.containers import ITERATION_WRAPPERS
from torchwise.flow.resolve.names import callee_name

DATA_LOADER = "torch.utils.data.DataLoader"
DISTRIBUTED_SAMPLER = "torch.utils.data.DistributedSampler"

READ_THEIR_ARGUMENT = (ITERATION_WRAPPERS - {"itertools.cycle", "list", "tuple", "sorted"}) | {"enumerate", "zip"}


def iterated(loop: Loop) -> Value | None:
    """What a loop reads, as written: `loader` in `enumerate(tqdm(loader))`, also through a variable."""
    value = loop.iterable
    while value is not None:
        made = sources.local_sources(value)
        call = made[0].value if len(made) == 1 and made[0].value.function is loop.function else None
        if not (isinstance(call, Call) and call.args and callee_name(call) in READ_THEIR_ARGUMENT):
            return value
        value = call.args[0]
    return None


@fact(on_cycle=())
def makers(iterable: Ref) -> Sequence[Ref]:
    """The sources of an iterable, seen through `enumerate`, progress bars and the like, but not through `prepare`."""
    found: list[Ref] = []
    for source in sources.sources(iterable):
        call = source.value
        if isinstance(call, Call) and call.args and callee_name(call) in READ_THEIR_ARGUMENT:
            found += makers(source.at(call.args[0]))
        else:
            found.append(source)
    return found


def samplers(maker: Ref) -> Sequence[Ref]:
    """The sources of the sampler that a loader is built with, also inside a BatchSampler."""
    call = maker.value
    if not isinstance(call, Call):
        return ()
    given = call.argument(3 if callee_name(call) == DATA_LOADER else None, "sampler")
    found = list(objects.objects(maker.at(given))) if given else []
    for batcher in (
        objects.objects(maker.at(call.keywords["batch_sampler"])) if "batch_sampler" in call.keywords else ()
    ):
        inner = batcher.value.argument(0, "sampler") if isinstance(batcher.value, Call) else None
        is_plain = inner and callee_name(batcher) == "torch.utils.data.BatchSampler"
        found += objects.objects(batcher.at(inner)) if inner and is_plain else [batcher]
    return found
