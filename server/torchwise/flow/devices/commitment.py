"""Whether the programs that use a file are bound to the current GPU, so that naming CUDA there takes nothing away."""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterator
from pathlib import PurePath

import libcst as cst

from torchwise.flow.control import conditions
from torchwise.flow.devices import programs, targets
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import current, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.source_files import Module, is_test_file
from torchwise.flow.ir.values import Branch, Call, Const, Name, Value
from torchwise.flow.resolve import kinds, objects, roles
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.spec.pytorch import devices as table

_FIRST_GPU = re.compile(r"cuda(?::0)?")


class _Sign(enum.Flag):
    NONE = 0
    SETS_GPU = enum.auto()
    NAMES_OTHER_GPU = enum.auto()
    FALLS_BACK = enum.auto()
    #: Outside any Module's computation, and under no test.
    NEEDS_CUDA = enum.auto()
    #: The same as the program starts or builds a Module, which no fallback gets past.
    STARTS_ON_CUDA = enum.auto()


def runs_on_current_gpu(module: Module) -> bool:
    """Each program calls `set_device`, or needs CUDA and names no other GPU. A library's users are out of sight."""
    return _runs_on_current_gpu(module.code)


@shared(on_cycle=False)
def _runs_on_current_gpu(code: Function) -> bool:
    module = code.module
    if _is_published(module):
        return False
    entries = list(filter(_is_script, programs.entry_points(module))) or _scripts_above(module)
    placing = [signs for signs in map(_signs_of_program, entries) if signs]
    return bool(placing) and all(map(_is_bound, placing))


def _is_bound(signs: _Sign) -> bool:
    needed = _Sign.STARTS_ON_CUDA if _Sign.FALLS_BACK in signs else _Sign.NEEDS_CUDA
    return _Sign.SETS_GPU in signs or (needed in signs and _Sign.NAMES_OTHER_GPU not in signs)


def _is_published(module: Module) -> bool:
    scripts = (path for path in current().program.files_mentioning("setup") if os.path.basename(path) == "setup.py")
    return any(module.path.startswith(os.path.join(os.path.dirname(path), "")) for path in scripts)


def _is_script(module: Module) -> bool:
    return module.code.mentions("__main__") or any(not callee_name(call) for call in module.code.body.calls)


def _scripts_above(module: Module) -> list[Module]:
    """A part that no script imports is loaded by name, or swapped in, by those in the nearest folder above it."""
    program = current().program
    guarded = set(program.files_mentioning("__main__"))
    paths = [path for path in program.files_mentioning("torch") if not is_test_file(path)]
    paths.sort(key=lambda path: path not in guarded)
    for folder in map(str, PurePath(module.path).parents[0 if _is_variant(module) else 1 :]):
        beside = first(Budget.FILES, (path for path in paths if os.path.dirname(path) == folder))
        if scripts := list(filter(_is_script, filter(None, map(program.module, beside)))):
            return scripts
    return []


def _is_variant(module: Module) -> bool:
    """A file beside it defines the same Module, so a script there takes one or the other."""
    names, program, folder = _models_in(module), current().program, os.path.dirname(module.path)
    paths = (path for name in sorted(names) for path in program.files_mentioning(name))
    beside = first(Budget.FILES, (path for path in paths if path != module.path and os.path.dirname(path) == folder))
    return any(names & _models_in(each) for each in filter(None, map(program.module, beside)))


def _models_in(module: Module) -> set[str]:
    return {root.owner.name for root in module.mentioning("forward") if root.owner}


def _signs_of_program(entry: Module) -> _Sign:
    found = _Sign.NONE
    for module in programs.files_run_by(entry):
        signs = _signs_in(module)
        found |= signs
        found |= _Sign.STARTS_ON_CUDA if module is entry and _starts_on_cuda(module) else _Sign.NONE
    return found


@remembered(on_cycle=_Sign.NONE)
def _signs_in(module: Module) -> _Sign:
    found = _Sign.NONE
    for value in (value for function in _speaking_of_cuda(module) for value in function.body.values):
        if _names_other_gpu(value):
            found |= _Sign.NAMES_OTHER_GPU
        if callee_name(value) == "torch.cuda.set_device":
            found |= _Sign.SETS_GPU
        elif _falls_back(value):
            found |= _Sign.FALLS_BACK
        elif _needs_cuda(value):
            found |= _Sign.NEEDS_CUDA | (_Sign.STARTS_ON_CUDA if _builds_module(value.function) else _Sign.NONE)
    return found


def _speaking_of_cuda(module: Module) -> Iterator[Function]:
    return (inner for root in module.mentioning("cuda") for inner in root.with_nested())


def _starts_on_cuda(entry: Module) -> bool:
    starts = (each for each in _speaking_of_cuda(entry) if each.is_module_level or each.name == "main")
    return any(_needs_cuda(call) for function in starts for call in function.body.calls)


def _builds_module(function: Function) -> bool:
    """It is a Module's constructor, or a method that this calls."""
    cls = roles.module_class(function)
    methods = {each.name: each for each in cls.methods} if cls else {}
    found = [methods["__init__"]] if "__init__" in methods else []
    for builder in found:
        own = (call for call in builder.body.calls if call.receiver and objects.is_self(call.receiver))
        called = dict.fromkeys(methods[call.name] for call in own if call.name in methods and not _is_conditional(call))
        found += [each for each in called if each not in found]
    return function in found


def _falls_back(value: Value) -> bool:
    return callee_name(value) == "torch.cuda.is_available" and not isinstance(value.statement.node, cst.Assert)


def _needs_cuda(value: Value) -> bool:
    if not isinstance(value, Call):
        return False
    is_named = names_cuda(value) or _is_cuda(value.keywords.get("device")) or callee_name(value) in table.START_CUDA
    if not is_named or _is_conditional(value) or conditions.may_be_caught(value):
        return False
    return not roles.module_class(value.function) or _builds_module(value.function)


def _is_conditional(value: Value) -> bool:
    tests = (each.test for each in value.blocks() if isinstance(each, Branch))
    return any(all(getattr(part, "name", "") != "__name__" for part in test.walk()) for test in tests)


def _is_cuda(value: Value | None) -> bool:
    return isinstance(value, Const) and _FIRST_GPU.fullmatch(str(value.value)) is not None


def _names_other_gpu(value: Value) -> bool:
    if isinstance(value, Call):
        is_device = callee_name(value) == "torch.device" and _is_cuda(value.argument(0))
        is_move = value.name == "cuda" and targets.is_move(value) and not objects.is_own_method(value.func)
        index = value.argument(1, "index") if is_device else value.argument(0, "device") if is_move else None
        is_followed = any(getattr(each, "name", "") in table.DEVICE_MEMBERS for each in index.walk()) if index else True
        return not (is_followed or (isinstance(index, Const) and not index.value))
    if isinstance(value.node, cst.FormattedString):
        start = next(iter(value.node.parts), None)
        return isinstance(start, cst.FormattedStringText) and start.value == "cuda:"
    return isinstance(value, Const) and str(value.value).startswith("cuda:") and not _is_cuda(value)


def names_cuda(call: Call) -> bool:
    if call.name == "cuda":
        return targets.is_move(call) and all(isinstance(each, Const) for each in call.arguments)
    if call.name == "type" and call.args:
        return qualified_name(call.args[0]).startswith("torch.cuda.")
    if call.name.endswith("Tensor"):
        return callee_name(call).startswith("torch.cuda.") and "device" not in call.keywords
    return literal_device(call) is not None


def literal_device(call: Call) -> Value | None:
    """The argument that is `"cuda"`, `"cuda:0"` or a `torch.device` of one, also by a local name."""
    is_placing = call.name == "to" or ("device" in call.keywords and kinds.operation(call) is not None)
    argument = call.argument(0 if call.name == "to" else None, "device") if is_placing else None
    made = (*argument.definitions, *argument.carried) if isinstance(argument, Name) else ()
    given = made[0].value if len(made) == 1 and made[0] else argument
    text = given.argument(0) if isinstance(given, Call) and _is_plain_device(given) else given
    return argument if isinstance(text, Const) and str(text.value).partition(":")[0] == "cuda" else None


def _is_plain_device(call: Call) -> bool:
    return callee_name(call) == "torch.device" and len(call.arguments) == 1
