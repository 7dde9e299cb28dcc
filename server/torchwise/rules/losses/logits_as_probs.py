from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.inquiry import as_ref
from torchwise.flow.ir.values import Call, Value
from torchwise.flow.resolve import callers, kinds
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import scores
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.losses import Scale

#: The position of `probs`.
_DISTRIBUTIONS = {
    **dict.fromkeys(("Categorical", "OneHotCategorical", "OneHotCategoricalStraightThrough", "Bernoulli"), 0),
    **dict.fromkeys(("Multinomial", "Binomial", "RelaxedOneHotCategorical", "RelaxedBernoulli"), 1),
}
#: What turns logits into the probabilities that each draws from.
_SAMPLERS = {"multinomial": "softmax(dim=-1)", "bernoulli": "sigmoid()"}


@rule(Severity.WARNING, on={*_DISTRIBUTIONS, *_SAMPLERS}, fixes=["logits-keyword", "normalise"])
def logits_as_probs(call: Call) -> Iterator[Finding]:
    """A distribution or a sampling function gets logits, or log-probabilities, where it takes probabilities.

    ## Why it matters
    The first argument of `Categorical` is `probs`. Values of mixed signs raise. Values of one sign are divided by
    their sum without a word, so after `log_softmax` the best class becomes the least likely. `torch.multinomial` and
    `torch.bernoulli` raise on any negative value.

    ## Example
    ```python
    policy = nn.Linear(4, 3)
    action = torch.distributions.Categorical(policy(state)).sample()
    ```

    ## Instead
    ```python
    policy = nn.Linear(4, 3)
    action = torch.distributions.Categorical(logits=policy(state)).sample()
    ```

    ## Fix
    Passes them as `logits=`. For a sampling function it applies `softmax`, `sigmoid` or `exp` first.

    ## When to ignore
    When the layer's weights and inputs are constrained so that its output is never negative.
    """
    name = callee_name(call)
    short = name.rpartition(".")[2] or call.name
    given = _probabilities(call, name, short)
    for ref in callers.contexts(as_ref(given)) if given else ():
        found = scores.scores(ref)
        if given and found and all(each.scale is not Scale.PROBABILITIES for each in found):
            held = found[0].scale
            is_always = scores.scale(given) is held
            yield Finding(
                given,
                f"{quote(given)} holds {held.value}, but `{short}` reads them as probabilities",
                [Related(each.origin, f"The {each.scale.value} are made here") for each in found],
                [
                    (_normalise(given, short, held) if short in _SAMPLERS else _name_logits(call, given))
                    if is_always
                    else None
                ],
                witnesses=[ref],
            )
            return


def _probabilities(call: Call, name: str, short: str) -> Value | None:
    if name.startswith("torch.distributions.") and short in _DISTRIBUTIONS:
        return call.argument(_DISTRIBUTIONS[short], "probs")
    if short not in _SAMPLERS:
        return None
    if name:
        return call.argument(0, "input") if name == f"torch.{short}" else None
    has_own_rate = short == "bernoulli" and (call.args or "p" in call.keywords)
    return call.receiver if call.receiver and not has_own_rate and kinds.is_tensor(call.receiver) else None


def _name_logits(call: Call, given: Value) -> Fix | None:
    argument = next(each for each in cst.ensure_type(call.node, cst.Call).args if each.value is given.node)
    if argument.keyword:
        changes = expressions.replace(call.statement.unit.place(argument.keyword), "logits")
    else:
        changes = expressions.insert_before(expressions.with_parentheses(given), "logits=")
    is_last = argument.keyword or given is call.args[-1]
    return (
        unsafe("logits-keyword", "Pass them as `logits=`", changes)
        if is_last and "logits" not in call.keywords
        else None
    )


def _normalise(given: Value, sampler: str, held: Scale) -> Fix | None:
    step = "exp()" if held is Scale.LOG_PROBABILITIES else _SAMPLERS[sampler]
    return unsafe("normalise", f"Apply `{step}`", expressions.append(given, f".{step}"))
