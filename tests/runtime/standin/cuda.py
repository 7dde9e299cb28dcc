"""Makes the stand-in answer to the name "cuda". It can be installed once per process, and never beside a real GPU."""

import contextlib
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from tests.runtime.standin import kernels
from tests.runtime.standin.memory import NAME, Current

DEVICE_COUNT = 2

_kept_alive = []


def install():
    backend = _DummyBackendModule()
    backend.manual_seed_all = kernels.RandomStreams.reseed
    backend.device_count = lambda: DEVICE_COUNT
    backend.device = _DeviceContext
    backend.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    _setup_privateuseone_for_python_backend(NAME, backend_module=backend)
    _kept_alive.append(kernels.register())
    torch.autograd.set_multithreading_enabled(False)
    shims = {
        "is_available": lambda: True,
        "device_count": lambda: DEVICE_COUNT,
        "current_device": lambda: Current.index,
        "set_device": lambda device: setattr(Current, "index", _index(device)),
        "device": _DeviceContext,
        "synchronize": lambda device=None: None,  # its kernels finish before they return
        "empty_cache": lambda: None,  # it has no caching allocator
        "is_current_stream_capturing": lambda: False,
    }
    for name, shim in shims.items():
        setattr(torch.cuda, name, shim)
    # DataParallel then only wraps its module, as it does on a machine without a GPU.
    sys.modules["torch.nn.parallel.data_parallel"]._get_available_device_type = lambda: None
    torch.amp.GradScaler.__init__ = _for_standin(torch.amp.GradScaler.__init__)
    _CudaAlias().__enter__()


def used_device():
    return Current.has_allocated


class _DeviceContext(contextlib.AbstractContextManager):
    """Like `torch.cuda.device`, it binds None."""

    def __init__(self, device):
        self._index = _index(device)

    def __enter__(self):
        self._outer, Current.index = Current.index, self._index

    def __exit__(self, *_):
        Current.index = self._outer


class _CudaAlias(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            device = kwargs.pop("device", args[1] if len(args) > 1 else None)
            return args[0].to(NAME if device is None else f"{NAME}:{_index(device)}", **kwargs)
        if function == torch.Tensor.is_cuda.__get__:
            return args[0].device.type == NAME
        if "device" in kwargs:
            kwargs["device"] = _renamed(kwargs["device"])
        if function in (torch.Tensor.to, torch._C._nn._parse_to, torch.device):
            args = tuple(map(_renamed, args))
        return function(*args, **kwargs)


def _for_standin(initialise):
    return lambda self, device="cuda", *args, **kwargs: initialise(self, _renamed(device), *args, **kwargs)


def _renamed(device):
    if isinstance(device, str) and (device == "cuda" or device.startswith("cuda:")):
        return NAME + device.removeprefix("cuda")
    return torch.device(NAME, device.index) if isinstance(device, torch.device) and device.type == "cuda" else device


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return Current.index if index is None else index
