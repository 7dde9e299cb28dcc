"""What the uses of a value show it to be, when its origin does not. A name alone never decides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import (
    Attr,
    Binding,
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
from torchwise.flow.resolve import attributes, calls, classes, kinds, layers, objects
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.kinds import Kind
from torchwise.spec.names import MODULE_CONVERSIONS, MOSTLY_TENSOR_METHODS, TENSOR_MEMBERS, TENSOR_ONLY_METHODS
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS

_SAME_KIND = MODULE_CONVERSIONS | {"detach", "clone", "contiguous"}
_TORCH_LIKE = {*(f"{name}()" for name in _SAME_KIND), "device", "requires_grad"}
_ARRAY_METHODS = "item numpy mean sum reshape transpose squeeze flatten argmax max min abs view repeat size tolist"
_ARRAY_LIKE = {*(f"{name}()" for name in _ARRAY_METHODS.split()), "shape", "ndim", "<arithmetic>", "<indices>"}
_MODULE_ONLY = {"parameters()", "named_parameters()", "modules()", "named_modules()", "register_forward_hook()"}
_MODE_ARGUMENTS = {"train": 1, "eval": 0}
_MODULE_LIKE = {"<called>", "train()", "state_dict()", "load_state_dict()", "to()", "cuda()", "zero_grad()"}
_TAKE_A_TENSOR = frozenset({"eq", "ne", "masked_fill", "masked_fill_", "masked_select", "mm", "bmm", "matmul", "mul"})
_NUMERIC_OPERATORS = frozenset({"-", "/", "@", "**", "*", "+", "<", "<=", ">", ">=", "~", "&"})
_TYPE_TESTS = ("isinstance", "is_tensor", "hasattr")
_JOINS = frozenset({"torch.cat", "torch.concat", "torch.stack", "torch.hstack", "torch.vstack"})
_NOT_ONLY_TENSORS = frozenset(
    {"tensor", "as_tensor", "asarray", "from_numpy", "cat", "concat", "concatenate", "stack", "hstack", "vstack"}
    | {"is_tensor", "einsum", "normal", "meshgrid", "pad_sequence", "parameters_to_vector", "column_stack", "dstack"}
)


@fact(on_cycle=None, in_any_run=True)
def shown_by_uses(ref: Ref) -> Kind | None:
    """For an assignment or a read: the kind that its uses agree on, earlier and later ones alike."""
    reads = list(family(ref))
    signs = {sign for read in reads for sign in _signs(read.value)}
    if "<tensor>" in signs and "<called>" not in signs:
        return Kind.TENSOR
    if signs & _MODULE_ONLY or ("eval()" in signs and signs & _MODULE_LIKE) or {"<called>", "train()"} <= signs:
        return Kind.MODULE
    if "<called>" in signs:
        return Kind.MODULE if signs & {"state_dict()", "load_state_dict()", "to()", "cuda()", "zero_grad()"} else None
    if "param_groups" in signs or {"zero_grad()", "step()"} <= signs:
        return Kind.OPTIMIZER
    if "unscale_()" in signs or {"scale()", "step()"} <= signs:
        return Kind.SCALER
    if "get_last_lr()" in signs:
        return Kind.SCHEDULER
    if signs & _TORCH_LIKE and signs & _ARRAY_LIKE - {"size()"} and not _has_foreign_sign(signs):
        return Kind.TENSOR
    return Kind.TENSOR if not _has_foreign_sign(signs) and any(map(_is_passed_as_tensor, reads)) else None


def is_used_unlike_tensor(values: Iterable[Value]) -> bool:
    """One of them is called, has a string key, is unpacked by `**`, or has a member that no Tensor has."""
    return _has_foreign_sign({sign for value in values for sign in _signs(value)})


def is_tensor_call(call: Call) -> bool:
    """Only a Tensor has this method, or takes these arguments for it."""
    name, receiver = call.name, call.receiver
    if receiver is None or name not in TENSOR_METHODS or objects.is_self(receiver) or resolve(receiver):
        return False
    if name in ("softmax", "log_softmax") and call.args and kinds.is_tensor(call.args[0]):
        return False
    if name in TENSOR_ONLY_METHODS or name in MOSTLY_TENSOR_METHODS or "keepdim" in call.keywords:
        return True
    first = call.argument(0, "dim")
    is_sized = len(call.args) > 1 or (isinstance(first, Const) and isinstance(first.value, int))
    if name == "backward":
        return not call.args
    if name == "numpy":
        return isinstance(receiver, Call) and receiver.name in ("cpu", "detach")
    return (name in ("view", "size", "expand") and is_sized) or (
        "dim" in call.keywords and isinstance(first, Const) and is_sized
    )


def has_torch_method(ref: Ref) -> bool:
    value = ref.value
    holder = value.parent if isinstance(value.parent, Definition) else value
    if isinstance(value, Part | Element) and value.parent is None:
        return False
    signs = {sign for read in family(ref.at(holder)) for sign in _signs(read.value)}
    return bool(signs & _TORCH_LIKE) and not _has_foreign_sign(signs)


def family(ref: Ref) -> Iterator[Ref]:
    """The expressions that are this value, or a converted copy of it."""
    queue = list(_reads(ref.value))
    seen = set(queue)
    for value in queue:
        yield ref.at(value) if value.function is ref.value.function else Ref(value)
        use = value.parent
        later: list[Value] = []
        if isinstance(use, Attr) and use.name in _SAME_KIND and isinstance(use.parent, Call):
            later = [use.parent]
        elif isinstance(use, Definition) and use.value is value:
            later = _reads(use)
        queue += [each for each in later if each not in seen]
        seen.update(later)


def _has_foreign_sign(signs: set[str]) -> bool:
    members = (sign.removesuffix("()") for sign in signs if not sign.startswith("<"))
    return "<called>" in signs or "<mapping>" in signs or not TENSOR_MEMBERS.issuperset(members)


def _reads(value: Value) -> list[Value]:
    place = value.target if isinstance(value, Store) else value
    if (
        isinstance(place, Attr)
        and objects.is_self(place.base)
        and (owner := attributes.enclosing_class(value.function))
    ):
        return list(attributes.self_reads(classes.lineage(owner), place.name))
    if isinstance(value, Definition):
        return [*value.reads, *_fellow_elements(value)]
    if isinstance(value, Name | Attr) and value.path and not any(value.definitions):
        reads = value.function.body.reads_of(value.name)
        return [read for read in reads if read.path == value.path and None in read.definitions]
    if isinstance(value, Item) and value.path:
        return [each for each in value.function.body.values if isinstance(each, Item) and each.path == value.path]
    return [value]


def _fellow_elements(target: Definition) -> Iterator[Read]:
    """For the target of `for x in self.items`: the reads of the class's other targets over `self.items`."""
    held = target.value.base if isinstance(target.value, Element) else None
    if isinstance(held, Attr) and objects.is_self(held.base):
        for read in _reads(held):
            if read is not held and isinstance(read.parent, Element) and isinstance(read.parent.parent, Binding):
                yield from read.parent.parent.reads


def _signs(value: Value) -> Iterator[str]:
    use = value.parent
    if isinstance(value, Read) and _is_type_tested(value):
        return
    if isinstance(use, Attr) and use.path is None and isinstance(use.parent, Store) and use.parent.target is use:
        return
    if isinstance(use, Attr):
        call = use.parent if isinstance(use.parent, Call) and use.parent.func is use else None
        if call and len(call.arguments) > _MODE_ARGUMENTS.get(use.name, len(call.arguments)):
            return  # a model of another sort, which is given its data
        yield f"{use.name}()" if call else use.name
        if call and use.name == "forward":
            yield "<called>"
        if is_tensor_call(call) if call else use.name in ("grad", "grad_fn"):
            yield "<tensor>"
    elif isinstance(use, Call) and use.func is value:
        yield "<called>"
    elif _is_computed_with(value):
        yield "<arithmetic>"
    elif isinstance(use, Item) and use.base is value and isinstance(use.index, Collection):
        yield "<indices>"
    elif _is_read_by_key(value):
        yield "<mapping>"


def _is_computed_with(value: Value) -> bool:
    use = value.parent
    if isinstance(use, Op):
        return use.operator in _NUMERIC_OPERATORS or _is_elementwise_test(use)
    return isinstance(use, Call) and use.name in _TAKE_A_TENSOR and use.receiver is not None and use.args[:1] == [value]


def _is_read_by_key(value: Value) -> bool:
    use = value.parent
    if isinstance(use, Item):
        return use.base is value and isinstance(use.index, Const) and isinstance(use.index.value, str)
    return isinstance(use, Element) and isinstance(use.parent, Call) and use.parent.keywords.get("**") is use


def _is_elementwise_test(op: Op) -> bool:
    """`(predicted == labels).sum()`."""
    return op.operator in ("==", "!=") and isinstance(op.parent, Attr) and op.parent.name in TENSOR_METHODS


def _is_type_tested(read: Read) -> bool:
    """A use under `isinstance` or `hasattr` speaks for that branch alone."""
    if not any(map(read.function.mentions, _TYPE_TESTS)):
        return False
    tests = (each for guard in read.guards() for each in guard.test.walk())
    return any(
        isinstance(test, Call)
        and test.name in _TYPE_TESTS
        and any(getattr(argument, "path", None) == read.path for argument in test.args)
        for test in tests
    )


def _is_passed_as_tensor(ref: Ref) -> bool:
    value, call = ref.value, ref.value.parent
    if isinstance(call, Collection) and isinstance(call.parent, Call) and call.parent.name in _NOT_ONLY_TENSORS:
        return callee_name(call.parent) in _JOINS and not (isinstance(value, Read) and _is_type_tested(value))
    if not isinstance(call, Call) or value is call.func or (isinstance(value, Read) and _is_type_tested(value)):
        return False
    position = call.args.index(value) if value in call.args else None
    if name := callee_name(call):
        row = OPERATIONS.get(name)
        is_loss = "loss" in call.name or "entropy" in call.name
        takes_tensor = row and not row.is_factory and call.name not in _NOT_ONLY_TENSORS and not name.endswith("Tensor")
        return bool(takes_tensor) and (position == 0 or (is_loss and position == 1))
    if layer := layers.called_layer(ref.at(call)):
        return not layer.returns_several and position is not None and (position == 0 or layer.is_loss)
    for frame in calls.callees(ref.at(call)):
        param = calls.parameter_for(value, frame)
        binding = param.parent if param else None
        if isinstance(binding, Binding) and shown_by_uses(Ref(binding, frame)) is Kind.TENSOR:
            return True
    return False
