"""Applies a declared operation or layer, and reports where it does not fit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

from torchwise.flow.ir.inquiry import current
from torchwise.flow.ir.values import Call, Item, Name, Op, Value
from torchwise.flow.tensors.tracing import joining, refusals
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Library, Listing, Scope, Table
from torchwise.flow.tensors.tracing.options import PARSER, Options
from torchwise.spec.names import MODULE_CONVERSIONS
from torchwise.spec.pytorch.python_types import ARRAY, MADE_BY
from torchwise.spec.shapes import elementwise, pictures
from torchwise.spec.shapes.abstract import Layer, Many, Ranked, Record, Tensor, Unknown, anything
from torchwise.spec.shapes.catalogue import AUTOCAST_LOWERS, AUTOCAST_RAISES, OPERATIONS, RESHAPE_IN_PLACE
from torchwise.spec.shapes.declaring import need_dtype, unshaped
from torchwise.spec.shapes.faults import Flaw, MisfitError, UnsureError
from torchwise.spec.shapes.promotion import AUTOCAST_HALF, FLOATING, is_float
from torchwise.spec.shapes.sizes import fresh
from torchwise.spec.shapes.vision import IMAGE
from torchwise.spec.tables.operations import OPERATIONS as KNOWN_OPERATIONS
from torchwise.spec.tables.operations import TENSOR_METHODS

_SYNONYMS = {"axis": "dim", "keepdims": "keepdim"}
#: Only tensors have these, or only with these results.
_TENSORS_ONLY = frozenset(
    {"view", "permute", "unsqueeze", "expand", "masked_fill", "contiguous", "softmax", "log_softmax", "long", "bool"}
    | {"view_as", "expand_as", "new_zeros", "new_ones", "new_full", "type_as", "repeat_interleave", "bmm"}
)
#: A call with arguments that a declaration does not expect ends in one of these.
UNFIT = (UnsureError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError)
_SETTING_DEFAULTS = ("set_default_dtype", "set_default_tensor_type")
_ALIKE_IN_NUMPY = frozenset(
    {
        "reshape",
        "subscript",
        "transpose",
        "matmul",
        "add",
        "sub",
        "mul",
        "div",
        "imshow",
        "ToTensor",
        "to_tensor",
        "ToPILImage",
        "to_pil_image",
    }
)
_DEEPEST = 6


def operation(m: Machine, name: str, given: Arguments, site: Value) -> Any:
    """A function, by its qualified name."""
    row = KNOWN_OPERATIONS.get(name)
    otherwise = anything() if row and row.returns_tensor else None
    if name not in OPERATIONS:
        return finished(m, name, otherwise or Unknown(), [], site)
    result = declared(m, name.rpartition(".")[2], OPERATIONS[name], given, site, otherwise)
    if name.startswith(("numpy.", "generator.")) and isinstance(result, Tensor):
        result.is_array = True
    if isinstance(result, Tensor) and result.is_array:
        is_made = MADE_BY.get(name) == ARRAY or name.startswith(("Tensor.", "numpy.random.", "generator."))
        operands = given.args[:1] if name.startswith("ndarray.") else given.values
        result.may_be_tensor = not is_made and any(map(_may_be_tensor, operands))
    return result


def _may_be_tensor(value: Any) -> bool:
    return isinstance(value, Unknown) or (isinstance(value, Tensor) and not refusals.foreign(value))


def check(m: Machine, site: Value, need: Callable[..., object], *given: Any) -> None:
    """Reports what a check raises, and lets the trace go on."""
    try:
        need(*given)
    except MisfitError as misfit:
        m.report(misfit, site, None, None)
    except UnsureError:
        pass


def method(m: Machine, scope: Scope, receiver: Any, name: str, given: Arguments, site: Value) -> Any:
    if isinstance(receiver, Record) and receiver.kind == PARSER and name.startswith("parse") and not given.values:
        return Options(receiver.held) if name == "parse_args" else (Options(receiver.held), Unknown())
    if isinstance(receiver, Record):
        if receiver.kind == IMAGE and name in pictures.CHANGING:
            receiver.held.shape = fresh(), fresh(), fresh()
        return operation(m, f"{receiver.kind}.{name}", given.after(receiver), site)
    if isinstance(receiver, Unknown):
        if name == "size" and len(given.values) == 1 and isinstance(dim := given.values[0], int):
            return receiver.member("shape", ".shape").member(dim, f"[{dim}]").size
        if name == "size" and not given.values:
            return receiver.member("shape", ".shape")
        is_sized = name == "new" and len(given.args) > 1 and any(map(joining.is_integer, given.args))
        if name in MODULE_CONVERSIONS or not (name in _TENSORS_ONLY or is_sized or _is_flattening(name, given, scope)):
            return Unknown(meaning=receiver.meaning if name in MODULE_CONVERSIONS else None)
    if isinstance(receiver, Tensor) and name.endswith("_") and f"Tensor.{name}" not in OPERATIONS:
        return _in_place(m, scope, receiver, name, given, site)
    owner = "ndarray" if getattr(receiver, "is_array", False) else "Tensor"
    return operation(m, f"{owner}.{name}", given.after(receiver), site)


def _is_flattening(name: str, given: Arguments, scope: Scope) -> bool:
    """An array has these too, but is not what a `forward` is given."""
    return name in ("reshape", "flatten") and scope.function.name == "forward"


def _in_place(m: Machine, scope: Scope, x: Tensor, name: str, given: Arguments, site: Value) -> Any:
    result = operation(m, f"Tensor.{name[:-1]}", given.after(x), site)
    x.top, x.meaning = None, getattr(result, "meaning", None)
    if name not in RESHAPE_IN_PLACE:
        if isinstance(result, Tensor):
            check(m, site, elementwise.need_in_place, x, result)
        elif name == "copy_" and isinstance(source := given.get(0), Tensor):
            check(m, site, elementwise.need_to_fill, x, source)
        return x if name in TENSOR_METHODS else Unknown()
    result = result if isinstance(result, Tensor) else unshaped(x)
    x.shape, x.is_open = (), True  # under its other names
    if isinstance(site, Call) and isinstance(site.receiver, Name):
        scope.names[site.receiver.name] = result
    return result


def declared(
    m: Machine, name: str, declaration: Callable[..., Any], given: Arguments, site: Value,
    otherwise: Tensor | None = None, layer: Instance | None = None,
) -> Any:  # fmt: skip
    args = [plain(m, each) for each in given.args]
    kwargs = {_SYNONYMS.get(key, key): plain(m, each) for key, each in given.kwargs.items()}
    inputs = list(_tensors_in([*args, *kwargs.values()]))
    try:
        if given.is_exact and "out" not in kwargs:
            return finished(m, name, declaration(*args, **kwargs), inputs, site)
    except MisfitError as misfit:
        if _matters(m, misfit, name, inputs):
            is_stage = layer is not None and layer.made_at is site
            call, passed = m.handed if is_stage and m.handed else (site, given)
            m.report(misfit, site, layer, None if is_stage and not m.handed else _operand(call, passed, misfit.culprit))
    except UNFIT:
        pass
    if otherwise is None:
        return Unknown()
    return finished(m, name, Tensor(is_open=True, is_array=otherwise.is_array), inputs, site)


def run_layer(m: Machine, module: Instance, layer: Layer, given: Arguments, site: Value) -> Any:
    if refusals.by_layer(m, module, given, site):
        return Unknown()
    dtype = m.get(module, Key.DTYPE)
    dtype = dtype if isinstance(dtype, str) else FLOATING

    def run(*args: Any, **kwargs: Any) -> Any:
        result = layer.run(*args, **kwargs)
        first = next(iter((*args, *kwargs.values())), None)
        if layer.is_strict and isinstance(first, Tensor):
            need_dtype(first, dtype, "its weights are")
        for each in _tensors_in([result]) if layer.weights else ():
            each.dtype = dtype if layer.is_strict or each.dtype is None else each.dtype
        return result

    result = declared(m, module.base.rpartition(".")[2], run, given, site, layer=module)
    is_normalised = ".BatchNorm" in module.base and isinstance(result, Tensor) and result.rank
    if is_normalised and all(each == 1 for each in (result.shape[0], *result.shape[2:])):
        text = f"needs more than one value for each channel in training mode, but gets shape {result.text}"
        m.report(MisfitError(Flaw.LONE_SAMPLE, text, result), site, module, None)
    return result


def plain(m: Machine, value: Any, depth: int = 0) -> Any:
    """The value as a declaration takes it."""
    if isinstance(value, Tensor | int | Ranked):
        return value
    if isinstance(value, Listing | tuple | Many) and depth < _DEEPEST:
        items = m.get(value, Key.ITEMS) if isinstance(value, Listing) else value
        if isinstance(items, Many):
            return Many(plain(m, items.item, depth + 1), items.length)
        found = [plain(m, each, depth + 1) for each in items]
        return found if isinstance(value, Listing) else tuple(found)
    if isinstance(value, Library):
        return value.dotted
    if isinstance(value, Instance) and value.cls is None and isinstance(layer := m.get(value, Key.LAYER), Layer):
        return layer
    return Unknown() if isinstance(value, Listing | Table) else value


def finished(m: Machine, name: str, result: Any, inputs: Sequence[Any], site: Value) -> Any:
    """Notes on each new tensor where it got its shape and dtype, and applies autocast."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    for x in _tensors_in([result]):
        if x.origin is not None:
            continue
        x.is_array |= isinstance(site, Op | Item) and bool(tensors) and all(each.is_array for each in tensors)
        if is_float(x.dtype) and not x.is_array:
            x.dtype = _float_dtype(m, name, x, tensors)
        x.origin = next((each.origin for each in tensors if each.shape == x.shape and each.origin), site)
        x.dtype_origin = next((each.dtype_origin for each in tensors if each.dtype == x.dtype), None) or site
        x.is_presumed |= name not in ("view", "reshape") and any(each.is_presumed for each in tensors)
    return m.listing(result) if isinstance(result, list) else result


def has_plain_default(m: Machine) -> bool:
    """Neither this file, nor one that names it or that it names, changes torch's default dtype."""
    if "default dtype" not in m.memory:
        mentioning, home = current().program.files_mentioning, m.home
        others = [path for word in _SETTING_DEFAULTS for path in mentioning(word)]
        is_tied = any(path in mentioning(home.stem) or home.mentioning(PurePath(path).stem) for path in others)
        m.memory["default dtype"] = not (is_tied or any(map(home.mentioning, _SETTING_DEFAULTS)))
    return bool(m.memory["default dtype"])


def _float_dtype(m: Machine, name: str, x: Tensor, inputs: Sequence[Tensor]) -> str | None:
    if m.autocast and inputs and name not in MODULE_CONVERSIONS:
        is_half = name in AUTOCAST_LOWERS or (x.dtype == AUTOCAST_HALF and name not in AUTOCAST_RAISES)
        return AUTOCAST_HALF if is_half and m.autocast == "float16" else FLOATING
    is_default = x.dtype == "float32" and name != "float" and not any(each.dtype == x.dtype for each in inputs)
    return FLOATING if is_default and not has_plain_default(m) else x.dtype


def _matters(m: Machine, misfit: MisfitError, name: str, inputs: Sequence[Tensor]) -> bool:
    if inputs and all(each.is_array for each in inputs) and name in _ALIKE_IN_NUMPY:
        return bool(m.home.mentioning("torch")) and misfit.flaw in (Flaw.SCRAMBLED, Flaw.SHAPE, Flaw.ZERO_DIM)
    if any(each.is_array for each in inputs):  # NumPy's own errors, and an array in a tensor's place
        return misfit.flaw is Flaw.CALL and not inputs[0].is_array
    is_about_width = misfit.flaw is Flaw.DTYPE and misfit.culprit and is_float(misfit.culprit.dtype)
    return not (m.autocast and is_about_width and "indices" not in misfit.text)


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, tuple | list):
            yield from _tensors_in(each)
        elif isinstance(each, Many):
            yield from _tensors_in([each.item])


def _operand(site: Value, given: Arguments, culprit: Tensor | None) -> Value | None:
    if isinstance(site, Call) and not site.has_unpacking and culprit:
        written = [site.receiver, *site.args] if len(given.args) > len(site.args) else list(site.args)
        pairs = [*zip(written, given.args, strict=False), *((site.keywords.get(k), v) for k, v in given.kwargs.items())]
        return next((value for value, held in pairs if held is culprit), None)
    if isinstance(site, Op | Item):
        return next((value for value, held in zip(site.children(), given.args, strict=False) if held is culprit), None)
    return None
