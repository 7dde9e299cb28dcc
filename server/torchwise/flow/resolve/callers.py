"""Who calls a function. The project's word index narrows the search to the files that name it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from torchwise.flow.ir.allowance import allows, attempt, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, current
from torchwise.flow.ir.installed import is_installed
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.source_files import Module, is_test_file
from torchwise.flow.ir.values import Attr, Binding, Call, Const, Name, Read, Value
from torchwise.flow.resolve import assumptions, calls, classes, objects, sources, uses
from torchwise.flow.resolve.names import callee_name, files_naming, qualified_name, resolve
from torchwise.text.words import definition_word

#: Python and torch call these under other names.
_CALLED_IMPLICITLY = frozenset({"forward", "backward", "<lambda>"})
_PLAIN_DECORATORS = re.compile(
    r"(?:static|class)method$|(?:abc|typing|typing_extensions|functools|contextlib)\.|torch\.(?!func\.|vmap)"
)


class Callers(NamedTuple):
    frames: Sequence[Frame] = ()
    #: Calls of a method of this name on an object that we do not know.
    possible: Sequence[Call] = ()
    #: No other call can exist in the project: the function is not passed around, and the search was not cut short.
    is_complete: bool = False
    #: Code that does not parse names the function.
    has_broken_caller: bool = False
    #: The function is handed on as a value, or to a decorator, so anything may be done with its result.
    escapes: bool = False
    #: Calls that run it with arguments that we cannot match: of a partial, or of a library that is handed it.
    indirect: Sequence[Ref] = ()
    #: Calls of a method of this name on an object of a class that this one's could take the place of.
    namesakes: Sequence[Call] = ()


def callers(function: Function) -> Callers:
    """Tests do not count as callers of other code. Calls of a Module are not found for its `forward`."""
    found = _callers(function)
    return found._replace(frames=assumptions.entrances(function, found.frames)) if current().run else found


@shared(on_cycle=Callers(), searches=True)
def _callers(function: Function) -> Callers:
    name = function.name
    is_special = name.startswith("__") and name.endswith("__") and name != "__init__"
    if function.is_module_level or function.body_of or is_special or _is_called_implicitly(function):
        return Callers()
    if is_installed(function.module) or any(map(function.is_decorated, ("property", "cached_property", "setter"))):
        return Callers()
    search = _Search(function)
    for read in search.mentions():
        search.consider(read)
        if not allows(Budget.CALLERS, len(search.frames) + len(search.possible)):
            search.is_complete = False
            break
    is_complete = search.is_complete and not search.possible and not (search.has_broken_caller or search.escapes)
    found = search.frames, search.possible, is_complete, search.has_broken_caller, search.escapes
    return Callers(*found, search.indirect, search.namesakes)


def _is_called_implicitly(function: Function) -> bool:
    """Nothing but the project calls the `forward` of a plain class, such as a trainer."""
    if function.name == "forward" and function.owner:
        return not classes.is_plain(function.owner)
    return function.name in _CALLED_IMPLICITLY


def uses_of_callable(function: Value) -> uses.Uses:
    """Where a function goes as a value, also inside a partial."""
    return uses.follow(function, lambda use: [use.ref.at(use.consumer)] if _binds_arguments(use) else ())


def may_run_callable(use: uses.Use) -> bool:
    return isinstance(use.consumer, Call) and not (use.wrapping or _binds_arguments(use))


def _binds_arguments(use: uses.Use) -> bool:
    return callee_name(use.consumer) == "functools.partial"


def contexts(ref: Ref) -> list[Ref]:
    """The value once for each known caller, so that the facts of several arguments belong to one call."""
    if ref.frame:
        return [ref]
    return [Ref(ref.value, frame) for frame in distinct(callers(ref.value.function).frames)] or [ref]


def distinct(frames: Sequence[Frame]) -> list[Frame]:
    """One for each set of calls that agree: the same values are passed, in the same block."""
    kept: dict[Hashable, Frame] = {}
    for frame in frames:
        call = frame.call
        passed = call and (call.function, call.block, *call.keywords, *map(_spelling, call.children()))
        kept.setdefault((passed, frame.caller, frame.receiver), frame)
    return list(kept.values())


def _spelling(value: Value) -> Hashable:
    if isinstance(value, Const):
        return repr(value.value)
    return (value.path, value.definitions) if isinstance(value, Read) and value.path else value


def importing_reads(binding: Binding) -> list[Name | Attr]:
    """The reads of a global in the files that import it, and of a class's attribute through the class's name."""
    scope, name = binding.function, binding.name
    if not (scope.is_module_level or scope.body_of):
        return []
    program, own = current().program, scope.module
    paths = first(Budget.FILES, _also_mentioning(files_naming(name, own), [own.stem]))
    others = [module for path in paths if path != own.path and (module := program.module(path))]
    roots = (root for module in ([own] if scope.body_of else []) + others for root in module.mentioning(name))
    reads = (read for root in roots for inner in root.with_nested() for read in inner.body.reads_of(name))
    return [read for read in reads if Ref(binding) in sources.trail(read, into_callers=False)]


class _Search:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.frames: list[Frame] = []
        self.possible: list[Call] = []
        self.indirect: list[Ref] = []
        self.namesakes: list[Call] = []
        self.is_complete = True
        self.has_broken_caller = False
        self.escapes = not all(map(_leaves_calls_alone, function.body.decorators))
        if function.owner:  # `__call__ = predict`
            self.escapes |= any(isinstance(each, Name) for each in function.owner.scope.body.reads_of(function.name))

    def mentions(self) -> Iterator[Name | Attr]:
        function, owner = self.function, self.function.owner
        if not (owner and function.name == "__init__"):
            yield from self._reads(function.name, owner.scope if owner else function)
            return
        yield from self._reads(owner.name, owner.scope)
        for child in first(Budget.FILES, classes.subclasses(owner)):
            constructor = classes.method(classes.lineage(child), "__init__")
            if constructor is function:
                yield from self._reads(child.name, child.scope)
            elif constructor and constructor.owner is child:
                yield from constructor.body.reads_of("__init__")

    def consider(self, read: Name | Attr) -> None:
        call, function = read.parent, self.function
        is_method = function.owner is not None and function.name != "__init__"
        is_named = resolve(read) is function or read.name == "__init__"
        if not is_named and is_method != (isinstance(read, Attr) and resolve(read) is None):
            return
        if not (isinstance(call, Call) and call.func is read):
            if (is_method and self._may_be_owner(read)) or resolve(read) is function:
                self._follow(read)
            return
        entered = calls.callees(call)
        self.frames += [frame for frame in entered if frame.function is function and call.function is not function]
        if not is_method or any(frame.function is function for frame in entered):
            return
        if self._may_be_owner(read):
            self.possible.append(call)
        elif isinstance(read, Attr) and not objects.is_self(read.base) and not calls.is_super_call(call):
            self.namesakes += [call] * any(_are_interchangeable(function, frame.function) for frame in entered)

    def _follow(self, read: Name | Attr) -> None:
        """Calls under another name, and by a helper that is handed the function, are calls too."""
        found = attempt(uses_of_callable, read, uses.Uses())
        self.escapes |= bool(found.escapes) or not found.uses
        for use in found.uses:
            site = use.ref.at(use.consumer)
            entered = () if use.passed_to else [each for each in calls.callees(site) if each.function is self.function]
            self.frames += [each for each in entered if each not in self.frames]
            self.escapes |= not entered
            self.indirect += [site] if not entered and may_run_callable(use) else []

    def _may_be_owner(self, read: Name | Attr) -> bool:
        owner = self.function.owner
        if owner is None or not isinstance(read, Attr) or (read.path is None and not isinstance(read.parent, Call)):
            return False
        for instance in objects.prototypes(read.base):
            cls = objects.class_of(instance)
            if cls is None:
                if not (isinstance(instance.value, Call) and resolve(instance.value.func)):
                    return True
            elif owner in classes.lineage(cls) or (
                cls in classes.lineage(owner) and not isinstance(instance.value, Call)
            ):
                return True
        return False

    def _reads(self, name: str, home: Function) -> Iterator[Name | Attr]:
        for module in self._modules(name, home):
            aliases = [alias for alias, original in module.renames.items() if original == name]
            for word in (name, *aliases):
                for root in module.mentioning(word):
                    if root.mentions(word) and self._may_use(root, word):
                        yield from self._reads_in(root, word)

    def _may_use(self, root: Function, word: str) -> bool:
        """By its text, which spares parsing the many units that only name a class, or define a namesake."""
        if self.function.owner is None:
            return root.name != word or root.unit.text.count(word) > 1
        use = rf"\b{word}\s*\(" if self.function.name == "__init__" else rf"\.\s*{word}\b"
        return root.is_module_level or any(re.search(use, unit.text) for unit in root.units)

    def _reads_in(self, root: Function, word: str) -> Iterator[Name | Attr]:
        for inner in root.with_nested():
            if inner.is_module_level or inner.body.is_broken:
                self.has_broken_caller |= any(word in value.words for value in inner.body.unparsed)
            yield from inner.body.reads_of(word)

    def _modules(self, name: str, home: Function) -> Iterator[Module]:
        own = home.module
        yield own
        if home.root is not home:
            return
        program = current().program
        paths = [path for path in files_naming(name, own) if path != own.path]
        is_method = name == self.function.name and self.function.owner is not None
        if not is_method:
            # Only a file that names this one, or a package around it, can import from it.
            paths = _also_mentioning(paths, [own.stem, *PurePath(own.path).parts[-4:-1]])
        if len(paths) > Budget.FILES.limit:
            rivals = set() if is_method else set(program.files_mentioning(definition_word(name)))
            paths = [
                path for path in _also_mentioning(paths, [home.name if is_method else own.stem]) if path not in rivals
            ]
            self.is_complete &= not is_method and len(paths) <= Budget.FILES.limit
        for path in first(Budget.FILES, paths):
            if (own.is_test or not is_test_file(path)) and (module := program.module(path)):
                yield module


def _are_interchangeable(first: Function, second: Function) -> bool:
    """They are methods of one name, of two Modules or of two classes with a common base."""
    if not (first.owner and second.owner and first.name == second.name):
        return False
    is_kin = not set(classes.lineage(first.owner)).isdisjoint(classes.lineage(second.owner))
    return is_kin or (classes.is_module_class(first.owner) and classes.is_module_class(second.owner))


def _leaves_calls_alone(decorator: Value) -> bool:
    name = callee_name(decorator) or qualified_name(decorator)
    return _PLAIN_DECORATORS.match(name) is not None


def _also_mentioning(paths: Sequence[str], words: Sequence[str]) -> list[str]:
    mentioning = {path for word in words for path in current().program.files_mentioning(word)} if paths else ()
    return [path for path in paths if path in mentioning]
