"""Where the result of a call, an operator or a subscript lies."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.autograd import loss_terms
from torchwise.flow.devices import device_tests, loader_batches, meetings, module_moves, placement, programs, targets
from torchwise.flow.devices.device import UNKNOWN, Devices, Where, has_cpu, off_cpu, on_cpu, presumed, union
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Item, Name, Op, Part, Read, Store, Value
from torchwise.flow.resolve import containers, kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import arrays, shapes
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch import devices as table
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS, Operation, Result

_LISTINGS = frozenset({"parameters", "buffers", "children", "modules", "items", "values", "state_dict", "generate"})
_NOT_TENSORS = frozenset({Kind.NUMBER, Kind.STRING, Kind.NONE, Kind.DTYPE, Kind.DEVICE, Kind.ARRAY})


def of_call(ref: Ref, call: Call) -> Devices:
    if name := callee_name(call):
        return _library_call(ref, call, name)
    receiver = call.receiver
    if receiver and (targets.is_move(call) or (call.name in ("type", "type_as") and call.arguments)):
        return _moved(ref, ref.at(receiver))
    if receiver and call.name in RETURN_THEIR_MODULE and not objects.is_own_routine(call):
        return placement.devices(ref.at(receiver))
    if receiver and call.name in _LISTINGS and (call.name != "generate" or ref in sources.upstream(ref)):
        return placement.devices(ref.at(receiver))
    row = TENSOR_METHODS.get(call.name) if receiver and not objects.is_self(receiver) else None
    if row and receiver and ref in sources.upstream(ref):
        return _operation(ref, call, row, receiver)
    if objects.class_of(ref):
        return module_moves.of_new_module(ref) if kinds.is_module(ref) else UNKNOWN
    if isinstance(kind := call.keywords.get("return_tensors"), Const) and kind.value == "pt":
        return UNKNOWN if "device" in call.keywords else on_cpu(ref, is_default=True)
    if found := _layer_output(ref, call):
        return found
    return placement.from_upstream(ref, _unseen_output(ref, call) if ref in sources.upstream(ref) else ())


def of_operator(ref: Ref, op: Op) -> Devices:
    if op.operator not in meetings.OPERATORS and len(op.operands) > 1:
        return ()
    is_text = any(isinstance(each, Const) and isinstance(each.value, str) for each in op.operands)
    return () if op.operator == "not" or is_text else combined([ref.at(each) for each in op.operands])


def of_selection(ref: Ref, found: Devices) -> Devices:
    """An item of a tensor on `found`."""
    value = ref.value
    if isinstance(value, Item):
        if isinstance(value.base, Attr) and value.base.name == "data" and _is_scalar(ref.at(value.base.base)):
            return ()  # it was the way to take a loss's number, and now raises
        indices = value.index.items if isinstance(value.index, Collection) else [value.index]
        if any(containers.is_slice(each) or (isinstance(each, Const) and each.value is None) for each in indices):
            return _with_scalar(found, may_be_scalar=False)
        if isinstance(value.index, Const) and isinstance(value.index.value, str):
            return found
        if has_cpu(found) and any(_is_index_tensor(ref.at(each)) for each in indices):
            return _with_scalar(found, may_be_scalar=False)
    elif isinstance(value, Part) and isinstance(value.base, Call):
        return found
    return _with_scalar(found, may_be_scalar=not (has_cpu(found) and shapes.rank(ref)))


def _is_scalar(ref: Ref) -> bool:
    made = ref.value.definitions if isinstance(ref.value, Read) else ()
    return shapes.rank(ref) == 0 or any(each and each in loss_terms.shares(each.function) for each in made)


def _is_index_tensor(index: Ref) -> bool:
    """It picks many entries. A tensor that is made of a NumPy array has at least one dimension."""
    made = sources.local_sources(index)
    return bool(made) and all(callee_name(each) in ("torch.from_numpy", "torch.arange") for each in made)


def combined(operands: Sequence[Ref]) -> Devices:
    """The result of tensors that meet. After a clash it counts as moved, so that one cause is reported once."""
    seen: list[Devices] = []
    for operand in operands:
        found = placement.devices(operand)
        if (known := off_cpu(found)) and meetings.is_tensor_on(operand, known):
            return found
        seen.append(found)
    on_host = [found for found in seen if has_cpu(found)]
    if sized := [found for found in on_host if not any(each.may_be_scalar for each in found)]:
        return union(sized)
    unsure = [each for each, found in zip(operands, seen, strict=True) if found and not has_cpu(found)]
    if on_host:
        return UNKNOWN if any(kinds.kind(each) not in _NOT_TENSORS for each in unsure) else union(on_host)
    is_lost = any(found == UNKNOWN and kinds.is_tensor(each) for each, found in zip(operands, seen, strict=True))
    return UNKNOWN if is_lost else union(seen)


def _library_call(ref: Ref, call: Call, name: str) -> Devices:
    if name in table.FACTORIES or name in table.CPU_CONSTRUCTORS:
        return _factory(ref, call, name)
    if name.startswith("torch.cuda.") and name.endswith("Tensor"):
        return targets.legacy_type(ref.at(call.func), ref)
    if name in ("torch.nn.Parameter", "torch.nn.Buffer") and _joins_module(call):
        return UNKNOWN  # it goes where its Module goes, which `module_moves.of_member` says where it is read
    if kind_made_by(name) is Kind.MODULE:
        return module_moves.of_new_module(ref)
    first = next(iter(call.arguments), None)
    if row := OPERATIONS.get(name):
        return _operation(ref, call, row, first) if first else UNKNOWN
    if name in table.IMAGE_READERS:
        return on_cpu(ref, is_default=True)
    if name == "copy.deepcopy" and first and kinds.is_module(ref):
        return module_moves.of_copied_module(ref, ref.at(first))
    if table.is_strict_outside_table(name):
        return combined(meetings.operands_of(ref, call))
    if first and (table.hands_on_device(name) or name in ("list", "tuple", "torch.nn.utils.rnn.pack_padded_sequence")):
        found = placement.devices(ref.at(first))
        return _with_scalar(found, may_be_scalar=True) if call.name in ("sum", "reduce") else found
    return () if kind_made_by(name) in _NOT_TENSORS else placement.from_upstream(ref)


def _joins_module(weight: Call) -> bool:
    holders = ("torch.nn.ParameterList", "torch.nn.ParameterDict")
    return bool(roles.module_class(weight.function)) or any(
        callee_name(each) in holders for each in weight.statement.values
    )


def _factory(ref: Ref, call: Call, name: str) -> Devices:
    if "device" in call.keywords and (found := targets.target(ref.at(call.keywords["device"]), ref)):
        return _with_scalar(found, may_be_scalar=_may_make_scalar(ref, call, name))
    if "**" in call.keywords or "out" in call.keywords or _is_placeholder(call, name):
        return UNKNOWN
    if name in table.CONVERTERS and call.arguments:
        # `torch.normal(0, spread)` follows its second argument.
        data = ref.at(next((each for each in call.args if not isinstance(each, Const)), call.arguments[0]))
        if not isinstance(data.value, Collection) and (kind := kinds.kind(data)) not in (*_NOT_TENSORS, Kind.CONTAINER):
            return placement.devices(data) if kind is Kind.TENSOR else _converted(ref, call, data)
    if name != "torch.from_numpy" and programs.default_may_differ(ref):
        return UNKNOWN
    return on_cpu(ref, is_default=True, may_be_scalar=_may_make_scalar(ref, call, name))


def _is_placeholder(call: Call, name: str) -> bool:
    """An empty tensor stands for one that is still to come, and so does that in `self.cache = [torch.zeros(1)] * n`."""
    repeated = call.parent.parent if isinstance(call.parent, Collection) else None
    if isinstance(repeated, Op) and repeated.operator == "*" and isinstance(repeated.parent, Store):
        return True
    if not call.args:
        return not call.keywords
    first = call.args[0]
    if name in table.CONVERTERS or name in table.CPU_CONSTRUCTORS:
        return isinstance(first, Collection) and not first.items
    sizes = first.items if isinstance(first, Collection) else call.args
    return call.name in ("empty", "zeros", "ones") and any(
        isinstance(each, Const) and each.value == 0 for each in sizes
    )


def _converted(ref: Ref, call: Call, data: Ref) -> Devices:
    """`torch.tensor` is for data that is no tensor yet. `as_tensor` is for data that may be one."""
    if call.name != "tensor" or programs.default_may_differ(ref):
        return UNKNOWN
    given = {each.where for each in placement.devices(data)}
    is_input = Where.FOLLOWS in given and call.function.name != "__init__" and roles.module_class(call.function)
    if Where.NAMED in given or (is_input and not device_tests.is_under_type_test(call)):
        return UNKNOWN
    return presumed(on_cpu(ref, is_default=True, may_be_scalar=True))


def _may_make_scalar(ref: Ref, call: Call, name: str) -> bool:
    first = next(iter(call.arguments), None)
    if name in table.CPU_CONSTRUCTORS or first is None:
        return False
    if name in table.CONVERTERS and name != "torch.normal":
        kind = Kind.CONTAINER if isinstance(first, Collection) else kinds.kind(ref.at(first))
        return arrays.may_be_scalar(ref.at(first)) if kind is Kind.ARRAY else kind is not Kind.CONTAINER
    return call.name == "scalar_tensor" or any(
        isinstance(each, Collection) and not each.items for each in call.arguments
    )


def _moved(ref: Ref, receiver: Ref) -> Devices:
    found = targets.destination(ref)
    if found is None:
        return placement.devices(receiver)
    if has_cpu(found):
        return _with_scalar(found, may_be_scalar=_may_be_scalar(receiver))
    return module_moves.after_move(ref, receiver, found)


def _may_be_scalar(ref: Ref) -> bool:
    rank = shapes.rank(ref)
    if rank is not None:
        return rank == 0
    return any(each.may_be_scalar or each.where is not Where.NAMED for each in placement.devices(ref))


def _operation(ref: Ref, call: Call, row: Operation, first: Value) -> Devices:
    if row.result in (Result.PYTHON, Result.NOTHING):
        return ()
    if "device" in call.keywords and (found := targets.target(ref.at(call.keywords["device"]), ref)):
        return found
    if "**" in call.keywords:
        return UNKNOWN
    operands = meetings.operands_of(ref, call)
    found = combined(operands) if operands else placement.devices(ref.at(first))
    if call.name.startswith("new") or call.name.endswith("_like"):
        # Made beside another tensor: if that one was left on the CPU, it is the cause.
        found = found if not has_cpu(found) else UNKNOWN
    if call.name in table.ADD_DIMENSIONS:
        return _with_scalar(found, may_be_scalar=False)
    is_reduced = call.name in table.REDUCTIONS or row.returns_scalar or call.name.endswith(("loss", "entropy"))
    if is_reduced and has_cpu(found):
        return _with_scalar(found, may_be_scalar=not shapes.rank(ref))
    return (
        _with_scalar(found, may_be_scalar=True)
        if is_reduced and len(call.arguments) < 1 + (not call.receiver)
        else found
    )


def _layer_output(ref: Ref, call: Call) -> Devices:
    """The output of one of torch's layers, or of a Sequential."""
    called = layers.called_objects(ref)
    rows = [layers.layer_of(each) for each in called]
    if not (rows and all(rows) and call.args):
        return ()
    if all(map(meetings.has_weights, called)) and (found := module_moves.of_output(ref.at(call.func))):
        return found
    if any(row and row.name == layers.SEQUENTIAL for row in rows):
        return ()
    found = combined([ref.at(each) for each in call.args])
    return _with_scalar(found, may_be_scalar=True) if any(row and row.is_loss for row in rows) else found


def _unseen_output(ref: Ref, call: Call) -> Devices:
    """A Module whose code we cannot see computes where it is, or where its input is."""
    func = ref.at(call.func)
    if isinstance(call.func, Name) and (found := targets.legacy_type(func, ref)):
        return found
    if loader_batches.is_host_transform(func):
        return on_cpu(ref, is_default=True)
    if not kinds.is_module(func):
        return UNKNOWN
    given = call.argument(0)
    beside_input = off_cpu(module_moves.of_output(ref.at(given))) if given else ()
    found = off_cpu(module_moves.of_output(func)) or beside_input
    is_known = all(map(meetings.has_weights, objects.prototypes(func)))
    return (found if is_known else presumed(found)) or UNKNOWN


def _with_scalar(found: Devices, *, may_be_scalar: bool) -> Devices:
    return tuple(each._replace(may_be_scalar=may_be_scalar) for each in found)
