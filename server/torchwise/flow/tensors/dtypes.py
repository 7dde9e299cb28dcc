"""Whether a tensor or an array holds integers or 64-bit floats on every path."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.values import Attr, Call, Const, Element, Item, Op, Part, Read, Value
from torchwise.flow.resolve import constants, kinds, layers, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors import samples, shapes
from torchwise.flow.tensors.operands import Applied, applied
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import dtypes as table
from torchwise.spec.pytorch.dtypes import Dtype
from torchwise.spec.pytorch.shapes import EXPANSIONS, LAYERS_KEEPING_SHAPE, REARRANGING, UNARY
from torchwise.spec.topics import Topic, suggests

_KEEP_ANY = (
    REARRANGING
    | EXPANSIONS
    | {"cuda", "cpu", "detach", "clone", "contiguous", "pin_memory", "repeat", "from_numpy", "Variable", "numpy"}
    | {"cat", "stack", "flip", "zeros_like", "ones_like", "requires_grad_"}
)
_KEEP_DOUBLES = (UNARY - {"isnan", "isinf", "isfinite", "logical_not"}) | {"max_pool2d", "dropout", "softmax", "clamp"}
_LAYERS_KEEPING_DTYPE = LAYERS_KEEPING_SHAPE | {"Flatten", "Unflatten"}


class Typed(NamedTuple):
    dtype: Dtype
    #: What decided it.
    origin: Ref


@fact(on_cycle=None)
def typed(ref: Ref) -> Typed | None:
    """None for float32, for Python numbers and where we do not know."""
    if isinstance(ref.value, Read) and _is_dtype_tested(ref.value):
        return None
    return _agreed(_made(each) if each == ref else typed(each) for each in sources.upstream(ref))


def may_name_dtype(ref: Ref) -> bool:
    """For an argument of `.to()`. One of unknown origin passes as a device only if it is also called one."""
    found = kinds.kind(ref)
    if found is not Kind.UNKNOWN:
        return found not in (Kind.DEVICE, Kind.STRING, Kind.NUMBER)
    options = kinds.kinds(ref)
    is_called_device = suggests(getattr(ref.value, "name", ""), Topic.DEVICE)
    return Kind.DTYPE in options or not (is_called_device or options <= {Kind.DEVICE, Kind.STRING})


def changes_dtype(ref: Ref) -> bool:
    """For a call of `.to()`: whether it may."""
    call = ref.value
    assert isinstance(call, Call)
    return "dtype" in call.keywords or call.has_unpacking or any(may_name_dtype(ref.at(each)) for each in call.args)


def _agreed(options: Iterable[Typed | None]) -> Typed | None:
    first: Typed | None = None
    for option in options:
        if option is None or (first and first.dtype is not option.dtype):
            return None
        first = first or option
    return first


def _is_dtype_tested(read: Read) -> bool:
    names = (getattr(each, "name", "") for guard in read.guards() for each in guard.test.walk())
    return any(name in ("dtype", "is_floating_point") for name in names)


def _made(ref: Ref) -> Typed | None:
    value = ref.value
    if isinstance(value, Call):
        return _call(ref, value)
    if isinstance(value, Op):
        return _operator(ref, value)
    if isinstance(value, Attr) and value.name == "values" and _is_parsed_table(ref.at(value.base)):
        return Typed(Dtype.DOUBLE, ref)
    if isinstance(value, Attr):
        return typed(ref.at(value.base)) if value.name in ("T", "data") else None
    return _selection(ref, value) if isinstance(value, Item | Part | Element) else None


@fact(on_cycle=True)
def _is_parsed_table(ref: Ref) -> bool:
    """It is a table that was read from text, which gives 64-bit numbers, and its file converts nothing."""
    module = ref.value.function.module
    if not module.mentioning(table.TABLE_PACKAGE) or module.mentioning("astype") or module.mentioning("downcast"):
        return False
    found = sources.sources(ref)
    return bool(found) and all(map(_selects_from_parsed_table, found))


def _selects_from_parsed_table(source: Ref) -> bool:
    value = source.value
    if isinstance(value, Call):
        if callee_name(value) in table.TABLE_READERS:
            return "dtype" not in value.keywords and not value.has_unpacking
        kept = value.receiver if value.name in table.TABLE_KEEPING else None
        return kept is not None and _is_parsed_table(source.at(kept))
    is_selection = isinstance(value, Item) or (isinstance(value, Attr) and value.name in ("loc", "iloc"))
    return is_selection and isinstance(value, Item | Attr) and _is_parsed_table(source.at(value.base))


def _selection(ref: Ref, value: Item | Part | Element) -> Typed | None:
    fields = samples.fields(ref)
    held = [samples.samples(each) or samples.collated(each) for each in fields]
    if all(held) and (found := _agreed(typed(each) for some in held for each in some)):
        return found
    maker = value.base
    if isinstance(value, Part) and isinstance(maker, Call) and value.index is not None:
        name = callee_name(maker)
        if table.SAMPLE_DATA.fullmatch(name):
            return Typed(Dtype.DOUBLE, ref.at(maker)) if value.index == 0 else None
        if name == table.SPLITTER and value.index >= 0:
            return typed(ref.at(whole)) if (whole := maker.argument(value.index // 2)) else None
    return typed(ref.at(maker))


def _operator(ref: Ref, op: Op) -> Typed | None:
    if op.operator not in ("+", "-", "*", "/", "**", "@"):
        return None
    operands = [ref.at(each) for each in op.operands]
    arrays = operands[:1] if op.in_place else [each for each in operands if kinds.kind(each) is not Kind.NUMBER]
    found = [typed(each) for each in arrays]
    for operand, own in zip(arrays, found, strict=True):
        if own and own.dtype is Dtype.DOUBLE and (all(found) or _has_dimensions(operand)):
            return own
    if not (integers := _agreed(found)) or op.in_place:
        return None
    numbers = [constants.constant(each) for each in operands if each not in arrays]
    if op.operator != "/" and all(each and isinstance(each.value, int) for each in numbers):
        return integers
    # NumPy promotes integers to float64, and torch to float32.
    is_float = op.operator == "/" or any(each and isinstance(each.value, float) for each in numbers)
    return Typed(Dtype.DOUBLE, ref) if is_float and all(map(_is_array, arrays)) else None


def _is_array(ref: Ref) -> bool:
    return kinds.kind(ref) is Kind.ARRAY or callee_name(ref) == table.IMAGE_READER


def _has_dimensions(ref: Ref) -> bool:
    """A single float64 does not promote what it meets."""
    value = ref.value
    return bool(shapes.rank(ref)) or (isinstance(value, Item) and is_slice(value.index))


def _call(ref: Ref, call: Call) -> Typed | None:
    name = callee_name(call)
    step = applied(ref)
    if "dtype" in call.keywords:
        return _named(ref, call.keywords["dtype"]) if step or name.startswith("numpy.") else None
    if "**" in call.keywords:
        return None
    if name and not name.startswith("torch."):
        return _library(ref, call, name)
    if name in table.MAKES_INTEGERS:
        return Typed(Dtype.INTEGER, ref)
    if call.name == "to_numpy" and call.receiver and not call.args and _is_parsed_table(ref.at(call.receiver)):
        return Typed(Dtype.DOUBLE, ref)
    if step:
        return _operation(step)
    if call.receiver and call.name in table.GENERATOR_DOUBLES:
        makers = {callee_name(each) for each in sources.local_sources(ref.at(call.receiver))}
        is_numpy = makers and makers <= {"numpy.random.default_rng", "numpy.random.RandomState"}
        return Typed(Dtype.DOUBLE, ref) if is_numpy and len(call.args) != 2 and call.arguments else None
    if call.receiver and call.name in ("fit_transform", "transform") and call.args:
        makers = {callee_name(each) for each in sources.local_sources(ref.at(call.receiver))}
        is_scaler = makers and all(map(table.SCALERS.fullmatch, makers))
        if is_scaler and _is_parsed_table(ref.at(call.args[0])):
            return Typed(Dtype.DOUBLE, ref)
        return _doubles(ref.at(call.args[0])) if is_scaler else None
    layer = layers.called_layer(ref)
    is_kept = layer and layer.name.rpartition(".")[2] in _LAYERS_KEEPING_DTYPE and not layer.has_weights
    return _doubles(ref.at(call.args[0])) if is_kept and call.args else None


def _library(ref: Ref, call: Call, name: str) -> Typed | None:
    if any(qualified_name(each) or isinstance(getattr(each, "value", 0), str) for each in call.args[1:]):
        return None  # a dtype by position
    if table.MAKES_DOUBLES.fullmatch(name) and call.arguments:
        return Typed(Dtype.DOUBLE, ref)
    if name in table.MAKES_INTEGERS:
        return Typed(Dtype.INTEGER, ref)
    if name == "numpy.arange":
        return _literals(ref, call.args, floats=Dtype.DOUBLE)
    if not call.args:
        return None
    if name in table.NUMPY_KEEPING_DOUBLES:
        return _doubles(ref.at(call.args[0]))
    if name not in table.NUMPY_KEEPING:
        return None
    is_image = any(_is_image(each) for each in sources.local_sources(ref.at(call.args[0])))
    return Typed(Dtype.INTEGER, ref) if is_image else _from_data(ref, call.args[0], floats=Dtype.DOUBLE)


def _is_image(source: Ref) -> bool:
    call = source.value
    mode = call.argument(0) if isinstance(call, Call) and call.name == "convert" else None
    return isinstance(mode, Const) and mode.value in ("RGB", "L")


def _operation(step: Applied) -> Typed | None:
    name, ref, subject = step.name, step.ref, step.subject
    row = kinds.operation(ref)
    if name in ("double", "DoubleTensor") or (row and row.dtype == "int" and not row.returns_several):
        return Typed(Dtype.DOUBLE if "ouble" in name else Dtype.INTEGER, ref)
    if name == "arange" or name == "full":
        return _literals(ref, step.call.args[name == "full" :], floats=None)
    if subject is None:
        return None
    if name in ("tensor", "as_tensor"):
        return None if step.args else _from_data(ref, subject.value, floats=None)
    if name in ("astype", "type") or (name == "to" and changes_dtype(ref)):
        return _named(ref, step.args[-1]) if step.args else None
    if name in ("cat", "stack"):
        return _from_data(ref, subject.value, floats=None)
    if name == "to" or name in _KEEP_ANY:
        is_reinterpreted = name == "view" and any(map(qualified_name, step.args))
        return None if is_reinterpreted else typed(subject)
    return _doubles(subject) if name in _KEEP_DOUBLES else None


def _named(ref: Ref, written: Value) -> Typed | None:
    origins = [each.value for each in sources.local_sources(ref.at(written))]
    names = {str(each.value) if isinstance(each, Const) else qualified_name(each) for each in origins}
    found = table.dtype_named(names.pop()) if len(names) == 1 else None
    return found and Typed(found, ref)


def _doubles(ref: Ref) -> Typed | None:
    found = typed(ref)
    return found if found and found.dtype is Dtype.DOUBLE else None


def _from_data(ref: Ref, data: Value, *, floats: Dtype | None) -> Typed | None:
    """The result of building from an array, a number or nested lists. Python's floats become `floats`."""
    pending, leaves = [ref.at(data)], list[Ref]()
    while pending:
        current().spend()
        written = pending.pop()
        items = shapes.written_items(written)
        pending += items or ()
        leaves += [written] if items is None else []
    if all(constants.constant(each) for each in leaves):
        return _literals(ref, leaves, floats=floats)
    return _agreed(map(typed, leaves))


def _literals(ref: Ref, written: Iterable[Value | Ref], *, floats: Dtype | None) -> Typed | None:
    found = [constants.constant(each if isinstance(each, Ref) else ref.at(each)) for each in written]
    types = {type(each.value) if each else None for each in found}
    dtype = Dtype.INTEGER if types <= {int, bool} else floats if types <= {int, float} else None
    return Typed(dtype, ref) if dtype and types else None
