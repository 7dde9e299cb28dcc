from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions, imports, statements
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.autograd import fate
from torchwise.flow.autograd.gradient_needs import may_need_graph
from torchwise.flow.control import conditions, nesting, paths, timeline
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Choice, Definition, Loop, Name, Return, Statement, Value, With
from torchwise.flow.resolve import roles
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.rules.rule import Finding, Severity, quote, rule

_SWITCHES_OFF = frozenset({"torch.no_grad", "torch.inference_mode"})
_CONTEXTS = _SWITCHES_OFF | {
    "torch.enable_grad",
    "torch.autocast",
    "torch.amp.autocast",
    "torch.cuda.amp.autocast",
    "torch.cpu.amp.autocast",
}


@rule(
    Severity.WARNING,
    on={name.rpartition(".")[2] for name in _CONTEXTS},
    fixes=["with", "switch", "comma", "call"],
)
def context_not_entered(read: Name | Attr) -> Iterator[Finding]:
    """`torch.no_grad()` or another of torch's contexts is created but never entered.

    ## Why it matters
    These contexts act only inside a `with` block, or as a decorator. A bare `torch.no_grad()` does nothing, so autograd
    goes on recording. `with a and b:` enters only `b`, and `with torch.no_grad:` raises.

    ## Example
    ```python
    def predict(model, batch):
        torch.no_grad()
        return model(batch)
    ```

    ## Instead
    ```python
    def predict(model, batch):
        with torch.no_grad():
            return model(batch)
    ```

    ## Fix
    Enters the context for the rest of the block. At the top of a file, `torch.set_grad_enabled(False)` takes its place.
    Every fix is unsafe. There is none where the code that follows needs gradients, or where the function is handed to
    code that may differentiate its result.

    ## When to ignore
    Never: if the code is right as it runs now, delete the call.
    """
    name, use = qualified_name(read), read.parent
    if name not in _CONTEXTS or conditions.is_failure_expected(Ref(read)):
        return
    if isinstance(use, With):
        fix = None if name.endswith("autocast") else expressions.insert_after(read, "()")
        message = f"{quote(read)} is a class, so `with` raises on it; call it"
        yield Finding(read, message, fixes=[unsafe("call", "Add `()`", fix)])
    elif isinstance(use, Call) and use.func is read:
        if use.is_discarded:
            message = f"{quote(use)} does nothing unless it is entered with `with`, or used as a decorator"
            yield Finding(use, message, fixes=[_enter(use)])
        elif choice := _dropping_choice(use):
            message = f"`{choice.operator}` picks one context, so {quote(use)} is never entered; use a comma"
            yield Finding(use, message, fixes=[_separate(choice, use)])


def _dropping_choice(context: Call) -> Choice | None:
    """A context is always true: `and` goes on past it, and `or` stops at it."""
    choice = context.parent
    if not (isinstance(choice, Choice) and choice.operator in ("and", "or")):
        return None
    whole: Value = choice
    while isinstance(whole.parent, Choice) and whole.parent.operator == choice.operator:
        whole = whole.parent
    if not isinstance(whole.parent, With):
        return None
    if choice.operator == "or":
        return choice if context is choice.options[1] and callee_name(choice.options[0]) in _CONTEXTS else None
    return choice if context is choice.options[0] or whole is not choice else None


def _separate(choice: Choice, dropped: Call) -> Fix | None:
    block = choice.parent
    if not isinstance(block, With) or not all(isinstance(each, Call) for each in choice.options):
        return None
    if expressions.with_parentheses(choice) != choice.place or _needs_gradients(dropped, list(block.contents())):
        return None
    first, second = map(expressions.with_parentheses, choice.options)
    between = first._replace(start=first.end, end=second.start)
    return unsafe("comma", "Enter both contexts", expressions.replace(between, ", "))


def _enter(call: Call) -> Fix | None:
    statement = call.statement
    rest = statement.siblings[statement.siblings.index(statement) + 1 :]
    values = [value for each in rest for value in each.walk()]
    if call.function.is_module_level and statement.parent is None:
        return None if _needs_gradients(call, values) else _switch_off(call)
    if not rest or any(map(_suspends, rest)) or _needs_gradients(call, values) or "\n" in call.text:
        return None
    if callee_name(call).endswith("autocast") and _differentiates(values):
        return None
    wrapped = statements.wrap_in_block(rest[0], rest[-1], f"with {call.text}:")
    return unsafe("with", "Enter it for the rest of the block", statements.remove(statement), wrapped)


def _switch_off(call: Call) -> Fix | None:
    if (
        callee_name(call) != "torch.no_grad"
        or paths.look_ahead(call, lambda ref: fate.is_differentiation(ref.value)).hits
    ):
        return None
    if any(call.function.module.mentioning(word) for word in ("backward", "grad", "fit", "Trainer")):
        return None
    switch = imports.spell("torch.set_grad_enabled", call)
    replaced = expressions.replace(call, f"{switch.text}(False)")
    return unsafe("switch", "Switch autograd off from here on", replaced, switch.changes)


def _needs_gradients(context: Call, values: list[Value]) -> bool:
    if callee_name(context) not in _SWITCHES_OFF:
        return False
    if roles.is_on_forward_path(context.function) or _differentiates(values):
        return True
    if any(may_need_graph(each) for each in values if isinstance(each, Call | Loop)):
        return True
    fates = [fate.fate(each.value) for each in values if isinstance(each, Definition | Return) and each.value]
    return any(each.needs_graph or fate.returns_to_unseen_callers(each) for each in fates)


def _differentiates(values: list[Value]) -> bool:
    own = {each for each in values if isinstance(each, Call)}
    called = timeline.calls_around(Ref(values[0])) if own else ()
    return any(fate.is_differentiation(each.value) and nesting.sites(each)[-1].value in own for each in called)


def _suspends(statement: Statement) -> bool:
    """A context around `yield` or `await` leaks into whatever runs meanwhile."""
    is_definition = isinstance(statement.node, cst.FunctionDef | cst.ClassDef)
    yields = any(isinstance(each, Return) and each.is_yield for each in statement.walk())
    return yields or is_definition or statement.function.is_async
