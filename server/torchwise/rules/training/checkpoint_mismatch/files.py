"""Which calls write the file that a call loads."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from pathlib import PurePath
from typing import NamedTuple

import libcst as cst

from torchwise.flow.control import nesting, timeline
from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, current, fact
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Const, Item, Name, Op, Opaque, Param, Value
from torchwise.flow.resolve import calls, kinds, objects, sources
from torchwise.flow.resolve.library_objects import api_name, library_class
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.spec.kinds import Kind
from torchwise.spec.libraries import lightning
from torchwise.spec.training_stack import LOADERS, SAVERS, TRAINER_PATHS, TRAINER_SAVER

_JOINERS = ("os.path.join", "pathlib.Path", "str", "os.fspath")
_WORDS = sorted({name.rpartition(".")[2] for name in (*SAVERS, TRAINER_SAVER)})
#: Its pieces in order: texts, and what stands for a value that we do not know.
Spelling = tuple[Hashable, ...]


class Save(NamedTuple):
    at: Ref
    #: None if it is a trainer's checkpoint.
    content: Ref | None
    #: Proven if it runs before the load. Else the file may be left from another program.
    certainty: Certainty


def saves_for(load: Ref) -> list[Save]:
    """Empty if there are none, or if something else may write the file too."""
    call = load.value
    assert isinstance(call, Call)
    given = call.argument(*LOADERS[callee_name(call)])
    if given and _is_trainers_path(load.at(given)):
        return [Save(load.at(given), None, Certainty.PRESUMED)]
    wanted = _spelling(load.at(given)) if given else None
    if given is None or wanted is None:
        return []
    found = list(_saves_in(call.function.module, load, wanted))
    if not found and len(wanted) == 1 and isinstance(wanted[0], str):
        found = [each for module in _other_files(call) for each in _saves_in(module, load, wanted)]
    found = found or list(_counterpart(load, given))
    return [each for each in found if each] if all(found) else []


def _saves_in(module: Module, load: Ref, wanted: Spelling) -> Iterator[Save | None]:
    for call in _saving_calls(module):
        places = SAVERS.get(api_name(call))
        for ref in nesting.contexts(call):
            given = [call.argument(*places[1])] if places else call.arguments
            if any(each and _spelling(ref.at(each)) == wanted for each in given):
                content = call.argument(*places[0]) if places else None
                found = Save(ref, ref.at(content) if content else None, proven_if(timeline.is_before(ref, load)))
                yield found if content or api_name(ref) == TRAINER_SAVER else None


def _is_trainers_path(path: Ref) -> bool:
    if not (any(map(is_mentioned, TRAINER_PATHS))):
        return False
    made = [each.value for each in sources.sources(path)]
    holders = (each.base if isinstance(each, Attr) and each.name in TRAINER_PATHS else None for each in made)
    return bool(made) and all(each and _is_trainers_callback(each) for each in holders)


def _is_trainers_callback(holder: Value) -> bool:
    if isinstance(holder, Attr) and library_class(Ref(holder.base)) == lightning.TRAINER:
        return True
    return library_class(Ref(holder)) == lightning.CALLBACK and not objects.classes_of(holder)


def _saving_calls(module: Module) -> Iterator[Call]:
    """A call of the project's own `save` is not among them: the calls inside it are."""
    for word in _WORDS:
        for inner in (inner for root in module.mentioning(word) for inner in root.with_nested()):
            found = (read.parent for read in inner.body.reads_of(word) if getattr(read.parent, "func", None) is read)
            yield from (each for each in found if isinstance(each, Call) and not calls.callees(each))


def _other_files(load: Call) -> list[Module]:
    """Those beside the loading file that may spell the same path. A relative path means another file elsewhere."""
    program, own = current().program, load.function.module
    folder = PurePath(own.path).parent
    paths = [each for word in _WORDS for each in program.files_mentioning(word) if PurePath(each).parent == folder]
    paths = [each for each in dict.fromkeys(paths) if each != own.path]
    return list(filter(None, map(program.module, paths))) if allows(Budget.FILES, len(paths)) else []


def _counterpart(load: Ref, path: Value) -> Iterator[Save]:
    """`save_model(path)` beside `load_model(path)`, where no caller shows which file either is given."""
    function = load.value.function
    if load.frame or "load" not in function.name or not _is_parameter(Ref(path)):
        return
    for call in _saving_calls(function.module):
        places = SAVERS.get(api_name(call))
        if places and _is_twin(call.function, function):
            content, given = (call.argument(*each) for each in places)
            if content and given and _is_parameter(Ref(given)):
                yield Save(Ref(call), Ref(content), Certainty.PRESUMED)


def _is_twin(saver: Function, loader: Function) -> bool:
    return saver.owner is loader.owner and saver.name == loader.name.replace("load", "save")


def _is_parameter(ref: Ref) -> bool:
    return all(isinstance(each.value, Param) for each in sources.local_sources(ref))


@fact(on_cycle=None)
def _spelling(ref: Ref) -> Spelling | None:
    if kinds.kind(ref) is Kind.NUMBER:  # the files of all epochs have one form
        return (Kind.NUMBER,)
    made = sources.sources(ref)
    if len(made) != 1:
        return None
    value = made[0].value
    if isinstance(value, Const):
        return (value.value.removeprefix("./"),) if isinstance(value.value, str) else None
    if isinstance(value, Attr | Item):
        base = _spelling(made[0].at(value.base)) if not objects.is_self(value.base) else (value.function.owner,)
        selector = value.name if isinstance(value, Attr) else getattr(value.index, "value", None)
        return ((base, selector),) if base and isinstance(selector, str) else None
    if isinstance(value, Name):
        return ((value.function.module, value.name),)
    is_joined = isinstance(value, Op) or (isinstance(value, Call) and callee_name(value) in _JOINERS)
    if not is_joined and not isinstance(value.node, cst.FormattedString):
        return (made[0],)
    parts = value.arguments if isinstance(value, Call) else value.children()
    inner = [_spelling(made[0].at(each)) for each in parts]
    form = _template(value) if isinstance(value, Opaque) else "+" if getattr(value, "operator", "/") != "/" else "/"
    pieces = [piece for each in inner for piece in each or ()]
    if None in inner or not inner:
        return (value.text,) if not inner else None
    return tuple(pieces) if len(inner) == 1 and form == "/" else (form, *pieces)


def _template(text: Opaque) -> Hashable:
    parts = cst.ensure_type(text.node, cst.FormattedString).parts
    return tuple(each.value if isinstance(each, cst.FormattedStringText) else None for each in parts)
