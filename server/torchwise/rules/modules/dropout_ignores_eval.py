from __future__ import annotations

import re
from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Choice, Const, Definition, Name, Op, Param, Read, Store, Value
from torchwise.flow.models.fresh_layers import fresh_layer
from torchwise.flow.resolve import activations, callers, constants, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Severity, quote, rule

_F = "torch.nn.functional."
_ATTENTION = _F + "scaled_dot_product_attention"
_LAYERS = {f"torch.nn.Dropout{rank}": f"{_F}dropout{rank}" for rank in ("", "1d", "2d", "3d")}
_NAMES = {name.rpartition(".")[2] for name in (_ATTENTION, *_LAYERS, *_LAYERS.values())}
_MAX_HEIGHT = 2
_ON_PURPOSE = re.compile(r"\b(?:always|monte.carlo|mc.dropout|(?:also|even) (?:at|in|during))\b", re.IGNORECASE)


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
    For Monte Carlo dropout or a GAN's noise. Write `training=True` to say so.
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
    if any(map(_is_switched, places)) or not _is_part_of_model(call.function) or (rate and _may_be_off(rate)):
        return
    if _is_explained(call):
        return
    yield Finding(call, f"{quote(call.func)} {message}", fixes=[_fix(call, name, rate)])


def _is_part_of_model(function: Function) -> bool:
    if roles.is_test(function) or not activations.runs_with_forward(function):
        return False
    # Lightning's training step never runs in evaluation.
    return function.name != "training_step"


def _is_explained(call: Call) -> bool:
    """A comment on or above its line says that it is meant to stay on."""
    line = call.statement.line
    spaces = [*getattr(line, "leading_lines", ()), getattr(line, "trailing_whitespace", None)]
    return any(each and each.comment and _ON_PURPOSE.search(each.comment.value) for each in spaces)


def _is_switched(value: Value, height: int = 0) -> bool:
    """A condition around it, or around every call of its function, may tell training from evaluation."""
    if any(_may_tell_mode(test) for test, _ in constants.conditions(value)):
        return True
    frames = callers.callers(value.function).frames if height < _MAX_HEIGHT else ()
    return bool(frames) and all(each.call and _is_switched(each.call, height + 1) for each in frames)


def _may_tell_mode(test: Value) -> bool:
    """It reads `training`, an argument of the pass, or an attribute that changes after construction."""
    if _reads_training(test) or (isinstance(test, Call) and test.name == "is_grad_enabled"):
        return True
    if isinstance(test, Choice):
        return any(map(_may_tell_mode, test.options))
    subject = test if isinstance(test, Read) else _compared_with_text(test)
    return subject is not None and any(map(_varies, sources.trail(subject, into_callers=False)))


def _compared_with_text(test: Value) -> Value | None:
    operands = test.operands if isinstance(test, Op) else []
    is_flag = len(operands) == 2 and isinstance(operands[1], Const) and isinstance(operands[1].value, str | bool)
    return operands[0] if is_flag else None


def _varies(ref: Ref) -> bool:
    value = ref.value
    if isinstance(value, Param):
        return not value.is_receiver and value.function.name != "__init__"
    is_named = isinstance(value, Name | Attr) and "train" in value.name.lower()
    return is_named or (isinstance(value, Store) and value.function.name != "__init__")


def _reads_training(value: Value) -> bool:
    for part in (each for each in value.walk() if isinstance(each, Read)):
        for step in (each.value for each in sources.trail(part, into_callers=False)):
            if any(isinstance(each, Attr) and each.name == "training" for each in step.walk()):
                return True
    return False


def _may_be_off(rate: Value) -> bool:
    """The rate is always 0, or the program can set it to 0 for evaluation."""
    trail = [each.value for each in sources.trail(rate)]
    if any(_reads_training(each) or (isinstance(each, Definition | Const) and _is_conditional(each)) for each in trail):
        return True
    if any(isinstance(each, Store) and not _is_construction(each.function) for each in trail):
        return True
    ends = [each.value for each in sources.sources(rate)]
    if any(isinstance(each, Param) and each.function.name != "__init__" for each in ends):
        return True
    return all(isinstance(each, Const) and not each.value for each in ends)


def _is_conditional(value: Value) -> bool:
    return value.function.name != "__init__" and any(_may_tell_mode(test) for test, _ in constants.conditions(value))


def _is_construction(function: Function) -> bool:
    return function.name == "__init__" or function.is_module_level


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
