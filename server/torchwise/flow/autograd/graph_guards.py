"""What the code's own tests, such as `isinstance` and `is_tensor`, say about whether a value has a graph."""

from __future__ import annotations

from torchwise.flow.ir.values import Attr, Call, Choice, Collection, Definition, Name, Op, Read, Value
from torchwise.flow.resolve import constants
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


def needs_no_unwrapping(read: Name) -> bool:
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
