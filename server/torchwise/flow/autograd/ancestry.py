"""The nodes that a backward pass from a tensor runs through, whichever way the program took to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torchwise.flow.autograd import nodes
from torchwise.flow.control import conditions, nesting, timeline
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.inquiry import Ref, current, remembered
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Definition,
    Element,
    Item,
    Loop,
    Name,
    Op,
    Param,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import constants, containers, kinds, sources
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.saving import MUTATORS

#: What makes a tensor. Several where branches meet: one of them has run, and we do not know which.
Node = tuple[Ref, ...]
History = Mapping[Node, Certainty]


def history(tensor: Ref, loop: Ref | None = None) -> History:
    """Nearest first. It never reaches into an earlier turn of a loop, and so describes the first turn.

    With a `loop` it describes any later turn instead, and ends at the reads that see what the last turn left.
    """
    return _history((tensor, loop))


def shared(first: History, second: History) -> History:
    return {node: min(certainty, second[node]) for node, certainty in first.items() if node in second}


@remembered(on_cycle=None)
def buffer_certainty(node: Node) -> Certainty | None:
    """How sure it is that the node holds tensors which a backward pass frees. None if it may hold none."""
    if len(node) > 1:
        found = [_best_buffer(history(option)) for option in node]
        return None if None in found else min(each for each in found if each is not None)
    if not (nodes.saves(node[0]) and nodes.is_recorded(node[0])):
        return None
    return Certainty.PRESUMED if nodes.is_unseen_module_call(node[0]) else Certainty.PROVEN


def with_buffers(found: History) -> Iterator[tuple[Node, Certainty]]:
    for node, certainty in found.items():
        if (own := buffer_certainty(node)) is not None:
            yield node, min(certainty, own)


def is_carried(read: Ref, loop: Ref) -> bool:
    """On later turns of the loop, the read may see what an earlier turn assigned."""
    value, head = read.value, loop.value
    if not (isinstance(value, Read) and isinstance(head, Loop) and read.frame is loop.frame and head.holds(value)):
        return False
    return bool(value.carried) and not all(each and head.holds(each) for each in value.definitions)


def is_guarded_by_none(definition: Definition) -> bool:
    """It stands under `if x is None:`, so it gives `x` a first value."""
    return any(
        outcome
        and isinstance(test, Op)
        and test.operator == "is"
        and getattr(test.operands[0], "path", None) == definition.path
        for test, outcome in constants.conditions(definition)
    )


def _best_buffer(found: History) -> Certainty | None:
    return max((certainty for _, certainty in with_buffers(found)), default=None)


@remembered(on_cycle={})
def _history(subject: tuple[Ref, Ref | None]) -> History:
    start, loop = subject
    found: dict[Node, Certainty] = {}
    seen: dict[Ref, Certainty] = {}
    pending = [(start, Certainty.PROVEN)]
    for ref, certainty in pending:
        if seen.get(ref, -1) >= certainty:
            continue
        seen[ref] = certainty
        current().spend()
        reached, onward = _expand(ref, loop)
        for node, own in reached.items():
            found[node] = max(found.get(node, Certainty.UNKNOWN), min(certainty, own))
        pending += [(each, min(certainty, onward.certainty)) for each in onward.refs]
    return found


def _expand(ref: Ref, loop: Ref | None) -> tuple[History, nodes.Inputs]:
    """What is found at a value, and where the search goes on."""
    value = ref.value
    itself: History = {(ref,): Certainty.PROVEN}
    is_open = isinstance(value, Param) and not (ref.frame and ref.frame.call)
    if isinstance(value, Read) and (_is_detached_in_place(value) or _is_assigned_unseen(value)):
        return {}, nodes.Inputs()
    if is_open or (loop and is_carried(ref, loop)):
        return itself, nodes.Inputs()
    options = _alternatives(ref)
    if ref in options:
        return itself, nodes.inputs(ref) if len(options) == 1 else nodes.Inputs()
    if isinstance(value, Item | Part | Element) and not _has_one_place(ref, value):
        return _from_any_turn(ref, _common(options, loop)), nodes.Inputs()
    written = nodes.Inputs(_written_into(ref, value) if isinstance(value, Name) else ())
    # An attribute that its function has not assigned may hold what an earlier call left there.
    state = itself if isinstance(value, Attr) and not any(value.definitions) else {}
    if len(options) > 1:
        return {**state, tuple(options): Certainty.PROVEN, **_common(options, loop)}, written
    return state, nodes.Inputs([*options, *written.refs])


def _common(options: Sequence[Ref], loop: Ref | None) -> History:
    found = history(options[0], loop) if options else {}
    for option in options[1:]:
        found = shared(found, history(option, loop)) if found else found
    return found


def _alternatives(ref: Ref) -> list[Ref]:
    value = ref.value
    options = list(sources.upstream(ref))
    if isinstance(value, Read) and len(options) > 1:
        options = [each for each in options if each.value not in value.carried and not _is_replaced(each.value, value)]
    # `total = 0` and `state = None` only stand in until there is a tensor.
    return [each for each in options if not _is_literal(each.value)] if len(options) > 1 else options


def _is_literal(value: Value) -> bool:
    return isinstance(value.value if isinstance(value, Definition) else value, Const)


def _is_replaced(definition: Value, read: Read) -> bool:
    """A loop that has finished assigns the name on every turn, and is taken to have run."""
    return any(
        later
        and definition in read.definitions
        and isinstance(later.block, Loop)
        and definition.order < later.block.order
        and not later.block.holds(read)
        and not conditions.extra_guards(later, read)
        for later in read.definitions
    )


def _is_detached_in_place(read: Read) -> bool:
    if not read.function.mentions("detach_"):
        return False
    others = (each for definition in read.definitions if definition for each in definition.reads)
    return any(isinstance(each.parent, Attr) and each.parent.name == "detach_" for each in others)


def _is_assigned_unseen(read: Read) -> bool:
    """Another function may have put something else in its place, as a `global` or through a shared container."""
    if isinstance(read, Item) and read.carried:
        holders = (
            each for definition in getattr(read.base, "definitions", ()) if definition for each in definition.reads
        )
        return not all(isinstance(each.parent, Item) and isinstance(each.parent.index, Const) for each in holders)
    function = read.function
    if not isinstance(read, Name) or not any(read.definitions):
        return False
    if function.is_module_level:
        return bool(function.module.reassigners(read.name))
    nested = function.with_nested() if function.mentions("nonlocal") else ()
    return any(read.name in each.body.shared_names for each in nested if each is not function)


def _written_into(ref: Ref, read: Name) -> list[Ref]:
    """What `x[i] = y` and `x.add_(y)` have put into a tensor before it is read."""
    found: list[Value] = []
    only = read.definitions[0] if len(read.definitions) == 1 else None
    for other in only.reads if only and kinds.kind(ref) not in (Kind.LOADER, Kind.DEVICE) else ():
        use = other.parent
        step = use.parent if isinstance(use, Item | Attr) and use.base is other else None
        if step is None or step.order > read.order or conditions.extra_guards(step, read):
            continue
        if isinstance(use, Item) and isinstance(step, Store) and step.target is use:
            found += [step.value] if kinds.is_tensor(ref) else []
        elif isinstance(step, Call) and step.func is use and step.name in MUTATORS:
            found += step.args
    return [ref.at(each) for each in found]


def _has_one_place(ref: Ref, value: Item | Part | Element) -> bool:
    """It takes a fixed position or key from a container that was written out."""
    if isinstance(value, Element) or (isinstance(value, Item) and not isinstance(value.index, Const)):
        return False
    if isinstance(value, Item) and None not in value.definitions:
        return True
    return all(
        _is_literal(each.value)
        or (
            isinstance(each.value, Collection)
            and each.value.is_exact
            and len(containers.entries(each)) == len(each.value.items)
        )
        for each in sources.local_sources(ref.at(value.base))
    )


def _from_any_turn(selection: Ref, found: History) -> History:
    """A container that a loop fills holds one node for each turn, and we do not know which of them is taken."""
    own = set(nesting.loops_around(selection))
    return {
        node: certainty
        for node, certainty in found.items()
        if all(timeline.is_related(each, selection) and own.issuperset(nesting.loops_around(each)) for each in node)
    }
