"""The rank and the literal sizes of a tensor, where every path agrees on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import libcst as cst

from torchwise.flow.ir.derived import element_of
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Definition,
    Element,
    Item,
    Name,
    Op,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import constants, kinds, layers, objects, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import reshaping, samples
from torchwise.flow.tensors.operands import Applied, applied, integer, sizes_in
from torchwise.flow.tensors.reshaping import Shape
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch import shapes as table

_ELEMENTWISE = frozenset({"+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "~", "==", "!=", "<", "<=", ">", ">="})


def rank(subject: Value | Ref) -> int | None:
    """0 for a 0-dim tensor, and None if we do not know."""
    found = shape(subject)
    return None if found is None else len(found)


@fact(on_cycle=None)
def shape(ref: Ref) -> Shape | None:
    """A size is None where only its dimension is known. Python numbers have no shape."""
    value = ref.value
    if is_reshaped_in_place(value) or (isinstance(value, Read) and is_shape_tested(value)):
        return None
    found = _agreed(_made(each) if each == ref else shape(each) for each in sources.upstream(ref))
    return None if found == () and isinstance(value, Call) and _is_gathered(ref.at(value.func)) else found


def is_shape_tested(value: Value) -> bool:
    """A condition around it looks at a shape, so it may not run for the shapes that we know of."""
    tests = (each for guard in value.guards() if not _is_assertion(guard.test) for each in guard.test.walk())
    return any(getattr(each, "name", "") in table.SHAPE_QUERIES and not _counts_container(each) for each in tests)


def _counts_container(value: Value) -> bool:
    call = value.parent if isinstance(value, Name) else value
    return callee_name(call or value) == "len" and kinds.kind((call or value).children()[-1]) is Kind.CONTAINER


def is_reshaped_in_place(value: Value) -> bool:
    return isinstance(value, Definition) and any(map(_reshapes, value.reads))


def makes_unit_size(source: Ref) -> bool:
    """It gives its result a dimension of size 1, as `unsqueeze`, `x[None]` and `x[i : i + 1]` do, or usually does."""
    value = source.value
    if isinstance(value, Item):
        indices = value.index.items if isinstance(value.index, Collection) else [value.index]
        return any((isinstance(each, Const) and each.value is None) or selects_one(source.at(each)) for each in indices)
    if not isinstance(value, Call):
        return False
    if value.name == "topk" and (step := applied(source)):
        return step.integer(0, "k") == 1
    if value.name in ("view", "reshape", "narrow", "split"):
        sizes = (
            value.args
            if value.name in ("view", "reshape")
            else [value.argument(0) if value.name == "split" else None, *value.args[2:]]
        )
        return any(each and integer(source.at(each)) == 1 for each in sizes)
    layer = layers.called_layer(source)
    is_pooling = "adaptive" in (layer.name if layer else callee_name(value)).lower()
    return is_pooling or value.name == "unsqueeze" or "keepdim" in value.keywords


def selects_one(index: Ref) -> bool:
    """For an index: it is a slice of length 1."""
    node, bounds = index.value.node, index.value.children()
    if not isinstance(node, cst.Slice) or node.step or not bounds:
        return False
    if node.lower and node.upper:
        start, stop = bounds
        terms = stop.operands if isinstance(stop, Op) and stop.operator == "+" else ()
        if any(constants.is_same_expression(start, each) for each in terms):
            return any(integer(index.at(each)) == 1 for each in terms)
        first, last = (integer(index.at(each)) for each in bounds)
        return first is not None and last == first + 1
    given = [each.value for each in sources.local_sources(index.at(bounds[0]))]
    return bool(given) and all(isinstance(each, Const) and each.value == (1 if node.upper else -1) for each in given)


def loss_reduces(ref: Ref) -> bool | None:
    """For the call of a loss function, or the construction of a loss: whether it gives a single number."""
    call = ref.value
    if not isinstance(call, Call) or call.has_unpacking or "reduce" in call.keywords:
        return None
    if reduction := call.keywords.get("reduction"):
        literal = constants.constant(ref.at(reduction))
        return None if literal is None else literal.value != "none"
    return True if len(call.args) <= (2 if kinds.operation(ref) else 1) else None


def _is_assertion(test: Value) -> bool:
    return isinstance(test.statement.node, cst.Assert)


def _reshapes(read: Read) -> bool:
    use = read.parent
    if isinstance(use, Attr) and use.name == "data":
        return (isinstance(use.parent, Store) and use.parent.target is use) or _reshapes(use)
    if isinstance(use, Call):
        return use.keywords.get("out") is read
    return isinstance(use, Attr) and use.name in table.RESHAPE_IN_PLACE


def _agreed(options: Iterable[Shape | None]) -> Shape | None:
    found: Shape | None = None
    for option in options:
        if option is None or (found is not None and len(found) != len(option)):
            return None
        found = option if found is None else tuple(a if a == b else None for a, b in zip(found, option, strict=True))
    return found


@fact(on_cycle=False)
def _is_gathered(called: Ref) -> bool:
    """DataParallel returns one number for each GPU."""
    return any(
        callee_name(each) == "torch.nn.DataParallel" or ((inner := objects.unwrapped(each)) and _is_gathered(inner))
        for each in sources.sources(called)
    )


def _made(ref: Ref) -> Shape | None:
    value = ref.value
    if isinstance(value, Call):
        step = applied(ref)
        return _operation(step) if step else _layer(ref, value)
    if isinstance(value, Op):
        return _operator(ref, value)
    if isinstance(value, Attr):
        whole = shape(ref.at(value.base)) if value.name in ("data", "grad", "T") else None
        return whole[::-1] if whole and value.name == "T" else whole
    return _selection(ref, value) if isinstance(value, Item | Part | Element) else None


def _operator(ref: Ref, op: Op) -> Shape | None:
    operands = [ref.at(each) for each in op.operands]
    if op.operator == "@":
        return _matrix_product(*operands)
    return _broadcast(operands) if op.operator in _ELEMENTWISE else None


def _matrix_product(first: Ref, second: Ref) -> Shape | None:
    left, right = shape(first), shape(second)
    if not (left and right and len(right) >= 2) or (len(right) > 2 and len(left) != len(right)):
        return None
    batch = [a if b == 1 or a == b else None for a, b in zip(left, right[:-2], strict=False)]
    return (*batch, *left[len(batch) : -1], right[-1])


def _broadcast(operands: Sequence[Ref]) -> Shape | None:
    found: Shape | None = None
    for operand in operands:
        own = shape(operand)
        if own is None and kinds.kind(operand) is not Kind.NUMBER:
            return None
        if own is not None:
            pairs = zip_longest(reversed(found or ()), reversed(own), fillvalue=1)
            found = tuple(b if a == 1 or (a is None and b != 1) else a for a, b in pairs)[::-1]
    return found


def _selection(ref: Ref, value: Item | Part | Element) -> Shape | None:
    if (field := _agreed(map(_batch, samples.fields(ref)))) is not None:
        return field
    whole = shape(ref.at(value.base))
    if not whole:
        return None
    if not isinstance(value, Item):
        return None if isinstance(value, Part) and value.index is None else whole[1:]
    index = value.index
    indices = index.items if isinstance(index, Collection) and index.form == "tuple" else [index]
    return _indexed(whole, [ref.at(each) for each in indices])


def _batch(field: samples.Field) -> Shape | None:
    if not field.is_stacked:
        return _agreed(map(shape, samples.collated(field)))
    sample = _agreed(() if kinds.kind(each) is Kind.NUMBER else shape(each) for each in samples.samples(field))
    return None if sample is None else (field.batch_size, *sample)


def _indexed(whole: Shape, indices: Sequence[Ref]) -> Shape | None:
    rest, kept = list(whole), list[int | None]()
    for position, index in enumerate(indices):
        value = index.value
        if isinstance(value, Const) and value.value is None:
            kept.append(1)
        elif isinstance(value, Const) and value.value is ...:
            later = sum(getattr(each.value, "value", 0) is not None for each in indices[position + 1 :])
            kept, rest = kept + rest[: len(rest) - later], rest[len(rest) - later :]
        elif not rest or (isinstance(value, Const) and isinstance(value.value, bool)):
            return None
        elif is_slice(value):
            kept.append(_sliced(rest.pop(0), index))
        elif kinds.kind(index) is Kind.NUMBER:
            rest.pop(0)
        else:
            return None
    return (*kept, *rest)


def _sliced(size: int | None, index: Ref) -> int | None:
    node, written = cst.ensure_type(index.value.node, cst.Slice), iter(index.value.children())
    bounds = [next(written) if part else None for part in (node.lower, node.upper, node.step)]
    start, stop, stride = numbers = [integer(index.at(each)) if each else None for each in bounds]
    if numbers.count(None) > bounds.count(None) or stride == 0:
        return None
    if size is not None:
        return len(range(size)[start:stop:stride])
    return 1 if (start, stop) in ((None, 1), (0, 1), (-1, None)) else None


def _operation(step: Applied) -> Shape | None:
    name, call = step.name, step.call
    if name in table.ALWAYS_SCALAR or (step.reduces_everything and not call.has_unpacking):
        return ()
    if step.is_loss:
        return () if loss_reduces(step.ref) else None
    if (made := _factory(step)) is not None or step.subject is None:
        return made
    if name.removesuffix("_") in table.BROADCASTING:
        return _broadcast([step.subject, *(step.ref.at(each) for each in (*step.args, *call.keywords.values()))])
    if name in ("tensor", "as_tensor", "array") or name.endswith("Tensor"):
        return _literal(step)
    if name in table.MATRIX_PRODUCTS and step.args:
        return _matrix_product(step.subject, step.ref.at(step.args[0]))
    if name in ("cat", "stack"):
        return _joined(step, step.subject)
    if name in ("view", "reshape", "expand") and (sizes := sizes_in(step.ref, step.args)):
        is_dtype = sizes == (None,) and kinds.kind(step.ref.at(step.args[0])) is not Kind.NUMBER
        return None if is_dtype else tuple(None if size == -1 else size for size in sizes)
    before = shape(step.subject)
    return before if before is None or name in table.KEEP_SHAPE else reshaping.reshaped(before, step)


def _factory(step: Applied) -> Shape | None:
    call, name = step.call, step.name
    if name in table.SIZED_FACTORIES:
        keyword = call.keywords.get("size") or call.keywords.get("shape")
        is_numpy = step.is_numpy and name in ("zeros", "ones", "empty")
        return sizes_in(step.ref, [keyword] if keyword else call.args[:1] if is_numpy else call.args)
    if name in ("full", "new_full", "randint") and not step.is_numpy:
        written = call.argument(len(call.args) - 1 if name == "randint" and call.args else 0, "size")
        return sizes_in(step.ref, [written]) if written else None
    if name in ("arange", "randperm", "linspace"):
        count = call.argument(2, "steps") if name == "linspace" else call.args[0] if len(call.args) == 1 else None
        return (integer(step.ref.at(count)) if count else None,)
    if name == "eye" and call.args:
        return (integer(step.ref.at(call.args[0])), integer(step.ref.at(call.args[:2][-1])))
    return None


def _literal(step: Applied) -> Shape | None:
    """`torch.tensor(data)`. The legacy constructors read bare integers as sizes."""
    assert step.subject is not None
    if step.name.endswith("Tensor") and kinds.kind(step.subject) is Kind.NUMBER:
        return sizes_in(step.ref, step.call.args)
    return _nested(step.subject)


def _nested(data: Ref) -> Shape | None:
    if kinds.kind(data) is Kind.NUMBER:
        return ()
    items = written_items(data)
    if items is None:
        return shape(data)
    inner = _agreed(_nested(each) for each in items if kinds.kind(each) is not Kind.TENSOR)
    return None if inner is None else (len(items), *inner)


def written_items(ref: Ref) -> list[Ref] | None:
    """Those of a list or tuple that is written out, and not changed later."""
    source, *others = sources.local_sources(ref) or [ref]
    value = source.value
    if others or not (isinstance(value, Collection) and value.is_exact and value.form in ("list", "tuple")):
        return None
    is_changed = any(map(_may_change_list, getattr(value.parent, "reads", ())))
    return None if is_changed else [source.at(item) for item in value.items]


def _may_change_list(read: Read) -> bool:
    use = read.parent
    is_assigned = isinstance(use, Item) and isinstance(use.parent, Store | Op) and use.base is read
    return is_assigned or isinstance(use, Attr | Op) or (isinstance(use, Call) and not callee_name(use))


def _joined(step: Applied, tensors: Ref) -> Shape | None:
    items = written_items(tensors)
    each = _agreed(map(shape, items or [element_of(tensors)]))
    dim = step.integer(0, "dim", default=0) if "axis" not in step.call.keywords else None
    if each is None or dim is None:
        return None
    sizes = list(each)
    if step.name == "stack":
        sizes.insert(dim % (len(sizes) + 1), len(items) if items else None)
    elif sizes:
        size = sizes[dim % len(sizes)]
        sizes[dim % len(sizes)] = size * len(items) if size and items else None
    return tuple(sizes)


def _layer(ref: Ref, call: Call) -> Shape | None:
    layer = layers.called_layer(ref)
    if layer is None or not call.args:
        return None
    makers = layers.called_objects(ref)
    if layer.is_loss:
        return () if all(map(loss_reduces, makers)) else None
    before = shape(ref.at(call.args[0]))
    if before is None:
        return None
    return _agreed(reshaping.through_layer(before, layer.name.rpartition(".")[2], each) for each in makers)
