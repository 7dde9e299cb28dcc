"""Rewrites a case in ways that must keep its findings, or must end them."""

import ast
import builtins

_SIMPLE = ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr | ast.Return | ast.Delete


def renamed(files):
    """Each variable gets a name that says nothing. Those that are also attributes, keywords or imports stay."""
    trees = {name: ast.parse(code) for name, code in files.items()}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    kept = {"self", "cls", "_", *dir(builtins), *(name for node in nodes for name in _fixed_names(node))}
    has_star = any(isinstance(node, ast.alias) and node.name == "*" for node in nodes)
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not (has_star and _is_read(node))}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    names = {old: f"v{index}" for index, old in enumerate(sorted(bound - kept))}
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [names.get(each, each) for each in node.names]
    return {name: ast.unparse(tree) + "\n" for name, tree in trees.items()}


def in_function(files):
    """The script's statements move into `main()`. Its imports stay above, and so do the definitions that can."""
    tree = ast.parse(files["main.py"])
    if any(isinstance(node, ast.Global) for node in ast.walk(tree)):
        return files
    script = [each for each in tree.body if not isinstance(each, ast.Import | ast.ImportFrom)]
    inside = [each for each in script if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    while needy := [each for each in script if each not in inside and _names(each, read=True) & _bound_by(inside)]:
        inside += needy
    if not inside:
        return files
    function, call = ast.parse("def run_script(): ...\nrun_script()").body
    function.body = [each for each in script if each in inside]
    tree.body = [*(each for each in tree.body if each not in inside), function, call]
    return {**files, "main.py": ast.unparse(tree) + "\n"}


def under_opposite_tests(code, row, other_row):
    """The statements on two rows, under a flag and its negation. None unless they are two simple statements."""
    tree = ast.parse(code)
    suites = [getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse", "finalbody")]
    simple = [
        (suite, each) for suite in suites if isinstance(suite, list) for each in suite if isinstance(each, _SIMPLE)
    ]
    ends = [[pair for pair in simple if pair[1].lineno <= wanted <= pair[1].end_lineno] for wanted in (row, other_row)]
    if any(len(each) != 1 for each in ends) or ends[0][0][1] is ends[1][0][1]:
        return None
    for [(suite, statement)], test in zip(ends, ("THE_FLAG", "not THE_FLAG"), strict=True):
        suite[suite.index(statement)] = ast.If(ast.parse(test, mode="eval").body, [statement], [])
    changed = "import sys\nTHE_FLAG = len(sys.argv) > 1\n" + ast.unparse(tree) + "\n"
    guarded = next(
        each for each in ast.walk(ast.parse(changed)) if getattr(getattr(each, "test", None), "id", "") == "THE_FLAG"
    )
    return changed, range(guarded.lineno, guarded.end_lineno + 1)


def _is_read(name):
    return isinstance(name.ctx, ast.Load)


def _fixed_names(node):
    if isinstance(node, ast.alias):
        return [*node.name.split("."), node.asname]
    if isinstance(node, ast.ClassDef):
        return [node.name, *_bound_by(each for each in node.body if isinstance(each, _SIMPLE))]
    if isinstance(node, ast.Constant | ast.keyword | ast.Attribute):
        return [
            node.value if isinstance(node, ast.Constant) else node.arg if isinstance(node, ast.keyword) else node.attr
        ]
    return [getattr(node, "name", None)]


def _names(statement, *, read):
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and _is_read(node) is read}


def _bound_by(statements):
    return {
        name
        for each in statements
        for name in ([each.name] if isinstance(each, ast.FunctionDef | ast.ClassDef) else _names(each, read=False))
    }
