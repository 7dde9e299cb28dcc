"""Statements that keep a model's weights without copying them."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Branch, Call, Collection, Definition, Element, Item, Op, Read, Store, Value
from torchwise.flow.resolve import calls, kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind

_SHALLOW_COPIES = frozenset({"dict", "collections.OrderedDict", "copy.copy"})
_ORDERINGS = frozenset({"<", ">", "<=", ">="})


class Snapshot(NamedTuple):
    #: The state dict, a shallow copy of it, or the model itself.
    value: Value
    model: Value
    #: The assignment or `append` that keeps it.
    keeper: Value

    @property
    def is_history(self) -> bool:
        """Each turn of a loop adds one."""
        keeper = self.keeper
        is_by_key = isinstance(keeper, Store) and isinstance(keeper.target, Item) and keeper.path is None
        return bool(keeper.loops()) and (is_by_key or isinstance(keeper, Call))

    @property
    def is_best(self) -> bool:
        """It is taken when a score beats a record, which a caller may test for a method."""
        is_method = isinstance(self.keeper, Store) and self.keeper.function.owner is not None
        sites = (site for each in (nesting.contexts(self.keeper) if is_method else ()) for site in nesting.sites(each))
        return _is_record(self.keeper) or any(_is_record(site.value) for site in sites)


def of_weights(call: Call) -> Snapshot | None:
    if call.name != "state_dict" or call.receiver is None or callee_name(call) or calls.is_super_call(call):
        return None
    value: Value = call
    while copy := _shallow_copy(value):
        value = copy
    keeper = value.parent
    while isinstance(keeper, Collection):
        keeper = keeper.parent
    if not (isinstance(keeper, Definition) or (isinstance(keeper, Call) and keeper.name == "append")):
        return None
    is_model = kinds.kind(call.receiver) in (Kind.MODULE, Kind.UNKNOWN) and not calls.callees(call)
    return Snapshot(value, call.receiver, keeper) if is_model else None


def _shallow_copy(value: Value) -> Value | None:
    use = value.parent
    if isinstance(use, Call):
        return use if callee_name(use) in _SHALLOW_COPIES and use.arguments == [value] and use.args else None
    if not (isinstance(use, Attr) and isinstance(call := use.parent, Call)):
        return None
    if use.name == "items" and isinstance(call.parent, Element):
        built = (each for each in value.statement.values if isinstance(each, Collection) and each.form == "dict")
        return next((each for each in built if not each.is_exact and _is_same_tensor(each.items[0])), None)
    return call if use.name == "copy" else None


def _is_same_tensor(item: Value) -> bool:
    """`v`, `v.detach()` or `v.data`."""
    while isinstance(item, Call | Attr) and item.name in ("detach", "data"):
        item = item.children()[0]
    return not item.children()


def of_model(definition: Definition) -> Snapshot | None:
    model = definition.value
    if not (isinstance(model, Read) and model.path and definition.block and definition.loops()):
        return None
    is_chosen = definition.guards() and _is_record(definition) and kinds.is_module(model)
    return Snapshot(model, model, definition) if is_chosen else None


def _is_record(keeper: Value) -> bool:
    """It runs when a score beats a record, which is updated too."""
    if not any(isinstance(each, Op) and each.operator in _ORDERINGS for each in keeper.function.body.values):
        return False
    tests = (each for guard in keeper.guards() for each in nesting.ingredients(Ref(guard.test)))
    orderings = [each.value for each in tests if isinstance(each.value, Op) and each.value.operator in _ORDERINGS]
    compared = {each.path for op in orderings for each in op.walk() if isinstance(each, Read) and each.path}
    return bool(compared) and any(
        isinstance(each, Definition) and each.path in compared and _sets_record(each, keeper)
        for each in keeper.function.body.values
    )


def _sets_record(definition: Definition, keeper: Value) -> bool:
    if isinstance(definition.value, Call) and definition.value.name in ("max", "min"):
        return True
    branch = next((each for each in keeper.blocks() if isinstance(each, Branch)), None)
    is_counter = isinstance(definition.value, Op) and definition.value.in_place
    return branch is not None and branch.holds(definition) and not is_counter
