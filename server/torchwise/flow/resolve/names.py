"""What a name means, as far as imports, definitions and plain aliases tell. Never looks at callers."""

from __future__ import annotations

import builtins
import os
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.derived import Proxy
from torchwise.flow.ir.inquiry import Ref, current, remembered
from torchwise.flow.ir.installed import installed_package
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Const, Defined, Definition, Imported, Name, Param, Value
from torchwise.spec.names import LIBRARIES, canonical
from torchwise.spec.tables.operations import LAYERS, OPERATIONS
from torchwise.text.words import attribute_word, class_word, definition_word, star_word

_STATIC = (Name, Attr, Imported, Defined)
_BUILTINS = frozenset(dir(builtins))


class Package(NamedTuple):
    """One of the project's own modules or packages, as `importer` spells it."""

    dotted: str
    level: int
    importer: Module
    path: str


#: A string is the dotted name of something in a library, or a builtin.
Target = str | Package | Function | Class


def qualified_name(subject: Value | Ref) -> str:
    """`torch.nn.functional.relu` for `F.relu`, `len` for `len`, and "" for anything that no library defines."""
    target = resolve(subject.value if isinstance(subject, Ref) else subject)
    return canonical(target) if isinstance(target, str) else ""


def callee_name(subject: Value | Ref) -> str:
    """The qualified name of what a call calls, and "" for any other value."""
    value = subject.value if isinstance(subject, Ref) else subject
    target = resolve(value.func) if isinstance(value, Call) else None
    return canonical(target) if isinstance(target, str) else ""


def is_defined_in_project(name: str) -> bool:
    """Some class or file may have a function or attribute of this name."""
    return _is_indexed(definition_word(name))


def is_attribute_in_project(name: str) -> bool:
    """Some class may have an instance attribute or a property of this name."""
    return _is_indexed(attribute_word(name))


def is_mentioned(word: str) -> bool:
    """Some file of the project holds the word. A cheap test before a search."""
    inquiry = current()
    return bool(inquiry.program.files_mentioning(word) or inquiry.home.mentioning(word))


def _is_indexed(word: str) -> bool:
    inquiry = current()
    return bool(inquiry.program.files_mentioning(word)) or inquiry.home.has_defining_word(word)


def resolve(value: Value) -> Target | None:
    root = value
    while isinstance(root, Attr):
        root = root.base
    # Most names are variables. This is asked of nearly every call, so they are turned away before any bookkeeping.
    if isinstance(root, Name):
        only = root.definitions[0] if len(root.definitions) == 1 else None
        is_variable = only and not (isinstance(only.value, _STATIC) or _is_torch_parameter(only.value))
        return None if is_variable else _resolve(value)
    if isinstance(value, Proxy):
        return resolve(value.target.value)
    return _resolve(value) if isinstance(value, _STATIC) and root is value else None


def located(dotted: str, importer: Module) -> Target | None:
    """What a full name in a string, such as `"models.resnet.Net"`, stands for."""
    package, _, name = dotted.rpartition(".")
    module = _module(package, 0, importer) if all(map(str.isidentifier, dotted.split("."))) and package else None
    return _member(module, name) if module else None


@remembered(on_cycle=None, in_any_run=True)
def _resolve(value: Value) -> Target | None:
    if isinstance(value, Name):
        return _name(value)
    if isinstance(value, Attr):
        base = resolve(value.base) if isinstance(value.base, Name | Attr) else None
        return _member(base, value.name) if isinstance(base, str | Package) else None
    if isinstance(value, Imported):
        module = _module(value.module, value.level, value.function.module)
        return _member(module, value.name) if module and value.name else module
    return value.target if isinstance(value, Defined) else None


def outer_definitions(name: Name) -> Sequence[Definition]:
    """The assignments that a name sees in enclosing scopes, where its own function has made none."""
    function, body = name.function, name.function.body
    is_in_header = name.statement is body.entry.statement
    is_scope = not (function.is_module_level or function.body_of or is_in_header)
    if is_scope and body.bindings_of(name.name) and name.name not in body.shared_names:
        return ()
    scope = function.parent
    while scope and not scope.is_module_level:
        is_visible = scope.body_of is None or (is_in_header and scope is function.parent)
        if is_visible and name.name not in scope.body.shared_names and (bindings := scope.body.bindings_of(name.name)):
            return [each for each in scope.body.final.get(name.name, ()) if each] or bindings
        scope = scope.parent
    return global_definitions((function.module, name.name)) if scope else _star_imported(function.module, name.name)


@remembered(on_cycle=(), in_any_run=True)
def global_definitions(subject: tuple[Module, str]) -> Sequence[Definition]:
    module, name = subject
    reassigned = (each for function in module.reassigners(name) for each in function.body.bindings_of(name))
    return [*module.global_definitions(name), *reassigned] or _star_imported(module, name)


def imported_definitions(value: Imported | Attr) -> Sequence[Definition]:
    """The assignments in another of the project's files that `from file import name` or `file.name` reads."""
    module = value.function.module
    package = resolve(value.base) if isinstance(value, Attr) else _module(value.module, value.level, module)
    return _package_definitions(package, value.name) if isinstance(package, Package) and value.name else ()


def _name(name: Name) -> Target | None:
    definitions: Sequence[Definition] = [each for each in name.definitions if each] or outer_definitions(name)
    if definitions:
        return _common_target(definitions)
    for star in name.function.module.star_imports:
        dotted = canonical(f"{star.module}.{name.name}")
        if dotted in OPERATIONS or dotted in LAYERS:
            return None if name.name in _BUILTINS else dotted
    return name.name if name.name in _BUILTINS else None


def _common_target(definitions: Sequence[Definition]) -> Target | None:
    values = [each.value for each in definitions]
    if len(values) == 1 and _is_torch_parameter(values[0]):
        return "torch"
    if imports := [value for value in values if isinstance(value, Imported)]:
        return resolve(imports[0])  # the others are fallbacks
    if not all(isinstance(value, Name | Attr | Defined) for value in values):
        return None
    targets = {resolve(value) for value in values}
    return targets.pop() if len(targets) == 1 else None


def _is_torch_parameter(value: Value) -> bool:
    """Code that imports torch lazily hands it on under its own name."""
    return isinstance(value, Param) and value.name == "torch"


def _module(dotted: str, level: int, importer: Module) -> str | Package | None:
    if (package := installed_package(importer)) is not None:
        above = package.split(".")[: 1 - level or None] if level else []
        return ".".join(filter(None, (*above, dotted))) or None
    is_library = level == 0 and dotted.partition(".")[0] in LIBRARIES
    path = None if is_library else current().program.find_module(dotted, level, importer)
    return Package(dotted, level, importer, path) if path else None if level else dotted


def _member(base: Target, name: str) -> Target | None:
    if not isinstance(base, Package):
        return f"{base}.{name}"
    definitions = _package_definitions(base, name)
    return (_common_target(definitions) if definitions else None) or _submodule(base, name)


def _submodule(package: Package, name: str) -> Package | None:
    inner = _module(f"{package.dotted}.{name}".lstrip("."), package.level, package.importer)
    return inner if isinstance(inner, Package) else None


def _package_definitions(package: Package, name: str) -> Sequence[Definition]:
    module = current().program.module(package.path) if package.path.endswith(".py") else None
    if module is None:
        return ()
    if module.star_imports and not module.global_definitions(name) and (inner := _submodule(package, name)):
        return (
            _namesake_in(inner, name)
            if any(each.module.rpartition(".")[2] == name for each in module.star_imports)
            else ()
        )
    return global_definitions((module, name))


def _namesake_in(submodule: Package, name: str) -> Sequence[Definition]:
    """After `from .resnet import *`, the function `resnet` hides the submodule that defines it."""
    module = current().program.module(submodule.path) if submodule.path.endswith(".py") else None
    found = [each for each in module.global_definitions(name) if isinstance(each.value, Defined)] if module else []
    listed = (each.value.walk() for each in module.global_definitions("__all__")) if module and found else ()
    is_offered = [any(isinstance(each, Const) and each.value == name for each in names) for names in listed]
    return found if any(is_offered) or not is_offered else ()


def _star_imported(module: Module, name: str) -> Sequence[Definition]:
    for star in reversed(module.star_imports):
        package = _module(star.module, star.level, module)
        may_offer = isinstance(package, Package) and _may_offer(package.path, name)
        definitions = _package_definitions(package, name) if isinstance(package, Package) and may_offer else ()
        if definitions and not all(_imports_from(each.value, module) for each in definitions):
            return definitions
    return ()


def _may_offer(path: str, name: str) -> bool:
    """By the word index, which spares loading the thousands of modules that a large package's stars lead to."""
    is_package = os.path.basename(path) == "__init__.py"
    top = os.path.join(os.path.dirname(path), "") if is_package else path
    for word in (definition_word(name) if name in _BUILTINS else name, star_word(leaves_package=is_package)):
        paths = current().program.files_mentioning(word)
        if (index := bisect_left(paths, top)) < len(paths) and paths[index].startswith(top):
            return True
    return False


def _imports_from(value: Value, module: Module) -> bool:
    package = _module(value.module, value.level, value.function.module) if isinstance(value, Imported) else None
    return isinstance(package, Package) and package.path == module.path


def files_naming(word: str, home: Module) -> Sequence[str]:
    """The files that hold a word which `home` defines, but not those that belong to another copy of `home`.

    Repositories often hold one project several times. A copy has the same folder and file name, and defines the word.
    """
    mentioning = current().program.files_mentioning
    paths, defining = mentioning(word), (*mentioning(definition_word(word)), *mentioning(class_word(word)))
    tail = os.sep + os.path.join(*PurePath(home.path).parts[-2:])
    copies = [path for path in defining if path.endswith(tail) and path != home.path]
    tops = tuple(_top_of_copy(copy, home.path) for copy in copies)
    return [path for path in paths if not path.startswith(tops)] if tops else paths


def _top_of_copy(copy: str, original: str) -> str:
    """The largest folder that holds the one and not the other."""
    folders = (os.path.join(each, "") for each in reversed(PurePath(copy).parents))
    return next((folder for folder in folders if not original.startswith(folder)), copy)
