from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions, imports
from torchwise.fixes.fix import Fix, safe
from torchwise.flow import constants, dtypes, kinds, purity
from torchwise.flow.names import callee_name
from torchwise.flow.values import Attr, Call, Const, Store, Value
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.dtypes import Dtype

_WRAPPERS = ("torch.nn.Parameter", "torch.autograd.Variable")


@rule(Severity.ERROR, needs={"requires_grad", "requires_grad_", "Parameter"}, fixes=["float"])
def integer_requires_grad(step: Call | Store) -> Iterator[Finding]:
    """An integer tensor is asked to require gradients.

    ## Why it matters
    Only floating-point and complex tensors can have gradients, so this raises. `torch.tensor` takes its dtype from
    the data: `1` makes an integer tensor, and `1.0` a float one.

    ## Example
    ```python
    w = torch.tensor(2, requires_grad=True)
    ```

    ## Instead
    ```python
    w = torch.tensor(2.0, requires_grad=True)
    ```

    ## When to ignore
    There is no reason to. For indices or counts in a Module, use `register_buffer` instead of `nn.Parameter`.
    """
    tensor = _asked_tensor(step)
    found = dtypes.typed(tensor) if tensor else None
    if tensor and found and found.dtype is Dtype.INTEGER and not purity.is_tried(step):
        yield Finding(
            step,
            f"{quote(tensor)} holds integers, and only floating-point tensors can require gradients",
            related=[Related(found.origin, "This makes integers")],
            fixes=[_make_float(tensor, found.origin.value)],
        )


def _asked_tensor(step: Call | Store) -> Value | None:
    if isinstance(step, Store):
        target = step.target
        is_asked = isinstance(target, Attr) and target.name == "requires_grad" and constants.truth(step.value)
        return target.base if is_asked else None
    if step.name == "requires_grad_":
        flag = step.argument(0, "requires_grad")
        return step.receiver if flag is None or constants.truth(flag) else None
    name = callee_name(step) if step.args or "requires_grad" in step.keywords else ""
    flag = step.argument(1 if name in _WRAPPERS else None, "requires_grad")
    is_asked = constants.truth(flag) if flag else name == "torch.nn.Parameter" and not step.has_unpacking
    if not is_asked:
        return None
    return step.argument(0, "data") if name in _WRAPPERS else step if kinds.operation(step) else None


def _make_float(tensor: Value, origin: Value) -> Fix | None:
    """None where the program asks for integers in so many words, or others may need them."""
    if not isinstance(origin, Call) or (
        origin is not tensor and origin.parent not in getattr(tensor, "definitions", ())
    ):
        return None
    name = callee_name(origin)
    if name not in ("torch.tensor", "torch.arange", "torch.full", "torch.randint") or "dtype" in origin.keywords:
        return None
    literal = origin.argument(0)
    if name == "torch.tensor" and isinstance(literal, Const) and literal.text.lstrip("-").isdecimal():
        return safe("float", f"Write `{literal.text}.0`", expressions.insert_after(literal, ".0"))
    dtype = imports.spell("torch.float32", origin)
    return safe(
        "float", f"Add `dtype={dtype.text}`", expressions.set_keyword(origin, "dtype", dtype.text), dtype.changes
    )
