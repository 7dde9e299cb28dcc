from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Item, Part, Statement, Store, Value
from torchwise.flow.tensors.python_types import proof, targets
from torchwise.rules.api.wrong_call import arguments, arity, operations, transforms
from torchwise.rules.misfits import traced_types
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.shapes.faults import Flaw


@rule(
    Severity.ERROR,
    fixes=["respell", "list", "from-numpy", "spread", "parameters", "instantiate", "iter", "remove-call"],
    yields_to=["loss-class-called", "broken-protocol", "removed-api"],
)
def wrong_call(subject: Call | Item | Part | Collection | Store | Function | Statement) -> Iterator[Finding]:
    """A call gets arguments that it cannot take, or an object is called, indexed or unpacked in a way that must raise.

    ## Why it matters
    The line raises as soon as it runs, often deep inside torch and with a message about something else. This covers:

    - too many, too few or unknown arguments to torch, to a Module's `forward`, or to its or a dataset's constructor;
    - a NumPy array, PIL image, list, tuple or number where a tensor is needed, also through `forward` and helpers;
    - a batch or a recurrent layer's result that is not unpacked, or is unpacked into the wrong number of names;
    - a class in place of an instance, as in `nn.ReLU(x)`, `Net.parameters()` or `Compose([ToTensor])`;
    - a list or a function in `nn.Sequential`, a model given to an optimizer, and transforms in an impossible order;
    - `x.shape()`, `loader[0]`, `next(loader)`, `x[::-1]`, and a criterion that is overwritten by its result;
    - a tensor as a dict's key, in `np.mean`, or assigned to a layer's `weight`;
    - `requires_grad` assigned on a tensor that is no leaf, and an optimizer for a model with no parameters;
    - a setting that is refused, such as a dropout rate of 20, a float size, or a sampler beside `shuffle=True`.

    Signatures come from torch itself. A form that an older release accepted is left to `removed-api`.

    ## Example
    ```python
    lstm, head = nn.LSTM(8, 16), nn.Linear(16, 2)
    steps = lstm(torch.randn(5, 3, 8))
    scores = head(steps)
    ```

    ## Instead
    ```python
    lstm, head = nn.LSTM(8, 16), nn.Linear(16, 2)
    steps, state = lstm(torch.randn(5, 3, 8))
    scores = head(steps)
    ```

    ## Fix
    There is one where a single reading fits, such as `torch.cat([a, b])` or `model.parameters()`. All are unsafe.

    ## When to ignore
    When another library replaces the function or the class at run time. Code under `try`, `isinstance`, `hasattr` or a
    test of the version is not reported.
    """
    return (
        traced_types(subject, Flaw.CALL, _by_types) if isinstance(subject, Function | Statement) else _by_types(subject)
    )


def _by_types(value: Value) -> Iterator[Finding]:
    ref = Ref(value)
    if isinstance(value, Call):
        target = targets.target(ref)
        found = (
            (target and (arity.fault(ref, target) or arguments.fault(ref, target) or transforms.fault(ref, target)))
            or operations.call_fault(ref, value)
            or None
        )
    elif isinstance(value, Collection):
        yield from operations.tensor_keys(value)
        return
    elif isinstance(value, Store):
        found = operations.parameter_fault(value) or operations.flag_fault(value)
    elif isinstance(value, Item):
        found = operations.index_fault(value)
    else:
        found = operations.unpacking_fault(value) if isinstance(value, Part) else None
    if found and proof.must_run_as_written(ref):
        yield found
