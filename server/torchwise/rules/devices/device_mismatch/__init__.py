from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.devices import make_on, spell_device, spell_named
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.devices import Device, clashes, targets
from torchwise.flow.devices.clashes import Clash
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Element, Item, Op, Value
from torchwise.flow.resolve import kinds
from torchwise.rules.devices.device_mismatch import mismatches
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.devices import MAKER_WORDS


@rule(
    Severity.ERROR,
    needs={"to", "cuda", "cpu", "device", *mismatches.DRIVER_WORDS, *MAKER_WORDS},
    fixes=["move-tensor", "move-module"],
    yields_to=[
        "discarded-result",
        "tensor-without-device",
        "unregistered-tensor",
        "module-move-alias",
        "context-used-as-device",
    ],
)
def device_mismatch(value: Call | Op | Item) -> Iterator[Finding]:
    """A Module and its input, or two operands, are on different devices.

    ## Why it matters
    torch does not move data for you, so the operation raises. Where the device is chosen by
    `torch.cuda.is_available()`, the program passes on a laptop and fails on the machine with the GPU.

    It is an error where both devices are proven for one run. It is a warning where one step is presumed: the device
    comes from a setting, or the Module's code or the function's callers cannot be seen.

    ## Example
    ```python
    model = nn.Linear(4, 2).to("cuda")
    x = torch.from_numpy(features)
    prediction = model(x)
    ```

    ## Instead
    ```python
    model = nn.Linear(4, 2).to("cuda")
    x = torch.from_numpy(features).to("cuda")
    prediction = model(x)
    ```

    ## Fix
    Moves the one that was left behind. It is unsafe because other code may need that on the CPU.

    ## When to ignore
    When something that torchwise cannot see moves the data, such as a hook.
    """
    function = value.function
    if not mismatches.is_worth_searching(function) or (clash := mismatches.mismatch(value)) is None:
        return
    if mismatches.is_repeated(value, clash):
        return
    moved = clash.elsewhere[0]
    yield Finding(
        value,
        f"{quote(clash.behind)} is on {_name(clash.cpu)}, but {quote(clash.other)} is on {_name(moved)}",
        [
            Related(clash.cpu.origin, f"{quote(clash.behind)} comes from here"),
            Related(moved.origin, f"this puts {quote(clash.other)} on {_name(moved)}"),
            Related(clash.meeting.at, "they meet here"),
        ],
        [_move(value, clash)],
        certainty=mismatches.certainty(clash),
        witnesses=[clash.behind, clash.other],
    )


def _name(device: Device) -> str:
    if device.is_cpu or device.subject is None:
        return "the CPU"
    is_spelled = device.subject != device.origin
    if is_spelled:
        return quote(device.subject)
    index = targets.gpu_index(device.subject)
    return "the GPU" if index is None else f"GPU {index}"


def _move(at: Value, clash: Clash) -> Fix | None:
    origin = clash.cpu.origin
    if origin is None or not clash.cpu.is_default:
        return None
    maker, behind = origin.value, clash.behind.value
    if kinds.is_module(origin):
        device = (
            _spell(clash, maker) if isinstance(maker, Call) and maker.function.module is at.function.module else None
        )
        return _append("move-module", maker, device) or _move_at_use(at, clash)
    if isinstance(maker, Call) and clashes.is_default_made(clash.cpu):
        device = _spell(clash, maker) if maker.function is at.function else None
        if device:
            return unsafe("move-tensor", f"Make it on `{device}`", make_on(maker, device))
        if "requires_grad" in maker.keywords:
            return None
    is_written_to = isinstance(at, Op) and at.in_place and behind is at.operands[0]
    is_written_to |= isinstance(at, Call) and at.name.endswith("_") and behind is at.receiver
    if is_written_to or isinstance(behind, Element) or behind.function is not at.function:
        return None
    return _append("move-tensor", behind, _spell(clash, behind))


def _move_at_use(at: Value, clash: Clash) -> Fix | None:
    """A Module moves in place, so moving it where it is called also serves every later call."""
    module = clash.behind.value
    is_called_here = module.statement is at.statement and kinds.is_module(clash.behind) and not at.loops()
    return _append("move-module", module, _spell(clash, module)) if is_called_here else None


def _spell(clash: Clash, where: Value) -> str | None:
    moved = clash.elsewhere[0]
    if moved.subject == moved.origin and moved.subject and _is_plain_cuda(moved.subject):
        return '"cuda"'
    return spell_named(moved, where) or spell_device(clash.other, clash.elsewhere, where)


def _is_plain_cuda(move: Ref) -> bool:
    call = move.value
    return isinstance(call, Call) and call.name == "cuda" and not call.args and not call.guards()


def _append(kind: str, value: Value, device: str | None) -> Fix | None:
    return (
        unsafe(kind, f"Move {quote(value)} to `{device}`", expressions.append(value, f".to({device})"))
        if device
        else None
    )
