from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.ir.values import Call, Choice, Const, Param, Value
from torchwise.flow.models.fresh_layers import fresh_layer
from torchwise.flow.resolve import activations, callers, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.modules.dropout_ignores_eval import intent
from torchwise.rules.rule import Finding, Severity, quote, rule

_F = "torch.nn.functional."
_ATTENTION = _F + "scaled_dot_product_attention"
_LAYERS = {f"torch.nn.Dropout{rank}": f"{_F}dropout{rank}" for rank in ("", "1d", "2d", "3d")}
_NAMES = {name.rpartition(".")[2] for name in (_ATTENTION, *_LAYERS, *_LAYERS.values())}


@rule(Severity.WARNING, on=_NAMES, fixes=["pass-training", "guard-rate", "call-function"])
def dropout_ignores_eval(call: Call) -> Iterator[Finding]:
    """Dropout stays on after `eval()`.

    ## Why it matters
    `eval()` only sets a flag on the Modules that the model has registered. `F.dropout` drops unless it is told
    `training=False`, `scaled_dot_product_attention` drops whenever `dropout_p` is above 0, and an `nn.Dropout` that
    is built in `forward` starts in training mode. Predictions are then noisy, and worse than they could be.

    ## Example
    ```python
    class Head(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5)
    ```

    ## Instead
    ```python
    class Head(nn.Module):
        def forward(self, x):
            return F.dropout(x, 0.5, training=self.training)
    ```

    ## Fix
    Makes it follow `self.training`. It is unsafe because it changes the results in evaluation.

    ## When to ignore
    For Monte Carlo dropout or a GAN's noise. Write `training=True` to say so. It is not reported where a comment
    or the class's name says so, or where the program draws several outputs for one input.
    """
    name = callee_name(call)
    if call.has_unpacking:
        return
    if name in _LAYERS:
        fresh = fresh_layer(call)
        if fresh is None or any(each.name in ("train", "eval", "training") for each in fresh.touched):
            return
        rate, places = call.argument(0, "p"), [call, *(each.value for each in fresh.runs)]
        message = "is built during the forward pass, so `eval()` never reaches it and it drops in evaluation too"
    elif name == _ATTENTION and (rate := call.argument(4, "dropout_p")):
        places, message = [call], "drops attention weights in evaluation too: it does not know the Module's mode"
    elif name in _LAYERS.values() and call.argument(2, "training") is None:
        rate, places, message = call.argument(1, "p"), [call], "has no `training=`, so it drops in evaluation too"
    else:
        return
    function = call.function
    if function.name == "training_step" or roles.is_test(function) or not activations.runs_with_forward(function):
        return
    if any(map(intent.is_switched, places)) or (rate and intent.may_be_switched_off(rate)) or intent.is_wanted(call):
        return
    rates = [each.value for each in sources.sources(rate)] if rate else [call]
    open_rates = [each for each in rates if not (isinstance(each, Const) and not each.value)]
    if open_rates:
        # Every known construction leaves the rate at 0, though others may not.
        is_idle = open_rates != rates and all(
            isinstance(each, Param) and callers.callers(each.function).frames for each in open_rates
        )
        fixes = [_fix(call, name, rate)]
        yield Finding(call, f"{quote(call.func)} {message}", fixes=fixes, severity=Severity.HINT if is_idle else None)


def _fix(call: Call, name: str, rate: Value | None) -> Fix | None:
    function = call.function
    if not (
        function.owner and roles.module_class(function) and function.body.params and function.body.params[0].is_receiver
    ):
        return None
    if function.is_decorated("classmethod") or (name not in _LAYERS.values() and rate and not purity.is_inert(rate)):
        return None
    mode = f"{function.body.params[0].name}.training"
    if name == _ATTENTION and rate:
        guarded = f"{expressions.operand_text(rate) if isinstance(rate, Choice) else rate.text} if {mode} else 0.0"
        return unsafe("guard-rate", "Drop only in training", expressions.replace(rate, guarded))
    if name not in _LAYERS:
        return unsafe("pass-training", f"Pass `training={mode}`", expressions.add_argument(call, f"training={mode}"))
    run = call.parent
    if not (
        isinstance(run, Call) and run.func is call and len(run.args) == len(run.arguments) == 1 and len(call.args) < 2
    ):
        return None
    spelling = spell(_LAYERS[name], call)
    options = [*(each.text for each in call.args), *(f"{key}={each.text}" for key, each in call.keywords.items())]
    added = "".join(f", {each}" for each in (*options, f"training={mode}"))
    return unsafe(
        "call-function",
        f"Call `{spelling.text}` with `training={mode}`",
        expressions.replace(call, spelling.text),
        expressions.insert_after(expressions.with_parentheses(run.args[0]), added),
        spelling.changes,
    )
