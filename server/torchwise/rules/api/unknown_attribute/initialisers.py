"""`model.apply(initialise)`, where the function picks layers by a part of their class's name."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Name, Op, Value
from torchwise.flow.resolve import classes, constants, objects, sources
from torchwise.flow.resolve.names import resolve
from torchwise.flow.tensors import purity
from torchwise.flow.tensors.python_types import members, proof, targets
from torchwise.rules.rule import Finding, Related, quote
from torchwise.spec.tables.operations import LAYERS

_USED = ("weight", "bias")


def matched_by_name(method: Attr) -> Iterator[Finding]:
    call = method.parent
    visitor = resolve(call.args[0]) if isinstance(call, Call) and call.func is method and call.args else None
    if not (isinstance(call, Call) and isinstance(visitor, Function) and visitor.mentions("__name__")):
        return
    models = objects.classes_of(method.base)
    if len(models) != 1 or not targets.inherits(models[0], "apply") or not proof.is_proven(call.args[0]):
        return
    for read, part in _reads_by_name(visitor):
        for cls in (each for each in _held_classes(models[0]) if part in each.name):
            if members.never_sets(cls, read.name) and proof.must_run_as_written(Ref(call)):
                message = (
                    f"{quote(call.args[0])} takes `{cls.name}` for a layer by its name, and it has no `{read.name}`"
                )
                yield Finding(call, message, [Related(read, "It fails here"), Related(cls, "Its name matches", False)])
                return


def _reads_by_name(visitor: Function) -> Iterator[tuple[Attr, str]]:
    """Each attribute of the visited Module that is read under one test of its name, and under nothing else."""
    for read in (each for name in _USED for each in visitor.body.attributes_named(name)):
        tests = list(constants.conditions(read))
        is_visited = [each.value for each in sources.local_sources(read.base)] == visitor.body.params[:1]
        if (
            is_visited
            and len(tests) == 1
            and tests[0][1]
            and not purity.is_tried(read)
            and (part := _sought(tests[0][0]))
        ):
            yield read, part


def _sought(test: Value) -> str | None:
    """The text in `name.find("Conv") != -1` or `"Conv" in name`."""
    if not (isinstance(test, Op) and len(test.operands) == 2):
        return None
    left, right = test.operands
    if test.operator == "in":
        part, name = left, right
    elif isinstance(left, Call) and left.name == "find" and left.receiver and len(left.args) == 1:
        if (test.operator, getattr(right, "value", None)) not in (("!=", -1), (">", -1), (">=", 0)):
            return None
        part, name = left.args[0], left.receiver
    else:
        return None
    is_name = all(getattr(each.value, "name", "") == "__name__" for each in sources.local_sources(name))
    return part.value if is_name and isinstance(part, Const) and isinstance(part.value, str) else None


def _held_classes(model: Class) -> list[Class]:
    """The model's class, and the project's Modules that constructors always make on the way."""
    found = [model]
    for cls in found:
        constructor = classes.method(classes.lineage(cls), "__init__")
        for call in constructor.body.calls if constructor else ():
            made = resolve(call.func) if isinstance(call.func, Name | Attr) and not call.guards() else None
            if isinstance(made, Class) and made not in found and targets.base_of(made) in LAYERS:
                found.append(made)
    return found
