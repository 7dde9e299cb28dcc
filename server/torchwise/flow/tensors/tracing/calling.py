"""Calls a value, and runs the project's own functions."""

from __future__ import annotations

import re
from typing import Any

import libcst as cst

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.values import Binding, Call, Name, Param, Value
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors.tracing import (
    applying,
    builtin_methods,
    expressions,
    instances,
    joining,
    library,
    modules,
    operators,
    refusals,
    statements,
)
from torchwise.flow.tensors.tracing.machine import Doubt, Machine
from torchwise.flow.tensors.tracing.objects import (
    Arguments,
    Bound,
    Closure,
    Instance,
    Library,
    Listing,
    Method,
    Mutable,
    Scope,
    Table,
)
from torchwise.flow.tensors.tracing.options import Options
from torchwise.spec.pytorch.bystanders import is_bystander
from torchwise.spec.shapes.abstract import Many, Record, Tensor, Unknown
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.promotion import FLOATING

_TRANSPARENT = re.compile(
    r"(?:static|class)method$|property$|(?:abc|typing|typing_extensions|functools|torch)\.(?!.*vmap)"
)


def call(m: Machine, scope: Scope, callee: Any, given: Arguments, site: Value) -> Any:
    if isinstance(callee, Library):
        return library.call(m, scope, callee.dotted, given, site)
    if isinstance(callee, Method):
        if isinstance(callee.receiver, Tensor | Unknown | Record):
            return applying.method(m, scope, callee.receiver, callee.name, given, site)
        if isinstance(callee.receiver, Instance):
            return modules.method(m, scope, callee.receiver, callee.name, given, site)
        return builtin_methods.method(m, callee.receiver, callee.name, given, site)
    if isinstance(callee, Instance):
        return instances.call(m, scope, callee, given, site)
    if isinstance(callee, Closure):
        return enter(m, callee, given, site)
    if isinstance(callee, Bound):
        whole = given.after(*callee.args)
        whole.kwargs = callee.kwargs | given.kwargs
        return call(m, scope, callee.callee, whole, site)
    if isinstance(callee, Class):
        return instances.construct(m, callee, given, site)
    if joining.is_number(callee) and isinstance(site, Call) and isinstance(site.func, Name):
        m.report(MisfitError(Flaw.CALL, "is a number here, which cannot be called"), site, None, None)
    # An empty one holds a place until something is put there.
    if (
        isinstance(callee, Listing | Table)
        and operators.truth(m, callee)
        and any(isinstance(each, Tensor | Record) for each in given.args)
    ):
        m.report(MisfitError(Flaw.CALL, f"calls {refusals.foreign(callee)}"), site, None, None)
    return unseen(m, "", given, site)


def unseen(m: Machine, dotted: str, given: Arguments, site: Value) -> Unknown:
    """Code that we do not follow may change what it is given, convert a Module, or call it with anything."""
    name = site.name if isinstance(site, Call) else ""
    is_harmless = is_bystander(dotted, name) and name != "shuffle"
    for held in given.values:
        if not (is_harmless and ("." not in dotted or name == "save")):
            m.lose(held)
        if isinstance(held, Instance) and held.is_module:
            if not is_harmless:
                modules.convert(m, held, FLOATING)
        elif isinstance(held, Mutable) and not is_harmless:
            m.forget(held)
        elif isinstance(held, Options) and not is_harmless:
            held.forget_defaults()
    return Unknown()


def enter(m: Machine, closure: Closure, given: Arguments, site: Value | None) -> Any:
    function = closure.function
    body = function.body
    is_followed = not (body.is_broken or function.is_async) and (
        site is None or all(map(_is_transparent, body.decorators))
    )
    is_affordable = m.has_time and allows(Budget.CALL_DEPTH, len(m.functions) // 2) and m.functions.count(function) < 4
    if not (is_followed and is_affordable):
        m.lose(closure)
        for held in given.args[:1] if function.owner and function.name != "forward" else ():
            if isinstance(held, Instance) and (body.stores or body.is_broken):
                m.forget(held)
        return unseen(m, "", given, site) if site else Unknown()
    scope, autocast, depth = Scope(function, closure.scope), m.autocast, len(m.doubts)
    if not _bind(m, scope, given):
        if function.name == "__init__" and isinstance(unbuilt := given.get(0), Instance):
            m.forget(unbuilt)
        return Unknown()
    if any("autocast" in (callee_name(each) or qualified_name(each)) for each in body.decorators):
        m.autocast = FLOATING
    m.entered.add(function)
    if m.supposing:
        m.supposing.constructors.add(function)
    m.functions.append(function)
    m.sites += [site] if site else []
    try:
        if body.is_generator:  # it is run to its end at once, although its caller may stop it anywhere
            m.doubt(Doubt.TURNS)
        _run(m, scope)
    finally:
        m.functions.pop()
        del m.sites[len(m.sites) - bool(site) :], m.doubts[depth:]
        m.autocast = autocast
    if body.is_generator:
        return Many(joining.join_all(m, scope.yielded))
    return joining.join_all(m, [*scope.returned, *([None] if scope.is_live else [])])


def _is_transparent(decorator: Value) -> bool:
    return _TRANSPARENT.match(callee_name(decorator) or qualified_name(decorator)) is not None


def _run(m: Machine, scope: Scope) -> None:
    function = scope.function
    node = function.node
    if isinstance(node, cst.Lambda):
        given = function.body.returns[-1].value
        scope.returned.append(expressions.evaluate(m, scope, given) if given else None)
        scope.is_live = False
    elif isinstance(node, cst.FunctionDef):
        if function not in m.memory:
            m.memory[function] = statements.plan_of(function.body.values)
        statements.run_suite(m, scope, m.memory[function], node.body)


def _bind(m: Machine, scope: Scope, given: Arguments) -> bool:
    """False if the call does not fit the signature."""
    params, args, kwargs = scope.function.body.params, given.args, dict(given.kwargs)
    count = sum(each.index is not None for each in params)
    outer, found = Scope(scope.function, scope.parent), dict[Param, Any]()
    for param in params:
        if param.star == "*":
            found[param] = Many(Unknown()) if given.has_more_args else tuple(args[count:])
        elif param.star:
            found[param], kwargs = m.table(kwargs, is_open=given.has_more_kwargs), {}
        elif param.index is not None and param.index < len(args):
            found[param] = args[param.index]
        elif param.name in kwargs:
            found[param] = kwargs.pop(param.name)
        elif given.has_more_kwargs or (given.has_more_args and param.index is not None):
            found[param] = Unknown(param.name)
        elif param.default:
            found[param] = expressions.evaluate(m, outer, param.default)
        else:
            return False
    for param, held in found.items():
        if isinstance(param.parent, Binding):
            statements.bind(m, scope, param.parent, held)
    scope.receiver = args[0] if args and scope.function.owner else scope.parent and scope.parent.receiver
    return not kwargs and (len(args) <= count or any(each.star == "*" for each in params))
