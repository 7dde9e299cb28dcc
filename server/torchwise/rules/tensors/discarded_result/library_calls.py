"""Calls of libraries that look as if they worked in place, and do not."""

from __future__ import annotations

from collections.abc import Sequence

from torchwise.fixes import dropped_results
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.devices import rebinding
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Name, Read, Value
from torchwise.flow.models import wrappings
from torchwise.flow.resolve import activations, objects, roles
from torchwise.flow.resolve.library_objects import api_name
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote
from torchwise.spec import frameworks as spec
from torchwise.spec.libraries.peft import SAVING_METHODS


def dropped_wrapper(call: Call) -> Finding | None:
    loss = spec.loss_of_dropping(api_name(call)) if call.name in spec.KEPT_RESULT_NAMES and call.is_discarded else None
    if loss is None or roles.is_test(call.function) or purity.is_tried(call):
        return None
    is_merge = call.name in spec.REMOVER_NAMES
    originals = [call.receiver] if is_merge and call.receiver else list(call.args)
    if not originals:
        return None
    saving = _saving(call, originals[0]) if is_merge else None
    # A merge changes the weights in place, so the wrapper still gives the right outputs.
    is_harmless = not saving if is_merge else not callee_name(call) and all(map(_is_prepared, originals))
    return Finding(
        call,
        f"{quote(call.func)} returns {'the merged model' if is_merge else 'what to use from here on'}; "
        f"without that, {loss}",
        related=[Related(saving, "The adapter is saved here, and not the model")],
        fixes=[_assignment(call, originals)],
        severity=Severity.HINT if is_harmless else None,
    )


def _saving(merge: Call, wrapper: Value) -> Ref | None:
    found = (use for made in objects.objects(wrapper) for use in activations.module_uses(made).uses)
    savings = (use.ref.at(call) for use in found if (call := use.method_call) and call.name in SAVING_METHODS)
    return next(
        (each for each in savings if each.value.function is not merge.function or each.value.order > merge.order), None
    )


def _is_prepared(value: Value) -> bool:
    return bool(wrappings.preparations(value))


def _assignment(call: Call, originals: Sequence[Value]) -> Fix | None:
    targets = [each for each in originals if isinstance(each, Name | Attr) and _can_assign(each)]
    if len(targets) < len(originals) or len({each.path for each in targets}) < len(targets):
        return None
    title = f"Assign the result{'s' * (len(targets) > 1)} to {', '.join(map(quote, targets))}"
    return unsafe("assign", title, dropped_results.assign_result(call, targets))


def _can_assign(target: Read) -> bool:
    if isinstance(target, Name):
        return (
            not rebinding.is_outer_name(target)
            and not objects.is_self(target)
            and (target.function.is_module_level or rebinding.next_read(target) is not None)
        )
    return target.path is not None and rebinding.accepts_assignment(Ref(target))
