"""What a rule is made of. `docs/contributing.md` shows how to write one."""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, get_args, get_type_hints

from torchwise.fixes.fix import Fix
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Statement, Value
from torchwise.syntax.units import Place

Located = Value | Ref | Statement | Function | Class | Place

_LONGEST_QUOTE = 60


class Severity(enum.Enum):
    ERROR = "error"
    WARNING = "warning"
    HINT = "hint"
    OFF = "off"


class Related(NamedTuple):
    """The other end of a fault. It may lie in another file, and is left out if `at` is None."""

    at: Located | None
    message: str
    #: The fault needs it to run. Pass False for a place that is shown because it is skipped, or for comparison.
    is_witness: bool = True


@dataclass(frozen=True)
class Finding:
    #: Must lie in the file of the rule's subject.
    at: Located
    message: str
    related: Sequence[Related] = ()
    #: The first is the one that `--fix` applies, if its safety allows. None entries are skipped.
    fixes: Sequence[Fix | None] = ()
    #: Lowers the rule's level for a finding that does less harm than the rule's others.
    severity: Severity | None = None
    #: A finding that is only presumed is no error, and has no safe fix.
    certainty: Certainty = Certainty.PROVEN
    #: Further places that must run for the fault to arise. Give a `Ref` where it matters who the caller is.
    witnesses: Sequence[Located | None] = ()


@dataclass(frozen=True, eq=False)
class Rule:
    check: Callable[[Any], Iterable[Finding]]
    severity: Severity
    on: frozenset[str]
    needs: frozenset[str]
    fixes: tuple[str, ...]
    yields_to: tuple[str, ...]

    @cached_property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")

    @property
    def group(self) -> str:
        return self.check.__module__.split(".")[-2]

    @property
    def page(self) -> str:
        return inspect.getdoc(self.check) or ""

    @cached_property
    def subjects(self) -> tuple[type, ...]:
        """The types of its one parameter."""
        hint = next(iter(get_type_hints(self.check).values()))
        return get_args(hint) or (hint,)


def rule(
    severity: Severity,
    *,
    on: Iterable[str] = (),
    needs: Iterable[str] = (),
    fixes: Sequence[str] = (),
    yields_to: Sequence[str] = (),
) -> Callable[[Callable[[Any], Iterable[Finding]]], Rule]:
    """Makes a rule of a function. Its name is the rule's name, and its docstring is the rule's page.

    The function is called for each `Function`, `Class` or value of the type that its parameter is annotated with.

    on: for a `Call`, `Attr` or `Name`, the last names that it is called for. Import aliases are seen through.
    needs: words of which the unit's text must hold one. With `on`, this spares parsing units that cannot matter.
    fixes: the kinds of fix that it offers.
    yields_to: rules that report the root cause. A finding that shares a place with one of theirs is dropped.
    """
    return lambda check: Rule(check, severity, frozenset(on), frozenset(needs), tuple(fixes), tuple(yields_to))


def place_of(located: Located) -> Place:
    if isinstance(located, Place):
        return located
    return located.value.place if isinstance(located, Ref) else located.place


def quote(located: Located) -> str:
    """The user's code for a message: in backticks, on one line, and shortened if it is long."""
    text = re.sub(r"(?<=[(\[]) | (?=[)\].])", "", " ".join(place_of(located).text.split())).replace("`", "'")
    half = _LONGEST_QUOTE // 2
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else f"`{text[:half]}…{text[1 - half :]}`"
