"""What the analysis may ask about the source of installed packages. `project/` answers."""

from __future__ import annotations

from torchwise.flow.ir.inquiry import current, note_read
from torchwise.flow.ir.program import Site
from torchwise.flow.ir.source_files import Module


def site_of(callee: str) -> Site | None:
    note_read(("installed", callee))
    return current().program.resolver.site_of(callee)


def installed_package(module: Module) -> str | None:
    """The package of a file that is installed, and is none of the project's own."""
    package = current().program.resolver.package_of(module.path)
    return None if package is None or current().program.find_module("", 1, module) else package


def is_installed(module: Module) -> bool:
    return installed_package(module) is not None
