"""Which rules run, and at what level."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torchwise.engine.catalogue import INPUT_FAULTS, UnknownNameError, catalogue
from torchwise.rules.rule import Severity


class Choice(NamedTuple):
    """One source of choices: a settings file, the command line, or a file's own ignores."""

    select: Sequence[str] | None = None
    extend_select: Sequence[str] = ()
    ignore: Sequence[str] = ()


class Selection(NamedTuple):
    names: frozenset[str]
    #: Levels that the user has set. They replace a finding's own.
    levels: frozenset[tuple[str, Severity]] = frozenset()

    def level(self, name: str, lowered: Severity | None = None) -> Severity:
        level = dict(self.levels).get(name) or lowered or catalogue()[name].severity
        return Severity.WARNING if level is Severity.OFF else level


def select(choices: Iterable[Choice] = (), levels: Mapping[str, Severity] | None = None) -> Selection:
    """Later choices win. Within one, a rule's own name wins over its group, and a group over ALL."""
    levels = levels or {}
    enabled = {name for name, entry in catalogue().items() if levels.get(name, entry.severity) is not Severity.OFF}
    for choice in choices:
        if choice.select is not None:
            enabled &= set(INPUT_FAULTS)
        wanted = [(selector, True) for selector in (*(choice.select or ()), *choice.extend_select)]
        for selector, is_wanted in sorted([*wanted, *((each, False) for each in choice.ignore)], key=_precedence):
            names = expand(selector)
            if is_wanted:
                enabled |= {name for name in names if name == selector or levels.get(name) is not Severity.OFF}
            else:
                enabled -= names if selector != "ALL" else names - set(INPUT_FAULTS)
    return Selection(frozenset(enabled), frozenset(levels.items()))


def expand(selector: str) -> set[str]:
    entries = catalogue().values()
    names = {entry.name for entry in entries if selector in ("ALL", entry.group, entry.name)}
    if not names:
        raise UnknownNameError("rule or group", selector, ["ALL", *catalogue(), *(entry.group for entry in entries)])
    return names


def _precedence(item: tuple[str, bool]) -> tuple[int, bool]:
    selector, is_wanted = item
    return (selector != "ALL") + (selector in catalogue()), not is_wanted
