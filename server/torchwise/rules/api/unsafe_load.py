from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.control.versions import is_version_guarded, torch_versions
from torchwise.flow.ir.values import Call, Definition
from torchwise.flow.resolve import constants, kinds, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Severity, quote, rule

_WEIGHTS_ONLY_EXISTS = (1, 13)
_WEIGHTS_ONLY_IS_DEFAULT = (2, 6)


@rule(Severity.HINT, on={"load"}, fixes=["weights-only"])
def unsafe_load(call: Call) -> Iterator[Finding]:
    """`torch.load` unpickles a file without restriction.

    ## Why it matters
    A pickle can name any function, and loading it calls that function. So whoever wrote the checkpoint can run code on
    your machine. `weights_only=True` admits only tensors and plain data. It is the default from torch 2.6 on.

    ## Example
    ```python
    # With torch 2.5
    state = torch.load("model.pt")
    ```

    ## Instead
    ```python
    # With torch 2.5
    state = torch.load("model.pt", weights_only=True)
    ```

    ## Fix
    It is unsafe, because a checkpoint that holds other objects then fails to load until you allow their classes with
    `torch.serialization.add_safe_globals`. There is none where the file holds a whole Module.

    ## When to ignore
    When you wrote the file yourself, and nobody else can replace it. Say so with `weights_only=False`, which is not
    reported.
    """
    if callee_name(call) not in ("torch.load", "torch.serialization.load") or not _is_unrestricted(call):
        return
    if roles.is_test(call.function) or _was_saved_here(call) or is_version_guarded(call):
        return
    fault = f"{quote(call)} runs whatever code the file holds"
    if kinds.is_module(call.parent if isinstance(call.parent, Definition) else call):
        yield Finding(call, f"{fault}; save the `state_dict()` instead, and load that with `weights_only=True`")
        return
    fix = unsafe("weights-only", "Pass `weights_only=True`", expressions.set_keyword(call, "weights_only", "True"))
    yield Finding(call, f"{fault}; `weights_only=True` admits only tensors and plain data", fixes=[fix])


def _is_unrestricted(call: Call) -> bool:
    """A pickle module of one's own cannot be combined with `weights_only`, and may restrict loading itself."""
    if "weights_only" in call.keywords or call.has_unpacking or call.argument(2, "pickle_module"):
        return False
    versions = torch_versions()
    return versions.oldest >= _WEIGHTS_ONLY_EXISTS and versions.newest < _WEIGHTS_ONLY_IS_DEFAULT


def _was_saved_here(load: Call) -> bool:
    source = load.argument(0, "f")
    saves = (call for call in load.function.body.calls if call.name == "save" and call.order < load.order)
    targets = (save.argument(1, "f") for save in saves if callee_name(save) == "torch.save")
    return any(source and target and constants.is_same_expression(source, target) for target in targets)
