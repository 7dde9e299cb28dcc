"""What a loop runs over: a count, or a DataLoader with its sampler."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Element, Loop, Value
from torchwise.flow.resolve import calls, objects, sources
from torchwise.flow.resolve.containers import ITERATION_WRAPPERS
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.pytorch.training import COUNTERS

DATA_LOADER = "torch.utils.data.DataLoader"
DISTRIBUTED_SAMPLER = "torch.utils.data.DistributedSampler"

READ_THEIR_ARGUMENT = (ITERATION_WRAPPERS - {"itertools.cycle", "list", "tuple", "sorted"}) | {"enumerate", "zip"}


def iterated(loop: Ref) -> Ref | None:
    """What a `for` runs over: `loader` in `enumerate(progress_bar(loader))`, also through variables."""
    return next(reversed(list(_wrappings(loop))), None)


def as_written(loop: Loop) -> Value:
    """Like `iterated`, as far as the loop's own function shows it."""
    return [loop, *(each.value for each in _wrappings(Ref(loop)) if each.value.function is loop.function)][-1]


def counter(loop: Ref) -> Ref | None:
    """The `range(...)` that a loop runs over."""
    over = iterated(loop)
    made = sources.local_sources(over) if over else ()
    return made[0] if len(made) == 1 and callee_name(made[0]) in COUNTERS else None


def runs_over_batches(loop: Ref) -> bool:
    """As opposed to counting epochs or runs."""
    counted = counter(loop)
    if counted is None:
        return iterated(loop) is not None
    assert isinstance(counted.value, Call)
    return len(counted.value.args) == 3 or any(callee_name(each) == "len" for each in nesting.ingredients(counted))


def takes_batch(call: Ref, loop: Ref) -> bool:
    """An argument of the call is computed from the loop's element."""
    parts = [part for each in _wrappings(loop) for part in each.value.walk()]
    return any(isinstance(each.value, Element) and each.value.base in parts for each in nesting.inputs(call))


def _wrappings(loop: Ref) -> Iterator[Ref]:
    iterable = getattr(loop.value, "iterable", None)
    found, seen = loop.at(iterable) if iterable else None, set()
    while found and found not in seen:
        yield found
        seen.add(found)
        made = sources.local_sources(found)
        found = _wrapped(made[0]) if len(made) == 1 else None


def _wrapped(source: Ref) -> Ref | None:
    call = source.value
    inner = (
        call.argument(0, "iterable") if isinstance(call, Call) and callee_name(call) in READ_THEIR_ARGUMENT else None
    )
    return source.at(inner) if inner else None


@fact(on_cycle=())
def makers(iterable: Ref) -> Sequence[Ref]:
    """The sources of an iterable, seen through `enumerate`, progress bars and the like, but not through `prepare`."""
    pairs = ((source, _wrapped(source)) for source in sources.sources(iterable))
    return [each for source, inner in pairs for each in (makers(inner) if inner else [source])]


def samplers(maker: Ref) -> Sequence[Ref]:
    """The sources of the sampler that a loader is built with, also inside a BatchSampler."""
    call = maker.value
    if not isinstance(call, Call):
        return ()
    given = calls.option(maker, 3 if callee_name(call) == DATA_LOADER else None, "sampler")
    found = list(objects.objects(given)) if given else []
    for batcher in (
        objects.objects(maker.at(call.keywords["batch_sampler"])) if "batch_sampler" in call.keywords else ()
    ):
        inner = batcher.value.argument(0, "sampler") if isinstance(batcher.value, Call) else None
        is_plain = inner and callee_name(batcher) == "torch.utils.data.BatchSampler"
        found += objects.objects(batcher.at(inner)) if inner and is_plain else [batcher]
    return found
