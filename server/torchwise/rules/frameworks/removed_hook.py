from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.control.versions import is_version_guarded, is_version_known, version_of
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.resolve import attributes, callers, classes
from torchwise.flow.resolve.library_objects import declared_base
from torchwise.rules.rule import Finding, Severity, rule
from torchwise.spec.libraries import lightning
from torchwise.spec.releases.library_changes import (
    COSMETIC_HOOKS,
    EPOCH_END_ARGUMENTS,
    EPOCH_END_HOOKS,
    OPTIMIZER_INDEX,
    OPTIMIZER_INDEX_DROPPED,
    OUTPUTS_DROPPED,
    REMOVED_HOOKS,
)
from torchwise.spec.training_stack import TRAINING_HOOK

_NAMES = EPOCH_END_HOOKS | {name for _, name in REMOVED_HOOKS}


@rule(Severity.WARNING, needs=_NAMES | {OPTIMIZER_INDEX})
def removed_hook(method: Function) -> Iterator[Finding]:
    """A Lightning module or callback has a hook that your version of Lightning refuses, or never calls.

    ## Why it matters
    Lightning 2 raises before the first step if a module has `training_epoch_end`, `validation_epoch_end` or
    `test_epoch_end`. Their successors are given no `outputs`, and raise at the end of the first epoch if they ask for
    them. Other old hooks, such as `on_epoch_end` and `training_step_end`, are silently never called. A
    `training_step` that takes `optimizer_idx` is refused too: several optimizers now need manual optimization.

    The version is the installed one, unless the project's pins rule that out. A hook that raises is an error if the
    version is known. Otherwise the newest is assumed, and it is a warning. A hook that only served the progress bar
    is a hint.

    ## Example
    ```python
    import lightning as L

    class Task(L.LightningModule):
        def on_epoch_end(self):
            self.temperature /= 2
    ```

    ## Instead
    ```python
    import lightning as L

    class Task(L.LightningModule):
        def on_train_epoch_end(self):
            self.temperature /= 2
    ```

    ## When to ignore
    When the code runs on Lightning 1: pin that version in your requirements. A method that your own code calls is
    reported only if Lightning refuses it.
    """
    owner = method.owner
    base = _base(method, owner) if owner and (method.name in _NAMES or _takes_index(method)) else ""
    if owner is None or not base or _is_guarded(method, owner):
        return
    library = base.partition(".")[0]
    version, is_known = version_of(library), is_version_known(library)
    hook = REMOVED_HOOKS.get((base, method.name))
    if hook and version >= hook.removed and (hook.is_refused or not _is_called(method, owner)):
        effect = "refuses a module that has it" if hook.is_refused else "never calls it"
        release = ".".join(map(str, hook.removed))
        message = f"Since {release}, Lightning has no hook `{method.name}` and {effect}; {hook.advice}"
        raises = hook.is_refused
    elif version >= OUTPUTS_DROPPED and (extra := _unfilled_parameter(method, base)) and not _is_called(method, owner):
        message = f"Lightning passes no `{extra}` to `{method.name}`, so this raises; collect the outputs in the step"
        raises = True
    elif version >= OPTIMIZER_INDEX_DROPPED and base == lightning.MODULE and _takes_index(method):
        message = f"Since 2.0, Lightning refuses a `{method.name}` that takes `{OPTIMIZER_INDEX}`; optimize manually"
        raises = True
    else:
        return
    level = Severity.HINT if method.name in COSMETIC_HOOKS else Severity.ERROR if raises and is_known else None
    yield Finding(method, message, severity=level, certainty=proven_if(is_known))


def _base(method: Function, owner: Class) -> str:
    """A mixin's method is a hook of the classes that inherit it."""
    heirs = () if classes.library_bases(owner) else classes.subclasses(owner)
    inheriting = (each for each in heirs if classes.method(classes.lineage(each), method.name) is method)
    return next(filter(None, map(declared_base, (owner, *inheriting))), "")


def _takes_index(method: Function) -> bool:
    return method.name == TRAINING_HOOK and any(each.name == OPTIMIZER_INDEX for each in method.body.params)


def _unfilled_parameter(method: Function, base: str) -> str | None:
    if method.name not in EPOCH_END_HOOKS or base not in EPOCH_END_ARGUMENTS:
        return None
    beyond = (each for each in method.body.params if each.index and each.index > EPOCH_END_ARGUMENTS[base])
    return next((each.name for each in beyond if each.default is None and not each.star), None)


def _is_called(method: Function, owner: Class) -> bool:
    family = [*classes.lineage(owner), *classes.subclasses(owner)]
    if any(attributes.self_reads(family, method.name)):
        return True
    known = callers.callers(method)
    sites = (*(each.call for each in known.frames if each.call), *known.possible)
    return any(each.function.name != method.name for each in sites)


def _is_guarded(method: Function, owner: Class) -> bool:
    scopes = filter(None, (owner.scope, owner.scope.parent))
    written = (each for scope in scopes for each in scope.body.defined if each.target in (method, owner))
    return any(each.block and is_version_guarded(each) for each in written)
