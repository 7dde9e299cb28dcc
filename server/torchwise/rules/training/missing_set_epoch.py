from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Binding, Call, Const, Element, Loop, Param, Read, Return
from torchwise.flow.resolve import constants, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import events, loaders, model_runs
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING, needs={"for"}, fixes=["set-epoch"])
def missing_set_epoch(loop: Loop) -> Iterator[Finding]:
    """A shuffling `DistributedSampler` is read on every epoch, and never told the epoch.

    ## Why it matters
    The sampler seeds its shuffle with its epoch, so that all ranks agree on it. That stays 0 until `set_epoch` changes
    it. Every epoch then has the same batches in the same order, and each rank only ever sees the same shard.

    ## Example
    ```python
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, sampler=sampler)
    for epoch in range(10):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
    ```

    ## Instead
    ```python
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, sampler=sampler)
    for epoch in range(10):
        sampler.set_epoch(epoch)
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
    ```

    ## When to ignore
    When you want a fixed order. `shuffle=False` says so more plainly.
    """
    if not (isinstance(loop.node, cst.For) and loop.iterable and is_mentioned("DistributedSampler")):
        return
    is_managed = roles.is_test(loop.function) or roles.is_framework_method(loop.function)
    if is_managed or not any(_shuffling_samplers(Ref(loop.iterable))):
        return
    for context in nesting.contexts(loop):
        epochs = nesting.loops_around(context)
        sampler = next(_shuffling_samplers(context.at(loop.iterable)), None)
        if sampler and epochs and _needs_new_order(context, sampler) and not _is_told(sampler, context):
            yield Finding(
                loop.iterable,
                f"{quote(loaders.as_written(loop))} gives the same order on every epoch: "
                "`set_epoch` is never called on its `DistributedSampler`",
                related=[
                    Related(sampler, "The sampler is made here"),
                    Related(getattr(epochs[0].value, "iterable", None), "The loop over epochs"),
                ],
                fixes=[_fix(context, epochs[0], sampler)],
            )
            return


def _shuffling_samplers(iterable: Ref) -> Iterator[Ref]:
    for sampler in (each for maker in loaders.makers(iterable) for each in loaders.samplers(maker)):
        call = sampler.value
        if isinstance(call, Call) and callee_name(call) == loaders.DISTRIBUTED_SAMPLER and not call.has_unpacking:
            shuffle, seed = call.argument(3, "shuffle"), call.argument(4, "seed")
            is_remade = seed and not constants.constant(sampler.at(seed)) and nesting.loops_around(sampler)
            if not is_remade and (shuffle is None or constants.truth(sampler.at(shuffle)) is not False):
                yield sampler


def _needs_new_order(loop: Ref, sampler: Ref) -> bool:
    """It trains, or cycles through the loader for a caller. In an evaluation the order does not matter."""
    steps = [each.value for each in nesting.steps_in(loop)]
    if events.trains(loop) or (
        loop.value.loops() and any(isinstance(each, Return) and each.is_yield for each in steps)
    ):
        return True
    asked = sampler.value.keywords.get("shuffle") if isinstance(sampler.value, Call) else None
    runs_model = any(isinstance(each, Call) and model_runs.may_run_model(each) for each in steps)
    return isinstance(asked, Const) and not runs_model and grad_mode(loop).mode is Mode.ON


def _is_told(sampler: Ref, loop: Ref) -> bool:
    """A `set_epoch` that may be this sampler's is called in the epoch loop, or written in a file on the way."""
    sites = [each.value for ref in (sampler, loop) for each in nesting.sites(ref)]
    files = dict.fromkeys(site.function.module for site in sites)
    scopes = (inner for file in files for root in file.mentioning("set_epoch") for inner in root.with_nested())
    steps = [Ref(call) for scope in scopes for call in scope.body.calls]
    steps += (step for epochs in nesting.loops_around(loop) for step in nesting.steps_in(epochs))
    if any(file.mentioning("getattr") and file.mentioning("set_epoch") for file in files):
        return True
    return any(isinstance(each.value, Call) and _may_tell(each, each.value, sampler) for each in steps)


def _may_tell(step: Ref, call: Call, sampler: Ref) -> bool:
    if call.name != "set_epoch" or call.receiver is None:
        return False
    if call.args and isinstance(call.args[0], Const) and not call.loops():
        return False
    told = objects.objects(step.at(call.receiver))
    return not told or not all(
        callee_name(each) == loaders.DISTRIBUTED_SAMPLER and each.value is not sampler.value for each in told
    )


def _fix(context: Ref, epochs: Ref, sampler: Ref) -> Fix | None:
    loop = context.value
    assert isinstance(loop, Loop)
    loader, epoch = loaders.as_written(loop), _epoch_name(context, epochs)
    if not (isinstance(loader, Read) and loader.path and epoch):
        return None
    made = [each.value for each in loaders.makers(Ref(loader))]
    if not all(isinstance(each, Call) and "sampler" in each.keywords for each in made):
        return None
    options = [each for maker in loaders.makers(Ref(loader)) for each in _sampler_options(maker)]
    text = f"{loader.text}.sampler.set_epoch({epoch})"
    if any(callee_name(each) != loaders.DISTRIBUTED_SAMPLER for each in options):
        indent = statements.indent_step(loop.statement)
        text = f'if hasattr({loader.text}.sampler, "set_epoch"):\n{indent}{text}'
    # `enumerate(loader)` starts the workers, which draw the order at once.
    anchor = loader.statement
    is_repeated = epochs.value.function is not loop.function or (
        anchor.parent and epochs.value.statement in anchor.lineage()
    )
    return (
        unsafe("set-epoch", "Call `set_epoch` before each epoch", statements.insert_above(anchor, text))
        if is_repeated
        else None
    )


def _sampler_options(maker: Ref) -> list[Ref]:
    assert isinstance(maker.value, Call)
    return list(sources.sources(maker.at(maker.value.keywords["sampler"])))


def _epoch_name(context: Ref, epochs: Ref) -> str | None:
    """The variable of this function that holds the counter of the epoch loop."""
    outer = epochs.value
    if not (isinstance(outer, Loop) and outer.iterable and outer.element):
        return None
    if loaders.counter(epochs) is None or callee_name(outer.iterable) in ("enumerate", "zip"):
        return None
    for binding in context.value.function.body.values:
        is_counter = isinstance(binding, Binding) and isinstance(binding.value, Param | Element) and binding.name != "_"
        trail = sources.trail(context.at(binding), into_callers=False) if is_counter else ()
        if isinstance(binding, Binding) and any(each.value is outer.element for each in trail):
            return binding.name
    return None
