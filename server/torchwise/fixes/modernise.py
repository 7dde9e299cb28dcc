"""Rewrites a use of a deprecated or removed API, where the replacement is mechanical."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes, Fix, safe, unsafe
from torchwise.fixes.imports import spell
from torchwise.fixes.wrappers import is_builtin, unwrap
from torchwise.flow.autograd import graph
from torchwise.flow.control.retired import RetiredUse, is_relied_on
from torchwise.flow.ir.values import Attr, Call, Const, Element, Imported, Op, Read, Value, With
from torchwise.flow.resolve import constants, kinds, uses
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name
from torchwise.spec.kinds import Kind
from torchwise.spec.releases.api_change import Repair, Rewrite
from torchwise.spec.tables.operations import TENSOR_METHODS
from torchwise.syntax.units import Place

#: These set the dtype of `autocast` without a `with` statement of their own.
_AUTOCAST_SETTERS = (
    "set_autocast_dtype",
    "set_autocast_gpu_dtype",
    "set_autocast_cpu_dtype",
    "__enter__",
    "enter_context",
)


def modernise(use: RetiredUse) -> list[Fix | None]:
    if isinstance(use.read, Imported):
        return []
    return [
        _rewrite(use, edit) if isinstance(edit, Rewrite) else _REPAIRS[edit](use, use.call) if use.call else None
        for edit in use.change.edits
    ]


def _rewrite(use: RetiredUse, rewrite: Rewrite) -> Fix | None:
    call = use.call
    if is_relied_on(use.change, rewrite):
        return None
    make = safe if rewrite.is_exact and not (call and _may_be_told_apart(call, rewrite)) else unsafe
    imports: Changes = []
    if call and rewrite.fixed_dtype and not call.argument(1, "dtype") and _may_be_nested(call):
        if call.has_unpacking:
            return None
        dtype, imports = spell(rewrite.fixed_dtype, call)
        rewrite = rewrite._replace(last=f"dtype={dtype}")
    arguments = _carried_over(call, rewrite) if call else _uncalled(use.read, rewrite)
    if not rewrite.to:
        return make("arguments", f"Pass `{rewrite.last}`", *arguments)
    return make("replace", f"Use `{rewrite.to}`", *_renamed(use.read, use.change.name, rewrite.to), *arguments, imports)


def _may_be_told_apart(call: Call, rewrite: Rewrite) -> bool:
    """The new `autocast` inherits `cache_enabled`, and a library that is given the object may test its class."""
    if rewrite.fixed_dtype:
        return is_mentioned("cache_enabled") and not call.argument(2, "cache_enabled")
    takers = (callee_name(each.consumer) for each in uses.follow(call).uses) if rewrite.changes_class else ()
    return any("." in name and not name.startswith("torch.") for name in takers)


def _may_be_nested(call: Call) -> bool:
    """Another `autocast` may be in force. Callers that we cannot see may enter one."""
    is_outermost = call.function.is_module_level and not any(isinstance(each, With) for each in call.blocks())
    is_entered_here = isinstance(call.statement.node, cst.With)
    return not (is_outermost and is_entered_here) or any(map(is_mentioned, _AUTOCAST_SETTERS))


def _renamed(read: Value, old: str, new: str) -> list[Changes]:
    package, _, name = new.rpartition(".")
    if isinstance(read, Attr) and old.rpartition(".")[0] == package and qualified_name(read.base) == package:
        return [expressions.rename(read, name)]
    spelling = spell(new, read)
    return [expressions.replace(read, spelling.text), spelling.changes]


def _uncalled(read: Value, rewrite: Rewrite) -> list[Changes]:
    if not (rewrite.first or rewrite.last or rewrite.lacks) and rewrite.positional is None:
        return []
    is_decorator = read in read.function.body.decorators and rewrite.last and not rewrite.first
    return [expressions.insert_after(read, f"({rewrite.last})") if is_decorator else None]


def _carried_over(call: Call, rewrite: Rewrite) -> list[Changes]:
    is_limited = rewrite.positional is not None or bool(rewrite.named)
    if is_limited and (
        any(isinstance(each, Element) for each in call.args)
        or len(call.args) > (rewrite.positional or len(rewrite.named))
    ):
        return [None]
    if rewrite.lacks and not call.keywords.keys().isdisjoint({"**", *rewrite.lacks}):
        return [None]
    if rewrite.keywords is not None and not _keeps_meaning(call, rewrite.keywords):
        return [None]
    unit, nodes = call.statement.unit, cst.ensure_type(call.node, cst.Call).args
    starts = [unit.place(node) for node in nodes]
    prefixes = [f"{keyword}=" for keyword, _ in zip(rewrite.named, call.args, strict=False)]
    if rewrite.first and nodes:
        prefixes[:1] = [f"{rewrite.first},{_separator(starts[0])}{''.join(prefixes[:1])}"]
    changes = [expressions.insert_before(start, prefix) for start, prefix in zip(starts, prefixes, strict=False)]
    changes += [
        _rekeyed(call, old, new) for old, new in (rewrite.keywords or {}).items() if old != new and old in call.keywords
    ]
    added = ", ".join(filter(None, ("" if nodes else rewrite.first, rewrite.last)))
    return [*changes, expressions.add_argument(call, added)] if added else changes


def _keeps_meaning(call: Call, keywords: Mapping[str, str]) -> bool:
    """The successors know no settings by name, such as `p="fro"`, and no order of None."""
    order = call.argument(1, "p") if "p" in keywords else None
    names_setting = any(Kind.STRING in kinds.kinds(each) for each in call.arguments) or bool(
        order and Kind.NONE in kinds.kinds(order)
    )
    return call.keywords.keys() <= keywords.keys() and not names_setting


def _separator(argument: Place) -> str:
    """A new line, if the argument starts one."""
    lines = argument.unit.lines
    margin = argument.unit.text[lines.starts[lines.row(argument.start)] : argument.start]
    return " " if margin.strip() else f"\n{margin}"


def _rekeyed(call: Call, old: str, new: str) -> Changes:
    nodes = cst.ensure_type(call.node, cst.Call).args
    keyword = next(node.keyword for node in nodes if node.keyword and node.keyword.value == old)
    return expressions.replace(call.statement.unit.place(keyword), new)


def _unwrap_variable(_: RetiredUse, call: Call) -> Fix | None:
    """`Variable(t)` is `t.detach()`. Only a new tensor without a graph can do without that."""
    if len(call.args) != 1 or call.has_unpacking or call.keywords.keys() - {"requires_grad"}:
        return None
    inner = call.args[0]
    if Kind.NONE in kinds.kinds(inner):
        return None  # `Variable(None)` is an empty tensor
    return safe("unwrap", "Drop `Variable`", *unwrap(call, inner, "" if _is_fresh_constant(inner) else ".detach()"))


def _is_fresh_constant(value: Value) -> bool:
    """The expression makes a tensor from sizes or plain data, and at most converts it."""
    if not isinstance(value, Call) or value.keywords.keys() & {"requires_grad", "out", "**"}:
        return False
    row, name = kinds.operation(value), callee_name(value)
    if row is None:
        return False
    if name:
        is_legacy = (
            name.endswith("Tensor")
            and graph.graph(value).state is graph.State.NONE
            and not any(map(kinds.is_tensor, value.args))
        )
        return row.is_factory or name in ("torch.from_numpy", "torch.tensor") or is_legacy
    is_plain = all(isinstance(each, Const) for each in value.arguments) or value.name in (
        "to",
        "type",
        "type_as",
        "view",
    )
    return (
        is_plain
        and value.name != "requires_grad_"
        and value.receiver is not None
        and _is_fresh_constant(value.receiver)
    )


def _state_reduction(use: RetiredUse, call: Call) -> Fix | None:
    old = {key: call.keywords[key] for key in ("size_average", "reduce") if key in call.keywords}
    literals = {key: each.value for key, each in old.items() if isinstance(each, Const)}
    if len(literals) < len(old) or call.has_unpacking or "reduction" in call.keywords:
        return None
    if len(call.args) > use.change.leading:
        return None  # an old argument that is given by position overrules `reduction`
    averages, reduces = (literals.get(key) is None or bool(literals[key]) for key in ("size_average", "reduce"))
    reduction = "none" if not reduces else "mean" if averages else "sum"
    (keyword, argument), *others = old.items()
    return safe(
        "arguments",
        f'Use `reduction="{reduction}"`',
        _rekeyed(call, keyword, "reduction"),
        expressions.replace(argument, f'"{reduction}"'),
        *(expressions.remove_argument(call, each) for _, each in others),
    )


def _name_weights(use: RetiredUse, call: Call) -> Fix | None:
    """torchvision takes the name of the weights as a string, which needs no import."""
    argument, old, (weights,) = use.argument, use.change.keyword, use.change.parameters
    new = old.replace("pretrained", "weights")
    is_named = old in call.keywords
    if argument is None or new in call.keywords or (not is_named and len(call.args) > 1):
        return None
    if isinstance(argument, Const) and isinstance(argument.value, int | None) and (weights or not argument.value):
        text = f'"{weights}"' if argument.value else "None"
    elif weights and isinstance(argument, Read) and weights != "COCO_V1":  # which may be given "legacy"
        text = f'"{weights}" if {argument.text} else None'
    else:
        return None
    if not is_named:
        return safe(
            "arguments", f"Use `{new}=`", expressions.replace(expressions.with_parentheses(argument), f"{new}={text}")
        )
    make = safe if isinstance(argument, Const) else unsafe  # a variable may hold new-style weights
    return make("arguments", f"Use `{new}=`", _rekeyed(call, old, new), expressions.replace(argument, text))


def _drop_argument(use: RetiredUse, call: Call) -> Fix | None:
    argument = use.argument
    if not isinstance(argument, Const | Read):
        return None
    make = safe if use.is_removed or constants.truth(argument) is False else unsafe
    return make("arguments", f"Remove `{use.change.keyword}=`", expressions.remove_argument(call, argument))


def _rename_keyword(use: RetiredUse, call: Call) -> Fix | None:
    (new,) = use.change.parameters
    if new in call.keywords or use.change.keyword not in call.keywords:
        return None
    make = unsafe if "**" in call.keywords else safe  # which may hold the new one
    return make("arguments", f"Use `{new}=`", _rekeyed(call, use.change.keyword, new))


def _name_scalars(use: RetiredUse, call: Call) -> Fix | None:
    """`x.add_(-lr, step)` to `x.add_(step, alpha=-lr)`."""
    pairs = list(zip(use.change.parameters, call.args, strict=True))
    moved = [(name, each) for name, each in pairs if name.endswith("=")]
    is_literal = all(isinstance(part, Const | Op) for _, each in moved for part in each.walk())
    if (":=" in call.text or not is_literal) and any(map(_may_have_effect, call.arguments)):
        return None  # the factors would be evaluated after it
    text = ", ".join(f"{name}{expressions.with_parentheses(each).text}" for name, each in moved)
    removals = (expressions.remove_argument(call, each) for _, each in moved)
    return safe("arguments", "Pass the factors by keyword", *removals, expressions.add_argument(call, text))


def _may_have_effect(value: Value) -> bool:
    calls = (each for each in value.walk() if isinstance(each, Call) and not callee_name(each).startswith("math."))
    return ":=" in expressions.with_parentheses(value).text or any(
        each.name not in TENSOR_METHODS or each.name.endswith("_") for each in calls
    )


def _list_arguments(use: RetiredUse, call: Call) -> Fix | None:
    if len(call.args) < 2 or call.keywords or call.has_unpacking:
        return None
    first, last = (expressions.with_parentheses(call.args[index]) for index in (0, -1))
    new = "torch.linalg.multi_dot"
    listed = expressions.surround(first._replace(end=last.end), "[", "]")
    return safe("replace", f"Use `{new}`", *_renamed(use.read, use.change.name, new), listed)


def _call_next(_: RetiredUse, call: Call) -> Fix | None:
    iterator = call.receiver
    if iterator is None or call.arguments or not is_builtin("next", call):
        return None
    return safe("replace", "Use `next()`", expressions.replace(call, f"next({iterator.text})"))


_REPAIRS: dict[Repair, Callable[[RetiredUse, Call], Fix | None]] = {
    Repair.UNWRAP_VARIABLE: _unwrap_variable,
    Repair.STATE_REDUCTION: _state_reduction,
    Repair.NAME_WEIGHTS: _name_weights,
    Repair.DROP_ARGUMENT: _drop_argument,
    Repair.NAME_SCALARS: _name_scalars,
    Repair.LIST_ARGUMENTS: _list_arguments,
    Repair.CALL_NEXT: _call_next,
    Repair.RENAME_KEYWORD: _rename_keyword,
}
