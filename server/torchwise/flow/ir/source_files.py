"""One file's definitions, and what an edit to it makes stale."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import PurePath

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import note_read
from torchwise.flow.ir.top_level import TopLevel
from torchwise.flow.ir.values import Defined, Definition, Imported
from torchwise.syntax.outline import Piece, cell_ends, outline
from torchwise.syntax.units import Unit, UnitKind
from torchwise.text.document import Document, InputError, Span
from torchwise.text.lines import common_length


class Module:
    def __init__(self, document: Document) -> None:
        self.path = document.path
        self.document = document
        #: Why the file has no units, if it is past a limit.
        self.error: InputError | None = None
        #: The file's own, top-level code.
        self.code = Function(self, "<module>", Unit(self.path, UnitKind.STATEMENT, "", ""), None, None)
        #: Every unit in order, with the function that holds it.
        self.units: dict[Unit, Function] = {}
        self._known_functions: dict[Hashable, Function] = {}
        self._mentions: dict[str, list[Function]] = {}
        self._defined: set[str] = set()
        self._renames: dict[str, str] | None = None
        self._last_outline: tuple[Document | None, list[Piece]] = None, []
        path = PurePath(self.path)
        self.stem = path.parent.name if path.stem == "__init__" else path.stem
        self.is_test = is_test_file(self.path)
        self.update(document)

    @property
    def roots(self) -> list[Function]:
        """The functions that are checked and cached each by itself."""
        return list(dict.fromkeys([self.code, *self.units.values()]))

    @property
    def top_level(self) -> TopLevel:
        body = self.code.untracked_body
        assert isinstance(body, TopLevel)
        return body

    def mentioning(self, word: str) -> list[Function]:
        """The root functions whose text holds `word`. This does not count as reading them."""
        note_read((self, "mentions", word))
        if word not in self._mentions:
            found = (root for unit, root in self.units.items() if word in unit.written and word in unit.words)
            self._mentions[word] = sorted(dict.fromkeys(found), key=lambda root: root is not self.code)
        return self._mentions[word]

    def has_defining_word(self, word: str) -> bool:
        note_read((self, "defines", word))
        return word in self._defined

    def global_definitions(self, name: str) -> Sequence[Definition]:
        """What a function sees of a global: the module-level assignments that last to the end."""
        note_read((self, "global", name))
        definitions = [each for each in self.top_level.unwatched.final.get(name, ()) if each]
        if _static_signature(definitions) is None:
            self.top_level.touch(definitions)
        return definitions

    def reassigners(self, name: str) -> list[Function]:
        """The functions that declare `name` global."""
        roots = self.mentioning("global")
        return [inner for root in roots for inner in root.with_nested() if name in inner.body.shared_names]

    @property
    def star_imports(self) -> Sequence[Imported]:
        note_read((self, "global", "*"))
        return self.code.untracked_body.star_imports

    @property
    def renames(self) -> dict[str, str]:
        """For each `import ... as alias`, the last name of what it imports."""
        note_read((self, "global", "as"))
        if self._renames is None:
            self._renames = self._find_renames()
        return self._renames

    def update(self, document: Document) -> set[Hashable]:
        """Takes the file's new text, keeps the units that did not change, and returns what did."""
        self.document, self.error = document, None
        try:
            pieces = self._outline(document)
        except InputError as error:
            self.error, pieces = error, []
        old_units, old_names = self.units, self._global_signatures() if self.code.is_interpreted else None
        is_first = self.code.members is None
        old_words, old_roots = self.code.words, self.roots
        rebuild = _Rebuild(self, self._known_functions)
        rebuild.scope(self.code, self.code.unit, pieces, ())
        self.units, self._known_functions = rebuild.owners, rebuild.functions
        self._mark_cell_ends(rebuild.changed)
        old_defined, self._defined = self._defined, {name for unit in self.units for name in unit.defining_words}
        changed = rebuild.changed | {(self, "defines", name) for name in old_defined ^ self._defined}
        moved_words: dict[Function, frozenset[str]] = {}
        for unit in old_units.keys() ^ self.units.keys() if not is_first else ():
            root = old_units.get(unit) or self.units[unit]
            changed |= {unit, root}
            for word in unit.words:
                self._mentions.pop(word, None)
            if root is self.code:
                continue
            # A function has one unit, so a word that is in both of its versions has not moved.
            seen = moved_words.get(root, frozenset())
            moved_words[root] = seen ^ unit.words if unit.kind is UnitKind.FUNCTION else seen | unit.words
        if not is_first:
            moved_words[self.code] = old_words ^ self.code.words
            changed.update((self.code, "has", word) for word in moved_words[self.code])
        changed.update((self, "mentions", word) for words in moved_words.values() for word in words)
        if self.roots != old_roots:
            self._mentions.clear()
        if self.code in rebuild.changed:
            self._renames = None
            if old_names is not None:
                changed |= self.top_level.update(self.code.members or ())
                new_names = self._global_signatures()
                names = old_names.keys() | new_names.keys()
                changed |= {(self, "global", name) for name in names if old_names.get(name) != new_names.get(name)}
        return changed

    def newly_broken(self, document: Document) -> list[Span]:
        """The units that would be new with this text, and do not parse. Raises `InputError` past a limit."""
        known = {unit.text for unit in self.units}
        pieces = (each for piece in self._outline(document) for each in (piece, *piece.members))
        return [
            Span(each.cell, each.offset, each.offset + len(each.text))
            for each in pieces
            if each.text not in known and Unit(self.path, each.kind, each.text, each.indent).statements is None
        ]

    def _outline(self, document: Document) -> list[Piece]:
        if self._last_outline[0] != document:
            self._last_outline = document, outline(document, (unit for unit in self.units if unit.is_known_valid))
        return self._last_outline[1]

    def _mark_cell_ends(self, changed: set[Hashable]) -> None:
        last = cell_ends(self.document, list(self.units))
        for unit, root in self.units.items():
            if unit.ends_cell != (unit in last):
                unit.ends_cell = not unit.ends_cell
                changed.add(unit if root is self.code else root)

    def _find_renames(self) -> dict[str, str]:
        renames = {}
        for name, definitions in self.top_level.unwatched.final.items():
            for definition in definitions:
                if definition and isinstance(definition.value, Imported) and definition.value.name not in (None, name):
                    renames[name] = definition.value.name or name
        return renames

    def _global_signatures(self) -> dict[str, Hashable]:
        body, signatures = self.top_level.unwatched, dict[str, Hashable]()
        for name, found in body.final.items():
            definitions = [each for each in found if each]
            signatures[name] = _static_signature(definitions) or tuple(map(self.top_level.source_of, definitions))
        signatures["*"] = tuple((each.module, each.level) for each in body.star_imports)
        signatures["as"] = tuple(self._find_renames().items())
        return signatures


@lru_cache(maxsize=4096)
def is_test_file(path: str) -> bool:
    """Named as pytest and unittest expect. A plain `test.py` is usually an evaluation script."""
    stem = PurePath(path).stem
    return stem.startswith("test_") or stem.endswith("_test") or stem == "conftest"


def _static_signature(definitions: Sequence[Definition]) -> Hashable | None:
    """Identifies imports and top-level definitions, which mean the same whatever else the module does."""
    signature: list[Hashable] = []
    for definition in definitions:
        value = definition.value
        if isinstance(value, Imported):
            signature.append((value.module, value.name, value.level))
        elif isinstance(value, Defined) and _scope(value.target).root is _scope(value.target):
            signature.append(value.target)
        else:
            return None
    return tuple(signature)


def _scope(target: Function | Class) -> Function:
    return target if isinstance(target, Function) else target.scope


def _matched(old: Sequence[Unit], texts: Sequence[str]) -> list[Unit | None]:
    """For each text, the unit that had it. Scripts repeat their statements, so those around an edit go by position."""
    head = common_length([unit.text for unit in old], texts)
    tail = common_length([unit.text for unit in old[head:]][::-1], texts[head:][::-1])
    between = {unit.text: unit for unit in old[head : len(old) - tail]}
    return [
        *old[:head],
        *(between.pop(text, None) for text in texts[head : len(texts) - tail]),
        *old[len(old) - tail :],
    ]


class _Rebuild:
    """Matches a file's new pieces with the units and functions of its last version."""

    def __init__(self, module: Module, functions: dict[Hashable, Function]) -> None:
        self.module = module
        self.old_functions = functions
        self.functions: dict[Hashable, Function] = {}
        self.owners: dict[Unit, Function] = {}
        self.changed: set[Hashable] = set()

    def scope(self, scope: Function, header: Unit, pieces: Sequence[Piece], path: tuple[Hashable, ...]) -> None:
        seen: Counter[Hashable] = Counter()
        members: list[Unit | Function | Class] = []
        old_statements = [each for each in scope.members or () if isinstance(each, Unit)]
        texts = [each.text for each in pieces if each.kind is UnitKind.STATEMENT]
        candidates = iter(_matched(old_statements, texts))
        for piece in pieces:
            if piece.kind is UnitKind.STATEMENT:
                members.append(unit := self._unit(piece, next(candidates)))
                self.owners[unit] = scope
            else:
                seen[piece.kind, piece.name] += 1
                members.append(
                    self._definition(scope, piece, (*path, piece.kind, piece.name, seen[piece.kind, piece.name]))
                )
        if scope.members != members or scope.unit is not header:
            scope.reset(header, members)
            self.changed.add(scope)

    def _unit(self, piece: Piece, unit: Unit | None) -> Unit:
        document = self.module.document
        written = (
            document.cells[piece.cell][piece.offset : piece.offset + len(piece.text)]
            if document.has_magics
            else piece.text
        )
        if unit is None or (unit.written, unit.text, unit.indent) != (written, piece.text, piece.indent):
            unit = Unit(self.module.path, piece.kind, piece.text, piece.indent, written)
        unit.cell, unit.offset = piece.cell, piece.offset
        return unit

    def _definition(self, scope: Function, piece: Piece, key: tuple[Hashable, ...]) -> Function | Class:
        old = self.old_functions.get(key)
        unit = self._unit(piece, old.unit if old else None)
        function = old or Function(self.module, piece.name, unit, scope, None)
        self.functions[key] = self.owners[unit] = function
        if piece.kind is UnitKind.CLASS_HEADER:
            cls = function.body_of or Class(function)
            self.scope(function, unit, piece.members, key)
            return cls
        if function.unit is not unit:
            function.reset(unit, None)
        return function
