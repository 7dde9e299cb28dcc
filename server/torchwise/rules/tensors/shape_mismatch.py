from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.models import model_calls, modes
from torchwise.flow.tensors.tracing.machine import Fault
from torchwise.rules.misfits import Code, misfits
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw

_PICKING_LAYERS = ("modules", "named_modules", "children", "isinstance", "__class__")


@rule(Severity.ERROR, fixes=["convert", "argument"])
def shape_mismatch(code: Code) -> Iterator[Finding]:
    """An operation, layer or loss gets sizes or a rank that cannot work.

    ## Why it matters
    It raises on the first pass, often with a message such as "mat1 and mat2 shapes cannot be multiplied" that names
    neither the layer nor where the size came from. A mismatch is reported only if it fails for every value of the sizes
    that are unknown.

    Python needs one element where it asks for a truth or a number, as in `if x > 0` or `float(x)`. Batch normalisation
    needs more than one value for each channel, unless the model is in eval mode.

    ## Example
    ```python
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(8 * 28 * 28, 10))
    scores = net(torch.rand(4, 1, 28, 28))
    ```

    ## Instead
    ```python
    net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(8 * 26 * 26, 10))
    scores = net(torch.rand(4, 1, 28, 28))
    ```

    ## Fix
    Where only one reading fits, it permutes or unsqueezes the input, or gives the layer the size that it gets. Both are
    unsafe: the mistake may lie further back.

    ## When to ignore
    When code that we cannot see replaces a layer or reshapes a tensor in place. The finding is only a warning if it
    rests on a flag, on an option's default, or on a full batch.
    """
    yield from misfits(code, Flaw.SHAPE, "convert", "argument")
    yield from misfits(code, Flaw.LONE_SAMPLE, only=_is_training)


def _is_training(fault: Fault) -> bool:
    """The outermost model is in training mode, and nothing singles out its layers for another."""
    files = {each.function.module for each in fault.sites}
    switching = (root for file in files for word in ("eval", "train") for root in file.mentioning(word))
    if any(root.owner or any(map(root.mentions, _PICKING_LAYERS)) for root in switching):
        return False
    model = next(
        (found for each in fault.sites if isinstance(each, Call) and (found := model_calls.called_module(Ref(each)))),
        None,
    )
    return model is not None and modes.mode_of(model).mode is modes.Mode.TRAIN
