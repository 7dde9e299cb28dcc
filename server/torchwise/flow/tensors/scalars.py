"""Python numbers that were taken out of tensors, and tensors that hold several elements."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Item, Op, Part, Read
from torchwise.flow.resolve import kinds, layers, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import samples, shapes
from torchwise.flow.tensors.operands import Applied, applied, integer
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import shapes as table

_ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "**"})
_COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">="})
_KEEP_BATCH = ("pool1d", "pool2d", "pool3d", "interpolate", "linear", "conv1d", "conv2d")


def terms(ref: Ref) -> Iterator[Ref]:
    """The sources of a value and, where it is a sum or a product, those of its operands. The nearest come first."""
    queue, seen = [ref], {ref}
    for each in queue:
        value, earlier = each.value, sources.upstream(each)
        if isinstance(value, Op) and value.operator in _ARITHMETIC:
            earlier = [each.at(operand) for operand in value.operands]
        elif each in earlier:
            yield each
        queue += [part for part in dict.fromkeys(earlier) if part not in seen]
        seen.update(earlier)


def extraction(ref: Ref) -> Ref | None:
    """The `.item()` or `float(..)` that a value comes from, if it is a Python number on every path."""
    found = next(filter(_extracts, terms(ref)), None)
    if found is None or kinds.is_tensor(ref):
        return None
    return found if all(_extracts(each) or _is_plain_number(each) for each in terms(ref)) else None


def is_used_as_tensor(ref: Ref) -> bool:
    """It, or what is computed from it, goes where a Python number would raise."""
    found = uses.follow(ref, lambda use: [use.ref.at(use.consumer)] if isinstance(use.consumer, Op) else ()).uses
    return any(
        (isinstance(use.consumer, Attr) and not use.wrapping)
        or (use.passed_to and kinds.is_module(use.ref.at(use.passed_to.func)))
        or (callee_name(use.consumer).startswith("torch.") and callee_name(use.consumer) != "torch.tensor")
        for use in found
    )


@fact(on_cycle=None)
def several_elements(ref: Ref) -> Ref | None:
    """What shows that a tensor has more than one element on every path: its maker, or the DataLoader of its batch."""
    if _is_doubtful(ref):
        return None
    found = [_several_made(each) if each == ref else several_elements(each) for each in sources.upstream(ref)]
    return found[0] if found and all(found) else None


def _extracts(source: Ref) -> bool:
    call = source.value
    if not isinstance(call, Call):
        return False
    if callee_name(call) in ("float", "int"):
        return len(call.args) == 1 and kinds.is_tensor(source.at(call.args[0]))
    return call.name == "item" and call.receiver is not None and not call.arguments


def _is_plain_number(source: Ref) -> bool:
    value = source.value
    if isinstance(value, Const):
        return isinstance(value.value, int | float)
    return kinds.kinds(source) == {Kind.NUMBER}


def _is_doubtful(ref: Ref) -> bool:
    value = ref.value
    return shapes.is_reshaped_in_place(value) or (isinstance(value, Read) and shapes.is_shape_tested(value))


def _several_made(ref: Ref) -> Ref | None:
    value = ref.value
    if loader := _batched(ref):
        return loader
    if found := next(filter(None, map(several_elements, _kept_inputs(ref))), None):
        return found
    sizes = shapes.shape(ref) or ()
    if 0 not in sizes and any(size and size > 1 for size in sizes):
        return ref
    layer = layers.called_layer(ref) if isinstance(value, Call) else None
    if layer and layer.name == "torch.nn.Linear":
        makers = [each for each in layers.called_objects(ref) if _out_features(each) > 1]
        return makers[0] if len(makers) == len(layers.called_objects(ref)) else None
    return None


def _out_features(maker: Ref) -> int:
    written = maker.value.argument(1, "out_features") if isinstance(maker.value, Call) else None
    return (integer(maker.at(written)) or 0) if written else 0


def _kept_inputs(ref: Ref) -> Iterator[Ref]:
    """The inputs that have no more elements than the result."""
    value = ref.value
    if isinstance(value, Op) and value.operator in _ARITHMETIC | _COMPARISONS:
        yield from map(ref.at, value.operands)
    elif isinstance(value, Attr) and value.name in ("data", "T"):
        yield ref.at(value.base)
    elif (step := applied(ref)) and step.subject:
        if step.name in table.BROADCASTING:
            yield from (step.subject, *map(ref.at, step.args))
        elif step.name in table.KEEP_SHAPE | table.REARRANGING or step.name == "numpy":
            yield step.subject
    elif isinstance(value, Call) and value.args:
        layer = layers.called_layer(ref)
        if layer and layer.name.rpartition(".")[2] in table.LAYERS_KEEPING_SHAPE:
            yield ref.at(value.args[0])


@fact(on_cycle=None)
def _batched(ref: Ref) -> Ref | None:
    """The DataLoader whose batch size, above 1, is the tensor's first size."""
    if _is_doubtful(ref):
        return None
    found = [_batched_source(each) if each == ref else _batched(each) for each in sources.upstream(ref)]
    return found[0] if found and all(found) else None


def _batched_source(ref: Ref) -> Ref | None:
    value = ref.value
    if fields := samples.fields(ref):
        # `batch[0]` may be a sample as well as a field.
        is_field = not isinstance(value, Item) or isinstance(getattr(value.index, "value", None), str)
        are_large = all(each.is_stacked and len(each.keys) == 1 and (each.batch_size or 0) > 1 for each in fields)
        return fields[0].where if is_field and are_large else None
    if isinstance(value, Part | Item | Attr):
        step = applied(ref.at(value.base)) if getattr(value, "name", "values") in ("values", "indices") else None
        if step and step.name in ("max", "min") and step.subject and _keeps_first_dimension(step):
            return _batched(step.subject)
        return _batched(ref.at(value.base)) if isinstance(value, Attr) and value.name == "data" else None
    if isinstance(value, Op) and value.operator in _ARITHMETIC:
        tensors = [each for each in map(ref.at, value.operands) if kinds.kind(each) is not Kind.NUMBER]
        found = [_batched(each) for each in tensors]
        return found[0] if found and all(found) else None
    if step := applied(ref):
        return _batched(step.subject) if step.subject and _keeps_first_dimension(step) else None
    layer = layers.called_layer(ref)
    is_per_sample = layer and not (layer.is_loss or layer.returns_several or layer.name.endswith("latten"))
    if layer and isinstance(value, Call) and len(value.args) == 1:
        are_default = all(
            isinstance(each.value, Call) and not each.value.arguments for each in layers.called_objects(ref)
        )
        return _batched(ref.at(value.args[0])) if is_per_sample or (are_default and not layer.returns_several) else None
    return None


def _keeps_first_dimension(step: Applied) -> bool:
    name = step.name
    if name in table.KEEP_SHAPE or name.endswith(_KEEP_BATCH):
        return True
    if name in ("view", "reshape"):
        first = step.args[0] if len(step.args) > 1 else None
        size = first.argument(0) if isinstance(first, Call) and first.name == "size" else None
        return (isinstance(size, Const) and size.value == 0) or (isinstance(first, Const) and first.value == -1)
    if name in table.REDUCTIONS | {"max", "min", "flatten", "squeeze", "unsqueeze"}:
        return (step.integer(0, "start_dim" if name == "flatten" else "dim") or 0) > 0
    return False
