"""Whether code runs only on some versions of torch, or of a library."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.control import conditions
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, current, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Definition, Handler, Name, Part, Read, Return, Try
from torchwise.flow.resolve import callers, calls, objects, roles, sources
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.releases.api_change import TorchVersions
from torchwise.spec.releases.library_changes import NEWEST
from torchwise.spec.releases.probes import CATCH_ALL, FEATURE_PROBES, MISSING_API, PROBE_WORDS, tells_version


def torch_versions() -> TorchVersions:
    return current().program.torch_versions


def torch_version() -> tuple[int, ...]:
    """The oldest that the code may run on. What is so since a release holds for all, if it holds for this one."""
    return torch_versions().oldest


def version_of(library: str) -> tuple[int, ...]:
    """Like `torch_version`. The newest, if nothing says which is used."""
    return torch_version() if library == "torch" else dict(torch_versions().libraries).get(library, NEWEST[library])


def is_version_known(library: str) -> bool:
    versions = torch_versions()
    return not versions.is_assumed if library == "torch" else library in dict(versions.libraries)


@fact(on_cycle=False, in_any_run=True)
def is_version_guarded(ref: Ref) -> bool:
    """A test of a version or of a feature decides whether it runs, or it is an attempt or its fallback."""
    value = ref.value
    if any(isinstance(block, Try | Handler) and _is_attempt(block) for block in value.blocks()):
        return True
    tests = (
        conditions.known_at(value)
        if _may_probe(value.function)
        else ((Ref(each.test), True) for each in value.guards())
    )
    return any(_follows_version(test) for test, _ in tests) or _is_guarded_function(value.function)


def _may_probe(function: Function) -> bool:
    """A look at its file's words, which spares the search for callers."""
    return any(map(function.module.mentioning, PROBE_WORDS))


@remembered(on_cycle=False)
def _is_guarded_function(function: Function) -> bool:
    """It is defined under a guard, decorated with one, or only ever used under one."""
    if function.parent is None:
        return False
    if any(_follows_version(each) for each in function.body.decorators if isinstance(each, Call)):
        return True
    if function.root is not function:
        return any(is_version_guarded(each) for each in function.parent.body.defined if each.target is function)
    if not _may_probe(function):
        return False
    users = (inner for root in function.module.mentioning(function.name) for inner in root.with_nested())
    reads = [read for user in users for read in user.body.reads_of(function.name)]
    if not (reads and all(map(is_version_guarded, reads))):
        return False
    return all(frame.call and is_version_guarded(frame.call) for frame in callers.callers(function).frames)


def _is_attempt(block: Try | Handler) -> bool:
    node, caught = block.statement.node, roles.caught_names(block)
    is_short = isinstance(node, cst.Try) and len(node.body.body) <= conditions.SHORT_ATTEMPT
    return bool(caught & MISSING_API or (is_short and caught & CATCH_ALL))


@fact(on_cycle=False)
def _follows_version(ref: Ref) -> bool:
    """It reads a library's version, probes for a feature, or is computed from something that does."""
    value = ref.value
    if isinstance(value, Const):
        is_flag = isinstance(value.value, bool) and isinstance(value.parent, Definition | Return)
        return is_flag and is_version_guarded(value)
    if isinstance(value, Call) and value.name in FEATURE_PROBES and value.args:
        if value.name == "find_spec" or qualified_name(value.args[0]):
            return True
    elif isinstance(value, Name | Attr) and (dotted := qualified_name(value) or _unseen_name(value)):
        return tells_version(dotted)
    return any(map(_follows_version, _ingredients(ref)))


def _unseen_name(read: Name | Attr) -> str:
    """Where nothing shows what it holds, as after `from compat import *`, only its name is left to go by."""
    is_unseen = isinstance(read, Name) and list(sources.upstream(read)) == [Ref(read)]
    return read.name if is_unseen or read.name == "__version__" else ""


def _ingredients(ref: Ref) -> Iterator[Ref]:
    value = ref.value
    if isinstance(value, Call):
        frames = calls.callees(ref)
        is_computation = callee_name(value).startswith("torch.nn.") or any(
            each.function.name in ("forward", "__init__") for each in frames
        )
        if not is_computation:
            yield from map(ref.at, value.children())
            yield from (each for frame in frames for each in calls.returned(frame))
        return
    if isinstance(value, Read):
        yield from sources.sources(ref) if _may_probe(value.function) else sources.local_sources(ref)
    parts = [value.base] if isinstance(value, Part) else value.children()
    yield from (ref.at(each) for each in parts if not objects.is_self(each))
