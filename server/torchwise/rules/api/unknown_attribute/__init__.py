from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.control.versions import torch_versions
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Delete, Statement, Value
from torchwise.flow.resolve import activations, attributes, callers, classes, objects
from torchwise.flow.resolve.names import qualified_name
from torchwise.flow.tensors.python_types import inference, members, proof
from torchwise.rules.api.unknown_attribute.initialisers import matched_by_name
from torchwise.rules.misfits import traced_types
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.wording import described, nearest, origin_of
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import TRANSFORMS, TRANSFORMS_HOME, missing_parts
from torchwise.spec.releases.api_change import NEWEST_TORCH
from torchwise.spec.releases.deprecations import changes_to
from torchwise.spec.shapes.faults import Flaw
from torchwise.spec.tables import signatures


@rule(
    Severity.ERROR,
    fixes=["respell"],
    yields_to=[
        "loss-class-called",
        "broken-protocol",
        "method-on-python-scalar",
        "load-state-dict-assigned",
        "wrong-call",
    ],
)
def unknown_attribute(subject: Attr | Function | Statement) -> Iterator[Finding]:
    """A tensor, one of torch's objects or one of your Modules has no attribute of this name.

    ## Why it matters
    The line raises AttributeError. Either the name is misspelt, or the object is not what it was taken for: a NumPy
    array, a batch that is still a list, the pair that an LSTM returns, a state dict, or the None of a `forward` with
    no `return`. An initialiser that picks layers by their class's name fails in the same way on a block whose name
    happens to match. A new head under a name that a torchvision model does not use raises nothing, and is never run.

    A class of yours is judged only if all of its bases can be seen, and it neither computes attributes nor is given
    any from outside. In a method that nothing calls it is a hint. A name that an older torch had is left to
    `removed-api`.

    ## Example
    ```python
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(8, 4)

        def forward(self, x):
            return self.encodr(x)
    ```

    ## Instead
    ```python
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Linear(8, 4)

        def forward(self, x):
            return self.encoder(x)
    ```

    ## Fix
    Writes the nearest name, if one stands out. That is a guess, and so unsafe.

    ## When to ignore
    When another library adds the attribute at run time. On a tensor or a layer, a name that resembles none we know is
    therefore only a warning. Code under `try`, `hasattr` or `isinstance` is not reported.
    """
    return _by_types(subject) if isinstance(subject, Attr) else traced_types(subject, Flaw.ATTRIBUTE, _by_types)


def _by_types(read: Value) -> Iterator[Finding]:
    if not isinstance(read, Attr):
        return
    taker = read.parent
    is_written = read.path is None and (isinstance(taker, Delete) or getattr(taker, "target", None) is read)
    if is_written and read.name in ("fc", "classifier"):
        yield from _unused_head(read)
    if is_written and (
        read.name != "requires_grad" or inference.name_of(read.base) not in (table.TUPLE, table.GENERATOR)
    ):
        return
    if read.name == "apply":
        yield from matched_by_name(read)
    elif objects.is_self(read.base):
        yield from _of_self(read)
    elif namespace := qualified_name(read.base):
        yield from _of_namespace(read, namespace)
    else:
        yield from _of_value(read)


def _unused_head(target: Attr) -> Iterator[Finding]:
    """A classifier is given a head under the name that another family uses, and nothing calls that."""
    owner = inference.type_of(target.base)
    if owner is None or target.name not in missing_parts(owner.name) or not proof.is_proven(target.base):
        return
    roots = target.function.module.mentioning(target.name)
    reads = (read for root in roots for each in root.with_nested() for read in each.body.attributes_named(target.name))
    others = (each for each in reads if getattr(each.parent, "target", None) is not each)
    if all(
        getattr(each.parent, "name", "") in ("parameters", "in_features")
        for each in others
        if each.order > target.order or each.function is not target.function
    ):
        head = "fc" if target.name == "classifier" else "classifier"
        message = f"{quote(target.base)} has no `{target.name}`, so this head is never run; its own is `{head}`"
        yield Finding(expressions.name_place(target), message, [origin_of(owner)], certainty=Certainty.PRESUMED)


def _of_self(read: Attr) -> Iterator[Finding]:
    cls = None if any(read.definitions) else attributes.enclosing_class(read.function)
    if cls and members.is_read_too_early(read, cls) and _is_unguarded(read):
        yield Finding(expressions.name_place(read), f"{quote(read)} is read before the constructor assigns it")
    if cls is None or not members.instance_lacks(cls, read.name) or members.heir_may_supply(cls, read.name):
        return
    # Under another name than `self`, the first parameter often belongs to a method that is used as a static one.
    earlier = (each for each in read.function.body.attributes_named(read.name) if each.order < read.order)
    if read.base.text != "self" or any(each.path == read.path for each in earlier):
        return
    meant = nearest(read.name, members.names_of(cls))
    is_used = meant or next(activations.instances(cls), None) or classes.subclasses(cls)
    # A class that nothing here constructs may be a base for others to complete.
    if _is_unguarded(read) and (is_used or not any(map(classes.is_abstract, cls.methods))):
        found = _finding(read, f"`{cls.name}` has no attribute `{read.name}`", meant, is_proven=bool(is_used))
        known = callers.callers(read.function)
        is_dead = known.is_complete and not known.frames and read.function.name != "__init__"
        yield replace(found, severity=Severity.HINT) if is_dead else found


def _of_namespace(read: Attr, namespace: str) -> Iterator[Finding]:
    """Only a name that resembles one of torch's, since backends and newer releases add others."""
    if (
        namespace == "torch.functional"
        and read.name in signatures.members("torch.nn.functional") - table.IN_BOTH_FUNCTIONALS
    ):
        if _is_unguarded(read) and proof.is_proven(read.base):
            message = f"`{namespace}` has no attribute `{read.name}`; it is in `torch.nn.functional`"
            yield _finding(read, message, None, is_proven=True)
        return
    if namespace not in table.NAMESPACES or not members.library_lacks(namespace, read.name):
        if (meant := _class_in_other_case(read, namespace)) and _is_unguarded(read) and proof.is_proven(read.base):
            yield _finding(read, f"`{namespace}` has no class `{read.name}`", meant, is_proven=True)
        return
    if namespace == "torch" and read.name in table.ADDED_BACKENDS:
        return
    meant = nearest(read.name, signatures.members(namespace))
    homes = [each for each in table.SIBLINGS if namespace in table.SIBLINGS and read.name in signatures.members(each)]
    if (
        (meant or homes)
        and _is_unguarded(read, namespace)
        and proof.is_proven(read.base)
        and not proof.is_supplied(read.name)
    ):
        elsewhere = f"; it is in `{homes[0]}`" if homes and not meant else ""
        yield _finding(
            read, f"`{namespace}` has no attribute `{read.name}`{elsewhere}", meant, is_proven=_is_known_torch()
        )


def _class_in_other_case(read: Attr, namespace: str) -> str | None:
    """As in `optim.adam(...)`, which names the file that defines `Adam`."""
    is_called = isinstance(read.parent, Call) and read.parent.func is read
    is_base = read.function.body_of is not None and read in read.function.body.bases
    if not (is_called or is_base) or namespace not in ("torch.optim", "torch.utils.data", TRANSFORMS_HOME):
        return None
    known = signatures.members(namespace) or {each.rpartition(".")[2] for each in TRANSFORMS}
    twins = (each for each in sorted(known) if each[0].isupper() and each.lower() == read.name.lower())
    return next((each for each in twins if each != read.name), None)


def _of_value(read: Attr) -> Iterator[Finding]:
    owner = None if any(read.definitions) else inference.type_of(read.base)
    if owner is None or not members.lacks(owner, read.name):
        return
    is_called = isinstance(read.parent, Call) and read.parent.func is read
    if (owner.name in (table.FRAME, table.SERIES) and not is_called) or not (
        _is_unguarded(read, owner.name) and proof.is_proven(read.base)
    ):
        return
    is_torch = bool(owner.cls) or owner.name == table.TENSOR or owner.name.startswith("torch.")
    meant = table.OTHER_NAMES.get((owner.name, read.name)) or (
        nearest(read.name, members.names_of(owner)) if is_torch else None
    )
    is_familiar = meant or read.name in table.MISPLACED or read.name in signatures.members(table.ARRAY)
    is_proven = not is_torch or bool(owner.cls) or (is_familiar and _is_known_torch())
    if (owner.name, read.name) in table.OTHER_NAMES:
        message = f"{quote(read.base)} is a tensor, which has no `{read.name}`; use `{meant}`"
        yield _finding(read, message, None, origin_of(owner), is_proven=bool(is_proven))
    else:
        message = f"{quote(read.base)} is {described(owner)}, which has no `{read.name}`"
        yield _finding(read, message, meant, origin_of(owner), is_proven=bool(is_proven))


def _is_unguarded(read: Attr, owner: str = "") -> bool:
    is_patched = any(map(read.function.module.mentioning, table.PATCHERS))
    return not (is_patched or changes_to(f"{owner}.{read.name}")) and proof.must_run_as_written(Ref(read))


def _is_known_torch() -> bool:
    return signatures.OLDEST_TORCH <= torch_versions().oldest[:2] <= NEWEST_TORCH


def _finding(read: Attr, message: str, meant: str | None, *related: Related, is_proven: bool) -> Finding:
    return Finding(
        expressions.name_place(read),
        message + (f"; did you mean `{meant}`?" if meant else ""),
        related,
        [unsafe("respell", f"Write `{meant}`", expressions.rename(read, meant)) if meant else None],
        certainty=proven_if(is_proven),
    )
