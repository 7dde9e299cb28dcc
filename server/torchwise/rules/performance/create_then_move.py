from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions, statements
from torchwise.fixes.fix import Changes, Fix, safe, unsafe
from torchwise.flow import constants, kinds, roles
from torchwise.flow.names import callee_name
from torchwise.flow.values import Attr, Binding, Call, Const, Name, Value
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind

_EXACT = frozenset({"zeros", "ones", "empty", "full", "eye", "arange", "tril_indices", "triu_indices"})
_RANDOM = frozenset({"rand", "randn", "randint", "randperm"})
#: Another device may round these differently.
_ROUNDED = frozenset({"linspace", "logspace", "hann_window", "hamming_window", "blackman_window", "bartlett_window"})
_FACTORIES = _EXACT | _RANDOM | _ROUNDED
#: These give the same values on any device, so they may stand between the factory and the move.
_NEUTRAL = frozenset({"float", "long", "int", "bool", "byte", "half", "unsqueeze", "view", "reshape"})
_PLACING_KEYWORDS = frozenset({"device", "generator", "out", "pin_memory", "**"})


@rule(Severity.HINT, on=_FACTORIES, needs={"to", "cuda"}, fixes=["fold"], yields_to=["non-leaf-parameter"])
def create_then_move(factory: Call) -> Iterator[Finding]:
    """A tensor is filled on the CPU and then copied to its device.

    ## Why it matters
    A factory can fill the tensor on the device itself. That saves an allocation on the CPU and a copy, for which the
    CPU has to wait. `torch.tensor(data)` is not reported, since its data has to be copied either way.

    ## Example
    ```python
    mask = torch.zeros(512, 512).to("cuda")
    ```

    ## Instead
    ```python
    mask = torch.zeros(512, 512, device="cuda")
    ```

    ## Fix
    It is unsafe for a random factory: each device has its own generator, so this draw and all later ones change. It is
    unsafe with `requires_grad=True` too, because the result becomes a leaf.

    ## When to ignore
    When a seed has to give the same numbers on every device.
    """
    name = callee_name(factory).removeprefix("torch.")
    if name not in _FACTORIES or not _PLACING_KEYWORDS.isdisjoint(factory.keywords):
        return
    move = _following_move(factory)
    if move is None or move.is_discarded or move.has_unpacking:
        return
    device = move.argument(0, "device")
    if (move.name == "to" and not _is_device(device)) or _is_cpu(device):
        return
    if roles.is_test(factory.function):
        return
    target = quote(device) if device and move.name == "to" else "the GPU"
    yield Finding(
        move,
        f"{quote(factory)} is filled on the CPU and then copied to {target}; `device=` makes it there",
        fixes=[_fold(factory, name, move, device)],
    )


def _following_move(factory: Call) -> Call | None:
    """The `.to()` or `.cuda()` that is the tensor's only use: in the same chain, or alone in the next statement."""
    value: Value = factory
    while isinstance(method := value.parent, Attr) and isinstance(call := method.parent, Call) and call.func is method:
        if call.name not in _NEUTRAL:
            return call if call.name in ("to", "cuda") else None
        value = call
    binding = value.parent
    if not isinstance(binding, Binding) or len(binding.reads) != 1:
        return None
    method = binding.reads[0].parent
    move = method.parent if isinstance(method, Attr) and method.name in ("to", "cuda") else None
    if not (isinstance(move, Call) and isinstance(move.parent, Binding) and move.parent.name == binding.name):
        return None
    between = factory.function.body.values[binding.order + 1 : move.statement.values[0].order]
    is_next = move.statement.siblings is factory.statement.siblings and all(isinstance(each, Const) for each in between)
    return move if is_next else None


def _is_device(argument: Value | None) -> bool:
    """`.to()` also takes a dtype or a tensor. Where the kind is unknown, the argument must be called a device."""
    if argument is None:
        return False
    if _is_certain_device(argument):
        return True
    is_open = kinds.kinds(argument).isdisjoint({Kind.DTYPE, Kind.TENSOR})
    return is_open and isinstance(argument, Name | Attr) and "device" in argument.name.lower()


def _is_certain_device(argument: Value) -> bool:
    call = argument.parent
    if isinstance(call, Call) and call.keywords.get("device") is argument:
        return True
    if isinstance(argument, Attr) and argument.name == "device":
        return True
    known = kinds.kinds(argument) - {Kind.UNKNOWN, Kind.NONE}
    return bool(known) and known <= {Kind.DEVICE, Kind.STRING, Kind.NUMBER}


def _is_cpu(device: Value | None) -> bool:
    if isinstance(device, Call) and callee_name(device) == "torch.device":
        device = device.argument(0)
    literal = constants.constant(device) if device else None
    return literal is not None and literal.value == "cpu"


def _fold(factory: Call, name: str, move: Call, device: Value | None) -> Fix | None:
    if device is None:
        is_same_device = True
    elif move.name == "cuda":  # `.cuda(None)` is the current GPU, but `device=None` is the CPU
        is_same_device = kinds.kinds(device) <= {Kind.DEVICE, Kind.NUMBER, Kind.STRING}
    else:
        is_same_device = _is_certain_device(device)
    has_fractions = name == "arange" and any(isinstance(getattr(each, "value", 0), float) for each in factory.args)
    is_exact = name in _EXACT and not has_fractions and not _may_require_grad(factory)
    text = device.text if device else '"cuda"'
    return (safe if is_exact and is_same_device else unsafe)(
        "fold",
        "Create it on the device",
        None if expressions.comments_in(text) else expressions.add_argument(factory, f"device={text}"),
        _without_device(factory, move, device),
    )


def _may_require_grad(factory: Call) -> bool:
    wanted = factory.keywords.get("requires_grad")
    return wanted is not None and not (isinstance(wanted, Const) and not wanted.value)


def _without_device(factory: Call, move: Call, device: Value | None) -> Changes:
    """Drops the move, or only its device if it also converts."""
    others = [each for each in move.arguments if each not in (device, move.keywords.get("non_blocking"))]
    if others:
        return expressions.remove_argument(move, device) if device and move.name == "to" else None
    if move.statement is not factory.statement:
        return statements.remove(move.statement)
    return expressions.keep_only(move, move.receiver) if move.receiver else None
