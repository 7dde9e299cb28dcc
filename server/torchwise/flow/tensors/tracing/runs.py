"""Starts a trace: to find the faults in some code, or to see what its names hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torchwise.flow.ir.allowance import attempt
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import remembered
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Binding, Statement, Value
from torchwise.flow.resolve import classes, roles
from torchwise.flow.tensors.tracing import calling, instances, modules, script, supposing
from torchwise.flow.tensors.tracing.machine import AFTER_ALL, Fault, Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Bound, Closure, Instance, Mutable, Scope
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.shapes.abstract import Many, Unknown
from torchwise.syntax.units import Unit

_PROGRAM = Budget.TRACED.limit
_RUNS_A_MODEL = ("backward", "DataLoader", "eval", "no_grad", "main", "randn", "rand")
_KEEPING_WHOLE = RETURN_THEIR_MODULE | {"parameters", "state_dict", "print"}
#: A function that holds none of these makes no shape, and combines none that others make.
_WORDS = ("torch", "nn", "F", "np", "forward", "backward", "view", "reshape", "permute", "DataLoader", "eval", "main")


@remembered(on_cycle=(), in_any_run=True)
def faults_in(code: Function | Statement) -> Sequence[Fault]:
    """Those of a top-level statement, or of a function whatever its arguments, with those in all that they call."""
    if isinstance(code, Statement):
        m = _machine(code.function.module)
        m.steps = _PROGRAM
        return attempt(partial(_faults_of_statement, m), code, ())
    if not _is_worth_tracing(code):
        return ()
    m = Machine(code.module)
    attempt(partial(_faults_of_function, m), code, None)
    return m.faults


def observe(module: Module, statements: Iterable[Statement], functions: Sequence[Function]) -> Machine:
    """Traces enough of a file for `Machine.seen` to hold the names in these statements and functions."""
    m, callers = Machine(module), _reaching(module, functions)
    m.seen, m.steps = {}, 8 * _PROGRAM
    for statement in dict.fromkeys([*(_top_level(module) if module.code in callers else ()), *statements]):
        if statement is not module.code.body.entry.statement:
            attempt(partial(script.trace_statement, m), statement, None)
    _trace_lost(m)
    for function in dict.fromkeys([*reversed(callers), *functions]):
        m.settled |= m.entered
        is_start = function in functions or not function.owner or function.name == "forward"
        if is_start and function not in m.entered and not (function.is_module_level or function.body_of):
            attempt(partial(_trace_alone, m), function, None)
            _trace_lost(m)
    return m


@remembered(on_cycle=None, in_any_run=True)
def _machine(module: Module) -> Machine:
    return Machine(module)


def _top_level(module: Module) -> list[Statement]:
    units = [each for each in module.code.members or () if isinstance(each, Unit)]
    values = module.top_level.values_in(units) if units else []
    return [each.statement for each in values if each.statement.parent is None]


def _is_worth_tracing(function: Function) -> bool:
    if function.is_module_level or function.name == "<lambda>" or not any(map(function.mentions, _WORDS)):
        return False
    if function.owner is None:
        return True
    # A constructor is traced with the methods that need it, and a helper with the `forward` that calls it.
    is_helper = function.name != "forward" and roles.is_on_forward_path(function)
    return not (is_helper or (function.name == "__init__" and classes.is_module_class(function.owner)))


def _faults_of_statement(m: Machine, statement: Statement) -> Sequence[Fault]:
    traced = script.trace_statement(m, statement)
    return [*traced.faults, *_try_out(m, lambda binding: script.outermost(binding) is statement)]


def _faults_of_function(m: Machine, function: Function) -> None:
    _trace_alone(m, function)
    m.faults += _try_out(m, lambda binding: binding.function is function)


def _try_out(m: Machine, is_own: Callable[[Binding], bool]) -> list[Fault]:
    """A Sequential that nothing calls yet must fit together, unless the program takes it apart."""
    found: list[Fault] = []
    for binding, held in list(m.sequentials.items()):
        if is_own(binding) and held.example is None and held.made_at:
            with m.apart(held.born[0]) as faults:
                modules.forward(m, Scope(binding.function), held, Arguments([Unknown()]), held.made_at)
            found += faults if faults and all(map(_is_used_whole, binding.reads)) else ()
    return found


def _is_used_whole(read: Value) -> bool:
    return getattr(read.parent, "func", None) is read or getattr(read.parent, "name", "") in _KEEPING_WHOLE


def _trace_alone(m: Machine, function: Function) -> None:
    is_program = m.seen is not None or (function.name != "forward" and any(map(function.mentions, _RUNS_A_MODEL)))
    m.budget = Budget.TRACED if is_program else Budget.TRACED_ALONE
    m.steps, m.epoch, owner = m.budget.limit, AFTER_ALL, function.owner
    is_bound = owner and not (function.is_decorated("staticmethod") or function.is_decorated("classmethod"))
    receiver = []
    if owner and is_bound:
        receiver = [instances.blank(m, owner, None) if function.name == "__init__" else supposing.supposed(m, owner)]
    calling.enter(m, Closure(function), Arguments(receiver, has_more_args=True, has_more_kwargs=True), None)


def _trace_lost(m: Machine) -> None:
    """What has been seen in a function holds on every run only if the calls that we missed are counted in."""
    known, m.steps = set[int](), max(m.steps, _PROGRAM)
    for held in m.lost:
        if id(held) in known:
            continue
        known.add(id(held))
        if isinstance(held, Mutable):
            m.lost += m.state(held).values()
        elif isinstance(held, tuple | Many):
            m.lost += held if isinstance(held, tuple) else [held.item]
        callee, args = (held.callee, held.args) if isinstance(held, Bound) else (held, ())
        if isinstance(held, Instance) and held.cls and (own := classes.method(classes.lineage(held.cls), "forward")):
            callee, args = Closure(own), (held,)
        key = callee, *map(id, args)
        if isinstance(callee, Closure) and callee.function in m.entered - m.settled and key not in m.memory:
            m.memory[key] = True
            _trace_again(m, callee, args)
    m.lost = []


def _trace_again(m: Machine, callee: Closure, args: Sequence[Any]) -> None:
    if m.has_time:
        given = Arguments(list(args), has_more_args=True, has_more_kwargs=True)
        attempt(lambda each: calling.enter(m, each, given, None), callee, None)
    else:
        m.seen = {value: each for value, each in (m.seen or {}).items() if value.function is not callee.function}


def _reaching(module: Module, functions: Sequence[Function]) -> list[Function]:
    """The code of this file that may lead to the functions, nearest first, by the names that it mentions."""
    found = list(dict.fromkeys(each.root for each in functions))
    for function in found:
        name = function.owner.name if function.owner else function.body_of.name if function.body_of else function.name
        for root in module.mentioning(name) if len(found) < len(functions) + Budget.CALLERS.limit else ():
            runner = classes.method([root.owner], "forward") if root.owner else None
            found += [each for each in dict.fromkeys(filter(None, (root, runner))) if each not in found]
    return found
