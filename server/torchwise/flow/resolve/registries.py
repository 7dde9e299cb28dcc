"""Models that a program picks by name: from a dict of classes, a module's members, or a config's target."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.derived import call_instead
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.values import Attr, Call, Const, Defined, Element, Item, Name, Part, Value
from torchwise.flow.resolve import classes, constants, containers, installed, objects, sources
from torchwise.flow.resolve.names import Package, callee_name, global_definitions, located, qualified_name, resolve
from torchwise.spec.names import makes_module
from torchwise.spec.pytorch import modules as spec
from torchwise.spec.pytorch.modes import is_always_pretrained
from torchwise.spec.topics import Topic, suggests


def constructions(ref: Ref) -> Sequence[Ref]:
    """The upstream of a call whose callee is picked among Module classes that we see: a call of each of them."""
    call = ref.value
    assert isinstance(call, Call)
    func = call.func
    if isinstance(func, Attr) and not (objects.is_self(func.base) and not objects.is_own_method(func)):
        return ()
    if not isinstance(func, Name | Attr | Item | Call) or resolve(func) is not None:
        return ()
    found = sources.local_sources(ref.at(func))
    options = [each for source in found for each in _members_named(source) or (source,)]
    if not any(map(_makes_module, options)) or not all(_makes_module(each) or _is_function(each) for each in options):
        return ()
    if objects.class_of(ref) or not allows(Budget.ALTERNATIVES, len(options)):
        return ()
    return [call_instead(ref, each) for each in options]


@fact(on_cycle=None)
def candidates(maker: Ref) -> Sequence[Class | Function] | None:
    """For a call that builds what a name or a config picks: all that it may pick, or nothing if we cannot list that.

    None for any other call.
    """
    call = maker.value
    if not isinstance(call, Call):
        return None
    if callee_name(call) in spec.BUILD_FROM_CONFIG:
        return _targets(maker, call)
    if callee_name(call) == "eval":
        return ()
    if isinstance(call.func, Attr) and call.name == spec.REGISTRY_BUILDER:
        is_registry = any(getattr(each.value, "name", "") == spec.REGISTRY for each in _locally(maker, call.func.base))
        return () if is_registry else None
    if resolve(call.func) is not None:
        return None
    if isinstance(call.func, Attr) and not objects.is_self(call.func.base):
        is_builder = not suggests(call.name, Topic.LOADING) and not is_always_pretrained(f".{call.name}")
        return () if is_builder and _is_found_by_name(maker.at(call.func.base)) else None
    options = (each for each in _locally(maker, call.func) if not isinstance(each.value, Const))
    picks = [_picked_by(each) for each in options]
    if not picks or None in picks:
        way = sources.trail(maker.at(call.func), into_callers=False)
        return () if any(map(_reads_registry, way)) else None
    return list(dict.fromkeys(each for pick in picks for each in pick or ())) if all(picks) else ()


def _is_found_by_name(holder: Ref) -> bool:
    """A file or class that a string names: `import_module(name)`, `eval(name)` or `sys.modules[name]`."""
    found = [each.value for each in sources.local_sources(holder)]
    return bool(found) and all(
        callee_name(each) in spec.IMPORT_BY_NAME | spec.LOOK_UP_BY_NAME
        or (isinstance(each, Item) and qualified_name(each.base) == "sys.modules")
        for each in found
    )


def _reads_registry(step: Ref) -> bool:
    """It looks a name up in the project's own registry class, or goes through the members of a file found by name."""
    value = step.value
    listing = value.base.base if isinstance(value, Part) and isinstance(value.base, Element) else None
    members = listing.receiver if isinstance(listing, Call) and listing.name == "items" else None
    if isinstance(members, Attr) and members.name == "__dict__":
        return _is_found_by_name(step.at(members.base))
    holder, _ = _lookup(step) or (None, None)
    held = _locally(step, holder) if holder else ()
    return any(isinstance(each.value, Call) and each.value.name == spec.REGISTRY for each in held)


def _locally(ref: Ref, value: Value) -> Sequence[Ref]:
    return sources.local_sources(ref.at(value))


def _makes_module(option: Ref) -> bool:
    value = option.value
    if isinstance(value, Defined):
        return isinstance(value.target, Class) and classes.is_module_class(value.target)
    name = qualified_name(value)
    if not name or name.startswith("torch."):
        return False
    return makes_module(name) or installed.definition(name, value.function.module) is not None


def _is_function(option: Ref) -> bool:
    return isinstance(option.value, Defined) and isinstance(option.value.target, Function)


def _lookup(source: Ref) -> tuple[Value, Value] | None:
    """The holder and the name in `getattr(holder, name)`, `holder.__dict__[name]` and `holder[name]`."""
    value = source.value
    if isinstance(value, Item):
        is_members = isinstance(value.base, Attr) and value.base.name == "__dict__"
        return value.base.base if is_members and isinstance(value.base, Attr) else value.base, value.index
    if isinstance(value, Call) and callee_name(value) == "getattr" and len(value.args) > 1:
        return value.args[0], value.args[1]
    if isinstance(value, Call) and value.name == "get" and value.receiver and value.args:
        return value.receiver, value.args[0]
    return None


def _members_named(source: Ref) -> list[Ref]:
    """What a constant name picks from one of the project's modules."""
    holder, key = _lookup(source) or (None, None)
    package = resolve(holder) if holder else None
    name = constants.constant(source.at(key)) if key and isinstance(package, Package) else None
    module = current().program.module(package.path) if name and isinstance(package, Package) else None
    found = global_definitions((module, str(name.value))) if module and name else ()
    return [each for definition in found for each in sources.local_sources(Ref(definition))]


def _picked_by(source: Ref) -> Sequence[Class | Function] | None:
    value = source.value
    if isinstance(value, Defined):
        return [value.target] if isinstance(value.target, Class) else None
    if callee_name(value) in spec.LOOK_UP_BY_NAME:
        return ()
    holder, _ = _lookup(source) or (None, None)
    if holder is None:
        return None
    if isinstance(package := resolve(holder), Package):
        return _models_in(package)
    if callee_name(holder) == "globals":
        return _models_in(Package("", 0, value.function.module, value.function.module.path))
    held = _locally(source, holder)
    if len(held) == 1 and isinstance(package := resolve(held[0].value), Package):
        return _models_in(package)
    return () if _is_found_by_name(source.at(holder)) or (held and all(map(_is_filled_elsewhere, held))) else None


def _is_filled_elsewhere(holder: Ref) -> bool:
    """A dict or registry, into which decorators put classes."""
    value = holder.value
    is_registry = isinstance(value, Call) and value.name == spec.REGISTRY
    return is_registry or containers.is_mapping(holder)


def _models_in(package: Package) -> Sequence[Class | Function]:
    """Empty where the module also offers what others define."""
    module = current().program.module(package.path) if package.path.endswith(".py") else None
    if module is None or module.star_imports or module.path.endswith("__init__.py"):
        return ()
    defined = [each.target for each in module.code.body.defined]
    models = [each for each in defined if isinstance(each, Class) and classes.is_module_class(each)]
    return [*models, *(each for each in defined if isinstance(each, Function))] if models else ()


def _targets(maker: Ref, call: Call) -> Sequence[Class | Function]:
    """The classes that a config names, if it is written out in Python."""
    given = call.argument(0)
    configs = _locally(maker, given) if given else ()
    paths = [each for config in configs for each in containers.select((config, spec.TARGET_KEY)) or (config,)]
    texts = [each.value for path in paths for each in sources.local_sources(path)]
    found = [located(str(each.value), each.function.module) if isinstance(each, Const) else None for each in texts]
    known = [each for each in found if isinstance(each, Class | Function)]
    return known if len(known) == len(found) else ()
