"""Which object an expression is: a Module, an optimizer, an instance. For tensors use `sources`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Frame, Ref, as_ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Item, Name, Param, Part, Value
from torchwise.flow.resolve import installed, sources
from torchwise.flow.resolve.classes import lineage, method
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.names import MODULE_WRAPPERS, PREPARING_METHODS, RETURN_THEIR_MODULE

_RETURN_THEIR_ARGUMENT = MODULE_WRAPPERS | {
    "torch.nn.SyncBatchNorm.convert_sync_batchnorm",
    "apex.parallel.convert_syncbn_model",
}


@fact(on_cycle=())
def objects(ref: Ref) -> Sequence[Ref]:
    """The sources of a value, seen through `.to()`, `.eval()`, DataParallel, `prepare()` and the like. Never None."""
    found: dict[Ref, None] = {}
    for source in sources.sources(ref):
        if inner := unwrapped(source):
            found.update(dict.fromkeys(objects(inner)))
        elif not (isinstance(source.value, Const) and source.value.value is None):
            found[source] = None
    return list(found)


@fact(on_cycle=())
def prototypes(ref: Ref) -> Sequence[Ref]:
    """Like `objects`, but a copy stands for its original, which has the same class and layers."""
    found: list[Ref] = []
    for each in objects(ref):
        is_copy = callee_name(each) in ("copy.deepcopy", "copy.copy") and isinstance(each.value, Call)
        original = each.value.argument(0) if is_copy and isinstance(each.value, Call) else None
        found += prototypes(each.at(original)) if original else (each,)
    return list(dict.fromkeys(found))


def unwrapped(source: Ref) -> Ref | None:
    """The object that a source hands on: `net` for `net.to(d)`, `DataParallel(net)` or `wrapper.module`."""
    value = source.value
    inner: Value | None = None
    if isinstance(value, Attr) and value.name in ("module", "_orig_mod") and not is_self(value.base):
        inner = value.base
    elif isinstance(value, Part) and isinstance(value.base, Call) and _prepares(value.base):
        inner = value.base.argument(value.index) if value.index is not None and value.index >= 0 else None
    elif isinstance(value, Call):
        if value.name in RETURN_THEIR_MODULE and not (callee_name(value) or is_own_routine(value)):
            inner = value.receiver
        elif callee_name(value) in _RETURN_THEIR_ARGUMENT or (_prepares(value) and len(value.args) == 1):
            inner = value.argument(0, "module")
    return source.at(inner) if inner else None


def is_own_routine(call: Call) -> bool:
    """`net.train(x, y)` and `net.eval(x)` take more than a Module's methods of these names do."""
    return call.name in ("train", "eval") and len(call.arguments) > (call.name == "train")


@fact(on_cycle=None)
def class_of(source: Ref) -> Class | None:
    """The class, the project's or installed, that one of `objects` is an instance of. For `self`, maybe a base."""
    value = source.value
    if isinstance(value, Param):
        if value.is_receiver:
            return value.function.owner
        annotated = resolve(value.annotation) if value.annotation else None
        return annotated if isinstance(annotated, Class) else None
    if not isinstance(value, Call) or (isinstance(value.func, Attr) and resolve(value.func) is None):
        return None
    target = resolve(value.func)
    if isinstance(target, str):
        target = installed.definition(target, value.function.module)
    elif target is None and isinstance(value.func, Name | Item):
        found = {_class_object(each) for each in sources.local_sources(source.at(value.func))}
        target = found.pop() if len(found) == 1 else None
    return target if isinstance(target, Class) else None


def classes_of(subject: Value | Ref) -> list[Class]:
    return list(dict.fromkeys(cls for each in prototypes(subject) if (cls := class_of(each))))


def is_foreign_instance(ref: Ref) -> bool:
    """A class of another library than torch makes it, so it is no Tensor, whatever its methods are called."""
    names = [callee_name(each).split(".") for each in sources.local_sources(ref)]
    return bool(names) and all(
        parts[0] != "torch" and parts[-1][:1].isupper() and not parts[-1].endswith(("Tensor", "Variable", "Parameter"))
        for parts in names
    )


def is_self(value: Value) -> bool:
    """It reads the first parameter of the method that it is written in, or nested in."""
    if not isinstance(value, Name):
        return False
    function = value.function
    while function.parent and not function.body.bindings_of(value.name) and not function.owner:
        function = function.parent
    params = function.body.params[:1] if function.owner else []
    return any(param.name == value.name and param.is_receiver for param in params)


def is_own_method(value: Value) -> bool:
    """It is `self.name`, for a plain method of the class that it is written in."""
    owner = value.function.owner
    if not (owner and isinstance(value, Attr) and is_self(value.base)):
        return False
    function = method(lineage(owner), value.name)
    return function is not None and not (function.mentions("property") or function.mentions("cached_property"))


def may_be_same(first: Value | Ref, second: Value | Ref) -> bool:
    """Whether two expressions can be one object. Two unknown values with different origins count as different."""
    return any(_is_same(ours, theirs) for ours in objects(first) for theirs in objects(second))


def is_part_of(part: Value | Ref, whole: Value | Ref) -> bool:
    """`model.encoder.fc` is part of `model`, and a value is part of itself."""
    pending = [as_ref(part)]
    for ref in pending:
        if may_be_same(ref, whole):
            return True
        for each in sources.trail(ref, into_callers=False):
            if isinstance(each.value, Attr | Item) and (holder := each.at(each.value.base)) not in pending:
                pending.append(holder)
    return False


def _is_same(first: Ref, second: Ref) -> bool:
    ours, theirs = first.value, second.value
    if _is_receiver(ours) or _is_receiver(theirs):
        classes = class_of(first), class_of(second)
        return bool(
            classes[0] and classes[1] and (classes[0] in lineage(classes[1]) or classes[1] in lineage(classes[0]))
        )
    if isinstance(ours, Attr | Item) and isinstance(theirs, Attr | Item):
        return _selector(ours) == _selector(theirs) and may_be_same(first.at(ours.base), second.at(theirs.base))
    if isinstance(ours, Name) and isinstance(theirs, Name):
        return ours.name == theirs.name and ours.function.module is theirs.function.module
    return ours is theirs and _may_coincide(first.frame, second.frame)


def _selector(read: Attr | Item) -> Hashable:
    return read.name if isinstance(read, Attr) else (read.index.value if isinstance(read.index, Const) else None,)


def _may_coincide(first: Frame | None, second: Frame | None) -> bool:
    while first and second and first.call and second.call:
        if first.call is not second.call:
            return False
        first, second = first.caller, second.caller
    return True


def _is_receiver(value: Value) -> bool:
    return isinstance(value, Param) and value.is_receiver


def _class_object(source: Ref) -> Class | None:
    value = source.value
    if isinstance(value, Param) and value.is_receiver and value.function.is_decorated("classmethod"):
        return value.function.owner
    target = resolve(value)
    found = installed.definition(target, value.function.module) if isinstance(target, str) else target
    return found if isinstance(found, Class) else None


def _prepares(call: Call) -> bool:
    if call.name == "initialize":
        return callee_name(call) == "apex.amp.initialize"
    return call.name in PREPARING_METHODS and call.receiver is not None and not is_self(call.receiver)
