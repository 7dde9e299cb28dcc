from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import safe, unsafe
from torchwise.flow import kinds, objects, views
from torchwise.flow.names import callee_name
from torchwise.flow.uses import Use
from torchwise.flow.values import Attr, Call, Const, Item, Op, Store, Value
from torchwise.flow.versions import is_version_guarded
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.operations import Result

#: These tell of the tensor's layout, or make another like it. Its values never pass autograd by.
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "dtype", "device", "is_cuda", "is_sparse", "element_size"}
    | {"new", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "data_ptr", "get_device", "storage"}
)
_SAVING_OPERATORS = frozenset({"*", "/", "@", "**", "%"})


@rule(Severity.HINT, on={"data"}, fixes=["detach"])
def data_attribute(read: Attr) -> Iterator[Finding]:
    """A tensor is read through `.data`, where `.detach()` is safer.

    ## Why it matters
    Both give the same values without the graph, on the same storage. If that storage is later changed in place while
    a backward pass still needs it, `.detach()` makes backward raise. With `.data` the gradient is silently wrong.

    ## Example
    ```python
    scores = torch.randn(4, 3, requires_grad=True)
    predicted = scores.data.argmax(1)
    ```

    ## Instead
    ```python
    scores = torch.randn(4, 3, requires_grad=True)
    predicted = scores.detach().argmax(1)
    ```

    ## Fix
    It is safe where the values are only read out. Where they are kept, or may be saved for a backward pass, it is
    unsafe: autograd may begin to raise about a change that it did not see before.

    ## When to ignore
    When you hide a change from autograd on purpose. Writes through `.data` are never reported.
    """
    if views.is_assigned(read) or objects.is_self(read.base) or _reads_metadata(read) or _replaces_data(read):
        return
    if not kinds.is_tensor(read.base):
        return
    found = views.storage_uses(read)
    if any(map(views.is_write, found.uses)) or is_version_guarded(read):
        return
    make = safe if not found.escapes and all(map(_only_reads, found.uses)) else unsafe
    yield Finding(
        read,
        f"{quote(read)} hides in-place changes from autograd; `.detach()` gives the same values and keeps the check",
        fixes=[make("detach", "Use `.detach()`", expressions.rename(read, "detach()"))],
    )


def _reads_metadata(read: Attr) -> bool:
    use = read.parent
    if isinstance(use, Call):
        return use.name.endswith("_like") and read is use.argument(0)
    return isinstance(use, Attr) and use.name in _METADATA


def _replaces_data(read: Attr) -> bool:
    """The statement writes through `.data`, as in `w.data = w.data.half()` or `w.data.copy_(v.data)`."""
    values = read.statement.values
    written: list[Value] = [each.target for each in values if isinstance(each, Store)]
    written += [each.func for each in values if isinstance(each, Call) and each.name.endswith("_")]
    return any(isinstance(each, Attr) and each.name == "data" for target in written for each in target.walk())


def _only_reads(use: Use) -> bool:
    """It neither changes the values nor lets autograd save them."""
    consumer = use.consumer
    if isinstance(consumer, Op):
        others = [each for each in consumer.operands if each is not use.ref.value]
        return consumer.operator not in _SAVING_OPERATORS or all(isinstance(each, Const) for each in others)
    if isinstance(consumer, Item):
        return consumer.base is use.ref.value
    call = use.method_call or use.passed_to
    if call is None:
        return True
    row = views.operation_on(use)
    if row is None:
        return callee_name(call) in ("print", "float", "int", "len", "str") or call.name == "format"
    inputs = [*call.arguments, *([call.receiver] if call.receiver and not callee_name(call) else [])]
    is_alone = all(each is use.ref.value or isinstance(each, Const) for each in inputs)
    return row.result is not Result.IN_PLACE and (is_alone or not row.keeps_graph or _is_conversion(call, use))


def _is_conversion(call: Call, use: Use) -> bool:
    return call.name in ("to", "view", "reshape", "view_as", "type_as", "type") and use.method_call is not None
