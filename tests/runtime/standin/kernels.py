"""Runs every operation of the stand-in device with torch's own CPU kernel."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.runtime.standin.memory import CPU_KERNELS, NAME, allocate, copied_to_device, index_of, on_host

aten = torch.ops.aten

_TAKE_CPU_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
_ALSO_OVERRIDDEN = {"aten::convolution", "aten::convolution_backward"}


class RandomStreams:
    """A GPU draws other numbers than the CPU from the same seed."""

    seed = 0
    generators = {}  # noqa: RUF012

    @classmethod
    def reseed(cls, seed):
        cls.seed = seed
        cls.generators.clear()


def register():
    """Returns the library, which must be kept alive."""
    library = torch.library.Library("aten", "IMPL")
    own = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy_from,
        "_local_scalar_dense": lambda tensor: on_host(tensor).item(),
        "resize_": _resize,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
    }
    for name, kernel in own.items():
        # The cells are written in differentiable operations, so autograd needs no formula for them.
        library.impl(name, kernel, "AutogradPrivateUse1" if name.startswith("_thnn") else "PrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        is_native = has_kernel(qualified, "CPU") and not has_kernel(qualified, "CompositeImplicitAutograd")
        if namespace == "aten" and name not in own and (is_native or qualified in _ALSO_OVERRIDDEN):
            packet, _, overload = name.partition(".")
            library.impl(
                name, partial(_run_on_host, getattr(getattr(aten, packet), overload or "default")), "PrivateUse1"
            )
    # Without this, `model.to()` replaces the parameters, and an optimizer built earlier stops training.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_share_identity, key)
    return library


def _run_on_host(operation, *args, **kwargs):
    schema = operation._schema
    if operation.is_view or schema.name in ("aten::_unsafe_view", "aten::set_"):
        return operation.redispatch(CPU_KERNELS, *args, **kwargs)
    tensors = _tensors_in((args, kwargs))
    device = next((each.device for each in tensors if each.device.type == NAME), None) or kwargs["device"]
    written = _tensors_in(
        [
            args[position] if position < len(args) else kwargs.get(argument.name)
            for position, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
    )
    _refuse_mixed_devices(schema.name, device, tensors, written)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    hosts = {id(each): on_host(each) for each in tensors}
    host_args, host_kwargs = tree_map_only(torch.Tensor, lambda each: hosts[id(each)], (args, kwargs))
    if host_kwargs.get("device") is not None:
        host_kwargs["device"] = torch.device("cpu")
    with _random_stream(operation, index_of(device)):
        result = operation(*host_args, **host_kwargs)
    for each in written:
        if hosts[id(each)].shape != each.shape:
            on_host(_resize(each, hosts[id(each)].shape)).copy_(hosts[id(each)])
    originals = {id(hosts[id(each)]): each for each in written}
    return tree_map_only(
        torch.Tensor,
        lambda each: originals[id(each)] if id(each) in originals else copied_to_device(each, index_of(device)),
        result,
    )


def _refuse_mixed_devices(name, device, tensors, written):
    """This rule is ours, modelled on CUDA's: 0-dim inputs and indices may stay on the CPU."""
    for tensor in tensors:
        is_scalar_input = tensor.dim() == 0 and not any(tensor is each for each in written)
        is_index = name in _TAKE_CPU_INDICES and tensor is not tensors[0] and not tensor.is_floating_point()
        if tensor.device != device and not (tensor.device.type == "cpu" and (is_scalar_input or is_index)):
            found = f"but found at least two devices, {device} and {tensor.device}!"
            raise RuntimeError(f"Expected all tensors to be on the same device, {found} ({name})")


@contextmanager
def _random_stream(operation, index):
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        yield
        return
    fresh = torch.Generator().manual_seed(RandomStreams.seed + 1 + index)
    generator, host_state = RandomStreams.generators.setdefault(index, fresh), torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def _tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _empty(size, *, dtype=None, device=None, memory_format=None, **_):
    model = torch.empty(size, dtype=dtype, memory_format=memory_format or torch.contiguous_format, device="meta")
    return allocate(model.shape, model.stride(), model.dtype, index_of(device))


def _empty_strided(size, stride, *, dtype=None, device=None, **_):
    return allocate(size, stride, dtype or torch.get_default_dtype(), index_of(device))


def _copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def _resize(tensor, size, *, memory_format=None):
    fresh = _empty(size, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)
    owner = tensor if 0 < fresh.numel() <= tensor.numel() else fresh
    storage = owner.untyped_storage(), owner.storage_offset()
    return aten.set_.source_Storage_storage_offset.redispatch(
        CPU_KERNELS, tensor, *storage, fresh.shape, fresh.stride()
    )


def _can_share_identity(first, second):
    return {first.device.type, second.device.type} <= {"cpu", NAME}


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    given, kept = _biased(input_gates, input_bias).chunk(3, 1), _biased(hidden_gates, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    candidate = (given[2] + reset * kept[2]).tanh()
    return candidate + update * (hidden - candidate), hidden_gates
