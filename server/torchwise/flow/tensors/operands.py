"""An operation's input and arguments, alike for `x.op(a)`, `torch.op(x, a)` and NumPy's functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Call, Collection, Element, Value
from torchwise.flow.resolve import calls, constants, kinds, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.shapes import BARE_REDUCTIONS, REDUCTIONS
from torchwise.spec.tables.operations import TENSOR_METHODS

_NUMPY_LIKE_TORCH = frozenset({"zeros", "ones", "empty", "rand", "randn", "array", "arange", "eye"})


class Applied(NamedTuple):
    ref: Ref
    call: Call
    name: str
    #: The receiver of a method, or the first argument of a function.
    subject: Ref | None
    #: The positional arguments after it.
    args: Sequence[Value]
    is_numpy: bool = False

    def argument(self, position: int, *keywords: str) -> Value | None:
        named = next((self.call.keywords[each] for each in keywords if each in self.call.keywords), None)
        return named or (self.args[position] if position < len(self.args) else None)

    def integer(self, position: int, keyword: str, *, default: int | None = None) -> int | None:
        argument = self.argument(position, keyword)
        return None if self.call.has_unpacking else integer(self.ref.at(argument)) if argument else default

    @property
    def is_loss(self) -> bool:
        return callee_name(self.call).startswith("torch.nn.functional.") and (
            self.name.endswith("_loss") or "cross_entropy" in self.name or self.name == "kl_div"
        )

    @property
    def reduces_everything(self) -> bool:
        is_reduction = self.name in REDUCTIONS or self.name in BARE_REDUCTIONS
        takes_dim = len(self.args) > (self.name == "norm") or self.call.keywords.keys() - {"dtype", "p", "unbiased"}
        return is_reduction and not takes_dim and self.subject is not None and kinds.is_tensor(self.ref)


@fact(on_cycle=None)
def applied(ref: Ref) -> Applied | None:
    """For a call of one of torch's operations, or of a method of that name on an array or an unknown value."""
    call = ref.value
    if not isinstance(call, Call):
        return None
    if dotted := callee_name(call):
        name = dotted.rpartition(".")[2]
        is_numpy = dotted.startswith("numpy.") and name in _NUMPY_LIKE_TORCH
        first = call.argument(0, "input") or call.keywords.get("data")
        is_known = is_numpy or (kinds.operation(ref) and not dotted.startswith(("torch.linalg.", "torch.fft.")))
        return Applied(ref, call, name, ref.at(first) if first else None, call.args[1:], is_numpy) if is_known else None
    if call.receiver is None or (call.name not in TENSOR_METHODS and call.name != "astype"):
        return None
    receiver = ref.at(call.receiver)
    held = kinds.kind(receiver)
    if held not in (Kind.TENSOR, Kind.ARRAY, Kind.UNKNOWN) or calls.callees(ref):
        return None
    return Applied(ref, call, call.name, receiver, call.args, held is Kind.ARRAY)


def integer(ref: Ref) -> int | None:
    literal = constants.constant(ref)
    return literal.value if literal and type(literal.value) is int else None


def listed(ref: Ref, arguments: Sequence[Value]) -> list[Ref] | None:
    """The integers in `f(2, 3)` or `f((2, 3))`. None if their number is unknown."""
    found = [ref.at(each) for each in arguments]
    if len(found) == 1 and not isinstance(arguments[0], Element) and kinds.kind(found[0]) is not Kind.NUMBER:
        source, *others = sources.local_sources(found[0]) or found
        written = source.value
        is_fixed = isinstance(written, Collection) and (written.form == "tuple" or source == found[0])
        if others or not (is_fixed and isinstance(written, Collection) and written.is_exact):
            return None
        return [source.at(item) for item in written.items]
    return None if not found or any(isinstance(each, Element) for each in arguments) else found


def sizes_in(ref: Ref, arguments: Sequence[Value]) -> tuple[int | None, ...] | None:
    found = listed(ref, arguments)
    return None if found is None else tuple(map(integer, found))
