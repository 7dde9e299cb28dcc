"""Tensors that torch takes to be on a second device, although their memory is the host's."""

import ctypes

import torch
from torch.utils import dlpack

NAME = "sim"
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as PrivateUse1
_DEVICE_FIELD_OFFSET = 8  # a DLTensor starts with its data pointer

_capsule_pointer = ctypes.pythonapi.PyCapsule_GetPointer
_capsule_pointer.restype = ctypes.c_void_p
_capsule_pointer.argtypes = [ctypes.py_object, ctypes.c_char_p]


class Current:
    index = 0
    has_allocated = False


def index_of(device):
    return Current.index if device.index is None or device.index < 0 else device.index


def allocate(size, stride, dtype, index):
    Current.has_allocated = True
    count = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    capsule = dlpack.to_dlpack(torch.empty(max(count, 1), dtype=dtype, device="cpu"))
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + _DEVICE_FIELD_OFFSET)
    device[:] = _EXTENSION_DEVICE, index
    return torch.ops.aten.as_strided.default.redispatch(CPU_KERNELS, torch._C._from_dlpack(capsule), size, stride, 0)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if tensor.device.type != NAME:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def copied_to_device(tensor, index):
    tensor = tensor.contiguous() if 0 in tensor.stride() else tensor
    copy = allocate(tensor.shape, tensor.stride(), tensor.dtype, index)
    on_host(copy).copy_(tensor)
    return copy
