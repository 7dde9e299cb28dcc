from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Attr, Call, Value
from torchwise.flow.resolve import calls, classes, kinds, objects, roles
from torchwise.flow.resolve.names import resolve
from torchwise.rules.rule import Finding, Severity, quote, rule

_REGISTER_HOOK = ("register_forward_hook", "register_forward_pre_hook")


@rule(Severity.HINT, on={"forward"}, fixes=["call-module"])
def direct_forward_call(call: Call) -> Iterator[Finding]:
    """A Module's `forward` is called directly.

    ## Why it matters
    Calling the Module runs its hooks around `forward`. Calling `forward` skips them, and with them whatever relies on
    them: pruning, the older `weight_norm` and `spectral_norm`, lazy layers, feature extractors and `Module.compile`.

    ## Example
    ```python
    model = nn.Linear(8, 2)
    logits = model.forward(x)
    ```

    ## Instead
    ```python
    model = nn.Linear(8, 2)
    logits = model(x)
    ```

    ## Fix
    Calls the Module. It is unsafe because its hooks then run.

    ## When to ignore
    When you mean to skip the hooks, as inside a hook.
    """
    module = call.receiver
    if module is None or calls.is_super_call(call) or resolve(module) is not None or _is_own(module):
        return
    function = call.function
    if (
        function.name == "__call__"
        or function.mentions(_REGISTER_HOOK[0])
        or _may_be_hook(function)
        or _patches_forward(call)
    ):
        return
    if not kinds.is_module(module) or roles.is_test(function):
        return
    if any(classes.method(classes.lineage(cls), "__call__") for cls in objects.classes_of(module)):
        return
    yield Finding(
        call.func,
        f"{quote(call.func)} skips the Module's hooks; call {quote(module)} itself",
        fixes=[unsafe("call-module", "Call the Module", expressions.keep_only(call.func, module))],
    )


def _may_be_hook(function: Function) -> bool:
    """Calling the Module from its own hook would never end."""
    registering = (root for word in _REGISTER_HOOK for root in function.module.mentioning(word))
    return any(_is_passed(function, root) for root in registering)


def _is_passed(function: Function, root: Function) -> bool:
    reads = (read for inner in root.with_nested() for read in inner.body.reads_of(function.name))
    return any(getattr(read.parent, "func", None) is not read for read in reads)


def _is_own(module: Value) -> bool:
    """It is `self`, or a parameter that stands for it in a function that is patched into a class."""
    return objects.is_self(module) or getattr(module, "name", "") == "self"


def _patches_forward(call: Call) -> bool:
    stores = (store for inner in call.function.root.with_nested() for store in inner.body.stores)
    return any(isinstance(store.target, Attr) and store.target.name == "forward" for store in stores)
