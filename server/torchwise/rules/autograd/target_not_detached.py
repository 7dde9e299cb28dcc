from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, permutations

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.autograd import nodes
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Op, Return
from torchwise.flow.models import trainable
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import kinds, objects, roles, sources
from torchwise.flow.training import hooks, loss_paths, ownership
from torchwise.flow.training.events import Action, event
from torchwise.flow.training.loss_paths import gradient_path
from torchwise.rules.places import first_in_file
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import BACKWARD_NAMES
from torchwise.spec.training_stack import REGRESSION_LOSSES, TRAINING_HOOK


@rule(Severity.WARNING, on=BACKWARD_NAMES, needs={*BACKWARD_NAMES, TRAINING_HOOK}, fixes=["detach"])
def target_not_detached(start: Call | Return) -> Iterator[Finding]:
    """A bootstrapped target, such as `reward + gamma * net(next_state)`, passes gradients to the network being trained.

    ## Why it matters

    Temporal-difference learning moves the prediction towards the target, and holds the target still. If both have a
    graph, the step also moves the target towards the prediction. That is another algorithm, which learns more slowly
    and, where transitions are random, converges to wrong values.

    With a separate target network that is not frozen, the weights come out the same. The cost is then a second backward
    pass on every step, and gradients that pile up on the copy.

    ## Example

    ```python
    target = rewards + gamma * q_net(next_states).max(dim=1).values
    loss = F.mse_loss(q_net(states).gather(1, actions).squeeze(1), target)
    loss.backward()
    ```

    ## Instead

    ```python
    target = rewards + gamma * q_net(next_states).max(dim=1).values
    loss = F.mse_loss(q_net(states).gather(1, actions).squeeze(1), target.detach())
    loss.backward()
    ```

    Computing the target under `torch.no_grad()` also saves its activations.

    ## Fix

    Detaches the target where it is compared. It is unsafe because it changes what the model learns.

    ## When to ignore

    When you want the residual gradient, or both sides of a consistency loss are meant to be trained.
    """
    loss = _loss_of(start)
    if loss is None or len(loss_paths.passes_to(loss)) < 2 or roles.is_test(start.function):
        return
    for ref in gradient_path(loss):
        found = (_finding(prediction, target, start) for prediction, target in permutations(_compared(ref), 2))
        yield from islice(filter(None, found), 1)


def _loss_of(start: Call | Return) -> Ref | None:
    if isinstance(start, Return):
        return Ref(start.value) if start.value and hooks.is_automatic(start.function, TRAINING_HOOK) else None
    found = event(start)
    return found.subject if found and found.action is Action.BACKWARD else None


def _compared(ref: Ref) -> Sequence[Ref]:
    """The two values whose distance it measures."""
    value = ref.value
    if not isinstance(value, Call | Op):
        return ()
    if isinstance(value, Call) and (name := loss_paths.loss_name(ref)):
        given = (value.argument(0, "input"), value.argument(1, "target"))
        return [ref.at(each) for each in given if each and name in REGRESSION_LOSSES]
    if isinstance(value, Call) and loss_paths.called(ref):  # a criterion that we cannot see
        is_unseen = kinds.kind(ref.at(value.func)) is Kind.UNKNOWN and len(value.args) == 2
        return [ref.at(each) for each in value.args if is_unseen]
    is_square = value.operator == "**" if isinstance(value, Op) else value.name in ("pow", "square", "abs")
    made = [each for operand in nodes.arguments(ref)[:1] if is_square for each in sources.local_sources(operand)]
    is_difference = len(made) == 1 and isinstance(made[0].value, Op) and made[0].value.operator == "-"
    return nodes.arguments(made[0]) if is_difference else ()


def _finding(prediction: Ref, target: Ref, start: Call | Return) -> Finding | None:
    predicted = loss_paths.passes_to(prediction)
    for run, module in _bootstraps(target) if predicted else ():
        if run in gradient_path(prediction) or any(_bootstraps(prediction)) or graph(target).state is State.NONE:
            continue
        if any(ownership.is_same(module, other) for _, other in predicted):
            harm = "each step also pulls the target towards the prediction"
        elif _is_trainable_twin(module, [other for _, other in predicted]):
            harm = f"each backward pass also runs through {quote(module)} and fills its gradients"
        else:
            continue
        return Finding(
            first_in_file(start, target),
            f"The target {quote(target)} keeps the graph of {quote(run)}, so {harm}",
            related=[Related(run, "The target is computed here, with autograd on")],
            fixes=[unsafe("detach", "Detach the target", expressions.append(target.value, ".detach()"))],
            witnesses=[start],
        )
    return None


def _is_trainable_twin(module: Ref, trained: Sequence[Ref]) -> bool:
    """A target network that is not frozen: a copy, or another instance of what is trained."""
    if trainable.weights(module) is not Weights.TRAINABLE:
        return False
    made = {each.value for each in objects.prototypes(module)}
    is_alike = any(
        made & {each.value for each in objects.prototypes(other)}
        or set(objects.classes_of(module)) & set(objects.classes_of(other))
        for other in trained
    )
    return is_alike or trainable.is_copy_of_another(module)


def _bootstraps(target: Ref) -> Iterator[tuple[Ref, Ref]]:
    """The passes in `data + factor * net(other_data)`."""
    for ref in gradient_path(target):
        terms = nodes.arguments(ref) if isinstance(ref.value, Op) and ref.value.operator == "+" else ()
        for reward, future in (terms, terms[::-1]) if len(terms) == 2 else ():
            if isinstance(reward.value, Const) or loss_paths.passes_to(reward) or not _is_product(future):
                continue
            yield from (each for each in loss_paths.passes_to(future)[:1] if not _is_residual(reward, each[0]))


def _is_residual(term: Ref, run: Ref) -> bool:
    """As in `x + dt * net(x)`, the term is what the network is given."""
    path = getattr(term.value, "path", None)
    return path is not None and any(getattr(part, "path", None) == path for part in run.value.walk())


def _is_product(term: Ref) -> bool:
    for each in gradient_path(term):
        if isinstance(each.value, Op) or loss_paths.called(each):
            return isinstance(each.value, Op) and each.value.operator == "*"
    return False
