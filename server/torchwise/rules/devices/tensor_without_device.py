from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.devices import make_on, spell_device
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.devices import Where, clashes, device_tests, exposure, placement, programs
from torchwise.flow.devices.device import off_cpu
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Binding, Call, Collection, Name, Op, Return, Store, Value
from torchwise.flow.resolve import constants, containers, kinds, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.devices import CONVERTERS, CPU_CONSTRUCTORS, FACTORIES, MAKER_WORDS, TYPE_TESTS


@rule(Severity.WARNING, on=MAKER_WORDS, fixes=["device"], yields_to=["discarded-result"])
def tensor_without_device(call: Call) -> Iterator[Finding]:
    """A new tensor is made on the CPU, and meets one that follows an argument or a parameter.

    ## Why it matters
    `torch.zeros`, `torch.arange` and the other factories use the CPU unless they are given a device. The code works
    until the model is moved to a GPU, and then raises "Expected all tensors to be on the same device".
    A placeholder in a returned list, whose other entries follow an argument, fails the callers in the same way.

    ## Example
    ```python
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(x.size(1))
    ```

    ## Instead
    ```python
    class Positions(nn.Module):
        def forward(self, x):
            return x + torch.arange(x.size(1), device=x.device)
    ```

    ## Fix
    Adds `device=`, or `.to(..)` after a constructor that takes no device. It is unsafe because a GPU draws other
    random numbers, and because other uses of the tensor may need it on the CPU.

    ## When to ignore
    When the other tensor is always on the CPU.
    """
    name, function = callee_name(call), call.function
    if not (name in FACTORIES or name in CPU_CONSTRUCTORS) or function.is_module_level:
        return
    if "device" in call.keywords or "generator" in call.keywords:
        return
    if clashes.is_moved_at_once(call) or roles.is_test(function) or exposure.is_data_code(function):
        return
    if _converts_other_input(call) or (roles.module_class(function) and exposure.exports(function)):
        return
    if entry := _entry_beside_placeholder(call):
        yield Finding(
            call,
            f"{quote(call)} is made on the CPU, and is returned beside {quote(entry)}, which need not be there",
            [Related(entry, "only some entries are replaced")],
        )
        return
    for clash in clashes.clashes_of_made(call):
        if clashes.blame(clash) is clashes.Cause.FACTORY and (reached := exposure.exposed_in(clash)):
            moved = reached.origin if reached.where is Where.NAMED else None
            yield Finding(
                call,
                f"{quote(call)} is made on the CPU, so it fails against {quote(clash.other)} once that is on a GPU",
                [
                    Related(clash.meeting.at, "they meet here"),
                    Related(moved, "this chooses a device for the other", is_witness=False),
                ],
                [_give_device(call, clash)],
                witnesses=[clash.other],
            )
            return


def _converts_other_input(call: Call) -> bool:
    """`if not torch.is_tensor(x): x = torch.tensor(x)` is a courtesy to callers who work on the CPU."""
    holder = call.statement.values[-1]
    if not (isinstance(holder, Binding) and device_tests.is_under_type_test(call)):
        return False
    tests = (each for test, _ in constants.conditions(call) for each in test.walk() if isinstance(each, Call))
    subjects = [call.argument(0)]
    if callee_name(call) in CONVERTERS:
        subjects += (each.argument(0) for each in tests if each.name in TYPE_TESTS)
    return any(isinstance(each, Name) and each.name == holder.name for each in subjects)


def _entry_beside_placeholder(call: Call) -> Value | None:
    """In `found = [call] * n`, which is returned: an entry that only some turns replace, with one off the CPU."""
    listed = call.parent
    whole = listed.parent if listed and isinstance(listed.parent, Op) else listed
    holder = whole.parent if whole else None
    if not (isinstance(listed, Collection) and listed.form == "list" and whole and isinstance(holder, Binding)):
        return None
    if not any(isinstance(read.parent, Return) for read in holder.reads) or programs.default_may_differ(Ref(call)):
        return None
    stores = [each.where for each in containers.entries(Ref(whole)) if isinstance(each.where, Store)]
    if len(stores) != 1 or not (loops := stores[0].loops()) or set(stores[0].guards()) <= set(loops[0].guards()):
        return None
    entry = stores[0].value
    is_aware = call.function.mentions("device") and not call.function.mentions("cpu")
    return entry if is_aware and kinds.is_tensor(entry) and off_cpu(placement.devices(entry)) else None


def _give_device(call: Call, clash: clashes.Clash) -> Fix | None:
    device = spell_device(clash.other, clash.elsewhere, call)
    return unsafe("device", f"Make it on `{device}`", make_on(call, device)) if device else None
