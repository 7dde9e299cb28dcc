"""Calls whose arguments do not fit in number or by name."""

from __future__ import annotations

from collections.abc import Sequence

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control.versions import torch_versions
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Element
from torchwise.flow.resolve import objects
from torchwise.flow.tensors.python_types import inference, proof, targets
from torchwise.flow.tensors.python_types.targets import Role, Target
from torchwise.flow.tensors.python_types.typed import agreed
from torchwise.rules.api.wrong_call.repairs import listed_arguments
from torchwise.rules.rule import Finding, Related, quote
from torchwise.rules.wording import nearest
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.releases.api_change import NEWEST_TORCH
from torchwise.spec.releases.deprecations import changes_to
from torchwise.spec.tables.signatures import (
    ANCIENT_KEYWORDS,
    OLDEST_TORCH,
    Misfit,
    Problem,
    Signature,
    former_signatures,
)
from torchwise.text.words import counted


def fault(ref: Ref, target: Target) -> Finding | None:
    call = ref.value
    assert isinstance(call, Call)
    if target.name in table.TRACERS:
        return _traced(ref, call)
    if target.role is Role.CONSTRUCTOR and targets.is_given_data(ref, target) and proof.is_callee_proven(ref):
        return Finding(call, f"{quote(call.func)} is a class: this call constructs a layer, and applies none")
    is_about_torch = not target.function or (target.cls and targets.base_of(target.cls))
    if not is_about_torch or any(isinstance(each, Element) for each in call.args):
        return None
    misfit = _misfit(target, len(call.args), list(call.keywords))
    if misfit is None or not proof.is_callee_proven(ref):
        return None
    message = f"{_subject(call, target)} {_complaint(misfit, target.signatures, len(call.args))}"
    if target.role is Role.CONSTRUCTOR and target.cls and call.args and inference.name_of(call.args[0]) == table.TENSOR:
        message += "; to run the model, call an instance of it"
    return Finding(
        call,
        message,
        [Related(target.function or target.cls, "It is defined here", is_witness=False)],
        [_respelt(call, misfit, target) or listed_arguments(call, target)],
        certainty=proven_if(target.function or OLDEST_TORCH <= torch_versions().oldest[:2] <= NEWEST_TORCH),
    )


def _misfit(target: Target, count: int, keywords: Sequence[str]) -> Misfit | None:
    if not (target.function or ANCIENT_KEYWORDS.isdisjoint(keywords)):
        return None
    misfits = []
    for signature in target.signatures:
        if not isinstance(found := signature.bind(count, keywords), Misfit):
            return None
        misfits.append(found)
    if not misfits or not all(
        isinstance(each.bind(count, keywords), Misfit) for each in former_signatures(target.name)
    ):
        return None
    if any(each.removed and each.keyword in ("", *keywords) for each in changes_to(target.name)):
        return None
    known = {name for each in target.signatures for name in each.names}
    unknown = (each for each in misfits if each.problem is Problem.UNKNOWN_KEYWORD and each.names[0] not in known)
    return next(unknown, None) or max(misfits, key=lambda each: (each.problem.value, -len(each.names)))


def _subject(call: Call, target: Target) -> str:
    if target.role is Role.FORWARD:
        name = target.cls.name if target.cls else target.instances[0].name.rpartition(".")[2]
        return f"{quote(call.func)} runs `{name}.forward`, which"
    return quote(call.func)


def _complaint(misfit: Misfit, signatures: Sequence[Signature], count: int) -> str:
    names = " and ".join(f"`{each}`" for each in misfit.names)
    if misfit.problem is Problem.TOO_MANY:
        most = max(len(each.positional) for each in signatures)
        return (
            f"takes {'at most ' + counted(most, 'positional argument') if most else 'no arguments'}, but gets {count}"
        )
    if misfit.problem is Problem.MISSING:
        return f"needs {names}"
    if misfit.problem is Problem.REPEATED:
        return f"gets {names} twice, by position and by name"
    known = {name for each in signatures for name in each.names}
    if misfit.names[0] in known:
        return f"does not take {names} with these other arguments"
    meant = nearest(misfit.names[0], known)
    return f"has no parameter {names}" + (f"; did you mean `{meant}`?" if meant else "")


def _respelt(call: Call, misfit: Misfit, target: Target) -> Fix | None:
    if misfit.problem is not Problem.UNKNOWN_KEYWORD:
        return None
    written = misfit.names[0]
    meant = nearest(written, (name for each in target.signatures for name in each.names))
    if not meant or _misfit(target, len(call.args), [meant if each == written else each for each in call.keywords]):
        return None
    nodes = (each.keyword for each in cst.ensure_type(call.node, cst.Call).args)
    keyword = next(each for each in nodes if each and each.value == written)
    changes = None if meant in call.keywords else expressions.replace(call.statement.unit.place(keyword), meant)
    return unsafe("respell", f"Write `{meant}`", changes)


def _traced(ref: Ref, call: Call) -> Finding | None:
    """Tracing passes a tuple as the arguments of `forward`, and a tensor as the only one."""
    if len(call.args) < 2 or call.has_unpacking or any("kwarg" in each for each in call.keywords):
        return None
    model, inputs = call.args[0], inference.type_of(call.args[1])
    if inputs is None or not (inputs.name == table.TENSOR or (inputs.name == table.TUPLE and inputs.parts)):
        return None
    parts = inputs.parts or (None,)
    if isinstance(parts[-1], Ref) and inference.name_of(parts[-1]) != table.TENSOR:  # a last dict holds keywords
        return None
    target = targets.of_instance(agreed(map(inference.types, objects.objects(model))))
    misfit = _misfit(target, len(parts), ()) if target and target.role is Role.FORWARD else None
    if not (target and misfit and all(map(proof.is_proven, call.args[:2]))) or proof.is_supplied(
        "forward", [call.function.module]
    ):
        return None
    complaint = _complaint(misfit, target.signatures, len(parts))
    message = f"{quote(call.func)} runs {quote(model)} on {counted(len(parts), 'input')}, and its `forward` {complaint}"
    return Finding(call, message, [Related(target.function, "It is defined here", is_witness=False)])
