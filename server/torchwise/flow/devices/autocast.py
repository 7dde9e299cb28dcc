"""Whether a point of the program runs under CUDA autocast."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.flow.ir.inquiry import Ref, fact
from torchwise.flow.ir.values import Attr, Call, Const, With
from torchwise.flow.resolve import activations, constants, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.pytorch.library_results import PROGRESS_BARS

_GENERAL = frozenset({"torch.autocast", "torch.amp.autocast"})
_CUDA = "torch.cuda.amp.autocast"
_HARMLESS_CONTEXTS = ("torch.", "contextlib.nullcontext", "open", *PROGRESS_BARS)


class Autocast(NamedTuple):
    #: The call that turns it on.
    origin: Ref
    #: No setting can turn it off.
    is_certain: bool


@fact(on_cycle=None)
def cuda_autocast(ref: Ref) -> Autocast | None:
    """The autocast that the value runs under, here or for some caller. None where it is off or unknown."""
    value, frame = ref.value, ref.frame
    contexts = [block.context for block in value.blocks() if isinstance(block, With)]
    for context in (*contexts, *value.function.body.decorators):
        options = [each for each in sources.local_sources(ref.at(context)) if callee_name(each) in (*_GENERAL, _CUDA)]
        if options:
            found = _switched_on(options[0])
            is_only = len(sources.local_sources(ref.at(context))) == 1
            return found and found._replace(is_certain=found.is_certain and is_only)
        name = callee_name(context)
        if name.endswith("custom_fwd") or (context in contexts and not name.startswith(_HARMLESS_CONTEXTS)):
            return None
    frames = [frame] if frame and frame.call else activations.activations(value.function)
    sites = (Ref(each.call, each.caller) for each in frames if each.call)
    return next((found for site in sites if not constants.is_dead(site) and (found := cuda_autocast(site))), None)


def _switched_on(ref: Ref) -> Autocast | None:
    call = ref.value
    assert isinstance(call, Call)
    is_general = callee_name(call) in _GENERAL
    enabled = call.argument(2 if is_general else 0, "enabled")
    verdict = constants.truth(ref.at(enabled)) if enabled else None if call.has_unpacking else True
    device = call.argument(0, "device_type")
    if verdict is False or (is_general and not (device and _may_be_cuda(ref.at(device)))):
        return None
    return Autocast(ref, is_certain=verdict is True)


def _may_be_cuda(device: Ref) -> bool:
    for source in sources.sources(device):
        value = source.value
        if isinstance(value, Const):
            if str(value.value).startswith("cuda"):
                return True
        elif isinstance(value, Attr) and value.name == "type":
            return _may_be_cuda(source.at(value.base))
        elif isinstance(value, Call) and callee_name(value) in ("torch.device", "str") and value.args:
            return _may_be_cuda(source.at(value.args[0]))
    return False
