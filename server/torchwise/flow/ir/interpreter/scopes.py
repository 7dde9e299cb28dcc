"""Interprets a whole function or class body."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import libcst as cst

from torchwise.flow.ir.body import Body
from torchwise.flow.ir.interpreter.expressions import evaluate
from torchwise.flow.ir.interpreter.state import Point, State
from torchwise.flow.ir.interpreter.statements import begin, give_back, lines_of, run_lines
from torchwise.flow.ir.values import Binding, Defined, Opaque, Param, Step, Unparsed
from torchwise.syntax.units import NO_NODE, Unit

if TYPE_CHECKING:
    from torchwise.flow.ir.definitions import Class, Function

_ASSIGNED = re.compile(r"^[ \t]*(?:for[ \t]+)?([\w, \t]+?)[ \t]*(?:[-+*/]?=(?!=)|\bin\b)", re.MULTILINE)


def interpret(function: Function) -> Body:
    node = function.node
    state = State(function, function.unit, node.name if isinstance(node, cst.FunctionDef | cst.ClassDef) else NO_NODE)
    body = state.body
    if isinstance(node, cst.FunctionDef | cst.ClassDef):
        body.decorators = [evaluate(state, decorator.decorator) for decorator in node.decorators]
    if isinstance(node, cst.ClassDef):
        body.bases = [evaluate(state, base.value) for base in node.bases]
    elif node:
        _bind_parameters(state, node.params)
    if function.members is not None:
        for member in function.members:
            run_member(state, member)
    elif isinstance(node, cst.Lambda):
        begin(state, node.body, node.body, body.statements)
        give_back(state, node.body, node.body)
    elif node:
        run_lines(state, lines_of(node.body), body.statements, None)
    else:
        body.is_broken = True
        state.step(Unparsed(function.unit.words), NO_NODE)
    finish(state)
    return body


def finish(state: State) -> None:
    state.resume([Point(state.environment, state.frontier), *state.exits])
    state.body.exit = state.step(Step(), state.body.entry.node)
    state.body.final = state.environment


def run_member(state: State, member: Unit | Function | Class) -> None:
    statements = state.body.statements
    if not isinstance(member, Unit):
        state.define(Binding(member.name, state.add(Defined(member), NO_NODE)), NO_NODE)
        return
    state.unit = member
    if member.statements is not None:
        run_lines(state, member.statements, statements, None)
        return
    state.step(Unparsed(member.words), NO_NODE)
    for targets in _ASSIGNED.findall(member.text):
        for name in re.findall(r"\w+", targets):
            state.define(Binding(name, state.add(Opaque(), NO_NODE)), NO_NODE)


def _bind_parameters(state: State, parameters: cst.Parameters) -> None:
    # Defaults and annotations are evaluated first, since they read the enclosing scope.
    for node, index, star in _parameters(parameters):
        param = Param(node.name.value, index, star)
        param.default = evaluate(state, node.default) if node.default else None
        annotation = _annotated_class(node.annotation.annotation) if node.annotation and not star else None
        param.annotation = evaluate(state, annotation) if annotation else None
        state.body.params.append(state.add(param, node.name, filter(None, (param.default, param.annotation))))
    for param in state.body.params:
        state.define(Binding(param.name, param), param.node)


def _parameters(parameters: cst.Parameters) -> Iterator[tuple[cst.Param, int | None, str]]:
    for index, node in enumerate((*parameters.posonly_params, *parameters.params)):
        yield node, index, ""
    if isinstance(parameters.star_arg, cst.Param):
        yield parameters.star_arg, None, "*"
    for node in parameters.kwonly_params:
        yield node, None, ""
    if parameters.star_kwarg:
        yield parameters.star_kwarg, None, "**"


def _annotated_class(node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The one class that an annotation names, with or without None."""
    if isinstance(node, cst.BinaryOperation) and isinstance(node.right, cst.Name) and node.right.value == "None":
        return _annotated_class(node.left)
    if isinstance(node, cst.Subscript):
        name, inner = node.value.attr if isinstance(node.value, cst.Attribute) else node.value, node.slice[0].slice
        is_optional = isinstance(name, cst.Name) and name.value == "Optional"
        return _annotated_class(inner.value) if is_optional and isinstance(inner, cst.Index) else None
    return node if isinstance(node, cst.Name | cst.Attribute) else None
