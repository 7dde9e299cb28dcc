from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Loop, Op
from torchwise.flow.resolve import classes, constants, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import events, loaders, model_runs
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.training import is_whole_dataset
from torchwise.spec.topics import Topic, suggests

_DDP = "torch.nn.parallel.DistributedDataParallel"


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
    for context in nesting.contexts(loop):
        made = loaders.makers(context.at(loop.iterable))
        if made and all(map(_reads_everything, made)) and events.trains(context) and (wrapper := _wrapper(context)):
            if _starts_ranks(context, wrapper) and not _is_seeded_per_rank(wrapper):
                yield Finding(
                    loop.iterable,
                    f"Every rank reads the whole of {quote(loaders.as_written(loop))}, "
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
    """It is indexed, and built from nothing that differs between ranks."""
    if cls := objects.class_of(dataset):
        lineage = classes.lineage(cls)
        is_indexed = classes.method(lineage, "__getitem__") and not classes.method(lineage, "__iter__")
        methods = [method for each in lineage for method in each.methods]
        inside = (Ref(value) for method in methods for value in method.body.values)
        if not is_indexed or any(each.mentions("random") for each in methods) or any(map(_differs_by_rank, inside)):
            return False
    elif not is_whole_dataset(callee_name(dataset)):
        return False
    return isinstance(dataset.value, Call) and not any(map(_differs_by_rank, nesting.inputs(dataset)))


def _differs_by_rank(part: Ref) -> bool:
    """It speaks of ranks, or is drawn at random with no common seed."""
    is_drawn = callee_name(part).startswith(("torch.rand", "numpy.random."))
    is_own = is_drawn and not part.value.function.module.mentioning("manual_seed")
    return is_own or suggests(getattr(part.value, "name", None) or "", Topic.SHARDING)


def _starts_ranks(loop: Ref, wrapper: Ref) -> bool:
    """Shared code may wrap a model on request. That counts for a program that itself deals in ranks."""
    files = [site.value.function.module for site in nesting.sites(loop)]
    is_named = any(file.mentioning(word) for file in files for word in ("distributed", "init_process_group"))
    return is_named or wrapper.value.function.module in files or not nesting.guards_around(wrapper)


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
        isinstance(each.value, Op) or _differs_by_rank(each) for call in seedings for each in nesting.inputs(Ref(call))
    )
