from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.autograd.graph import graph, is_attached
from torchwise.flow.autograd.loss_terms import loss_of
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Return
from torchwise.flow.models.model_calls import model_call_of
from torchwise.flow.resolve import containers, kinds, roles, sources
from torchwise.flow.tensors import shapes
from torchwise.rules.autograd.graph_broken import cuts
from torchwise.rules.autograd.graph_broken.cuts import Cut
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.autograd import BACKWARD_NAMES, LOSS_HOOKS, REBUILDERS


@rule(
    Severity.WARNING,
    on=BACKWARD_NAMES | REBUILDERS,
    needs=BACKWARD_NAMES | REBUILDERS | LOSS_HOOKS,
    fixes=["stack", "unwrap"],
)
def graph_broken(call: Call | Return) -> Iterator[Finding]:
    """The path from the weights to the loss runs through something that autograd cannot follow.

    ## Why it matters
    NumPy, `.item()`, `torch.tensor(...)`, `Variable(...)`, `.detach()` and `argmax` all give a value without a graph.
    So do `all_gather` and Accelerate's `gather`, even for this rank's own part, unless you put that back.
    If the whole loss has none, `backward()` raises. If only one term has none, or if `requires_grad=True` was added to
    silence the error, training runs and the weights behind the cut never learn.

    ## Example
    ```python
    heads = [nn.Linear(4, 1) for _ in range(3)]
    losses = [head(inputs).mean() for head in heads]
    loss = torch.tensor(losses, requires_grad=True).sum()
    loss.backward()
    ```

    ## Instead
    ```python
    heads = [nn.Linear(4, 1) for _ in range(3)]
    losses = [head(inputs).mean() for head in heads]
    loss = torch.stack(losses).sum()
    loss.backward()
    ```

    ## Fix
    Joins a list of tensors with `torch.stack`, or removes a needless `.item()`, `.detach()` or wrapper. Both change
    the gradients on purpose. NumPy code has to be rewritten with torch's operations, and `argmax` replaced by a loss
    on the scores.

    ## When to ignore
    When the term is there only to shift the value that is logged.
    """
    if isinstance(call, Return):
        found = cuts.cuts_before(Ref(call.value)) if call.value and _is_hooks_loss(call) else []
    elif call.name in REBUILDERS:
        between = cuts.cut_between_layers(Ref(call)) if call.args else None
        found = [between] if between else []
    else:
        loss = loss_of(call)
        found = cuts.cuts_before(Ref(loss)) if loss and not call.function.body.reads_of("grad_fn") else []
    if found and not (roles.expects_failure(call) or roles.is_test(call.function)):
        yield from (_finding(call, cut) for cut in found)


def _is_hooks_loss(step: Return) -> bool:
    """A framework backpropagates it. A dict or tuple holds more than the loss."""
    function = step.function
    if function.name not in LOSS_HOOKS or not (function.owner and roles.is_framework_method(function)):
        return False
    is_manual = any(map(function.module.mentioning, ("automatic_optimization", "manual_backward")))
    return not (is_manual or function.mentions("backward")) and kinds.kind(step.value or step) is not Kind.CONTAINER


def _finding(call: Call | Return, cut: Cut) -> Finding:
    is_rebuilt = isinstance(call, Call) and call.name in REBUILDERS
    origin = graph(cut.given).origin
    is_here = cut.at.value.function.module is call.function.module
    if is_rebuilt:
        consequence = "the layers before it get no gradient"
    else:
        consequence = f"{'the loss' if cut.is_total else 'this term of the loss'} gives the weights no gradient"
    return Finding(
        cut.at if is_here else call,
        f"{quote(cut.at)} cuts the graph, so {consequence}",
        related=[
            Related(cut.at, "the graph is cut here"),
            Related(origin and model_call_of(origin), "the graph starts here"),
            Related(None if is_rebuilt else call, "the loss is backpropagated here"),
        ],
        fixes=[_stack(cut) or _unwrap(cut)],
    )


def _stack(cut: Cut) -> Fix | None:
    call = cut.at.value
    if not (isinstance(call, Call) and call.name in REBUILDERS and _has_plain_options(call)):
        return None
    lists = sources.local_sources(cut.given)
    if not all(isinstance(each.value, Collection) and each.value.form in ("list", "tuple") for each in lists):
        return None
    if not all(kinds.is_tensor(entry.value) for each in lists for entry in containers.entries(each)):
        return None
    name = spell("torch.stack", call)
    given = expressions.with_parentheses(call.args[0])
    opening, closing = call.place._replace(end=given.start), call.place._replace(start=given.end)
    edits = expressions.replace(opening, f"{name.text}("), expressions.replace(closing, ")")
    return unsafe("stack", f"Join them with `{name.text}`", name.changes, *edits)


def _unwrap(cut: Cut) -> Fix | None:
    value, given = cut.at.value, cut.given
    name = getattr(value, "name", "")
    is_wrapper = name in REBUILDERS and isinstance(value, Call) and _has_plain_options(value)
    is_method = name in ("detach", "data") or (name in ("item", "float") and shapes.rank(given) in (0, None))
    if not ((is_wrapper or is_method) and kinds.is_tensor(given) and is_attached(given)) or not cuts.is_only_cut(cut):
        return None
    return unsafe("unwrap", f"Use {quote(given)} itself", expressions.keep_only(value, given.value))


def _has_plain_options(call: Call) -> bool:
    """A dtype or a device would be lost with the call."""
    return len(call.args) == 1 and set(call.keywords) <= {"requires_grad"} and call.name != "DoubleTensor"
