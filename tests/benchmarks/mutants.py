"""Plants pitfalls in correct programs, and counts those caught: `python -m tests.benchmarks.mutants PROJECT ...`.

Nothing is run or written. A mutant is caught if the project gains a finding. Those whose text alone shows them to be
harmless are left out. Many others are harmless too, such as a model without dropout that loses its `eval()`, so read
the misses.
"""

import argparse
import ast
import gc
import random
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.harmless_mutants import is_harmless, method
from tests.text.properties import parse
from torchwise.engine.selection import Choice
from torchwise.flow.ir.source_files import is_test_file
from torchwise.project.batch import Setup
from torchwise.project.environment import Environment, find_environment
from torchwise.project.stack import on_deep_stack
from torchwise.text.document import Edit, Span

#: For each kind of mutant, the rules that count as catching it.
CAUGHT_BY = {
    "assignment": ["discarded-result", "device-mismatch"],
    "no_grad": ["missing-no-grad", "numpy-on-grad", "inplace-on-leaf", "graph-retention"],
    "eval": ["missing-eval"],
    "zero_grad": ["missing-zero-grad"],
    "item": ["graph-retention"],
    "device": ["tensor-without-device", "device-mismatch", "unregistered-tensor"],
    "ModuleList": ["unregistered-submodule"],
}
FACTORIES = {"zeros", "ones", "empty", "full", "arange", "rand", "randn", "randint", "eye", "linspace", "tensor"}
PER_PROJECT = 3
#: These change a mode, which is reported where the model runs. That may be in any file.
REACH_OTHER_FILES = {"eval", "no_grad"}


class Mutant(NamedTuple):
    path: str
    row: int
    edit: Edit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("projects", nargs="+", type=Path, metavar="PROJECT")
    parser.add_argument("--sample", type=int, default=40, help=f"mutants of each kind, at most {PER_PROJECT} a project")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", default=",".join(CAUGHT_BY))
    parser.add_argument("--python", help="the interpreter whose packages are read; without it, none are")
    options = parser.parse_args()
    environment = find_environment(options.python) if options.python else Environment([])
    choose, drawn = random.Random(options.seed), defaultdict(list)
    for project in sorted(options.projects):
        for kind, found in sorted(_mutants_in(project.absolute()).items()):
            drawn[kind] += choose.sample(found, min(len(found), PER_PROJECT))
    sample = {
        kind: sorted(choose.sample(found, min(len(found), options.sample))) for kind, found in sorted(drawn.items())
    }
    chosen = [(kind, mutant) for kind in options.kinds.split(",") for mutant in sample.get(kind, ())]
    gc.set_threshold(50_000, 3, 3)
    totals, caught = Counter(kind for kind, _ in chosen), Counter()
    for project in sorted(options.projects):
        own = [(kind, mutant) for kind, mutant in chosen if Path(mutant.path).is_relative_to(project.absolute())]
        for kind, mutant, is_caught in _verdicts(own, environment):
            caught[kind] += is_caught
            print(f"{'caught' if is_caught else 'missed'}\t{kind}\t{mutant.path}:{mutant.row}", flush=True)
    for kind, total in totals.items():
        print(f"{kind}: {caught[kind]} of {total}")
    print(f"all: {caught.total()} of {totals.total()}")


def _verdicts(mutants, environment):
    """One project's mutants share a workspace, so that each file is parsed once."""
    workspace = Setup(environment).workspace()
    for kind, mutant in mutants:
        yield kind, mutant, _is_caught(kind, mutant, workspace)
        gc.freeze()  # scanning the trees again and again would double the time
    workspace.installed.close()
    gc.unfreeze()


def _is_caught(kind, mutant, workspace):
    if _adds_finding(kind, mutant, [mutant.path], workspace):
        return True
    everywhere = _sources(workspace.files(mutant.path))
    return kind in REACH_OTHER_FILES and _adds_finding(kind, mutant, everywhere, workspace)


def _adds_finding(kind, mutant, paths, workspace):
    before = sum(_count(kind, path, workspace) for path in paths)
    workspace.set_text(mutant.path, workspace.module(mutant.path).document.edited([mutant.edit]))
    after = sum(_count(kind, path, workspace) for path in paths)
    workspace.set_text(mutant.path, None)
    return after > before


def _count(kind, path, workspace):
    selection = workspace.settings.for_file(path).selection(path, Choice(CAUGHT_BY[kind]))
    return len(workspace.checker(path).check(workspace.module(path), selection))


def _sources(files):
    return [path for path in files.scripts if not is_test_file(path) and files.document(path)]


def _mutants_in(project):
    files, found = Setup(Environment([])).workspace().files(str(project / "any.py")), defaultdict(list)
    for path in _sources(files):
        document = files.document(path)
        tree = parse(document.cells[0]) if "torch" in document.cells[0] else None
        for node, around in _walk(tree, []) if tree else ():
            for kind, start, end, content in _changes(node):
                offsets = (document.lines(0).offset(row - 1, column, "utf-8") for row, column in (start, end))
                if not is_harmless(kind, node, around):
                    found[kind].append(Mutant(path, start[0], Edit(Span(0, *offsets), content)))
    return found


def _walk(node, around):
    """Each node, with those around it, innermost first."""
    yield node, around
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, [node, *around])


def _changes(node):
    value = getattr(node, "value", None)
    if isinstance(node, ast.Assign) and method(value) in ("to", "cuda"):
        if ast.unparse(node.targets[0]) == ast.unparse(value.func.value):
            yield "assignment", _start(node), _start(value), ""
    elif isinstance(node, ast.Assign) and method(value) == "ModuleList" and ast.unparse(node).startswith("self."):
        is_literal = value.args and isinstance(value.args[0], ast.List | ast.ListComp)
        yield "ModuleList", _start(value.func), _end(value.func), "" if is_literal else "list"
    elif isinstance(node, ast.With) and [method(item.context_expr) for item in node.items] == ["no_grad"]:
        yield "no_grad", _start(node), _end(node.items[0].context_expr), "if True"
    elif isinstance(node, ast.FunctionDef):
        for decorator in (each for each in node.decorator_list if method(each) == "no_grad"):
            yield "no_grad", (decorator.lineno, decorator.col_offset - 1), _end(decorator), ""
    elif isinstance(node, ast.Expr) and method(value) in ("eval", "zero_grad"):
        yield method(value), _start(node), _end(node), "pass"
    elif isinstance(node, ast.AugAssign) or (isinstance(node, ast.Expr) and method(value) in ("append", "update")):
        for call in (each for each in ast.walk(value) if method(each) == "item"):
            yield "item", (call.end_lineno, call.end_col_offset - len(".item()")), _end(call), ""
    elif method(node) in FACTORIES and node.args:
        kept = [each for each in node.keywords if each.arg != "device"]
        if kept != node.keywords:
            yield "device", _start(node), _end(node), ast.unparse(ast.Call(node.func, node.args, kept))


def _start(node):
    return node.lineno, node.col_offset


def _end(node):
    return node.end_lineno, node.end_col_offset


if __name__ == "__main__":
    on_deep_stack(main)
