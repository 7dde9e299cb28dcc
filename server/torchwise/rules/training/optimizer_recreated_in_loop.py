from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Name, Store
from torchwise.flow.resolve import calls, constants, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import ownership, repetition, schedules
from torchwise.flow.training.events import Action, event
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.training import STATEFUL_OPTIMIZERS

#: After one of these, the weights or the choice of weights may be new, or the optimizer's state is restored.
_STARTS_AFRESH = frozenset(
    {"load_state_dict", "apply", "requires_grad_", "copy_", "add_module", "vector_to_parameters"}
)
_FRESH_WORDS = ("reset", "init", "freeze", "prune")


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
    if not callee_name(call).startswith(("torch.optim.", "transformers.")) or roles.is_test(call.function):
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
    if conditions.extra_guards(made, loop):
        return False
    weights = ownership.weights_of(made)
    if not (weights.is_complete and weights.holders) or any(repetition.varies(each, loop) for each in weights.holders):
        return False
    inside = list(nesting.steps_in(loop))
    found = (each for ref in inside if (each := event(ref)) and each.action is Action.STEP)
    steps = [each for each in found if each.subject and objects.may_be_same(each.subject, made)]
    if not steps or not all(_is_one_pass(each.at, loop) for each in steps):
        return False
    return not any(_starts_afresh(each, weights.holders) for each in inside)


def _is_one_pass(step: Ref, loop: Ref) -> bool:
    """A turn is a batch, or an epoch over the same data. It is not a whole run, a fold or a task."""
    inner = [each for each in nesting.loops_around(step) if nesting.is_inside(each, loop)]
    if not inner:
        return True
    is_counted = schedules.counter(loop) is not None or schedules.iterated(loop) is None
    if len(inner) > 1 or not is_counted or not schedules.runs_over_batches(inner[0]):
        return False
    batches = schedules.iterated(inner[0])
    assert batches is not None
    return not any(_picks_data(each, loop) for each in nesting.ingredients(batches))


def _picks_data(ref: Ref, loop: Ref) -> bool:
    is_plain = callee_name(ref) in ("torch.utils.data.DataLoader", "range", "len", "tqdm.trange")
    if isinstance(ref.value, Call):
        return not is_plain and repetition.varies(ref, loop)
    return ref.value is getattr(loop.value, "element", None) or (
        not isinstance(ref.value, Name) and repetition.varies(ref, loop)
    )


def _starts_afresh(ref: Ref, holders: Sequence[Ref]) -> bool:
    value = ref.value
    if isinstance(value, Store) and isinstance(target := value.target, Attr):
        is_member = not objects.is_self(target.base) and any(
            objects.is_part_of(ref.at(target.base), each) for each in holders
        )
        is_replaced = any(getattr(each.value, "name", "") == target.name for each in holders)
        return target.name in ("requires_grad", "data", "state") or is_member or is_replaced
    if not isinstance(value, Call):
        return False
    name = callee_name(value)
    if value.name in _STARTS_AFRESH or name.startswith("torch.nn.init."):
        return True
    if value.name != "__init__" and any(word in value.name for word in _FRESH_WORDS) and "hidden" not in value.name:
        return True
    if not value.is_discarded or name.startswith("torch.") or name == "print" or calls.helpers_called(ref):
        return False
    given = [each for each in value.arguments if isinstance(each, Name | Attr)]
    if value.receiver and value.name not in ("train", "eval", "to", "cuda", "zero_grad", "backward", "step"):
        given += [value.receiver] if isinstance(value.receiver, Name | Attr) else []
    return any(ownership.overlap(ref.at(each), holder) for each in given for holder in holders)
