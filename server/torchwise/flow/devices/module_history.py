"""What a program does to a Module after building it, under any of its names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.devices import targets
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Imported, Item, Name, Store, Value
from torchwise.flow.resolve import attributes, classes, constants, kinds, objects, roles, uses
from torchwise.flow.resolve.names import callee_name, outer_definitions
from torchwise.spec.names import MODULE_WRAPPERS, RETURN_THEIR_MODULE
from torchwise.spec.pytorch.devices import MOVES

_MAX_FILES = 12
#: These look at a Module and leave it where it is.
_ONLOOKERS = frozenset(
    {"print", "str", "repr", "type", "len", "isinstance", "hasattr", "copy.deepcopy", "torch.save", "torch.compile"}
)
_ONLOOKING_METHODS = frozenset({"format", "info", "debug", "watch", "add_graph"})


class History(NamedTuple):
    moves: Sequence[Ref] = ()
    #: Code that we cannot see, or a Module that holds it, may move it too.
    is_shared: bool = False
    #: One of its parts is moved or replaced by itself.
    is_split: bool = False


@fact(on_cycle=History(is_shared=True))
def history(module: Ref) -> History:
    """What is done to a Module from the expression that yields it onwards."""
    found = uses.follow(module, _same_module)
    moves: list[Ref] = []
    is_shared, is_split = bool(found.escapes), False
    for use in found.uses:
        call = use.method_call
        if call and targets.is_move(call) and _is_unused_by_script(call.function, module.value.function):
            is_shared = True
        elif call and targets.is_move(call):
            moves += [] if constants.is_dead(use.ref.at(call)) else [use.ref.at(call)]
        elif passed := use.passed_to:
            is_shared |= callee_name(passed) not in _ONLOOKERS and passed.name not in _ONLOOKING_METHODS
        elif isinstance(use.consumer, Attr | Item) and not call:
            is_split |= _is_part_placed(use.consumer)
        is_shared |= _is_member(use.ref.value)
    is_shared |= any(isinstance(each.consumer, Store) and _is_member(each.consumer.target) for each in found.passages)
    holders = {name for use in found.uses if (name := _public_name(use.ref.value))}
    is_shared = is_shared or (
        not moves and any(_is_moved_by_name(name, module.value.function) for name in sorted(holders))
    )
    cls = objects.class_of(module)
    return History([*moves, *(map(Ref, _self_moves(cls)) if cls else ())], is_shared, is_split)


def places(value: Value) -> bool:
    calls = (each for each in value.walk() if isinstance(each, Call))
    return any(each.name in MOVES or "device" in each.keywords or "Parallel" in each.name for each in calls)


def _is_unused_by_script(function: Function, maker: Function) -> bool:
    """The top level makes the Module, and nothing in the file uses this function."""
    is_beside = maker.is_module_level and function.parent is maker and function.root is function and not function.owner
    scopes = (inner for root in function.module.mentioning(function.name) for inner in root.with_nested())
    reads = (read for scope in scopes for read in scope.body.reads_of(function.name))
    return is_beside and not any(isinstance(read, Name) for read in reads)


def _is_member(read: Value) -> bool:
    return isinstance(read, Attr) and objects.is_self(read.base) and roles.module_class(read.function) is not None


def _same_module(use: uses.Use) -> Iterator[Ref]:
    if ((call := use.method_call) and call.name in RETURN_THEIR_MODULE) or (
        (call := use.passed_to) and callee_name(call) in MODULE_WRAPPERS
    ):
        yield use.ref.at(call)


def _is_part_placed(part: Value) -> bool:
    while isinstance(part.parent, Attr | Item) and part.parent.base is part:
        part = part.parent
    use = part.parent
    if isinstance(use, Store) and use.target is part:
        return places(use.value) or _swaps_weights(use)
    return isinstance(use, Call) and (targets.is_move(use) if use.func is part else callee_name(use) in MODULE_WRAPPERS)


def _swaps_weights(store: Store) -> bool:
    """It puts in a tensor, or a Module of the project's own, whose device need not be that of the old part."""
    if getattr(store.target, "name", "") == "data":
        return _is_computed_from_placed(store.value)
    return any(objects.class_of(each) and kinds.is_module(each) for each in objects.objects(store.value))


def _is_computed_from_placed(value: Value) -> bool:
    pending = [value]
    for each in pending:
        names = (part for part in each.walk() if isinstance(part, Name))
        pending += [made.value for name in names for made in name.definitions if made and made.value not in pending]
    return any(map(places, pending))


def _public_name(read: Value) -> str | None:
    """`net`, for `self.net` and for a global `net`: other code can reach those."""
    if isinstance(read, Attr):
        return read.name if objects.is_self(read.base) else None
    is_global = isinstance(read, Name) and (read.function.is_module_level or not any(read.definitions))
    return read.name if isinstance(read, Name) and is_global else None


def _is_moved_by_name(name: str, home: Function) -> bool:
    """Some code moves `something.name`, or moves `name` after importing it."""
    program = current().program
    naming = set(program.files_mentioning(home.owner.name if home.owner else home.module.stem))
    paths = [path for path in program.files_mentioning(name) if path in naming or home.owner]
    for module in (
        home.module,
        *filter(None, map(program.module, sorted(paths, key=lambda each: each not in naming)[:_MAX_FILES])),
    ):
        roots = (root for root in module.mentioning(name) if root.mentions("to") or root.mentions("cuda"))
        for read in (read for root in roots for inner in root.with_nested() for read in inner.body.reads_of(name)):
            is_outside = not objects.is_self(read.base) if isinstance(read, Attr) else _is_imported(read)
            if is_outside and _is_part_placed(read):
                return True
    return False


def _is_imported(read: Name) -> bool:
    definitions = [each for each in read.definitions if each] or outer_definitions(read)
    return any(isinstance(each.value, Imported) for each in definitions)


@remembered(on_cycle=())
def _self_moves(cls: Class) -> Sequence[Call]:
    methods = (
        each for word in ("to", "cuda", "cpu") for each in attributes.methods_mentioning(classes.lineage(cls), word)
    )
    calls = (call for method in dict.fromkeys(methods) for call in method.body.calls)
    return [call for call in calls if call.receiver and objects.is_self(call.receiver) and targets.is_move(call)]
