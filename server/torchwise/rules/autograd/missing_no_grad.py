from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import no_grad
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.definitions import Function
from torchwise.flow.training.idle_passes import IdlePass, Purpose, idle_passes
from torchwise.flow.training.no_grad_regions import Region, Risk, can_decorate, regions
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING, fixes=["with-block", "decorator"], yields_to=["graph-broken"])
def missing_no_grad(function: Function) -> Iterator[Finding]:
    """A forward pass that is never differentiated runs with autograd on.

    ## Why it matters
    Autograd keeps the activations of every layer for a backward pass that never comes. They stay for as long as the
    output, or anything computed from it, is referred to, and they often take more memory than the model.
    `eval()` does not turn autograd off, and `volatile=True` no longer does anything.

    ## Example
    ```python
    def accuracy(model, loader):
        model.eval()
        correct = 0
        for inputs, labels in loader:
            correct += (model(inputs).argmax(1) == labels).sum().item()
        return correct / len(loader.dataset)
    ```

    ## Instead
    ```python
    def accuracy(model, loader):
        model.eval()
        correct = 0
        for inputs, labels in loader:
            with torch.no_grad():
                correct += (model(inputs).argmax(1) == labels).sum().item()
        return correct / len(loader.dataset)
    ```

    ## Fix
    The first fix wraps the loop's body, or only the statement where the loop also does other work. It takes in the
    loop itself if that runs over a range, a list or a tensor: a loader or a generator may need gradients. The second
    decorates the function, if nothing in it needs a graph. A block never spans a `yield` or an `await`.

    Both are always unsafe. With autograd off, attention layers take a fused path that treats padding differently, and
    code that torchwise cannot see, or that is not written yet, may want the graph. There is no fix where a forward
    hook or an iterable is seen to need it.

    ## When to ignore
    When code that torchwise cannot see differentiates the output, or calls this function under `no_grad`.
    """
    passes = idle_passes(function)
    for region in regions(passes):
        yield Finding(
            region.passes[0].call,
            _message(region.passes[0]),
            related=list(_related(region.passes)),
            fixes=[_with_block(region), _decorator(function, passes)],
        )


def _message(idle: IdlePass) -> str:
    if idle.purpose is Purpose.TARGET:
        return (
            f"{quote(idle.call)} runs with autograd on, so backward computes gradients for a copy that no optimizer "
            "updates; run it under `torch.no_grad()`"
        )
    return f"{quote(idle.call)} keeps activations for a backward pass that never comes; run it under `torch.no_grad()`"


def _related(passes: Sequence[IdlePass]) -> Iterator[Related]:
    first = passes[0]
    yield Related(first.switch, "eval mode does not turn autograd off")
    yield Related(first.fate.backward, "backward runs through it here")
    yield from (Related(each.model_call, "the model runs here") for each in passes if each.model_call.frame)
    yield from (Related(each.call, "this pass needs no graph either") for each in passes[1:])


def _with_block(region: Region) -> Fix | None:
    if region.risk is Risk.BREAKS:
        return None
    header, changes = no_grad.wrap(region.first, region.last)
    return unsafe("with-block", f"Wrap in `{header}`", changes)


def _decorator(function: Function, passes: Sequence[IdlePass]) -> Fix | None:
    if not can_decorate(function, passes):
        return None
    decorator, changes = no_grad.decorate(function)
    return unsafe("decorator", f"Decorate `{function.name}` with `{decorator}`", changes)
