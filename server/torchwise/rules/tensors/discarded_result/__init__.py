from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import starmap

import libcst as cst

from torchwise.fixes import dropped_results
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.devices import rebinding
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Choice, Collection, Op, Read, Value
from torchwise.flow.resolve import kinds, layers, objects, roles
from torchwise.flow.resolve.names import callee_name, is_mentioned
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.tensors.discarded_result import consequence, copies, library_calls, on_purpose

_COMBINE_SEVERAL = frozenset(
    {"where", "einsum", "meshgrid", "normal", "cosine_similarity", "pairwise_distance", "cdist"}
)


@rule(Severity.WARNING, fixes=["assign", "in-place"])
def discarded_result(value: Call | Op) -> Iterator[Finding]:
    """The result of a tensor operation, or of a call that wraps a model, is thrown away.

    ## Why it matters
    `x.to(device)`, `x.float()`, `x.view(..)` and every other operation without a trailing underscore return their
    result and leave `x` as it was. As a statement they do nothing, and nothing warns you: the mask is never applied,
    or the batch stays on the CPU. So it is with `self.dropout(x)` in a `forward`.
    Indexing with a list or a mask makes a copy, so `x[x < 0].zero_()` is lost too.
    A Module is different. `model.to(device)` moves its parameters in place.

    `torch.compile(model)`, Accelerate's `prepare` and Fabric's `setup` return wrappers, and the originals go on
    without them. After a bare `merge_and_unload()`, PEFT's `save_pretrained` writes an empty adapter and no model.

    It is only a hint where keeping the result would change nothing: the tensor is converted already or again later,
    or is never read again.

    ## Example
    ```python
    x = torch.randn(8, 3)
    x.to("cuda")
    ```

    ## Instead
    ```python
    x = torch.randn(8, 3)
    x = x.to("cuda")
    ```

    ## Fix
    Assigns the result to its input. Where nobody would see that assignment, as for an item of a list that a loop goes
    over, it uses the form that works in place, such as `clamp_`. A Parameter or another leaf gets no fix, because its
    optimizer would go on training the old tensor: create it on the device, or move the Module that holds it. Nor is
    there a fix where later code is seen to need the tensor where it is. Both fixes are unsafe: they change results.

    ## When to ignore
    When the operation runs only to be timed, to warm up the GPU, or to see whether it raises.
    """
    if isinstance(value, Call) and (found := library_calls.dropped_wrapper(value) or copies.changed_copy(value)):
        yield found
        return
    whole = _dropped_expression(value)
    if whole is None or on_purpose.is_shown(value, whole) or roles.expects_failure(value):
        return
    parts = _parts(whole)
    wasted = list(filter(_is_wasted, parts))
    if not wasted or wasted[0] is not value:
        return
    subject = _input_of(value)
    later = rebinding.next_read(subject) if subject else None
    is_harmless = all(
        consequence.is_harmless(each, _input_of(each) if _replaces_input(each) else None) for each in wasted
    )
    yield Finding(
        value,
        _message(value, subject),
        related=[Related(later, f"{quote(later)} is still the old tensor here", is_witness=False)] if later else [],
        fixes=[_assignment(whole, parts) or _in_place(value, subject)],
        severity=Severity.HINT if is_harmless else None,
    )


def _dropped_expression(value: Value) -> Value | None:
    """The statement's whole expression, if this is it, or one of its items or alternatives."""
    if not isinstance(value.statement.node, cst.Expr):
        return None
    whole = value if value.is_discarded else value.parent
    return whole if whole and whole.is_discarded and value in _parts(whole) else None


def _parts(whole: Value) -> Sequence[Value]:
    if isinstance(whole, Collection):
        return whole.items
    if isinstance(whole, Choice):
        return whole.options if whole.test else whole.options[1:]
    return [whole]


def _input_of(value: Value) -> Read | None:
    return purity.layer_input(value) or purity.input_of(value)


def _skips_layer(value: Value) -> bool:
    """A forward pass runs a layer, and goes on with that layer's input."""
    is_own = isinstance(value, Call) and value.receiver is not None and objects.is_self(value.receiver)
    subject = purity.layer_input(value) if is_own and roles.is_on_forward_path(value.function) else None
    layer = layers.called_layer(value) if subject and rebinding.next_read(subject) else None
    if layer is None or layer.is_loss or layer.returns_several or (layer.has_weights and layer.depends_on_mode):
        return False  # batch norm keeps statistics of what it sees
    return "Lazy" not in layer.name and not is_mentioned("register_forward_hook")


def _is_wasted(value: Value) -> bool:
    if _skips_layer(value):
        return True
    if not purity.is_pure(value) or on_purpose.is_measured(value):
        return False
    # `x.add_(1).to(dtype)` has had its effect, and a draw advances its generator.
    steps = (each for each in purity.steps_of(value) if isinstance(each, Call))
    if any(each.name.endswith("_") or "generator" in each.keywords for each in steps):
        return False
    subject = purity.input_of(value)
    if subject is None:
        # `torch.zeros(1).cuda()` starts CUDA.
        return any(
            isinstance(each, Read) and _holds_tensor(each) for each in value.walk()
        ) and not on_purpose.may_probe(value)
    return not on_purpose.may_probe(value) or (rebinding.next_read(subject) is not None and _replaces_input(value))


def _holds_tensor(read: Read) -> bool:
    return kinds.is_tensor(read) or callee_name(read.parent or read) in ("torch.cat", "torch.stack")


def _replaces_input(value: Value) -> bool:
    """The result is a new version of its input, and no other thing that is made from it."""
    if not isinstance(value, Call):
        return True
    name, row = value.name, kinds.operation(value)
    is_other = name in _COMBINE_SEVERAL or name.startswith("new") or name.endswith(("_like", "_loss", "entropy"))
    return not (is_other or (row and kinds.returns_several(value, row)))


def _message(value: Value, subject: Read | None) -> str:
    if subject is None or not _replaces_input(value):
        return f"{quote(value)} returns its result and changes nothing, so this statement has no effect"
    name = value.name if isinstance(value, Call) else ""
    stays = "stays where it was" if name in ("cuda", "cpu") else "stays as it was"
    made = "an array" if name == "numpy" else "a new tensor"
    message = f"{quote(value)} returns {made}; {quote(subject)} {stays}"
    if not rebinding.may_be_leaf(Ref(subject)):
        return message
    if name in ("to", "cuda", "cpu", "float", "double", "half"):
        return f"{message}. Convert a leaf where you create it, or convert the Module that holds it"
    return f"{message}. Give the result another name, or change the leaf in place under `torch.no_grad()`"


def _assignment(whole: Value, parts: Sequence[Value]) -> Fix | None:
    targets = [each for part in parts if (each := _input_of(part))]
    if len(targets) < len(parts) or not all(map(_replaces_input, parts)):
        return None
    if isinstance(whole, Choice):
        if whole.test is None or targets[0].path is None or targets[0].path != targets[1].path:
            return None
        targets = targets[:1]
    elif isinstance(whole, Collection) and not (whole.form == "tuple" and whole.is_exact and len(parts) > 1):
        return None
    changed = [(target, part) for target, part in zip(targets, parts, strict=False) if not isinstance(part, Read)]
    if not all(starmap(dropped_results.can_assign, changed)):
        return None
    # Tensors that move together may each seem to need the old place of the other.
    if changed and all(starmap(rebinding.needs_old_value, changed)):
        return None
    title = f"Assign the result{'s' * (len(targets) > 1)} to {', '.join(map(quote, targets))}"
    return unsafe("assign", title, dropped_results.assign_result(whole, targets))


def _in_place(value: Value, subject: Read | None) -> Fix | None:
    if not (isinstance(value, Call) and subject) or purity.layer_input(value):
        return None
    return unsafe(
        "in-place",
        f"Change {quote(subject)} in place with `{value.name}_`",
        dropped_results.make_in_place(value, subject),
    )
