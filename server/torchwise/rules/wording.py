"""Words for what the rules about calls and attributes have in common."""

from __future__ import annotations

from collections.abc import Iterable

from torchwise.flow.resolve.names import qualified_name
from torchwise.flow.tensors.python_types.typed import Typed
from torchwise.rules.rule import Related
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import missing_parts


def described(typed: Typed) -> str:
    """Completes "`x` is"."""
    if typed.name == table.CLASS:
        return f"the class `{typed.cls.name if typed.cls else qualified_name(typed.origin).rpartition('.')[2]}`"
    if typed.name == table.LIST and typed.parts:
        return f"a whole batch, a list of {len(typed.parts)}"
    name = typed.cls.name if typed.cls else typed.name.rpartition(".")[2]
    if missing_parts(typed.name):
        return f"a `{name}`"
    return table.DESCRIPTIONS.get(typed.name) or f"an instance of `{name}`"


def origin_of(typed: Typed) -> Related:
    if typed.name == table.NONE and typed.origin.value is typed.origin.value.function.body.entry:
        return Related(typed.origin, "This returns nothing")
    return Related(typed.origin, "It comes from here")


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The one name that a slip of the hand would turn into this one."""
    from difflib import SequenceMatcher, get_close_matches

    options = sorted(each for each in known if each != name)
    bare = name.replace("_", "").lower()
    if alike := [each for each in options if each.replace("_", "").lower() == bare]:
        return max(alike, key=lambda each: SequenceMatcher(None, name, each).ratio())
    close = get_close_matches(name, options, n=2, cutoff=0.8)
    return (
        close[0] if close and len({SequenceMatcher(None, each, name).ratio() for each in close}) == len(close) else None
    )
