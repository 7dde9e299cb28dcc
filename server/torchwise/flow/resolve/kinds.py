"""What kind of thing a value is: from where it comes, else from how it is used."""

from __future__ import annotations

from collections.abc import Iterable

import libcst as cst

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.derived import element_of
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Defined,
    Definition,
    Element,
    Item,
    Op,
    Param,
    Part,
    Read,
    Value,
)
from torchwise.flow.resolve import classes, constants, evidence, layers, objects, sources
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve
from torchwise.spec.kinds import Kind, is_dtype, kind_made_by
from torchwise.spec.names import (
    ENCODED_TENSORS,
    LAYER_TENSORS,
    MODULE_CONVERSIONS,
    TENSOR_ATTRIBUTES,
    returns_one_tensor,
)
from torchwise.spec.pytorch import library_results
from torchwise.spec.pytorch.modes import mode_dependent_layers
from torchwise.spec.tables.operations import OPERATIONS, TENSOR_METHODS, Operation, Result

Kinds = frozenset[Kind]

_UNKNOWN: Kinds = frozenset({Kind.UNKNOWN})
_SILENT = frozenset({Kind.UNKNOWN, Kind.NONE})
#: An unknown alternative may well be something else: `total = 0` often becomes a Tensor.
_PLAIN = frozenset({Kind.NUMBER, Kind.STRING, Kind.CONTAINER, Kind.OTHER, Kind.ARRAY})
_INSTALLED = {"module": Kind.MODULE, "tensor": Kind.TENSOR, "other": Kind.OTHER}
_MODULE_MEMBERS = {"parameters": Kind.TENSOR, "buffers": Kind.TENSOR, "modules": Kind.MODULE, "children": Kind.MODULE}
_TENSOR_PROPERTIES = {"device": Kind.DEVICE, "dtype": Kind.DTYPE, "shape": Kind.CONTAINER, "ndim": Kind.NUMBER}
#: These return values and indices only when they are given a dimension.
_SEVERAL_ALONG_A_DIMENSION = frozenset({"max", "min", "median", "nanmedian"})


def kind(subject: Value | Ref) -> Kind:
    """The one kind that a value has, None aside. `Kind.UNKNOWN` if its paths disagree."""
    possible = kinds(subject)
    known = possible - _SILENT
    if len(known) != 1:
        return Kind.NONE if possible == {Kind.NONE} else Kind.UNKNOWN
    (only,) = known
    return Kind.UNKNOWN if only in _PLAIN and Kind.UNKNOWN in possible else only


def is_tensor(subject: Value | Ref) -> bool:
    return kind(subject) is Kind.TENSOR


def is_module(subject: Value | Ref) -> bool:
    return kind(subject) is Kind.MODULE


@fact(on_cycle=frozenset[Kind](), in_any_run=True)
def kinds(ref: Ref) -> Kinds:
    """Every kind that a value may have."""
    value = ref.value
    if isinstance(value, Read) and (tested := _tested_kind(value)):
        return frozenset({tested})
    if isinstance(value, Definition) and isinstance(value.value, Param) and ref.frame is None:
        # The function's own text is cheaper to read than its callers.
        shown = _annotated_kind(value.value) or evidence.shown_by_uses(ref)
        if shown:
            return frozenset({shown})
    found = _union(frozenset({_made(each)}) if each == ref else kinds(each) for each in sources.upstream(ref))
    if Kind.UNKNOWN in found and found <= _SILENT and isinstance(value, Definition | Read):
        shown = evidence.shown_by_uses(ref)
        is_mistaken = shown is Kind.TENSOR and objects.is_foreign_instance(ref)
        return frozenset({shown}) if shown and not is_mistaken else found
    if isinstance(value, Read) and value.statement.guards:
        return found - _excluded_kinds(value) or _UNKNOWN
    return found


@fact(on_cycle=None, in_any_run=True)
def operation(ref: Ref) -> Operation | None:
    """The table's row for a call of a torch function, or of a method on what is known to be a Tensor."""
    call = ref.value
    if not isinstance(call, Call):
        return None
    if name := callee_name(call):
        return OPERATIONS.get(name.replace("torch.cuda.", "torch.") if name.endswith("Tensor") else name)
    row = TENSOR_METHODS.get(call.name)
    if row is None or call.receiver is None:
        return None
    possible = kinds(ref.at(call.receiver))
    if Kind.TENSOR in possible and possible <= {Kind.TENSOR, Kind.NUMBER, *_SILENT}:
        return row
    is_shown = possible <= _SILENT and evidence.is_tensor_call(call)
    return row if is_shown and not objects.is_foreign_instance(ref.at(call.receiver)) else None


def returns_several(call: Call, row: Operation) -> bool:
    if row.name.rpartition(".")[2] not in _SEVERAL_ALONG_A_DIMENSION:
        return row.returns_several
    second = call.argument(0 if row.name.startswith("Tensor.") else 1)
    return "dim" in call.keywords or "axis" in call.keywords or (second is not None and kind(second) is Kind.NUMBER)


@fact(on_cycle=None, in_any_run=True)
def batch_loader(ref: Ref) -> Ref | None:
    """For a source that is a batch, or a part or entry of one: the DataLoader that it comes from."""
    value = ref.value
    if not isinstance(value, Element | Part | Item):
        return None
    base = ref.at(value.base)
    if isinstance(value, Element) and kind(base) is Kind.LOADER:
        return base
    found = [batch_loader(each) for each in sources.sources(base)]
    return found[0] if found and all(found) else None


def _union(parts: Iterable[Kinds]) -> Kinds:
    return frozenset[Kind]().union(*parts)


def _made(ref: Ref) -> Kind:
    value = ref.value
    if isinstance(value, Call):
        return _call(ref, value)
    if isinstance(value, Const):
        literal = value.value
        if isinstance(literal, int | float | complex):
            return Kind.NUMBER
        return Kind.NONE if literal is None else Kind.STRING if isinstance(literal, str) else Kind.OTHER
    if isinstance(value, Op):
        return _operator(ref, value)
    if isinstance(value, Attr):
        return _attribute(ref, value)
    if isinstance(value, Item | Part | Element):
        return _selection(ref, value)
    if isinstance(value, Param):
        owner = value.function.owner
        if value.is_receiver and owner:
            return Kind.OTHER if value.function.is_decorated("classmethod") else classes.instance_kind(owner)
        return Kind.CONTAINER if value.star else _annotated_kind(value) or Kind.UNKNOWN
    if isinstance(value, Collection | Defined):
        return Kind.CONTAINER if isinstance(value, Collection) else Kind.OTHER
    return Kind.STRING if isinstance(value.node, cst.FormattedString | cst.ConcatenatedString) else Kind.UNKNOWN


def _call(ref: Ref, call: Call) -> Kind:
    if row := operation(ref):
        return _operation_result(call, row)
    if name := callee_name(call):
        return _library_result(ref, call, name)
    if cls := objects.class_of(ref):
        return classes.instance_kind(cls)
    if inner := objects.unwrapped(ref):
        held = kind(inner)
        return Kind.UNKNOWN if call.name in MODULE_CONVERSIONS and held in _PLAIN - {Kind.OTHER} else held
    if _encodes_to_torch(call):
        return (
            Kind.TENSOR if call.name == "encode" else Kind.OTHER if call.name != "apply_chat_template" else Kind.UNKNOWN
        )
    if call.name == "register_buffer":
        return Kind.TENSOR
    if call.receiver and (result := _method_result(ref.at(call.receiver), call)):
        return result
    results = {_output(each) for each in layers.called_objects(ref)}
    return results.pop() if len(results) == 1 else Kind.UNKNOWN


def _encodes_to_torch(value: Value) -> bool:
    """A tokenizer's or processor's call that asks for tensors."""
    wanted = value.keywords.get("return_tensors") if isinstance(value, Call) else None
    return isinstance(wanted, Const) and wanted.value == "pt"


def _is_encoding(ref: Ref) -> bool:
    found = objects.objects(ref)
    return bool(found) and all(_encodes_to_torch(each.value) for each in found)


def _operation_result(call: Call, row: Operation) -> Kind:
    if row.result is Result.PYTHON:
        if call.name == "size":
            return Kind.NUMBER if call.arguments else Kind.CONTAINER
        numbers = ("item", "numel", "dim", "nelement")
        return Kind.ARRAY if call.name == "numpy" else Kind.NUMBER if call.name in numbers else Kind.UNKNOWN
    if row.result in (Result.NOTHING, Result.UNKNOWN) or (call.name == "type" and not call.arguments):
        return Kind.UNKNOWN
    return Kind.CONTAINER if returns_several(call, row) else Kind.TENSOR


def _library_result(ref: Ref, call: Call, name: str) -> Kind:
    if name in ("copy.deepcopy", "copy.copy", "abs") and call.args:
        return kind(ref.at(call.args[0]))
    if name == "sum" and call.args:
        summed = kind(element_of(ref.at(call.args[0])))
        return summed if summed in (Kind.TENSOR, Kind.NUMBER) else Kind.UNKNOWN
    made = kind_made_by(name)
    if made is Kind.UNKNOWN and mode_dependent_layers(name):
        return Kind.MODULE
    if made is Kind.UNKNOWN and call.args and library_results.keeps_tensor(name):
        return Kind.TENSOR if is_tensor(ref.at(call.args[0])) else made
    if made is Kind.UNKNOWN and "." in name and not name.startswith("torch."):
        return _INSTALLED.get(current().program.result_kind(name) or "", made)
    return made


def _method_result(receiver: Ref, call: Call) -> Kind | None:
    if call.name == "item" and not call.arguments:
        return Kind.NUMBER
    if call.name in ("numpy", "astype"):
        return Kind.ARRAY
    if call.name in ("format", "join"):
        return Kind.STRING if kind(receiver) is Kind.STRING else None
    if call.name == "scale" and len(call.args) == 1 and kind(receiver) is Kind.SCALER:
        return kind(receiver.at(call.args[0]))
    if call.name in ("sample", "rsample", "log_prob", "entropy"):
        makers = [callee_name(each) for each in sources.local_sources(receiver)]
        return Kind.TENSOR if makers and all(name.startswith("torch.distributions.") for name in makers) else None
    if call.name in TENSOR_METHODS and call.name not in ("tolist", "size", "type") and kind(receiver) is Kind.ARRAY:
        return Kind.ARRAY
    return Kind.CONTAINER if call.name == "state_dict" else None


def _output(called: Ref) -> Kind:
    """What calling an object gives, where its code is not the project's."""
    if layer := layers.layer_of(called):
        return Kind.CONTAINER if layer.returns_several else Kind.TENSOR
    if row := OPERATIONS.get(qualified_name(called).replace("torch.cuda.", "torch.")):
        return Kind.TENSOR if row.returns_tensor else Kind.UNKNOWN
    name = callee_name(called)
    if returns_one_tensor(name) or _ends_in_tensor(called):
        return Kind.TENSOR
    return Kind.OTHER if library_results.gives_encodings(name) and kind_made_by(name) is Kind.OTHER else Kind.UNKNOWN


def _ends_in_tensor(transform: Ref) -> bool:
    """It constructs a transform that gives a tensor, or a chain whose last step does."""
    maker = transform.value
    if not isinstance(maker, Call) or not library_results.is_transform(callee_name(maker)):
        return False
    steps = maker.argument(0) if maker.name == library_results.COMPOSE else None
    if isinstance(steps, Collection) and steps.items:
        return _ends_in_tensor(transform.at(steps.items[-1]))
    return library_results.is_tensor_transform(callee_name(maker))


def _operator(ref: Ref, op: Op) -> Kind:
    if op.operator in ("not", "is", "is not", "in", "not in"):
        return Kind.NUMBER
    # One tensor settles it. What is computed in place is asked first, since a name may lead through all its callers.
    computed = (each for each in op.operands if isinstance(each, Call | Op))
    may_spread = op.operator == "%" or any(isinstance(each, Collection) for each in op.operands)
    if not may_spread and any(kinds(ref.at(each)) == {Kind.TENSOR} for each in computed):
        return Kind.TENSOR
    operands = [kinds(ref.at(operand)) for operand in op.operands]
    if op.operator == "%" and Kind.STRING in operands[0]:
        return Kind.STRING
    possible = _union(operands) - {Kind.NONE}
    if Kind.TENSOR in possible and not possible & {Kind.CONTAINER, Kind.STRING}:
        return Kind.TENSOR
    if op.operator in ("+", "*") and frozenset({Kind.CONTAINER}) in operands:
        return Kind.CONTAINER
    if possible <= {Kind.ARRAY, Kind.NUMBER}:
        return Kind.ARRAY if Kind.ARRAY in possible else Kind.NUMBER
    return Kind.STRING if op.operator == "+" and Kind.STRING in possible else Kind.UNKNOWN


def _attribute(ref: Ref, read: Attr) -> Kind:
    if name := qualified_name(read):
        return Kind.DTYPE if is_dtype(name) else Kind.NUMBER if name in ("math.pi", "math.inf") else Kind.UNKNOWN
    if inner := objects.unwrapped(ref):
        return Kind.MODULE if is_module(inner) else Kind.UNKNOWN
    if read.name in ENCODED_TENSORS:
        return Kind.TENSOR if _is_encoding(ref.at(read.base)) else Kind.UNKNOWN
    if not (
        read.name in TENSOR_ATTRIBUTES | LAYER_TENSORS
        or read.name in _TENSOR_PROPERTIES
        or read.name in ("values", "indices")
    ):
        return Kind.UNKNOWN
    base = kind(ref.at(read.base))
    if read.name in LAYER_TENSORS:
        return Kind.TENSOR if base is Kind.MODULE and not objects.classes_of(ref.at(read.base)) else Kind.UNKNOWN
    if read.name in ("values", "indices"):
        return Kind.TENSOR if _is_several(ref.at(read.base)) else Kind.UNKNOWN
    if base is Kind.TENSOR:
        return _TENSOR_PROPERTIES.get(read.name, Kind.TENSOR)
    if read.name == "shape":
        return Kind.CONTAINER
    if read.name == "grad" and base is Kind.UNKNOWN:
        return Kind.TENSOR
    return Kind.ARRAY if base is Kind.ARRAY and read.name == "T" else Kind.UNKNOWN


def _selection(ref: Ref, value: Item | Part | Element) -> Kind:
    base = ref.at(value.base)
    if isinstance(value, Part) and value.index is None:
        return Kind.CONTAINER
    if inner := objects.unwrapped(ref):
        return kind(inner)
    outer = kind(base)
    if isinstance(value, Item) and getattr(value.index, "value", None) in ENCODED_TENSORS and _is_encoding(base):
        return Kind.TENSOR
    if outer in (Kind.TENSOR, Kind.ARRAY):
        return outer
    found = {_selected_from(ref, value, source) for source in sources.sources(base)}
    return found.pop() if len(found) == 1 else Kind.UNKNOWN


def _selected_from(ref: Ref, value: Item | Part | Element, source: Ref) -> Kind:
    holder = source.value
    index = value.index if isinstance(value, Part) else getattr(getattr(value, "index", None), "value", None)
    if isinstance(value, Item) and isinstance(value.index.node, cst.Slice):
        return held if (held := kind(source)) in (Kind.CONTAINER, Kind.STRING) else Kind.UNKNOWN
    if isinstance(holder, Attr):
        return Kind.NUMBER if holder.name == "shape" else Kind.UNKNOWN
    if isinstance(holder, Call):
        if holder.name in _MODULE_MEMBERS and holder.receiver:
            return _MODULE_MEMBERS[holder.name]
        if callee_name(holder) == "range" or (holder.name == "size" and not holder.arguments):
            return Kind.NUMBER
        layer = layers.called_layer(source)
        if layer and layer.returns_several:
            return Kind.CONTAINER if layer.name == "torch.nn.LSTM" and index == 1 else Kind.TENSOR
        if _is_several(source):
            return Kind.TENSOR
    if isinstance(holder, Element) and isinstance(call := holder.base, Call):
        if call.name.startswith("named_") and index == 1:
            return _MODULE_MEMBERS.get(call.name.removeprefix("named_"), Kind.UNKNOWN)
        if callee_name(call) == "enumerate" and index == 0:
            return Kind.NUMBER
    if isinstance(holder, Part) and (layer := layers.called_layer(source.at(holder.base))) and layer.returns_several:
        return Kind.TENSOR
    return Kind.TENSOR if _is_collated_tensor(ref) else Kind.UNKNOWN


def _is_collated_tensor(ref: Ref) -> bool:
    """The default collation makes tensors, and lists and dicts of them. Only the tensors have torch's methods."""
    loader = batch_loader(ref)
    makers = objects.objects(loader) if loader else ()
    is_default = [isinstance(each.value, Call) and "collate_fn" not in each.value.keywords for each in makers]
    return bool(makers) and all(is_default) and evidence.has_torch_method(ref)


def _is_several(ref: Ref) -> bool:
    rows = [(source.value, operation(source)) for source in sources.local_sources(ref)]
    return bool(rows) and all(
        row and row.result is not Result.PYTHON and isinstance(call, Call) and returns_several(call, row)
        for call, row in rows
    )


def _annotated_kind(param: Param) -> Kind | None:
    return _class_kind(param.annotation) if param.annotation else None


def _class_kind(value: Value) -> Kind | None:
    target = resolve(value)
    made = classes.instance_kind(target) if isinstance(target, Class) else kind_made_by(qualified_name(value))
    return None if made is Kind.UNKNOWN else made


def _type_tests(read: Read) -> Iterable[tuple[Kind | None, bool]]:
    """The classes that conditions around a read have tested it for, and the outcomes."""
    for test, outcome in constants.conditions(read) if read.statement.guards or read.block else ():
        if _tests(test, read) and isinstance(test, Call):
            tested = test.argument(1)
            options = tested.items if isinstance(tested, Collection) else [tested] if tested else []
            found = {_class_kind(option) for option in options} or {Kind.TENSOR}
            yield from [(each, outcome) for each in found] if not outcome or len(found) == 1 else [(None, True)]


def _tested_kind(read: Read) -> Kind | None:
    return next((tested or Kind.UNKNOWN for tested, outcome in _type_tests(read) if outcome), None)


def is_shown_no_module(read: Read) -> bool:
    """It stands in the `else` of `isinstance(net, nn.Module)`, which the Modules that it may be never reach."""
    if not (read.statement.guards and read.function.mentions("Module")):
        return False
    tests = (test for test, outcome in constants.conditions(read) if not outcome and callee_name(test) == "isinstance")
    return any(
        _tests(test, read) and any(qualified_name(each) == "torch.nn.Module" for each in test.walk()) for test in tests
    )


def _tests(test: Value, read: Read) -> bool:
    subject = test.argument(0) if isinstance(test, Call) and test.name in ("isinstance", "is_tensor") else None
    is_same = isinstance(subject, Read) and subject.path == read.path and subject.definitions == read.definitions
    return is_same and bool(read.path)


def _excluded_kinds(read: Read) -> set[Kind | None]:
    return {tested for tested, outcome in _type_tests(read) if not outcome and tested is not Kind.OTHER}
