"""Dtypes, and which one an operation on several gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwise.spec.shapes.abstract import Dtype, Some, Tensor
from torchwise.spec.shapes.sizes import Formula

#: A float of unknown width.
FLOATING = "floating"
#: What autocast to float16 gives where there is a GPU.
AUTOCAST_HALF = "float16 under autocast"
VAGUE = (FLOATING, AUTOCAST_HALF)

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
#: The methods that cast, which are also the short names of the dtypes.
CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "bool": "bool",
    "cfloat": "complex64",
}
NAMES = {name: name for name in (*INTEGERS, *FLOATS, *COMPLEX)} | CASTS
#: `torch.FloatTensor` and its kin.
TENSOR_TYPES = {f"{name.title()}Tensor": dtype for name, dtype in CASTS.items()}

_PYTHON_TYPES = {"float": "float64", "int": "int64", "bool": "bool"}
_KINDS = {"bool": 0} | dict.fromkeys(INTEGERS, 1) | dict.fromkeys((*FLOATS, *VAGUE), 2) | dict.fromkeys(COMPLEX, 3)


def dtype_named(dotted: str) -> Dtype | None:
    library, _, name = dotted.partition(".")
    found = NAMES.get(name) if library == "torch" else None
    if library == "numpy":
        found = _PYTHON_TYPES.get(name.rstrip("_")) or (NAMES.get(name) if name[-1:].isdigit() else None)
    return Dtype(found) if found else None


def chosen(given: Any, default: str | None) -> str | None:
    """The meaning of a `dtype` argument. A class arrives as its name."""
    if given is None:
        return default
    if isinstance(given, str):
        return _PYTHON_TYPES.get(given) or TENSOR_TYPES.get(given.rpartition(".")[2]) or NAMES.get(given)
    return given.name if isinstance(given, Dtype) else None


def is_float(dtype: str | None) -> bool:
    return _KINDS.get(dtype or "") == 2


def is_whole(dtype: str | None) -> bool:
    return dtype == "bool" or dtype in INTEGERS


def cast_to(dtype: str | None) -> str | None:
    return next((f".{name}()" for name, each in CASTS.items() if each == dtype), None)


def floated(x: Tensor) -> str | None:
    """What `sqrt`, true division and their kin give."""
    if x.is_array and is_whole(x.dtype):
        return "float64" if x.dtype in ("int32", "int64") else FLOATING
    return "float32" if is_whole(x.dtype) else x.dtype


def real(dtype: str | None) -> str | None:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype or "", dtype)


def promoted(operands: Sequence[Any]) -> str | None:
    """Tensors with dimensions count most, then those without, then Python's numbers."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    numbers = [each for each in operands if isinstance(each, int | float | Formula) or each is Some.NUMBER]
    dtypes = {each.dtype for each in tensors}
    if None in dtypes or len(tensors) + len(numbers) < len(operands) or not tensors:
        return FLOATING if any(map(is_float, dtypes)) else None
    is_array = any(each.is_array for each in tensors)
    if len(dtypes) > 1 and (is_array or any(each.is_open and not each.shape for each in tensors)):
        return FLOATING if max(_KINDS[each or ""] for each in dtypes) == 2 else None
    result = _widest([each.dtype or "" for each in tensors if each.shape])
    lesser = _widest([each.dtype or "" for each in tensors if not each.shape])
    if result is None or (lesser and _KINDS[lesser] > _KINDS[result]):
        result = lesser
    if not is_whole(result) or not numbers:
        return result
    if any(isinstance(each, float) for each in numbers):
        return "float64" if is_array else "float32"
    if Some.NUMBER in numbers:
        return None
    return "int64" if result == "bool" and not all(isinstance(each, bool) for each in numbers) else result


def _widest(dtypes: Sequence[str]) -> str | None:
    kind = max((_KINDS[each] for each in dtypes), default=None)
    rivals = {each for each in dtypes if _KINDS[each] == kind}
    if len(rivals) < 2:
        return "complex128" if kind == 3 and "float64" in dtypes else next(iter(rivals), None)
    if not rivals.isdisjoint(VAGUE):
        return FLOATING
    ties = {frozenset({"float16", "bfloat16"}): "float32", frozenset({"uint8", "int8"}): "int16"}
    return ties.get(frozenset(rivals)) or max(rivals, key=(*INTEGERS, *FLOATS, *COMPLEX).index)
