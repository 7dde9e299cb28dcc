from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Loop, Op
from torchwise.flow.models import modes
from torchwise.flow.resolve import classes, constants, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import events, loaders, model_runs
from torchwise.rules.rule import Finding, Related, Severity, quote, rule

_DDP = "torch.nn.parallel.DistributedDataParallel"
_WHOLE_DATASET = re.compile(r"torchvision\.datasets\.\w+$|torch\.utils\.data\.TensorDataset$")
_SHARDING = re.compile(r"rank|shard|world|replica|partition|chunk", re.IGNORECASE)


@rule(Severity.WARNING, needs={"for"})
def missing_distributed_sampler(loop: Loop) -> Iterator[Finding]:
    """A `DistributedDataParallel` model trains from a loader that every rank reads whole.

    ## Why it matters
    DDP averages gradients, but does not split the data. Without a `DistributedSampler` every rank runs through the
    whole dataset, so an epoch is no faster than on one GPU. With the same seed, or without shuffling, all ranks even
    compute the same gradient.

    ## Example
    ```python
    model = nn.parallel.DistributedDataParallel(net)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    loader = torch.utils.data.DataLoader(dataset, shuffle=True)
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
    ```

    ## Instead
    ```python
    model = nn.parallel.DistributedDataParallel(net)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    loader = torch.utils.data.DataLoader(dataset, sampler=torch.utils.data.DistributedSampler(dataset))
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
    ```

    ## When to ignore
    When each rank is given its own files, or draws from the whole dataset with its own seed.
    """
    if not (isinstance(loop.node, cst.For) and loop.iterable and is_mentioned("DistributedDataParallel")):
        return
    if callee_name(loop.iterable) == "range" or roles.is_test(loop.function) or roles.uses_framework(loop.function):
        return
    if not any(callee_name(each) == loaders.DATA_LOADER for each in loaders.makers(loop.iterable)):
        return
    for context in modes.contexts(Ref(loop)):
        made = loaders.makers(context.at(loop.iterable))
        if made and all(map(_reads_everything, made)) and events.trains(context) and (wrapper := _wrapper(context)):
            if not _is_seeded_per_rank(wrapper):
                yield Finding(
                    loop.iterable,
                    f"Every rank reads the whole of {quote(loaders.iterated(loop) or loop.iterable)}, "
                    "since `DistributedDataParallel` does not split the data; give it a `DistributedSampler`",
                    related=[
                        Related(made[0], "The loader has no sampler"),
                        Related(wrapper, "The model is wrapped here"),
                    ],
                )
            return


def _reads_everything(maker: Ref) -> bool:
    call = maker.value
    if not (isinstance(call, Call) and callee_name(call) == loaders.DATA_LOADER) or len(call.args) > 3:
        return False
    dataset = call.argument(0, "dataset")
    if dataset is None or loaders.samplers(maker) or not _has_plain_options(maker, call):
        return False
    made = objects.objects(maker.at(dataset))
    return bool(made) and all(map(_is_whole, made))


def _has_plain_options(maker: Ref, call: Call) -> bool:
    if "**" not in call.keywords:
        return True
    return not call.function.module.mentioning("sampler") and not call.function.module.mentioning("batch_sampler")


def _is_whole(dataset: Ref) -> bool:
    """It is indexed, and nothing that it is built from speaks of ranks."""
    call = dataset.value
    if not isinstance(call, Call):
        return False
    if cls := objects.class_of(dataset):
        lineage = classes.lineage(cls)
        is_indexed = classes.method(lineage, "__getitem__") and not classes.method(lineage, "__iter__")
        methods = (method for each in lineage for method in each.methods)
        if not is_indexed or any(
            _SHARDING.search(each.unit.text) or each.mentions("random") for each in methods if each.body
        ):
            return False
    elif not _WHOLE_DATASET.match(callee_name(call)):
        return False
    parts = model_runs.inputs(dataset)
    return not any(_speaks_of_ranks(each) or _is_random(each) for each in parts)


def _speaks_of_ranks(part: Ref) -> bool:
    return _SHARDING.search(getattr(part.value, "name", None) or "") is not None


def _is_random(part: Ref) -> bool:
    """Each rank draws its own synthetic data."""
    return callee_name(part).startswith(("torch.rand", "numpy.random.")) and not part.value.function.module.mentioning(
        "manual_seed"
    )


def _wrapper(loop: Ref) -> Ref | None:
    """The call that wrapped a model which the loop runs."""
    for step in nesting.steps_in(loop):
        if isinstance(step.value, Call) and model_runs.may_run_model(step.value):
            pending = list(sources.sources(step.at(step.value.func)))
            for source in pending:
                if callee_name(source) == _DDP and not constants.is_dead(source):
                    return source
                inner = objects.unwrapped(source) if isinstance(source.value, Call) else None
                pending += [each for each in sources.sources(inner) if each not in pending] if inner else []
    return None


def _is_seeded_per_rank(wrapper: Ref) -> bool:
    seedings = (
        call
        for root in wrapper.value.function.module.mentioning("manual_seed")
        for call in root.body.calls
        if call.name == "manual_seed" and call.args
    )
    return any(
        isinstance(each.value, Op) or _speaks_of_ranks(each)
        for call in seedings
        for each in model_runs.inputs(Ref(call))
    )
