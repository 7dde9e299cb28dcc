"""What is left of a program in one run. Outside a `Run`, nothing here is asked."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, current
from torchwise.flow.ir.runs import Formula, Run, evaluate, literals_in
from torchwise.flow.ir.values import Branch, Definition, Value, With
from torchwise.flow.resolve import formulas


def verdict(run: Run, test: Ref) -> bool | None:
    """What a test comes to on every turn."""
    return _evaluated(run, formulas.formula(test), is_same_turn=False)


def choose(run: Run, choice: Ref, test: Value) -> bool | None:
    """Which way a conditional expression goes."""
    return _decided(run, formulas.formula(choice.at(test)), choice.value, is_same_turn=True)


def rules_out(run: Run, ref: Ref) -> bool:
    """A condition around the value, or around a call that leads to it, fails on every turn."""
    around_place = run.place.guards() if run.place else ()
    guards = [each for each in _guards_along(ref) if each.value not in around_place or each.frame]
    return False in [_is_taken(run, each, ref.value, is_same_turn=False) for each in guards]


def surviving(run: Run, options: Sequence[Ref], read: Value | None = None) -> tuple[Sequence[Ref], bool]:
    """The alternatives that can be the one that `read` gets, and whether one of them is certain to have run."""
    around = [*read.guards(), *read.blocks()] if read else []
    alive: list[Ref] = []
    certain: list[Ref] = []
    for option in options:
        value = option.value
        is_earlier = read is None or value.order < read.order
        label = getattr(value, "path", None) or value.function
        guards = (option.at(each) for each in value.guards() if each not in around)
        verdicts = [_is_taken(run, each, label, is_same_turn=is_earlier) for each in guards]
        alive += [] if False in verdicts else [option]
        is_direct = all(isinstance(each, Branch | With) or each in around for each in value.blocks())
        certain += [option] if is_earlier and is_direct and verdicts and all(verdicts) else []
    kept = [each for each in alive if not any(_replaces(later, each) for later in certain)]
    return kept, bool(certain)


def entrances(function: Function, frames: Sequence[Frame]) -> Sequence[Frame]:
    """The calls of a function that the current run can make."""
    run = current().run
    if run is None:
        return frames
    found = [each for each in frames if not (each.call and rules_out(run, Ref(each.call, each.caller)))]
    if run.place and run.place.function is function:
        allowed = found if run.entrances is None else [each for each in found if each in run.entrances]
        found = [each for each in allowed if _leads_to_place(run, run.place, each)]
        run.used_entrances.update(dict.fromkeys(found))
    return found


def _leads_to_place(run: Run, place: Value, frame: Frame) -> bool:
    """A fault under a flag that is off for every caller stays a fault, so only the arguments count against a call."""
    return not any(
        evaluate(formulas.of_branch(Ref(guard, frame)), ()) is False
        and evaluate(formulas.of_branch(Ref(guard)), ()) is None
        for guard in place.guards()
    )


def _replaces(later: Ref, earlier: Ref) -> bool:
    new, old = later.value, earlier.value
    is_same_place = isinstance(new, Definition) and isinstance(old, Definition) and new.path == old.path
    return is_same_place and new.function is old.function and later.frame is earlier.frame and old.order < new.order


def _guards_along(ref: Ref) -> Iterator[Ref]:
    yield from map(ref.at, ref.value.guards())
    if ref.frame and ref.frame.call:
        yield from _guards_along(Ref(ref.frame.call, ref.frame.caller))


def _is_taken(run: Run, guard: Ref, label: Hashable, *, is_same_turn: bool) -> bool | None:
    return _decided(run, formulas.of_branch(guard), (guard.value.node, label), is_same_turn=is_same_turn)


def _decided(run: Run, formula: Formula, choice: Hashable, *, is_same_turn: bool) -> bool | None:
    """Where the run leaves it open, notes that `choice` hangs on it."""
    found = _evaluated(run, formula, is_same_turn=is_same_turn)
    for each in literals_in(formula) if found is None else ():
        if (is_same_turn or each.is_steady) and evaluate(each, run.literals) is None:
            run.open_choices.setdefault(each.subject, {})[choice] = each
    return found


def _evaluated(run: Run, formula: Formula, *, is_same_turn: bool) -> bool | None:
    return evaluate(formula, [each for each in run.literals if is_same_turn or each.is_steady])
