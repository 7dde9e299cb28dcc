"""Looks up the generated tables of what torch's callables take, and of which attributes its objects have.

A signature is written as its parameters, then `>result`. A name may follow `*` or `**`, `.` for keyword-only, or `+`
for sizes that may also be given one by one. After it come `=` if it has a default, and `:` with a `Want`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from functools import cache
from importlib import resources
from typing import NamedTuple

#: The first release that `former.tsv` was read from.
OLDEST_TORCH = (1, 1)
#: Keywords of releases before that one. Old tutorials still have them.
ANCIENT_KEYWORDS = frozenset(
    {"retain_variables", "device_id", "means", "seq", "sizes", "tensor", "dimension", "data_tensor", "target_tensor"}
)
#: Native functions take NumPy's names too.
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input", "x1": "input", "x2": "other"}


class Want(enum.Enum):
    ANYTHING = ""
    TENSOR = "T"
    TENSOR_OR_NUMBER = "N"
    TENSORS = "L"
    INTEGERS = "I"
    INTEGER = "J"
    SIZES = "Z"
    DTYPE = "Y"
    ARRAY = "A"
    NUMBERS = "V"
    RATE = "R"
    STATE_PAIR = "H"
    MODULE = "M"
    MODULES = "S"
    PARAMETERS = "P"
    OPTIMIZER = "O"
    STATE_DICT = "D"
    FILE = "F"


class Parameter(NamedTuple):
    name: str
    has_default: bool = False
    want: Want = Want.ANYTHING


class Problem(enum.Enum):
    UNKNOWN_KEYWORD = enum.auto()
    TOO_MANY = enum.auto()
    REPEATED = enum.auto()
    MISSING = enum.auto()


class Misfit(NamedTuple):
    problem: Problem
    names: Sequence[str] = ()


class Signature(NamedTuple):
    positional: Sequence[Parameter]
    keyword_only: Sequence[Parameter] = ()
    #: Takes further positional arguments.
    rest: Parameter | None = None
    takes_any_keyword: bool = False
    result: str = ""
    is_native: bool = False

    @property
    def names(self) -> list[str]:
        return [each.name for each in (*self.positional, *self.keyword_only)]

    def bind(self, count: int, keywords: Sequence[str]) -> list[Parameter] | Misfit:
        """The parameter for each of `count` positional arguments, then for each keyword. "**" may hold any."""
        bound = list(self.positional[:count])
        if count > len(bound):
            if self.rest is None:
                return Misfit(Problem.TOO_MANY)
            bound += [self.rest] * (count - len(bound))
        left = {each.name: each for each in (*self.positional[count:], *self.keyword_only)}
        for keyword in keywords:
            spellings = (keyword, _ALIASES.get(keyword, "")) if self.is_native else (keyword,)
            if found := next((left.pop(each) for each in spellings if each in left), None):
                bound.append(found)
            elif keyword in self.names:
                return Misfit(Problem.REPEATED, [keyword])
            elif self.takes_any_keyword or keyword == "**":
                bound.append(Parameter(keyword))
            else:
                return Misfit(Problem.UNKNOWN_KEYWORD, [keyword])
        missing = [name for name, each in left.items() if not each.has_default]
        return Misfit(Problem.MISSING, missing) if missing and "**" not in keywords else bound


@cache
def signatures(name: str) -> Sequence[Signature]:
    """The overloads of a function, of a class's constructor or of `Class.method`. Empty if they are not known."""
    return tuple(map(parse, _table("signatures.tsv").get(name, ())))


def former_signatures(name: str) -> Sequence[Signature]:
    """Those that only older releases had."""
    return tuple(map(parse, _table("former.tsv").get(f"{name}()", ())))


@cache
def members(name: str) -> frozenset[str]:
    """The public attributes of a namespace or of a class's instances, with a few special methods."""
    base, names = _table("members.tsv").get(name, ("-", ""))
    return frozenset(names.split()) | (members(base) if base != "-" else frozenset())


def former_members(name: str) -> list[str]:
    """Those that only older releases had."""
    return " ".join(_table("former.tsv").get(name, ())).split()


def parse(text: str) -> Signature:
    positional, keyword_only = list[Parameter](), list[Parameter]()
    rest, result, words = None, "", text.split()
    for word in (each for each in words if each not in ("-", "native") and not each.startswith("**")):
        head, _, want = word.partition(":")
        parameter = Parameter(head.strip("*+.>="), head.endswith("="), Want(want))
        if word[0] == ">":
            result = parameter.name
        elif word[0] != "*":
            (keyword_only if word[0] == "." else positional).append(parameter)
        rest = parameter if word[0] in "*+" else rest
    return Signature(positional, keyword_only, rest, "**" in text, result, "native" in words)


@cache
def _table(file: str) -> dict[str, list[str]]:
    lines = resources.files("torchwise.spec.tables").joinpath(file).read_text(encoding="utf-8").splitlines()
    return {name: fields for name, *fields in (line.split("\t") for line in lines[1:])}
