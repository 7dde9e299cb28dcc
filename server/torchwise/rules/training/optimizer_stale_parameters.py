from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice

from torchwise.fixes import statements
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.control import handing, nesting, paths
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Item, Store, Value
from torchwise.flow.models import freezing
from torchwise.flow.resolve import calls, objects, roles
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.training import handling, hooks, loss_paths, ownership
from torchwise.flow.training.events import Action, action, event
from torchwise.flow.training.replacements import Replacement, replacement
from torchwise.flow.training.watch import Gradients
from torchwise.rules.places import first_in_file
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind, kind_made_by
from torchwise.spec.training_stack import GETTERS, OPTIMIZER_HOOK, OPTIMIZER_NAMES, RENEWING_WORDS, STARTING_HOOKS


@rule(Severity.WARNING, on=OPTIMIZER_NAMES, fixes=["move"])
def optimizer_stale_parameters(call: Call) -> Iterator[Finding]:
    """A head, an adapter, a shard or a whole model replaces the weights that an optimizer was built over.

    ## Why it matters

    An optimizer keeps the tensors that it was given, not the model. What is put in afterwards gets gradients and is
    never updated. With a new head the loss still falls a little. After `get_peft_model` or `fully_shard`, or when the
    model is built again, no weight moves at all. DDP, `torch.compile`, `.to()` and `load_state_dict` keep the tensors.

    ## Example

    ```python
    optimizer = torch.optim.AdamW(model.parameters())
    model.fc = nn.Linear(512, 3)
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    ```

    ## Instead

    ```python
    model.fc = nn.Linear(512, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, targets in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    ```

    ## Fix

    Builds the optimizer after the replacement, if nothing uses it before. It is unsafe because it changes what the
    model learns.

    ## When to ignore

    When the new part is meant to stay as it is.
    """
    if call.argument(0, "params") and not roles.is_test(call.function):
        found = (finding for built in nesting.contexts(call) for finding in _stale(built, call))
        yield from islice(found, 1)


def _stale(built: Ref, call: Call) -> Iterator[Finding]:
    for holder in ownership.weights_of(built).holders:
        search = partial(paths.look_ahead, is_hit=partial(_is_hit, holder), enters=partial(_may_replace, holder))
        hits = (each for start in (built, *_later_hooks(built)) for each in search(start).hits)
        for found in filter(None, (replacement(each, holder) for each in hits)):
            if _is_trained_in_vain(found, built):
                name = quote(call.parent) if isinstance(call.parent, Definition) else "The optimizer"
                yield Finding(
                    first_in_file(call, found.at),
                    f"{name} was built before {_named(found)}, so it never updates {found.added or 'the new weights'}",
                    related=[
                        Related(built, "It takes the old weights here"),
                        Related(found.at, "They are replaced here"),
                    ],
                    fixes=[unsafe("move", "Build the optimizer afterwards", _move(built, found.at))],
                )


def _later_hooks(built: Ref) -> list[Ref]:
    """The start of each hook that a framework runs between building the optimizer and the first batch."""
    hook = nesting.sites(built)[-1].value.function
    if not hooks.is_hook(hook, OPTIMIZER_HOOK) or any(map(is_mentioned, RENEWING_WORDS)):
        return []
    later = filter(None, (hooks.sibling(hook, name) for name in STARTING_HOOKS))
    return [Ref(each.body.entry) for each in later if not any(map(each.mentions, GETTERS))]


def _named(found: Replacement) -> str:
    value = found.at.value
    return f"{quote(value.func)} ran" if isinstance(value, Call) else f"{quote(value)} was assigned"


def _is_hit(holder: Ref, step: Ref) -> bool:
    return _renews(step) or replacement(step, holder) is not None


def _renews(step: Ref) -> bool:
    """It builds an optimizer, or gives one other weights."""
    value = step.value
    if isinstance(value, Store):
        return _names_weights_of_optimizer(value.target)
    if not isinstance(value, Call):
        return False
    if value.name in ("append", "extend"):
        return _names_weights_of_optimizer(value.receiver)
    is_given_weights = any(getattr(each, "name", "") == "parameters" for part in value.args[:1] for each in part.walk())
    is_built = (is_given_weights and value.name[:1].isupper()) or kind_made_by(callee_name(value)) is Kind.OPTIMIZER
    return is_built or value.name in ("add_param_group", *OPTIMIZER_NAMES)


def _names_weights_of_optimizer(value: Value | None) -> bool:
    if isinstance(value, Item):
        return isinstance(value.index, Const) and value.index.value == "params"
    return isinstance(value, Attr) and value.name == "param_groups"


def _may_replace(holder: Ref, step: Ref) -> bool:
    """A helper gets the model, or names it or an optimizer."""
    frames = calls.helpers_called(step)
    words = (getattr(holder.value, "name", "parameters"), "optim", "add_param_group")
    is_named = any(frame.function.mentions(word) for frame in frames for word in words)
    return is_named or (bool(frames) and any(handing.is_given(holder, step, as_receiver=way) for way in (False, True)))


def _is_trained_in_vain(found: Replacement, built: Ref) -> bool:
    """The old optimizer is the next to be used, and the new weights are there to be trained."""
    drivers = handling.drivers(built)
    stepped = [each.subject for each in map(event, drivers) if each and each.subject]
    makers = {made.value for each in stepped for made in objects.objects(each)}
    ahead = paths.look_ahead(found.at, lambda at: at.value in makers or _renews(at) or _drives(at, built, drivers))
    is_stored = any(handling.holder_class(each.value.parent or each.value) for each in nesting.sites(built))
    is_kept = (ahead.reaches_unseen and bool(drivers) and is_stored) or handling.is_handed_to_framework(built)
    if any(each.value not in drivers for each in ahead.hits) or not (ahead.hits or is_kept):
        return False
    assignment = found.at.value
    if not isinstance(assignment, Definition):
        return True
    new = found.at.at(assignment.value)
    if freezing.is_frozen(new) is not False:
        return False
    if not found.is_rebinding:
        return not any(objects.may_be_same(new, each) for each in ownership.weights_of(built).holders)
    is_part = isinstance(assignment, Store) and not objects.is_self(assignment.target.base)
    ways = (freezing.way_of(module) for each in ahead.hits for module in _trained_by(each))
    return is_part or any(each.value is assignment for way in ways for each in way)


def _drives(step: Ref, built: Ref, drivers: Collection[Call]) -> bool:
    if step.value not in drivers:
        return False
    found = event(step)
    return not (found and found.subject) or objects.may_be_same(found.subject, built)


def _trained_by(driver: Ref) -> Iterator[Ref]:
    """The Modules behind a step's loss, or all that a framework is given."""
    if action(driver) is not Action.STEP:
        yield from handing.given_to(driver)
        return
    for backward in Gradients().last(driver, Action.BACKWARD).of(Action.BACKWARD):
        yield from (module for _, module in loss_paths.passes_to(backward.subject)) if backward.subject else ()


def _move(built: Ref, replaced: Ref) -> Changes:
    assignment, anchor = built.value.parent, replaced.value.statement
    moved = built.value.statement
    if not isinstance(assignment, Definition) or moved.siblings is not anchor.siblings:
        return None
    between = moved.function.body.values[assignment.order + 1 : anchor.values[-1].order + 1]
    paths_read = {getattr(each, "path", None) for each in built.value.walk()} | {assignment.path}
    is_disturbed = any(
        each in assignment.reads
        or (isinstance(each, Definition) and each.statement is not anchor and each.path in paths_read)
        for each in between
    )
    is_listed_here = all(holder.value.statement is moved for holder in ownership.weights_of(built).holders)
    return None if is_disturbed or not is_listed_here else statements.move(moved, below=anchor)
