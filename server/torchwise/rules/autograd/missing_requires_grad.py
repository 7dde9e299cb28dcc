from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.autograd.lineage import lineage
from torchwise.flow.autograd.loss_terms import loss_of
from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Collection, Const, Imported, Item, Name, Op, Store, Value
from torchwise.flow.resolve import kinds, roles
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.autograd import DIFFERENTIABLE_OPERATORS

_ASKING = ("requires_grad", "requires_grad_")


@rule(Severity.ERROR, on={"backward", "grad"}, yields_to=["graph-broken", "backward-under-no-grad"])
def missing_requires_grad(subject: Call | Attr) -> Iterator[Finding]:
    """A gradient is wanted of, or for, a tensor that was never asked to require one.

    ## Why it matters
    Autograd records only what is computed from a tensor with `requires_grad=True`. Without one, `backward()` raises
    "element 0 of tensors does not require grad", `torch.autograd.grad` refuses the input, and `.grad` stays None.

    ## Example
    ```python
    w = torch.randn(3)
    loss = (w * w).sum()
    loss.backward()
    ```

    ## Instead
    ```python
    w = torch.randn(3, requires_grad=True)
    loss = (w * w).sum()
    loss.backward()
    ```

    ## When to ignore
    When another package sets the flag on a tensor that it is given.
    """
    for tensor, consequence in _wanted(subject):
        maker = _plain_maker(tensor)
        if maker and not (roles.expects_failure(subject) or conditions.may_be_caught(subject)):
            message = f"Nothing makes {quote(tensor)} require gradients, so {consequence}"
            yield Finding(subject, message, [Related(maker, "This has no `requires_grad=True`")])
            return


def _wanted(subject: Call | Attr) -> Iterator[tuple[Value, str]]:
    if isinstance(subject, Attr):
        use = subject.parent
        is_used = isinstance(use, Attr) or (isinstance(use, Op) and use.operator in DIFFERENTIABLE_OPERATORS)
        if subject.name == "grad" and is_used and not subject.guards() and not any(subject.definitions):
            yield subject.base, f"{quote(subject)} is None"
    elif loss := loss_of(subject):
        inputs = subject.argument(1, "inputs") if subject.name == "grad" else None
        listed = inputs.items if isinstance(inputs, Collection) else [inputs] if inputs else []
        yield from ((each, "this call raises") for each in (loss, *listed))


def _plain_maker(tensor: Value) -> Value | None:
    """A factory call, if the function computes the tensor from nothing but such calls and literals."""
    makers = []
    for ref in lineage([Ref(tensor)]):
        value = ref.value
        # What lies in another function is an import, since no other name from there is plain.
        if value.function is tensor.function and not _is_plain(value):
            return None
        if isinstance(value, Call) and (row := kinds.operation(ref)) and (row.is_factory or row.name == "tensor"):
            makers.append(value)
    return makers[0] if makers and graph(Ref(tensor)).state is State.NONE else None


def _is_plain(value: Value) -> bool:
    if isinstance(value, Call):
        is_asked = value.name in _ASKING or "requires_grad" in value.keywords or value.has_unpacking
        return not is_asked and kinds.operation(value) is not None and value.name != "load"
    if isinstance(value, Binding):
        return isinstance(value.value, Imported) or not (
            any(map(_may_be_asked, value.reads)) or _is_asked_elsewhere(value)
        )
    if isinstance(value, Name):
        return all(value.definitions) or bool(qualified_name(value))
    return isinstance(value, Const | Op | Collection | Item | Imported) or bool(qualified_name(value))


def _may_be_asked(read: Value) -> bool:
    """It is changed in place, or gets into other hands than those of torch or a Module."""
    use = read.parent
    if isinstance(use, Attr | Item):
        is_stored = isinstance(use.parent, Store) and use.parent.target is use
        return is_stored or (isinstance(use, Attr) and use.name.endswith("_"))
    if isinstance(use, Call):
        return not (callee_name(use).startswith(("torch.", "print")) or kinds.is_module(use.func))
    return not isinstance(use, Op) and callee_name(getattr(use, "parent", None) or read) != "torch.autograd.grad"


def _is_asked_elsewhere(binding: Binding) -> bool:
    """A `forward`, or a function that sees the name, may set the flag."""
    roots = (root for word in _ASKING for root in binding.function.module.mentioning(word))
    functions = (inner for root in roots for inner in root.with_nested() if inner is not binding.function)
    return any(each.body.attributes_named(word) for each in functions for word in _ASKING)
