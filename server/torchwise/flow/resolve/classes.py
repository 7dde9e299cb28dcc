"""Inheritance among the project's classes, and from the Modules of installed packages."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile

import libcst as cst

from torchwise.flow.ir.allowance import allows, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import current
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Defined, Definition, Item, Name, Value
from torchwise.flow.resolve import installed
from torchwise.flow.resolve.names import files_naming, outer_definitions, qualified_name, resolve
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.names import canonical
from torchwise.spec.pytorch.modules import OTHER_FORWARD_PACKAGES
from torchwise.text.words import base_word

#: Stands in `library_bases` for a base class that cannot be found.
UNKNOWN_BASE = "?"


@shared(on_cycle=())
def lineage(cls: Class) -> Sequence[Class]:
    """The class and those that it inherits from and that we can read, in the order of method resolution."""
    bases = (installed.base_class(base, cls.module) if isinstance(base, str) else base for base in _bases(cls))
    inherited = [each for base in bases if isinstance(base, Class) for each in lineage(base)]
    return [cls, *reversed(dict.fromkeys(reversed(inherited)))]


def library_bases(cls: Class) -> list[str]:
    """An installed class counts itself, since the project's index does not show all that is done to it."""
    own = installed.library_name(cls)
    inherited = [base for each in lineage(cls) for base in _bases(each) if isinstance(base, str)]
    return [own, *inherited] if own else inherited


def class_attribute(classes: Sequence[Class], name: str) -> Sequence[Definition]:
    """What the first class that has `name` in its body assigns to it."""
    for cls in classes:
        if definitions := [each for each in cls.scope.body.final.get(name, ()) if each]:
            return definitions
    return ()


def method(classes: Sequence[Class], name: str) -> Function | None:
    for definition in class_attribute(classes, name):
        if isinstance(definition.value, Defined) and isinstance(function := definition.value.target, Function):
            if function.mentions("setter") and function.is_decorated("setter"):
                return next(each for each in function.owner.methods if each.name == name) if function.owner else None
            return function
    return None


def is_abstract(function: Function) -> bool:
    """It only raises, passes or documents, for a subclass to fill in."""
    body = function.body
    nodes = takewhile(lambda node: not isinstance(node, cst.Raise), (each.node for each in body.statements))
    return not body.is_broken and all(
        isinstance(node, cst.Pass)
        or (isinstance(node, cst.Expr) and isinstance(node.value, cst.SimpleString | cst.Ellipsis))
        for node in nodes
    )


@shared(on_cycle=())
def subclasses(cls: Class) -> Sequence[Class]:
    """The project's classes that inherit from it, at any depth. Of a very common base, only the first."""
    found = [cls]
    for parent in found:
        if not allows(Budget.SUBCLASSES, len(found)):
            break
        found += [each for each in _direct_subclasses(parent) if each not in found]
    return found[1:]


@shared(on_cycle=Kind.UNKNOWN)
def instance_kind(cls: Class) -> Kind:
    """`Kind.MODULE` for a subclass of `nn.Module`, and so on."""
    foreign = [base for base in library_bases(cls) if _is_third_party(base)]
    for base in foreign:
        if (kind := kind_made_by(base)) is not Kind.UNKNOWN:
            return kind
    foreign = [base for base in foreign if not base.startswith("torch.")]
    if not foreign:
        return Kind.OTHER
    if _looks_like_module(cls, foreign):
        return Kind.MODULE
    made = {current().program.result_kind(base) for base in foreign if base != UNKNOWN_BASE}
    return Kind.MODULE if "module" in made else Kind.UNKNOWN


def is_module_class(cls: Class) -> bool:
    return instance_kind(cls) is Kind.MODULE


def is_plain(cls: Class) -> bool:
    """It inherits from no library's class, so nothing but the project calls its methods."""
    return set(library_bases(cls)) <= {"object", "abc.ABC"}


def fields(cls: Class) -> list[str]:
    """The annotated names of a dataclass or NamedTuple, in the order of its constructor."""
    nodes = [statement.node for each in reversed(lineage(cls)) for statement in each.scope.body.statements]
    return [
        node.target.value for node in nodes if isinstance(node, cst.AnnAssign) and isinstance(node.target, cst.Name)
    ]


def _bases(cls: Class) -> Iterator[Class | str]:
    for value in cls.scope.body.bases:
        target = resolve(value.base if isinstance(value, Item) else value)
        if target is None and (options := _library_options(value)):
            yield from options
            continue
        yield canonical(target) if isinstance(target, str) else target if isinstance(target, Class) else UNKNOWN_BASE
    if cls.scope.body.is_broken:
        yield UNKNOWN_BASE


def _library_options(base: Value) -> list[str]:
    """For a variable that holds one of several of torch's classes of one kind, such as the chosen optimizer."""
    names = [qualified_name(each.value) for each in outer_definitions(base)] if isinstance(base, Name) else []
    made = {kind_made_by(each) for each in names}
    return names if len(made) == 1 and made <= {Kind.OPTIMIZER, Kind.SCHEDULER} else []


def _is_third_party(base: str) -> bool:
    return base == UNKNOWN_BASE or ("." in base and base.partition(".")[0] not in sys.stdlib_module_names)


def _looks_like_module(cls: Class, bases: Sequence[str]) -> bool:
    """It has a `forward`, and nothing speaks against it."""
    forward = method(lineage(cls), "forward")
    if forward is None or forward.mentions("staticmethod"):
        return False
    if all(base.partition(".")[0] in OTHER_FORWARD_PACKAGES for base in bases):
        return False
    # A Module's own `__call__` runs `forward`, so one that is written out stands in for it.
    runner = method(lineage(cls), "__call__")
    return not (runner and runner.mentions("forward") and not runner.mentions("super"))


def _direct_subclasses(cls: Class) -> Iterator[Class]:
    program = current().program
    inheriting = set(program.files_mentioning(base_word(cls.name)))
    paths = [path for path in files_naming(cls.name, cls.module) if path in inheriting] if inheriting else []
    if len(paths) > Budget.FILES.limit:
        importers = set(program.files_mentioning(cls.module.stem))
        paths = first(Budget.SUBCLASSES, [path for path in paths if path in importers] or paths)
    others = (program.module(path) for path in paths if path != cls.module.path)
    for module in (cls.module, *filter(None, others)):
        for root in module.mentioning(cls.name):
            child = root.body_of
            if (
                child
                and child is not cls
                and root.mentions(cls.name)
                and cls.name in root.unit.words
                and cls in _bases(child)
            ):
                yield child
