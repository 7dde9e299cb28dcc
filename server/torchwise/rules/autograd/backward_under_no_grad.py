from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.autograd.loss_terms import loss_of
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import roles, sources
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.autograd import PASS_NAMES


@rule(Severity.ERROR, on=PASS_NAMES)
def backward_under_no_grad(call: Call) -> Iterator[Finding]:
    """`backward()` is called on a value that was computed with autograd off.

    ## Why it matters
    Under `torch.no_grad()` or `torch.inference_mode()` no graph is recorded, so the call raises "element 0 of tensors
    does not require grad and does not have a grad_fn". The mode reaches into every function that the block calls.
    Setting `requires_grad=True` on the loss only hides the error: the weights still get no gradient.

    ## Example
    ```python
    with torch.no_grad():
        loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    ```

    ## Instead
    Move the computation out of the block, or turn autograd on again for it.

    ```python
    with torch.no_grad():
        with torch.enable_grad():
            loss = F.cross_entropy(model(inputs), labels)
    loss.backward()
    ```

    ## When to ignore
    When code that torchwise cannot see turns autograd on again.
    """
    loss = loss_of(call)
    if loss is None or roles.expects_failure(call) or conditions.may_be_caught(call):
        return
    if not _is_unrecorded(Ref(loss)) and grad_mode(loss).mode is not Mode.MIXED:
        return
    for context in nesting.activations(loss, lambda _: False):
        origin = graph(context).origin
        if origin and _is_unrecorded(context) and _runs_whenever(context, origin):
            yield Finding(
                call,
                f"{quote(loss)} was computed with autograd off, so it has no graph and this call raises",
                related=[
                    Related(grad_mode(origin).origin, "autograd is turned off here"),
                    Related(origin, "no graph is recorded here"),
                ],
            )
            return


def _is_unrecorded(loss: Ref) -> bool:
    """On every path. A leaf that is made with autograd off may still be given a graph in place."""
    found = graph(loss)
    if found.state is not State.NONE or found.origin is None or grad_mode(found.origin).mode is not Mode.OFF:
        return False
    return not any(getattr(each.value, "name", "") in ("zeros", "tensor", "load") for each in sources.sources(loss))


def _runs_whenever(loss: Ref, origin: Ref) -> bool:
    """No setting that we cannot decide, such as `if is_training`, stands between the switch and the call."""
    switch = grad_mode(origin).origin
    beside = (site for site in nesting.sites(loss) if switch and site.value.function is switch.function)
    return switch is not None and not conditions.extra_guards(loss, next(beside, Ref(switch)).at(switch))
