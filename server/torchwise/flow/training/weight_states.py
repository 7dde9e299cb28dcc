"""Whether all the weights of a Module are frozen at a point, and whether they are float16."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.autograd.graph import listed_parameters
from torchwise.flow.control.object_state import Aspect, Change
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Store, Value
from torchwise.flow.resolve import constants, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name
from torchwise.spec.frameworks import injects_adapter
from torchwise.spec.kinds import Kind
from torchwise.spec.names import PREPARING_METHODS
from torchwise.spec.topics import Topic, suggests
from torchwise.spec.training_stack import (
    DTYPE_KEYWORDS,
    HALF_DTYPES,
    INERT_METHODS,
    KEEP_THE_WEIGHTS,
    THAWING_WORDS,
    TRAINABLE_KEYWORD,
    loads_frozen,
)


def is_half(dtype: Ref) -> bool:
    """It is `torch.float16`, wherever it comes from."""
    made = sources.sources(dtype)
    return bool(made) and all(qualified_name(each) in HALF_DTYPES for each in made)


def asks_for_half(ref: Ref) -> bool:
    """A call converts to float16, or makes something of it."""
    call = ref.value
    if not isinstance(call, Call):
        return False
    given = [*(call.args if call.name in ("to", "type") else ()), *map(call.keywords.get, DTYPE_KEYWORDS)]
    return call.name == "half" or any(each and is_half(ref.at(each)) for each in given)


def frozen_for_life(module: Ref) -> Ref | None:
    """The call that loads a Module frozen, if the project has no means to thaw it."""
    made = objects.objects(module)
    if not (made and all(map(_starts_frozen, made))) or any(map(is_mentioned, sorted(THAWING_WORDS))):
        return None
    return made[0]


def _freezing(step: Ref) -> Iterator[Change[bool]]:
    value = step.value
    if isinstance(value, Store) and isinstance(value.target, Attr) and value.target.name == "requires_grad":
        yield _flag(step, value.target.base, value.value)
    elif isinstance(value, Call) and value.name == "requires_grad_" and value.receiver:
        yield _flag(step, value.receiver, value.argument(0, "requires_grad"))
    elif isinstance(value, Call) and injects_adapter(callee_name(value)) and not loads_frozen(callee_name(value)):
        yield Change(None)
    elif isinstance(value, Call) and loads_frozen(callee_name(value)):
        yield Change(_starts_frozen(step), step)
    elif isinstance(value, Store) and not objects.is_self(value.target.base):
        is_part = kinds.is_module(step.at(value.value)) or callee_name(value.value) == "torch.nn.Parameter"
        yield from [Change(None, step.at(value.target.base))] if is_part else ()


def _flag(step: Ref, holder: Value, setting: Value | None) -> Change[bool]:
    if setting is None or constants.truth(step.at(setting)) is not False:
        return Change(None)
    listed = [listed_parameters(each) for each in sources.local_sources(step.at(holder))]
    loops = step.value.loops()
    if len(listed) == 1 and listed[0] and loops and not any(map(loops[0].holds, step.value.guards())):
        return Change(True, listed[0])
    is_whole = isinstance(step.value, Call) and not loops and kinds.is_module(step.at(holder))
    return Change(True, step.at(holder)) if is_whole else Change(None)


def _starts_frozen(made: Ref) -> bool | None:
    call = made.value
    if not (isinstance(call, Call) and loads_frozen(callee_name(call))) or call.has_unpacking or len(call.args) > 3:
        return None
    wanted = call.keywords.get(TRAINABLE_KEYWORD)
    return True if wanted is None or constants.truth(made.at(wanted)) is False else None


def _casts(step: Ref) -> Iterator[Change[bool]]:
    value = step.value
    if isinstance(value, Store) and getattr(value.target, "name", "") == "data":
        yield Change(None)
    elif isinstance(value, Call) and value.receiver and _is_cast(step, value):
        target = step.at(value.receiver)
        yield from () if kinds.is_tensor(target) else [Change[bool](asks_for_half(step) or None, target)]
    else:  # what is left to train may have another dtype
        yield from (Change(None, each.target) for each in _freezing(step))


def _is_cast(step: Ref, call: Call) -> bool:
    if call.name != "to":
        return call.name in ("half", "float", "double", "bfloat16", "type") and not callee_name(call)
    first = call.argument(0)
    is_dtype = first is not None and (
        kinds.kind(step.at(first)) is Kind.DTYPE or suggests(getattr(first, "name", ""), Topic.DTYPE)
    )
    return is_dtype or len(call.args) > 1 or "dtype" in call.keywords or call.has_unpacking


def _concerns(change: Change[bool], module: Ref) -> bool | None:
    """A batch is no part of a model, although both may come out of a container."""
    target = change.target
    assert target is not None
    if objects.is_part_of(module, target):
        return True
    made = objects.objects(target)
    is_any_part = kinds.is_module(target) and not all(isinstance(each.value, Call) for each in made)
    return None if is_any_part or objects.is_part_of(target, module) else False


def _starts_half(made: Ref) -> bool | None:
    """False stands for "as its class builds it"."""
    call = made.value
    assert isinstance(call, Call)
    if callee_name(call) and asks_for_half(made):
        return None if any("quant" in each or each.startswith("load_in") for each in call.keywords) else True
    return False


_KEPT_BY = KEEP_THE_WEIGHTS - {"apply"} | PREPARING_METHODS | INERT_METHODS
#: True if no weight requires grad.
FROZEN = Aspect(
    _freezing,
    frozenset({"requires_grad", "requires_grad_"}),
    initial=_starts_frozen,
    concerns=_concerns,
    kept_by=_KEPT_BY,
    is_open_to_methods=True,
)
#: True if every weight is float16.
HALF = Aspect(
    _casts,
    frozenset({"half", "float", "float16", "float32"}),
    initial=_starts_half,
    concerns=_concerns,
    kept_by=_KEPT_BY | {"scale", "step", "unscale_"},
    is_open_to_methods=True,
)
