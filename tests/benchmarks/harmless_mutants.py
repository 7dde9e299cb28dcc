"""Mutants that change nothing, by their text alone. The analysis under test has no say in this."""

import ast
from itertools import takewhile

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
MODULE_METHODS = {"eval", "train", "parameters", "named_parameters", "state_dict", "load_state_dict"}
NO_GRAPH = {"eq", "ne", "detach", "argmax"}
KEEP_THE_GRAPH = {"sum", "mean", "float", "cpu", "item"}


def is_harmless(kind, node, around):
    """`around` lists the nodes that hold this one, innermost first."""
    inside = list(takewhile(lambda each: not isinstance(each, FUNCTIONS), around))
    blocks = around[: len(inside) + 1]
    if kind == "assignment":
        return _is_module(node.targets[0], blocks[-1])
    if kind == "no_grad":
        return any(map(_turns_autograd_off, blocks))
    if kind == "item":
        return _is_only_read(node) or _loops_without_autograd(blocks)
    if kind == "device":
        return any(each.arg == "device" and ast.unparse(each.value) == "'cpu'" for each in node.keywords)
    return kind == "ModuleList" and _lists_own_layers(node.value)


def method(node):
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else None


def _is_module(target, scope):
    """It moves in place. Its function calls it, or one of a Module's methods on it."""
    calls = (each for each in ast.walk(scope) if isinstance(each, ast.Call))
    called = (each.func.value if method(each) in MODULE_METHODS else each.func for each in calls)
    return ast.unparse(target) in map(ast.unparse, called)


def _turns_autograd_off(node):
    contexts = [each.context_expr for each in node.items] if isinstance(node, ast.With) else []
    return any(method(each) == "no_grad" for each in (*contexts, *getattr(node, "decorator_list", ())))


def _loops_without_autograd(blocks):
    """The whole loop stands under `no_grad`, so what it computes has no graph."""
    loop = next((at for at, each in enumerate(blocks) if isinstance(each, ast.For | ast.While)), None)
    return loop is not None and any(map(_turns_autograd_off, blocks[loop:]))


def _is_only_read(statement):
    """Each `.item()` in it goes into a text, or is taken of something that has no graph."""
    texts = (each for each in ast.walk(statement) if isinstance(each, ast.JoinedStr) or _formats(each))
    shown = {part for text in texts for part in ast.walk(text)}
    return all(each in shown or _has_no_graph(each) for each in ast.walk(statement) if method(each) == "item")


def _formats(node):
    return method(node) == "format" or (isinstance(node, ast.Call) and ast.unparse(node.func) == "str")


def _has_no_graph(node):
    while method(node) in KEEP_THE_GRAPH:
        node = node.args[0] if ast.unparse(node.func.value) == "torch" and node.args else node.func.value
    return isinstance(node, ast.Compare) or method(node) in NO_GRAPH or getattr(node, "attr", "") == "data"


def _lists_own_layers(call):
    """`[self.body.layer1, self.body.layer2]` are registered already."""
    items = call.args[0].elts if call.args and isinstance(call.args[0], ast.List) else []
    return bool(items) and all(
        isinstance(each, ast.Attribute) and ast.unparse(each).startswith("self.") for each in items
    )
