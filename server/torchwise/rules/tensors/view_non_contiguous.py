from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Param, Statement
from torchwise.flow.resolve import activations, sources
from torchwise.flow.tensors import checks, purity, shapes
from torchwise.flow.tensors.layout import Layout, layout
from torchwise.flow.tensors.operands import sizes_in
from torchwise.flow.tensors.reshaping import Shape, product
from torchwise.rules.misfits import traced_besides
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR, on={"view"}, fixes=["reshape"])
def view_non_contiguous(subject: Call | Function | Statement) -> Iterator[Finding]:
    """`view` merges dimensions that `permute` or `transpose` has separated.

    ## Why it matters
    `view` never copies, so it can merge only dimensions that lie next to each other in memory, in the same order.
    `permute` and `transpose` change the order without moving any data. Merging across that change raises
    "view size is not compatible with input tensor's size and stride". The output of an RNN with `batch_first=True` is
    such a transposed tensor.

    ## Example
    ```python
    x = torch.randn(2, 3, 4)
    rows = x.transpose(1, 2).view(-1, 3)
    ```

    ## Instead
    ```python
    x = torch.randn(2, 3, 4)
    rows = x.transpose(1, 2).reshape(-1, 3)
    ```

    ## Fix
    Uses `reshape`, which gives the same view where one exists and copies otherwise. It is safe where the finding
    is an error.

    ## When to ignore
    When one of the dimensions always has size 1, or the tensor arrives transposed or in channels-last format. The
    known callers are looked at. Where they do not settle it, the finding is a warning.
    """
    if isinstance(subject, Call):
        return _by_its_layout(subject)
    return traced_besides(subject, Flaw.VIEW, _by_its_layout, lambda call: [_reshape(call)])


def _reshape(call: Call) -> Fix | None:
    return safe("reshape", "Use `reshape`", expressions.rename(call, "reshape"))


def _by_its_layout(call: Call) -> Iterator[Finding]:
    if call.receiver is None or not call.args:
        return
    receiver = Ref(call.receiver)
    if not (_blocking_layout(receiver, call) or _may_arrive_reordered(receiver)):
        return
    if purity.is_tried(call) or shapes.is_shape_tested(call):
        return
    for context in activations.contexts(receiver):
        found = _blocking_layout(context, call)
        if found and not checks.is_checked(context, ("is_contiguous", "stride")):
            is_proven = found.is_certain and None not in found.sizes
            yield Finding(
                expressions.name_place(call),
                f"`view` cannot merge the dimensions that {quote(expressions.name_place(found.origin.value))} "
                f"reordered, and raises{'' if is_proven else ' unless they have size 1'}",
                related=[Related(found.origin, "The dimensions are reordered here")],
                fixes=[_reshape(call)],
                certainty=proven_if(is_proven and not purity.is_caught(call)),
                witnesses=[context],
            )
            return


def _blocking_layout(receiver: Ref, view: Call) -> Layout | None:
    found = layout(receiver)
    wanted = sizes_in(receiver, view.args) if found else None
    if not (found and wanted) or wanted == (None,):
        return None
    is_for_one_sample = wanted[0] == 1 and None in found.sizes  # reordering a batch of one moves no data
    return found if not is_for_one_sample and _crosses_runs(found.runs(), wanted, found.is_rank_exact) else None


def _may_arrive_reordered(receiver: Ref) -> bool:
    """A look at the text, which spares most searches for callers."""
    is_input = all(isinstance(each.value, Param) for each in sources.local_sources(receiver))
    return is_input and any(map(receiver.value.function.module.mentioning, ("permute", "transpose", "t", "T")))


def _crosses_runs(runs: Sequence[Shape], wanted: Shape, is_rank_exact: bool) -> bool:
    """A view exists only if its dimensions can be dealt out to the runs, in order."""
    sizes = [None if size == -1 else size for size in wanted if size != 1]
    if len(runs) < 2 or 0 in sizes:
        return False
    if not is_rank_exact:
        return len(sizes) < len(runs)
    return not _can_deal(runs, sizes)


def _can_deal(runs: Sequence[Shape], sizes: Sequence[int | None]) -> bool:
    if not runs:
        # A size that we do not know may be 1.
        return all(size is None for size in sizes)
    return any(
        _may_fill(runs[0], sizes[:count]) and _can_deal(runs[1:], sizes[count:]) for count in range(1, len(sizes) + 1)
    )


def _may_fill(run: Shape, sizes: Sequence[int | None]) -> bool:
    has, wants = (product([size for size in each if size is not None]) or 1 for each in (run, sizes))
    if None in run:
        return None in sizes or (wants % has == 0 and wants > has)
    return has % wants == 0 if None in sizes else has == wants
