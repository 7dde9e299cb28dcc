"""Where code uses an API that the user's torch, or a library beside it, has deprecated or removed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from libcst.helpers import get_full_name_for_node

from torchwise.flow.control.versions import is_version_guarded, is_version_known, version_of
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import current
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Element, Imported, Name, Store, Value
from torchwise.flow.resolve import containers, kinds, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name
from torchwise.spec.kinds import Kind
from torchwise.spec.names import TENSOR_ONLY_METHODS, canonical
from torchwise.spec.releases.api_change import ApiChange, Form, Rewrite
from torchwise.spec.releases.deprecations import changes_to
from torchwise.spec.releases.library_changes import NEWEST
from torchwise.spec.releases.torch_changes import LOADER_ITERATOR

_PICKLERS = ("save", "dump", "dumps")


class RetiredUse(NamedTuple):
    change: ApiChange
    #: The name, attribute or import.
    read: Value
    call: Call | None = None
    #: The argument, if it is what is retired.
    argument: Value | None = None

    @property
    def is_removed(self) -> bool:
        return self.change.is_removed_in(version_of(self.change.library))

    @property
    def certainty(self) -> Certainty:
        """With no word on the version, only a deprecation from before torch 1.0 is sure to have reached the user."""
        is_ancient = self.change.deprecated < (1, 0) and not self.is_removed
        return proven_if(is_ancient or is_version_known(self.change.library))


def retired_uses(read: Name | Attr | Imported) -> list[RetiredUse]:
    """Leaves out code that is version-guarded, expects to fail, or supplies the missing name itself."""
    candidates = _imports(read) if isinstance(read, Imported) else _reads(read)
    found = [use for use in candidates if use.change.deprecated <= version_of(use.change.library)]
    if not found or roles.expects_failure(read) or is_version_guarded(read):
        return []
    return found


def is_relied_on(change: ApiChange, rewrite: Rewrite) -> bool:
    """Other code of the project would stop working if one use of the old API were rewritten."""
    if any(map(is_mentioned, rewrite.companions)):
        return True
    if rewrite.changes_class and any(_tests_class(each, change) for each in _values_near(change.last_name)):
        return True
    return rewrite.breaks_pickling and any(_pickles_module(each) for word in _PICKLERS for each in _values_near(word))


def _values_near(word: str) -> Iterator[Value]:
    """The values of the project's functions that hold the word, or a name under which it is imported."""
    inquiry = current()
    for module in filter(None, (inquiry.home, *map(inquiry.program.module, inquiry.program.files_mentioning(word)))):
        names = (word, *(alias for alias, original in module.renames.items() if original == word))
        roots = (root for name in names for root in module.mentioning(name))
        yield from (value for root in roots for inner in root.with_nested() for value in inner.body.values)


def _tests_class(value: Value, change: ApiChange) -> bool:
    """It names the class, but not to make, extend or annotate one. A string may be compared with `__name__`."""
    if isinstance(value, Const):
        is_renamed = all(isinstance(each, Rewrite) and not each.to.endswith(change.last_name) for each in change.edits)
        return is_renamed and value.value == change.last_name
    if not isinstance(value, Name | Attr) or change not in changes_to(qualified_name(value)):
        return False
    body = value.function.body
    annotations = (part for each in body.params if each.annotation for part in each.annotation.walk())
    is_called = isinstance(value.parent, Call) and value.parent.func is value
    return not (is_called or value in body.bases or value in annotations)


def _pickles_module(value: Value) -> bool:
    if not (isinstance(value, Call) and value.name in _PICKLERS and value.args and callee_name(value)):
        return False
    holders = (each.value for each in sources.local_sources(value.args[0]))
    held = (item for each in holders if isinstance(each, Collection) for item in each.items)
    return any(map(kinds.is_module, (value.args[0], *held)))


def _imports(imported: Imported) -> Iterator[RetiredUse]:
    """An import is at fault only if it fails. Otherwise the uses of the name are."""
    written = get_full_name_for_node(imported.node) or ""
    dotted = f"{imported.module}.{imported.name}" if imported.name else max(written, imported.module, key=len)
    if not dotted.startswith(("torch", *NEWEST)) or imported.level or not qualified_name(imported):
        return
    parts = dotted.split(".")
    for end in range(2, len(parts) + 1):
        for change in changes_to(_imported_name(".".join(parts[:end]))):
            if change.form is Form.NAME and change.is_removed_in(version_of(change.library)):
                yield RetiredUse(change, imported)
                return


def _imported_name(dotted: str) -> str:
    """A module of torch may be gone although its contents are still reached under another path."""
    return dotted if dotted.startswith("torch") else canonical(dotted)


def _reads(read: Name | Attr) -> Iterator[RetiredUse]:
    parent = read.parent
    call = parent if isinstance(parent, Call) and parent.func is read else None
    name = qualified_name(read)
    if name:
        found = [use for change in changes_to(name) if (use := _use(change, read, call))]
        if found and _is_spelled_here(read) and not _is_patched(read, name):
            yield from found
    elif call and isinstance(read, Attr):
        for owner in ("Tensor", LOADER_ITERATOR):
            found = [use for change in changes_to(f"{owner}.{read.name}") if (use := _use(change, read, call))]
            if found and (_is_tensor_method(read) if owner == "Tensor" else _is_loader_iterator(read.base)):
                yield from found


def _use(change: ApiChange, read: Name | Attr, call: Call | None) -> RetiredUse | None:
    use = RetiredUse(change, read, call)
    if change.form is Form.NAME:
        if use.is_removed:
            return use if isinstance(read, Attr) else None  # a bare name has already failed at its import
        is_type = call is None and change.last_name[0].isupper() and read not in read.function.body.bases
        return None if is_type else use
    if call is None:
        return None
    if change.form is Form.ARGUMENT:
        argument = call.argument(change.position, change.keyword)
        if argument is None and change.library != "torch":
            argument = _unpacked(call, change.keyword)
            return use._replace(argument=argument) if argument else None
        is_old = change.keyword in call.keywords or isinstance(getattr(argument, "value", None), bool)
        is_unset = isinstance(argument, Const) and argument.value is None and not use.is_removed
        return use._replace(argument=argument) if is_old and not is_unset else None
    if change.form is Form.OMISSION:
        may_be_hidden = "**" in call.keywords or (change.position is not None and call.has_unpacking)
        return None if may_be_hidden or call.argument(change.position, change.keyword) else use
    if change.form is Form.SIGNATURE:
        return use if len(call.args) == len(change.parameters) and not call.has_unpacking else None
    return use


def _unpacked(call: Call, keyword: str) -> Value | None:
    """What `**options` holds under a keyword, if its function writes that dict and takes nothing out."""
    options, function = call.keywords.get("**"), call.function
    made = sources.local_sources(options.base) if isinstance(options, Element) else ()
    if len(made) != 1 or made[0].value.function is not function or not containers.is_mapping(made[0]):
        return None
    held = [each for each in containers.entries(made[0]) if each.key == keyword and each.where is made[0].value]
    is_sifted = any(function.mentions(word) for word in ("pop", "del"))
    return held[0].value.value if held and not is_sifted else None


def _is_spelled_here(read: Name | Attr) -> bool:
    """An alias that an assignment made, as in `autocast = torch.cuda.amp.autocast`, is at fault there."""
    return isinstance(read, Attr) or not any(isinstance(each.value, Attr) for each in sources.trail(read))


def _is_patched(read: Name | Attr, name: str) -> bool:
    """The file assigns to the library's attribute."""
    functions = (inner for root in read.function.module.mentioning(read.name) for inner in root.with_nested())
    stores: Iterator[Store] = (store for function in functions for store in function.body.stores)
    return any(getattr(each.target, "name", "") == read.name and qualified_name(each.target) == name for each in stores)


def _is_tensor_method(read: Attr) -> bool:
    """A removed method is no sign of a tensor, so its receiver must be known to be one."""
    possible = kinds.kinds(read.base) - {Kind.NONE}
    is_sign = read.name in TENSOR_ONLY_METHODS and read.name.endswith("_")
    return possible == {Kind.TENSOR} or (is_sign and possible <= {Kind.TENSOR, Kind.UNKNOWN})


def _is_loader_iterator(value: Value) -> bool:
    found = sources.sources(value)
    iterated = [
        each.at(each.value.args[0])
        for each in found
        if callee_name(each) == "iter" and isinstance(each.value, Call) and each.value.args
    ]
    return (
        bool(found)
        and len(iterated) == len(found)
        and all(kinds.kinds(each) - {Kind.NONE} == {Kind.LOADER} for each in iterated)
    )
