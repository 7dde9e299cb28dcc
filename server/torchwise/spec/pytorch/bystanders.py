"""Code outside the project that may be given a model or an optimizer, and leaves its state as it was."""

from __future__ import annotations

import sys

#: An aspect's own table of events goes first, so `torch` is here although some of its functions are events.
_PACKAGES = sys.stdlib_module_names | frozenset(
    {"torch", "torchvision", "numpy", "tqdm", "rich", "loguru", "icecream", "termcolor", "IPython", "matplotlib"}
    | {"wandb", "mlflow", "tensorboardX", "comet_ml", "neptune", "safetensors", "joblib", "dill"}
    | {"torchinfo", "torchsummary", "torchsummaryX", "torchviz", "torchview", "thop"}
)
#: Whatever they are called on: loggers, containers, and the helpers of Accelerate, Fabric, Apex and DeepSpeed.
_METHODS = frozenset(
    {"debug", "info", "warning", "error", "log", "print", "pprint", "format", "write", "watch", "add_graph", "add_text"}
    | {"append", "save", "save_model", "save_state", "state_dict", "get_state_dict", "load_state_dict"}
    | {"accumulate", "no_sync", "no_backward_sync", "autocast", "unwrap_model", "register_for_checkpointing"}
    | {"scale_loss", "master_params", "unscale_gradients", "clip_gradients"}
)


def is_bystander(dotted: str, name: str) -> bool:
    """`dotted` is the callee's qualified name, if it has one, and `name` its last name."""
    package, dot, _ = dotted.partition(".")
    return name in _METHODS or (bool(package) and (not dot or package in _PACKAGES))
