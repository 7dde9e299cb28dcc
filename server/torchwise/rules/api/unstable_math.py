from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.ir.values import Attr, Call, Const, Op, Read, Value
from torchwise.flow.resolve import kinds, layers, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import dtypes
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.dtypes import Dtype

_FUNCTIONAL = "torch.nn.functional"


class _Applied(NamedTuple):
    """A torch operation in function or method form."""

    operand: Value
    #: The other arguments, as written.
    options: list[str]


class _Fusion(NamedTuple):
    at: Value
    harm: str
    function: str
    #: None if the parts are spread over several statements.
    applied: _Applied | None


@rule(Severity.HINT, on={"log", "log1p", "exp"}, fixes=["fuse"])
def unstable_math(call: Call) -> Iterator[Finding]:
    """A formula is spelled out in steps that lose precision or overflow, where torch has a fused function.

    ## Why it matters
    In float32, `1 + x` is 1 for any `x` below 6e-8, `exp(x)` is infinite above 89, and a softmax rounds to 0. The
    logarithm that follows is then 0 or infinite, and gradients become NaN. The fused functions avoid that step.

    | Written | Fused |
    |---|---|
    | `log(1 + x)` | `log1p` |
    | `exp(x) - 1` | `expm1` |
    | `log(1 + exp(x))`, `log1p(exp(x))` | `softplus` |
    | `log(sum(exp(x)))` | `logsumexp` |
    | `log(softmax(x))` | `log_softmax` |
    | `log(sigmoid(x))` | `logsigmoid` |

    ## Example
    ```python
    log_probabilities = torch.log(torch.softmax(scores, dim=1))
    ```

    ## Instead
    ```python
    log_probabilities = torch.log_softmax(scores, dim=1)
    ```

    ## Fix
    It is unsafe only in that results change: by rounding, and from infinite to finite. There is none for integers,
    which `softplus` and `logsigmoid` do not take.

    ## When to ignore
    When the input is known to stay in a harmless range, or results must match another implementation bit for bit.
    """
    fusion = _fused_exponential(call) or _fused_softplus(call) or _fused_logarithm(call)
    if fusion and not _is_rounded(fusion.at) and not roles.is_test(call.function):
        name = fusion.function.rpartition(".")[2]
        yield Finding(fusion.at, f"{quote(fusion.at)} {fusion.harm}; `{name}` does not", fixes=[_fix(fusion)])


def _is_rounded(value: Value) -> bool:
    """The result is made a whole number, so its last digits do not matter."""
    use = value.parent
    while isinstance(use, Op) and use.operator == "*":
        use = use.parent
    return isinstance(use, Call | Attr) and use.name in ("round", "long", "int")


def _fused_exponential(call: Call) -> _Fusion | None:
    difference = call.parent
    if not (isinstance(difference, Op) and difference.operator == "-" and not difference.in_place):
        return None
    exp = _applied(call, "exp") if difference.operands[0] is call and _is_one(difference.operands[-1]) else None
    return _Fusion(difference, "loses precision near zero", "torch.expm1", exp) if exp and not exp.options else None


def _fused_softplus(call: Call) -> _Fusion | None:
    """Takes both spellings alike, so that the fix for `log(1 + x)` never leads here."""
    log, log1p = _applied(call, "log"), _applied(call, "log1p")
    rest = _beside_one(_only_source(log.operand)) if log else log1p.operand if log1p else None
    exp = _applied(_only_source(rest), "exp") if rest else None
    if rest is None or exp is None or _is_bounded(exp.operand) or getattr(call.parent, "name", "") == "where":
        return None
    applied = exp if exp.operand in call.walk() else None
    return _Fusion(call, "overflows for large values", f"{_FUNCTIONAL}.softplus", applied)


def _is_bounded(exponent: Value) -> bool:
    """It cannot grow large, as in the stable forms `log1p(exp(-abs(x)))` and `log1p(exp(x - maximum))`."""
    source = _only_source(exponent)
    if isinstance(source, Op) and source.operator == "-":
        subtracted = _only_source(source.operands[-1])
        return isinstance(subtracted, Call) and subtracted.name in ("abs", "max", "maximum", "amax", "relu")
    return isinstance(source, Call) and source.name in ("clamp", "clamp_max", "clip", "minimum")


def _fused_logarithm(call: Call) -> _Fusion | None:
    log = _applied(call, "log")
    if log is None or log.options:
        return None
    if rest := _beside_one(log.operand):
        return (
            None if _is_count(rest) else _Fusion(call, "loses precision near zero", "torch.log1p", _Applied(rest, []))
        )
    inner = _only_source(log.operand)
    is_inline = inner is log.operand
    if (total := _applied(inner, "sum")) and (exp := _applied(total.operand, "exp")) and not _is_shifted(exp.operand):
        has_dimension = bool(total.options) and not any(each.startswith("dtype=") for each in total.options)
        applied = _Applied(exp.operand, total.options) if is_inline and has_dimension else None
        return _Fusion(call, "overflows for large values", "torch.logsumexp", applied)
    for name, fused in (("softmax", "log_softmax"), ("sigmoid", "logsigmoid")):
        applied, layer = _applied(inner, name), layers.called_layer(inner)
        if applied or (layer and layer.name == f"torch.nn.{name.title()}"):
            is_functional = name == "sigmoid" or callee_name(inner).startswith(_FUNCTIONAL)
            function = f"{_FUNCTIONAL if is_functional else 'torch'}.{fused}"
            return _Fusion(call, "is -inf once a probability rounds to zero", function, applied if is_inline else None)
    return None


def _applied(value: Value, name: str) -> _Applied | None:
    if not isinstance(value, Call) or value.has_unpacking or "out" in value.keywords:
        return None
    function = callee_name(value)
    if (function.rpartition(".")[2] or value.name) != name or not _is_torchs(value):
        return None
    operand = value.argument(0, "input") if function else value.receiver
    options = [each.text for each in value.args if each is not operand]
    options += (f"{key}={each.text}" for key, each in value.keywords.items() if each is not operand)
    return _Applied(operand, options) if operand else None


def _is_torchs(call: Call) -> bool:
    """NumPy's arrays have no `log` or `exp` method, so in a file that uses torch an unknown receiver is a tensor."""
    if kinds.operation(call):
        return True
    is_open = call.receiver and not objects.is_self(call.receiver) and kinds.kinds(call.receiver) == {Kind.UNKNOWN}
    return bool(is_open and not callee_name(call) and call.function.module.mentioning("torch"))


def _is_one(value: Value) -> bool:
    return isinstance(value, Const) and value.value == 1


def _beside_one(value: Value) -> Value | None:
    """The `x` of `1 + x`, `x + 1` or `x.add(1)`."""
    terms = list(value.operands) if isinstance(value, Op) and value.operator == "+" else []
    if isinstance(value, Call) and (added := _applied(value, "add")) and len(added.options) == 1:
        terms = [added.operand, value.arguments[-1]]
    others = [each for each in terms if not _is_one(each)]
    return others[0] if len(terms) == 2 and len(others) == 1 else None


def _is_count(value: Value) -> bool:
    """Whole numbers lose nothing when 1 is added."""
    source = _only_source(value)
    while isinstance(source, Call) and source.name in ("float", "double", "to") and source.receiver:
        source = _only_source(source.receiver)
    row = kinds.operation(source)
    return row is not None and (row.dtype in ("int", "bool") or row.name == "torch.arange")


def _is_shifted(exponent: Value) -> bool:
    """The maximum has been subtracted by hand, which is all that `logsumexp` does."""
    source = _only_source(exponent)
    if not (isinstance(source, Op) and source.operator == "-"):
        return False
    return not isinstance(source.operands[-1], Const) and len(source.operands) == 2


def _only_source(value: Value) -> Value:
    """What a local variable was assigned, if that is certain."""
    found = sources.local_sources(value) if isinstance(value, Read) else ()
    return found[0].value if len(found) == 1 and found[0].value.function is value.function else value


def _fix(fusion: _Fusion) -> Fix | None:
    if fusion.applied is None:
        return None
    typed = dtypes.typed(fusion.applied.operand)
    if typed and typed.dtype is Dtype.INTEGER and fusion.function.startswith(_FUNCTIONAL):
        return None  # `exp` and `sigmoid` take integers, and their fused forms do not
    spelling = spell(fusion.function, fusion.at)
    text = f"{spelling.text}({', '.join([fusion.applied.operand.text, *fusion.applied.options])})"
    return unsafe("fuse", f"Use `{spelling.text}`", expressions.replace(fusion.at, text), spelling.changes)
