"""What `object.name` holds: the assignments that the object's methods make to it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Frame, Ref, fact, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Name, Step, Store, Value
from torchwise.flow.resolve import calls, classes, containers, objects, sources
from torchwise.flow.resolve.names import Package, callee_name, imported_definitions, resolve

REGISTERS = frozenset({"register_buffer", "register_parameter", "add_module", "register_module"})
_RECORDS = frozenset({"types.SimpleNamespace", "argparse.Namespace"})


def assigned(ref: Ref) -> Sequence[Ref]:
    """The upstream of an attribute that its own function has not certainly assigned."""
    read = ref.value
    assert isinstance(read, Attr)
    owner = resolve(read.base)
    if isinstance(owner, Package):
        return [Ref(each) for each in imported_definitions(read)] or (ref,)
    if isinstance(owner, Class):
        return [Ref(each) for each in classes.class_attribute(classes.lineage(owner), read.name)] or (ref,)
    is_assigned_here = any(read.definitions)
    if is_assigned_here and _keeps_own_assignment(read):
        return ()
    found: list[Ref] = []
    for instance in objects.prototypes(ref.at(read.base)):
        held = attribute_of((instance, read.name))
        if is_assigned_here or (read.function.name == "__init__" and objects.is_self(read.base)):
            # This function's own assignments are among the read's definitions already, or are still to come.
            others = [each for each in held if each.value.function is not read.function]
            found += [each for each in others if not _comes_after_construction(each.value, read)] if held else (ref,)
        else:
            found += held or (ref,)
    return (_set_by_last_helper(read, found) or found) if found or is_assigned_here else (ref,)


def _keeps_own_assignment(read: Attr) -> bool:
    """Every path assigns it in this method, and the methods that run since then leave it alone."""
    owner = read.function.owner
    later = (each for each in read.statement.values if isinstance(each, Step) and each.order > read.order)
    start = next(later, None)
    if not (owner and start and objects.is_self(read.base)):
        return False
    pending = list(start.before)
    seen = set(pending)
    for step in pending:
        if isinstance(step, Store) and step.path == read.path:
            continue
        if not step.before or (isinstance(step, Call) and _may_assign(step, owner, read.name)):
            return False
        pending += [each for each in step.before if each not in seen]
        seen.update(step.before)
    return True


def _may_assign(call: Call, owner: Class, name: str) -> bool:
    if not _hands_on_self(call):
        return False
    method = classes.method(classes.lineage(owner), call.name) if call.receiver else None
    if method is None or method.mentions(name) or classes.is_abstract(method):
        return True
    return any(map(_hands_on_self, method.body.calls))


def _hands_on_self(call: Call) -> bool:
    return calls.is_super_call(call) or any(each and objects.is_self(each) for each in (call.receiver, *call.arguments))


def _set_by_last_helper(read: Attr, held: Sequence[Ref]) -> list[Ref]:
    """After `self.run()`, the attribute holds what `run` always assigns, whatever other methods have assigned."""
    writers = {each.value.function.name: each.value.function for each in held}
    if len(writers) < 2 or not objects.is_self(read.base):
        return []
    earlier = (call for call in reversed(read.function.body.calls) if call.order < read.order)
    own = (call for call in earlier if call.receiver and objects.is_self(call.receiver) and _is_method(call))
    last = next(own, None)
    if last is None or last.name not in writers or not set(last.guards()) <= set(read.guards()):
        return []
    is_certain = all(writers[last.name].body.final.get(read.path or "", (None,)))
    return [each for each in held if is_certain and each.value.function.name == last.name]


def _comes_after_construction(store: Value, read: Attr) -> bool:
    """`read` is in a constructor, and `store` in a method of that class which no other method calls."""
    method, owner = store.function, read.function.owner
    if not isinstance(store, Store) or read.function.name != "__init__" or not owner or method.owner is not owner:
        return False
    return not (method.name.startswith("_") or any(self_reads(classes.lineage(owner), method.name)))


@remembered(on_cycle=())
def attribute_of(subject: tuple[Ref, str]) -> Sequence[Ref]:
    """What an object holds under a name: a `Store`, a `register_buffer` call, a property's result or a field."""
    instance, name = subject
    cls = objects.class_of(instance)
    if cls is None:
        return _field(instance, name, None)
    lineage = classes.lineage(cls)
    if member := classes.method(lineage, name):
        is_property = member.is_decorated("property") or member.is_decorated("cached_property")
        return calls.returned(calls.enter(member, None, None, instance)) if is_property else ()
    is_constructed = isinstance(instance.value, Call)
    steps = assignments(lineage, name)
    if not steps and not is_constructed:
        steps = assignments(first(Budget.ALTERNATIVES, classes.subclasses(cls)), name)
    found = [Ref(_held(step), _frame_of(step.function, instance) if is_constructed else None) for step in steps]
    is_hidden = not isinstance(call := instance.value, Call) or call.has_unpacking
    # A field's default says nothing of an object whose arguments we cannot see.
    is_default = is_hidden and _is_record(cls) and name in record_fields(instance, cls)
    declared = [] if is_default else [Ref(each) for each in classes.class_attribute(lineage, name)]
    return [*(sources.live(found) or _field(instance, name, cls) or declared), *outside_stores(instance, name)]


def outside_stores(instance: Ref, name: str) -> list[Ref]:
    """Each `model.name = ...` in the function that constructs `model`."""
    if not isinstance(instance.value, Call):
        return []
    return [
        instance.at(store)
        for store in instance.value.function.body.stores
        if isinstance(store.target, Attr)
        and store.target.name == name
        and store.order > instance.value.order
        and not objects.is_self(store.target.base)
        and instance in objects.objects(instance.at(store.target.base))
    ]


def assignments(owners: Sequence[Class], name: str) -> list[Store | Call]:
    """Each `self.name = ...` that outlasts its method, and each `self.register_buffer("name", ...)`."""
    return [step for cls in owners for step in _assignments_in(cls, name)]


@shared(on_cycle=())
def _assignments_in(cls: Class, name: str) -> Sequence[Store | Call]:
    found: list[Store | Call] = []
    for function in (each for each in methods_mentioning([cls], name) if _names_whole(each, name)):
        body = function.body
        if not body.params or not body.params[0].is_receiver:
            continue
        lasting = body.final.get(f"{body.params[0].name}.{name}", ())
        found += (each for each in lasting if isinstance(each, Store))
        found += (call for call in body.calls if _registered_name(call) == name)
    return found


def _names_whole(function: Function, name: str) -> bool:
    """By its text, which spares parsing the many methods that only look inside the attribute or call it."""
    is_whole = re.compile(rf"[.'\"]\s*{re.escape(name)}\b(?![.(\[])")
    return function.mentions(name) and any(is_whole.search(unit.text) for unit in function.root.units)


def self_reads(owners: Sequence[Class], name: str) -> Iterator[Attr]:
    """Each `self.name` that the classes' methods read."""
    return (read for cls in owners for read in _self_reads_in(cls, name))


@shared(on_cycle=())
def _self_reads_in(cls: Class, name: str) -> Sequence[Attr]:
    functions = (inner for function in methods_mentioning([cls], name) for inner in function.with_nested())
    reads = (read for function in functions for read in function.body.reads_of(name))
    return [read for read in reads if isinstance(read, Attr) and read.path and objects.is_self(read.base)]


def methods_mentioning(owners: Sequence[Class], word: str) -> Iterator[Function]:
    for cls in owners:
        # Asking the file, not each method, keeps an edit of one method from making the answer stale.
        roots = cls.module.mentioning(word)
        yield from (function for function in cls.methods if function.root in roots)


def enclosing_class(function: Function) -> Class | None:
    """The class whose method this function is, or is nested in."""
    while function.parent and not function.owner:
        function = function.parent
    return function.owner


@fact(on_cycle=())
def construction(instance: Ref) -> Sequence[Frame]:
    """The frames that build an instance: its `__init__`, and the methods of `self` which that calls."""
    frames = [frame for frame in calls.callees(instance) if frame.function.name == "__init__"]
    for frame in frames:
        for call in frame.function.body.calls:
            if call.name == "__init__" or (call.receiver and objects.is_self(call.receiver) and _is_method(call)):
                known = {each.function for each in frames}
                frames += [each for each in calls.callees(Ref(call, frame)) if each.function not in known]
    return frames


def _is_method(call: Call) -> bool:
    cls = call.function.owner
    return cls is not None and classes.method(classes.lineage(cls), call.name) is not None


def _frame_of(function: Function, instance: Ref) -> Frame:
    frames = calls.callees(instance)
    if not (frames and frames[0].function is function):
        frames = construction(instance)
    return next((frame for frame in frames if frame.function is function), None) or calls.enter(
        function, None, None, instance
    )


def _held(step: Step) -> Value:
    """A buffer is represented by the call that registers it, since it follows its Module from there on."""
    if isinstance(step, Call) and step.name != "register_buffer":
        return step.arguments[-1]
    return step


def _registered_name(call: Call) -> object:
    if call.name in REGISTERS and call.receiver and objects.is_self(call.receiver) and len(call.arguments) > 1:
        name = call.argument(0, "name")
    elif call.name == "setattr" and len(call.args) > 2 and objects.is_self(call.args[0]):
        name = call.args[1]
    else:
        return None
    return name.value if isinstance(name, Const) else None


def _is_record(cls: Class) -> bool:
    return cls.scope.is_decorated("dataclass") or "typing.NamedTuple" in classes.library_bases(cls)


def _field(instance: Ref, name: str, cls: Class | None) -> Sequence[Ref]:
    call = instance.value
    if not isinstance(call, Call):
        return ()
    if callee_name(call) == "torch.nn.ModuleDict":
        return [entry.value for entry in containers.entries(instance) if entry.key == name]
    names = record_fields(instance, cls)
    if name not in names and callee_name(call) not in _RECORDS:
        return ()
    argument = call.argument(names.index(name) if name in names else None, name)
    return (instance.at(argument),) if argument else ()


def record_fields(instance: Ref, cls: Class | None) -> list[str]:
    """The fields of a dataclass or named tuple that a call constructs."""
    call = instance.value
    if cls:
        return [] if classes.method(classes.lineage(cls), "__init__") else classes.fields(cls)
    if not (isinstance(call, Call) and isinstance(call.func, Name) and not callee_name(call)):
        return []
    for maker in sources.local_sources(instance.at(call.func)):
        if isinstance(maker.value, Call) and callee_name(maker) == "collections.namedtuple":
            listed = maker.value.argument(1, "field_names")
            items = listed.items if isinstance(listed, Collection) else [listed]
            return " ".join(str(item.value) for item in items if isinstance(item, Const)).replace(",", " ").split()
    return []
