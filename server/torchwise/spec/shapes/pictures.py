"""Pictures that PIL and OpenCV read, and that matplotlib shows."""

from __future__ import annotations

from typing import Any

from torchwise.spec.shapes.abstract import Record, Tensor, Unknown
from torchwise.spec.shapes.declaring import closed, declare, need_rank, sizes
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.sizes import Size, fresh
from torchwise.spec.shapes.vision import IMAGE

#: An image's methods that change its size or its channels in place.
CHANGING = ("thumbnail", "putalpha", "draft")

_CHANNELS = {"RGB": 3, "L": 1, "RGBA": 4}
#: By the name of OpenCV's flag or conversion: the sizes after the height and the width.
_READ_AS: dict[object, tuple[int, ...]] = {1: (3,), "cv2.IMREAD_COLOR": (3,), 0: (), "cv2.IMREAD_GRAYSCALE": ()}
_CONVERTED: dict[object, tuple[int, ...]] = {
    **{f"cv2.COLOR_{name}": (3,) for name in ("BGR2RGB", "RGB2BGR", "GRAY2RGB", "GRAY2BGR")},
    **{f"cv2.COLOR_{name}": () for name in ("BGR2GRAY", "RGB2GRAY")},
}


@declare("open", "PIL.Image")
def _open(*_: Any, **__: Any) -> Record:
    return Record(IMAGE, Tensor((fresh("C"), fresh("H"), fresh("W"))))


@declare("convert", IMAGE)
def _convert(image: Record, mode: str) -> Record:
    return Record(IMAGE, Tensor((_CHANNELS[mode], *image.held.shape[1:]), "uint8"))


@declare("resize", IMAGE)
def _resize_image(image: Record, size: Any, *_: Any, **__: Any) -> Record:
    return Record(IMAGE, image.held.shaped((image.held.shape[0], *_height_and_width(size))))


def _height_and_width(size: Any) -> tuple[Size, Size]:
    if isinstance(size, Unknown):
        return fresh(), fresh()
    width, height = sizes([size])
    return height or fresh(), width or fresh()


@declare("imread", "cv2")
def _read(filename: Any, flags: Any = 1) -> Tensor:
    return Tensor((fresh("H"), fresh("W"), *_READ_AS[flags]), "uint8", is_array=True)


@declare("cvtColor", "cv2")
def _convert_colours(src: Any, code: Any) -> Tensor:
    return (x := closed(src)).shaped((*x.shape[:2], *_CONVERTED[code]))


@declare("resize", "cv2")
def _resize_array(src: Any, dsize: Any, **_: Any) -> Tensor:
    x = closed(src)
    # A single channel is dropped.
    if not x.is_array or not all(isinstance(each, int) and each > 1 for each in x.shape[2:]):
        raise UnsureError
    return x.shaped((*((fresh(), fresh()) if dsize is None else _height_and_width(dsize)), *x.shape[2:]))


@declare("imshow", "matplotlib.pyplot")
def _show(X: Any, *_: Any, **__: Any) -> Unknown:  # noqa: N803
    need_rank(x := closed(X), 2, 3)
    if x.rank == 3 and isinstance(last := x.shape[2], int) and last not in (1, 3, 4):
        order = ".transpose(1, 2, 0)" if x.is_array else ".permute(1, 2, 0)"
        text = f"needs 1, 3 or 4 channels last, but gets shape {x.text}"
        raise MisfitError(Flaw.SHAPE, text, x, conversion=order if x.shape[0] in (1, 3, 4) else None)
    return Unknown()
