"""What the code around a read, such as a test with `isinstance`, says against a graph that may reach it."""

from __future__ import annotations

from torchwise.flow.autograd import graph
from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import (
    Attr,
    Branch,
    Call,
    Choice,
    Collection,
    Const,
    Definition,
    Item,
    Name,
    Op,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import constants, sources
from torchwise.flow.resolve.names import callee_name, qualified_name

_NUMBERS = ("int", "float", "numbers.Number", "numbers.Real")


def is_shown_plain(read: Read) -> bool:
    """A condition around it holds only for a value without a graph."""
    tests = constants.conditions(read)
    return any(_tests_for_number(test, read) if outcome else _tests_for_graph(test, read) for test, outcome in tests)


def is_replaced_if_tensor(read: Read, definition: Definition) -> bool:
    """After `if torch.is_tensor(x): x = x.item()`, the older `x` is no tensor."""
    later = (each for each in read.definitions if each and each.function is definition.function)
    guards = (guard for each in later if each.order > definition.order for guard in each.guards())
    tests = (pair for guard in guards if not guard.holds(read) for pair in constants.implied(guard.test, guard.taken))
    return any(outcome and _tests_for_graph(test, read) for test, outcome in tests)


def is_in_doubt(ref: Ref, read: Name) -> bool:
    return _depends_on_mode(ref, read) or _is_replaced_by_loop(ref, read) or _needs_no_unwrapping(read)


def _is_replaced_by_loop(ref: Ref, read: Name) -> bool:
    """The graph would last only if a loop that assigns the name a value without one never ran."""
    last = max(filter(None, read.definitions), key=lambda each: each.order, default=None)
    if last is None or len(read.definitions) < 2 or not last.loops() or last.loops()[0].holds(read):
        return False
    return not conditions.extra_guards(last, read) and graph.graph(ref.at(last)).state is graph.State.NONE


def _depends_on_mode(ref: Ref, read: Name) -> bool:
    """A test of `self.training` chooses between a value with a graph and one without."""
    if len(read.definitions) < 2 or not read.function.mentions("training"):
        return False
    chosen = [each for each in read.definitions if each and any(map(_tests_mode, each.guards()))]
    return len(chosen) > 1 and not all(graph.is_attached(ref.at(each)) for each in chosen)


def _tests_mode(guard: Branch) -> bool:
    return any(isinstance(each, Attr) and each.name == "training" for each in guard.test.walk())


def may_be_other_entry(ref: Ref) -> bool:
    """It comes from a dict of mixed entries, under a key that we do not know or that a loop may have overwritten."""
    value = ref.value
    is_any_key = isinstance(value, Item) and not isinstance(value.index, Const)
    for each in sources.upstream(ref):
        holder = each.value.parent
        is_rewritten = isinstance(holder, Store) and holder.path is None and bool(holder.loops())
        if (is_rewritten or (is_any_key and getattr(holder, "form", "") == "dict")) and not graph.is_attached(each):
            return True
    return False


def _needs_no_unwrapping(read: Name) -> bool:
    """In `x.item() if test else x`, the author knows the second `x` to be a number."""
    options = read.parent.options if isinstance(read.parent, Choice) and read in read.parent.options else ()
    unwrapped = (each.receiver for each in options if isinstance(each, Call) and each.name == "item")
    return any(getattr(each, "path", "") == read.path for each in unwrapped)


def _tests_for_number(test: Value, read: Read) -> bool:
    if not (isinstance(test, Call) and test.name == "isinstance" and len(test.args) == 2):
        return False
    subject, wanted = test.args
    classes = wanted.items if isinstance(wanted, Collection) else [wanted]
    return getattr(subject, "path", "") == read.path and all(qualified_name(each) in _NUMBERS for each in classes)


def _tests_for_graph(test: Value, read: Read) -> bool:
    """The test holds for every tensor that requires grad."""
    if isinstance(test, Attr):
        return test.name == "requires_grad" and getattr(test.base, "path", "") == read.path
    if isinstance(test, Op) and test.operator in ("==", "is") and callee_name(test.operands[0]) == "type":
        return _tests_for_graph(test.operands[0], read)
    if not (isinstance(test, Call) and getattr(test.argument(0), "path", "") == read.path):
        return False
    classes = (qualified_name(each) for each in test.args[-1].walk())
    is_tensor_class = test.name == "isinstance" and any(name.startswith("torch.") for name in classes)
    return is_tensor_class or test.name in ("is_tensor", "hasattr", "type")
