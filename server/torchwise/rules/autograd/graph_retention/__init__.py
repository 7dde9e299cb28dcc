from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.flow.autograd import loss_terms
from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.graph import is_attached
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr as Attr
from torchwise.flow.ir.values import Branch, Call, Collection, Definition, Op, Opaque, Read, Value
from torchwise.flow.resolve import kinds, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.flow.tensors import shapes
from torchwise.rules.autograd.graph_retention.retention import Retention, retention, with_same_cause
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import REPORTING_METHODS

_TAKE_NUMBERS = frozenset({"print", "float", "str", "len", "sum", "min", "max", "abs", "format", "numpy.mean"})
_READ_NUMBERS = frozenset({"item", "float", "tolist", "detach"})


@rule(Severity.WARNING, fixes=["detach", "item"], yields_to=["missing-no-grad"])
def graph_retention(step: Call | Definition) -> Iterator[Finding]:
    """A tensor that still has its graph is summed or stored beyond its iteration.

    ## Why it matters
    The total refers to the graph of every step, so none of them can be freed. After `backward()` only the graph's
    nodes are left, and host memory grows slowly. Without a backward pass the saved activations stay too, on their
    device, and memory soon runs out. The message says which case it is. `.cpu()` does not help: it keeps the graph.

    It is a hint where the total dies with one step of the optimizer, as a list of micro-batch losses does.

    ## Example
    ```python
    total = 0
    for inputs, labels in loader:
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        total += loss
    ```

    ## Instead
    ```python
    total = 0
    for inputs, labels in loader:
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        total += loss.detach()
    ```

    ## Fix
    `.detach()` keeps a tensor, and does not wait for the GPU. It is safe only where `backward()` has already used the
    graph, and the total is read through `.item()`, `float`, `.tolist()` or `.detach()` alone.

    `.item()` waits, and gives a Python float. It is offered for a single number whose total is never used as a tensor,
    and is unsafe, since it sums in double precision.

    ## When to ignore
    When code that torchwise cannot see backpropagates through the total.
    """
    found = retention(step)
    if found is None or (alike := with_same_cause(found))[0].accumulation.step is not step:
        return
    added, holder = found.accumulation.added, found.accumulation.holder
    is_freed = not (found.keeps_activations or found.may_skip_backward)
    yield Finding(
        added,
        f"{quote(holder)} keeps the graph of {quote(added)} from every step; {_consequence(found)}",
        related=[
            Related(None if is_freed else found.origin, "the graph starts here"),
            Related(_attached_entry(found), "this entry still has its graph", is_witness=False),
            Related(found.accumulation.inner, "it is kept here"),
            Related(found.backward if is_freed else None, "this frees only the saved tensors"),
            *(Related(each.accumulation.added, "this keeps it too", is_witness=False) for each in alike[1:]),
        ],
        fixes=list(_fixes(alike)),
        severity=Severity.HINT if found.is_short_lived else None,
    )


def _attached_entry(found: Retention) -> Ref | None:
    """Where a helper is handed a whole container."""
    total = found.accumulation
    is_container = total.inner_added and kinds.kind(total.added) is Kind.CONTAINER
    entries = sources.sources(total.inner_added) if total.inner_added and is_container else ()
    return next(filter(is_attached, entries), None)


def _consequence(found: Retention) -> str:
    if found.keeps_activations:
        return "no backward frees it, so all its activations stay in memory"
    if found.may_skip_backward:
        return "its nodes pile up, and so do its activations wherever a step skips backward"
    return "backward has freed its activations, but its nodes pile up in host memory"


def _fixes(alike: Sequence[Retention]) -> Iterator[Fix | None]:
    added = [each.accumulation.added for each in alike]
    tensors = [tensor for each in added for tensor in _tensors(each)]
    if not tensors or not all(map(_is_always_tensor, tensors)) or any(fate(each).needs_graph for each in added):
        return
    make = safe if all(map(_is_only_read, alike)) and all(map(kinds.is_tensor, tensors)) else unsafe
    yield make("detach", "Add `.detach()`", *(expressions.append(each, ".detach()") for each in tensors))
    are_numbers = (each.fate.is_never_differentiated and all(map(_takes_number, each.fate.uses)) for each in alike)
    if all(map(_is_scalar, tensors)) and all(are_numbers):
        yield unsafe("item", "Add `.item()`", *(expressions.append(each, ".item()") for each in tensors))


def _is_only_read(found: Retention) -> bool:
    """Backward has used the graph up, and only numbers are taken from the total: a print or an `is` would differ."""
    future = found.fate
    if not (found.backward and future.is_never_differentiated and future.cuts) or future.stores:
        return False
    is_compared = any(isinstance(use.consumer, Op) and use.consumer.operator.startswith("is") for use in future.uses)
    return not is_compared and all(getattr(each.value, "name", "") in _READ_NUMBERS for each in future.cuts)


def _tensors(value: Value) -> Iterator[Value]:
    """The attached parts of `loss * n` or of `(step, loss)`."""
    if isinstance(value, Collection | Op):
        parts = value.items if isinstance(value, Collection) else value.operands
        yield from (each for part in parts if is_attached(part) for each in _tensors(part))
    else:
        yield value


def _is_always_tensor(value: Value) -> bool:
    return kinds.is_tensor(value) or (kinds.kinds(value) == {Kind.UNKNOWN} and _is_loss(value))


def _is_loss(value: Value) -> bool:
    """It is what the function backpropagates, scaled or not."""
    definitions = value.definitions if isinstance(value, Read) else (None,)
    return all(each and loss_terms.shares(value.function).get(each) == loss_terms.Share() for each in definitions)


def _is_scalar(value: Value) -> bool:
    rank = shapes.rank(value)
    return _is_loss(value) if rank is None else rank == 0


def _takes_number(use: Use) -> bool:
    consumer = use.consumer
    if isinstance(consumer, Call):
        return callee_name(consumer) in _TAKE_NUMBERS or consumer.name in REPORTING_METHODS
    return isinstance(consumer, Op | Opaque | Branch)
