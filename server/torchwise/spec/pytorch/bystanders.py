"""Code outside the project that may be given a model or an optimizer, and leaves its state as it was."""

from __future__ import annotations

import sys

from torchwise.spec.libraries import declared

#: An aspect's own table of events goes first, so `torch` is here although some of its functions are events.
_PACKAGES = sys.stdlib_module_names | frozenset(
    {"torch", "torchvision", "numpy", "tqdm", "rich", "loguru", "icecream", "termcolor", "IPython", "matplotlib"}
    | {"wandb", "mlflow", "tensorboardX", "comet_ml", "neptune", "safetensors", "joblib", "dill"}
    | {"torchinfo", "torchsummary", "torchsummaryX", "torchviz", "torchview", "thop"}
)
#: Whatever they are called on: loggers, containers, and the libraries' helpers.
_METHODS = frozenset(
    {"debug", "info", "warning", "error", "log", "print", "pprint", "format", "write", "watch", "add_graph", "add_text"}
    | {"append", "save", "state_dict", "load_state_dict", *declared(lambda each: each.bystander_methods)}
)


def is_bystander(dotted: str, name: str) -> bool:
    """`dotted` is the callee's qualified name, if it has one, and `name` its last name."""
    package, dot, _ = dotted.partition(".")
    return name in _METHODS or (bool(package) and (not dot or package in _PACKAGES))
