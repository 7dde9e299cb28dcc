from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Op, Param, Part, Read, Store, Value
from torchwise.flow.resolve import kinds, objects, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, resolve
from torchwise.flow.tensors import changes, checks, purity, scalars
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.tables.operations import TENSOR_METHODS

#: These leave one number as it is.
_NEEDLESS = frozenset({"detach", "cpu", "item", "numpy", "clone", "data", "tolist"})
#: No object that `.item()` can take out of a NumPy array has these.
_TORCH_ONLY = frozenset({"detach", "cpu", "cuda", "backward", "item", "numpy", "requires_grad_", "unsqueeze"})
_MEMBERS = _NEEDLESS | _TORCH_ONLY | {"to", "float", "long", "mean", "sum", "sqrt", "exp", "log", "abs", "round"}


@rule(Severity.ERROR, on=_MEMBERS, fixes=["remove-call", "remove-item"])
def method_on_python_scalar(member: Attr) -> Iterator[Finding]:
    """A tensor method is called on the Python number that `.item()` returned.

    ## Why it matters
    `.item()` gives a plain `float`, `int` or `bool`. It has no graph and no device, and none of a tensor's methods,
    so `.detach()`, `.cpu()` or `.backward()` on it raises AttributeError.

    ## Example
    ```python
    loss = F.mse_loss(output, target)
    total = loss.item().detach()
    ```

    ## Instead
    ```python
    loss = F.mse_loss(output, target)
    total = loss.item()
    ```

    ## Fix
    Removes a call that a number has no need of. That is safe unless the number comes through a parameter, an attribute
    or a container. Before `.backward()` it removes the `.item()` instead, which is unsafe.

    ## When to ignore
    When `.item()` takes a tensor out of a NumPy array of objects. Where we cannot rule that out, this is a warning.
    """
    is_written = isinstance(member.parent, Store) and member.parent.target is member
    if is_written or not _may_be_number(member.base) or resolve(member) or objects.is_self(member.base):
        return
    origin = scalars.extraction(Ref(member.base))
    if origin is None or purity.is_tried(member) or _is_conditional(member):
        return
    if not changes.unchanged(Ref(member.base)):
        return
    maker = origin.value
    assert isinstance(maker, Call)
    if member.name not in _TORCH_ONLY and maker.receiver and not kinds.is_tensor(origin.at(maker.receiver)):
        return
    yield Finding(
        expressions.name_place(member),
        f"{quote(member.base)} is a Python number, which has no `{member.name}`",
        related=[Related(origin, "The number is taken out of its tensor here")],
        fixes=[_remove_call(member) if member.name in _NEEDLESS else _remove_item(member, origin)],
        certainty=proven_if(all(map(_is_python_number, scalars.terms(Ref(member.base))))),
    )


def _is_python_number(term: Ref) -> bool:
    """NumPy's scalars have some of these methods, and its `.item()` can give any object."""
    value = term.value
    if isinstance(value, Call) and value.receiver:
        return kinds.is_tensor(term.at(value.receiver))
    return isinstance(value, Const) or callee_name(value) in ("float", "int", "len")


@remembered(on_cycle=True, in_any_run=True)
def _may_be_number(value: Value) -> bool:
    """A look at the function's own text, which rules out most of the many calls of these methods."""
    if isinstance(value, Op):
        return all(map(_may_be_number, value.operands))
    if isinstance(value, Read) and None not in value.definitions:
        return all(each and _may_be_number(each.value) for each in value.definitions)
    if isinstance(value, Part):
        return _may_be_number(value.base)
    if isinstance(value, Call):
        if value.name in ("item", "size", "numel") or callee_name(value) in ("float", "int", "len"):
            return True
        return value.name not in TENSOR_METHODS and is_defined_in_project(value.name)
    if isinstance(value, Const) or value.function.name == "forward":
        return isinstance(value, Const)
    extracting = value.function.module.mentioning("item")
    return any(root.mentions(value.name) for root in extracting) if isinstance(value, Attr) else bool(extracting)


def _is_conditional(member: Attr) -> bool:
    """A test of its type protects it, or a condition that its callers may never meet with a number."""
    is_passed = any(isinstance(each.value, Param) for each in sources.local_sources(member.base))
    return checks.is_checked(member, checks.TYPE_TESTS) or (is_passed and bool(member.guards()))


def _remove_call(member: Attr) -> Fix | None:
    """Takes away the whole of a chain such as `.detach().cpu().numpy()`."""
    end: Value = member.base
    while isinstance(step := end.parent, Attr) and step.name in _NEEDLESS:
        is_called = isinstance(step.parent, Call) and step.parent.func is step
        if is_called == (step.name == "data"):
            return None
        end = step.parent if is_called and step.parent else step
    if isinstance(end.parent, Attr) or end.is_discarded:
        return None
    is_plain = changes.is_in_sight(Ref(member.base)) and not purity.is_caught(member)
    return (safe if is_plain else unsafe)(
        "remove-call", f"Remove `.{member.name}`", expressions.keep_only(end, member.base)
    )


def _remove_item(member: Attr, origin: Ref) -> Fix | None:
    maker = origin.value
    is_only = list(sources.local_sources(member.base)) == [origin] and maker.function is member.function
    if not (is_only and isinstance(maker, Call) and maker.receiver):
        return None
    return unsafe("remove-item", "Remove `.item()`", expressions.keep_only(maker, maker.receiver))
