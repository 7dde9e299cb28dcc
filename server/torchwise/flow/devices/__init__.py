"""Where tensors and Modules live.

`placement.devices` answers within one function, in terms of its arguments. `device_of` and `may_be_on_gpu` also ask
the callers. The program is read as it runs on a machine with a GPU: a move under `if use_cuda:` has happened.
"""

from torchwise.flow.devices.device import Device, Gpu, Where
from torchwise.flow.devices.resolution import device_of, may_be_on_gpu

__all__ = ["Device", "Gpu", "Where", "device_of", "may_be_on_gpu"]
