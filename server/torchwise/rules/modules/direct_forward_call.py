from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Attr, Call, Value
from torchwise.flow.resolve import calls, classes, constants, kinds, objects, roles
from torchwise.flow.resolve.names import is_mentioned, resolve
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.modules import HOOK_WORDS

_REGISTER_HOOK = ("register_forward_hook", "register_forward_pre_hook")
_OPPOSITES = ("inverse", "reverse", "backward")


@rule(Severity.HINT, on={"forward"}, fixes=["call-module"])
def direct_forward_call(call: Call) -> Iterator[Finding]:
    """A Module's `forward` is called directly.

    ## Why it matters
    Calling the Module runs its hooks around `forward`. Calling `forward` skips them, and with them whatever relies on
    them: pruning, the older `weight_norm` and `spectral_norm`, lazy layers, feature extractors and `Module.compile`.

    A model is reported once in each function. A Module's call of its own part, and a `forward` that is paired with an
    `inverse` or the like, are reported only in a project that uses hooks.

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
    module, function = call.receiver, call.function
    if module is None or calls.is_super_call(call) or resolve(module) is not None or _is_own(module):
        return
    alike = [each for each in function.body.calls if constants.is_same_expression(each.func, call.func)]
    if alike[0] is not call or function.name == "__call__" or _handles_hooks(function) or roles.is_test(function):
        return
    if not kinds.is_module(module) or _has_method(module, "__call__"):
        return
    is_part = roles.module_class(function) is not None or getattr(module, "name", "") == "module"
    is_direction = any(_has_method(module, name) for name in _OPPOSITES)
    if (is_part or is_direction) and not any(map(is_mentioned, HOOK_WORDS)):
        return
    others = [
        each
        for each in alike[1:]
        if each.receiver and kinds.is_module(each.receiver) and not _has_method(each.receiver, "__call__")
    ]
    edits = (expressions.keep_only(each.func, each.receiver) for each in (call, *others) if each.receiver)
    yield Finding(
        call.func,
        f"{quote(call.func)} skips the Module's hooks; call {quote(module)} itself",
        [Related(each.func, "And here", is_witness=False) for each in others],
        [unsafe("call-module", "Call the Module", *edits)],
    )


def _has_method(module: Value, name: str) -> bool:
    return any(classes.method(classes.lineage(cls), name) for cls in objects.classes_of(module))


def _is_own(module: Value) -> bool:
    """It is `self`, or a parameter that stands for it in a function that is patched into a class."""
    return objects.is_self(module) or getattr(module, "name", "") == "self"


def _handles_hooks(function: Function) -> bool:
    """It patches a `forward`, registers a hook or is one. Calling the Module there might never end."""
    stores = (store for inner in function.root.with_nested() for store in inner.body.stores)
    if any(isinstance(store.target, Attr) and store.target.name == "forward" for store in stores):
        return True
    registering = [root for word in _REGISTER_HOOK for root in function.module.mentioning(word)]
    reads = (
        read for root in registering for inner in root.with_nested() for read in inner.body.reads_of(function.name)
    )
    return function.root in registering or any(getattr(read.parent, "func", None) is not read for read in reads)
