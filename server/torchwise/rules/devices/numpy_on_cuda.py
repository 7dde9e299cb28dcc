from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.flow.autograd import graph
from torchwise.flow.devices import Device, Gpu, Where, clashes, device_tests, exposure, placement
from torchwise.flow.devices.device import UNKNOWN, has_cpu
from torchwise.flow.devices.resolution import resolved
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Element, Item, Name, Param, Value
from torchwise.flow.resolve import attributes, containers, kinds, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import arrays, purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import ARRAY_READER_WORDS


@rule(Severity.ERROR, needs=ARRAY_READER_WORDS, fixes=["cpu"])
def numpy_on_cuda(call: Call) -> Iterator[Finding]:
    """`.numpy()`, NumPy, scikit-learn or matplotlib is given a tensor that may be on a GPU.

    ## Why it matters
    NumPy reads only host memory, so the call raises "can't convert cuda:0 device type tensor to numpy". `.detach()`
    and `.data` do not help: they leave the tensor where it is.

    It is a warning where the tensor follows a Module or a setting and no GPU is named for it, or where it may also
    come from code that cannot be seen.

    ## Example
    ```python
    scores = torch.rand(8, device="cuda")
    values = scores.numpy()
    ```

    ## Instead
    ```python
    scores = torch.rand(8, device="cuda")
    values = scores.cpu().numpy()
    ```

    ## Fix
    Adds `.cpu()`, which returns a CPU tensor itself, and `.detach()` if the tensor is known to have a graph. It is safe
    where the finding is an error and the value is a tensor on every path.

    ## When to ignore
    When the device is always the CPU.
    """
    for given in arrays.converted(call):
        for tensor in _tensors_in(given):
            device = _device(tensor)
            if device and not clashes.is_excused(Ref(call)):
                yield _finding(call, given.value, tensor, device)
                return


def _finding(call: Call, given: Value, tensor: Ref, device: Device) -> Finding:
    subject = f"{quote(given)} may be" if tensor.value is given else f"{quote(given)} holds tensors that may be"
    moved = Related(device.origin, "this chooses the device") if device.where is Where.NAMED else Related(None, "")
    return Finding(
        call,
        f"{subject} on a GPU, where NumPy cannot read; call `.cpu()` first",
        [moved, Related(tensor if tensor.value is not given else None, "the tensor is added here")],
        [_add_cpu(call, tensor.value)],
        certainty=min(device.certainty, proven_if(device.gpu >= Gpu.POSSIBLE and _is_traced(tensor))),
    )


def _tensors_in(given: Ref) -> list[Ref]:
    """The value itself, or what has been put into it if it is a list."""
    call = given.value.parent.parent if given.value.parent else None
    if isinstance(call, Call) and call.name == "numpy" and call.receiver is given.value:
        return [given]
    if device_tests.is_under_type_test(given.value):
        return []
    if kinds.is_tensor(given):
        return [given]
    if kinds.kind(given) is not Kind.CONTAINER:
        return []
    lists = [each for each in sources.local_sources(given) if isinstance(each.value, Collection)]
    held = [entry for each in lists if not containers.is_mapping(each) for entry in containers.entries(each)]
    return [entry.value for entry in held if kinds.is_tensor(entry.value)]


def _device(tensor: Ref) -> Device | None:
    found = placement.devices(tensor)
    if has_cpu(found) or any(each.where is Where.UNKNOWN for each in found):
        return None
    device = exposure.exposed(found)
    if device and device.certainty < Certainty.PROVEN and not _is_traced(tensor):
        return None
    if device and device.subject and device.where is Where.FOLLOWS:
        is_meant = _expects_gpu(device.subject.value) or any(map(exposure.chosen_by_constructor, found))
        return device if is_meant else None
    return device


def _is_traced(tensor: Ref) -> bool:
    return UNKNOWN[0] not in resolved(placement.devices(tensor))


def _expects_gpu(subject: Value) -> bool:
    """Its class asks for a device. Outside `forward`, where exports run on the CPU, it asks for that of its weights."""
    function = subject.function
    cls = attributes.enclosing_class(function)
    if cls is None or not roles.module_class(function):
        return False
    if not (roles.is_on_forward_path(function) or (isinstance(subject, Param) and subject.is_receiver)):
        return False  # an argument, such as a dataset, need not be where the weights are
    if _fetches_entry(subject.base if isinstance(subject, Item) else subject):
        return False
    aware = [method for method in cls.methods if method.mentions("device") or method.mentions("cuda")]
    return any(roles.is_on_forward_path(function) or method.mentions("parameters") for method in aware)


def _fetches_entry(batch: Value) -> bool:
    """The function moves an entry of the batch to the GPU, so it expects the batch on the CPU."""
    moved = (call.receiver for call in batch.function.body.calls if call.name == "cuda" and call.receiver)
    entries = (each for receiver in moved for each in receiver.walk() if isinstance(each, Item))
    return any(isinstance(each.base, Name) and each.base.name == getattr(batch, "name", None) for each in entries)


def _add_cpu(call: Call, tensor: Value) -> Fix | None:
    """In a list, the tensors may be needed on the GPU by something else."""
    if tensor.statement is not call.statement or isinstance(tensor, Element):
        return None
    possible = kinds.kinds(tensor)
    if possible - {Kind.TENSOR, Kind.UNKNOWN} - ({Kind.NONE} if tensor is call.receiver else set()):
        return None  # NumPy also takes None, numbers and other objects, which have no `.cpu()`
    is_caught = purity.is_caught(call) or callee_name(call) == "numpy.array_equal"  # which then gives False
    is_plain = possible == {Kind.TENSOR} and not is_caught
    suffix = ".detach().cpu()" if graph.is_attached(Ref(tensor)) else ".cpu()"
    return (safe if is_plain else unsafe)("cpu", "Copy it to the CPU first", expressions.append(tensor, suffix))
