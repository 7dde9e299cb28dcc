from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

import libcst as cst

from torchwise.flow.control import conditions
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Frame, Ref, fact
from torchwise.flow.ir.values import Attr, Branch, Call, Choice, Item, Loop, Name, Op, Param, Value
from torchwise.flow.models import compiled
from torchwise.flow.models.compiled import Compilation
from torchwise.flow.resolve import kinds, roles, sources
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.libraries import torch_compile as spec

_REDUCTIONS = frozenset({"any", "all", "sum", "max", "min", "mean", "norm", "std", "abs", "amax", "amin"})
_IDENTITY_TESTS = frozenset({"is", "is not", "in", "not in"})


@rule(Severity.HINT, on={compiled.WORD})
def compile_graph_break(site: Call | Attr | Name) -> Iterator[Finding]:
    """A tensor's value steers code that `torch.compile` traces.

    ## Why it matters
    The compiler records operations without running them, so it cannot take `if loss > 1:` or know what `.item()`
    gives. It ends the graph there, waits for the GPU and starts another, which costs much of the gain. Under
    `fullgraph=True` it raises instead, as it does for `print` and for `.tolist()`. That is an error where the line is
    certain to be traced, and else a warning. A lone `.item()` in arithmetic does compile under `fullgraph=True`.

    Tests of a shape, of None or of `self.training` are decided while tracing, and are not reported.

    ## Example
    ```python
    @torch.compile(fullgraph=True)
    def clip(update: torch.Tensor, limit):
        if update.norm() > limit:
            return update * limit / update.norm()
        return update
    ```

    ## Instead
    ```python
    @torch.compile(fullgraph=True)
    def clip(update: torch.Tensor, limit):
        return update * (limit / update.norm()).clamp(max=1.0)
    ```

    ## When to ignore
    When the break is rare, or lies between two large graphs. `torch.where` and `torch.cond` keep a choice inside the
    graph, and `@torch.compiler.disable` leaves a helper out of it.
    """
    is_callee = isinstance(site.parent, Call) and site.parent.func is site
    found = None if is_callee else compiled.compilation(site)
    if found is None or roles.is_test(site.function):
        return
    elsewhere = []
    for frame in _own_frames(found):
        for at, fault, certainty in _breaks(frame, found):
            is_here = at.value.function.module is site.function.module
            finding = _finding(found, at, fault, certainty, is_here=is_here)
            elsewhere += [] if is_here else [finding]
            yield from [finding] if is_here else ()
    yield from sorted(elsewhere, key=lambda each: -each.certainty)[:1]


def _own_frames(found: Compilation) -> Iterator[Frame]:
    """What a file compiles several times is reported once: for the first of the strictest compilations."""
    ranked = sorted(compiled.compilations_in(found.at.function.module), key=lambda each: not each.is_whole_graph)
    earlier = takewhile(lambda each: each.at is not found.at, ranked)
    taken = {frame.function for each in earlier for frame in compiled.traced_frames(each)}
    return (frame for frame in compiled.traced_frames(found) if frame.function not in taken)


def _finding(found: Compilation, at: Ref, fault: str, certainty: Certainty, *, is_here: bool) -> Finding:
    is_proven = certainty is Certainty.PROVEN and not conditions.open_tests(at) and conditions.may_run(at)
    is_proven = is_proven and not conditions.is_failure_expected(Ref(found.at))
    effect = "raises under `fullgraph=True`" if found.is_whole_graph else "breaks the compiled graph"
    return Finding(
        at if is_here else found.at,
        f"{quote(at)} {fault}, which {effect}",
        related=[Related(found.at, "It is compiled here"), Related(at, "The graph ends here")],
        severity=(Severity.ERROR if is_proven else Severity.WARNING) if found.is_whole_graph else None,
        certainty=proven_if(is_proven),
    )


def _breaks(frame: Frame, found: Compilation) -> Iterator[tuple[Ref, str, Certainty]]:
    """At most one for a statement."""
    reported = set()
    for value in frame.function.body.values:
        ref = Ref(value, frame)
        fault = _fault(ref, found) if value.statement not in reported else None
        if fault and fault[1] and compiled.is_traced_here(ref):
            reported.add(value.statement)
            yield ref, *fault


def _fault(ref: Ref, found: Compilation) -> tuple[str, Certainty] | None:
    value, taker = ref.value, ref.value.parent
    if isinstance(value.statement.node, cst.Assert | cst.Raise):
        return None
    is_test = (isinstance(taker, Branch) and taker.test is value) or (isinstance(taker, Choice) and taker.test is value)
    if is_test or (isinstance(taker, Loop) and taker.iterable is None):
        return "branches on a tensor's value", _follows_data(ref)
    if not isinstance(value, Call):
        return None
    if found.is_whole_graph and callee_name(value) == "print":
        return None if is_mentioned(spec.PRINT_SETTING) else ("prints while tracing", Certainty.PROVEN)
    tensor = _read_back(ref)
    if tensor is None or is_mentioned(spec.SCALAR_SETTING):
        return None
    if value.name == spec.LIST_METHOD:  # one of integers is traced
        return "reads a tensor's values", min(_is_tensor(tensor), Certainty.PRESUMED)
    return None if found.is_whole_graph else ("reads a tensor's value", _is_tensor(tensor))


def _read_back(ref: Ref) -> Ref | None:
    """The tensor of `t.item()`, `t.tolist()` or `float(t)`."""
    call = ref.value
    if not isinstance(call, Call):
        return None
    if call.receiver and call.name in (*spec.SCALAR_METHODS, spec.LIST_METHOD) and not call.arguments:
        return ref.at(call.receiver)
    return (
        ref.at(call.args[0]) if len(call.args) == 1 and callee_name(call) in (*spec.SCALAR_BUILTINS, "bool") else None
    )


@fact(on_cycle=Certainty.UNKNOWN)
def _follows_data(ref: Ref) -> Certainty:
    """How sure it is that a value is a tensor, or is computed from a tensor's value."""
    value = ref.value
    if isinstance(value, Op | Choice):
        is_static = isinstance(value, Op) and value.operator in _IDENTITY_TESTS
        parts = [] if is_static else [_follows_data(ref.at(each)) for each in value.children()]
        if isinstance(value, Choice):  # the later options may never be asked
            parts[1:] = [min(each, Certainty.PRESUMED) for each in parts[1:]]
        return max(parts, default=Certainty.UNKNOWN)
    if tensor := _read_back(ref):
        return _follows_data(tensor)
    if isinstance(value, Call) and callee_name(value) in ("torch.equal", "torch.allclose"):
        return Certainty.PROVEN
    made = [each for each in sources.local_sources(ref) if each != ref] if isinstance(value, Name) else []
    if made and all(isinstance(each.value, Op | Call) for each in made):
        return min(map(_follows_data, made))
    return _is_tensor(ref)


@fact(on_cycle=Certainty.UNKNOWN)
def _is_tensor(ref: Ref) -> Certainty:
    possible = kinds.kinds(ref)
    if possible == {Kind.TENSOR}:
        return Certainty.PROVEN
    value = ref.value
    is_reduced = isinstance(value, Call) and value.name in _REDUCTIONS and not callee_name(value)
    if possible == {Kind.UNKNOWN} and is_reduced and isinstance(value, Call) and value.receiver:
        return Certainty.PRESUMED if _comes_from_argument(ref.at(value.receiver)) else Certainty.UNKNOWN
    made = [each for each in sources.local_sources(ref) if each != ref] if possible == {Kind.UNKNOWN} else []
    return min(map(_is_tensor, made), default=Certainty.UNKNOWN)


def _comes_from_argument(ref: Ref) -> bool:
    """Compiled code is given tensors, and only they have methods such as `sum` there."""
    pending: list[Value] = [ref.value]
    for value in pending:
        for source in (each.value for each in sources.local_sources(ref.at(value)) if each.frame is ref.frame):
            if isinstance(source, Param) and not source.is_receiver:
                return True
            parts = source.children() if isinstance(source, Op | Item | Call | Attr) else ()
            is_form = isinstance(source, Attr) and source.name in ("shape", "size")
            pending += [each for each in parts if each not in pending and not is_form]
    return False
