from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes, safe, unsafe
from torchwise.flow.control import versions
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Item, Name, Op, Statement, Store, Value
from torchwise.flow.resolve import kinds, layers, sources
from torchwise.flow.tensors import changes, purity, scalars, shapes
from torchwise.flow.tensors.operands import applied
from torchwise.rules.misfits import misfits
from torchwise.rules.repeats import hint_if_repeated
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.shapes import ALWAYS_SCALAR, BARE_REDUCTIONS, REDUCTIONS
from torchwise.spec.shapes.faults import Flaw

_HANDS_ON = frozenset({"cpu", "detach", "numpy"})
_MAY_GIVE_SCALAR = REDUCTIONS | BARE_REDUCTIONS | ALWAYS_SCALAR | {"tensor"}
_RAISES_SINCE = (1, 0)


@rule(Severity.ERROR, fixes=["item"])
def index_zero_dim(subject: Item | Function | Statement) -> Iterator[Finding]:
    """A 0-dim tensor, such as a loss, is indexed with `[0]`.

    ## Why it matters
    Before torch 0.4 a loss had shape `(1,)`, and `loss.data[0]` read its number. A loss or a full reduction now has
    no dimensions, and indexing it raises IndexError.

    ## Example
    ```python
    loss = F.cross_entropy(logits, labels)
    print(loss.data[0])
    ```

    ## Instead
    ```python
    loss = F.cross_entropy(logits, labels)
    print(loss.item())
    ```

    ## Fix
    Uses `.item()`. That is safe where the reduction, and any criterion that makes it, are in sight. Elsewhere `[0]` may
    work and give a tensor, so the fix is unsafe, and there is none if the result is used as a tensor.

    ## When to ignore
    When a criterion that we cannot see returns shape `(1,)`, or the code runs on a torch before 1.0. Unless both are
    ruled out the finding is a warning, and only a hint after the first in its file.
    """
    return _by_its_sources(subject) if isinstance(subject, Item) else _traced(subject)


def _traced(code: Function | Statement) -> Iterator[Finding]:
    """What only the trace of shapes shows. A file of old code gets one warning."""
    for count, finding in enumerate(misfits(code, Flaw.ZERO_DIM)):
        item = finding.at
        is_new = isinstance(item, Item) and _indexed_scalar(item) is None and not versions.is_version_guarded(item)
        if is_new and versions.torch_version() >= _RAISES_SINCE:
            is_assumed = versions.torch_versions().is_assumed
            certainty = min(finding.certainty, proven_if(not is_assumed))
            yield replace(finding, certainty=certainty, severity=Severity.HINT if count and is_assumed else None)


def _by_its_sources(item: Item) -> Iterator[Finding]:
    tensor = _indexed_scalar(item)
    if tensor is None:
        return
    is_scalar = _is_scalar(tensor)
    terms = list(scalars.terms(Ref(tensor)))
    criteria = (
        each.at(each.value.func) for each in terms if isinstance(each.value, Call) and layers.called_layer(each)
    )
    premises = [Ref(tensor), *criteria]
    certainty = min(proven_if(is_scalar), *map(changes.unchanged, premises))
    if not certainty:
        return
    is_plain = all(map(changes.is_in_sight, premises)) and not purity.is_caught(item)
    may_break = not (is_plain and certainty is Certainty.PROVEN) and scalars.is_used_as_tensor(Ref(item))
    fix = (safe if is_plain else unsafe)("item", "Use `.item()`", _read_with_item(item, tensor))
    is_assumed = versions.torch_versions().is_assumed
    yield Finding(
        item,
        f"{quote(tensor)} {'has' if is_scalar else 'is a loss, so likely has'} no dimensions, and `[0]` raises",
        related=[Related(sources.sources(tensor)[0], "It is reduced to one number here")] if is_scalar else [],
        fixes=[None if may_break else fix],
        severity=hint_if_repeated(item, "data", _indexed_scalar) if is_assumed else None,
        certainty=min(certainty, proven_if(not is_assumed)),
    )


def _indexed_scalar(item: Value) -> Value | None:
    """`loss` in `loss.data[0]`, where that would raise."""
    if not (isinstance(item, Item) and isinstance(item.index, Const) and item.index.text == "0"):
        return None
    tensor, parent = _unwrapped(item.base), item.parent
    is_written = isinstance(parent, Store) and parent.target is item
    is_updated = isinstance(parent, Op) and parent.in_place and parent.operands[0] is item
    if is_written or is_updated or (tensor is item.base and not _may_be_scalar(tensor)):
        return None
    if versions.torch_version() < _RAISES_SINCE or not (_is_scalar(tensor) or _is_loss(Ref(tensor))):
        return None
    is_expected = purity.is_tried(item) or shapes.is_shape_tested(item) or versions.is_version_guarded(item)
    return None if is_expected else tensor


def _is_scalar(tensor: Value) -> bool:
    return shapes.rank(tensor) == 0 and kinds.is_tensor(tensor)


def _read_with_item(item: Item, tensor: Value) -> Changes:
    if isinstance(item.parent, Attr):
        return None
    tail = item.place._replace(start=expressions.with_parentheses(tensor).end)
    return expressions.replace(tail, ".item()") if tail.text.count(")") == tail.text.count("(") else None


def _unwrapped(value: Value) -> Value:
    """`loss` in `loss.data.cpu().numpy()`."""
    if isinstance(value, Attr) and value.name == "data":
        return _unwrapped(value.base)
    return (
        _unwrapped(value.receiver) if isinstance(value, Call) and value.name in _HANDS_ON and value.receiver else value
    )


def _may_be_scalar(value: Value) -> bool:
    """A look at the function's own text, since `[0]` is everywhere."""
    if isinstance(value, Name):
        return any(
            each and (_is_backpropagated(each) or (isinstance(each.value, Call) and _may_be_scalar(each.value)))
            for each in value.definitions
        )
    return isinstance(value, Call) and (
        value.name in _MAY_GIVE_SCALAR or bool((step := applied(value)) and step.is_loss)
    )


def _is_loss(ref: Ref) -> bool:
    """It has one element, as `backward()` shows, and nothing that it is made of is seen to keep a dimension."""
    if not any(isinstance(each.value, Definition) and _is_backpropagated(each.value) for each in sources.trail(ref)):
        return False
    return all(shapes.rank(each) == 0 or _is_out_of_sight(each) for each in scalars.terms(ref))


def _is_out_of_sight(ref: Ref) -> bool:
    return shapes.rank(ref) is None and not kinds.operation(ref) and not layers.called_layer(ref)


def _is_backpropagated(definition: Definition) -> bool:
    members = (read.parent for read in definition.reads)
    called = (each.parent for each in members if isinstance(each, Attr) and each.name == "backward")
    return any(isinstance(call, Call) and call.argument(0, "gradient") is None for call in called)
