"""Top-level code. A statement is traced when something needs what it assigns, so an edit costs what it changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import remembered
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Defined,
    Definition,
    Imported,
    Item,
    Name,
    Op,
    Read,
    Statement,
    Store,
    Value,
)
from torchwise.flow.resolve import classes, names
from torchwise.flow.resolve.names import Package
from torchwise.flow.tensors.tracing import instances, joining, members, statements
from torchwise.flow.tensors.tracing.machine import BEFORE_ALL, Fault, Machine, Running
from torchwise.flow.tensors.tracing.objects import Closure, Loader, Mutable, Scope, Sometimes
from torchwise.flow.tensors.tracing.options import Options
from torchwise.spec.names import MODULE_CONVERSIONS
from torchwise.spec.pytorch.bystanders import is_bystander
from torchwise.spec.shapes.abstract import Tensor, Unknown
from torchwise.spec.shapes.catalogue import RESHAPE_IN_PLACE

_CHANGING = MODULE_CONVERSIONS - {"cuda", "cpu"} | {
    *("append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "reverse", "sort"),
    *("add_module", "register_buffer", "register_parameter", "register_forward_hook", "register_forward_pre_hook"),
}


class Traced(NamedTuple):
    #: What it assigned. None while it runs, and if it could not be traced to its end.
    names: dict[str, Any] | None
    faults: Sequence[Fault] = ()


def trace_statement(m: Machine, statement: Statement) -> Traced:
    if statement not in m.memory:
        if not (m.has_time and allows(Budget.NEARBY, len(m.running))):
            return Traced(None)
        module, order = statement.function.module, statement.values[0].order if statement.values else 0
        m.memory[statement], scope = Traced(None), Scope(statement.function)
        plan = statements.plan_of(values := module.top_level.values_in([statement.unit]))
        order = order or (values[0].order if values else 0)
        m.running.append(Running(module, order, scope))
        try:
            with m.apart(order if module is m.home else BEFORE_ALL) as faults:
                statements.run_node(m, scope, plan, statement.node)
        finally:
            m.running.pop()
        m.memory[statement] = Traced(scope.names, faults)
    traced: Traced = m.memory[statement]
    return traced


def outermost(value: Value) -> Statement:
    *_, statement = value.statement.lineage()
    return statement


def outer_value(m: Machine, scope: Scope, read: Name) -> Any:
    """A name that the running code has not assigned."""
    function, name = read.function, read.name
    module = function.module
    if name == "__name__":
        return "__main__" if module is m.home else module.stem
    if imported := next((each.value for each in read.definitions if each and isinstance(each.value, Imported)), None):
        return _imported(m, imported)
    if function.is_module_level:
        start = next((each.order for each in reversed(m.running) if each.module is module), read.order)
        return _global(m, read, [each for each in read.definitions if each and each.order < start], start)
    if any(read.definitions):
        return instances.class_attribute(m, cls, [cls], name, None, read) if (cls := function.body_of) else Unknown()
    if function.root is not function or function.parent is not module.code:
        outer = names.outer_definitions(read)
        if outer and not outer[0].function.is_module_level:
            return _static(m, outer[0].value) if len(outer) == 1 else Unknown()
    return _seen_from_function(m, read)


def package_member(m: Machine, read: Attr) -> Any:
    if (target := names.resolve(read)) is not None:
        return _target(target)
    package = names.resolve(read.base)
    assigned = m.memory.get((Package, package.path, read.name)) if isinstance(package, Package) else None
    return assigned or _of_other_file(m, names.imported_definitions(read))


def changes_in_place(read: Read) -> bool:
    """It is the root of an assignment's target, or of a method that changes its receiver."""
    end = _end_of_chain(read)
    parent = end.parent
    if isinstance(parent, Store) and parent.target is end:
        return end is not read
    if isinstance(parent, Op):
        return parent.in_place and parent.operands[0] is end
    return isinstance(parent, Call) and parent.func is end is not read and _is_changing(parent.name)


def _is_changing(name: str) -> bool:
    return name in _CHANGING or (name.endswith("_") and name != "requires_grad_")


def _end_of_chain(read: Value) -> Value:
    while isinstance(read.parent, Attr | Item) and read.parent.base is read:
        read = read.parent
    return read


def _may_change(read: Read, held: Any) -> bool:
    if changes_in_place(read):
        return True
    end = _end_of_chain(read)
    call = end.parent
    if (
        not isinstance(call, Call)
        or isinstance(held, Tensor | Loader)
        or (isinstance(held, Options) and end is not read)
    ):
        return False
    if call.func is end:
        return end is not read and call.name != "forward" and names.is_defined_in_project(call.name)
    return call.name in ("setattr", "shuffle") or not is_bystander(names.callee_name(call), call.name)


def _seen_from_function(m: Machine, read: Name) -> Any:
    module, name = read.function.module, read.name
    running = next((each for each in reversed(m.running) if each.module is module), None)
    held = running.scope.names.get(name, running) if running else running
    if held is not running and not isinstance(held, Sometimes):
        return held
    key = module, name, running and running.order
    if key not in m.memory:
        final = module.global_definitions(name)
        if module is not m.home or not final or all(isinstance(each.value, Imported) for each in final):
            found, start = list(final), None
        else:
            found, start = module.code.body.bindings_of(name), running and running.order  # type: ignore[assignment]
        # Without a caller, we cannot tell which of several assignments it sees.
        is_unclear = start is None and module is m.home and len(found) > 1 and not _are_static(found)
        earlier = [each for each in found if start is None or each.order < start]
        m.memory[key] = Unknown(name) if is_unclear else _global(m, read, earlier, start)
    return joining.join(m, held.value, m.memory[key]) if isinstance(held, Sometimes) else m.memory[key]


def _are_static(definitions: Iterable[Definition]) -> bool:
    return all(isinstance(each.value, Imported) for each in definitions)


def _global(m: Machine, read: Name, definitions: Sequence[Definition], start: int | None) -> Any:
    """What the assignments before the order `start` have left in a name."""
    if not definitions:
        if (target := names.resolve(read)) is not None:
            return _target(target)
        found = names.outer_definitions(read)
        return _of_other_file(m, found) if found and found[0].function.module is not read.function.module else Unknown()
    return _assigned(m, definitions, start)


def _of_other_file(m: Machine, definitions: Sequence[Definition]) -> Any:
    is_plain = definitions and all(each.function.is_module_level for each in definitions)
    return _assigned(m, definitions, None) if is_plain else Unknown()


def _assigned(m: Machine, definitions: Sequence[Definition], start: int | None) -> Any:
    module, name = definitions[0].function.module, definitions[0].path or ""
    if imported := next((each.value for each in definitions if isinstance(each.value, Imported)), None):
        return _imported(m, imported) if len(definitions) == 1 or definitions[0].value is imported else Unknown()
    if module.reassigners(name):
        return Unknown(name)
    found, used = [], list[Definition]()
    for definition in sorted(definitions, key=lambda each: -each.order):
        used.append(definition)
        if definition.statement is definition.function.body.entry.statement:  # a `def`, or a line that does not parse
            found.append(_static(m, definition.value))
            break
        assigned = trace_statement(m, outermost(definition)).names
        held = Unknown() if assigned is None else assigned.get(name, assigned)
        if held is not assigned:
            found.append(held.value if isinstance(held, Sometimes) else held)
            if not isinstance(held, Sometimes):
                break
    held = joining.join_all(m, found)
    return _after_changes(m, module, name, held, used, start) if _can_change(module, held) else held


def _can_change(module: Module, held: Any) -> bool:
    if isinstance(held, Tensor):
        has_values = held.top is not None or held.meaning is not None
        return has_values or any(map(module.code.mentions, ("data", *sorted(RESHAPE_IN_PLACE))))
    if isinstance(held, Class):
        return not classes.is_module_class(held)
    if isinstance(held, Loader):
        # Its readers are looked at only where one may assign to it, or each would depend on all the others.
        return _has_assignment_through_loader(module)
    return isinstance(held, Mutable | Options)


@remembered(on_cycle=False, in_any_run=True)
def _has_assignment_through_loader(module: Module) -> bool:
    roots = (root for word in ("collate_fn", "dataset") for root in module.mentioning(word) if root.is_module_level)
    reads = (read for root in roots for word in ("collate_fn", "dataset") for read in root.body.attributes_named(word))
    return any(isinstance(end.parent, Store) and end.parent.target is end for end in map(_end_of_chain, reads))


def _after_changes(
    m: Machine, module: Module, name: str, held: Any, definitions: Sequence[Definition], start: int | None
) -> Any:
    """Traces the statements between that may have changed it. What a function may do to it is unknown."""
    if (changers := m.memory.get(key := (name, *definitions))) is None:
        own = {outermost(each) for each in definitions}
        reads = sorted((read for each in definitions for read in each.reads), key=lambda read: read.order)
        changers = m.memory[key] = [each for each in reads if _may_change(each, held) and outermost(each) not in own]
    for read in (each for each in changers if start is None or each.order < start):
        m.spend()
        if (assigned := trace_statement(m, outermost(read)).names) is None:
            return Unknown()
        if isinstance(held, Tensor) and (new := assigned.get(name)) is not None:
            held = joining.join(m, held, new.value) if isinstance(new, Sometimes) else new
    return Unknown() if _is_changed_by_functions((module, name)) else held


@remembered(on_cycle=False, in_any_run=True)
def _is_changed_by_functions(subject: tuple[Module, str]) -> bool:
    module, name = subject
    functions = (inner for root in module.mentioning(name) if not root.is_module_level for inner in root.with_nested())
    inside = (read for each in functions if not each.body.bindings_of(name) for read in each.body.reads_of(name))
    return any(isinstance(read, Name) and changes_in_place(read) and not _only_moves(read) for read in inside)


def _only_moves(read: Name) -> bool:
    call = _end_of_chain(read).parent
    return isinstance(call, Call) and call.name == "to" and not call.keywords and "device" in call.text


def _imported(m: Machine, value: Imported) -> Any:
    if (Imported, value) not in m.memory:
        m.memory[Imported, value] = Unknown()  # in case files import it from one another
        target = names.resolve(value)
        found = _of_other_file(m, names.imported_definitions(value)) if target is None else _target(target)
        m.memory[Imported, value] = found
    return m.memory[Imported, value]


def _static(m: Machine, value: Value) -> Any:
    if isinstance(value, Imported):
        return _imported(m, value)
    return _target(value.target) if isinstance(value, Defined) else Unknown()


def _target(target: names.Target) -> Any:
    if isinstance(target, str):
        return members.library_value(target)
    return Closure(target) if isinstance(target, Function) else target
