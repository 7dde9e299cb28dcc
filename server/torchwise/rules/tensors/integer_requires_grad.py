from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions, imports
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Store, Value
from torchwise.flow.resolve import constants, kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import changes, dtypes, purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.dtypes import Dtype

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

    ## Fix
    Makes the tensor a float one. That is safe where it is asked for gradients as soon as it is made. There is no fix
    if only some runs ask, since the others may need the integers.

    ## When to ignore
    There is no reason to. For indices or counts in a Module, use `register_buffer` instead of `nn.Parameter`.
    """
    tensor, flag = _request(step)
    found = dtypes.typed(tensor) if tensor and (flag is None or constants.truth(flag)) else None
    if not (tensor and found and found.dtype is Dtype.INTEGER) or purity.is_tried(step):
        return
    if certainty := changes.unchanged(Ref(tensor)):
        yield Finding(
            step,
            f"{quote(tensor)} holds integers, and only floating-point tensors can require gradients",
            related=[Related(found.origin, "This makes integers")],
            fixes=[_make_float(step, flag, tensor, found.origin.value)],
            certainty=certainty,
        )


def _request(step: Call | Store) -> tuple[Value | None, Value | None]:
    """The tensor, and the flag that asks it for gradients unless that goes without saying."""
    if isinstance(step, Store):
        is_flag = isinstance(step.target, Attr) and step.target.name == "requires_grad"
        return step.target.base if is_flag else None, step.value
    if step.name == "requires_grad_":
        return step.receiver, step.argument(0, "requires_grad")
    name = callee_name(step) if step.args or "requires_grad" in step.keywords else ""
    flag = step.argument(1 if name in _WRAPPERS else None, "requires_grad")
    if flag is None and (name != "torch.nn.Parameter" or step.has_unpacking):
        return None, None
    return step.argument(0, "data") if name in _WRAPPERS else step if kinds.operation(step) else None, flag


def _make_float(step: Value, flag: Value | None, tensor: Value, origin: Value) -> Fix | None:
    """None where the program asks for integers in so many words, or others may need them."""
    is_always_asked = origin.block is step.block and origin.guards() == step.guards()
    is_own = origin is tensor or (getattr(tensor, "definitions", ()) == (origin.parent,) and is_always_asked)
    if not (isinstance(origin, Call) and is_own):
        return None
    name = callee_name(origin)
    if name not in ("torch.tensor", "torch.arange", "torch.full", "torch.randint") or "dtype" in origin.keywords:
        return None
    # A run that ends between the two, or passes another flag, would get floats where it had integers.
    is_at_once = origin is tensor or origin.statement.values[-1].order + 1 == step.statement.values[0].order
    is_plain = is_at_once and (flag is None or isinstance(flag, Const)) and not purity.is_caught(step)
    make = safe if is_plain else unsafe
    literal = origin.argument(0)
    if name == "torch.tensor" and isinstance(literal, Const) and literal.text.lstrip("-").isdecimal():
        return make("float", f"Write `{literal.text}.0`", expressions.insert_after(literal, ".0"))
    dtype = imports.spell("torch.float32", origin)
    return make(
        "float", f"Add `dtype={dtype.text}`", expressions.set_keyword(origin, "dtype", dtype.text), dtype.changes
    )
