from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions, statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.ir.values import Binding, Call, Const, Entered, Read, Value
from torchwise.flow.resolve import uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule

_CONTEXTS = ("torch.cuda.device", "torch.cuda.device_of")


@rule(Severity.WARNING, needs={"device", "device_of"}, fixes=["bind-device"])
def context_used_as_device(entered: Entered) -> Iterator[Finding]:
    """`with torch.cuda.device(..) as name:` binds None, and the name is used as a device.

    ## Why it matters
    That context only chooses the current GPU. `x.to(None)` returns `x` and `device=None` means the default device, so
    everything stays on the CPU with no error. Assigning the result does not help.

    ## Example
    ```python
    with torch.cuda.device(0) as gpu:
        x = torch.ones(3).to(gpu)
    ```

    ## Instead
    ```python
    gpu = torch.device("cuda", 0)
    with torch.cuda.device(gpu):
        x = torch.ones(3).to(gpu)
    ```

    ## Fix
    Binds a real `torch.device` before the block. It is unsafe because the tensors then do move.

    ## When to ignore
    There is no reason to: the name is always None.
    """
    context = entered.context
    if callee_name(context) not in _CONTEXTS or not isinstance(context, Call):
        return
    misuses = [use.ref for use in uses.follow(entered).uses if _takes_as_device(use)]
    if not misuses:
        return
    binding = entered.parent
    here = [each for each in misuses if each.value.function is entered.function]
    at = here[0].value.parent if here else binding
    name = quote(binding or context)
    yield Finding(
        at or context,
        f"{name} is None, since {quote(context)} binds no device, so nothing moves to the GPU",
        [Related(binding, "bound to None here"), *(Related(each, "used as a device here") for each in misuses)],
        [_bind_device(context, binding) if isinstance(binding, Binding) else None],
    )


def _takes_as_device(use: uses.Use) -> bool:
    """`.cuda(None)` does move, to the current GPU."""
    call, value = use.passed_to, use.ref.value
    if call is None or use.wrapping or call.name == "cuda" or callee_name(call).startswith("torch.cuda."):
        return False
    is_named = any(call.keywords.get(key) is value for key in ("device", "map_location"))
    return is_named or (call.name == "to" and call.argument(0) is value)


def _bind_device(context: Call, binding: Binding) -> Fix | None:
    which = context.argument(0, "device")
    if which is None or context.name == "device_of" or not isinstance(binding.statement.node, cst.With):
        return None
    if any(isinstance(each, Read) and _is_bound_in(each, binding) for each in which.walk()):
        return None
    if not purity.is_inert(which) or which.text in ("None", "-1"):
        return None  # those two choose no GPU, and `torch.device` refuses them
    device = spell("torch.device", context)
    is_index = isinstance(which, Const) and isinstance(which.value, int)
    arguments = f'"cuda", {which.text}' if is_index else which.text
    assignment = f"{binding.name} = {device.text}({arguments})"
    alias = binding.place._replace(start=expressions.with_parentheses(context).end)
    return unsafe(
        "bind-device",
        f"Bind `{binding.name}` to a real device",
        device.changes,
        statements.insert_above(binding.statement, assignment),
        expressions.replace(which, binding.name),
        expressions.replace(alias, ""),
    )


def _is_bound_in(read: Read, binding: Value) -> bool:
    return any(each and each.statement is binding.statement for each in read.definitions)
