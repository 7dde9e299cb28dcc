"""The Modules of installed packages, and the functions that build them, as classes and functions like the project's.

Their names still resolve to strings, so that what is declared of a library goes first.
"""

from __future__ import annotations

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import current, remembered
from torchwise.flow.ir.installed import installed_package, is_installed, site_of
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Defined
from torchwise.spec.names import canonical
from torchwise.spec.pytorch.modules import is_declared, is_in_declared_package, is_never_read


def definition(dotted: str, reader: Module) -> Class | Function | None:
    """What a library's name stands for in the code of `reader`. Inside a library, less is left to declarations."""
    name = canonical(dotted)
    if is_never_read(name) or (is_declared(name) and not is_installed(reader)):
        return None
    return _definition(dotted)


def base_class(dotted: str, reader: Module) -> Class | Function | None:
    """A pattern that describes a model says nothing of its subclasses, so only whole packages are left unread."""
    return definition(dotted, reader) if is_in_declared_package(dotted) else any_definition(dotted)


def any_definition(dotted: str) -> Class | Function | None:
    """Also of a declared library, for a question that its declaration leaves open."""
    return None if is_never_read(canonical(dotted)) else _definition(dotted)


def library_name(cls: Class) -> str | None:
    package = installed_package(cls.module)
    stem = "" if cls.module.path.endswith("__init__.py") else cls.module.stem
    return None if package is None else canonical(".".join(filter(None, (package, stem, cls.name))))


@remembered(on_cycle=None, in_any_run=True)
def _definition(dotted: str) -> Class | Function | None:
    site = site_of(dotted)
    module = current().program.module(site.path) if site else None
    found = [each.value for each in module.global_definitions(site.name)] if site and module else []
    return found[0].target if len(found) == 1 and isinstance(found[0], Defined) else None
