"""Whether a snapshot's weights change before a use that counts on the old ones."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Branch, Call, Definition, Element, Item, Op, Return, Store, Value
from torchwise.flow.resolve import attributes, objects, roles, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import events, ownership
from torchwise.flow.training.events import Action
from torchwise.rules.training.state_dict_alias.snapshots import Snapshot

_COMPARISONS = frozenset({"torch.equal", "torch.allclose", "torch.testing.assert_close", "torch.dist"})


def done_to(snapshot: Snapshot) -> tuple[Value | None, Value] | None:
    """The step that changes the weights, if we see it, and the later use."""
    keeper = snapshot.keeper
    followed = uses.follow(snapshot.value, _tensors_in)
    if any(_copies_in_time(use, keeper) for use in followed.uses):
        return None
    is_best = snapshot.is_best
    relying = [use.consumer for use in followed.uses if _relies_on_copy(use, snapshot, is_best or snapshot.is_history)]
    relying += [each.value for each in followed.escapes if is_best]
    elsewhere = [each for each in relying if each.function is not keeper.function]
    outlives_call = bool(elsewhere) or any(isinstance(each, Return) for each in relying) or _is_attribute(keeper)
    for context in nesting.contexts(keeper) if relying else ():
        for change in _changes(context, snapshot, relying, into_callers=outlives_call):
            if use := _use_after(change, snapshot, relying, followed.uses):
                return change.value, use
    # An object keeps a record in order to go on training, whether or not we see that.
    is_kept = is_best and isinstance(keeper, Store) and attributes.enclosing_class(keeper.function)
    trail = sources.trail(snapshot.model, into_callers=False)
    return (
        (None, elsewhere[0])
        if is_kept and elsewhere and not any(_makes_anew(each, snapshot) for each in trail)
        else None
    )


def _is_attribute(keeper: Value) -> bool:
    holder = keeper.target if isinstance(keeper, Store) else getattr(keeper, "receiver", None)
    return holder is not None and any(isinstance(each, Attr) for each in holder.walk())


def _tensors_in(use: uses.Use) -> list[Ref]:
    is_entry = isinstance(use.consumer, Item) and use.consumer.base is use.ref.value
    return [use.ref.at(use.consumer)] if is_entry else []


def _copies_in_time(use: uses.Use, keeper: Value) -> bool:
    """`weights[key] = weights[key].clone()`, or a write through the live view. After the loop it is too late."""
    entry = use.consumer
    if use.wrapping or not (isinstance(entry, Item) and getattr(entry.parent, "target", None) is entry):
        return False
    site = nesting.sites(use.ref.at(entry))[-1].value
    return site.function is not keeper.function or all(loop.holds(site) for loop in keeper.loops()[-1:])


def _relies_on_copy(use: uses.Use, snapshot: Snapshot, is_selected: bool) -> bool:
    """Without a sign that this state was selected, only a use that is pointless for a live view counts."""
    consumer = use.consumer
    if isinstance(consumer, Branch) or (isinstance(consumer, Op) and consumer.operator in ("is", "is not")):
        return False
    if not isinstance(consumer, Call):
        return is_selected and not isinstance(consumer.parent, Store | None)
    if is_selected or _is_method_of_model(use.ref.at(consumer), "load_state_dict", Ref(snapshot.model)):
        return callee_name(consumer) != "len"
    compared = nesting.inputs(use.ref.at(consumer)) if callee_name(consumer) in _COMPARISONS else ()
    others = (each for each in compared if each.value.statement is not snapshot.keeper.statement)
    return any(_is_method_of_model(each, "state_dict", Ref(snapshot.model)) for each in others)


def _is_method_of_model(ref: Ref, name: str, model: Ref) -> bool:
    call = ref.value
    if not (isinstance(call, Call) and call.name == name and call.receiver):
        return False
    return ownership.is_same(ref.at(call.receiver), model)


def _changes(keeper: Ref, snapshot: Snapshot, relying: list[Value], *, into_callers: bool) -> list[Ref]:
    model = keeper.at(snapshot.model)
    made = {each.value for each in objects.objects(model) if isinstance(each.value, Call | Element)}

    def changes(step: Ref) -> bool:
        if _is_method_of_model(step, "load_state_dict", model):
            return step.value not in relying and not roles.expects_failure(step.value)
        event = events.event(step)
        if event is None or event.action is not Action.STEP or event.subject is None:
            return False
        return ownership.owns(event.subject, model) or not ownership.weights_of(event.subject).is_complete

    def ends(step: Ref) -> bool:
        return changes(step) or step.value in made or _makes_anew(step, snapshot)

    return list(filter(changes, paths.look_ahead(keeper, ends, into_callers=into_callers).hits))


def _makes_anew(step: Ref, snapshot: Snapshot) -> bool:
    """On each turn of a loop, it binds the model's name to another model."""
    definition = step.value
    if not (isinstance(definition, Definition) and definition.path == getattr(snapshot.model, "path", None)):
        return False
    is_same = isinstance(call := definition.value, Call) and getattr(call.receiver, "path", None) == definition.path
    return bool(definition.loops()) and not is_same


def _use_after(change: Ref, snapshot: Snapshot, relying: list[Value], every_use: Sequence[uses.Use]) -> Value | None:
    steps: dict[Value, Value] = {paths.step_of(each): each for each in relying}
    replaced_at = None if snapshot.is_history else snapshot.keeper

    def is_use(step: Ref) -> bool:
        """Another call of the same helper may be given another snapshot."""
        if step.value not in steps:
            return False
        ways = {each.ref.frame and each.ref.frame.call for each in every_use if each.consumer is steps[step.value]}
        return not ways or step.frame is None or not ways.isdisjoint((None, step.frame.call))

    found = paths.look_ahead(change, lambda step: is_use(step) or step.value is replaced_at)
    return next((steps[hit.value] for hit in found.hits if is_use(hit)), None)
