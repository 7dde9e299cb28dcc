"""Whether a call of a clipping function is there to limit the gradients, or to measure them."""

from __future__ import annotations

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Definition
from torchwise.flow.resolve import sources

#: A limit this high is a way of asking for the norm.
_NO_LIMIT = 1e6


def limits(call: Call) -> bool:
    limit = call.argument(1, "max_norm") or call.argument(1, "clip_value")
    made = [each.value for each in sources.local_sources(limit)] if limit else []
    parts = [
        part.value if isinstance(part, Const) else getattr(part, "name", None) for each in made for part in each.walk()
    ]
    return not any(each in ("inf", "Inf") or (isinstance(each, int | float) and each >= _NO_LIMIT) for each in parts)


def is_measured(clip: Ref) -> bool:
    """The norm that it returns is used."""
    call = clip.value
    is_dropped = isinstance(call.parent, Definition) and call.parent.path == "_"
    return not (call.is_discarded or is_dropped)


def minds_scale(call: Ref) -> bool:
    """The user takes the scaler's factor into account: in the call's arguments, or by changing the gradients."""
    functions = [site.value.function for site in nesting.sites(call)]
    if not any(each.mentions("get_scale") for each in functions):
        return False
    is_given = any(getattr(each.value, "name", "") == "get_scale" for each in nesting.ingredients(call))
    return is_given or any(each.mentions("grad") for each in functions)
