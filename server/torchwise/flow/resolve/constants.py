"""Values that are known before the program runs, and the branches that they decide."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.inquiry import Ref, as_ref, current, fact
from torchwise.flow.ir.values import Attr, Call, Choice, Collection, Const, Name, Op, Read, Value
from torchwise.flow.resolve import assumptions, objects, sources

_OPPOSITES = {"is not": "is", "!=": "==", "not in": "in"}


@fact(on_cycle=None)
def constant(ref: Ref) -> Const | None:
    """The one literal that a value always is. A parameter counts only within a frame."""
    found = [source.value for source in sources.local_sources(ref)]
    literals = [value for value in found if isinstance(value, Const)]
    is_fixed = literals and len(literals) == len(found) and len({repr(each.value) for each in literals}) == 1
    return literals[0] if is_fixed else None


@fact(on_cycle=None)
def truth(ref: Ref) -> bool | None:
    value = ref.value
    if (run := current().run) and (assumed := assumptions.verdict(run, ref)) is not None:
        return assumed
    if isinstance(value, Choice) and value.test is None:
        verdicts = [truth(ref.at(option)) for option in value.options]
        decisive = value.operator == "or"
        return decisive if decisive in verdicts else None if None in verdicts else not decisive
    if isinstance(value, Op):
        return _operator_truth(ref, value)
    literal = constant(ref) if isinstance(value, Const | Read) else None
    return None if literal is None else bool(literal.value)


def is_dead(subject: Value | Ref) -> bool:
    """A condition around it is known to fail."""
    ref = as_ref(subject)
    if run := current().run:
        return assumptions.rules_out(run, ref)
    return any(truth(ref.at(guard.test)) is (not guard.taken) for guard in ref.value.guards())


def conditions(value: Value) -> Iterator[tuple[Value, bool]]:
    """Each simple test that is known at a value, with its outcome. `not`, `and`, `or` and flags are taken apart."""
    for guard in value.guards():
        yield from implied(guard.test, guard.taken)


def implied(test: Value, outcome: bool) -> Iterator[tuple[Value, bool]]:
    if isinstance(test, Op) and test.operator == "not":
        yield from implied(test.operands[0], not outcome)
    elif isinstance(test, Choice) and test.operator == ("and" if outcome else "or"):
        for option in test.options:
            yield from implied(option, outcome)
    else:
        yield test, outcome
        assigned = (*test.definitions, *test.carried) if isinstance(test, Name) else ()
        if len(assigned) == 1 and assigned[0] and isinstance(assigned[0].value, Op | Choice | Read | Call):
            yield from implied(assigned[0].value, outcome)


def is_same_expression(first: Value, second: Value) -> bool:
    """They are spelled alike, spacing aside."""
    if type(first) is not type(second) or _label(first) != _label(second):
        return False
    ours, theirs = first.children(), second.children()
    return len(ours) == len(theirs) and all(map(is_same_expression, ours, theirs))


def option_declarations(subject: Value | Ref) -> list[Call]:
    """For `args.name`, the `add_argument` calls that declare the option."""
    ref = as_ref(subject)
    read = ref.value
    if not isinstance(read, Attr):
        return []
    flags = {read.name, f"--{read.name}", f"--{read.name.replace('_', '-')}", f"-{read.name}"}
    declarations = []
    for parsed in objects.objects(ref.at(read.base)):
        call = getattr(parsed.value, "base", parsed.value)
        if isinstance(call, Call) and call.name in ("parse_args", "parse_known_args") and call.receiver:
            for function in dict.fromkeys(each.value.function for each in objects.objects(parsed.at(call.receiver))):
                declarations += [each for each in function.body.calls if _declares(each, flags)]
    return declarations


def _declares(call: Call, flags: set[str]) -> bool:
    spellings = [call.keywords["dest"]] if "dest" in call.keywords else call.args
    return call.name == "add_argument" and any(isinstance(each, Const) and each.value in flags for each in spellings)


def _label(value: Value) -> object:
    if isinstance(value, Const):
        return repr(value.value)
    return getattr(value, "name", None), getattr(value, "operator", None), tuple(getattr(value, "keywords", ()))


def _operator_truth(ref: Ref, op: Op) -> bool | None:
    operator = _OPPOSITES.get(op.operator, op.operator)
    if operator == "not":
        verdict = truth(ref.at(op.operands[0]))
        return None if verdict is None else not verdict
    if operator not in ("is", "==", "in", ">") or len(op.operands) != 2 or not isinstance(op.operands[0], Read):
        return None
    verdict = _comparison(ref.at(op.operands[0]), operator, op.operands[1])
    return None if verdict is None else verdict is not (op.operator in _OPPOSITES)


def _comparison(left: Ref, operator: str, right: Value) -> bool | None:
    options = right.items if operator == "in" and isinstance(right, Collection) and not right.keys else [right]
    literals = [each.value for each in options if isinstance(each, Const)]
    if len(literals) < len(options) or (operator == "in" and right in options):
        return None
    literal = constant(left)
    if literal is None:
        return None
    if operator != ">":
        return literal.value in literals
    bound = literals[0]
    return literal.value > bound if isinstance(literal.value, int | float) and isinstance(bound, int | float) else None
