"""The one thing that a call is certain to run, and what that takes."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Item, Name, Value
from torchwise.flow.resolve import calls, classes, kinds, layers, objects
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve
from torchwise.flow.tensors.python_types import inference
from torchwise.flow.tensors.python_types.typed import Typed, Types, agreed
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import CLASSIFIER, COMPOSE, SIGNATURES, TRANSFORMS, missing_parts
from torchwise.spec.tables.operations import LAYERS
from torchwise.spec.tables.signatures import Parameter, members, parse, signatures
from torchwise.spec.tables.signatures import Signature as Signature

_HARMLESS_BASES = ("object", "abc.ABC", "typing.Generic")
_HARMLESS_DECORATORS = ("torch.no_grad", "torch.inference_mode", "torch.enable_grad")


class Role(enum.Enum):
    FUNCTION = enum.auto()
    METHOD = enum.auto()
    CONSTRUCTOR = enum.auto()
    FORWARD = enum.auto()


class Target(NamedTuple):
    role: Role
    #: Its row in the table of signatures, unless it is the project's `function`.
    name: str
    function: Function | None = None
    #: The project's class that is constructed, or whose method runs.
    cls: Class | None = None
    #: The object that is called.
    instances: tuple[Typed, ...] = ()

    @property
    def signatures(self) -> Sequence[Signature]:
        if self.function:
            return [_written(self.function, is_bound=self.role is not Role.FUNCTION)]
        return library_signatures(self.name)


def library_signatures(name: str) -> Sequence[Signature]:
    declared = SIGNATURES.get(name) or table.SIGNATURES.get(name)
    return [parse(declared)] if declared else signatures(name)


@fact(on_cycle=None)
def target(ref: Ref) -> Target | None:
    call = ref.value
    assert isinstance(call, Call)
    func = call.func
    static = resolve(func) if isinstance(func, Name | Attr) else None
    if isinstance(static, Function):
        return Target(Role.FUNCTION, "", static) if static.owner is None and _is_plain(static) else None
    if static is not None:
        return _constructor(static) if isinstance(static, Class) else _library(callee_name(call))
    if isinstance(func, Attr):
        if objects.is_self(func.base):
            if func.function.owner and objects.is_own_method(func):
                return method_of(func.function.owner, func.name, Role.METHOD)
        elif func.name == "__init__":
            return _base_constructor(call)
        elif func.name != "forward" and (owner := inference.type_of(ref.at(func.base))):
            return _method(owner, func.name)
    return of_instance(called(ref))


@fact(on_cycle=None)
def called(ref: Ref) -> Types:
    """The object that a call runs, seen through wrappers, and through the callers of its function."""
    return agreed(map(inference.types, layers.called_objects(ref))) or None


def of_instance(found: Types) -> Target | None:
    """What calling such an object runs."""
    if not found:
        return None
    cls, name = found[0].cls, found[0].name
    if name == table.CLASS:
        named = {qualified_name(each.origin) for each in found}
        return _constructor(cls) if cls else _library(named.pop()) if len(named) == 1 else None
    if missing_parts(name):
        return Target(Role.FORWARD, CLASSIFIER, instances=found)
    if cls is None:
        is_known = name in LAYERS or name in TRANSFORMS or name == COMPOSE
        return Target(Role.FORWARD, f"{name}.forward", instances=found) if is_known else None
    runner = method_of(cls, "forward", Role.FORWARD) if base_of(cls) in LAYERS and inherits(cls, "__call__") else None
    return runner and runner._replace(instances=found)


def method_of(cls: Class, name: str, role: Role) -> Target | None:
    base, lineage = base_of(cls), classes.lineage(cls)
    if base is None:
        return None
    if inherits(cls, name):
        row = base if name == "__init__" else f"{base if name == 'forward' else table.MODULE}.{name}"
        return Target(role, row, cls=cls) if name == "__init__" or base in LAYERS else Target(role, "", cls=cls)
    function = classes.method(lineage, name)
    is_single = len(classes.class_attribute(lineage, name)) == 1
    return Target(role, "", function, cls) if function and is_single and _is_plain(function) else None


def inherits(cls: Class, name: str) -> bool:
    """None of the project's classes gives it this attribute."""
    return not classes.class_attribute(classes.lineage(cls), name)


@remembered(on_cycle=None, in_any_run=True)
def base_of(cls: Class) -> str | None:
    """The class of torch that its one line of bases ends in, or "" for none. None if anything else has a say in it."""
    body, node = cls.scope.body, cls.scope.node
    if body.is_broken or body.unparsed or body.decorators or not isinstance(node, cst.ClassDef) or node.keywords:
        return None
    written = (each.base if isinstance(each, Item) else each for each in body.bases)
    bases = [each for each in written if qualified_name(each) not in _HARMLESS_BASES]
    if len(bases) > 1 or "__new__" in body.final or "__init_subclass__" in body.final:
        return None
    if not bases:
        return ""
    parent, name = resolve(bases[0]), qualified_name(bases[0])
    return base_of(parent) if isinstance(parent, Class) else name if members(name) and name != table.ARRAY else None


def is_given_data(ref: Ref, constructor: Target) -> bool:
    """As in `nn.ReLU(x)`: a layer's class gets a tensor where it takes a flag or a dimension, or takes nothing."""
    call = ref.value
    assert isinstance(call, Call)
    first = call.argument(0)
    if first is None or constructor.name not in LAYERS or constructor.name == "torch.nn.Identity":
        return False
    names = constructor.signatures[0].names[:1] if constructor.signatures else ["?"]
    is_option = names in ([], ["inplace"], ["dim"], ["start_dim"]) and constructor.name != table.SEQUENTIAL
    if not is_option and LAYERS[constructor.name].is_loss:
        return False
    given = inference.type_of(ref.at(first)) if is_option or type(first) is Name else None
    if given:
        return given.name == table.TENSOR and (is_option or bool(layers.called_objects(given.origin)))
    return is_option and first.function.name == "forward" and (_is_rebound_by(call, first) or kinds.is_tensor(first))


def _is_rebound_by(call: Call, argument: Value) -> bool:
    return isinstance(argument, Name) and getattr(call.parent, "path", None) == argument.name


def _library(name: str) -> Target | None:
    home, _, short = name.rpartition(".")
    if not name.startswith("torch") or home in LAYERS:  # a method that is called through its class takes `self` too
        return None
    return Target(Role.CONSTRUCTOR if short[:1].isupper() else Role.FUNCTION, name)


def _constructor(cls: Class) -> Target | None:
    return method_of(cls, "__init__", Role.CONSTRUCTOR)


def _base_constructor(call: Call) -> Target | None:
    owner = call.function.owner
    base = base_of(owner) if owner and calls.is_super_call(call) else None
    if not (owner and base and isinstance(call.receiver, Call)):
        return None
    if (named := call.receiver.argument(0)) and getattr(named, "name", "") != owner.name:
        return None
    parents = classes.lineage(owner)[1:]
    found = method_of(parents[0], "__init__", Role.METHOD) if parents else Target(Role.METHOD, base)
    return found and found._replace(cls=owner)


def _method(owner: Typed, name: str) -> Target | None:
    if owner.name == table.TENSOR:
        return Target(Role.METHOD, f"Tensor.{name}")
    if owner.name == table.INSTANCE and owner.cls:
        return method_of(owner.cls, name, Role.METHOD)
    return Target(Role.METHOD, f"{table.MODULE}.{name}") if owner.name in LAYERS else None


def _is_plain(function: Function) -> bool:
    """It takes and gives what its text says."""
    names = (callee_name(each) or qualified_name(each) for each in function.body.decorators)
    return not function.body.is_broken and all(each in _HARMLESS_DECORATORS for each in names)


def _written(function: Function, *, is_bound: bool) -> Signature:
    params = function.body.params
    named = [(each.index, Parameter(each.name, each.default is not None)) for each in params if not each.star]
    return Signature(
        [each for index, each in named if index is not None][is_bound:],
        [each for index, each in named if index is None],
        next((Parameter(each.name) for each in params if each.star == "*"), None),
        any(each.star == "**" for each in params),
    )
