"""What torchvision's datasets and classifiers hold, and what the first version of its transforms take and give."""

from __future__ import annotations

import re
from typing import NamedTuple

from torchwise.spec.pytorch.python_types import ARRAY, IMAGE, TENSOR

TRANSFORMS_HOME = "torchvision.transforms"
_PACKAGE = f"{TRANSFORMS_HOME}."
COMPOSE = f"{_PACKAGE}Compose"

#: A sample is a PIL image and a label. The value is the position of `transform`.
LABELLED_IMAGES = {
    **{f"torchvision.datasets.{name}": 2 for name in ("MNIST", "FashionMNIST", "KMNIST", "CIFAR10", "CIFAR100")},
    "torchvision.datasets.ImageFolder": 1,
}
DATASETS = "torchvision.datasets."
#: With one of these a sample may be something else.
SAMPLE_OPTIONS = frozenset({"loader", "target_transform"})

_MODELS = r"torchvision\.models\.(?:{})(?!\w*Weights)\w*"
#: For each family of classifiers, the parts that other families have and it has not.
_MISSING_PARTS = {
    re.compile(_MODELS.format(r"resnet\d|resnext\d|wide_resnet\d")): ("classifier", "features"),
    re.compile(_MODELS.format(r"vgg\d|alexnet$|densenet\d|squeezenet\d|mobilenet_v|efficientnet_")): ("fc",),
}
#: The row that stands for the `forward` of them all.
CLASSIFIER = "classifier.forward"


def missing_parts(builder: str) -> tuple[str, ...]:
    """Empty for anything but one of the common classifiers."""
    families = _MISSING_PARTS.items() if builder.startswith("torchvision.models.") else ()
    return next((parts for pattern, parts in families if pattern.fullmatch(builder)), ())


class Transform(NamedTuple):
    takes: frozenset[str]
    #: None for the type that it is given.
    gives: str | None = None


_ON_PICTURES = """
    Resize CenterCrop RandomCrop RandomResizedCrop RandomHorizontalFlip RandomVerticalFlip RandomRotation RandomAffine
    ColorJitter Grayscale Pad
"""
TRANSFORMS = {
    f"{_PACKAGE}ToTensor": Transform(frozenset({IMAGE, ARRAY}), TENSOR),
    f"{_PACKAGE}PILToTensor": Transform(frozenset({IMAGE}), TENSOR),
    f"{_PACKAGE}ToPILImage": Transform(frozenset({TENSOR, ARRAY}), IMAGE),
    f"{_PACKAGE}Normalize": Transform(frozenset({TENSOR}), TENSOR),
    **{_PACKAGE + name: Transform(frozenset({IMAGE, TENSOR})) for name in _ON_PICTURES.split()},
}
#: In the notation of the generated signatures.
SIGNATURES = {
    CLASSIFIER: "x:T",
    COMPOSE: "transforms",
    f"{_PACKAGE}ToTensor": "-",
    f"{_PACKAGE}Normalize": "mean std inplace=",
}
