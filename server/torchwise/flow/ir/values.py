"""What the interpreter makes of a function: one value per expression, linked to the values it came from.

Values hold only what the function's own text says. What they *are* is asked later, of the other files here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING

import libcst as cst

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Class, Function
    from torchwise.syntax.units import Place, Unit

NO_KEYWORDS: Mapping[str, Value] = MappingProxyType({})


class Statement:
    """`node` is a simple or compound statement; `line` is the line that holds a simple one, else `node`."""

    __slots__ = ("function", "guards", "line", "node", "parent", "siblings", "unit", "values")

    def __init__(self, node: cst.CSTNode, line: cst.CSTNode, unit: Unit, function: Function) -> None:
        self.node = node
        self.line = line
        self.unit = unit
        self.function = function
        self.parent: Statement | None = None
        #: The statements of the same suite, this one among them.
        self.siblings: list[Statement] = []
        #: Branches known to have been taken, by an enclosing `if` or by an earlier one that left.
        self.guards: tuple[Branch, ...] = ()
        #: Its own values, without those of statements nested in it.
        self.values: list[Value] = []

    @property
    def place(self) -> Place:
        return self.unit.place(self.node, self.node)

    def walk(self) -> Iterator[Value]:
        """Its values and those of the statements nested in it."""
        for value in self.function.body.values[self.values[0].order :] if self.values else ():
            if self not in value.statement.lineage():
                break
            yield value

    def and_later(self) -> Iterator[Statement]:
        """This statement, then those after it in its suite that compute anything."""
        yield (last := self)
        for value in self.function.body.values[self.values[0].order :] if self.values else ():
            beside = next((each for each in value.statement.lineage() if each.siblings is self.siblings), None)
            if beside is None and self.parent:
                return
            if beside and beside is not last:
                yield (last := beside)

    def lineage(self) -> Iterator[Statement]:
        """This statement, then those around it."""
        statement: Statement | None = self
        while statement:
            yield statement
            statement = statement.parent


class Value:
    __slots__ = ("block", "function", "node", "order", "parent", "statement")

    node: cst.CSTNode
    statement: Statement
    function: Function
    #: The innermost branch, loop, `with` or `try` around it.
    block: Block | None
    #: Rises in the order of execution, within one function.
    order: int
    #: What consumes it. None for a statement, and for an expression whose result is dropped.
    parent: Value | None

    @property
    def place(self) -> Place:
        return self.statement.unit.place(self.node, self.statement.node)

    @property
    def text(self) -> str:
        return self.place.text

    @property
    def is_discarded(self) -> bool:
        return isinstance(self.statement.node, cst.Expr) and self.statement.node.value is self.node

    def blocks(self) -> Iterator[Block]:
        """The blocks around it, innermost first."""
        block = self.block
        while block:
            yield block
            block = block.block

    def loops(self) -> list[Loop]:
        return [block for block in self.blocks() if isinstance(block, Loop)]

    def guards(self) -> list[Branch]:
        """The conditions known to hold here."""
        found, block = list(self.statement.guards), self.block
        while block and block.statement is self.statement:  # a conditional expression, or a comprehension
            if isinstance(block, Branch):
                found.append(block)
            block = block.block
        return found

    def children(self) -> Sequence[Value]:
        return ()

    def walk(self) -> Iterator[Value]:
        """This value and every expression written inside it."""
        yield self
        for child in self.children():
            yield from child.walk()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.text[:60]!r}>"


class Step(Value):
    """A point on the function's control-flow graph. A loop's body is taken to run at least once."""

    __slots__ = ("after", "before")

    before: list[Step]
    after: list[Step]


class Const(Value):
    """A number, string, bytes, bool, None or `...`."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value


class Opaque(Value):
    """An expression that we do not model, such as a format string, a slice or an `assert`."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Value] = ()) -> None:
        self.parts = parts

    def children(self) -> Sequence[Value]:
        return self.parts


class Read(Value):
    """Reads a place that may have been assigned. `path` spells it (`x`, `self.x`, `batch['x']`), if it is simple."""

    __slots__ = ("carried", "definitions", "path")

    path: str | None
    #: The assignments that reach it. None stands for the paths on which this function has made none.
    definitions: tuple[Definition | None, ...]
    #: Those that reach it only from an earlier turn of a loop.
    carried: tuple[Definition, ...]


class Name(Read):
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Attr(Read):
    __slots__ = ("base", "name")

    def __init__(self, base: Value, name: str) -> None:
        self.base = base
        self.name = name

    def children(self) -> Sequence[Value]:
        return (self.base,)


class Item(Read):
    """`base[index]`. Several indices form a tuple `Collection`, and a slice is `Opaque`."""

    __slots__ = ("base", "index")

    def __init__(self, base: Value, index: Value) -> None:
        self.base = base
        self.index = index

    def children(self) -> Sequence[Value]:
        return (self.base, self.index)


class Part(Value):
    """One position of an unpacked value. Negative after a starred target, and None for that target itself."""

    __slots__ = ("base", "index")

    def __init__(self, base: Value, index: int | None) -> None:
        self.base = base
        self.index = index


class Element(Value):
    """Any one element of an iterable: a loop's target, or a starred argument or item."""

    __slots__ = ("base",)

    def __init__(self, base: Value) -> None:
        self.base = base

    def children(self) -> Sequence[Value]:
        return (self.base,) if self.base.statement is self.statement and self.base.parent is self else ()


class Entered(Value):
    """What `with context as target` binds."""

    __slots__ = ("context",)

    def __init__(self, context: Value) -> None:
        self.context = context


class Op(Value):
    """An operator, by its symbol: `+`, `@`, `<`, `is not`, `not`. `in_place` marks `+=` and its kin."""

    __slots__ = ("in_place", "operands", "operator")

    def __init__(self, operator: str, operands: Sequence[Value], *, in_place: bool = False) -> None:
        self.operator = operator
        self.operands = operands
        self.in_place = in_place

    def children(self) -> Sequence[Value]:
        return self.operands


class Choice(Value):
    """One of two values. `operator` is `if` (then `test` picks the first), `and` or `or`."""

    __slots__ = ("operator", "options", "test")

    def __init__(self, operator: str, options: Sequence[Value], test: Value | None = None) -> None:
        self.operator = operator
        self.options = options
        self.test = test

    def children(self) -> Sequence[Value]:
        return (self.test, *self.options) if self.test else self.options


class Collection(Value):
    """A `list`, `tuple`, `set`, `dict` or `generator`. Positions mean nothing unless it `is_exact`."""

    __slots__ = ("form", "is_exact", "items", "keys")

    def __init__(self, form: str, items: Sequence[Value], keys: Sequence[Value] = (), *, is_exact: bool = True) -> None:
        self.form = form
        self.items = items
        self.keys = keys
        self.is_exact = is_exact

    def children(self) -> Sequence[Value]:
        return (*self.keys, *self.items)


class Param(Value):
    """`index` counts positional parameters, and is None for the others. `star` is "", "*" or "**"."""

    __slots__ = ("annotation", "default", "index", "name", "star")

    def __init__(self, name: str, index: int | None, star: str) -> None:
        self.name = name
        self.index = index
        self.star = star
        self.default: Value | None = None
        self.annotation: Value | None = None

    @property
    def is_receiver(self) -> bool:
        """The `self` or `cls` of a method."""
        function = self.function
        return self.index == 0 and function.owner is not None and not function.is_decorated("staticmethod")


class Imported(Value):
    """`import module`, or `from module import name`. `level` counts the leading dots."""

    __slots__ = ("level", "module", "name")

    def __init__(self, module: str, name: str | None, level: int = 0) -> None:
        self.module = module
        self.name = name
        self.level = level


class Defined(Value):
    """A `def`, `lambda` or `class`."""

    __slots__ = ("target",)

    def __init__(self, target: Function | Class) -> None:
        self.target = target


class Call(Step):
    """A starred argument is an `Element` in `args`; `**options` is one in `keywords`, under "**"."""

    __slots__ = ("args", "func", "keywords", "name")

    def __init__(self, func: Value, args: Sequence[Value], keywords: Mapping[str, Value] = NO_KEYWORDS) -> None:
        self.func = func
        self.args = args
        self.keywords = keywords
        #: The last name as written: `to` in `x.to(d)`.
        self.name = func.name if isinstance(func, Name | Attr) else ""

    @property
    def receiver(self) -> Value | None:
        return self.func.base if isinstance(self.func, Attr) else None

    @property
    def arguments(self) -> list[Value]:
        return [*self.args, *self.keywords.values()]

    @property
    def has_unpacking(self) -> bool:
        return any(isinstance(argument, Element) for argument in self.arguments)

    def argument(self, position: int | None, keyword: str | None = None) -> Value | None:
        if keyword is not None and keyword in self.keywords:
            return self.keywords[keyword]
        if position is None or position >= len(self.args):
            return None
        return None if any(isinstance(arg, Element) for arg in self.args[: position + 1]) else self.args[position]

    def children(self) -> Sequence[Value]:
        return (self.func, *self.args, *self.keywords.values())


class Definition(Step):
    """An assignment of any form. Its node is the target."""

    __slots__ = ("path", "reads", "value")

    path: str | None
    value: Value
    #: The reads that it reaches, in its own function.
    reads: list[Read]


class Binding(Definition):
    """Assigns a name: also a parameter, a loop's target, an import or a `def`."""

    __slots__ = ("name",)

    def __init__(self, name: str, value: Value) -> None:
        self.name = self.path = name
        self.value = value


class Store(Definition):
    """Assigns an attribute or an item."""

    __slots__ = ("target",)

    def __init__(self, target: Attr | Item, value: Value) -> None:
        self.target = target
        self.path = target.path
        self.value = value


class Delete(Step):
    __slots__ = ("target",)

    def __init__(self, target: Value) -> None:
        self.target = target


class Return(Step):
    """A `return`, a `yield`, or the expression of a lambda."""

    __slots__ = ("is_yield", "value")

    def __init__(self, value: Value | None, *, is_yield: bool = False) -> None:
        self.value = value
        self.is_yield = is_yield


class Unparsed(Step):
    """A statement that is not valid Python. It may have done anything to the names in `words`."""

    __slots__ = ("words",)

    def __init__(self, words: frozenset[str]) -> None:
        self.words = words


class Block(Step):
    """Entered at this step. The values inside it have an `order` above its own, up to `end`."""

    __slots__ = ("end",)

    end: int

    def holds(self, value: Value) -> bool:
        return value.function is self.function and self.order < value.order <= self.end

    def contents(self) -> Sequence[Value]:
        return self.function.body.values[self.order + 1 : self.end + 1]


class Branch(Block):
    """Runs when `test` is `taken`. Every `if` has both, with or without an `else`."""

    __slots__ = ("taken", "test")

    def __init__(self, test: Value, *, taken: bool) -> None:
        self.test = test
        self.taken = taken


class Loop(Block):
    """The head of a `for`, a comprehension or, with no `iterable`, a `while`."""

    __slots__ = ("element", "iterable")

    def __init__(self, iterable: Value | None) -> None:
        self.iterable = iterable
        self.element: Element | None = None

    @property
    def repeats(self) -> bool:
        """Unlike `for batch in loader: ...; break`."""
        return any(each.order >= self.order for each in self.before)


class With(Block):
    """One item of a `with` statement."""

    __slots__ = ("context",)

    def __init__(self, context: Value) -> None:
        self.context = context


class Try(Block):
    __slots__ = ()


class Handler(Block):
    __slots__ = ("caught",)

    def __init__(self, caught: Value | None) -> None:
        self.caught = caught
