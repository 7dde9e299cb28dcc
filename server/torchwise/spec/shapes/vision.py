"""torchvision's data sets, transforms and classifiers."""

from __future__ import annotations

from typing import Any, NamedTuple

from torchwise.spec.shapes.abstract import Layer, Record, Tensor
from torchwise.spec.shapes.declaring import (
    LAYERS,
    closed,
    declare,
    layer,
    need_float,
    need_rank,
    per_axis,
    size,
    tensor,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.promotion import chosen, is_float
from torchwise.spec.shapes.sizes import Size, fresh
from torchwise.spec.shapes.spatial import maps, need_channels, with_maps

IMAGE = "image"
COMPOSERS = ("torchvision.transforms.Compose", "torchvision.transforms.v2.Compose")


class Collection(NamedTuple):
    #: Channels, height and width. None where they differ between images.
    image: tuple[int, int | None, int | None]
    classes: int | None = None
    #: Of the training set and the test set, which the second argument chooses between.
    lengths: tuple[int, int] | None = None

    @property
    def sample(self) -> tuple[Record, Tensor]:
        label = Tensor((), "int64", top=self.classes and self.classes - 1)
        return Record(IMAGE, Tensor(tuple(each or fresh() for each in self.image), "uint8")), label

    def stored(self, name: str, count: Size) -> Tensor | None:
        """The attributes `data` and `targets`: tensors for the MNIST family, and for CIFAR an array and a list."""
        channels, *sides = (each or fresh() for each in self.image)
        if self.lengths and name == "data":
            return Tensor((count, *sides, *[channels] * (channels != 1)), "uint8", is_array=channels != 1)
        return Tensor((count,), "int64") if self.lengths and name == "targets" and channels == 1 else None


_DIGITS, _TINY = Collection((1, 28, 28), 10, (60_000, 10_000)), Collection((3, 32, 32), 10, (50_000, 10_000))
DATA_SETS = {
    f"torchvision.datasets.{name}": each
    for name, each in {
        "MNIST": _DIGITS,
        "FashionMNIST": _DIGITS,
        "KMNIST": _DIGITS,
        "EMNIST": Collection((1, 28, 28)),
        "CIFAR10": _TINY,
        "CIFAR100": _TINY._replace(classes=100),
        "SVHN": Collection((3, 32, 32), 10),
        "STL10": Collection((3, 96, 96)),
        "ImageFolder": Collection((3, None, None)),
    }.items()
}


class Classifier(NamedTuple):
    """A trunk that gives features, and the attribute that holds the head."""

    head: str
    features: int
    #: The head's layers, if it is a Sequential: the width after a Linear, or 0 for one that keeps the shape.
    stages: tuple[int, ...] = ()

    @property
    def trunk(self) -> tuple[Layer, ...]:
        """Its children before the head. Strides are often changed in place, so positions are left unknown."""
        if pooled := _POOLED.get(self.features):
            return _stage(pooled[0], None), _stage(*pooled)
        widths = (64, 64, 64, 64, *(self.features >> shift for shift in (3, 2, 1, 0)))
        return (*(_stage(each, None) for each in widths), _stage(self.features, 1)) if self.head == "fc" else ()


#: The channels and the side of the maps that VGG and AlexNet flatten, by the number of their features.
_POOLED = {25088: (512, 7), 9216: (256, 6)}


def _stage(channels: int, side: int | None) -> Layer:
    def run(input: Any) -> Tensor:
        x = maps(input, 2)
        return with_maps(x, 2, channels, iter((side or fresh(), side or fresh())))

    return Layer(run)


def need_pictures(images: Any, channels: int | None) -> None:
    """What all these classifiers take."""
    need_rank(x := tensor(images), 4)
    need_float(x)
    if channels:
        need_channels(x, 2, channels, Setting(None, "", ""))


_WIDE_HEAD = (4096, 0, 0, 4096, 0, 0, 1000)
CLASSIFIERS = {
    f"torchvision.models.{name}": each
    for names, each in {
        "resnet18 resnet34": Classifier("fc", 512),
        "resnet50 resnet101 resnet152 resnext50_32x4d resnext101_32x8d wide_resnet50_2": Classifier("fc", 2048),
        "vgg11 vgg13 vgg16 vgg19 vgg11_bn vgg13_bn vgg16_bn vgg19_bn": Classifier("classifier", 25088, _WIDE_HEAD),
        "alexnet": Classifier("classifier", 9216, (0, 4096, 0, 0, 4096, 0, 1000)),
        "densenet121": Classifier("classifier", 1024),
        "densenet161": Classifier("classifier", 2208),
        "densenet169": Classifier("classifier", 1664),
        "densenet201": Classifier("classifier", 1920),
        "mobilenet_v2 efficientnet_b0 efficientnet_b1": Classifier("classifier", 1280, (0, 1000)),
    }.items()
    for name in names.split()
}


def _transform(names: str) -> Any:
    """Declares what a transform makes of a picture's shape, alike for an image and a tensor."""

    def register(change: Any) -> None:
        def make(*given: Any, **named: Any) -> Layer:
            if given and isinstance(given[0], Record):
                raise MisfitError(Flaw.CALL, "is a class: construct the transform, and then call it on the picture")
            # PIL numbers its filters from 0 to 5.
            if change is _resized and len(given) > 1 and isinstance(given[1], int) and given[1] > 5:
                raise MisfitError(Flaw.CALL, f"takes {given[1]} for its interpolation; pass both sizes as one tuple")

            def run(input: Any) -> Any:
                x = input.held if isinstance(input, Record) and input.kind == IMAGE else input
                if not isinstance(x, Tensor) or len(x.shape) < 3 or x.is_array:
                    raise UnsureError
                if change is _normalised and x is input:
                    need_float(x)
                result = x.shaped((*x.shape[:-3], *change(x.shape[-3:], *given, **named)))
                return result if x is input else Record(IMAGE, result)

            return Layer(run)

        for owner in ("torchvision.transforms", "torchvision.transforms.v2"):
            layer(names, owner)(make)

    return register


def _cropped(old: tuple[Size, ...], size: Any, *_: Any, **__: Any) -> tuple[Size, ...]:
    return old[0], *(each or fresh() for each in per_axis(size, 2))


def _resized(old: tuple[Size, ...], size: Any, *_: Any, **__: Any) -> tuple[Size, ...]:
    is_exact = (isinstance(size, tuple | list) and len(size) == 2) or old[1] == old[2]
    return _cropped(old, size) if is_exact else (old[0], fresh(), fresh())


def _normalised(old: tuple[Size, ...], mean: Any, std: Any, inplace: Any = False) -> tuple[Size, ...]:
    if isinstance(mean, tuple | list) and isinstance(old[0], int) and len(mean) not in (1, old[0]):
        raise MisfitError(Flaw.SHAPE, f"has means for {len(mean)} channels, but gets {old[0]}")
    return old


_transform("CenterCrop RandomCrop RandomResizedCrop")(_cropped)
_transform("Resize")(_resized)
_transform("Normalize")(_normalised)
_transform("Grayscale")(lambda old, num_output_channels=1: (size(num_output_channels), *old[1:]))
_transform("RandomRotation")(lambda old, degrees, **named: (old[0], fresh(), fresh()) if named.get("expand") else old)
_transform(
    "RandomHorizontalFlip RandomVerticalFlip ColorJitter RandomAffine RandomGrayscale GaussianBlur RandomErasing "
    "RandomPerspective AutoAugment RandAugment TrivialAugmentWide"
)(lambda old, *_, **__: old)


def _to_tensor(dtype: str) -> Any:
    def run(pic: Any) -> Tensor:
        if isinstance(pic, Record) and pic.kind == IMAGE:
            return Tensor(pic.held.shape, pic.held.dtype and dtype)
        if isinstance(pic, Tensor) and pic.is_array and not pic.is_open:
            need_rank(pic, 2, 3)
            return Tensor((*(pic.shape[2:] or (1,)), *pic.shape[:2]), dtype if pic.dtype == "uint8" else pic.dtype)
        return Tensor((fresh("C"), fresh("H"), fresh("W")))

    return lambda: Layer(run)


for _owner in ("torchvision.transforms", "torchvision.transforms.v2"):
    layer("ToTensor", _owner)(_to_tensor("float32"))
    layer("PILToTensor", _owner)(_to_tensor("uint8"))


@layer("ToPILImage", "torchvision.transforms")
def _to_image(mode: Any = None) -> Layer:
    def run(pic: Any) -> Record:
        need_rank(x := closed(pic), 2, 3)
        shape = (1, *x.shape) if x.rank == 2 else (x.shape[2], *x.shape[:2]) if x.is_array else x.shape
        if isinstance(shape[0], int) and shape[0] > 4:
            raise MisfitError(Flaw.SHAPE, f"takes at most 4 channels, but gets {shape[0]} in shape {x.text}", x)
        is_bytes = mode is None and (x.dtype == "uint8" or (is_float(x.dtype) and not x.is_array))
        return Record(IMAGE, Tensor(shape, "uint8" if is_bytes else None))

    return Layer(run)


@layer("ToDtype", "torchvision.transforms.v2")
def _to_dtype(dtype: Any, scale: Any = False) -> Layer:
    return Layer(lambda input: input.typed(chosen(dtype, None)) if isinstance(input, Tensor) else input)


def _as_function(transform: str) -> Any:
    return lambda img, *given, **named: LAYERS[f"torchvision.transforms.{transform}"](*given, **named).run(img)


for _name, _class in {
    "to_tensor": "ToTensor",
    "to_pil_image": "ToPILImage",
    "resize": "Resize",
    "center_crop": "CenterCrop",
    "normalize": "Normalize",
    "hflip": "RandomHorizontalFlip",
    "vflip": "RandomVerticalFlip",
}.items():
    declare(_name, "torchvision.transforms.functional")(_as_function(_class))
