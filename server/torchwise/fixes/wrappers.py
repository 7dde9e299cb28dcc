"""Turns a function that is applied to a value into methods that are called on it."""

from __future__ import annotations

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Element, Item, Op, Part, Read, Value
from torchwise.flow.resolve import kinds, layers, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind


def unwrap(call: Call, inner: Value, suffix: str) -> list[Changes]:
    """`f(x, ...)` to `x` and the suffix. A `requires_grad=` argument becomes a last `.requires_grad_()`."""
    wanted = call.keywords.get("requires_grad")
    if isinstance(wanted, Const):
        suffix += ".requires_grad_()" if wanted.value else ""
    elif wanted:
        if not is_builtin("bool", call):
            return [None]
        suffix += f".requires_grad_(bool({expressions.with_parentheses(wanted).text}))"  # it takes no 0 or 1
    whole, kept = call.place, expressions.with_parentheses(inner)
    is_bare = kept != inner.place or expressions.operand_text(inner) == inner.text
    return [
        expressions.replace(whole._replace(end=kept.start), "" if is_bare else "("),
        expressions.replace(whole._replace(start=kept.end), suffix if is_bare else f"){suffix}"),
    ]


def is_builtin(name: str, where: Value) -> bool:
    scope: Function | None = where.function
    while scope and not scope.body.bindings_of(name):
        scope = scope.parent
    return scope is None


@fact(on_cycle=True)
def is_surely_tensor(ref: Ref) -> bool:
    """torch makes it on every path, so it has a tensor's methods. How it is used or annotated does not count."""
    trail = list(sources.trail(ref, into_callers=False))
    skipped = (ref.at(each) for read in trail if isinstance(read.value, Read) for each in _before_loop(read.value))
    made = sources.local_sources(ref)
    return bool(made) and all(map(_makes_tensor, made)) and all(map(is_surely_tensor, skipped))


def _before_loop(read: Read) -> list[Definition]:
    """The earlier assignments, which still hold if a loop that assigns it again does not run at all."""
    loops = [loop for each in read.definitions if each for loop in each.loops() if not loop.holds(read)]
    earlier = read.function.body.values[: max((loop.order for loop in loops), default=0)]
    return [each for each in earlier if isinstance(each, Definition) and each.path == read.path]


def _makes_tensor(ref: Ref) -> bool:
    value = ref.value
    if kinds.kinds(ref) != {Kind.TENSOR}:
        return False
    if isinstance(value, Op):
        return any(is_surely_tensor(ref.at(each)) for each in value.operands)
    if isinstance(value, Attr | Item | Part | Element):
        base = ref.at(value.base)
        is_pair = isinstance(value, Part) and kinds.operation(base) is not None
        return is_pair or (isinstance(value, Attr) and kinds.is_module(base)) or is_surely_tensor(base)
    if not isinstance(value, Call):
        return False
    if layers.called_layer(ref) or callee_name(value).startswith("torch."):
        return True
    return value.receiver is not None and is_surely_tensor(ref.at(value.receiver))
