from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.expressions import with_parentheses
from torchwise.fixes.fix import Fix, safe
from torchwise.fixes.wrappers import is_surely_tensor, unwrap
from torchwise.flow.control.versions import is_version_guarded
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.values import Call, Op, Value, With
from torchwise.flow.resolve import kinds, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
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

    ## Fix
    It is safe where torch makes the value on every path. An argument, or a sum that may be empty, may be something
    without `detach`, and there it is unsafe. There is none under a default device, which `clone` does not follow.

    ## When to ignore
    When the value may also be a list or an array. `torch.as_tensor` takes all of these without a warning.
    """
    data = call.argument(0, "data")
    if data is None or callee_name(call) != "torch.tensor" or not _is_tensor(data):
        return
    if not roles.is_test(call.function) and not is_version_guarded(call):
        message = f"{quote(data)} is a tensor already, and torch warns about this copy; `.detach().clone()` makes it"
        yield Finding(call, message, fixes=[_clone(call, data)], certainty=proven_if(is_surely_tensor(data)))


def _is_tensor(data: Value) -> bool:
    """A total that starts as a number counts, if a loop adds tensors to it."""
    found = kinds.kinds(data)
    if found != {Kind.TENSOR, Kind.NUMBER}:
        return found == {Kind.TENSOR}
    return any(isinstance(each.value, Op) and each.value.loops() for each in sources.local_sources(data))


def _clone(call: Call, data: Value) -> Fix | None:
    options = {keyword: value for keyword, value in call.keywords.items() if keyword not in ("data", "requires_grad")}
    if len(call.args) > 1 or not options.keys() <= {"dtype", "device"}:
        return None
    evaluated = [data, *options.values()]
    if call.arguments[: len(evaluated)] != evaluated and (":=" in call.text or call.text.count("(") > 1):
        return None  # arguments with effects would change places
    if "device" not in options and _has_default_device(call):
        return None
    suffix = ".detach().clone()"
    if options:
        suffix += f".to({', '.join(f'{key}={with_parentheses(value).text}' for key, value in options.items())})"
    return safe("clone", "Use `.detach().clone()`", *unwrap(call, data, suffix))


def _has_default_device(call: Call) -> bool:
    """`torch.tensor` puts its copy there, while `clone` does not."""
    contexts = (block.context for block in call.blocks() if isinstance(block, With))
    return is_mentioned("set_default_device") or any(kinds.kind(each) is Kind.DEVICE for each in contexts)
