from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.fixes.wrappers import unwrap
from torchwise.flow import kinds, roles, sources
from torchwise.flow.names import callee_name
from torchwise.flow.values import Call, Param, Value
from torchwise.flow.versions import is_version_guarded
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind


@rule(Severity.HINT, on={"tensor"}, fixes=["clone"], yields_to=["graph-broken"])
def tensor_copy_construct(call: Call) -> Iterator[Finding]:
    """`torch.tensor` is given a tensor.

    ## Why it matters
    It copies the tensor and cuts it from its graph, and the code says neither. torch warns about it when it runs.
    If you need no copy, use the tensor as it is, or `.to()`.

    ## Example
    ```python
    scores = torch.randn(3)
    kept = torch.tensor(scores)
    ```

    ## Instead
    ```python
    scores = torch.randn(3)
    kept = scores.detach().clone()
    ```

    ## When to ignore
    When the value may also be a list or an array. `torch.as_tensor` takes all of these without a warning.
    """
    data = call.argument(0, "data")
    if data is None or callee_name(call) != "torch.tensor" or kinds.kinds(data) != {Kind.TENSOR}:
        return
    if not roles.is_test(call.function) and not is_version_guarded(call):
        message = f"{quote(data)} is a tensor already, and torch warns about this copy; `.detach().clone()` makes it"
        yield Finding(call, message, fixes=[_clone(call, data)])


def _clone(call: Call, data: Value) -> Fix | None:
    options = {keyword: value for keyword, value in call.keywords.items() if keyword not in ("data", "requires_grad")}
    if len(call.args) > 1 or not options.keys() <= {"dtype", "device"}:
        return None
    suffix = ".detach().clone()"
    if options:
        suffix += f".to({', '.join(f'{keyword}={value.text}' for keyword, value in options.items())})"
    # An argument, or a value that is a tensor only by the way it is used, may yet be an array without `detach`.
    is_certain = all(
        kinds.kinds(each) == {Kind.TENSOR} and not isinstance(each.value, Param) for each in sources.local_sources(data)
    )
    return (safe if is_certain else unsafe)("clone", "Use `.detach().clone()`", *unwrap(call, data, suffix))
