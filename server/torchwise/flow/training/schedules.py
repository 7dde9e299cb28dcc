"""What a learning-rate scheduler is attached to, and in which unit its length is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Item, Name, Op, Param, Read, Value
from torchwise.flow.resolve import classes, constants, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.training import loaders, ownership
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.training import schedule_length, takes_name_first


def optimizer_of(scheduler: Ref) -> Ref | None:
    """None unless the scheduler is known to be made for one optimizer."""
    given = [_given_optimizer(made) for made in objects.objects(scheduler)]
    known = [each for each in given if each and kinds.kind(each) in (Kind.OPTIMIZER, Kind.UNKNOWN)]
    return known[0] if known and len(known) == len(given) else None


def scheduler_class(made: Ref) -> str:
    """The library's class or function behind a scheduler, also behind a subclass that keeps its `step`."""
    cls = objects.class_of(made) if isinstance(made.value, Call) else None
    if cls is None:
        return callee_name(made)
    bases = classes.library_bases(cls)
    return bases[0] if len(bases) == 1 and not classes.method(classes.lineage(cls), "step") else ""


def is_resumed(made: Ref) -> bool:
    given = _argument(made, None, "last_epoch")
    return given is not None and given.value.text != "-1"


def is_unconditional(call: Ref, scheduler: Ref, beside: Ref | None = None) -> bool:
    """The conditions around a call, other than those around `beside`, only ask whether there is a scheduler."""
    guards = conditions.extra_guards(call, beside) if beside else nesting.guards_around(call)
    tests = (nesting.test_of(guard) for guard in guards if nesting.is_inside(call, guard) or nesting.is_periodic(guard))
    return all(_asks_presence(test, scheduler) for test in tests)


def length_of(made: Ref) -> Ref | None:
    """The argument that says how many steps a schedule, or one phase of it, takes."""
    where = schedule_length(callee_name(made))
    return (_argument(made, None, "steps_per_epoch") or _argument(made, *where)) if where else None


def counts_batches(length: Ref, batch_loop: Ref) -> bool:
    """It is a multiple of `len(loader)`."""
    batches = loaders.iterated(batch_loop)
    found = [_factors(each) for each in sources.sources(length)]
    return bool(found) and all(any(_is_batch_count(each, batches) for each in factors) for factors in found)


def counts_turns(length: Ref, loop: Ref) -> bool:
    """It is the number of turns of `for ... in range(n)`, or a fraction of that."""
    bounds = list(_bounds(loop))
    made = sources.sources(length)
    if len(made) == 1 and isinstance(listed := made[0].value, Collection):
        return bool(listed.items) and all(counts_turns(made[0].at(each), loop) for each in listed.items)
    if any(_is_same_number(length, bound) for bound in bounds):
        return True
    whole = _whole_of(made[0]) if len(made) == 1 else None
    return whole is not None and counts_turns(whole, loop)


def literal_turns(loop: Ref) -> int | None:
    numbers = (literal_number(each) for each in _bounds(loop))
    return max((int(each) for each in numbers if each), default=None)


def literal_number(ref: Ref) -> float | None:
    """For a list, its last item."""
    made = sources.sources(ref)
    value = made[0].value if len(made) == 1 else None
    if isinstance(value, Collection) and value.is_exact and value.items:
        return literal_number(made[0].at(value.items[-1]))
    return value.value if isinstance(value, Const) and isinstance(value.value, int | float) else None


def _given_optimizer(made: Ref) -> Ref | None:
    name = callee_name(made)
    return _argument(made, int(takes_name_first(name)), "optimizer") if name else None


def _argument(made: Ref, position: int | None, keyword: str) -> Ref | None:
    given = made.value.argument(position, keyword) if isinstance(made.value, Call) else None
    return made.at(given) if given else None


def _asks_presence(test: Ref, scheduler: Ref) -> bool:
    value = test.value
    if isinstance(value, Op) and value.operator in ("is not", "!=") and isinstance(value.operands[1], Const):
        value = value.operands[0]
    return isinstance(value, Read) and ownership.is_same(test.at(value), scheduler)


def _bounds(loop: Ref) -> Iterator[Ref]:
    counted = loaders.counter(loop)
    if counted and isinstance(call := counted.value, Call) and len(call.args) in (1, 2):
        stop = call.args[-1]
        terms = stop.operands if isinstance(stop, Op) and stop.operator == "+" else [stop]
        yield from (counted.at(each) for each in terms if not (isinstance(each, Const) and each.value in (0, 1)))


def _is_same_number(first: Ref, second: Ref) -> bool:
    ours, theirs = sources.sources(first), sources.sources(second)
    if len(ours) != 1 or len(theirs) != 1:
        return first.value.function is second.value.function and constants.is_same_expression(first.value, second.value)
    one, other = ours[0].value, theirs[0].value
    if isinstance(one, Const) and isinstance(other, Const):
        return one.value == other.value
    if isinstance(one, Attr | Item) and isinstance(other, Attr | Item) and one.path and one.path == other.path:
        return True
    return isinstance(one, Attr | Item | Param | Name | Call) and ownership.is_same(first, second)


def _whole_of(ref: Ref) -> Ref | None:
    """`n` for `n // 3`, `int(0.5 * n)` and `n - 5`."""
    value = ref.value
    if isinstance(value, Call) and callee_name(value) in ("int", "round") and value.args:
        return ref.at(value.args[0])
    if not isinstance(value, Op) or len(value.operands) != 2:
        return None
    left, right = map(ref.at, value.operands)
    if value.operator == "-" or (value.operator in ("/", "//") and (literal_number(right) or 0) >= 1):
        return left
    shares = [whole for whole, share in ((left, right), (right, left)) if 0 < (literal_number(share) or 0) <= 1]
    return shares[0] if shares and value.operator == "*" else None


@fact(on_cycle=())
def _factors(source: Ref) -> Sequence[Ref]:
    value = source.value
    parts: Sequence[Value] = ()
    if isinstance(value, Op):
        parts = value.operands if value.operator in ("*", "+") else value.operands[:1]
    elif isinstance(value, Call) and callee_name(value) in ("int", "round", "math.ceil", "math.floor"):
        parts = value.args[:1]
    elif isinstance(value, Collection):
        parts = value.items[-1:]
    made = (each for part in parts for each in sources.sources(source.at(part)))
    return list(dict.fromkeys([source, *(factor for each in made for factor in _factors(each))]))


def _is_batch_count(ref: Ref, batches: Ref | None) -> bool:
    sized = _argument(ref, 0, "") if callee_name(ref) == "len" else None
    if sized is None:
        return False
    return kinds.kind(sized) is Kind.LOADER or (
        batches is not None and isinstance(sized.value, Read) and ownership.is_same(sized, batches)
    )
