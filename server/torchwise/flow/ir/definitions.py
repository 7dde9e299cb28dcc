"""Functions and classes. Each keeps its identity across edits, and is interpreted when first needed."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import libcst as cst

from torchwise.flow.ir.body import Body
from torchwise.flow.ir.inquiry import note_read
from torchwise.flow.ir.interpreter.scopes import interpret
from torchwise.flow.ir.top_level import TopLevel
from torchwise.flow.ir.values import Attr, Call, Name
from torchwise.syntax.units import Place, Unit, UnitKind

if TYPE_CHECKING:
    from torchwise.flow.ir.source_files import Module

_Node = cst.FunctionDef | cst.ClassDef | cst.Lambda


class Function:
    """A function, method or lambda. A module's own code and a class's body are functions too."""

    def __init__(self, module: Module, name: str, unit: Unit, parent: Function | None, node: _Node | None) -> None:
        self.module = module
        self.name = name
        self.unit = unit
        #: The scope that it is written in. None for a module's own code.
        self.parent = parent
        #: The function whose units hold its text. It is checked with that one, and goes stale with it.
        self.root: Function = parent.root if parent and node else self
        #: What reading it depends on. Statements at the top level have keys of their own.
        self.key: Hashable = (self, "code") if parent is None else unit if self.root.is_module_level else self.root
        #: The class that it is a method of.
        self.owner: Class | None = parent.body_of if parent and not isinstance(node, cst.Lambda) else None
        #: The class that it is the body of.
        self.body_of: Class | None = None
        #: For a module or a top-level class: its statements and definitions, in order.
        self.members: Sequence[Unit | Function | Class] | None = None
        self._node = node
        self._body: Body | None = None
        self._words: frozenset[str] | None = None

    @property
    def body(self) -> Body:
        note_read(self.key)
        return self._body or self.untracked_body

    @property
    def untracked_body(self) -> Body:
        if self._body is None:
            self._body = TopLevel(self) if self.is_module_level else interpret(self)
        return self._body

    @property
    def is_interpreted(self) -> bool:
        return self._body is not None

    @property
    def node(self) -> _Node | None:
        """None for a module's own code, and for a definition that does not parse."""
        if self._node or self.unit.kind is UnitKind.STATEMENT:
            return self._node
        note_read(self)
        statements = self.unit.statements
        return statements[0] if statements and isinstance(statements[0], cst.FunctionDef | cst.ClassDef) else None

    @property
    def place(self) -> Place:
        """Its name, in its `def` or `class` line."""
        return self.body.entry.place

    @property
    def is_module_level(self) -> bool:
        return self.parent is None

    @property
    def is_async(self) -> bool:
        return isinstance(node := self.node, cst.FunctionDef) and node.asynchronous is not None

    @property
    def returns_int(self) -> bool:
        """By its annotation. `-> float` is no such promise: it often stands above a returned loss."""
        note_read(self.key)
        returns = getattr(self.node, "returns", None)
        return returns is not None and getattr(returns.annotation, "value", None) == "int"

    @property
    def units(self) -> list[Unit]:
        note_read(self.root)
        return self._units

    @property
    def _units(self) -> list[Unit]:
        members = self.root.members or ()
        return [self.root.unit, *(member for member in members if isinstance(member, Unit))]

    def mentions(self, word: str) -> bool:
        """Whether its text may hold `word`, without parsing it."""
        note_read((self.root, "has", word) if self.root.is_module_level else self.root)
        return word in self.root.words

    @property
    def words(self) -> frozenset[str]:
        """Those of its units. Unlike `mentions`, this is not noted as a read."""
        if self._words is None:
            self._words = (
                frozenset[str]().union(*(unit.words for unit in self._units)) if self.members else self.unit.words
            )
        return self._words

    def is_decorated(self, name: str) -> bool:
        """Whether a decorator's last name, as written, is `name`."""
        if not self.mentions(name):
            return False
        return any(isinstance(each, Name | Attr | Call) and each.name == name for each in self.body.decorators)

    def with_nested(self) -> Iterator[Function]:
        """Itself and the functions, lambdas and class bodies written inside its own units."""
        yield self
        for defined in self.body.defined:
            inner = defined.target if isinstance(defined.target, Function) else defined.target.scope
            if inner.root is self.root:
                yield from inner.with_nested()

    def nested_function(self, name: str, unit: Unit, node: _Node) -> Function:
        return Function(self.module, name, unit, self, node)

    def nested_class(self, name: str, unit: Unit, node: _Node) -> Class:
        return Class(self.nested_function(name, unit, node))

    def reset(self, unit: Unit, members: Sequence[Unit | Function | Class] | None) -> None:
        """A module's own code keeps its body, which is then updated."""
        self.unit, self.members, self._words = unit, members, None
        self._body = self._body if self.is_module_level else None

    def __repr__(self) -> str:
        return f"<Function {self.owner.name + '.' if self.owner else ''}{self.name}>"


class Class:
    def __init__(self, scope: Function) -> None:
        self.scope = scope
        self.name = scope.name
        self.module = scope.module
        scope.body_of, scope.owner = self, None

    @property
    def place(self) -> Place:
        return self.scope.place

    @property
    def methods(self) -> list[Function]:
        """Those written in this class itself."""
        return self.scope.body.methods

    def __repr__(self) -> str:
        return f"<Class {self.name}>"
