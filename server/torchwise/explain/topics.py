"""Hovers on torch's own names."""

from __future__ import annotations

from torchwise.explain.markdown import Text, code
from torchwise.flow.ir.values import Attr, Call, Definition, Entered, Name, With

WORDS = {
    "CUDA_LAUNCH_BLOCKING": (
        "**`CUDA_LAUNCH_BLOCKING=1`** makes each GPU operation finish before Python goes on, so that an error points "
        "at the line that caused it. It is slow: use it to debug.\n\n"
        "It is an environment variable, read when CUDA starts. Set it in the shell, or in `os.environ` before the "
        "first CUDA call. A Python variable or a notebook's `!export` does nothing."
    ),
}

_LIBRARY_NAMES = {
    "torch.no_grad": (
        "**`no_grad`** stops autograd from recording, so that no activations are kept for a backward pass.\n\n"
        "It acts in a `with` block or as a decorator. It does not change dropout or batch norm: that is `eval()`."
    ),
    "torch.inference_mode": (
        "**`inference_mode`** is a stricter `no_grad`: tensors made inside can never be saved for a backward pass, "
        "or changed in place outside it.\n\nIt does not change dropout or batch norm: that is `eval()`."
    ),
    "torch.cuda.empty_cache": (
        "**`empty_cache`** returns torch's unused cached blocks to the driver, for other processes to use.\n\n"
        "It frees no tensor that is still referred to, and changes no result. Later allocations are slower."
    ),
    "torch.nn.DataParallel": (
        "**`DataParallel`** splits each batch among the GPUs, in one process, and gathers the outputs.\n\n"
        "Your model becomes its `.module`: your own attributes are there, and `state_dict()` keys start with "
        "`module.`. A loss returned from `forward` has one entry for each GPU."
    ),
    "torch.cuda.device": (
        '**`torch.cuda.device`** is a context that chooses which GPU a plain `"cuda"` means. It moves nothing.\n\n'
        "It is not a device: that is `torch.device`. Its `as` binds None, and `x.to(None)` returns `x`."
    ),
}


def for_library_name(name: str, read: Name | Attr) -> Text | None:
    if name not in _LIBRARY_NAMES:
        return None
    block = read.parent.parent if isinstance(read.parent, Call) else None
    if name == "torch.cuda.device" and isinstance(block, With):
        bound = (each for each in read.statement.values if isinstance(each, Definition))
        target = next((each for each in bound if isinstance(each.value, Entered) and each.block is block), None)
        return [_LIBRARY_NAMES[name], f" So {code(target.text)} is None here." if target else ""]
    return [_LIBRARY_NAMES[name]]
