"""Subclasses of `torch.autograd.Function` that are used or written against its protocol."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.values import Call, Collection, Const, Op, Value
from torchwise.flow.resolve import classes, sources
from torchwise.flow.resolve.names import resolve
from torchwise.rules.rule import Finding, Related, quote
from torchwise.text.words import counted

_BASES = ({"torch.autograd.Function"}, {"torch.autograd.function.Function"})


def called_as_instance(call: Call) -> Finding | None:
    """As in `Double()(x)`, which was the way before 1.5."""
    if call.receiver:
        return None
    made = [each.value for each in sources.local_sources(call.func)]
    cls = resolve(made[0].func) if len(made) == 1 and isinstance(made[0], Call) else None
    if not (isinstance(cls, Class) and _is_function(cls)) or classes.method(classes.lineage(cls), "__call__"):
        return None
    message = (
        f"{quote(call.func)} is an instance of an autograd Function, which cannot be called; use `{cls.name}.apply`"
    )
    return Finding(call, message, [Related(cls, "It is defined here", is_witness=False)])


def too_few_gradients(cls: Class) -> Iterator[Finding]:
    own = {each.name: each for each in cls.methods}
    forward, backward = own.get("forward"), own.get("backward")
    if not (forward and backward and forward.is_decorated("staticmethod") and _is_function(cls)):
        return
    inputs = _inputs(forward) - (classes.method(classes.lineage(cls), "setup_context") is None)
    for step in backward.body.returns:
        if step.value and (count := _count(step.value)) and count < inputs:
            message = (
                f"`backward` returns {counted(count, 'gradient')}, but needs one, or None, for each of {inputs} inputs"
            )
            yield Finding(step.value, message, [Related(forward, "These are the inputs", is_witness=False)])


def _is_function(cls: Class) -> bool:
    return set(classes.library_bases(cls)) in _BASES


def _inputs(forward: Function) -> int:
    return sum(each.index is not None and each.default is None for each in forward.body.params)


def _count(returned: Value) -> int | None:
    """Adding tuples, or repeating one, makes a longer one."""
    if isinstance(returned, Collection):
        return len(returned.items) if returned.form == "tuple" and returned.is_exact else None
    if isinstance(returned, Op) and returned.operator in ("*", "/", "@", "-"):
        has_sequence = any(
            isinstance(each.value, Collection) for part in returned.operands for each in sources.local_sources(part)
        )
        return None if has_sequence else 1
    return 1 if isinstance(returned, Const) else None
