"""Which attributes a value has."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.values import Attr, Call, Const, Name, Store
from torchwise.flow.resolve import attributes, classes, objects
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.python_types import proof, targets
from torchwise.flow.tensors.python_types.typed import Typed
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import missing_parts
from torchwise.spec.tables.signatures import former_members, members

_ONLY_LOOK = frozenset({"super", "type", "len", "print", "isinstance", "hasattr", "getattr", "next", "str", "repr"})


def lacks(owner: Typed, name: str) -> bool:
    """In every release of torch. Of other types than torch's, only names of a tensor or a Module are judged."""
    if owner.name == table.INSTANCE and owner.cls:
        return instance_lacks(owner.cls, name)
    if owner.name in table.BUILTINS and not is_literal_none(owner):
        return not hasattr(table.BUILTINS[owner.name], name) and _is_torch_name(name)
    if owner.name in (table.ARRAY, table.ARRAY_ITEM, table.IMAGE):
        own = table.IMAGE_MEMBERS if owner.name == table.IMAGE else members(table.ARRAY)
        return name not in own and _is_torch_name(name)
    if owner.name == table.NAMED:
        return name in table.NOT_OF_NAMED
    if owner.name in (table.FRAME, table.SERIES):
        return name in table.NOT_OF_FRAMES and (owner.name, name) != (table.SERIES, "view")
    if not (name in missing_parts(owner.name) or library_lacks(owner.name, name)) or _names_its_members(owner):
        return False
    return not proof.is_supplied(name, near=[owner.name.rpartition(".")[2]])


def library_lacks(owner: str, name: str) -> bool:
    known = members(owner)
    if not known or name in known or "__getattr__" in known or table.ADDED_MEMBERS.fullmatch(name):
        return False
    return name not in former_members(owner)


def instance_lacks(cls: Class, name: str) -> bool:
    """For a subclass of one of torch's classes, all of whose own code we see."""
    if not never_sets(cls, name) or proof.is_filled_from_outside(cls):
        return False
    return not proof.is_supplied(name, near=[each.name for each in classes.lineage(cls)])


def never_sets(cls: Class, name: str) -> bool:
    """Only code outside the class could give its instances this attribute."""
    base = targets.base_of(cls)
    is_missing = library_lacks(base, name) if base else name in members(table.MODULE) and forgets_module(cls)
    if not is_missing or not targets.inherits(cls, name):
        return False
    if attributes.assignments(classes.lineage(cls), name) or any(
        name in _stored(each) for each in _mentioning(cls, name)
    ):
        return False
    return base not in (table.SEQUENTIAL, *table.HOLDERS) and _is_closed(cls)


def forgets_module(cls: Class) -> bool:
    """It has a `forward`, and no base class."""
    return targets.base_of(cls) == "" and not targets.inherits(cls, "forward")


def is_read_too_early(read: Attr, cls: Class) -> bool:
    """A constructor reads what only it assigns, further down."""
    name, function = read.name, read.function
    if function.name != "__init__" or function.owner is not cls or any(read.definitions) or read.loops():
        return False
    stores = [each for each in function.body.stores if getattr(each.target, "name", "") == name]
    if not stores or stores[0].order < read.order or not library_lacks(targets.base_of(cls) or "", name):
        return False
    others = [each for each in _mentioning(cls, name) if each is not function and name in _stored(each)]
    is_own = not others and targets.inherits(cls, name) and not classes.subclasses(cls)
    return is_own and _is_closed(cls) and not proof.is_supplied(name, near=[cls.name])


def has_protocol(owner: Typed, method: str) -> bool:
    """For a Module or a dataset. It may have the special method, unless we see all of its class."""
    base = targets.base_of(owner.cls) if owner.cls else owner.name
    return not base or method in members(base) or bool(owner.cls and not targets.inherits(owner.cls, method))


def is_literal_none(typed: Typed) -> bool:
    """Such a None usually stands in for what comes later, unlike that of a call which returns nothing."""
    return typed.name == table.NONE and isinstance(typed.origin.value, Const)


def heir_may_supply(cls: Class, name: str) -> bool:
    """`self` may be an instance of a subclass."""
    return not all(instance_lacks(each, name) for each in classes.subclasses(cls))


def names_of(owner: Typed | Class) -> set[str]:
    """What a misspelt name may have been meant for."""
    cls = owner if isinstance(owner, Class) else owner.cls
    if cls is None:
        return set(members(owner.name))
    lineage = classes.lineage(cls)
    methods = [method for each in lineage for method in each.methods]
    own = {name for method in methods for name in (method.name, *_stored(method))}
    return own | members(targets.base_of(cls) or "")


def _is_torch_name(name: str) -> bool:
    return not name.startswith("_") and (name in members(table.TENSOR) or name in members(table.MODULE))


def _names_its_members(owner: Typed) -> bool:
    """A container's layers are attributes, under names that may be computed."""
    maker = owner.origin.value
    if owner.name == table.SEQUENTIAL and isinstance(maker, Call):
        is_listed = len(maker.args) > 1 and not maker.has_unpacking
        return not is_listed or bool(maker.function.module.mentioning("add_module"))
    return owner.name in table.HOLDERS and not owner.name.endswith("List")


def _mentioning(cls: Class, word: str) -> Iterator[Function]:
    return attributes.methods_mentioning(classes.lineage(cls), word)


def _stored(method: Function) -> set[str]:
    targets_ = (store.target for inner in method.with_nested() for store in inner.body.stores)
    return {each.name for each in targets_ if isinstance(each, Attr)}


def _is_closed(cls: Class) -> bool:
    """It computes no attribute, and its constructors hand the instance to nobody."""
    lineage = classes.lineage(cls)
    if not all(targets.inherits(cls, each) for each in ("__getattr__", "__getattribute__", "__setstate__")):
        return False
    methods = [method for each in lineage for method in each.methods]
    if any(each.body.is_broken for each in methods) or proof.sets_any_attribute(cls) or not proof.is_settled(cls):
        return False
    return not any(_hands_itself_on(each) for each in methods if each.name != "forward")


def _hands_itself_on(method: Function) -> bool:
    if method.name == "__init__" and method.body.decorators:
        return True
    for read in method.body.reads_of(method.body.params[0].name) if method.body.params else ():
        taker = read.parent
        if isinstance(read, Name) and objects.is_self(read) and isinstance(taker, Call | Store):
            is_called = isinstance(taker, Call) and (taker.func is read or callee_name(taker) in _ONLY_LOOK)
            is_base = isinstance(taker, Call) and taker.name == "__init__"
            if not (is_called or is_base):
                return True
    return False
