"""What the libraries around torch do, one file each. The tables of `spec/` add these to what torch itself does."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import TypeVar

from torchwise.spec.library import Library

T = TypeVar("T")


def declared(part: Callable[[Library], Iterable[T]]) -> list[T]:
    """One part of every library's declaration."""
    return [each for library in _libraries() for each in part(library)]


def matcher(part: Callable[[Library], Iterable[str]], *own: str) -> Callable[[str], bool]:
    """Whether a qualified name is one that the libraries' patterns, or `own`, describe."""
    pattern = re.compile("|".join(f"(?:{each})" for each in (*own, *declared(part))))
    return lambda dotted: pattern.fullmatch(dotted) is not None


@cache
def _libraries() -> list[Library]:
    modules = (importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}."))
    return [module.LIBRARY for module in modules]
