"""Which of the libraries' declared classes an object has, and which of their methods a call names."""

from __future__ import annotations

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, as_ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, Name, Param, Value
from torchwise.flow.resolve import calls, classes, constants, objects, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name
from torchwise.spec.frameworks import MEMBERS, USUAL_NAMES, class_made_by


@fact(on_cycle="")
def library_class(ref: Ref) -> str:
    """The one declared class that its sources have, or "". A source that we cannot see does not count against it."""
    found = {_class_of(each) for each in _makers(ref)} - {None}
    if not found:
        return _by_usual_name(ref.value)
    return (found.pop() or "") if len(found) == 1 else ""


def api_name(subject: Value | Ref) -> str:
    """Like `callee_name`, but also for a method of a declared class that the project does not override."""
    ref = as_ref(subject)
    call = ref.value
    if not isinstance(call, Call):
        return ""
    return callee_name(call) or member_name(ref.at(call.func))


def member_name(ref: Ref) -> str:
    read = ref.value
    if (name := qualified_name(read)) or not isinstance(read, Attr):
        return name
    holder = ref.at(read.base)
    owner = library_class(holder)
    is_own = owner and any(classes.method(classes.lineage(cls), read.name) for cls in objects.classes_of(holder))
    return f"{owner}.{read.name}" if owner and not is_own else ""


def declared_base(cls: Class) -> str:
    return next(filter(None, map(class_made_by, classes.library_bases(cls))), "")


def settings(instance: Ref, keyword: str) -> list[Ref]:
    """What the calls that may have made an object pass for a keyword."""
    makers = (each for each in objects.objects(instance) if isinstance(each.value, Call))
    return [given for made in makers if (given := calls.option(made, None, keyword))]


def is_on(call: Ref, keyword: str, *, by_default: bool = False) -> bool | None:
    """Whether a call's keyword is true. None if we cannot tell."""
    assert isinstance(call.value, Call)
    if given := call.value.keywords.get(keyword):
        return _truth(call.at(given))
    return None if "**" in call.value.keywords else by_default


def _truth(ref: Ref) -> bool | None:
    made = sources.local_sources(ref)
    is_object = bool(made) and all(callee_name(each).rpartition(".")[2][:1].isupper() for each in made)
    return is_object or constants.truth(ref)


@fact(on_cycle=())
def _makers(ref: Ref) -> list[Ref]:
    """Like `objects.objects`, but a wrapper that has a declared class stands for itself."""
    found: list[Ref] = []
    for source in sources.sources(ref):
        inner = None if class_made_by(callee_name(source)) else objects.unwrapped(source)
        value = source.value
        is_unwrapping = isinstance(value, Attr) or (isinstance(value, Call) and value.name.startswith("unwrap"))
        found += (objects.objects(inner) if is_unwrapping else _makers(inner)) if inner else [source]
    return found


def _class_of(source: Ref) -> str | None:
    """None if it may be anything."""
    value = source.value
    if cls := objects.class_of(source):
        return declared_base(cls)
    if isinstance(value, Call):
        name = callee_name(value) or (api_name(source) if value.name == "clone" else "")
        return class_made_by(name) or ("" if "." in name else None)
    if isinstance(value, Attr):
        return _member_of(source.at(value.base), value.name)
    if isinstance(value, Param):
        owner = value.function.owner
        annotated = class_made_by(qualified_name(value.annotation)) if value.annotation else None
        return annotated or (MEMBERS.get(f"{declared_base(owner)}.{value.name}") if owner else None)
    return None if not isinstance(value, Const) or value.value is None else ""


def _member_of(holder: Ref, name: str) -> str | None:
    is_declared = any(each.endswith(f".{name}") for each in MEMBERS)
    return MEMBERS.get(f"{library_class(holder)}.{name}") if is_declared else None


def _by_usual_name(value: Value) -> str:
    found = USUAL_NAMES.get(value.name, "") if isinstance(value, Name | Attr) else ""
    return found if found and is_mentioned(found.rpartition(".")[2]) else ""
