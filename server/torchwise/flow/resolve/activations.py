"""The calls that run a function. Unlike `callers`, this finds the calls of a Module for its `forward`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Frame, Ref, current, remembered
from torchwise.flow.ir.source_files import is_test_file
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import assumptions, callers, calls, classes, objects, roles, uses
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.pytorch.modules import REPARAMETRISERS, STEP_HOOKS


@remembered(on_cycle=())
def activations(function: Function) -> Sequence[Frame]:
    """The known ones. There may be others."""
    if function.owner is None or function.name not in ("forward", "__call__"):
        return callers.callers(function).frames
    entered = (calls.callees(call) for instance in instances(function.owner) for call in calls_of(instance))
    found = dict.fromkeys(frame for frames in entered for frame in frames if frame.function is function)
    return assumptions.entrances(function, first(Budget.CALLERS, found))


def contexts(ref: Ref) -> list[Ref]:
    """The value once for each known activation of its function."""
    frames = () if ref.frame else activations(ref.value.function)
    return [Ref(ref.value, frame) for frame in frames] or [ref]


def calls_of(module: Ref) -> list[Ref]:
    """The calls that run a Module, from the expression that makes it."""
    found = ((use, _running_call(use)) for use in module_uses(module).uses)
    return [use.ref.at(call) for use, call in found if call]


def module_uses(module: Ref) -> uses.Uses:
    """Like `uses.follow`, through `.to()`, DataParallel, `weight_norm` and the like."""
    return uses.follow(module, same_module)


@remembered(on_cycle=False)
def runs_with_forward(function: Function) -> bool:
    """It is on a Module's forward path, is a framework's step, or is a helper of those."""
    if function.is_module_level or function.name == "__init__":
        return False
    if roles.is_on_forward_path(function) or (function.name in STEP_HOOKS and roles.module_class(function)):
        return True
    return any(frame.call and runs_with_forward(frame.call.function) for frame in callers.callers(function).frames)


def _running_call(use: uses.Use) -> Call | None:
    if use.wrapping:
        return None
    if isinstance(use.consumer, Call) and use.consumer.func is use.ref.value:
        return use.consumer
    return call if (call := use.method_call) and call.name == "forward" else None


def same_module(use: uses.Use) -> Iterator[Ref]:
    call = None if use.wrapping else use.method_call or use.passed_to
    if call and (objects.unwrapped(use.ref.at(call)) == use.ref or callee_name(call) in REPARAMETRISERS):
        yield use.ref.at(call)


def instances(cls: Class) -> Iterator[Ref]:
    """The known calls that construct it."""
    constructor = classes.method(classes.lineage(cls), "__init__")
    if constructor and constructor.owner is cls:
        frames = callers.callers(constructor).frames
        yield from (Ref(each.call, each.caller) for each in frames if each.call and each.call.name != "__init__")
        return
    program = current().program
    paths = [path for path in program.files_mentioning(cls.name) if path != cls.module.path and not is_test_file(path)]
    for module in (cls.module, *filter(None, map(program.module, first(Budget.FILES, paths)))):
        for inner in (inner for root in module.mentioning(cls.name) for inner in root.with_nested()):
            for read in inner.body.reads_of(cls.name):
                if isinstance(call := read.parent, Call) and call.func is read and resolve(read) is cls:
                    yield Ref(call)
