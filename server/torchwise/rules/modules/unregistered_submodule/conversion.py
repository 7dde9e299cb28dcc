"""Edits that turn a plain list or dict into the container that registers its members."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes
from torchwise.fixes.imports import spell
from torchwise.fixes.last_activation import joined
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Const, Value
from torchwise.flow.models import members
from torchwise.flow.resolve import containers, kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.modules import MODULE_ATTRIBUTES


def registering_class(container: Ref, held: Sequence[Ref]) -> str | None:
    """`torch.nn.ModuleList` or its kin, if one of them accepts everything that the container holds."""
    are_parameters = [callee_name(each) == members.PARAMETER for each in held]
    are_modules = [kinds.is_module(each) or members.content(each) > members.Content.UNKNOWN for each in held]
    if callee_name(container) in ("collections.defaultdict", "collections.deque"):
        return None
    if not (all(are_parameters) or (all(are_modules) and not any(are_parameters))):
        return None
    is_mapping = containers.is_mapping(container)
    if is_mapping and not all(map(_is_valid_key, _keys(container))):
        return None
    return f"torch.nn.{'Parameter' if all(are_parameters) else 'Module'}{'Dict' if is_mapping else 'List'}"


def convert(value: Value, dotted: str) -> Changes:
    """`[]` to `nn.ModuleList()`, and `layers` to `nn.ModuleList(layers)`."""
    spelling = spell(dotted, value)
    is_empty = (isinstance(value, Collection) and not value.items) or (
        isinstance(value, Call) and members.is_plain_container(Ref(value)) and not value.arguments
    )
    edit = (
        expressions.replace(value, f"{spelling.text}()") if is_empty else expressions.wrap_in_call(value, spelling.text)
    )
    return joined([edit, spelling.changes])


def _keys(container: Ref) -> list[Ref]:
    found: list[Ref] = []
    for entry in members.entries(container):
        where = entry.where
        keys = where.keys if isinstance(where, Collection) else [getattr(getattr(where, "target", None), "index", None)]
        found += (entry.value.at(key) for key in keys if key)
    return found


def _is_valid_key(key: Ref) -> bool:
    if isinstance(key.value, Const):
        text = key.value.value
        return isinstance(text, str) and text != "" and "." not in text and text not in MODULE_ATTRIBUTES
    return kinds.kinds(key) <= {Kind.STRING, Kind.UNKNOWN}
