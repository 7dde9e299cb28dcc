"""Whether the code that an expression runs would fail, or lose a gradient, with autograd off."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import libcst as cst

from torchwise.flow.autograd.fate import fate, is_differentiation
from torchwise.flow.autograd.grad_mode import Mode, local_grad_mode
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Frame, Ref, current, fact
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Defined, Element, Loop, Value
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.resolve import calls, classes, constants, containers, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project
from torchwise.spec.tables.operations import TENSOR_METHODS

_RUN_IMPLICITLY = ("forward", "__call__", "__iter__", "__next__", "__getitem__")
_ADD_HOOKS = ("register_forward_hook", "register_forward_pre_hook", "register_module_forward_hook")
_RECORDING_TESTS = ("requires_grad", "is_grad_enabled", "training")


def may_need_graph(value: Value) -> bool:
    module = called_module(Ref(value))
    return needs_graph(value) or (module is not None and may_need_graph_indirectly(module))


@fact(on_cycle=False, in_any_run=True)
def needs_graph(ref: Ref) -> bool:
    """Beside computing its result, it differentiates, watches a gradient, or leaves a tensor for others to do so."""
    value = ref.value
    if isinstance(value, Loop):
        return value.iterable is not None and _any_needs_graph(_deferred(ref.at(value.iterable)))
    return _demands_graph(ref) or (isinstance(value, Call) and _any_needs_graph(_entered(ref, value)))


@fact(on_cycle=False, in_any_run=True)
def may_need_graph_indirectly(module: Ref) -> bool:
    """Through a hook, or a class that we cannot tell. What the model's files, or their imports, hold may be either."""
    program = current().program
    near = dict.fromkeys(each.value.function.module for each in (*sources.trail(module), *objects.prototypes(module)))
    near |= dict.fromkeys(cls.module for cls in objects.classes_of(module))
    if not all(objects.class_of(each) or callee_name(each) for each in objects.prototypes(module)):
        forwards = (root for file in near for root in file.mentioning("forward") if root.name == "forward")
        if _any_needs_graph(calls.enter(each, None, None, None) for each in forwards):
            return True
    for word in _ADD_HOOKS:
        others = filter(None, map(program.module, first(Budget.FILES, program.files_mentioning(word))))
        files = [*near, *(other for other in others if any(each.mentioning(other.stem) for each in near))]
        functions = (inner for file in files for root in file.mentioning(word) for inner in root.with_nested())
        given = (call.argument(0, "hook") for each in functions for call in each.body.calls if call.name == word)
        hooks = [frame for each in given if each for frame in _deferred(Ref(each))]
        if _any_needs_graph(hooks) or any(fate(each).backward for hook in hooks for each in hook.function.body.params):
            return True
    return False


def _any_needs_graph(frames: Iterable[Frame]) -> bool:
    pending, visited = list(frames), set[Function]()
    for frame in pending:
        function = frame.function
        if function in visited or function.name == "__init__":
            continue
        visited.add(function)
        if function.name == "forward" and _leaves_graph_behind(function):
            return True
        pending += (wrapper for each in function.body.decorators for wrapper in _decorating(each))
        for inner in function.with_nested():
            for value in (*inner.body.calls, *inner.body.reads_of("requires_grad"), *inner.body.reads_of("grad_fn")):
                step = Ref(value, frame if inner is function else None)
                if step.frame and constants.is_dead(step):
                    continue
                if _demands_graph(step) and not _has_autograd_anyway(step):
                    return True
                pending += _entered(step, value) if isinstance(value, Call) else ()
    return False


def _demands_graph(step: Ref) -> bool:
    value = step.value
    if isinstance(value, Attr):
        is_asserted = isinstance(value.statement.node, cst.Assert) and value.name in ("requires_grad", "grad_fn")
        return is_asserted or (value.name == "grad_fn" and isinstance(value.parent, Attr))
    return is_differentiation(value) or (isinstance(value, Call) and value.name in ("retain_grad", "register_hook"))


def _has_autograd_anyway(step: Ref) -> bool:
    """It turns autograd on, or first asks whether there is a graph."""
    found = local_grad_mode(step)
    tests = (test for test, outcome in constants.conditions(step.value) if outcome)
    return found.mode is Mode.ON if found else any(getattr(test, "name", "") in _RECORDING_TESTS for test in tests)


def _entered(step: Ref, call: Call) -> list[Frame]:
    if name := callee_name(call):
        # `next`, `list` and `sum` run a generator, and `map` and `checkpoint` a function.
        may_run_arguments = "." not in name or name.startswith("torch.utils.")
        return [frame for each in call.args if may_run_arguments for frame in _deferred(step.at(each))]
    if call.receiver and call.name in TENSOR_METHODS and not is_defined_in_project(call.name):
        return []
    wrappers = (each for each in layers.called_objects(step) if callee_name(each))
    return [*calls.callees(step), *(frame for each in wrappers for frame in _deferred(each))]


def _decorating(decorator: Value) -> Iterator[Frame]:
    return _deferred(Ref(decorator.func if isinstance(decorator, Call) else decorator))


def _deferred(ref: Ref) -> Iterator[Frame]:
    """The project's code that a value runs when it is called or iterated over, also from inside a library's object."""
    pending = [ref]
    for each in pending:
        for source in () if kinds.is_tensor(each) else objects.prototypes(each):
            value, held = source.value, list[Ref]()
            if isinstance(value, Defined) and isinstance(value.target, Function):
                yield calls.enter(value.target, None, None, None)
            elif objects.class_of(source):
                yield from _methods(source, _RUN_IMPLICITLY)
            elif isinstance(value, Attr):
                owners = objects.prototypes(source.at(value.base))
                yield from (frame for owner in owners for frame in _methods(owner, [value.name]))
            elif isinstance(value, Collection) and value.form == "generator":
                parts = (part for item in value.items for part in item.walk())
                yield from (frame for part in parts for frame in calls.callees(source.at(part)))
                held = [source.at(loop.iterable) for item in value.items for loop in item.loops() if loop.iterable]
            elif isinstance(value, Collection):
                held = [entry.value for entry in containers.entries(source)]
            elif callee_name(source) == layers.SEQUENTIAL:
                held = layers.possible_stages(source)
            elif isinstance(value, Call) and callee_name(value):
                held = [source.at(part.base if isinstance(part, Element) else part) for part in value.arguments]
            else:
                yield from calls.callees(source)
            pending += [part for part in held if part not in pending]


def _methods(instance: Ref, names: Iterable[str]) -> list[Frame]:
    cls = objects.class_of(instance)
    found = (classes.method(classes.lineage(cls), name) for name in names) if cls else ()
    return [calls.enter(function, None, None, instance) for function in found if function]


@shared(on_cycle=False, searches=True)
def _leaves_graph_behind(function: Function) -> bool:
    kept = (each for each in function.body.stores if isinstance(each.target, Attr))
    return any(fate(each.value).backward for each in kept if not isinstance(each.value, Const))
