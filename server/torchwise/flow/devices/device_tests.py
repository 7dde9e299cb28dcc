"""Conditions and settings that choose between devices. Names count here, since they only ever silence a rule."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, current, remembered
from torchwise.flow.ir.source_files import Module, is_test_file
from torchwise.flow.ir.values import Attr, Call, Const, Name, Read, Value, With
from torchwise.flow.resolve import constants
from torchwise.flow.resolve.names import callee_name, qualified_name

_DEVICE_WORD = re.compile(
    r"cuda|gpu|cpu|device|accel|proxy|onnx|tracing|(?<![a-z])(?:mps|xla|tpu|dev)(?![a-z])", re.IGNORECASE
)
_TYPE_WORD = re.compile(r"isinstance|tensor|array|numpy|^torch$|^pt$|^np$", re.IGNORECASE)
_GPU_FLAG = re.compile(r"(?!no|not|disable)\w*(?:cuda|gpu)\w*$|is_available$", re.IGNORECASE)
_DEFAULT_SETTERS = ("set_default_device", "set_default_tensor_type")
_GPU_WORDS = ("cuda", "device", "mps", "gpu", "Trainer", "Accelerator", "Fabric", "DataParallel")
_MAX_SETTER_FILES = 6


def is_device_test(test: Value) -> bool:
    return any(_DEVICE_WORD.search(word) for word in _words(test))


def is_under_device_test(value: Value) -> bool:
    return any(is_device_test(guard.test) for guard in value.guards())


def is_under_type_test(value: Value) -> bool:
    """It stands in a branch for tensors, or in one for arrays."""
    return any(_TYPE_WORD.search(word) for guard in value.guards() for word in _words(guard.test))


def may_be_cpu_branch(value: Value) -> bool:
    """It stands under a test of the device, other than a plain `if use_cuda:`."""
    return any(
        is_device_test(test)
        and not (outcome and isinstance(test, Read | Call) and _GPU_FLAG.match(getattr(test, "name", "")))
        for test, outcome in constants.conditions(value)
    )


def default_may_differ(maker: Ref) -> bool:
    """`set_default_device` or `with torch.device(..)` may decide where a new tensor or layer goes."""
    for site in call_sites(maker):
        contexts = (block.context for block in site.blocks() if isinstance(block, With))
        if any(_sets_default(context) for context in contexts):
            return True
    return _project_sets_default(current().home)


def is_cpu_program(cls: Class) -> bool:
    """The class's file never speaks of a device, and it trains a model, or runs this one and is not imported."""
    module = cls.module
    if _spells(module, "to") or any(map(module.mentioning, _GPU_WORDS)):
        return False
    if _spells(module, "backward"):
        return True
    is_run = any(
        root.is_module_level or root.name == "main" for root in module.mentioning(cls.name) if _builds(root, cls)
    )
    naming = current().program.files_mentioning
    return is_run and set(naming(cls.name)) & set(naming(module.stem)) <= {module.path}


def may_use_gpu(function: Function) -> bool:
    """A cheap test: its file speaks of a device."""
    module = function.module
    return bool(module.mentioning("cuda") or module.mentioning("device")) or _spells(module, "to")


def call_sites(ref: Ref) -> Iterator[Value]:
    """The value, then the calls that led to it."""
    yield ref.value
    frame = ref.frame
    while frame and frame.call:
        yield frame.call
        frame = frame.caller


def _words(test: Value) -> Iterator[str]:
    for value in test.walk():
        if isinstance(value, Name | Attr):
            yield value.name
        elif isinstance(value, Const) and isinstance(value.value, str):
            yield value.value


def _sets_default(context: Value) -> bool:
    if isinstance(context, Call):
        return callee_name(context) == "torch.device" or context.name in ("init_module", "init_tensor")
    return is_device_test(context)


@remembered(on_cycle=False)
def _project_sets_default(home: Module) -> bool:
    program = current().program
    for word in _DEFAULT_SETTERS:
        paths = [path for path in program.files_mentioning(word) if not is_test_file(path)]
        for module in (home, *filter(None, map(program.module, paths[:_MAX_SETTER_FILES]))):
            functions = (inner for root in module.mentioning(word) for inner in root.with_nested())
            if any(call.name == word and not _asks_for_cpu(call) for each in functions for call in each.body.calls):
                return True
    return False


def _asks_for_cpu(call: Call) -> bool:
    argument = next(iter(call.arguments), None)
    name = argument.value if isinstance(argument, Const) else qualified_name(argument) if argument else None
    return isinstance(name, str) and (name == "cpu" or (name.startswith("torch.") and "cuda" not in name))


def _spells(module: Module, method: str) -> bool:
    """Unlike a mention, this is not satisfied by prose."""
    roots = module.mentioning(method)
    return any(root.mentions(method) and f".{method}(" in unit.text for root in roots for unit in root.units)


def _builds(function: Function, cls: Class) -> bool:
    return any(call.name == cls.name for call in function.body.calls)
