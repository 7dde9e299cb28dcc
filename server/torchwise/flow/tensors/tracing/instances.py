"""Instances of the project's classes: constructing them, their attributes, and calling them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.values import Value
from torchwise.flow.resolve import classes
from torchwise.flow.tensors.tracing import calling, expressions, modules, supposing
from torchwise.flow.tensors.tracing.machine import BEFORE_ALL, Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Bound,
    Closure,
    Instance,
    Key,
    Method,
    Mutable,
    Scope,
    Super,
    Table,
)
from torchwise.spec.shapes.abstract import Unknown

_MISSING: Any = object()


def construct(m: Machine, cls: Class, given: Arguments, site: Value) -> Any:
    if classes.method(classes.lineage(cls), "__new__"):
        return calling.unseen(m, "", given, site)
    instance = blank(m, cls, site)
    if m.supposing:
        supposing.adopt(m.supposing, instance)
    initialise(m, instance, given, site)
    return instance


def blank(m: Machine, cls: Class, site: Value | None) -> Instance:
    bases = [each for each in classes.library_bases(cls) if not each.startswith(("abc.", "typing.Generic", "object"))]
    instance = Instance(m.now, cls, bases[0] if bases else "", site)
    instance.is_module = classes.is_module_class(cls)
    return instance


def attribute(m: Machine, instance: Instance, name: str, site: Value) -> Any:
    lineage = classes.lineage(instance.cls) if instance.cls else ()
    if supposing.has_unseen_past(instance) and not classes.method(lineage, name):
        supposing.settle(m, instance, name)
    held = m.get(instance, name, _MISSING)
    if held is not _MISSING:
        return Unknown() if name in instance.optional and classes.class_attribute(lineage, name) else held
    if instance.cls and classes.class_attribute(lineage, name):
        is_open = Key.OPEN in m.state(instance) or instance.is_supposed  # a subclass may set another value
        if not is_open or classes.method(lineage, name):
            return class_attribute(m, instance.cls, lineage, name, instance, site)
    if name == "__class__" and instance.cls and not instance.is_supposed:
        return instance.cls
    if name in ("module", "_orig_mod") and m.get(instance, modules.WRAPPED):
        return instance
    return Method(instance, name) if name in modules.METHODS else instance.unseen.member(name, f".{name}")


def class_attribute(
    m: Machine, cls: Class, lineage: Sequence[Class], name: str, instance: Instance | None, site: Value
) -> Any:
    if (function := classes.method(lineage, name)) is not None:
        return _bound(m, function, cls, instance, site)
    for each in lineage:
        if (held := m.get(class_state(m, each), name, _MISSING)) is not _MISSING:
            return held
        if found := classes.class_attribute([each], name):
            return _class_variable(m, each, name) if len(found) == 1 and not found[0].block else Unknown()
    return cls.name if name == "__name__" else Unknown()


def class_state(m: Machine, cls: Class) -> Mutable:
    if cls not in m.memory:
        m.memory[cls] = Table((BEFORE_ALL, 0), {})
    state: Mutable = m.memory[cls]
    return state


def inherited(m: Machine, start: Super, name: str, site: Value) -> Any:
    instance = start.receiver
    lineage = list(classes.lineage(instance.cls)) if instance.cls else []
    if instance.cls is None or start.after not in lineage:
        return Unknown()
    function = classes.method(lineage[lineage.index(start.after) + 1 :], name)
    return _bound(m, function, instance.cls, instance, site) if function else Method(instance, name)


def set_attribute(m: Machine, instance: Instance, name: str, value: Any) -> None:
    if supposing.has_unseen_past(instance):
        supposing.settle(m, instance, name)
    if instance.cls and classes.method(classes.lineage(instance.cls), "__setattr__"):
        value = Unknown()
    modules.note_assignment(m, instance, name, value)
    m.put(instance, name, value)


def call(m: Machine, scope: Scope, instance: Instance, given: Arguments, site: Value) -> Any:
    lineage = classes.lineage(instance.cls) if instance.cls else ()
    function = classes.method(lineage, "__call__") or (instance.is_module and classes.method(lineage, "forward"))
    if "forward" in m.state(instance) or m.get(instance, modules.HOOKED):
        m.lose(instance)
        return Unknown()
    if function:
        result = calling.enter(m, Closure(function), given.after(instance), site)
    else:
        result = modules.forward(m, scope, instance, given, site)
    instance.example = instance.example or (given.get(0), result)
    return result


def _bound(m: Machine, function: Function, cls: Class, instance: Instance | None, site: Value) -> Any:
    closure = Closure(function)
    if function.is_decorated("classmethod"):
        return Bound(closure, (cls,))
    if instance is None or function.is_decorated("staticmethod"):
        return closure
    if function.is_decorated("property") or function.is_decorated("cached_property"):
        return calling.enter(m, closure, Arguments([instance]), site)
    return Bound(closure, (instance,))


def _class_variable(m: Machine, cls: Class, name: str) -> Any:
    value = classes.class_attribute([cls], name)[0].value
    state = class_state(m, cls)
    with m.apart(BEFORE_ALL):
        m.put(state, name, Unknown())  # in case it refers to itself
        m.put(state, name, expressions.evaluate(m, Scope(cls.scope), value))
    return m.get(state, name)


def initialise(m: Machine, instance: Instance, given: Arguments, site: Value | None) -> None:
    assert instance.cls is not None
    lineage = classes.lineage(instance.cls)
    if constructor := classes.method(lineage, "__init__"):
        calling.enter(m, Closure(constructor), given.after(instance), site)
    elif instance.cls.scope.is_decorated("dataclass") or instance.base == "typing.NamedTuple":
        names = list(dict.fromkeys(classes.fields(instance.cls)))
        unknown = {} if given.is_exact else {name: Unknown(name) for name in names}
        for name, held in (unknown | dict(zip(names, given.args, strict=False)) | given.kwargs).items():
            m.put(instance, name, held)
        if finish := classes.method(lineage, "__post_init__"):
            calling.enter(m, Closure(finish), Arguments([instance]), site)
    elif site:
        modules.initialise(m, instance, given, site)
