"""Rewrites a program so that one statement stands in other surroundings, with effects beside it that must survive.

`note(x)` logs `x` and returns it. Each name that a surrounding binds is noted at the end of the statement's suite.
"""

import ast

PRELUDE = "NOTES = []\ndef note(value):\n    NOTES.append(value)\n    return value\n"


def surrounded(program, rows, random):
    """The program with one to three surroundings, around a simple statement on one of `rows`."""
    tree = ast.parse(program)
    suites = [getattr(node, field, None) for node in ast.walk(tree) for field in ("body", "orelse", "finalbody")]
    places = [
        (suite, statement)
        for suite in suites
        if isinstance(suite, list)
        for statement in suite
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return | ast.If | ast.With | ast.For)
        and statement.lineno in rows
    ]
    if not places:
        return PRELUDE + program
    suite, statement = random.choice(places)
    for change in random.sample(INSIDE, random.randint(0, 2)):
        if name := change(statement, random):
            suite.insert(len(suite) - isinstance(suite[-1], ast.Return), ast.parse(f"note({name})").body[0])
    text = ast.unparse(statement)
    # Line breaks and semicolons are not in the tree, so the statement goes in as text.
    suite[suite.index(statement)] = ast.Expr(ast.Name("STATEMENT"))
    before, _, after = ast.unparse(tree).partition("STATEMENT")
    margin = before.rpartition("\n")[2]
    around = random.choice(AROUND if "\n" in text else AROUND + ON_ONE_LINE)
    lines = around.format(text, _indented(text)).replace("\n", f"\n{margin}")
    whole = before + lines + after
    scopes = SCOPES[:-1] if "lambda" in program else SCOPES  # a closure cannot see a class body's names
    return PRELUDE + random.choice(scopes).format(whole, _indented(whole), _indented(_indented(whole))) + "\n"


AROUND = [
    "{0}",
    "{0}",
    "try:\n{1}\nfinally:\n    note('finally')",
    "try:\n{1}\nexcept Exception:\n    note('failed')",
    "if note('test'):\n{1}",
    "if tested := note('test'):\n{1}\nnote(tested)",
]
ON_ONE_LINE = ["if note('test'): {0}", "for _ in [note('turn')]: {0}", "note('before'); {0}", "{0}; note('after')"]
SCOPES = [
    *["{0}"] * 3,
    "def main():\n{1}\n    return locals()\nglobals().update(main())",
    "def main():\n{1}\n    yield locals()\nglobals().update(next(main()))",
    "def outer():\n    def inner():\n{2}\n        return locals()\n    return inner\nglobals().update(outer()())",
    "class Scope:\n{1}\nglobals().update(vars(Scope))",
]


def _tuple_target(statement, random):
    order = slice(None, None, random.choice([1, -1]))
    if isinstance(statement, ast.Assign | ast.Expr):
        statement.value = ast.Tuple([statement.value, _expression("note('other')")][order])
    if isinstance(statement, ast.Assign):
        statement.targets = [ast.Tuple([each, ast.Name("other")][order]) for each in statement.targets]
        return "other"
    return None


def _chained_target(statement, random):
    if isinstance(statement, ast.Assign):
        statement.targets.insert(random.randint(0, 1), ast.Name("alias"))
        return "alias"
    return None


def _around_a_part(template, name=None):
    def change(statement, random):
        parts = list(_parts(statement))
        if not parts:
            return None
        part = random.choice(parts)
        replacement = _expression(template.format(f"({ast.unparse(part)})"))
        part.__class__, part.__dict__ = type(replacement), vars(replacement)
        return name

    return change


INSIDE = [
    _tuple_target,
    _chained_target,
    _around_a_part("(caught := {})", "caught"),
    _around_a_part("note({})"),
    _around_a_part("[{} for _ in [note('element')]][0]"),
    _around_a_part("next({} for _ in [note('element')])"),
    _around_a_part("(lambda: {})()"),
    _around_a_part("{} if note('chosen') else None"),
]


def _parts(statement):
    """The expressions that the statement itself reads, apart from callees and what belongs to an inner scope."""
    heads = [getattr(statement, field, None) for field in ("value", "test", "iter")]
    pending = [*filter(None, heads), *(item.context_expr for item in getattr(statement, "items", ()))]
    for node in pending:
        yield node
        if isinstance(node, ast.Call):
            pending += [each for each in node.args if not isinstance(each, ast.Starred)]
            pending += [each.value for each in node.keywords]
            pending += [node.func.value] if isinstance(node.func, ast.Attribute) else []
        elif isinstance(node, ast.Attribute | ast.Subscript):
            pending.append(node.value)
        elif isinstance(node, ast.BinOp):
            pending += [node.left, node.right]


def _expression(text):
    return ast.parse(text, mode="eval").body


def _indented(text):
    return "    " + text.replace("\n", "\n    ")
