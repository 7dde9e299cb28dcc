from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from torchwise.fixes import no_grad
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.training.idle_losses import lacks_backward
from torchwise.rules.autograd.missing_no_grad.cost import is_costly
from torchwise.rules.autograd.missing_no_grad.idle_passes import IdlePass, idle_pass, idle_passes, stands_in_training
from torchwise.rules.autograd.missing_no_grad.regions import Region, can_decorate, regions
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(
    Severity.WARNING,
    fixes=["with-block", "decorator"],
    yields_to=[
        "graph-broken",
        "target-not-detached",
        "wrong-call",
        "broken-protocol",
        "shape-mismatch",
        "dtype-mismatch",
    ],
)
def missing_no_grad(call: Call) -> Iterator[Finding]:
    """A forward pass that is never differentiated runs with autograd on.

    ## Why it matters
    Autograd keeps the activations of every layer for a backward pass that never comes. They stay for as long as the
    output, or anything computed from it, is referred to, and they often take more memory than the model.
    `eval()` does not turn autograd off, and `volatile=True` no longer does anything.

    It is a warning for evaluation over data, a repeated pass after `eval()`, results that are kept with their graphs,
    and prediction with loaded weights. It is a hint where little is lost: a probe, a demo, a single sample or action,
    a pass that runs once, a target beside the training step, or samples that go one by one through a model with
    no convolution or attention. Each evaluation is reported once. A training step whose `backward()` or `return loss`
    was forgotten is left to `step-without-backward` and `training-step-returns-nothing`.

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
    passes = idle_passes(call) if idle_pass(call) else []
    groups = (each for each in _evaluations(regions(passes)) if any(one.call is call for one in _members(each)))
    members = _members(group := next(groups, []))
    costly = next((each for each in members if attempt(is_costly, each.call, False)), None)
    if members and (shown := costly or members[0]).call is call and not attempt(lacks_backward, Ref(call), False):
        yield Finding(
            shown.call,
            _message(shown),
            related=list(_related(shown, members)),
            fixes=[_with_blocks(group), _decorator(call.function, passes)],
            severity=None if costly else Severity.HINT,
        )


def _members(group: Sequence[Region]) -> list[IdlePass]:
    return [each for region in group for each in region.passes]


def _evaluations(found: Sequence[Region]) -> list[list[Region]]:
    """Regions that share a cause are one fault."""
    groups: list[tuple[set[Hashable], list[Region]]] = []
    for region in found:
        cell = region.first.place.span.cell  # a fix stays in its own cell
        causes = {(cause, cell) for each in region.passes for cause in _causes(each)}
        group = next((each for each in groups if each[0] & causes), None)
        if group is None:
            groups.append(group := (set(), []))
        group[0].update(causes)
        group[1].append(region)
    return [members for _, members in groups]


def _causes(idle: IdlePass) -> Iterator[Hashable]:
    """The pass inside a helper, and what lacks a `no_grad`: a function, a loop, or the statements after an `eval()`."""
    function, loops = idle.call.function, idle.call.loops()
    yield idle.model_call.value
    if not (function.is_module_level or function.mentions("backward")):
        yield function
    elif loops and not stands_in_training(Ref(idle.call)):
        yield loops[0]
    elif idle.switch or not loops:
        yield idle.switch.value if idle.switch else function


def _message(idle: IdlePass) -> str:
    if idle.fate.backward:
        return (
            f"{quote(idle.call)} runs with autograd on, so backward computes gradients for a copy that no optimizer "
            "updates; run it under `torch.no_grad()`"
        )
    return f"{quote(idle.call)} keeps activations for a backward pass that never comes; run it under `torch.no_grad()`"


def _related(shown: IdlePass, members: Sequence[IdlePass]) -> Iterator[Related]:
    yield Related(shown.switch, "eval mode does not turn autograd off")
    yield Related(shown.fate.backward, "backward runs through it here")
    for each in members:
        yield from (Related(inner, "the model runs here", is_witness=False) for inner in each.inner)
        yield Related(None if each is shown else each.call, "this pass needs no graph either", is_witness=False)


def _with_blocks(group: Sequence[Region]) -> Fix | None:
    if any(each.safety is Certainty.UNKNOWN for each in group):
        return None
    blocks = [no_grad.wrap(each.first, each.last) for each in group]
    return unsafe("with-block", f"Wrap in `{blocks[0].text}`", *(each.changes for each in blocks))


def _decorator(function: Function, passes: Sequence[IdlePass]) -> Fix | None:
    if not can_decorate(function, passes):
        return None
    decorator, changes = no_grad.decorate(function)
    return unsafe("decorator", f"Decorate `{function.name}` with `{decorator}`", changes)
