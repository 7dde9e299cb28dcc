"""The calls that change the grad mode for the code that runs after them."""

from __future__ import annotations

import re

from torchwise.flow.ir.allowance import attempt, first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import current, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Call, Imported, Param
from torchwise.flow.resolve import callers, constants, sources
from torchwise.flow.resolve.names import callee_name

_SETTER = "set_grad_enabled"
_SETS_AS_STATEMENT = re.compile(rf"(?:^|[;:])[ \t]*[\w.]*{_SETTER}\(", re.MULTILINE)


@remembered(on_cycle={}, in_any_run=True)
def _settings_of_project(_: None) -> dict[Function, list[Call]]:
    inquiry = current()
    others = map(inquiry.program.module, first(Budget.FILES, inquiry.program.files_mentioning(_SETTER)))
    modules = (each for each in dict.fromkeys([inquiry.home, *others]) if each and each.mentioning(_SETTER))
    made = dict.fromkeys(call for each in modules for call in attempt(_settings_from, each.code, list[Call]()))
    found: dict[Function, list[Call]] = {}
    for call in sorted(made, key=lambda each: each.order):
        found.setdefault(call.function, []).append(call)
    return found


def settings() -> dict[Function, list[Call]]:
    """For each function, the calls after which the mode has changed."""
    return _settings_of_project(None)


@shared(on_cycle=(), searches=True)
def _settings_from(code: Function) -> list[Call]:
    """A file's calls of `set_grad_enabled`, and the calls of the functions that return with autograd off."""
    roots = (each for each in code.module.mentioning(_SETTER) if each.mentions(_SETTER))
    setting = (each for each in roots if any(_SETS_AS_STATEMENT.search(unit.text) for unit in each.units))
    found = [call for root in setting for inner in root.with_nested() for call in inner.body.calls if is_setter(call)]
    last = {call.function: call for call in found}
    pending = [function for function, call in last.items() if _may_leave_off(call)]
    for function in pending:
        sites = [each.call for each in callers.callers(function).frames if each.call]
        found += sites
        pending += dict.fromkeys(each.function for each in sites if each.function not in (*pending, *last))
    return found


def _may_leave_off(setter: Call) -> bool:
    """Any other setting that we cannot tell is taken to restore an earlier one."""
    is_callers = any(
        isinstance(each.value, Param) for given in setter.arguments for each in sources.local_sources(given)
    )
    return is_callers or any(constants.truth(each) is False for each in setter.arguments)


def is_setter(call: Call) -> bool:
    return call.is_discarded and callee_name(call) == f"torch.{_SETTER}"


def imports_setting(code: Function) -> bool:
    """It imports a file whose own code sets the mode."""
    stems = {each.module.stem for each in settings() if each.is_module_level and each is not code}
    imports = (each for each in code.body.values if isinstance(each, Imported)) if stems else ()
    return any(each.name in stems or each.module.rpartition(".")[2] in stems for each in imports)
