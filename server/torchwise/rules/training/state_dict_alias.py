from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.fixes import expressions, imports
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import (
    Attr,
    Binding,
    Branch,
    Call,
    Collection,
    Definition,
    Element,
    Item,
    Name,
    Op,
    Read,
    Return,
    Store,
    Value,
)
from torchwise.flow.models import modes
from torchwise.flow.resolve import attributes, calls, classes, kinds, objects, roles, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, ownership
from torchwise.flow.training.events import Action
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind

_SHALLOW_COPIES = frozenset({"dict", "collections.OrderedDict", "copy.copy"})
_COMPARISONS = frozenset({"torch.equal", "torch.allclose", "torch.testing.assert_close", "torch.dist"})
_ORDERINGS = frozenset({"<", ">", "<=", ">="})


class _Snapshot(NamedTuple):
    #: The state dict, a shallow copy of it, or the model itself.
    value: Value
    model: Value
    #: The assignment or `append` that keeps it.
    keeper: Value


@rule(Severity.WARNING, needs={"state_dict", "for", "while"}, fixes=["deepcopy"])
def state_dict_alias(subject: Call | Definition) -> Iterator[Finding]:
    """Weights that are kept for later still belong to the model that goes on training.

    ## Why it matters
    `state_dict()` returns the model's own tensors, and `best = model` copies nothing. Each optimizer step changes them
    in place, so the "best" weights end up as the last ones, and loading them back does nothing. `.copy()` and `dict()`
    copy only the dictionary.

    ## Example
    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10):
        optimizer.step()
        score = validate()
        if score > best_score:
            best_score, best_weights = score, model.state_dict()
    model.load_state_dict(best_weights)
    ```

    ## Instead
    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10):
        optimizer.step()
        score = validate()
        if score > best_score:
            best_score, best_weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    ```

    ## When to ignore
    When you want a live view of the weights, as a moving average does.
    """
    snapshot = _of_weights(subject) if isinstance(subject, Call) else _of_model(subject)
    found = _damage(snapshot) if snapshot else None
    if snapshot is None or found is None:
        return
    change, use = found
    shares = f"is {quote(snapshot.model)} itself" if snapshot.value is snapshot.model else "shares the model's tensors"
    kept = snapshot.keeper if snapshot.value is snapshot.model else snapshot.value
    yield Finding(
        snapshot.value,
        f"{quote(kept)} {shares}, so what is kept here changes with the model; use `copy.deepcopy`",
        related=[Related(change, "The weights change here"), Related(use, "The changed weights are used here")],
        fixes=[_fix(snapshot)],
    )


def _of_weights(call: Call) -> _Snapshot | None:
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
    return _Snapshot(value, call.receiver, keeper) if is_model else None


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


def _of_model(definition: Definition) -> _Snapshot | None:
    model = definition.value
    if not (isinstance(model, Read) and model.path and definition.block and definition.loops()):
        return None
    is_chosen = definition.guards() and _is_record(definition) and kinds.is_module(model)
    return _Snapshot(model, model, definition) if is_chosen else None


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


def _damage(snapshot: _Snapshot) -> tuple[Value | None, Value] | None:
    """The step that changes the weights, and the later use that counts on the old ones."""
    keeper = snapshot.keeper
    followed = uses.follow(snapshot.value, _tensors_in)
    if any(_replaces_entry(use.consumer) and _is_soon(use, keeper) for use in followed.uses if not use.wrapping):
        return None
    is_chosen = _is_record(keeper) or _is_called_on_record(keeper)
    is_history = bool(keeper.loops()) and (isinstance(keeper, Call) or _is_stored_by_key(keeper))
    relying = [use.consumer for use in followed.uses if _relies_on_copy(use, snapshot, is_chosen or is_history)]
    relying += [each.value for each in followed.escapes if is_chosen]
    if not relying:
        return None
    for context in modes.contexts(Ref(keeper)):
        for change in _changes(context, snapshot, relying):
            if use := _use_after(change, snapshot, relying, is_history):
                return change.value, use
    elsewhere = [each for each in relying if each.function is not keeper.function]
    is_kept_by_object = isinstance(keeper, Store) and attributes.enclosing_class(keeper.function)
    if is_chosen and is_kept_by_object and elsewhere and not _is_replaced_each_turn(snapshot):
        return None, elsewhere[0]  # a record is kept in order to go on training
    return None


def _replaces_entry(use: Value) -> bool:
    """`weights[key] = weights[key].clone()`, or a write through the live view."""
    return isinstance(use, Item) and isinstance(use.parent, Store) and use.parent.target is use


def _is_soon(use: uses.Use, keeper: Value) -> bool:
    """It may come before the next step. After the loop that takes the snapshot, it is too late."""
    site = nesting.sites(use.ref.at(use.consumer))[-1].value
    return site.function is not keeper.function or all(loop.holds(site) for loop in keeper.loops()[-1:])


def _is_called_on_record(keeper: Value) -> bool:
    if not isinstance(keeper, Store) or keeper.function.owner is None:
        return False
    return any(
        _is_record(site.value) for context in modes.contexts(Ref(keeper)) for site in nesting.sites(context)[1:2]
    )


def _is_stored_by_key(keeper: Value) -> bool:
    return isinstance(keeper, Store) and isinstance(keeper.target, Item) and keeper.path is None


def _is_replaced_each_turn(snapshot: _Snapshot) -> bool:
    return any(_makes_anew(each, snapshot) for each in sources.trail(snapshot.model, into_callers=False))


def _tensors_in(use: uses.Use) -> list[Ref]:
    is_entry = isinstance(use.consumer, Item) and use.consumer.base is use.ref.value
    return [use.ref.at(use.consumer)] if is_entry else []


def _relies_on_copy(use: uses.Use, snapshot: _Snapshot, is_selected: bool) -> bool:
    """Without a sign that this state was selected, only a use that is pointless for a live view counts."""
    consumer = use.consumer
    if (isinstance(consumer, Op) and consumer.operator in ("is", "is not")) or isinstance(consumer, Branch):
        return False
    if is_selected:
        return (callee_name(consumer) != "len" and not isinstance(consumer.parent, Store | None)) or isinstance(
            consumer, Call
        )
    if not isinstance(consumer, Call):
        return False
    if consumer.name == "load_state_dict" and consumer.receiver:
        return ownership.is_same(use.ref.at(consumer.receiver), Ref(snapshot.model))
    others = [use.ref.at(each) for each in consumer.args[:2] if each is not use.ref.value]
    return callee_name(consumer) in _COMPARISONS and any(_is_live_weight(each, snapshot) for each in others)


def _is_live_weight(ref: Ref, snapshot: _Snapshot) -> bool:
    taken = (each.value for each in nesting.ingredients(ref))
    holders = [each.value for value in taken if isinstance(value, Item) for each in sources.sources(ref.at(value.base))]
    return any(
        isinstance(each, Call)
        and each.name == "state_dict"
        and each.receiver
        and ownership.is_same(Ref(each.receiver), Ref(snapshot.model))
        for each in holders
    )


def _changes(keeper: Ref, snapshot: _Snapshot, relying: list[Value]) -> list[Ref]:
    model = keeper.at(snapshot.model)
    made = {each.value for each in objects.objects(model) if isinstance(each.value, Call | Element)}

    def changes(step: Ref) -> bool:
        return step.value not in relying and _writes(step, model)

    def ends(step: Ref) -> bool:
        return changes(step) or step.value in made or _makes_anew(step, snapshot)

    return [
        hit
        for hit in paths.look_ahead(keeper, ends, into_callers=_outlives_call(snapshot, relying)).hits
        if changes(hit)
    ]


def _outlives_call(snapshot: _Snapshot, relying: list[Value]) -> bool:
    keeper, function = snapshot.keeper, snapshot.keeper.function
    is_local = isinstance(keeper, Binding) and keeper.name not in function.body.shared_names
    if isinstance(keeper, Store) and isinstance(keeper.target, Item) and isinstance(holder := keeper.target.base, Name):
        is_local = all(each and isinstance(each.value, Collection) for each in holder.definitions)
    return not is_local or any(each.function is not function or isinstance(each, Return) for each in relying)


def _makes_anew(step: Ref, snapshot: _Snapshot) -> bool:
    """On each turn of a loop, it binds the model's name to another model."""
    definition = step.value
    if not (isinstance(definition, Definition) and definition.path == getattr(snapshot.model, "path", None)):
        return False
    is_same = isinstance(call := definition.value, Call) and getattr(call.receiver, "path", None) == definition.path
    return bool(definition.loops()) and not is_same


def _writes(step: Ref, model: Ref) -> bool:
    call = step.value
    if isinstance(call, Call) and call.name == "load_state_dict" and call.receiver:
        return ownership.is_same(step.at(call.receiver), model) and not roles.expects_failure(call)
    event = events.event(step)
    if event is None or event.action is not Action.STEP or event.subject is None:
        return False
    return ownership.owns(event.subject, model) or not ownership.weights_of(event.subject).is_complete


def _use_after(change: Ref, snapshot: _Snapshot, relying: list[Value], is_history: bool) -> Value | None:
    steps = {paths.step_of(each): each for each in relying}

    def ends(step: Ref) -> bool:
        return step.value in steps or (step.value is snapshot.keeper and not is_history)

    found = paths.look_ahead(change, ends)
    return next((steps[hit.value] for hit in found.hits if hit.value in steps), None)


def _may_hold_graph(model: Value) -> bool:
    """`deepcopy` refuses a computed tensor, such as a kept activation or the weight of the old `weight_norm`."""
    forwards = [
        found for cls in objects.classes_of(model) if (found := classes.method(classes.lineage(cls), "forward"))
    ]
    stores = (each for forward in forwards for each in forward.body.values if isinstance(each, Store))
    files = dict.fromkeys(each.module for each in (model.function, *forwards))
    is_normed = any(file.mentioning(word) for file in files for word in ("weight_norm", "spectral_norm"))
    return is_normed or any(isinstance(each.target, Attr) and kinds.is_tensor(each.value) for each in stores)


def _fix(snapshot: _Snapshot) -> Fix | None:
    if snapshot.value is snapshot.model and _may_hold_graph(snapshot.model):
        return None
    deepcopy = imports.spell("copy.deepcopy", snapshot.value)
    edit = expressions.wrap_in_call(snapshot.value, deepcopy.text)
    return unsafe("deepcopy", f"Keep a copy, with `{deepcopy.text}`", edit, deepcopy.changes)
