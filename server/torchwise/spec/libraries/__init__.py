"""What the libraries around torch do, one file each. The tables of `spec/` add these to what torch itself does."""

from __future__ import annotations

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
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


def lookup(part: Callable[[Library], Mapping[str, T]]) -> Callable[[str], T | None]:
    """What the libraries declare under the first pattern that describes a qualified name."""
    entries = declared(lambda each: part(each).items())

    @lru_cache(maxsize=4096)
    def find(dotted: str) -> T | None:
        return next((entry for pattern, entry in entries if re.fullmatch(pattern, dotted)), None) if dotted else None

    return find


def last_names(part: Callable[[Library], Iterable[str]]) -> frozenset[str]:
    """The names that end some patterns, each of which must end in a name or in `(?:a|choice|of_names)`."""
    endings = (re.findall(r"(?:\(\?:)?([\w|]+)\)?$", pattern)[0] for pattern in declared(part))
    return frozenset(name for ending in endings for name in ending.split("|"))


@cache
def _libraries() -> list[Library]:
    modules = (importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}."))
    return [module.LIBRARY for module in modules]
