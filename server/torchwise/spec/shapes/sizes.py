"""A size is an integer, or simple arithmetic on symbols."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Role(enum.Enum):
    BATCH = "batch"
    #: What a layer was built to give, whatever its input.
    FEATURES = "features"


class Dim(int):
    """An integer with an identity, so that two sizes that are equal by chance can be told apart."""

    role: Role | None = None


@dataclass(eq=False, slots=True)
class Symbol:
    name: str = ""
    role: Role | None = None
    #: What it is unless something unusual happens: a full batch, or an option's default.
    usual: int | None = None
    #: It is seen to take its usual value on every run.
    is_sure: bool = False
    #: The program looks at it, so it may keep any value away.
    is_tested: bool = False


class Floor(NamedTuple):
    top: Size
    bottom: Size


_Term = frozenset[tuple[Symbol | Floor, int]]
_CONSTANT: _Term = frozenset()
_MOST_TERMS = 12


class Formula:
    """A polynomial that is not constant. Its value is an integer."""

    __slots__ = ("terms",)

    def __init__(self, terms: dict[_Term, int]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Size) -> Size:
        return _collected([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        theirs = _terms(other).items()
        return _collected((_times(a, b), m * n) for a, m in self.terms.items() for b, n in theirs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        if (exact := quotient(self, other)) is not None:
            return exact
        if not isinstance(other, int) or other < 1:
            return _atom(Floor(self, other))
        whole = _collected((term, n // other) for term, n in self.terms.items() if n % other == 0 or not term)
        rest = self - whole * other
        return whole if isinstance(rest, int) else whole + _atom(Floor(rest, other))

    def __rfloordiv__(self, other: int) -> Size:
        return _atom(Floor(other, self))

    def __str__(self) -> str:
        return spelled(self) if all(each.name for each in symbols(self)) else "?"


Size = int | Formula


def fresh(name: str = "", role: Role | None = None, usual: int | None = None, *, is_sure: bool = False) -> Formula:
    return _atom(Symbol(name, role, usual, is_sure))


def spelled(size: Size) -> str:
    """A symbol without a name is `?`."""
    parts = sorted((not term, n < 0, _term_text(term, abs(n))) for term, n in _terms(size).items())
    return " ".join(f"{'-' if is_negative else '+'} {text}" for _, is_negative, text in parts).removeprefix("+ ")


def with_role(size: Size, role: Role | None) -> Size:
    if not isinstance(size, int):
        return size
    marked = Dim(size)
    marked.role = role
    return marked


def role_of(size: Size) -> Role | None:
    if isinstance(size, int):
        return getattr(size, "role", None)
    symbol = next(symbols(size))
    return symbol.role if symbol.role and size == _atom(symbol) else None


def symbols(size: Size) -> Iterator[Symbol]:
    for atom, _ in (factor for term in _terms(size) for factor in term):
        yield from (atom,) if isinstance(atom, Symbol) else (*symbols(atom.top), *symbols(atom.bottom))


def product(sizes: Iterable[Size]) -> Size:
    """A single size keeps its identity."""
    found = [each for each in sizes if each != 1]
    total: Size = found[0] if found else 1
    for each in found[1:]:
        total = total * each
    return total


def quotient(top: Size, bottom: Size) -> Size | None:
    """None unless the division is exact for every value of the symbols."""
    if bottom == 0:
        return None
    ours, theirs = _terms(top), _terms(bottom)
    divisor, factor = next(iter(theirs.items()))
    candidates = [
        (_times(term, frozenset((atom, -power) for atom, power in divisor)), n // factor)
        for term, n in ours.items()
        if n % factor == 0
    ]
    whole = [each for each in candidates if all(power > 0 for _, power in each[0])]
    guesses = [_collected(whole), *(_collected([each]) for each in whole if len(theirs) > 1)]
    return next((each for each in guesses if each * bottom == top), None)


def always_differ(first: Size, second: Size) -> bool:
    gap = first - second
    if isinstance(gap, Formula) and gap.terms.get(_CONSTANT, 0) % math.gcd(
        *(n for term, n in gap.terms.items() if term)
    ):
        return True
    if not all(each.name for each in symbols(first)):  # it may stand for another value on each turn of a loop
        return False
    if isinstance(gap, int):
        return gap != 0
    ours, theirs = _terms(first), _terms(second)
    term = next(iter(ours))
    return ours.keys() == theirs.keys() and first * theirs[term] == second * ours[term]


def usual(size: Size) -> int | None:
    if isinstance(size, int):
        return size
    total = 0
    for term, n in size.terms.items():
        values = [(_usual_atom(atom), power) for atom, power in term]
        if any(value is None for value, _ in values):
            return None
        total += n * math.prod(value**power for value, power in values if value is not None)
    return total


def may_be_short(size: Size) -> bool:
    """It depends on the size of a loader's batches, whose last one may be smaller."""
    return any(each.role is Role.BATCH and each.usual and not each.is_tested for each in symbols(size))


def _usual_atom(atom: Symbol | Floor) -> int | None:
    if isinstance(atom, Symbol):
        return None if atom.is_tested else atom.usual
    top, bottom = usual(atom.top), usual(atom.bottom)
    return top // bottom if top is not None and bottom else None


def _atom(atom: Symbol | Floor) -> Formula:
    return Formula({frozenset({(atom, 1)}): 1})


def _terms(size: Size) -> dict[_Term, int]:
    return size.terms if isinstance(size, Formula) else {_CONSTANT: size}


def _times(first: _Term, second: _Term) -> _Term:
    if not (first and second):
        return first or second
    powers = dict(first)
    for atom, power in second:
        powers[atom] = powers.get(atom, 0) + power
    return frozenset(each for each in powers.items() if each[1])


def _collected(terms: Iterable[tuple[_Term, int]]) -> Size:
    totals: dict[_Term, int] = {}
    for term, n in terms:
        totals[term] = totals.get(term, 0) + n
    kept = {term: n for term, n in totals.items() if n}
    if not any(kept):
        return kept.get(_CONSTANT, 0)
    return Formula(kept) if len(kept) <= _MOST_TERMS and all(_depth(each) < 8 for each in kept) else fresh()


def _depth(term: _Term) -> int:
    floors = (atom for atom, _ in term if isinstance(atom, Floor))
    return max((1 + _depth(inner) for each in floors for side in each for inner in _terms(side)), default=0)


def _term_text(term: _Term, factor: int) -> str:
    is_alone = factor == 1 and [power for _, power in term] == [1]
    names = sorted(_atom_text(atom, is_alone=is_alone) for atom, power in term for _ in range(power))
    return " * ".join(names if factor == 1 and names else [str(factor), *names])


def _atom_text(atom: Symbol | Floor, *, is_alone: bool) -> str:
    if isinstance(atom, Symbol):
        return atom.name or "?"
    text = " // ".join(f"({each})" if " " in str(each) else str(each) for each in atom)
    return text if is_alone else f"({text})"
