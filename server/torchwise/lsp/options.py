"""The editor's own settings. They come on top of the project's, as the command line's flags do."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.engine.selection import Choice
from torchwise.project.settings import parse_settings


class Options(NamedTuple):
    interpreter: str | None = None
    choice: Choice = Choice()
    inlay_hints: bool = True


def parse_options(given: object) -> Options:
    """Raises `ValueError` or `UnknownNameError`. Other keys belong to the client."""
    values = given.get("torchwise", given) if isinstance(given, dict) else None
    if not isinstance(values, dict):
        return Options()
    names = {"select": "select", "extendSelect": "extend-select", "ignore": "ignore"}
    choice = parse_settings({name: values[key] for key, name in names.items() if values.get(key)}, "").choice
    return Options(str(values.get("interpreter") or "") or None, choice, values.get("inlayHints") is not False)
