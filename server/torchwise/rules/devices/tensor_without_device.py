from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.devices import make_on, spell_device
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.devices import Where, clashes, device_tests, exposure
from torchwise.flow.ir.values import Binding, Call, Name
from torchwise.flow.resolve import roles
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.devices import CPU_CONSTRUCTORS, FACTORIES, MAKER_WORDS


@rule(Severity.WARNING, on=MAKER_WORDS, fixes=["device"], yields_to=["discarded-result"])
def tensor_without_device(call: Call) -> Iterator[Finding]:
    """A new tensor is made on the CPU, and meets one that follows an argument or a parameter.

    ## Why it matters
    `torch.zeros`, `torch.arange` and the other factories use the CPU unless they are given a device. The code works
    until the model is moved to a GPU, and then raises "Expected all tensors to be on the same device".

    ## Example
    ```python
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(x.size(1))
    ```

    ## Instead
    ```python
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(x.size(1), device=x.device)
    ```

    ## Fix
    Adds `device=`, or `.to(..)` after a constructor that takes no device. It is unsafe because a GPU draws other
    random numbers, and because other uses of the tensor may need it on the CPU.

    ## When to ignore
    When the other tensor is always on the CPU.
    """
    name, function = callee_name(call), call.function
    if not (name in FACTORIES or name in CPU_CONSTRUCTORS) or function.is_module_level:
        return
    if "device" in call.keywords or "generator" in call.keywords:
        return
    if clashes.is_moved_at_once(call) or roles.is_test(function) or exposure.is_data_code(function):
        return
    if _converts_other_input(call):
        return
    for clash in clashes.clashes_of_made(call):
        if clashes.blame(clash) is clashes.Cause.FACTORY and (reached := exposure.exposed_in(clash)):
            moved = reached.origin if reached.where is Where.NAMED else None
            yield Finding(
                call,
                f"{quote(call)} is made on the CPU, so it fails against {quote(clash.other)} once that is on a GPU",
                [
                    Related(clash.meeting.at, "they meet here"),
                    Related(moved, "this chooses a device for the other", is_witness=False),
                ],
                [_give_device(call, clash)],
                witnesses=[clash.other],
            )
            return


def _converts_other_input(call: Call) -> bool:
    """`if not torch.is_tensor(x): x = torch.tensor(x)` is a courtesy to callers who work on the CPU."""
    holder, given = call.statement.values[-1], call.argument(0)
    is_rebound = isinstance(holder, Binding) and isinstance(given, Name) and given.name == holder.name
    return is_rebound and device_tests.is_under_type_test(call)


def _give_device(call: Call, clash: clashes.Clash) -> Fix | None:
    device = spell_device(clash.other, clash.elsewhere, call)
    return unsafe("device", f"Make it on `{device}`", make_on(call, device)) if device else None
