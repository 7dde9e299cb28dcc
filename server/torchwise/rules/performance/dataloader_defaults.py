from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import nesting
from torchwise.flow.devices.resolution import may_be_on_gpu
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Element, Loop
from torchwise.flow.resolve import objects, roles, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, loaders
from torchwise.rules.rule import Finding, Related, Severity, rule


@rule(Severity.OFF, on={"DataLoader"})
def dataloader_defaults(call: Call) -> Iterator[Finding]:
    """A loader feeds training on a GPU with neither workers nor pinned memory.

    ## Why it matters
    By default a DataLoader prepares each batch in the training process, while the GPU waits. `num_workers` prepares
    batches in the background, and `pin_memory=True` lets a copy with `non_blocking=True` overlap with computation.

    ## Example
    ```python
    loader = torch.utils.data.DataLoader(dataset, batch_size=64)
    for x, y in loader:
        F.cross_entropy(model(x.cuda()), y.cuda()).backward()
    ```

    ## Instead
    ```python
    loader = torch.utils.data.DataLoader(dataset, batch_size=64, num_workers=4, pin_memory=True)
    for x, y in loader:
        F.cross_entropy(model(x.cuda()), y.cuda()).backward()
    ```

    ## When to ignore
    When samples are cheap to fetch, or the dataset cannot be shared with other processes. Writing `num_workers=0`
    silences the rule.
    """
    is_default = (
        len(call.args) < 6 and not call.has_unpacking and {"num_workers", "pin_memory"}.isdisjoint(call.keywords)
    )
    dataset = call.argument(0, "dataset")
    if callee_name(call) != loaders.DATA_LOADER or not is_default or dataset is None or roles.is_test(call.function):
        return
    if any(callee_name(each) == "torch.utils.data.TensorDataset" for each in objects.objects(dataset)):
        return  # its samples are in memory already
    for loop in _loops_over(call):
        if events.trains(loop) and (move := next(filter(_moves_to_gpu, nesting.steps_in(loop)), None)):
            yield Finding(
                call.func,
                "This loader prepares batches while the GPU waits; consider `num_workers` and `pin_memory=True`",
                related=[Related(move, "Its batches go to the GPU here")],
            )
            return


def _loops_over(loader: Call) -> Iterator[Ref]:
    def through(use: uses.Use) -> list[Ref]:
        return [use.ref.at(use.consumer)] if callee_name(use.consumer) in loaders.READ_THEIR_ARGUMENT else []

    for use in uses.follow(loader, through).uses:
        if isinstance(element := use.consumer, Element) and isinstance(element.block, Loop):
            yield use.ref.at(element.block)


def _moves_to_gpu(step: Ref) -> bool:
    call = step.value
    return isinstance(call, Call) and (call.name == "cuda" or (call.name == "to" and may_be_on_gpu(step)))
