"""Where the interpreter is: which assignments reach this point, and which steps came just before."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import libcst as cst

from torchwise.flow.ir.body import Body, Environment
from torchwise.flow.ir.values import Binding, Block, Branch, Definition, Loop, Read, Statement, Step, Value

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Function
    from torchwise.syntax.units import Unit

V = TypeVar("V", bound=Value)
S = TypeVar("S", bound=Step)
B = TypeVar("B", bound=Block)
R = TypeVar("R", bound=Read)

UNASSIGNED: tuple[Definition | None, ...] = (None,)
#: Only the nearest conditions are kept, so that a long `elif` ladder does not cost its square.
_MAX_GUARDS = 48


class Point(NamedTuple):
    """A point with no `frontier` cannot be reached."""

    environment: Environment
    frontier: list[Step]


@dataclass
class OpenLoop:
    head: Loop
    before: Environment
    breaks: list[Point] = field(default_factory=list)
    continues: list[Point] = field(default_factory=list)


class State:
    def __init__(self, function: Function, unit: Unit, node: cst.CSTNode) -> None:
        self.function = function
        self.unit = unit
        self.body = Body()
        self.statement = Statement(node, node, unit, function)
        self.block: Block | None = None
        self.guards: tuple[Branch, ...] = ()
        self.environment: Environment = {}
        self.frontier: list[Step] = []
        self.loops: list[OpenLoop] = []
        self.exits: list[Point] = []
        self._paths_under: dict[str, set[str]] = {}
        self.body.entry = self.step(Step(), node)

    def add(self, value: V, node: cst.CSTNode, children: Iterable[Value] = ()) -> V:
        values = self.body.values
        value.node = node
        value.statement = self.statement
        value.function = self.function
        value.block = self.block
        value.order = len(values)
        value.parent = None
        values.append(value)
        self.statement.values.append(value)
        for child in children:
            child.parent = value
        return value

    def step(self, step: S, node: cst.CSTNode, children: Iterable[Value] = ()) -> S:
        self.add(step, node, children)
        step.before = self.frontier
        step.after = []
        for earlier in self.frontier:
            earlier.after.append(step)
        self.frontier = [step] if self.frontier or step.order == 0 else []
        return step

    def read(self, read: R, path: str | None) -> R:
        read.path = path
        read.carried = ()
        read.definitions = self.environment.get(path, UNASSIGNED) if path else UNASSIGNED
        for definition in read.definitions:
            if definition:
                definition.reads.append(read)
        return read

    def define(self, definition: Definition, node: cst.CSTNode) -> None:
        # In `a = b = f()` the value has several consumers; the first is its parent.
        self.step(definition, node, () if definition.value.parent else (definition.value,))
        definition.reads = []
        path = definition.path
        if path is None:
            return
        root = path if isinstance(definition, Binding) else path.replace("[", ".").partition(".")[0]
        for longer in self._paths_under.get(root, ()):
            if longer.startswith((f"{path}.", f"{path}[")):
                self.environment.pop(longer, None)
        if root != path:
            self._paths_under.setdefault(root, set()).add(path)
        self.environment[path] = (definition,)

    def doubt_attributes(self, root: str) -> None:
        """A method of `root` has run, and may have assigned its attributes."""
        for path in self._paths_under.get(root, ()):
            known = self.environment.get(path, UNASSIGNED)
            if None not in known:
                self.environment[path] = (*known, None)

    def open(self, block: B, node: cst.CSTNode) -> B:
        self.step(block, node)
        self.block = block
        return block

    def close(self, block: Block) -> None:
        block.end = len(self.body.values) - 1
        self.block = block.block

    def guard(self, branch: Branch) -> None:
        self.guards = (*self.guards[1 - _MAX_GUARDS :], branch)

    def snapshot(self) -> Point:
        return Point(self.environment.copy(), list(self.frontier))

    def leave(self) -> Point:
        """Ends this path, for a jump."""
        point = self.snapshot()
        self.frontier = []
        return point

    def resume(self, points: Sequence[Point]) -> None:
        live = [point for point in points if point.frontier] or points[:1]
        self.environment = merge([point.environment for point in live])
        self.frontier = list(dict.fromkeys(step for point in live for step in point.frontier))

    def open_loop(self, head: Loop, node: cst.CSTNode) -> None:
        self.loops.append(OpenLoop(head, self.environment.copy()))
        self.open(head, node)

    def close_loop(self, *, can_finish: bool = True) -> list[Point]:
        """Ties the back edge, goes on from where the loop finishes, and returns its breaks."""
        loop = self.loops.pop()
        head = loop.head
        self.close(head)
        self.resume([Point(self.environment, self.frontier), *loop.continues])
        if self.frontier:
            head.before = [*head.before, *self.frontier]
            for step in self.frontier:
                step.after.append(head)
            self._carry(head)
            self.environment = merge([loop.before, self.environment]) | _targets(head, self.environment)
        else:
            is_left_at_once = head.iterable is not None and bool(loop.breaks)  # `for x in loader: break`
            self.environment, self.frontier = loop.before, [head] if head.before and not is_left_at_once else []
        if not can_finish:
            self.frontier = []
        return [
            Point(_as_on_any_turn(point.environment, self.environment, head), point.frontier) for point in loop.breaks
        ]

    def _carry(self, head: Loop) -> None:
        """A read that can see what was there before the loop can also see what its last turn left."""
        for value in self.body.values[head.order :]:
            if isinstance(value, Read) and value.path in self.environment and _predates(value.definitions, head):
                for definition in self.environment[value.path]:
                    is_new = definition not in value.definitions and definition not in value.carried
                    if definition and definition.order > head.order and is_new and not _is_rebound(value, head):
                        value.carried += (definition,)
                        definition.reads.append(value)


def merge(environments: Sequence[Environment]) -> Environment:
    merged = environments[0].copy()
    for other in environments[1:]:
        for path in merged.keys() - other.keys():
            if None not in merged[path]:
                merged[path] += UNASSIGNED
        for path, theirs in other.items():
            ours = merged.get(path, UNASSIGNED)
            if ours is not theirs:
                merged[path] = tuple(dict.fromkeys(ours + theirs))
    return merged


def _targets(head: Loop, at_end: Environment) -> Environment:
    """A `for` runs at least once, so its targets do not keep what they held before it."""
    made = (each for each in head.statement.values if isinstance(each, Binding) and each.block is head)
    return {each.name: at_end[each.name] for each in made if isinstance(head.node, cst.For) and each.name in at_end}


def _predates(definitions: Sequence[Definition | None], head: Loop) -> bool:
    return any(definition is None or definition.order < head.order for definition in definitions)


def _is_rebound(read: Read, head: Loop) -> bool:
    """`batch['x']` does not carry over when each turn has a new `batch`."""
    root: Value = read
    while children := root.children():
        root = children[0]
    return root is not read and isinstance(root, Read) and not _predates(root.definitions, head)


def _as_on_any_turn(at_break: Environment, at_head: Environment, head: Loop) -> Environment:
    exposed = {path: known for path, known in at_head.items() if _predates(at_break.get(path, UNASSIGNED), head)}
    return merge([at_break, at_break | exposed])
