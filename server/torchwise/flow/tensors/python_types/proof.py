"""What could make a type or a callee another than the text suggests. Asked only once a fault is in sight."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torchwise.flow.control.versions import is_version_guarded
from torchwise.flow.ir.allowance import allows, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import (
    Attr,
    Branch,
    Call,
    Const,
    Defined,
    Element,
    Imported,
    Item,
    Name,
    Op,
    Part,
    Read,
    Step,
    Store,
    Value,
)
from torchwise.flow.resolve import attributes, calls, classes, layers, objects, sources
from torchwise.flow.resolve.names import callee_name, outer_definitions, resolve
from torchwise.flow.tensors import checks, purity
from torchwise.flow.tensors.python_types import inference, targets
from torchwise.spec.pytorch import python_types as table

_TESTS = checks.TYPE_TESTS | {"callable", "getattr", "issubclass", "dir", "__name__"}


def must_run_as_written(ref: Ref) -> bool:
    """It can be reached in a file about torch, and no test of a type or version, and no handler, protects it."""
    value = ref.value
    function = value.function
    if not function.module.mentioning("torch") or not _is_reached(value):
        return False
    if function.name == "<lambda>" and function.module.is_test:  # as in `assertRaises(TypeError, lambda: ...)`
        return False
    return not (purity.is_tried(value) or checks.is_checked(ref, _TESTS) or is_version_guarded(value))


def _is_reached(value: Value) -> bool:
    return all(each.before or each.order == 0 for each in value.statement.values[-1:] if isinstance(each, Step))


@fact(on_cycle=True)
def is_proven(ref: Ref) -> bool:
    """Nothing that its type rests on can have been replaced out of sight."""
    value = ref.value
    if isinstance(value, Name | Attr) and resolve(value) is not None:
        return _has_one_meaning(value)
    if isinstance(value, Read) and (
        _may_be_replaced(ref, value) or _is_tested(value) or checks.is_checked(value, _TESTS)
    ):
        return False
    if isinstance(value, Call) and (not _runs_as_seen(ref, value) or _may_be_switched(ref, value)):
        return False
    earlier = (each for each in sources.upstream(ref) if each != ref)
    return all(map(is_proven, (*earlier, *map(ref.at, _inputs(ref)))))


def is_callee_proven(ref: Ref) -> bool:
    call = ref.value
    assert isinstance(call, Call)
    if calls.is_super_call(call):  # a second base of a subclass would come in between
        heirs = classes.subclasses(call.function.owner) if call.function.owner else ()
        return all(targets.base_of(each) for each in heirs) and all(map(is_settled, heirs))
    made, module = resolve(call.func), call.function.module
    if layers.called_objects(ref) and (
        is_supplied("forward", [module]) or module.mentioning("register_forward_pre_hook")
    ):
        return False
    return (
        is_proven(ref.at(call.func)) and _runs_as_seen(ref, call) and (not isinstance(made, Class) or is_settled(made))
    )


def is_settled(cls: Class) -> bool:
    """Each of its bases is defined once, so it cannot be a namesake from another cell or branch."""
    bases = (base for each in classes.lineage(cls) for base in each.scope.body.bases)
    return all(_has_one_meaning(each) for each in bases if isinstance(each, Name | Attr))


def is_supplied(name: str, modules: Iterable[Module] | None = None, near: Iterable[str] = ()) -> bool:
    """Code assigns or asks for an attribute of this name from outside a class. By default, in the whole project.

    If many files hold the name, only those count that also hold a word of `near`, such as the name of the class.
    """
    if modules is None:
        program = current().program
        paths = program.files_mentioning(name)
        if len(paths) > Budget.FILES.limit and near:
            close = {path for word in near for path in program.files_mentioning(word)}
            paths = [path for path in paths if path in close]
        if not allows(Budget.FILES, len(paths)):
            return True
        modules = (current().home, *filter(None, map(program.module, paths)))
    roots = (root for module in dict.fromkeys(modules) for root in module.mentioning(name))
    return any(_supplies(inner, name) for root in roots for inner in root.with_nested())


def _supplies(function: Function, name: str) -> bool:
    body = function.body
    if body.is_broken or any(name in each.words for each in body.unparsed):
        return True
    for read in body.attributes_named(name):
        is_stored = isinstance(read.parent, Store) and read.parent.target is read
        if is_stored and not objects.is_self(read.base):
            return True
    namers = (read.parent for word in sorted(table.NAMERS) if function.mentions(word) for read in body.reads_of(word))
    arguments = (each for call in namers if isinstance(call, Call) for each in call.args[:2])
    return any(isinstance(each, Const) and each.value == name for each in arguments)


def _inputs(ref: Ref) -> Iterator[Value]:
    value = ref.value
    if isinstance(value, Call):
        yield value.func
        is_made_anew = inference.name_of(ref) in (table.TENSOR, table.LIST, table.INSTANCE)
        yield from () if is_made_anew or calls.callees(ref) else value.arguments[:1]
    elif isinstance(value, Attr | Item | Part | Element) and not objects.is_self(value.base):
        yield value.base
    elif isinstance(value, Op):
        yield from value.operands


def _has_one_meaning(read: Name | Attr) -> bool:
    """All that binds its first name agrees, no later `*` can hide it, and this file does not patch it."""
    root: Value = read
    while isinstance(root, Attr):
        root = root.base
    module = read.function.module
    if not isinstance(root, Name) or (root is not read and is_supplied(read.name, [module])):
        return False
    bindings = [each for each in root.definitions if each]
    if not bindings and (outer := outer_definitions(root)):
        bindings = [*outer, *outer[0].function.body.bindings_of(root.name)]
    if not bindings:
        return len(module.star_imports) < 2
    stars = (each for each in module.star_imports if root is read and each.function is bindings[-1].function)
    is_static = all(isinstance(each.value, Imported | Defined | Name | Attr) for each in bindings)
    is_hidden = any(each.order > bindings[-1].order for each in stars)
    return is_static and not is_hidden and len({resolve(each.value) for each in bindings}) == 1


def _is_tested(read: Read) -> bool:
    """A condition around it has looked at the value itself or its length, as in `if len(batch) == 3`."""
    parts = (part for guard in read.guards() for part in guard.test.walk()) if read.path else ()
    return any(
        isinstance(each, Read) and each.path == read.path and not isinstance(each.parent, Attr) for each in parts
    )


def _may_be_replaced(ref: Ref, read: Read) -> bool:
    if isinstance(read, Name):
        return _is_rebound(ref, read) or _is_resized(read)
    if not isinstance(read, Attr) or all(read.definitions):
        return False
    if objects.unwrapped(ref):
        return True
    stores = [each.value for each in sources.upstream(ref) if each != ref]
    if not stores:
        return False
    owners = {owner for each in stores if (owner := attributes.enclosing_class(each.function))}
    heirs = (heir for owner in owners for heir in classes.subclasses(owner))
    others = attributes.assignments([*owners, *heirs], read.name)
    is_given = is_supplied(read.name, near=[each.name for each in owners])
    return is_given or not set(others) <= set(stores) or any(map(sets_any_attribute, owners))


def sets_any_attribute(cls: Class) -> bool:
    """One of its methods gives the instance attributes under names that we cannot read."""
    lineage = classes.lineage(cls)
    if any(
        next(attributes.methods_mentioning(lineage, word), None) for word in ("__dict__", "vars", "_modules", "exec")
    ):
        return True
    for word in sorted(table.NAMERS - {"hasattr"}):
        for function in (
            inner for each in attributes.methods_mentioning(lineage, word) for inner in each.with_nested()
        ):
            for call in (read.parent for read in function.body.reads_of(word)):
                if not isinstance(call, Call):
                    return True
                is_own = call.receiver is None or objects.is_self(call.receiver) or word == "__setattr__"
                if is_own and not any(
                    isinstance(each, Const) and isinstance(each.value, str) for each in call.args[:2]
                ):
                    return True
    return False


def _is_rebound(ref: Ref, read: Name) -> bool:
    """Another function assigns it, or it is an outer name that holds several things in turn."""
    function = read.function
    if function.is_module_level:
        return bool(function.module.reassigners(read.name))
    if function.mentions("nonlocal") or read.name in function.body.shared_names:
        return any(read.name in each.body.shared_names for each in function.root.with_nested())
    outer = outer_definitions(read) if None in read.definitions else ()
    bindings = outer[0].function.body.bindings_of(read.name) if outer else []
    found = [inference.type_of(each) for each in bindings] if len(bindings) > 1 else []
    return len({each and (each.name, each.cls) for each in found}) > 1


def _is_resized(read: Name) -> bool:
    """A batch is a list, so its length may change."""
    found = inference.type_of(read)
    takers = (use.parent for each in read.definitions if each for use in each.reads)
    is_batch = found is not None and found.name == table.LIST and found.parts is not None
    return is_batch and any(isinstance(each, Attr) and each.name in ("append", "pop", "extend") for each in takers)


def _may_be_switched(ref: Ref, call: Call) -> bool:
    """What it gives hangs on an attribute that other code sets, as after `loader.dataset.with_index = True`."""
    if callee_name(call) == table.LOADER:
        return is_supplied("collate_fn", [call.function.module])
    made = objects.class_of(ref)
    getter = classes.method(classes.lineage(made), "__getitem__") if made else None
    for function in [getter] if getter else (each.function for each in calls.callees(ref) if not made):
        tests = (each.test for each in function.body.values if isinstance(each, Branch))
        flags = {
            each.name for test in tests for each in test.walk() if isinstance(each, Attr) and objects.is_self(each.base)
        }
        if any(is_supplied(each, near=[function.module.stem]) for each in sorted(flags)):
            return True
    return False


def is_filled_from_outside(cls: Class) -> bool:
    """A file that names the class gives some object attributes under names that we cannot read."""
    program = current().program
    paths = [each for each in program.files_mentioning("setattr") if each in program.files_mentioning(cls.name)]
    modules = (current().home, *filter(None, map(program.module, first(Budget.FILES, paths))))
    functions = (inner for module in modules for root in module.mentioning("setattr") for inner in root.with_nested())
    setters = (read.parent for each in functions for read in each.body.reads_of("setattr"))
    given = (each.args for each in setters if isinstance(each, Call) and len(each.args) > 1)
    return any(not objects.is_self(args[0]) and not isinstance(args[1], Const) for args in given)


def _runs_as_seen(ref: Ref, call: Call) -> bool:
    """No subclass overrides the method that `self` calls, and nothing swaps the method or hooks into the call."""
    for function in dict.fromkeys(each.function for each in calls.callees(ref)):
        if function.owner is None:
            continue
        modules = [function.module, call.function.module]
        if not is_settled(function.owner) or (function.name != "__init__" and is_supplied(function.name, modules)):
            return False
        if attributes.assignments(classes.lineage(function.owner), function.name):
            return False
        if function.name == "forward" and any(each.mentioning("register_forward_pre_hook") for each in modules):
            return False
        owner = call.function.owner if call.receiver and objects.is_self(call.receiver) else None
        heirs = classes.subclasses(owner) if owner and call.name == function.name else ()
        if any(classes.method(classes.lineage(each), call.name) is not function for each in heirs):
            return False
    return True
