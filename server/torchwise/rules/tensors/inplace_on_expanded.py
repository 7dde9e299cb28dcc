from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.control import conditions
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Const, Item, Op, Store, Value
from torchwise.flow.resolve import sources, uses
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.tensors import purity, shapes
from torchwise.flow.tensors.operands import Applied, applied, sizes_in
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.shapes import EXPANSIONS, RESHAPE_IN_PLACE, SWAPS
from torchwise.spec.tables.operations import TENSOR_METHODS, Result

_KEEP_STRIDES = SWAPS | {"permute", "t", "unsqueeze", "detach"}
#: These succeed, and write each shared element several times.
_WRITE_THROUGH = frozenset({"masked_fill_", "index_fill_", "index_put_", "fill_", "zero_", "fill_diagonal_"})
_WRITE_NOTHING = RESHAPE_IN_PLACE | {"requires_grad_", "detach_", "share_memory_"}


@rule(Severity.ERROR, on=EXPANSIONS, fixes=["clone"])
def inplace_on_expanded(call: Call) -> Iterator[Finding]:
    """The result of `expand` is changed in place.

    ## Why it matters
    `expand` copies nothing: all its rows are one row in memory. In-place arithmetic on it raises "more than one
    element of the written-to tensor refers to a single memory location". Item assignment and `fill_` succeed, but
    they write every row at once, and the original tensor too. Those are reported as warnings.

    ## Example
    ```python
    rows = torch.zeros(3).expand(4, 3)
    rows += torch.randn(4, 3)
    ```

    ## Instead
    ```python
    rows = torch.zeros(3).expand(4, 3).clone()
    rows += torch.randn(4, 3)
    ```

    ## When to ignore
    When the expanded size is always 1, or you mean to write to the original tensor.
    """
    followed = uses.follow(call, _same_strides).uses
    writes = [(use, write) for use in followed if not use.wrapping and (write := _write(use))]
    step = applied(Ref(call)) if writes else None
    widens = _widens(step) if step else False
    for use, write in writes if widens is not False else ():
        is_reached = len(sources.sources(use.ref)) == 1 or conditions.run_together(Ref(call), use.ref)
        if write.function.module is not call.function.module or purity.is_tried(write) or not is_reached:
            continue
        raises = isinstance(write, Op) or (isinstance(write, Call) and write.name not in _WRITE_THROUGH)
        outcome = "changing it in place raises" if raises else "this writes to all of them, and to the original"
        yield Finding(
            write,
            f"The rows of {quote(use.ref)} share their memory after `{call.name}`, so {outcome}",
            related=[Related(call, "It is expanded here")],
            fixes=[unsafe("clone", "Clone the expanded tensor", expressions.append(call, ".clone()"))],
            severity=None if raises else Severity.WARNING,
            certainty=proven_if(widens),
            witnesses=[use.ref],
        )
        return


def _same_strides(use: uses.Use) -> Iterator[Ref]:
    if (call := use.method_call) and call.name in _KEEP_STRIDES:
        yield use.ref.at(call)


def _write(use: uses.Use) -> Value | None:
    consumer, value = use.consumer, use.ref.value
    if isinstance(consumer, Op):
        return consumer if consumer.in_place and consumer.operands[0] is value else None
    if call := use.method_call:
        row = TENSOR_METHODS.get(call.name)
        return call if row and row.result is Result.IN_PLACE and call.name not in _WRITE_NOTHING else None
    if not isinstance(consumer, Item) or consumer.base is not value:
        return None
    step = consumer.parent
    if isinstance(step, Op):
        return consumer if step.in_place and step.operands[0] is consumer else None
    is_assigned = isinstance(step, Store) and step.target is consumer
    return consumer if is_assigned and isinstance(step, Store) and not _fills_every_row(consumer, step) else None


def _fills_every_row(target: Item, step: Store) -> bool:
    """`rows[:, 0] = 1` means what it does."""
    first = target.index.items[0] if isinstance(target.index, Collection) and target.index.items else target.index
    is_whole = (is_slice(first) and not first.children()) or (isinstance(first, Const) and first.value is ...)
    return is_whole and isinstance(step.value, Const)


def _widens(step: Applied) -> bool | None:
    """Whether a dimension grows from size 1. None if that is meant, but the new size is unknown."""
    if step.subject is None or step.is_numpy or not step.args:
        return False
    before = shapes.shape(step.subject)
    after = shapes.shape(step.args[0]) if step.name == "expand_as" else sizes_in(step.ref, step.args)
    if before is not None and after is not None:
        padded = (1,) * (len(after) - len(before)) + before
        grown = [new for old, new in zip(padded, after, strict=False) if old == 1 and new not in (1, -1)]
        if grown or None not in before:
            return any(grown) or (None if grown else False)
    if after is not None and set(after) <= {1, -1}:
        return False
    is_meant = -1 in (after or ()) or before == () or 1 in (before or ())
    return None if is_meant or any(map(shapes.makes_unit_size, sources.local_sources(step.subject))) else False
