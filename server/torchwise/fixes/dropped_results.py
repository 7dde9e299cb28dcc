"""Two ways to keep the result of an operation: assign it to its input, or use the form that works in place."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes
from torchwise.flow.autograd import graph
from torchwise.flow.devices import rebinding
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Item, Name, Op, Read, Value
from torchwise.flow.resolve import kinds, sources
from torchwise.flow.resolve.containers import is_slice
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.shapes import CONVERSIONS, RESHAPE_IN_PLACE
from torchwise.spec.tables.operations import TENSOR_METHODS, Result

#: Their `_` forms do something else, or keep a dtype that the result would not have.
_UNLIKE_THEIR_IN_PLACE_FORM = frozenset({"bernoulli", "normal", "resize", "resize_as", "float_power"})


def assign_result(expression: Value, targets: Sequence[Read]) -> Changes:
    """`x.to(d)` to `x = x.to(d)`."""
    texts = [each.text for each in targets]
    if any("\n" in text or "\r" in text for text in texts):
        return None
    return expressions.insert_before(expressions.with_parentheses(expression), f"{', '.join(texts)} = ")


def can_assign(target: Read, result: Value) -> bool:
    """The assignment would run, and whoever reads the tensor later would see the result."""
    ref = Ref(target)
    if isinstance(target, Attr) and target.name == "data" and kinds.is_tensor(target.base):
        return target.path is not None and getattr(result, "name", "") in (
            "to",
            "cuda",
            "cpu",
            "float",
            "double",
            "half",
        )
    if rebinding.may_be_leaf(ref):
        return False
    if isinstance(target, Name):
        is_effective = rebinding.next_read(target) or not rebinding.is_borrowed(ref) or _is_shared(target)
        return bool(is_effective) and not rebinding.is_outer_name(target)
    if isinstance(target, Item) and kinds.is_tensor(target.base):
        # Assigning to part of a tensor copies the values back, into the old shape, dtype and device.
        return _keeps_layout(result) and not rebinding.may_be_leaf(Ref(target.base))
    return rebinding.accepts_assignment(ref)


def make_in_place(call: Call, subject: Read) -> Changes:
    """`x.clamp(0)` or `torch.clamp(x, 0)` to `x.clamp_(0)`. None where that would raise or change a copy."""
    if not _has_in_place_form(call) or not _can_change(call, Ref(subject)):
        return None
    if call.receiver is subject:
        return expressions.insert_after(expressions.name_place(call), "_")
    if callee_name(call) != f"torch.{call.name}" or call.args[:1] != [subject] or "\n" in subject.text:
        return None
    removal = expressions.remove_argument(call, subject)
    renaming = expressions.replace(call.func, f"{subject.text}.{call.name}_")
    return [*renaming, *removal] if renaming and removal else None


def _is_shared(name: Name) -> bool:
    """Other functions may read it."""
    function = name.function
    is_loop_target = any(
        each and each.statement.node is each.block.node for each in name.definitions if each and each.block
    )
    return (function.is_module_level and not is_loop_target) or name.name in function.body.shared_names


def _has_in_place_form(call: Call) -> bool:
    row = TENSOR_METHODS.get(call.name)
    has_form = f"{call.name}_" in TENSOR_METHODS and call.name not in _UNLIKE_THEIR_IN_PLACE_FORM
    return has_form and row is not None and row.dtype is None


def _keeps_layout(result: Value) -> bool:
    if isinstance(result, Call):
        return _has_in_place_form(result) and result.name not in CONVERSIONS and not _reshapes(result)
    return isinstance(result, Op)


def _reshapes(call: Call) -> bool:
    return f"{call.name}_" in RESHAPE_IN_PLACE


def _can_change(call: Call, subject: Ref) -> bool:
    place = subject.value
    is_alias = isinstance(place, Attr) and place.name in ("data", "grad")
    is_part = isinstance(place, Item) and kinds.kind(place.base) is not Kind.CONTAINER
    changes_header = _reshapes(call) or call.name == "detach"
    if isinstance(place, Item) and not _is_basic(place.index):
        return False
    if is_alias:
        return not changes_header
    if rebinding.may_be_leaf(subject) or (changes_header and is_part):
        return False
    makers = [kinds.operation(each) for each in sources.sources(subject)]
    if call.name == "detach":
        return not any(row and row.result is Result.VIEW for row in makers)
    is_expanded = any(row and "expand" in row.name for row in makers)
    return not (is_expanded or graph.is_attached(subject))


def _is_basic(index: Value) -> bool:
    """It selects a view. A mask or a list of indices selects a copy."""
    if isinstance(index, Collection) and index.form == "tuple":
        return all(map(_is_basic, index.items))
    return isinstance(index, Const) or is_slice(index) or kinds.kind(index) in (Kind.NUMBER, Kind.STRING)
