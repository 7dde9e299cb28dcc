"""Which code `torch.compile` traces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.derived import call_of
from torchwise.flow.ir.inquiry import Frame, Ref, current
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Attr, Call, Value
from torchwise.flow.resolve import calls, classes, constants, kinds, layers, library_objects, objects
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.libraries.torch_compile import COMPILE, OPT_OUTS, PROBES, WHOLE_GRAPH_KEYWORD

WORD = COMPILE.rpartition(".")[2]


class Compilation(NamedTuple):
    #: The call, or the decorator.
    at: Value
    is_whole_graph: bool
    entries: Sequence[Frame]


def compilation(value: Value) -> Compilation | None:
    """For `torch.compile(f)`, `model.compile()`, or `torch.compile` as a decorator."""
    call = value if isinstance(value, Call) else None
    is_function = (callee_name(value) if call else qualified_name(value)) == COMPILE
    if not call and is_function and _is_partial_decorator(value):
        assert isinstance(value.parent, Call)
        return _decorating(value.parent, value.parent)
    if call and (call.is_discarded if is_function else not (call.receiver and kinds.is_module(call.receiver))):
        return None
    if call and library_objects.is_on(Ref(call), "disable") is not False:
        return None
    if is_function and value in value.function.body.decorators:
        return _decorating(value, call)
    target = call and (call.argument(0, "model") if is_function else call.receiver)
    entries = list(_entries(Ref(target))) if target else []
    return Compilation(value, _is_whole(call), entries) if entries else None


def _is_partial_decorator(read: Value) -> bool:
    call = read.parent
    is_decorator = isinstance(call, Call) and call in read.function.body.decorators and "disable" not in call.keywords
    return is_decorator and call is not None and callee_name(call) == "functools.partial"


def _decorating(decorator: Value, options: Call | None) -> Compilation | None:
    function = decorator.function
    forward = classes.method(classes.lineage(function.body_of), "forward") if function.body_of else function
    return Compilation(decorator, _is_whole(options), [calls.enter(forward, None, None, None)]) if forward else None


def _is_whole(options: Call | None) -> bool:
    return options is not None and library_objects.is_on(Ref(options), WHOLE_GRAPH_KEYWORD) is True


def traced_frames(found: Compilation) -> Iterator[Frame]:
    """Each function once, under the first call that leads to it."""
    pending = [each for each in found.entries if _is_traced(each.function)]
    seen = {each.function for each in pending}
    for frame in pending:
        yield frame
        for ref in (Ref(call, frame) for call in frame.function.body.calls if not callee_name(call)):
            current().spend()
            for inner in _entered(ref) if is_traced_here(ref) else ():
                if inner.function not in seen and inner.function.name != "__init__" and _is_traced(inner.function):
                    seen.add(inner.function)
                    pending.append(inner)


def is_traced_here(ref: Ref) -> bool:
    tests = (part for guard in ref.value.guards() for part in guard.test.walk())
    return not (any(getattr(each, "name", "") in PROBES for each in tests) or constants.is_dead(ref))


def compilation_around(value: Value) -> Compilation | None:
    """One that traces the function in which a value stands."""
    inquiry = current()
    others = map(inquiry.program.module, first(Budget.FILES, inquiry.program.files_mentioning(WORD)))
    modules = dict.fromkeys([value.function.module, *filter(None, others)])
    found = (each for module in modules for each in compilations_in(module))
    return next((each for each in found if any(one.function is value.function for one in traced_frames(each))), None)


def compilations_in(module: Module) -> Iterator[Compilation]:
    for inner in (inner for root in module.mentioning(WORD) for inner in root.with_nested()):
        for read in inner.body.reads_of(WORD):
            is_called = isinstance(read.parent, Call) and read.parent.func is read
            if found := compilation(read.parent if is_called and read.parent else read):
                yield found


def _entries(target: Ref) -> Iterator[Frame]:
    """The arguments of the compiled code are out of sight, as those of a function without callers are."""
    for frame in _entered(call_of(target, target, target)):
        yield calls.enter(frame.function, None, None, frame.receiver)


def _entered(ref: Ref) -> list[Frame]:
    """With the project's layers inside a Sequential."""
    assert isinstance(ref.value, Call)
    if frames := calls.callees(ref):
        return list(frames)
    called = ref.value.func
    if isinstance(called, Attr) and not objects.is_self(called.base):
        return []
    chains = (each for each in objects.objects(ref.at(called)) if callee_name(each) == layers.SEQUENTIAL)
    stages = (made for chain in chains for stage in layers.possible_stages(chain) for made in objects.objects(stage))
    found = ((made, _forward(objects.class_of(made))) for made in stages)
    return [calls.enter(forward, None, None, made) for made, forward in found if forward]


def _forward(cls: Class | None) -> Function | None:
    return classes.method(classes.lineage(cls), "forward") if cls else None


def _is_traced(function: Function) -> bool:
    return not any(map(function.is_decorated, OPT_OUTS))
