from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Choice, Collection, Const, Definition, Loop, Op, Read, Value
from torchwise.flow.resolve import objects, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule

_JOINS = frozenset({"cat", "concat", "concatenate", "vstack", "hstack"})
_FEW_TURNS = 4


@rule(Severity.OFF, on=_JOINS)
def cat_in_loop(call: Call) -> Iterator[Finding]:
    """A tensor is grown by `torch.cat` on every turn of a loop, and read only after it.

    ## Why it matters
    Each `cat` copies all that has been gathered so far, so the time grows with the square of the number of turns.
    A list of the pieces, joined once, copies each of them once.

    The rule is off by default, since most such loops are short. When it is selected, it gives hints.

    ## Example
    ```python
    scores = torch.empty(0)
    for batch in loader:
        scores = torch.cat([scores, score(batch)])
    ```

    ## Instead
    ```python
    pieces = []
    for batch in loader:
        pieces.append(score(batch))
    scores = torch.cat(pieces)
    ```

    ## When to ignore
    When the loop has only a few turns, or the pieces are tiny.
    """
    around = call.loops()[0].contents() if _growth(call) else ()
    grown = [(each, growth) for each in around if isinstance(each, Call) and (growth := _growth(each))]
    grown = [pair for pair in grown if pair[0].loops() == call.loops()]
    if grown and grown[0][0] is call:
        yield Finding(
            call,
            f"{quote(grown[0][1])} is copied whole on every turn; gather the pieces in a list, and join them once",
            [Related(each, f"so is {quote(growth)}", is_witness=False) for each, growth in grown[1:]],
            severity=Severity.HINT,
        )


def _growth(call: Call) -> Definition | None:
    loops, parts = call.loops(), call.argument(0, "tensors")
    if not loops or not isinstance(parts, Collection) or callee_name(call).removeprefix("torch.") not in _JOINS:
        return None
    result = call.parent if isinstance(call.parent, Choice) else call
    growth = result.parent
    if not isinstance(growth, Definition) or not any(growth in getattr(part, "carried", ()) for part in parts.items):
        return None
    return None if _has_few_turns(loops[0]) or _is_needed_early(growth, loops[0]) else growth


def _has_few_turns(loop: Loop) -> bool:
    turns = loop.iterable
    if isinstance(turns, Collection):
        return turns.is_exact
    bound = (
        turns.argument(1) or turns.argument(0) if isinstance(turns, Call) and callee_name(turns) == "range" else None
    )
    return isinstance(bound, Const) and isinstance(bound.value, int) and bound.value <= _FEW_TURNS


def _is_needed_early(growth: Definition, loop: Loop) -> bool:
    """The loop reads the tensor for more than growing it, or runs code that could."""
    if any(loop.holds(read) and not _only_grows(read) for read in growth.reads):
        return True
    if isinstance(growth, Binding):
        return any(each.value.function is not growth.function for each in uses.reads_of(Ref(growth)))
    return any(isinstance(each, Call) and each.receiver and objects.is_self(each.receiver) for each in loop.contents())


def _only_grows(read: Read) -> bool:
    use: Value | None = read.parent
    if isinstance(use, Op):
        return use.operator in ("is", "is not")
    if isinstance(use, Attr):
        return use.name in ("device", "dtype")
    join = use.parent if isinstance(use, Collection) else None
    result = join.parent if join and isinstance(join.parent, Choice) else join
    target = result.parent if result else None
    return (
        isinstance(join, Call) and join.name in _JOINS and isinstance(target, Definition) and target.path == read.path
    )
