"""All that a program does to a Module after building it, in any order and under any of its names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.devices import targets
from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Imported, Item, Name, Store, Value
from torchwise.flow.resolve import attributes, classes, constants, objects, roles, uses
from torchwise.flow.resolve.names import callee_name, outer_definitions
from torchwise.spec.names import MODULE_WRAPPERS, RETURN_THEIR_MODULE
from torchwise.spec.pytorch.devices import MOVES, leaves_in_place


class History(NamedTuple):
    moves: Sequence[Ref] = ()
    #: Nothing else can move it or a part of it: no code that we cannot see, and no Module that holds it.
    is_complete: bool = False


@fact(on_cycle=History())
def history(module: Ref) -> History:
    """From the expression that yields the Module onwards."""
    found, cls = uses.follow(module, _same_module), objects.class_of(module)
    called = (use.ref.at(call) for use in found.uses if (call := use.method_call) and targets.is_move(call))
    moves = [each for each in (*called, *map(Ref, _self_moves(cls) if cls else ())) if not constants.is_dead(each)]
    stored = (each.consumer.target for each in found.passages if isinstance(each.consumer, Store))
    if moves or found.escapes or any(map(_may_move, found.uses)) or any(map(_is_member, stored)):
        return History(moves)
    names = sorted({name for use in found.uses if (name := _public_name(use.ref.value))})
    return History(is_complete=not any(_is_moved_by_name((name, module.value.function)) for name in names))


def moves_when_built(cls: Class) -> Sequence[Call]:
    """Each `self.to(..)` of a class that always moves itself in its constructor, and nowhere else."""
    moves = _self_moves(cls)
    return moves if all(each.function.name == "__init__" and not each.guards() for each in moves) else ()


def _same_module(use: uses.Use) -> Iterator[Ref]:
    if ((call := use.method_call) and call.name in RETURN_THEIR_MODULE) or (
        (call := use.passed_to) and callee_name(call) in MODULE_WRAPPERS
    ):
        yield use.ref.at(call)


def _may_move(use: uses.Use) -> bool:
    if passed := use.passed_to:
        return not leaves_in_place(callee_name(passed), passed.name)
    is_part = isinstance(use.consumer, Attr | Item) and not use.method_call
    return _is_member(use.ref.value) or (is_part and is_part_placed(use.consumer))


def _is_member(read: Value) -> bool:
    return isinstance(read, Attr) and objects.is_self(read.base) and roles.module_class(read.function) is not None


def is_part_placed(part: Value) -> bool:
    """It is moved or wrapped, or replaced by anything but a constant or a new layer on the default device."""
    while isinstance(part.parent, Attr | Item) and part.parent.base is part:
        part = part.parent
    use = part.parent
    if isinstance(use, Store) and use.target is part:
        is_plain = isinstance(use.value, Const) or callee_name(use.value).startswith("torch.nn.")
        return not is_plain or targets.places(use.value) or callee_name(use.value) == "torch.nn.Parameter"
    return isinstance(use, Call) and (targets.is_move(use) if use.func is part else callee_name(use) in MODULE_WRAPPERS)


def _public_name(read: Value) -> str | None:
    """`net`, for `self.net` and for a global `net`: other code can reach those."""
    if isinstance(read, Attr):
        return read.name if objects.is_self(read.base) else None
    is_global = isinstance(read, Name) and (read.function.is_module_level or not any(read.definitions))
    return read.name if isinstance(read, Name) and is_global else None


@remembered(on_cycle=True, in_any_run=True)
def _is_moved_by_name(question: tuple[str, Function]) -> bool:
    """Some code moves `something.name`, or moves `name` after importing it."""
    (name, home), program = question, current().program
    naming = set(program.files_mentioning(home.owner.name if home.owner else home.module.stem))
    paths = list(program.files_mentioning(name))
    if not (home.owner and allows(Budget.FILES, len(paths))):
        paths = [path for path in paths if path in naming]
    if home.owner and not allows(Budget.FILES, len(paths)):
        return True
    for module in (home.module, *filter(None, map(program.module, paths))):
        roots = (root for root in module.mentioning(name) if root.mentions("to") or root.mentions("cuda"))
        bodies = (inner.body for root in roots for inner in root.with_nested())
        is_own = module is home.module and not home.owner  # a file does not import its own global
        for read in (read for body in bodies for read in (body.attributes_named if is_own else body.reads_of)(name)):
            is_outside = not objects.is_self(read.base) if isinstance(read, Attr) else _is_imported(read)
            if is_outside and is_part_placed(read):
                return True
    return False


def _is_imported(read: Name) -> bool:
    definitions = [each for each in read.definitions if each] or outer_definitions(read)
    return any(isinstance(each.value, Imported) for each in definitions)


@remembered(on_cycle=(), in_any_run=True)
def _self_moves(cls: Class) -> Sequence[Call]:
    methods = (each for word in sorted(MOVES) for each in attributes.methods_mentioning(classes.lineage(cls), word))
    calls = (call for method in dict.fromkeys(methods) for call in method.body.calls)
    return [call for call in calls if call.receiver and objects.is_self(call.receiver) and targets.is_move(call)]
