from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import expressions, imports, statements, training
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Loop, Return, Value
from torchwise.flow.resolve import classes, constants, objects, roles, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import hooks, loaders, repetition
from torchwise.flow.training.events import Action, events_beside, events_in
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.training_stack import RANDOM_WORDS, TRAINING_HOOK


@rule(Severity.WARNING, on={"iter"}, fixes=["hoist"])
def loader_restarted_each_step(call: Call) -> Iterator[Finding]:
    """`next(iter(loader))` on every training step takes the first batch again and again.

    ## Why it matters

    `iter(loader)` starts a new pass over the data. A loader that does not shuffle then gives its first batch each
    time, and the model fits that one batch. The loss falls faster than it should.

    ## Example

    ```python
    loader = torch.utils.data.DataLoader(dataset, batch_size=8)
    for step in range(1000):
        inputs, targets = next(iter(loader))
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    ```

    ## Instead

    ```python
    import itertools

    loader = torch.utils.data.DataLoader(dataset, batch_size=8)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step in range(1000):
        inputs, targets = next(batches)
        optimizer.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    ```

    ## Fix

    Makes one iterator before the loop, which starts over when the data runs out. It is unsafe because it changes what
    the model learns.

    ## When to ignore

    When the model is meant to overfit one batch, or one batch holds all the data.
    """
    drawn = _only_draw(call) if callee_name(call) == "iter" and len(call.args) == 1 else None
    if drawn and not roles.is_test(call.function):
        found = nesting.activations(call, nesting.loops_around)
        yield from islice((finding for each in found for finding in _restarted(each, call, drawn)), 1)


def _only_draw(iterator: Call) -> Call | None:
    """The call that takes one batch, if that is all which is done with the iterator."""
    taken: Value = iterator
    if isinstance(holder := iterator.parent, Binding):
        if len(holder.reads) != 1 or holder.reads[0].definitions != (holder,):
            return None
        taken = holder.reads[0]
    use = taken.parent
    draw = use.parent if isinstance(use, Attr) else use
    is_draw = isinstance(draw, Call) and draw.name in ("next", "__next__") and draw.loops() == iterator.loops()
    return draw if is_draw and isinstance(draw, Call) else None


def _restarted(ref: Ref, call: Call, drawn: Call) -> Iterator[Finding]:
    loader, loops = ref.at(call.args[0]), nesting.loops_around(ref)
    outermost = nesting.sites(ref)[-1]
    made = objects.objects(loader) if loops or hooks.is_hook(outermost.value.function, TRAINING_HOOK) else ()
    if not (made and all(map(_keeps_order, made)) and conditions.may_run(ref)):
        return
    if repetition.varies(loader, loops[0]) if loops else not all(map(_is_set_up, made)):
        return
    passes = [each.at for each in events_in(loops[0], Action.BACKWARD)] if loops else _passes_of_hook(outermost)
    trained = (each for each in passes if any(part.value is drawn for part in (each, *nesting.inputs(each))))
    for use in (*islice(_yields(ref.at(drawn)), 1), *trained):
        if not conditions.extra_guards(ref, use):
            yield Finding(
                drawn,
                f"{quote(call)} starts over on every step, so the model trains on the first batch alone",
                related=[Related(made[0], "The loader does not shuffle")],
                fixes=[_hoist(call)],
                witnesses=[ref, use],
            )


def _is_set_up(loader: Ref) -> bool:
    """It is made once, before the first batch."""
    function = nesting.sites(loader)[-1].value.function
    return function.is_module_level or function.name in ("__init__", "setup") or function.owner is None


def _passes_of_hook(site: Ref) -> list[Ref]:
    """A framework calls its training hook for each batch, and backpropagates the result."""
    return [*hooks.results(site.value.function), *(each.at for each in events_beside(site, Action.BACKWARD))]


def _yields(batch: Ref) -> Iterator[Ref]:
    """Where a generator hands the batch out, as one of an endless stream."""
    passages = uses.follow(batch).passages if batch.value.function.body.is_generator else ()
    return (use.ref for use in passages if isinstance(use.consumer, Return) and use.consumer.is_yield)


def _keeps_order(made: Ref) -> bool:
    call = made.value
    if not isinstance(call, Call) or callee_name(call) != loaders.DATA_LOADER or call.has_unpacking:
        return False
    shuffle, size, dataset = call.argument(2, "shuffle"), call.argument(1, "batch_size"), call.argument(0, "dataset")
    if (shuffle and constants.truth(made.at(shuffle)) is not False) or dataset is None:
        return False
    if any(callee_name(each) != "torch.utils.data.SequentialSampler" for each in loaders.samplers(made)):
        return False
    sizes = nesting.ingredients(made.at(size)) if size else ()
    if any(callee_name(each) == "len" or getattr(each.value, "name", "") in ("shape", "size") for each in sizes):
        return False
    methods = (
        each for cls in objects.classes_of(made.at(dataset)) for base in classes.lineage(cls) for each in base.methods
    )
    return not any(
        each.name == "__iter__" or (each.name != "__init__" and any(map(each.mentions, RANDOM_WORDS)))
        for each in methods
    )


def _hoist(call: Call) -> Fix | None:
    loader = call.args[0]
    loops: list[Loop] = [each for each in call.loops() if training.is_available(loader, each.statement)]
    name = next((each for each in ("batches", "batch_stream") if not call.function.module.mentioning(each)), None)
    if not (loops and name) or isinstance(call.parent, Attr) or any(isinstance(each, Call) for each in loader.walk()):
        return None
    if isinstance(call.parent, Binding) or loops[-1].statement is call.statement:
        return None
    chain, repeat = (imports.spell(f"itertools.{each}", call) for each in ("chain", "repeat"))
    made = statements.insert_above(
        loops[-1].statement, f"{name} = {chain.text}.from_iterable({repeat.text}({loader.text}))"
    )
    return unsafe("hoist", "Use one iterator", made, expressions.replace(call, name), chain.changes, repeat.changes)
