from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import attributes, classes
from torchwise.flow.tensors.python_types import inference, members, proof, targets
from torchwise.rules.modules.broken_protocol import autograd_functions, datasets, special_methods
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.wording import described, origin_of
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.tables.signatures import Misfit


@rule(Severity.ERROR, fixes=["respell"])
def broken_protocol(subject: Class | Call) -> Iterator[Finding]:
    """A Module or a dataset lacks a method that torch calls, or gives samples that cannot be batched.

    ## Why it matters
    Python accepts a method called `foward` or `_init_`, and a `forward` that is indented into the constructor. The
    failure comes later and elsewhere: as NotImplementedError, as an optimizer with no parameters, or as a missing
    attribute. A `ModuleList` has no `forward` at all.

    A DataLoader needs `__getitem__` and, without a sampler, `__len__`. Its default collation stacks tensors, arrays and
    numbers, and raises on a PIL image, None or an object of your own, as when a dataset gets no `transform`.

    An autograd Function is run by `apply`, and its `backward` returns a gradient or None for each input. A Module's
    `eval()` calls its `train`, so a training loop cannot have that name.

    ## Example
    ```python
    class Net(nn.Module):
        def foward(self, x):
            return x.relu()
    ```

    ## Instead
    ```python
    class Net(nn.Module):
        def forward(self, x):
            return x.relu()
    ```

    ## Fix
    Respells the method. That is unsafe, since code that never ran then does.

    ## When to ignore
    When the method is attached from another package at run time.
    """
    if isinstance(subject, Class):
        yield from special_methods.misplaced(subject)
        yield from autograd_functions.too_few_gradients(subject)
        return
    found = (
        _without_forward(subject)
        or datasets.fault(subject)
        or _without_switch(subject)
        or autograd_functions.called_as_instance(subject)
    )
    if found and proof.must_run_as_written(Ref(subject)):
        yield found


def _without_switch(call: Call) -> Finding | None:
    """`eval()` runs `self.train(False)`."""
    owner = inference.type_of(call.receiver) if call.name == "eval" and call.receiver else None
    cls = owner.cls if owner and owner.name == table.INSTANCE else None
    if not (cls and call.receiver and targets.base_of(cls) == table.MODULE and targets.inherits(cls, "eval")):
        return None
    own = targets.method_of(cls, "train", targets.Role.METHOD)
    if not (
        own and own.function and isinstance(own.signatures[0].bind(1, ()), Misfit) and proof.is_proven(call.receiver)
    ):
        return None
    message = f"{quote(call)} runs `train(False)`, but `{cls.name}` has a `train` of its own with other parameters"
    return Finding(call, message, [Related(own.function, "It is defined here", is_witness=False)])


def _without_forward(call: Call) -> Finding | None:
    found = targets.called(call)
    if not found or found[0].name == table.CLASS:
        return None
    typed, cls = found[0], found[0].cls
    is_plain = cls and call.name != "forward" and members.forgets_module(cls)
    if cls and is_plain and targets.inherits(cls, "__call__") and proof.is_callee_proven(Ref(call)):
        message = f"{quote(call.func)} cannot be called: `{cls.name}` does not inherit from `nn.Module`"
        is_patched = proof.is_supplied("__call__", [cls.module, call.function.module])
        return None if is_patched else Finding(call, message, [Related(cls, "It is defined here", False)])
    if (targets.base_of(cls) if cls else typed.name) not in (table.MODULE, *table.HOLDERS):
        return None
    if cls and (not all(targets.inherits(cls, each) for each in ("forward", "__call__")) or _is_excused(cls)):
        return None
    modules = [call.function.module, typed.origin.value.function.module, *([cls.module] if cls else [])]
    if not proof.is_callee_proven(Ref(call)) or proof.is_supplied("forward", modules):
        return None
    advice = "; loop over its layers, or use `nn.Sequential`" if typed.name.endswith("ModuleList") else ""
    message = f"{quote(call.func)} is {described(typed)}, which has no `forward`{advice}"
    return Finding(call, message, [Related(cls, "It is defined here", False) if cls else origin_of(typed)])


def _is_excused(cls: Class) -> bool:
    """It may get a `forward` at run time, or the class itself is reported."""
    is_assigned = attributes.assignments(classes.lineage(cls), "forward") or proof.sets_any_attribute(cls)
    return bool(is_assigned) or not proof.is_settled(cls) or special_methods.stand_in(cls, "forward") is not None
