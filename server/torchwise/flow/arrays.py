"""Which values a call reads as NumPy arrays."""

from __future__ import annotations

from torchwise.flow import calls, constants
from torchwise.flow.inquiry import Ref
from torchwise.flow.names import callee_name
from torchwise.flow.values import Call, Element
from torchwise.spec.devices import DATA_KEYWORDS, reads_as_array


def converted(call: Call) -> list[Ref]:
    """The receiver of `.numpy()`, or the data that NumPy, scikit-learn or matplotlib is given."""
    name = callee_name(call)
    if call.name == "numpy" and call.receiver and not name:
        force = call.keywords.get("force")
        return [] if force and constants.truth(force) is not False else [Ref(call.receiver)]
    if not (reads_as_array(name) or (not name and _draws_on_axes(call))):
        return []
    keywords = (each for key, each in call.keywords.items() if key in DATA_KEYWORDS)
    return [Ref(each) for each in (*call.args[:2], *keywords) if not isinstance(each, Element)]


def _draws_on_axes(call: Call) -> bool:
    if call.receiver is None or call.name not in ("plot", "imshow", "matshow", "hist") or calls.callees(call):
        return False
    return any(call.function.module.mentioning(word) for word in ("subplots", "add_subplot"))
