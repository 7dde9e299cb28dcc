from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from torchwise.fixes import statements
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.autograd import backward_passes
from torchwise.flow.autograd.backward_passes import Pass
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.certainty import proven_if as proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Part, Return
from torchwise.flow.resolve import containers, kinds, layers, sources
from torchwise.flow.training import hooks
from torchwise.rules.autograd.state_not_detached import between_steps, recurrence
from torchwise.rules.autograd.state_not_detached.recurrence import State
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.autograd import BACKWARD_NAMES
from torchwise.spec.training_stack import TRAINING_HOOK


@rule(Severity.ERROR, on=BACKWARD_NAMES, needs={*BACKWARD_NAMES, TRAINING_HOOK}, fixes=["detach"])
def state_not_detached(call: Call | Return) -> Iterator[Finding]:
    """A tensor carries its graph from one backward pass into the next.

    ## Why it matters
    A recurrent state that is kept for the next batch still points into the last batch's graph. The next backward pass
    follows it there and raises "Trying to backward through the graph a second time". `retain_graph=True` is no cure:
    the step has changed the weights since, which is another error.

    ## Example
    ```python
    rnn, hidden = nn.GRU(4, 8), None
    for batch in batches:
        output, hidden = rnn(batch, hidden)
        output.mean().backward()
    ```

    ## Instead
    ```python
    rnn, hidden = nn.GRU(4, 8), None
    for batch in batches:
        output, hidden = rnn(batch, hidden)
        output.mean().backward()
        hidden = hidden.detach()
    ```

    ## Fix
    Detaches the state once the backward pass has run, both parts of it for an LSTM. Its values carry over, and its
    gradient stops at the start of the batch, so the fix is unsafe.

    ## When to ignore
    It is a warning where the model's code is out of sight. Ignore that if the model detaches the state itself.
    """
    if isinstance(call, Return):
        if call.value and hooks.is_automatic(call.function, TRAINING_HOOK):
            yield from _in_hook(call, Ref(call.value))
        return
    for found in backward_passes.in_contexts(call):
        if states := recurrence.carried_states(found):
            yield _finding(found, states)
            return
        if found.retains is False and hooks.is_hook(nesting.sites(found.ref)[-1].value.function, TRAINING_HOOK):
            yield from _in_hook(call, found.loss)


def _in_hook(step: Call | Return, loss: Ref) -> Iterator[Finding]:
    if containers.is_mapping(loss):
        loss = next((each.value for each in containers.entries(loss) if each.key == "loss"), loss)
    for read, left in islice(between_steps.carried_by_hook(loss), 1):
        yield Finding(
            read if read.value.function.module is step.function.module else step,
            f"{quote(read)} still holds the graph of the previous batch, so the next backward pass raises; detach it",
            [Related(left, "Kept for the next batch here"), Related(step, "The loss is backpropagated from here")],
            certainty=Certainty.PRESUMED,
        )


def _finding(found: Pass, states: list[State]) -> Finding:
    read, left = states[0].read, states[0].left
    is_here = read.value.function.module is found.call.function.module
    names = " and ".join(dict.fromkeys(quote(each.read) for each in states))
    subject = f"{names} still hold" if " and " in names else f"{names} still holds"
    cure = "detach or reset it for each turn" + ("; `retain_graph` only changes the error" if found.retains else "")
    return Finding(
        read if is_here else found.call,
        f"{subject} the graph of the previous turn, so the next {quote(found.call)} raises; {cure}",
        [
            Related(left, "Kept for the next turn here"),
            Related(found.ref, "This pass runs into the previous turn"),
            Related(read, "Read again here"),
        ],
        [unsafe("detach", f"Detach {names} after the backward pass", _detach(found, states))],
        certainty=min(each.certainty for each in states),
    )


def _detach(found: Pass, states: list[State]) -> Changes:
    """After the pass, since the state may be None at first, and the loss may be computed from it."""
    lines = [_detaching(each) for each in {each.read.value.text: each for each in states}.values()]
    last = max((each.left for each in states), key=lambda each: each.value.order)
    site = nesting.site_beside(found.ref, last)
    if site is None or None in lines or any(each.left.frame is not last.frame for each in states):
        return None
    is_followed = any(
        states[0].loop in nesting.loops_around(each.ref) and timeline.is_before(found.ref, each.ref)
        for each in backward_passes.passes_around(found.ref)
    )
    anchor = max(site.value, last.value, key=lambda each: each.order)
    if is_followed or conditions.extra_guards(last.value, anchor):
        return None
    return statements.insert_below(anchor.statement, "\n".join(filter(None, lines)))


def _detaching(state: State) -> str | None:
    name = state.read.value.text
    if kinds.is_tensor(state.left):
        return f"{name} = {name}.detach()"
    made = sources.sources(state.left)
    return f"{name} = tuple(part.detach() for part in {name})" if made and all(map(_is_tensor_tuple, made)) else None


def _is_tensor_tuple(source: Ref) -> bool:
    value = source.value
    if isinstance(value, Collection):
        return value.form == "tuple" and all(kinds.is_tensor(source.at(item)) for item in value.items)
    layer = layers.called_layer(source.at(value.base) if isinstance(value, Part) else source)
    return layer is not None and layer.name == ("torch.nn.LSTM" if isinstance(value, Part) else "torch.nn.LSTMCell")
