"""Methods that torch or Python calls by name, and that are misspelt or indented wrongly."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import current
from torchwise.flow.resolve import attributes, classes
from torchwise.flow.tensors.python_types import proof, targets
from torchwise.rules.rule import Finding, Related
from torchwise.spec.pytorch import python_types as table

_NEEDED = {
    table.MODULE: ("__init__", "forward"),
    table.DATASET: ("__init__", "__getitem__", "__len__"),
    table.ITERABLE_DATASET: ("__init__", "__iter__"),
}


def misplaced(cls: Class) -> Iterator[Finding]:
    for name in _NEEDED.get(targets.base_of(cls) or "", ()):
        if (found := stand_in(cls, name)) and found.module is cls.module:
            related = [Related(cls, "The class", is_witness=False)]
            if found.owner:
                fix = unsafe("respell", f"Write `{name}`", expressions.replace(found.place, name))
                yield Finding(found, f"`{found.name}` is never called: `{cls.name}` has no `{name}`", related, [fix])
            else:
                where = f"inside `{found.parent.name}`" if found.parent and found.parent.owner else "outside the class"
                yield Finding(found, f"`{name}` is indented {where}, so `{cls.name}` has none", related)


def stand_in(cls: Class, name: str) -> Function | None:
    """What was meant to be the class's method of this name, if it has none."""
    if not targets.inherits(cls, name) or (name == "forward" and not targets.inherits(cls, "__call__")):
        return None
    misspelt = (each for each in cls.methods if _resembles(each, name) and not _is_used(each))
    found = next(misspelt, None) or _nested(cls, name) or _dedented(cls, name)
    if found is None or attributes.assignments(classes.lineage(cls), name) or proof.is_supplied(name, [cls.module]):
        return None
    heirs = classes.subclasses(cls) if name != "__init__" else ()
    return None if any(not targets.inherits(each, name) for each in heirs) else found


def _resembles(method: Function, name: str) -> bool:
    written, wanted = (each.replace("_", "").lower() for each in (method.name, name))
    if name == "forward":  # `_forward` and `forward_` are helpers
        return "_" not in method.name and (written == wanted or _is_one_slip(written, wanted)) and written != "forwards"
    is_marked = method.name.startswith("_") and (method.name.endswith("_") or method.name.startswith("__"))
    if name == "__init__" and not method.mentions("__init__") and not method.mentions("super"):
        return is_marked and method.name.endswith("_") and written == wanted
    return (is_marked or name == "__init__") and (written == wanted or _is_one_slip(written, wanted))


def _is_one_slip(written: str, wanted: str) -> bool:
    """One letter is missing, added or wrong, or two are swapped."""
    ours, theirs = ({text, *(text[:at] + text[at + 1 :] for at in range(len(text)))} for text in (written, wanted))
    return not ours.isdisjoint(theirs) and not written[-1:].isdigit()


def _is_used(method: Function) -> bool:
    program = current().program
    others = (program.module(each) for each in program.files_mentioning(method.name))
    modules = dict.fromkeys([method.module, *filter(None, others)])
    functions = (inner for module in modules for root in module.mentioning(method.name) for inner in root.with_nested())
    reads = (read for each in functions for read in each.body.reads_of(method.name) if each.name != method.name)
    return bool(method.body.decorators) or next(reads, None) is not None


def _nested(cls: Class, name: str) -> Function | None:
    for method in attributes.methods_mentioning([cls], name):
        for inner in method.with_nested():
            if inner.parent is method and inner.name == name and _takes_self(inner) and not method.body.reads_of(name):
                return inner
    return None


def _dedented(cls: Class, name: str) -> Function | None:
    """The function that directly follows the class."""
    if not any(each.name == name and not each.owner for each in cls.module.mentioning(name)):
        return None
    defined = [each.target for each in cls.module.code.body.defined]
    following = defined[defined.index(cls) + 1 :][:1] if cls in defined else []
    function = next((each for each in following if isinstance(each, Function) and each.name == name), None)
    return function if function and _takes_self(function) and not function.body.decorators else None


def _takes_self(function: Function) -> bool:
    return [each.name for each in function.body.params[:1]] == ["self"]
