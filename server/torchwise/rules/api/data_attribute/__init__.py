from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import safe, unsafe
from torchwise.fixes.wrappers import is_surely_tensor
from torchwise.flow.control.versions import is_version_guarded
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Item, Op
from torchwise.flow.resolve import kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.resolve.uses import Use, Uses
from torchwise.flow.tensors import shapes
from torchwise.rules.api.data_attribute import storage
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.tables.operations import Result

#: These tell of the tensor's layout, or make another like it. Its values never pass autograd by.
_METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "nelement", "dtype", "device", "is_cuda", "is_sparse", "element_size"}
    | {"new", "new_zeros", "new_ones", "new_full", "new_empty", "new_tensor", "data_ptr", "get_device", "storage"}
)
_PACKING = ("pack_sequence", "pack_padded_sequence", "pad_packed_sequence", "PackedSequence")
_SAVING_OPERATORS = frozenset({"*", "/", "@", "**", "%"})


@rule(Severity.HINT, on={"data"}, fixes=["detach"], yields_to=["graph-broken"])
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
    unsafe: autograd may begin to raise about a change that it did not see before. It is also unsafe on the output
    of a model that we cannot see, which may be no tensor.

    ## When to ignore
    When you hide a change from autograd on purpose. Writes through `.data` are never reported.
    """
    reads = [each for each in read.statement.values if isinstance(each, Attr) and each.name == "data"]
    if _edits_data(read) or roles.is_test(read.function):
        return
    found = {each: uses for each in reads if (uses := _read_only_uses(each))}
    if read is not next(iter(found), None) or is_version_guarded(read):
        return
    is_read_out = all(not each.escapes and all(map(_only_reads, each.uses)) for each in found.values())
    renames = (expressions.rename(each, "detach()") for each in found)
    yield Finding(
        read,
        f"{quote(read)} hides in-place changes from autograd; `.detach()` gives the same values and keeps the check",
        fixes=[(safe if is_read_out else unsafe)("detach", "Use `.detach()`", *renames)],
        certainty=proven_if(all(kinds.kinds(each.base) - {Kind.NONE} == {Kind.TENSOR} for each in found)),
    )


def _read_only_uses(read: Attr) -> Uses | None:
    """The uses of a tensor's `.data`, if its values are read and none of them writes."""
    if storage.is_assigned(read) or objects.is_self(read.base) or _reads_metadata(read) or _may_index_a_scalar(read):
        return None
    found = storage.storage_uses(read) if _is_on_tensor(read) else None
    return None if found is None or any(map(storage.is_write, found.uses)) else found


def _is_on_tensor(read: Attr) -> bool:
    """A model's output is a tensor if it has `.data`, unless it is a PackedSequence, which passes for one."""
    if any(map(is_mentioned, _PACKING)):
        return is_surely_tensor(read.base)
    if kinds.kind(read.base) is not Kind.UNKNOWN:
        return kinds.is_tensor(read.base)
    made = sources.local_sources(read.base)
    is_output = all(isinstance(each.value, Call) and kinds.is_module(each.at(each.value.func)) for each in made)
    return bool(made) and is_output


def _may_index_a_scalar(read: Attr) -> bool:
    """`loss.data[0]` needs `.item()`, not `.detach()`."""
    use = read.parent
    is_first = isinstance(use, Item) and isinstance(use.index, Const) and use.index.value == 0
    return is_first and not shapes.rank(read.base)


def _reads_metadata(read: Attr) -> bool:
    use = read.parent
    if isinstance(use, Call):
        return (use.name.endswith("_like") or use.name == "type") and read is use.argument(0)
    return isinstance(use, Attr) and use.name in _METADATA


def _edits_data(read: Attr) -> bool:
    """Code that writes through `.data`, as in `w.data.copy_(v.data)`, goes around autograd on purpose.

    That speaks for the whole of a function, unless it also runs a backward pass.
    """
    function = read.function
    is_surgery = not function.is_module_level and not function.mentions("backward")
    reads = function.body.reads_of("data")
    return any(
        isinstance(each, Attr) and (is_surgery or each.statement is read.statement) and _is_written(each)
        for each in reads
    )


def _is_written(read: Attr | Item) -> bool:
    use = read.parent
    if isinstance(use, Item) and use.base is read:
        return _is_written(use)
    return storage.is_assigned(read) or (use is not None and storage.is_write(Use(Ref(read), use)))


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
    row = storage.operation_on(use)
    if row is None:
        return callee_name(call) in ("print", "float", "int", "len", "str") or call.name == "format"
    inputs = [*call.arguments, *([call.receiver] if call.receiver and not callee_name(call) else [])]
    is_alone = all(each is use.ref.value or isinstance(each, Const) for each in inputs)
    return row.result is not Result.IN_PLACE and (is_alone or not row.keeps_graph or _is_conversion(call, use))


def _is_conversion(call: Call, use: Use) -> bool:
    return call.name in ("to", "view", "reshape", "view_as", "type_as", "type") and use.method_call is not None
