"""The editor's own settings. They come on top of the project's, as the command line's flags do."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torchwise.engine.catalogue import UnknownNameError
from torchwise.engine.selection import Choice, expand

_KEYS = ("interpreter", "select", "extendSelect", "ignore", "inlayHints")


class Options(NamedTuple):
    interpreter: str | None = None
    choice: Choice = Choice()
    inlay_hints: bool = True


def parse_options(given: object, current: Options, complain: Callable[[str], None]) -> Options:
    """Settings that are all another tool's change nothing. A wrong name costs only itself."""
    if not isinstance(given, dict) or given.keys().isdisjoint(("torchwise", *_KEYS)):
        return current
    values = given.get("torchwise", given)
    if not isinstance(values, dict):
        return current
    select, extend, ignore = (
        _selectors(values.get(key), key, complain) for key in ("select", "extendSelect", "ignore")
    )
    # Many editors name the interpreter once, as they start the server.
    interpreter = str(values.get("interpreter", current.interpreter) or "") or None
    return Options(interpreter, Choice(select or None, extend, ignore), values.get("inlayHints") is not False)


def _selectors(value: object, key: str, complain: Callable[[str], None]) -> tuple[str, ...]:
    if value and not isinstance(value, list):
        complain(f"The editor's setting `torchwise.{key}` must be a list of rule or group names")
    known = []
    for name in map(str, value if isinstance(value, list) else ()):
        try:
            expand(name)
        except UnknownNameError as error:
            complain(f"{error} (setting `torchwise.{key}`)")
        else:
            known.append(name)
    return tuple(known)
