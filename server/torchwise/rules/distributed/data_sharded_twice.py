from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import ranks
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Value
from torchwise.flow.resolve import classes, constants, library_objects, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import loaders
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec import frameworks as spec


@rule(Severity.WARNING, on={*spec.LOADER_SHARDER_NAMES, "DistributedSampler"})
def data_sharded_twice(call: Call) -> Iterator[Finding]:
    """Data that is already split between the ranks is split again.

    ## Why it matters
    Accelerate's `prepare` gives each process a part of a loader's batches, whatever its sampler is. With a
    `DistributedSampler` too, each of n processes gets 1/n² of the data: on 8 GPUs an epoch skips seven samples in
    eight. The same happens where a sampler or a framework splits a dataset that holds only this rank's shard.

    ## Example
    ```python
    from accelerate import Accelerator

    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = Accelerator().prepare(torch.utils.data.DataLoader(dataset, sampler=sampler))
    ```

    ## Instead
    ```python
    from accelerate import Accelerator

    loader = Accelerator().prepare(torch.utils.data.DataLoader(dataset, shuffle=True))
    ```

    ## When to ignore
    When the two split along different groups of processes. Lightning and Fabric keep a `DistributedSampler` and add
    none, so that is not reported.
    """
    for second, split in () if roles.is_test(call.function) else _split_twice(Ref(call), call):
        yield Finding(
            second,
            f"{quote(call.func)} splits {quote(second)} between the ranks, which {quote(_called(split))} has done "
            "already, so most samples are never seen",
            related=[Related(split, "The data is first split here")],
        )


def _called(split: Ref) -> Value:
    return split.value.func if isinstance(split.value, Call) else split.value


def _split_twice(ref: Ref, call: Call) -> Iterator[tuple[Value, Ref]]:
    if _is_splitting_sampler(ref):
        dataset = call.argument(0, "dataset")
        yield from [(dataset, split)] if dataset and (split := _shard(ref.at(dataset))) else ()
        return
    sharder = spec.loader_sharder(library_objects.api_name(ref))
    if sharder is None or (sharder.switch and not library_objects.is_on(ref, sharder.switch, by_default=True)):
        return
    for argument in call.args:
        for maker in objects.objects(ref.at(argument)):
            if isinstance(maker.value, Call) and callee_name(maker) == loaders.DATA_LOADER:
                sampler = next(filter(_is_splitting_sampler, loaders.samplers(maker)), None)
                dataset = maker.value.argument(0, "dataset")
                shard = _shard(maker.at(dataset)) if dataset and not sampler else None
                if split := shard or (None if sharder.respects_sampler else sampler):
                    yield argument, split
                    break


def _is_splitting_sampler(made: Ref) -> bool:
    call, cls = made.value, objects.class_of(made)
    is_heir = cls and loaders.DISTRIBUTED_SAMPLER in classes.library_bases(cls)
    if not (isinstance(call, Call) and (is_heir or callee_name(call) == loaders.DISTRIBUTED_SAMPLER)):
        return False
    replicas = call.argument(None if cls else 1, "num_replicas")
    return replicas is None or getattr(constants.constant(made.at(replicas)), "value", None) != 1


def _shard(dataset: Ref) -> Ref | None:
    """The call that has cut a dataset down to this rank's part."""
    for made in objects.objects(dataset):
        call = made.value
        if isinstance(call, Call):
            index = call.argument(1, "index") if call.name == "shard" and call.receiver else None
            if spec.shards_dataset(callee_name(call)) or (index and ranks.is_rank(made.at(index))):
                return made
    return None
