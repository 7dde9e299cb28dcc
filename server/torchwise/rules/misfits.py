"""The finding that the rules about shapes and dtypes share: a traced operation does not fit what it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from torchwise.fixes import fitting
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control.versions import is_version_guarded
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.source_files import Module
from torchwise.flow.ir.values import Call, Statement, Value
from torchwise.flow.resolve import roles
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.tracing.machine import Fault
from torchwise.flow.tensors.tracing.runs import faults_in
from torchwise.rules.rule import Finding, Related, quote
from torchwise.spec.shapes.faults import Flaw

Code = Function | Statement

_ABOUT_DTYPES = (Flaw.DTYPE, Flaw.TARGET_DTYPE, Flaw.OVERFLOW)


def faults(code: Code, flaw: Flaw) -> Iterator[Fault]:
    for fault in faults_in(code):
        # Outside a loop, a batch is a loader's first.
        is_full = flaw is Flaw.FIXED_BATCH and not any(each.loops() for each in fault.sites)
        if fault.misfit.flaw is flaw and not is_full and not any(map(_is_staged, fault.sites)):
            yield fault


def _is_staged(site: Value) -> bool:
    """A test expects the failure, or has replaced code that the trace went through."""
    function = site.function
    is_patched = function.module.is_test and any(map(function.mentions, ("monkeypatch", "patch")))
    return is_patched or roles.expects_failure(site)


def misfits(code: Code, flaw: Flaw, *fixes: str, only: Callable[[Fault], bool] | None = None) -> Iterator[Finding]:
    """At the layer whose setting is wrong, else at the last call in this file on the way to the fault."""
    module = module_of(code)
    for fault in filter(only, faults(code, flaw)):
        own = [each for each in fault.sites if each.function.module is module]
        maker = fault.layer.made_at if fault.layer else None
        is_setting = fault.misfit.setting and maker and maker.function.module is module and flaw is not Flaw.MASK
        at = maker if is_setting else own[-1] if own else None
        if at and not _is_found_where_it_lies(fault, module):
            edits = {"convert": fitting.convert(fault), "argument": fitting.set_argument(fault)}
            yield Finding(
                at,
                _message(fault),
                list(_related(fault, at)),
                [unsafe(kind, *edit) for kind in fixes if (edit := edits[kind])],
                certainty=proven_if(not fault.is_presumed),
            )


def traced_besides(
    code: Code, flaw: Flaw, own: Callable[[Call], Iterable[Finding]], fixes: Callable[[Call], Sequence[Fix | None]]
) -> Iterator[Finding]:
    """For a rule that also has a way of its own to judge a call: what only the trace shows."""
    for finding in misfits(code, flaw):
        failing = finding.at
        if isinstance(failing, Call) and failing.name == flaw.name.lower() and not list(own(failing)):
            yield replace(finding, fixes=fixes(failing))


def traced_types(code: Code, flaw: Flaw, own: Callable[[Value], Iterable[Finding]]) -> Iterator[Finding]:
    """For a rule that also judges values by their Python types: what it finds nowhere on the way to the fault."""

    seen: set[tuple[Function, str]] = set()

    def is_new(fault: Fault) -> bool:
        # One wrong value fails in the same way wherever a function uses it.
        if (key := (fault.sites[-1].function, fault.misfit.text)) in seen:
            return False
        seen.add(key)
        # A Sequential that is only tried out is judged where it is called.
        if callee_name(fault.sites[0]) == "torch.nn.Sequential":
            return False
        last = fault.sites[-1]
        # A flag in a callee may be just what tells this caller's kind of argument from another's.
        if fault.is_presumed and any(each.guards() for each in fault.sites[1:]):
            return False
        is_sure = bool(last.function.module.mentioning("torch")) and not any(map(is_version_guarded, fault.sites))
        values = (each for site in fault.sites for each in site.statement.values)
        return is_sure and not any(list(own(each)) for each in values)

    return misfits(code, flaw, only=is_new)


def _is_found_where_it_lies(fault: Fault, module: Module) -> bool:
    """A function of another file has this fault whoever calls it, so it is reported there."""
    others = dict.fromkeys(each.function for each in fault.sites if each.function.module is not module)
    return any(each.sites[-1] is fault.sites[-1] for function in others for each in faults_in(function))


def module_of(code: Code) -> Module:
    return code.module if isinstance(code, Function) else code.function.module


def _message(fault: Fault) -> str:
    misfit, failing = fault.misfit, fault.sites[-1]
    is_built_here = fault.layer is not None and failing is fault.layer.made_at
    message = f"{quote(failing.func if isinstance(failing, Call) and not is_built_here else failing)} {misfit.text}"
    culprit = misfit.culprit
    if not (fault.layer and misfit.flaw is Flaw.SHAPE and misfit.setting and culprit and culprit.origin):
        return message
    if culprit.merged and culprit.merged.origin and not culprit.merged.is_open and "features" in misfit.text:
        factors = " x ".join(map(str, culprit.merged.shape[len(culprit.shape) - 1 :]))
        return f"{message} ({factors} from {_name(culprit.merged.origin)})"
    return f"{message} from {_name(culprit.origin)}"


def _name(origin: Value) -> str:
    is_member = isinstance(origin, Call) and origin.receiver and origin.receiver.text == "self"
    return quote(origin.func if is_member and isinstance(origin, Call) else origin)


def _related(fault: Fault, at: Value) -> Iterator[Related]:
    """The trace has seen these on one run, so none is a witness for the gate."""
    misfit, sites = fault.misfit, fault.sites
    notes: dict[Value | None, str] = {sites[-1]: "It fails here" if misfit.flaw is Flaw.SHAPE else "It happens here"}
    if fault.layer:
        notes.setdefault(fault.layer.made_at, "The layer is made here")
    for x in filter(None, (misfit.culprit, misfit.other)):
        if misfit.flaw in _ABOUT_DTYPES:
            notes.setdefault(x.dtype_origin, f"This makes {x.dtype}")
        else:
            notes.setdefault(x.origin, f"This gives shape {x.text}")
    for site in dict.fromkeys((*sites[-2:-1], sites[0])):
        notes.setdefault(site, "Reached from here")
    return (Related(place, text, is_witness=False) for place, text in notes.items() if place is not at)
