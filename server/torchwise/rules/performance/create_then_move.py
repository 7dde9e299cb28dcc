from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions, statements
from torchwise.fixes.fix import Changes, Fix, safe, unsafe
from torchwise.flow.autograd.grad_mode import Mode, grad_mode
from torchwise.flow.devices import targets
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.values import Attr, Binding, Call, Const, Definition, Value
from torchwise.flow.resolve import constants, kinds, roles
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors import effects, purity
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.kinds import Kind

_EXACT = frozenset({"zeros", "ones", "empty", "full", "eye", "arange", "tril_indices", "triu_indices"})
_RANDOM = frozenset({"rand", "randn", "randint", "randperm"})
#: Another device may round these differently.
_ROUNDED = frozenset({"linspace", "logspace", "hann_window", "hamming_window", "blackman_window", "bartlett_window"})
_FACTORIES = _EXACT | _RANDOM | _ROUNDED
#: These casts and views may stand between the factory and the move.
_CASTS = frozenset({"float", "long", "int", "bool", "byte", "half"})
_VIEWS = frozenset({"unsqueeze", "view", "reshape"})
_WIDE_DTYPES = frozenset({"torch.long", "torch.int64", "torch.int", "torch.int32", "torch.float", "torch.float32"})
_DEVICE_KINDS = frozenset({Kind.DEVICE, Kind.STRING, Kind.NUMBER})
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
    It is safe where the argument is known to be a device, and every device computes the same values, as for `zeros`,
    `ones` and a range of whole numbers. It is unsafe for a random factory: each device has its own generator, so this
    draw and all later ones change. There is none with `requires_grad=True`, because the result would become a leaf,
    which cannot be changed in place.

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
        certainty=proven_if(move.name == "cuda" or (device and _is_certain_device(device))),
    )


def _following_move(factory: Call) -> Call | None:
    """The `.to()` or `.cuda()` that is the tensor's only use: in the same chain, or alone in the next statement."""
    value: Value = factory
    while isinstance(method := value.parent, Attr) and isinstance(call := method.parent, Call) and call.func is method:
        if call.name not in _CASTS | _VIEWS:
            return call if call.name in ("to", "cuda") else None
        value = call
    binding = value.parent
    if not isinstance(binding, Binding) or len(binding.reads) != 1 or not _is_whole_statement(binding):
        return None
    method = binding.reads[0].parent
    move = method.parent if isinstance(method, Attr) and method.name in ("to", "cuda") else None
    if not (isinstance(move, Call) and isinstance(move.parent, Binding) and move.parent.name == binding.name):
        return None
    between = factory.function.body.values[binding.order + 1 : move.statement.values[0].order]
    is_next = move.statement.siblings is factory.statement.siblings and all(isinstance(each, Const) for each in between)
    return move if is_next else None


def _is_whole_statement(binding: Value | None) -> bool:
    """Its statement assigns nothing else."""
    if binding is None or not isinstance(binding.statement.node, cst.Assign | cst.AnnAssign):
        return False
    node = binding.statement.node
    assigned = [each.target for each in node.targets] if isinstance(node, cst.Assign) else [node.target]
    return assigned == [binding.node]


def _is_device(argument: Value | None) -> bool:
    """`.to()` also takes a dtype or a tensor."""
    if argument is None or _is_certain_device(argument):
        return argument is not None
    return kinds.kinds(argument).isdisjoint({Kind.DTYPE, Kind.TENSOR}) and targets.is_device_expression(argument)


def _is_certain_device(argument: Value) -> bool:
    call = argument.parent
    if isinstance(call, Call) and call.keywords.get("device") is argument:
        return True
    known = kinds.kinds(argument) - {Kind.NONE}
    return bool(known) and known <= _DEVICE_KINDS


def _is_cpu(device: Value | None) -> bool:
    if isinstance(device, Call) and callee_name(device) == "torch.device":
        device = device.argument(0)
    literal = constants.constant(device) if device else None
    return literal is not None and literal.value == "cpu"


def _fold(factory: Call, name: str, move: Call, device: Value | None) -> Fix | None:
    # The device is evaluated before all of this, instead of after it.
    passed = factory.function.body.values[factory.order + 1 : move.order]
    chain = [each for each in passed if isinstance(each, Call) and factory in each.func.walk()]
    is_apart = move.statement is not factory.statement
    passed = [each for each in passed if each.statement is move.statement or not isinstance(each, Binding)]
    is_inert = effects.only_reads(passed)
    if _may_require_grad(factory) or any(isinstance(each, Definition) for each in passed):
        return None
    is_spare = isinstance(move.statement.node, cst.Assign) and _is_whole_statement(move.parent)
    if is_apart and (not is_inert or not is_spare or purity.is_tried(move)):
        return None
    # `.cuda(None)` is the current GPU, but `device=None` is the CPU.
    gpu_kinds = kinds.kinds(device) if device and move.name == "cuda" else _DEVICE_KINDS
    # The result stays a view, where the copy was none.
    is_view = any(each.name in _VIEWS for each in chain)
    if Kind.NONE in gpu_kinds or (is_view and factory.function.module.mentioning("detach_")):
        return None
    converts = any(each.name in _CASTS for each in chain) or bool(_conversions(move, device))
    is_same = is_inert and gpu_kinds <= _DEVICE_KINDS and _is_exact(factory, name, converts=converts)
    text = device.text if device else '"cuda"'
    return (safe if is_same and not (is_view and grad_mode(factory).mode is not Mode.ON) else unsafe)(
        "fold",
        "Create it on the device",
        None if expressions.comments_in(text) else expressions.add_argument(factory, f"device={text}"),
        _without_device(factory, move, device),
    )


def _is_exact(factory: Call, name: str, *, converts: bool) -> bool:
    """Devices round fractions and cast numbers out of range differently, and some lack a dtype."""
    dtype = factory.keywords.get("dtype")
    is_common = dtype is None or qualified_name(dtype) in _WIDE_DTYPES
    if name != "arange":
        return name in _EXACT and not (converts and (name == "full" or not is_common))
    start = factory.argument(0 if len(factory.args) > 1 or "end" in factory.keywords else None, "start")
    terms = [constants.constant(each) for each in (start, factory.argument(2, "step")) if each]
    return is_common and not factory.has_unpacking and all(each and isinstance(each.value, int) for each in terms)


def _may_require_grad(factory: Call) -> bool:
    wanted = factory.keywords.get("requires_grad")
    return wanted is not None and not (isinstance(wanted, Const) and not wanted.value)


def _conversions(move: Call, device: Value | None) -> list[Value]:
    return [each for each in move.arguments if each not in (device, move.keywords.get("non_blocking"))]


def _without_device(factory: Call, move: Call, device: Value | None) -> Changes:
    """Drops the move, or only its device if it also converts."""
    if _conversions(move, device):
        return expressions.remove_argument(move, device) if device and move.name == "to" else None
    if move.statement is not factory.statement:
        return statements.remove(move.statement)
    return expressions.keep_only(move, move.receiver) if move.receiver else None
