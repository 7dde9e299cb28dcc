"""Inlay hints: where data is known to cross between devices, and where a loop waits for the GPU."""

from __future__ import annotations

from torchwise.flow.devices import Gpu, device_of, may_be_on_gpu
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import kinds, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind

TRIGGERS = frozenset({"to", "cuda", "cpu", "item", "tolist"})

_WAITS = "waits for GPU", "Python stops here on every turn, until the GPU has finished all the work queued before."
_TO_GPU = "CPU → GPU", "Copies the data to the GPU, where there is one."
_TO_CPU = "GPU → CPU", "Copies the data to the CPU, after waiting for the GPU."


def hint_for(call: Call) -> tuple[str, str] | None:
    """A label and its tooltip."""
    receiver = call.receiver
    if call.name not in TRIGGERS or receiver is None or callee_name(call):
        return None
    if call.name in ("item", "tolist"):
        return _WAITS if call.loops() and may_be_on_gpu(receiver) else None
    if call.is_discarded or kinds.kind(receiver) not in (Kind.TENSOR, Kind.UNKNOWN):
        return None
    after = device_of(call)
    if after.is_cpu and may_be_on_gpu(receiver):
        return _TO_CPU
    is_moved_here = after.origin is not None and after.origin in sources.local_sources(call)
    return _TO_GPU if is_moved_here and after.gpu >= Gpu.POSSIBLE and device_of(receiver).is_cpu else None
