"""What the analysis may ask about the source of installed packages. `project/` answers."""

from __future__ import annotations

from typing import NamedTuple, Protocol, cast

from torchwise.flow.ir.inquiry import current, note_read
from torchwise.flow.ir.source_files import Module


class Site(NamedTuple):
    """Where a top-level class or function is written."""

    path: str
    name: str


class InstalledSource(Protocol):
    def site_of(self, callee: str) -> Site | None:
        """Of an installed class or function that gives a Module. None for any other, and until it is known."""

    def package_of(self, path: str) -> str | None:
        """The dotted name of the package that holds a file, if that lies on the environment's search path."""


def site_of(callee: str) -> Site | None:
    note_read(("installed", callee))
    return _source().site_of(callee)


def installed_package(module: Module) -> str | None:
    """The package of a file that is installed, and is none of the project's own."""
    package = _source().package_of(module.path)
    return None if package is None or current().program.find_module("", 1, module) else package


def is_installed(module: Module) -> bool:
    return installed_package(module) is not None


def _source() -> InstalledSource:
    return cast(InstalledSource, current().program._resolver)
