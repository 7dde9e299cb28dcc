from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.fixes.imports import spell
from torchwise.flow.control import paths
from torchwise.flow.devices import Where, placement, targets
from torchwise.flow.devices.device import Devices, all_cpu, off_cpu
from torchwise.flow.devices.resolution import resolved
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Binding, Call, Definition, Read, Value
from torchwise.flow.resolve import calls, kinds, objects, sources
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.names import RETURN_THEIR_MODULE


@rule(Severity.WARNING, on={"to", "cpu", "cuda"}, fixes=["deepcopy"])
def module_move_alias(move: Call) -> Iterator[Finding]:
    """A moved Module is given a new name, and the old name is then used as if it had stayed.

    ## Why it matters
    Unlike a tensor, a Module moves in place and returns itself. After `cpu_model = model.cpu()` both names mean one
    Module, and it is on the CPU.

    ## Example
    ```python
    model = nn.Linear(4, 2).cuda()
    cpu_model = model.cpu()
    prediction = model(torch.ones(4, device="cuda"))
    ```

    ## Instead
    ```python
    model = nn.Linear(4, 2).cuda()
    cpu_model = copy.deepcopy(model).cpu()
    prediction = model(torch.ones(4, device="cuda"))
    ```

    ## Fix
    Moves a copy. It is unsafe because the copy takes memory, and no longer follows the training of the original.

    ## When to ignore
    When code that torchwise cannot see moves the Module back.
    """
    module, alias = move.receiver, _assignment_of(move)
    if not isinstance(module, Read) or (alias.path in (module.path, None, "_") if alias else not _is_lent(move)):
        return
    if isinstance(alias, Binding) and not (alias.reads or alias.function.is_module_level):
        return
    if not kinds.is_module(module) or not (moved := targets.destination(move)):
        return
    if _follows_other_alias(move, module):
        return
    for use in paths.look_ahead(move, lambda step: _touches(step, module)).hits:
        if _expects_old_device(use, moved, module, alias):
            copy = spell("copy.deepcopy", move)
            yield Finding(
                move,
                f"{quote(move)} moves {quote(module)} itself, so {quote(alias) if alias else 'the result'} is no copy",
                [Related(use, f"{quote(module)} is used here as if it had stayed")],
                [unsafe("deepcopy", "Move a copy", copy.changes, expressions.wrap_in_call(module, copy.text))],
            )
            return


def _is_lent(move: Call) -> bool:
    """`torch.save(model.cpu(), path)`, or the same with `.state_dict()`."""
    use = move.parent
    is_taken = use.name == "state_dict" if isinstance(use, Attr) else isinstance(use, Call) and use.func is not move
    return move.name == "cpu" and is_taken


def _assignment_of(call: Value) -> Definition | None:
    while isinstance(call.parent, Attr) and call.parent.name in RETURN_THEIR_MODULE and call.parent.parent:
        call = call.parent.parent
    return call.parent if isinstance(call.parent, Definition) and call.parent.value is call else None


def _follows_other_alias(move: Call, module: Read) -> bool:
    """Of `a = model.cpu()` and `b = model.cuda()`, the first is reported."""
    earlier = (call for call in move.function.body.calls if call.order < move.order and targets.is_move(call))
    aliases = (_assignment_of(call) for call in earlier if getattr(call.receiver, "path", None) == module.path)
    return any(
        each and each.path != module.path and any(read.order > move.order for read in each.reads) for each in aliases
    )


def _touches(step: Ref, module: Read) -> bool:
    """It moves the Module again, or calls it by another name than the new one."""
    call = step.value
    if not isinstance(call, Call) or call.receiver is module:
        return False
    if call.receiver and targets.is_move(call):
        return objects.may_be_same(step.at(call.receiver), module) and not _is_chained(call, module)
    called = step.at(call.func)
    return bool(call.arguments) and objects.may_be_same(called, module) and not _comes_through(called, module)


def _is_chained(call: Call, module: Read) -> bool:
    return any(each is module for each in call.walk())


def _comes_through(called: Ref, module: Read) -> bool:
    return any(isinstance(each.value, Call) and _is_chained(each.value, module) for each in sources.sources(called))


def _expects_old_device(use: Ref, moved: Devices, module: Read, alias: Definition | None) -> bool:
    call = use.value
    assert isinstance(call, Call)
    if targets.is_move(call):
        if alias is None:
            return False
        # Two names for two devices, both in use: the second move takes the first name along.
        second, again = _assignment_of(call), targets.destination(use) or ()
        is_rival = second and second.function is alias.function and second.path not in (module.path, alias.path)
        is_read_later = any(read.order > call.order for read in alias.reads)
        return bool(
            is_rival
            and is_read_later
            and _differ(moved, again)
            and not _comes_through(use.at(call.receiver or call), module)
        )
    given = resolved(placement.devices(use.at(call.arguments[0])))
    return _differ(moved, given) and not _moves_its_input(use)


def _differ(first: Devices, second: Devices) -> bool:
    return any(
        all_cpu(ours) and any(each.where is Where.NAMED for each in off_cpu(theirs))
        for ours, theirs in ((first, second), (second, first))
    )


def _moves_its_input(use: Ref) -> bool:
    return any(targets.is_move(call) for frame in calls.callees(use) for call in frame.function.body.calls)
