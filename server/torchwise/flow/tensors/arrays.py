"""NumPy arrays: which values a call reads as such, and which are single numbers."""

from __future__ import annotations

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Element, Op
from torchwise.flow.resolve import calls, constants, kinds, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import DATA_KEYWORDS, reads_as_array
from torchwise.spec.pytorch.host import NUMPY_ELEMENTWISE, NUMPY_REDUCTIONS


def converted(call: Call) -> list[Ref]:
    """The receiver of `.numpy()`, or the data that a library which works on arrays is given."""
    name = callee_name(call)
    if call.name == "numpy" and call.receiver and not name:
        force = call.keywords.get("force")
        return [] if force and constants.truth(force) is not False else [Ref(call.receiver)]
    if not (reads_as_array(name) or (not name and _draws_on_axes(call))):
        return []
    keywords = (each for key, each in call.keywords.items() if key in DATA_KEYWORDS)
    return [Ref(each) for each in (*call.args[:2], *keywords) if not isinstance(each, Element)]


@fact(on_cycle=False)
def may_be_scalar(ref: Ref) -> bool:
    """NumPy returns a single number from `np.log(2)`, `np.mean(values)` and `np.random.normal()`."""
    return any(map(_makes_scalar, sources.local_sources(ref)))


def _makes_scalar(source: Ref) -> bool:
    value = source.value
    name = callee_name(value).removeprefix("numpy.")
    if isinstance(value, Op):
        operands = value.operands
    elif not isinstance(value, Call) or not {"size", "axis"}.isdisjoint(value.keywords):
        return False
    elif name in NUMPY_REDUCTIONS or name in ("random.rand", "random.randn", "random.random"):
        return len(value.args) == (name in NUMPY_REDUCTIONS)
    elif name in NUMPY_ELEMENTWISE and len(value.args) < 3:
        operands = value.arguments
    else:
        return False
    given = map(source.at, operands)
    return all(kinds.kind(each) not in (Kind.ARRAY, Kind.CONTAINER) or may_be_scalar(each) for each in given)


def _draws_on_axes(call: Call) -> bool:
    if call.receiver is None or call.name not in ("plot", "imshow", "matshow", "hist") or calls.callees(call):
        return False
    return any(call.function.module.mentioning(word) for word in ("subplots", "add_subplot"))
