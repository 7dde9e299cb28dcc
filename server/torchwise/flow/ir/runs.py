"""Conditions as small formulas, and a run of the program as the conditions that hold in it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchwise.flow.ir.inquiry import Frame, Inquiry
    from torchwise.flow.ir.values import Value


class Literal(NamedTuple):
    """`subject` is one of `values` or, without those, is true. Or not, unless it `holds`."""

    #: Stands for the value that is tested, whatever it is called.
    subject: Hashable
    values: frozenset[object] | None
    holds: bool
    #: It comes out the same on every turn of every loop.
    is_steady: bool
    #: What it comes to, if constants decide it.
    constant: bool | None = None

    def negated(self) -> Literal:
        return self._replace(holds=not self.holds, constant=None if self.constant is None else not self.constant)

    def decides(self, other: Literal) -> bool | None:
        """What `other` comes to where this holds."""
        verdict = self._decides_values(other.values) if self.subject == other.subject else None
        return None if verdict is None else verdict is other.holds

    def _decides_values(self, asked: frozenset[object] | None) -> bool | None:
        if self.values is None:
            return self.holds if asked is None else False if all(bool(each) != self.holds for each in asked) else None
        if not self.holds:
            return False if asked is not None and asked <= self.values else None
        verdicts = {bool(each) if asked is None else each in asked for each in self.values}
        return verdicts.pop() if len(verdicts) == 1 else None


class Junction(NamedTuple):
    #: `and`, or else `or`.
    needs_all: bool
    parts: tuple[Formula, ...]

    def negated(self) -> Junction:
        return Junction(not self.needs_all, tuple(part.negated() for part in self.parts))


Formula = Literal | Junction


def implied_by(formula: Formula) -> Iterator[Literal]:
    if isinstance(formula, Literal):
        yield formula
    elif formula.needs_all:
        yield from (each for part in formula.parts for each in implied_by(part))


def literals_in(formula: Formula) -> Iterator[Literal]:
    if isinstance(formula, Literal):
        yield formula
    else:
        yield from (each for part in formula.parts for each in literals_in(part))


def evaluate(formula: Formula, given: Sequence[Literal]) -> bool | None:
    """What is given goes before constants, so a branch that a flag has switched off can be looked into."""
    if isinstance(formula, Literal):
        verdicts = (each.decides(formula) for each in given)
        return next((each for each in verdicts if each is not None), formula.constant)
    found = {evaluate(part, given) for part in formula.parts}
    decisive = not formula.needs_all
    return decisive if decisive in found else None if None in found else not decisive


@dataclass
class Run:
    """An inquiry that has one sees only the code that can run when its `literals` hold."""

    #: Assumes nothing. Tests are turned into formulas there, so that these mean the same in every run.
    outer: Inquiry
    #: A place that the run reaches.
    place: Value | None
    literals: tuple[Literal, ...]
    #: The calls by which it gets into that place's function. None allows all.
    entrances: tuple[Frame, ...] | None = None
    #: The calls of that function that an answer took into account.
    used_entrances: dict[Frame, None] = field(default_factory=dict)
    #: For each subject that the run leaves open, the choices that hung on it.
    open_choices: dict[Hashable, dict[Hashable, Literal]] = field(default_factory=dict)
