from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.devices import device_of
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Handler, Item, Op, Value
from torchwise.flow.resolve import callers, kinds, roles, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind

_FETCHES = frozenset({"item", "cpu", "numpy"})
#: These take sizes or lengths, which have to be on the host.
_TAKE_SIZES = frozenset(
    {"pack_padded_sequence", "range", "arange", "view", "reshape", "expand", "repeat", "split", "narrow", "topk", "pad"}
    | {"zeros", "ones", "empty", "full", "eye", "rand", "randn", "randperm", "new_zeros", "new_ones", "new_full"}
    | {"new_empty", "one_hot", "interpolate", "tensor_split", "chunk", "linspace", "roll"}
)
_KEEP_THE_NUMBER = frozenset({"int", "float", "max", "min", "list", "tuple", "round", "sum", "math.ceil"})


@rule(Severity.HINT, on=_FETCHES, yields_to=["graph-broken", "numpy-on-grad", "numpy-on-cuda"])
def sync_in_forward(call: Call) -> Iterator[Finding]:
    """Every forward pass of a Module fetches a tensor to the CPU.

    ## Why it matters
    `.item()`, `.cpu()` and `.numpy()` wait until the GPU has finished all its work. The GPU then stands idle until the
    CPU has queued more. Most arithmetic works just as well on a tensor with no dimensions.

    ## Example
    ```python
    class Scale(nn.Module):
        def forward(self, x):
            return x / x.detach().abs().max().item()
    ```

    ## Instead
    ```python
    class Scale(nn.Module):
        def forward(self, x):
            return x / x.detach().abs().max()
    ```

    ## When to ignore
    When the value is needed on the CPU, as for an algorithm that only SciPy has. Sizes, packed lengths and fetches
    under a condition are not reported.
    """
    fetches = (each for each in call.statement.values if isinstance(each, Call) and each.name in _FETCHES)
    if next(filter(_waits, fetches), None) is call:
        yield Finding(call, f"{quote(call)} makes every forward pass wait for the GPU")


def _waits(call: Call) -> bool:
    tensor = call.receiver
    if tensor is None or call.arguments or _is_conditional(call) or _is_fetched(tensor):
        return False
    if not roles.is_on_forward_path(call.function) or not _runs_every_pass(call.function, set()):
        return False
    return _is_tensor(tensor) and not device_of(tensor).is_cpu and not _is_needed_on_host(call)


def _is_conditional(value: Value) -> bool:
    """An `assert` before it is no condition."""
    guards = (guard for guard in value.guards() if not isinstance(guard.statement.node, cst.Assert))
    is_check = isinstance(value.statement.node, cst.Assert | cst.Raise)
    return is_check or any(guards) or any(isinstance(block, Handler) for block in value.blocks())


def _is_fetched(tensor: Value) -> bool:
    return any(isinstance(each, Call) and each.name in _FETCHES for each in tensor.walk())


def _runs_every_pass(function: Function, seen: set[Function]) -> bool:
    if function.name == "forward" and function.owner:
        return True
    seen.add(function)
    sites = [frame.call for frame in callers.callers(function).frames if frame.call]
    return any(
        not _is_conditional(site) and site.function not in seen and _runs_every_pass(site.function, seen)
        for site in sites
    )


def _is_tensor(tensor: Value) -> bool:
    """NumPy has `.item()` too, and a Module has `.cpu()`. What `forward` computes from its inputs is neither."""
    if kinds.is_tensor(tensor):
        return True
    return kinds.kind(tensor) is Kind.UNKNOWN and device_of(tensor).is_elsewhere


def _is_needed_on_host(call: Call) -> bool:
    return any(map(_takes_size, uses.follow(call, _same_number).uses))


def _same_number(use: Use) -> Iterator[Ref]:
    consumer = use.consumer
    if (isinstance(consumer, Op) and not kinds.is_tensor(use.ref.at(consumer))) or (
        isinstance(consumer, Item) and consumer.base is use.ref.value
    ):
        yield use.ref.at(consumer)
    elif (
        (call := use.method_call) and call.name in ("numpy", "tolist", "item", "long", "int", "to", "max", "detach")
    ) or ((call := use.passed_to) and callee_name(call) in _KEEP_THE_NUMBER):
        yield use.ref.at(call)


def _takes_size(use: Use) -> bool:
    consumer = use.consumer
    if isinstance(consumer.node, cst.Slice):
        return True
    return use.passed_to is not None and use.passed_to.name in _TAKE_SIZES
