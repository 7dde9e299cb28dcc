from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.devices import input_device, tensor_device
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions
from torchwise.flow.devices import Where, device_tests, placement, programs, resolution, targets
from torchwise.flow.devices.commitment import literal_device, names_cuda, runs_on_current_gpu
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Choice, Const, Op, Param, Read, Value, With
from torchwise.flow.resolve import activations, attributes, callers, classes, constants, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.names import TENSOR_MEMBERS
from torchwise.spec.pytorch.devices import COLLECTIVES, KERNEL_WORDS
from torchwise.spec.topics import Topic, suggests


@rule(Severity.WARNING, needs={"cuda"}, fixes=["follow"])
def hardcoded_cuda(call: Call) -> Iterator[Finding]:
    """A Module computes on `"cuda"`, whatever device it and its input are on.

    ## Why it matters
    The Module then fails on the CPU and on Apple's GPUs. `"cuda"` means the current GPU, so it also fails when the
    Module is on another one, as after `model.to("cuda:1")`.

    It is a hint under a flag or a test such as `x.is_cuda`, in a program that calls `torch.cuda.set_device`, in one
    that cannot run without CUDA anyway and names no other GPU, and where the Module itself is only ever moved by
    `.cuda()`. Such code runs wherever its author means it to, and fails only on a second GPU.

    ## Example
    ```python
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn(x.size(1)).cuda()
    ```

    ## Instead
    ```python
    class Noise(nn.Module):
        def forward(self, x):
            return x + torch.randn(x.size(1)).to(x.device)
    ```

    ## Fix
    Uses the device of an input. It is unsafe because a caller may rely on the Module to move its data.

    ## When to ignore
    When the Module needs CUDA anyway, or is split over several GPUs on purpose.
    """
    function = call.function
    if not names_cuda(call) or (cls := roles.module_class(function)) is None or not _is_reported(call, cls):
        return
    alike = [each for each in function.body.calls if names_cuda(each) and _is_reported(each, cls)]
    if call is not min(alike, key=_is_optional):
        return
    index = _gpu_index(call)
    gpu = "the current GPU" if index is None else f"GPU {index}"
    is_harmless = _is_optional(call) or programs.chooses_current_gpu(function.module) or _always_runs_on_cuda(function)
    is_harmless = is_harmless or runs_on_current_gpu(function.module)
    place = "GPU" if _is_optional(call) else "device"
    yield Finding(
        call,
        f"{quote(call)} uses {gpu}, whatever {place} `{cls.name}` and its input are on",
        [Related(each, "this names CUDA too", is_witness=False) for each in alike if each is not call],
        [_follow_input(alike)],
        severity=Severity.HINT if is_harmless else None,
    )


def _always_runs_on_cuda(function: Function) -> bool:
    """Every instance that we see called is moved by a literal `.cuda()`, so the program runs nowhere else anyway."""
    frames = activations.activations(function) if function.owner else ()
    own = (resolution.resolved(placement.devices(Ref(function.body.params[0], frame))) for frame in frames)
    moves = [each.origin.value if each.origin else None for found in own for each in found]
    return bool(moves) and all(isinstance(each, Call) and names_cuda(each) and not each.guards() for each in moves)


def _is_reported(call: Call, cls: Class) -> bool:
    function = call.function
    if not (roles.is_on_forward_path(function) or _computes_on_inputs(function)) or roles.is_test(function):
        return False
    if call.receiver and (objects.is_self(call.receiver) or kinds.is_module(call.receiver)):
        return False
    if any(map(function.mentions, COLLECTIVES)) or _is_gpu_chosen(call):
        return False
    return not (_needs_cuda(cls) or _fetches_input(call))


def _is_gpu_chosen(call: Call) -> bool:
    contexts = (callee_name(block.context) for block in call.blocks() if isinstance(block, With))
    return any(name in ("torch.cuda.device", "torch.cuda.device_of") for name in contexts)


def _computes_on_inputs(function: Function) -> bool:
    is_setup = function.name.startswith("__") or function.owner is None or suggests(function.name, Topic.LOADING)
    return not is_setup and any(
        kinds.is_tensor(each.parent) for each in function.body.params if each.parent and not each.is_receiver
    )


@fact(on_cycle=False, in_any_run=True)
def _is_optional(ref: Ref) -> bool:
    """It runs only under a test of the device or of a setting, here or in every method that calls it."""
    value = ref.value
    if conditions.is_failure_expected(ref) or any(
        device_tests.reads_device(test) for test, _ in conditions.known_at(ref)
    ):
        return True
    lines = {each.line for each in value.statement.siblings} - {value.statement.line}
    is_for_cuda = lines <= {each.statement.line for each in value.function.body.calls if names_cuda(each)}
    if any(
        _is_flag(test) or (is_for_cuda and _picks_option(test)) for each in value.guards() for test in _parts(each.test)
    ):
        return True
    sites = [frame.call for frame in callers.callers(value.function).frames if frame.call]
    return bool(sites) and all(each.function.owner is value.function.owner and _is_optional(each) for each in sites)


def _parts(test: Value) -> list[Value]:
    is_logical = isinstance(test, Choice) or (isinstance(test, Op) and test.operator == "not")
    return [part for each in test.children() for part in _parts(each)] if is_logical else [test]


def _is_flag(test: Value) -> bool:
    """The mode is none, and nor is a property of a tensor."""
    members = [each for each in test.walk() if isinstance(each, Attr)]
    is_property = any(each.name in TENSOR_MEMBERS and not objects.is_self(each.base) for each in members)
    return isinstance(test, Read) and not is_property and all(each.name != "training" for each in members)


def _picks_option(test: Value) -> bool:
    flag, option = test.operands if isinstance(test, Op) and len(test.operands) == 2 else (test, None)
    return isinstance(option, Const) and option.value is not None and _is_flag(flag)


def _fetches_input(call: Call) -> bool:
    """A method other than `forward` that moves its own argument is an entry point, like a script."""
    if roles.is_on_forward_path(call.function) or call.receiver is None or callee_name(call):
        return False
    return any(each.where is Where.FOLLOWS for each in placement.devices(call.receiver))


def _needs_cuda(cls: Class) -> bool:
    """It runs CUDA kernels, or places or spreads its own layers."""
    if any(map(cls.module.mentioning, KERNEL_WORDS)):
        return True
    if any(attributes.methods_mentioning([cls], "DataParallel")):
        return True
    for method in attributes.methods_mentioning(classes.lineage(cls), "cuda"):
        for call in method.body.calls:
            if names_cuda(call) and (_gpu_index(call) or (call.receiver and _is_layer(call.receiver))):
                return True
    return False


def _is_layer(value: Value) -> bool:
    return objects.is_self(value) or kinds.is_module(value)


def _gpu_index(call: Call) -> int | None:
    return next((targets.gpu_index(each.subject) for each in placement.devices(call) if each.subject), None)


def _follow_input(calls: list[Call]) -> Fix | None:
    changes = []
    for call in calls:
        tested = (
            test.base for test, _ in constants.conditions(call) if isinstance(test, Attr) and test.name == "is_cuda"
        )
        device = tensor_device((each for each in tested if isinstance(each, Read)), call) or input_device(call)
        if device is None or any(map(_moves_argument, calls)):
            return None
        if literal := literal_device(call):
            changes.append(expressions.replace(literal, device))
        elif call.name == "cuda" and not call.arguments:
            changes += [expressions.rename(call, "to"), expressions.add_argument(call, device)]
        else:
            return None
    return unsafe("follow", "Use the input's device", *changes)


def _moves_argument(call: Call) -> bool:
    """For `x = x.cuda()` at the top of `forward`, the callers have to move the input instead."""
    receiver = call.receiver
    return isinstance(receiver, Read) and any(each and isinstance(each.value, Param) for each in receiver.definitions)
