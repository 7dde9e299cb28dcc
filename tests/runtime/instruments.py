"""Observes a program without a clock. All but `peak_bytes` and `cuda_syncs` also work on the stand-in."""

import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READ_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COUNTED_BY_DISPATCH = ("syncs", "copies", "operations", "backward_passes")


def on_gpu(tensor):
    return tensor.device.type not in ("cpu", "meta")


def graph_nodes(*tensors):
    """How many autograd nodes the values keep alive."""
    pending = [leaf.grad_fn for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]
    found = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [following for following, _ in node.next_functions]
    return len(found)


@contextmanager
def watching(observer):
    """Switches on only the instruments that the observer's text names, since some change what torch checks."""
    seen = SimpleNamespace()
    with ExitStack() as stack:
        if any(name in observer for name in _COUNTED_BY_DISPATCH):
            stack.enter_context(_Counter(seen))
        if "saved_bytes" in observer:
            stack.enter_context(_counting_saved_bytes(seen))
        calls = {
            name: stack.enter_context(mock.patch.object(torch.cuda, name, wraps=getattr(torch.cuda, name)))
            for name in ("empty_cache", "synchronize")
        }
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        if "cuda_syncs" in observer:
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield seen
    if "peak_bytes" in observer:
        seen.peak_bytes = torch.cuda.max_memory_allocated()
    seen.empty_cache_calls, seen.synchronize_calls = (each.call_count for each in calls.values())
    seen.warnings = [str(each.message) for each in caught]
    seen.cuda_syncs = sum(each.startswith("called a synchronizing CUDA operation") for each in seen.warnings)


class _Counter(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen, self.passes = seen, set()
        vars(seen).update(dict.fromkeys(_COUNTED_BY_DISPATCH, 0))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        seen, name = self.seen, operation._schema.name
        inputs = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        seen.operations += not operation.is_view
        self.passes.add(torch._C._current_graph_task_id())
        seen.backward_passes = len(self.passes - {-1})
        if name in ("aten::_to_copy", "aten::copy_"):
            source = inputs[-1]
            seen.copies += source.device != result.device
            seen.syncs += on_gpu(source) and not on_gpu(result)
        elif _READ_BACK & set(operation.tags) and any(map(on_gpu, inputs)):
            seen.syncs += name != "aten::index" or any(each.dtype == torch.bool for each in inputs[1:])
        return result


def _counting_saved_bytes(seen):
    seen.saved_bytes = 0

    def pack(tensor):
        seen.saved_bytes += tensor.numel() * tensor.element_size()
        return tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)
