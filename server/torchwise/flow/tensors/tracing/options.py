"""The options of a command line. Each may be anything, and its default is only its usual value."""

from __future__ import annotations

from typing import Any

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Call, Const, Name
from torchwise.spec.shapes.abstract import Unknown
from torchwise.spec.shapes.sizes import fresh

PARSER = "argparse.ArgumentParser"


class Options(Unknown):
    __slots__ = ("_declarer", "_defaults")

    def __init__(self, declarer: Function) -> None:
        super().__init__("args")
        self._declarer = declarer
        self._defaults: dict[object, int] | None = None

    def member(self, key: object, spelling: str) -> Any:
        if self._defaults is None:
            self._defaults = {} if self._declarer.mentions("set_defaults") else _integer_defaults(self._declarer)
        if key not in self.members and key in self._defaults:
            self.members[key] = fresh(f"args{spelling}", usual=self._defaults.pop(key))
        return super().member(key, spelling)

    def forget(self, key: object) -> None:
        self.members[key] = Unknown()

    def forget_defaults(self) -> None:
        self.members, self._defaults = {}, {}


def _integer_defaults(function: Function) -> dict[object, int]:
    found: dict[object, int | None] = {}
    for call in (each.parent for each in function.body.attributes_named("add_argument")):
        if isinstance(call, Call):
            names = [call.keywords["dest"]] if "dest" in call.keywords else call.args
            flags = sorted((str(each.value) for each in names if isinstance(each, Const)), key=lambda f: f[:2] != "--")
            default, kind = call.keywords.get("default"), call.keywords.get("type")
            is_integer = isinstance(kind, Name) and kind.name == "int" and "nargs" not in call.keywords
            value = default.value if is_integer and isinstance(default, Const) else None
            for name in (each.lstrip("-").replace("-", "_") for each in flags[:1]):
                found[name] = value if isinstance(value, int) and name not in found else None
    return {name: value for name, value in found.items() if value is not None}
