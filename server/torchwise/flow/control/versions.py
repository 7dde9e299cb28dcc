"""Whether code runs only on some versions of torch."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import current, remembered
from torchwise.flow.ir.values import Attr, Call, Const, Handler, Name, Try, Value
from torchwise.flow.resolve import callers, calls, sources
from torchwise.flow.resolve.names import resolve
from torchwise.spec.releases.api_change import TorchVersions

_MAX_DEPTH = 3
#: `torch.__version__`, and the helpers and flags that libraries offer: `is_torch_version`, `TORCH_GREATER_EQUAL_2_0`.
_VERSION_WORD = re.compile(r"(?i)version|torch\w*?(?:\d|greater|less)")
_PROBES = frozenset({"hasattr", "getattr", "dir", "signature", "getfullargspec", "find_spec"})
_MISSING_API = frozenset({"AttributeError", "ImportError", "ModuleNotFoundError", "TypeError"})
_CATCH_ALL = frozenset({"Exception", "BaseException", "RuntimeError"})
_LONGEST_ATTEMPT = 2


def torch_versions() -> TorchVersions:
    return current().program.torch_versions


def torch_version() -> tuple[int, ...]:
    """The oldest that the code may run on. What is so since a release holds for all, if it holds for this one."""
    return torch_versions().oldest


def is_version_guarded(value: Value) -> bool:
    """A test of the version or of a feature decides whether it runs, or it is an attempt or its fallback."""
    return _is_guarded_locally(value) or _is_guarded_function(value.function)


def _is_guarded_locally(value: Value) -> bool:
    if any(isinstance(block, Try | Handler) and _is_attempt(block) for block in value.blocks()):
        return True
    return any(_tests_version((guard.test, 0)) for guard in value.guards())


@remembered(on_cycle=False)
def _is_guarded_function(function: Function) -> bool:
    """It is defined under a guard, decorated with one, or only ever called under one."""
    if function.parent is None:
        return False
    if any(_tests_version((each, _MAX_DEPTH)) for each in function.body.decorators if isinstance(each, Call)):
        return True
    if function.root is not function:
        return any(is_version_guarded(each) for each in function.parent.body.defined if each.target is function)
    if not any(function.module.mentioning(word) for word in ("__version__", "version", "hasattr")):
        return False
    reads = [
        read
        for root in function.module.mentioning(function.name)
        for inner in root.with_nested()
        for read in inner.body.reads_of(function.name)
    ]
    if not reads or not all(map(_is_guarded_locally, reads)):
        return False
    return all(frame.call and _is_guarded_locally(frame.call) for frame in callers.callers(function).frames)


def _is_attempt(block: Try | Handler) -> bool:
    node = block.statement.node
    if not isinstance(node, cst.Try):
        return False
    caught = {name for handler in node.handlers for name in _caught_names(handler.type)}
    return bool(caught & _MISSING_API or (caught & _CATCH_ALL and len(node.body.body) <= _LONGEST_ATTEMPT))


def _caught_names(node: cst.BaseExpression | None) -> Iterator[str]:
    if node is None:
        yield "BaseException"
    elif isinstance(node, cst.Name):
        yield node.value
    elif isinstance(node, cst.Tuple):
        yield from (name for element in node.elements for name in _caught_names(element.value))


@remembered(on_cycle=False)
def _tests_version(subject: tuple[Value, int]) -> bool:
    test, depth = subject
    if isinstance(test, Const):
        # A flag that is set to True or False by a guard of its own.
        return depth > 0 and isinstance(test.value, bool) and _is_guarded_locally(test)
    parts = list(test.walk())
    if any(map(_shows_version, parts)):
        return True
    return depth < _MAX_DEPTH and any(_tests_version((each, depth + 1)) for part in parts for each in _behind(part))


def _shows_version(value: Value) -> bool:
    if isinstance(value, Call) and value.name in _PROBES and value.args:
        return _names_library(value.args[0]) or value.name == "find_spec"
    return isinstance(value, Name | Attr) and _VERSION_WORD.search(value.name) is not None


def _names_library(value: Value) -> bool:
    return isinstance(resolve(value), str)


def _behind(value: Value) -> Iterator[Value]:
    """What a flag or a helper's result was computed from."""
    if isinstance(value, Call):
        yield from (each.value for frame in calls.callees(value) for each in calls.returned(frame))
    elif isinstance(value, Name | Attr) and not isinstance(value.parent, Attr):
        yield from (source.value for source in sources.local_sources(value) if source.value is not value)
