"""What train and eval mode change in the layers and models of torch and the libraries around it."""

from __future__ import annotations

import re
from functools import lru_cache

from torchwise.spec.libraries import declared, matcher
from torchwise.spec.library import BATCH_NORM as BATCH_NORM
from torchwise.spec.library import DROPOUT as DROPOUT
from torchwise.spec.library import Rate as Rate

EITHER = f"{DROPOUT} or {BATCH_NORM}"

_RATES = [
    (re.compile(pattern + "$"), rate)
    for pattern, rate in (
        (r"torch\.nn\.(?:Feature)?(?:Alpha)?Dropout(?:\dd)?", Rate(0, "p", True)),
        (r"torch\.nn\.functional\.(?:feature_)?(?:alpha_)?dropout(?:\dd)?", Rate(1, "p", True)),
        (r"torch\.nn\.Transformer(?:En|De)coderLayer", Rate(3, "dropout", True)),
        (r"torch\.nn\.Transformer", Rate(5, "dropout", True)),
        (r"torch\.nn\.MultiheadAttention", Rate(2, "dropout", False)),
        (r"torch\.nn\.(?:LSTM|GRU)", Rate(5, "dropout", False)),
        (r"torch\.nn\.RNN", Rate(None, "dropout", False)),
        *declared(lambda each: each.dropout_rates.items()),
    )
]
_ALWAYS = [
    (re.compile(pattern + "$"), layers)
    for pattern, layers in (
        (r"torch\.nn\.(?:Lazy|Sync)?BatchNorm(?:\dd)?", BATCH_NORM),
        (r"torch\.nn\.(?:modules\.batchnorm\.)?_BatchNorm", BATCH_NORM),
        (r"torch\.nn\.RReLU", "a random activation"),
        *declared(lambda each: each.mode_layers.items()),
    )
]

#: Families of timm and torchvision that have batch norm in every variant that these patterns admit.
_NAMED_WITH_BATCH_NORM = re.compile(
    r"(?:tf_|se|wide_)?(?:resnet\d|resnext\d|resnest|densenet|efficientnet|mobilenet|regnet[xy_]|inception|xception)"
    r"(?!.*_(?:gn|ln|evos))"
)
builds_by_name = matcher(lambda each: each.builders_by_name)
starts_in_eval_mode = matcher(lambda each: each.start_in_eval_mode)

#: Libraries' functions that put weights into the Module that they are given.
LOAD_INTO_ARGUMENT = frozenset({"load_checkpoint", "load_model", "load_pretrained", "resume_checkpoint"})
#: Besides the bystanders of every kind of state.
KEEP_THE_MODE = LOAD_INTO_ARGUMENT | frozenset(
    {"prepare", "setup", "setup_module", "initialize", "backward", "update", "update_parameters"}
)
#: We know the layers of the models that these make.
KNOWN_LIBRARIES = ("torch.nn.", "torchvision.", "timm.")
#: Holds all the dropout of the published models that have no batch norm.
DROPOUT_HEAD = "classifier"
#: A project whose models may depend on their mode holds one of these.
LAYER_WORDS = (
    *("Dropout", "Dropout2d", "dropout", "DropPath", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"),
)
#: Functions and methods that draw random numbers.
NOISE = frozenset(
    {"randn", "randn_like", "rand", "rand_like", "normal", "normal_", "bernoulli", "bernoulli_", "rsample"}
)
#: Methods by which a library's model runs itself.
RUNNING_METHODS = frozenset({"generate"})
#: A package whose models are commonly looked up by name.
MODEL_ZOO = "torchvision.models"


def dropout_rate(dotted: str) -> Rate | None:
    return next((rate for pattern, rate in _RATES if pattern.match(dotted)), None)


@lru_cache(maxsize=4096)
def mode_dependent_layers(dotted: str) -> str | None:
    """What makes every instance of a library's layer or model depend on its mode."""
    return next((layers for pattern, layers in _ALWAYS if pattern.match(dotted)), None)


def names_model_with_batch_norm(name: str) -> bool:
    return _NAMED_WITH_BATCH_NORM.match(name) is not None


def starts_in_train_mode(dotted: str) -> bool:
    is_torch = dotted.startswith(("torch.nn.", "torchvision.models."))
    return is_torch or builds_by_name(dotted) or mode_dependent_layers(dotted) is not None


def is_always_pretrained(dotted: str) -> bool:
    return dotted.endswith(".from_pretrained") or dotted.startswith("pytorch_fid.")


def copies_module(dotted: str) -> bool:
    """What it returns does not hold the Module that it is given, and so has a mode of its own."""
    return dotted.startswith("copy.") or dotted.endswith("swa_utils.AveragedModel")
