from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Changes, unsafe
from torchwise.flow.autograd import graph, leaves
from torchwise.flow.autograd.fate import fate
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Store
from torchwise.flow.models import freezing, trainable
from torchwise.flow.models.model_calls import called_module
from torchwise.flow.models.trainable import Weights
from torchwise.flow.resolve import attributes, classes, constants, kinds, objects, sources
from torchwise.rules.rule import Finding, Severity, quote, rule

_MISSPELLINGS = frozenset(
    {"require_grad", "required_grad", "requires_grads", "require_grads", "requires_gradient", "requires_grad_"}
    | {"requiresGrad", "requiers_grad", "requries_grad", "reguires_grad"}
)
_FLAGS = _MISSPELLINGS | {"requires_grad"}


@rule(Severity.WARNING, needs=_FLAGS, fixes=["method", "respell"])
def ineffective_freeze(store: Store) -> Iterator[Finding]:
    """An assignment that looks like freezing only creates an attribute.

    ## Why it matters
    `requires_grad` is a flag of tensors. A Module has no such flag, and Python lets you assign any attribute to a
    Module or a tensor, misspelled or not. Nothing reads it, so the weights go on training.

    ## Example
    ```python
    backbone = nn.Linear(4, 4)
    backbone.requires_grad = False
    ```

    ## Instead
    ```python
    backbone = nn.Linear(4, 4)
    backbone.requires_grad_(False)
    ```

    ## Fix
    Calls `requires_grad_()`, or corrects the spelling. Both are unsafe: they change which weights train. There is no
    fix where the backward pass that follows would have nothing left to train.

    ## When to ignore
    When your own code reads the attribute.
    """
    flag = store.target
    if not (isinstance(flag, Attr) and flag.name in _FLAGS and isinstance(store.statement.node, cst.Assign)):
        return
    owner, setting = Ref(flag.base), constants.truth(store.value)
    if kinds.is_module(owner):
        if _module_stays(owner, setting) and not _is_read(flag):
            outcome = "stay frozen" if setting else "go on training"
            yield Finding(
                store.statement,
                f"{quote(flag)} is only a new attribute of a Module, so the weights of {quote(owner)} {outcome}",
                fixes=[
                    unsafe(
                        "method",
                        "Call `requires_grad_()`",
                        _call_method(store, flag) if _can_fix(store, owner) else None,
                    )
                ],
            )
    elif flag.name in _MISSPELLINGS and _tensor_stays(owner, setting) and not _is_read(flag):
        yield Finding(
            expressions.name_place(flag),
            f"The flag is called `requires_grad`; assigning {quote(flag)} changes nothing for autograd",
            fixes=[
                unsafe(
                    "respell",
                    "Write `requires_grad`",
                    expressions.rename(flag, "requires_grad") if _can_fix(store, owner) else None,
                )
            ],
        )


def _module_stays(module: Ref, setting: bool | None) -> bool:
    """The assignment would have changed something."""
    if setting:
        return freezing.is_frozen(module) is True
    is_option = setting is None and objects.is_self(module.value)
    return not is_option and freezing.is_frozen(module) is False and trainable.weights(module) is not Weights.NONE


def _tensor_stays(tensor: Ref, setting: bool | None) -> bool:
    if setting:
        return kinds.is_tensor(tensor) and (
            graph.graph(tensor).state is graph.State.NONE or bool(freezing.is_frozen(tensor))
        )
    return leaves.leaf_behind(tensor) is not None or leaves.is_listed_parameter(tensor)


def _is_read(flag: Attr) -> bool:
    """The Module's class, or the file, consults an attribute of this name on something that is no tensor."""
    family = [each for cls in objects.classes_of(flag.base) for each in classes.lineage(cls)]
    if any(attributes.self_reads(family, flag.name)) or classes.method(family, flag.name):
        return True
    roots = flag.function.module.mentioning(flag.name) if flag.name != "requires_grad_" else ()
    reads = (read for root in roots for inner in root.with_nested() for read in inner.body.reads_of(flag.name))
    return any(
        isinstance(read, Attr) and read.path and (flag.name in _MISSPELLINGS or kinds.is_module(read.base))
        for read in reads
    )


def _can_fix(store: Store, owner: Ref) -> bool:
    """torch refuses 0 and 1 for the real flag, and a backward pass that has nothing left to train."""
    known = constants.constant(store.value)
    if known is not None and known.value is not False:
        return known.value is True
    listed = (graph.listed_parameters(each) for each in sources.sources(owner))
    frozen = [owner] if kinds.is_module(owner) else list(filter(None, listed))
    body = store.function.body
    is_partial = any(store.loops() and store.loops()[0].holds(guard) for guard in store.guards())
    later = (each.target for each in body.stores if each.order > store.order and isinstance(each.target, Attr))
    if is_partial or any(objects.is_part_of(each.base, whole) for each in later for whole in frozen):
        return True
    passes = [call for call in body.calls if call.order > store.order and called_module(Ref(call))]
    trained = [call for call in passes if fate(call).backward and trainable.weights(call.func) is not Weights.NONE]
    return not trained or not all(
        any(objects.is_part_of(call.func, whole) for whole in frozen) and not any(map(graph.requires_grad, call.args))
        for call in trained
    )


def _call_method(store: Store, flag: Attr) -> Changes:
    node = store.statement.node
    if not isinstance(node, cst.Assign) or node.targets[0].target is not flag.node:
        return None
    if len(node.targets) > 1:
        return None
    name, setting = expressions.name_place(flag), expressions.with_parentheses(store.value)
    opening = expressions.replace(name._replace(end=setting.start), "requires_grad_(")
    return opening and [*opening, *(expressions.insert_after(setting, ")") or ())]
