from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions, no_grad, statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import leaves, nodes
from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Definition, Op, Read, Store
from torchwise.flow.resolve import uses
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.autograd import DIFFERENTIABLE_OPERATORS

_RENEWING = frozenset({"requires_grad", "requires_grad_", "retain_grad"})


@rule(Severity.ERROR, needs={"grad"}, fixes=["in-place"])
def leaf_rebound(update: Binding | Store) -> Iterator[Finding]:
    """A manual update replaces a leaf instead of changing it.

    ## Why it matters
    `w = w - lr * w.grad` makes a new tensor. That is no leaf, or under `no_grad` needs no gradient, so its `.grad`
    stays None and the next update raises. If `w` is a loop's variable over a model's parameters, nothing is updated.

    ## Example
    ```python
    w = torch.zeros(3, requires_grad=True)
    for _ in range(100):
        (w - 1).square().sum().backward()
        w = w - 0.1 * w.grad
    ```

    ## Instead
    ```python
    w = torch.zeros(3, requires_grad=True)
    for _ in range(100):
        (w - 1).square().sum().backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
        w.grad = None
    ```

    ## Fix
    Updates in place with autograd off. It also clears the gradient if nothing else does, since it would add up.
    It is unsafe: other names for the tensor now see the update.

    ## When to ignore
    When something out of sight makes the new tensor a leaf again.
    """
    old = _updated(update)
    gradient = _own_gradient(update) if old else None
    if old is None or gradient is None or conditions.is_failure_expected(Ref(update)) or not _was_leaf(old, update):
        return
    if _is_loop_variable(old) and not update.reads:
        message = f"{quote(update.statement)} only rebinds the loop's variable, so the weights never change"
        yield Finding(update.statement, message, fixes=[_fix(update, old, clears=False)], severity=Severity.WARNING)
    elif (needed := _needed_gradient(update, gradient)) is not None:
        yield Finding(
            update.statement,
            f"{quote(update)} becomes a new tensor that collects no gradient, so {quote(needed)} is None from then on",
            [Related(needed, "Raises on the new tensor")],
            [_fix(update, old, clears=not _is_cleared(update))],
        )


def _updated(update: Definition) -> Read | None:
    """The `w` of `w = w - ...`, `w = w.data - ...` or `w = torch.clamp(w - ..., ...)`."""
    value = update.value
    if update.path is None or (isinstance(value, Op) and value.in_place):
        return None
    has_arithmetic = False
    while not (isinstance(value, Read) and value.path == update.path):
        if isinstance(value, Op) and value.operator in DIFFERENTIABLE_OPERATORS:
            value, has_arithmetic = value.operands[0], True
        elif isinstance(value, Attr) and value.name == "data":
            value = value.base
        elif isinstance(value, Call) and _is_plain_operation(value):
            has_arithmetic |= value.name in ("add", "sub")
            value = nodes.arguments(Ref(value))[0].value
        else:
            return None
    return value if has_arithmetic else None


def _is_plain_operation(call: Call) -> bool:
    is_named = call.name in ("add", "sub", "clamp", "clip", "detach", "clone")
    return is_named and nodes.operation(call) is not None and bool(nodes.arguments(Ref(call)))


def _own_gradient(update: Definition) -> Attr | None:
    """The `w.grad` that the update uses, directly or through a variable."""
    parts = list(update.value.walk())
    assigned = (each for part in parts for each in getattr(part, "definitions", ()) if each and each is not update)
    parts += [part for each in assigned for part in each.value.walk()]
    return next((each for each in parts if isinstance(each, Attr) and each.path == f"{update.path}.grad"), None)


def _was_leaf(old: Read, update: Definition) -> bool:
    if leaves.is_listed_parameter(Ref(old)):
        return True
    earlier = [each for each in leaves.storages(old) if each.value is not update.value]
    return bool(earlier) and all(leaves.leaf(each) or leaves.makes_leaf(each) for each in earlier)


def _is_loop_variable(read: Read) -> bool:
    return all(each and isinstance(each.statement.node, cst.For) for each in read.definitions)


def _needed_gradient(update: Definition, own: Attr) -> Attr | None:
    """A `.grad` of the new tensor that is computed with, where nothing makes that tensor a leaf again."""
    found = [use for use in uses.follow(update.value).uses if not use.wrapping]
    reads = [use.consumer for use in found if isinstance(use.consumer, Attr)]
    if any(each.name in _RENEWING for each in reads) or any(map(_is_wrapped, (use.passed_to for use in found))):
        return None
    gradients = [each for each in reads if each.name == "grad"]
    if any(isinstance(each.parent, Op) and each.parent.operator.startswith("is") for each in gradients):
        return None
    needed = (each for each in gradients if each is own or isinstance(each.parent, Op | Attr))
    return next((each for each in needed if not _is_replaced(each, update)), None)


def _is_wrapped(call: Call | None) -> bool:
    return call is not None and (call.name in ("Variable", "Parameter") or "requires_grad" in call.keywords)


def _is_replaced(gradient: Attr, update: Definition) -> bool:
    """Another assignment in the same loop may come between."""
    read = gradient.base
    others = (*getattr(read, "definitions", ()), *getattr(read, "carried", ()))
    loops = update.loops()
    return any(each and each is not update and loops and loops[0].holds(each) for each in others)


def _is_cleared(update: Definition) -> bool:
    body = update.function.body
    gradients = [each for each in body.reads_of("grad") if isinstance(each, Attr)]
    own = [each for each in gradients if getattr(each.base, "path", None) == update.path]
    names = {getattr(part, "name", "") for each in own for part in each.statement.values}
    return (
        update.function.mentions("zero_grad") or "zero_" in names or any(isinstance(each.parent, Store) for each in own)
    )


def _fix(update: Definition, old: Read, *, clears: bool) -> Fix | None:
    value, statement = update.value, update.statement
    is_simple = (
        isinstance(statement.node, cst.Assign)
        and statement.node.value is value.node
        and len(statement.node.targets) == 1
    )
    if not (is_simple and isinstance(value, Op) and value.operator in ("+", "-") and value.operands[0] is old):
        return None
    if len(value.operands) < 2 or expressions.with_parentheses(value) != value.place:
        return None
    step = expressions.with_parentheses(value.operands[1])
    parts = [expressions.replace(update.place._replace(start=update.place.end, end=step.start), f" {value.operator}= ")]
    if nodes.is_recording(Ref(update)):
        parts.append(no_grad.wrap(statement, statement).changes)
    if clears:
        parts.append(statements.insert_below(statement, f"{update.text}.grad = None"))
    return unsafe("in-place", "Update in place, with autograd off", *parts)
