from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.autograd import nodes
from torchwise.flow.autograd.fate import fate
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.autograd.graph import State, graph
from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Definition, Name, Op, Param, Value
from torchwise.flow.models import trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import activations, calls, constants, kinds, layers, roles
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind

#: The position of the first input.
_CHECKPOINTS = {"torch.utils.checkpoint.checkpoint": 1, "torch.utils.checkpoint.checkpoint_sequential": 2}


@rule(Severity.WARNING, on={"checkpoint", "checkpoint_sequential"}, fixes=["non-reentrant"])
def checkpoint_without_grad(call: Call) -> Iterator[Finding]:
    """Reentrant checkpointing is given no input that needs a gradient, so the layers inside it get none.

    ## Why it matters

    The reentrant form, which is the default, runs its function with autograd off, and joins the graph only through its
    inputs. If these are raw data, or come from frozen layers, the result has no graph. The checkpointed layers never
    train, while a head behind them does and lets the loss fall. torch only warns.

    ## Example

    ```python
    from torch.utils.checkpoint import checkpoint

    block, head = nn.Linear(8, 8), nn.Linear(8, 1)
    hidden = checkpoint(block, torch.randn(4, 8), use_reentrant=True)
    head(hidden).sum().backward()
    ```

    ## Instead

    ```python
    from torch.utils.checkpoint import checkpoint

    block, head = nn.Linear(8, 8), nn.Linear(8, 1)
    hidden = checkpoint(block, torch.randn(4, 8), use_reentrant=False)
    head(hidden).sum().backward()
    ```

    ## Fix

    Passes `use_reentrant=False`. It is unsafe because it changes what the model learns.

    ## When to ignore

    When a hook makes the input require grad, as `enable_input_require_grads()` does.
    """
    start = _CHECKPOINTS.get(callee_name(call))
    given = [*call.args[start:], *filter(None, [call.keywords.get("input")])] if start else []
    if not given or call.has_unpacking or roles.is_test(call.function):
        return
    if any(map(call.function.module.mentioning, ("register_forward_hook", "enable_input_require_grads"))):
        return
    for ref in activations.contexts(Ref(call)):
        if _is_reentrant(ref, call, given) and _loses_gradients(ref, call, given):
            changed = expressions.set_keyword(call, "use_reentrant", "False")
            yield Finding(
                call,
                f"No input of this reentrant checkpoint requires grad, so {quote(call.args[0])} gets no gradients",
                related=[Related(graph(ref.at(given[0])).origin, "The input has no graph", is_witness=False)],
                fixes=[unsafe("non-reentrant", "Pass `use_reentrant=False`", changed)],
                witnesses=[ref],
            )
            return


def _is_reentrant(ref: Ref, call: Call, given: Sequence[Value]) -> bool:
    setting = call.keywords.get("use_reentrant")
    is_positional = call.name == "checkpoint_sequential" and len(given) > 1
    return not is_positional and (setting is None or constants.truth(ref.at(setting)) is True)


def _loses_gradients(ref: Ref, call: Call, given: Sequence[Value]) -> bool:
    if grad_mode(ref).mode is not Mode.ON or not conditions.may_run(ref):
        return False
    if not all(_needs_no_gradient(ref.at(each)) for each in given):
        return False
    function = ref.at(call.args[0])
    is_fixed = kinds.is_module(function) and trainable.weights(function) < Weights.LIKELY
    is_asked = any(
        getattr(each, "name", "") == "requires_grad" for guard in call.guards() for each in guard.test.walk()
    )
    return not (is_fixed or is_asked or qualified_name(function)) and not fate(ref).is_never_differentiated


@fact(on_cycle=False)
def _needs_no_gradient(ref: Ref) -> bool:
    """On the first turn of a loop. It is data, or computed from data by layers that are frozen or have no weights."""
    value, state = ref.value, graph(ref).state
    if state is State.NONE or kinds.kind(ref) in (Kind.NUMBER, Kind.NONE, Kind.STRING):
        return True
    if isinstance(value, Name):
        marked = (read.parent for each in value.definitions if each for read in each.reads)
        if any(getattr(each, "name", "").startswith("requires_grad") for each in marked):
            return False
        return all(each and _needs_no_gradient(ref.at(each)) for each in value.definitions)
    if isinstance(value, Definition):
        return _needs_no_gradient(ref.at(value.value))
    if isinstance(value, Param):
        given = [each.frame and calls.argument_for(value, each.frame) for each in activations.contexts(ref)]
        return all(each and _needs_no_gradient(each) for each in given)
    if isinstance(value, Call) and (module := called_module(ref)):
        layer = layers.called_layer(ref)
        is_lookup = layer is not None and layer.name == "torch.nn.Embedding"
        is_fixed = trainable.weights(module) is Weights.NONE
        return is_fixed and (is_lookup or all(_needs_no_gradient(ref.at(each)) for each in value.arguments))
    is_computed = isinstance(value, Op) or (nodes.operation(ref) is not None and state is not State.LEAF)
    return is_computed and all(map(_needs_no_gradient, nodes.arguments(ref)))
