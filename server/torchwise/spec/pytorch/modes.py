"""What train and eval mode change in the layers and models of torch and the libraries around it."""

from __future__ import annotations

import re
from typing import NamedTuple

DROPOUT, BATCH_NORM, EITHER = "dropout", "batch norm", "dropout or batch norm"


class Rate(NamedTuple):
    """Where a layer or function takes its dropout rate, and whether it drops anything without one."""

    position: int | None
    keyword: str
    is_on_by_default: bool


_RATES = [
    (re.compile(pattern + "$"), rate)
    for pattern, rate in (
        (r"torch\.nn\.(?:Feature)?(?:Alpha)?Dropout(?:\dd)?", Rate(0, "p", True)),
        (r"torch\.nn\.functional\.(?:feature_)?(?:alpha_)?dropout(?:\dd)?", Rate(1, "p", True)),
        (r"torch\.nn\.Transformer(?:En|De)coderLayer", Rate(3, "dropout", True)),
        (r"torch\.nn\.Transformer", Rate(5, "dropout", True)),
        (r"torch\.nn\.MultiheadAttention", Rate(2, "dropout", False)),
        (r"torch\.nn\.(?:LSTM|GRU)", Rate(5, "dropout", False)),
        (r"torch\.nn\.RNN|torch_geometric\.nn\.[\w.]*[A-Z]\w+", Rate(None, "dropout", False)),
        (r"torchvision\.ops\.StochasticDepth", Rate(0, "p", True)),
        (r"timm\.(?:\w+\.)+DropPath", Rate(0, "drop_prob", False)),
    )
]

_TORCHVISION = r"torchvision\.models\.(?:\w+\.)?(?i:{})\w*"
_ALWAYS = [
    (re.compile(pattern + "$"), layers)
    for pattern, layers in (
        (r"torch\.nn\.(?:Lazy|Sync)?BatchNorm(?:\dd)?|torch_geometric\.nn\.(?:\w+\.)?BatchNorm", BATCH_NORM),
        (r"torch\.nn\.RReLU", "a random activation"),
        (_TORCHVISION.format("alexnet|vgg|squeezenet|convnext|swin_"), DROPOUT),
        (_TORCHVISION.format("(?:dense|efficient|google|mnas|mobile|reg|res|wide_res|shuffle)net"), BATCH_NORM),
        (_TORCHVISION.format("resnext|inception|maxvit|deeplabv3_|fcn_|lraspp_|r3d_|mc3_|r2plus1d_"), BATCH_NORM),
        (r"segmentation_models_pytorch\.(?:Unet\w*|Linknet|PSPNet|DeepLabV3\w*|PAN|MAnet)", BATCH_NORM),
        (r"efficientnet_pytorch\.(?:model\.)?EfficientNet\.from_(?:pretrained|name)", BATCH_NORM),
        (r"pytorch_fid\.inception\.InceptionV3", BATCH_NORM),
    )
]

#: Families of timm and torchvision that have batch norm in every variant that these patterns admit.
_NAMED_WITH_BATCH_NORM = re.compile(
    r"(?:tf_|se|wide_)?(?:resnet\d|resnext\d|resnest|densenet|efficientnet|mobilenet|regnet[xy_]|inception|xception)"
    r"(?!.*_(?:gn|ln|evos))"
)
_BUILDS_BY_NAME = re.compile(r"timm\.(?:models\.)?create_model$|torchvision\.models\.get_model$")
_STARTS_IN_EVAL = re.compile(r"(?:transformers|diffusers)\.[\w.]+\.from_pretrained$")

#: Besides the bystanders of every kind of state.
KEEP_THE_MODE = frozenset({"prepare", "setup", "setup_module", "initialize", "backward", "update", "update_parameters"})
#: We know the layers of the models that these make.
KNOWN_LIBRARIES = ("torch.nn.", "torchvision.", "timm.")
#: A package whose models are commonly looked up by name.
MODEL_ZOO = "torchvision.models"


def dropout_rate(dotted: str) -> Rate | None:
    return next((rate for pattern, rate in _RATES if pattern.match(dotted)), None)


def mode_dependent_layers(dotted: str) -> str | None:
    """What makes every instance of a library's layer or model depend on its mode."""
    return next((layers for pattern, layers in _ALWAYS if pattern.match(dotted)), None)


def builds_by_name(dotted: str) -> bool:
    return _BUILDS_BY_NAME.match(dotted) is not None


def names_model_with_batch_norm(name: str) -> bool:
    return _NAMED_WITH_BATCH_NORM.match(name) is not None


def starts_in_eval_mode(dotted: str) -> bool:
    return _STARTS_IN_EVAL.match(dotted) is not None


def starts_in_train_mode(dotted: str) -> bool:
    is_torch = dotted.startswith(("torch.nn.", "torchvision.models."))
    return is_torch or builds_by_name(dotted) or mode_dependent_layers(dotted) is not None


def is_always_pretrained(dotted: str) -> bool:
    return dotted.endswith(".from_pretrained") or dotted.startswith("pytorch_fid.")


def copies_module(dotted: str) -> bool:
    """What it returns does not hold the Module that it is given, and so has a mode of its own."""
    return dotted.startswith("copy.") or dotted.endswith("swa_utils.AveragedModel")
