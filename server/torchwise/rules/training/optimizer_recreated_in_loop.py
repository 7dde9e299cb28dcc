from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control import conditions, nesting
from torchwise.flow.control.object_state import Aspect, Change, Watch
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Name, Store
from torchwise.flow.resolve import constants, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import loaders, ownership, repetition
from torchwise.flow.training.events import Action, events_in
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.training import COUNTERS, OPTIMIZER_PACKAGES, STATEFUL_OPTIMIZERS

#: After one of these, the weights or the choice of weights may be new, or the optimizer's state is restored.
_STARTS_AFRESH = frozenset(
    {"load_state_dict", "apply", "requires_grad_", "copy_", "add_module", "vector_to_parameters", "reset_parameters"}
)


@rule(Severity.WARNING, on={"SGD", *STATEFUL_OPTIMIZERS})
def optimizer_recreated_in_loop(call: Call) -> Iterator[Finding]:
    """An optimizer that keeps state is built again on every epoch or batch, for the same weights.

    ## Why it matters
    Adam's running averages and SGD's momentum live in the optimizer. A new one starts without them, so the steps just
    after it are badly sized, and training converges more slowly or not at all.

    ## Example
    ```python
    model = nn.Linear(4, 1)
    for epoch in range(10):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01 * 0.9**epoch)
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
    ```

    ## Instead
    ```python
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)
    for epoch in range(10):
        for batch in loader:
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        scheduler.step()
    ```

    ## When to ignore
    When each turn is meant to start afresh, as with warm restarts or a round of federated learning.
    """
    if not callee_name(call).startswith(OPTIMIZER_PACKAGES) or roles.is_test(call.function):
        return
    for ref in nesting.activations(call, lambda each: nesting.loops_around(each) or _makes_own_weights(each)):
        loops = nesting.loops_around(ref)
        if loops and _keeps_state(ref, call) and _is_needless(ref, loops[0]):
            state = "momentum" if call.name == "SGD" else "running averages"
            yield Finding(
                call,
                f"{quote(call.func)} is rebuilt on every turn for the same weights, and loses its {state} each time",
                related=[Related(_header(loops[0]), "This loop repeats it")],
            )
            return


def _header(loop: Ref) -> Ref:
    return loop.at(getattr(loop.value, "iterable", None) or loop.value)


def _makes_own_weights(ref: Ref) -> bool:
    """Then no loop further out can reuse them."""
    assert isinstance(ref.value, Call)
    given = ref.value.argument(0, "params")
    names = (each for each in given.walk() if isinstance(each, Name)) if given else ()
    assigned = (each.value for name in names for each in name.definitions if each)
    return any(isinstance(each, Call) and objects.class_of(ref.at(each)) for each in assigned)


def _keeps_state(ref: Ref, call: Call) -> bool:
    if not callee_name(call).endswith(".SGD"):
        return True
    momentum = call.argument(2, "momentum")
    return momentum is not None and constants.truth(ref.at(momentum)) is not False


def _is_needless(made: Ref, loop: Ref) -> bool:
    if conditions.extra_guards(made, loop) or not repetition.keeps_weights(made, loop):
        return False
    steps = [each for each in events_in(loop, Action.STEP) if each.subject and objects.may_be_same(each.subject, made)]
    if not steps or not all(_is_one_pass(each.at, loop) for each in steps):
        return False
    holders = ownership.weights_of(made).holders
    return not any(Watch(_WEIGHTS, each).settings_by(step) for step in nesting.steps_in(loop) for each in holders)


def _is_one_pass(step: Ref, loop: Ref) -> bool:
    """A turn is a batch, or an epoch over the same data. It is not a whole run, a fold or a task."""
    inner = [each for each in nesting.loops_around(step) if nesting.is_inside(each, loop)]
    if not inner:
        return True
    is_counted = loaders.counter(loop) is not None or loaders.iterated(loop) is None
    if len(inner) > 1 or not is_counted or not loaders.runs_over_batches(inner[0]):
        return False
    batches = loaders.iterated(inner[0])
    assert batches is not None
    return not any(_picks_data(each, loop) for each in nesting.ingredients(batches))


def _picks_data(ref: Ref, loop: Ref) -> bool:
    is_plain = callee_name(ref) in (loaders.DATA_LOADER, "len", *COUNTERS)
    if isinstance(ref.value, Call):
        return not is_plain and repetition.varies(ref, loop)
    return ref.value is getattr(loop.value, "element", None) or (
        not isinstance(ref.value, Name) and repetition.varies(ref, loop)
    )


def _renewals(step: Ref) -> Iterator[Change[bool]]:
    value = step.value
    if isinstance(value, Store) and isinstance(target := value.target, Attr):
        yield Change(True, None if target.name in ("requires_grad", "data", "state") else step.at(target))
    elif isinstance(value, Call) and (value.name in _STARTS_AFRESH or callee_name(value).startswith("torch.nn.init.")):
        yield Change(True)


def _replaces(change: Change[bool], holder: Ref) -> bool:
    """An attribute is assigned that holds the Module, or one of its parts."""
    assert change.target is not None
    attribute = change.target.value
    assert isinstance(attribute, Attr)
    if objects.is_self(attribute.base):
        return any(getattr(each, "name", "") == attribute.name for each in holder.value.walk())
    return objects.is_part_of(change.target.at(attribute.base), holder)


_WEIGHTS = Aspect(
    _renewals,
    _STARTS_AFRESH,
    concerns=_replaces,
    kept_by=frozenset({"zero_grad", "backward", "step"}),
    is_open_to_methods=True,
)
