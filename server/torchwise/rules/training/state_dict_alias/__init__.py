from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions, imports
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.values import Attr, Call, Definition, Value
from torchwise.flow.resolve import classes, kinds, objects
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.training.state_dict_alias import damage, snapshots
from torchwise.rules.training.state_dict_alias.snapshots import Snapshot


@rule(Severity.WARNING, needs={"state_dict", "for", "while"}, fixes=["deepcopy"])
def state_dict_alias(subject: Call | Definition) -> Iterator[Finding]:
    """Weights that are kept for later still belong to the model that goes on training.

    ## Why it matters
    `state_dict()` returns the model's own tensors, and `best = model` copies nothing. Each optimizer step changes them
    in place, so the "best" weights end up as the last ones, and loading them back does nothing. `.copy()` and `dict()`
    copy only the dictionary.

    ## Example
    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10):
        optimizer.step()
        score = validate()
        if score > best_score:
            best_score, best_weights = score, model.state_dict()
    model.load_state_dict(best_weights)
    ```

    ## Instead
    ```python
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(10):
        optimizer.step()
        score = validate()
        if score > best_score:
            best_score, best_weights = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    ```

    ## When to ignore
    When you want a live view of the weights, as a moving average does.
    """
    snapshot = snapshots.of_weights(subject) if isinstance(subject, Call) else snapshots.of_model(subject)
    found = damage.done_to(snapshot) if snapshot else None
    if snapshot is None or found is None:
        return
    change, use = found
    shares = f"is {quote(snapshot.model)} itself" if snapshot.value is snapshot.model else "shares the model's tensors"
    kept = snapshot.keeper if snapshot.value is snapshot.model else snapshot.value
    yield Finding(
        snapshot.value,
        f"{quote(kept)} {shares}, so what is kept here changes with the model; use `copy.deepcopy`",
        related=[Related(change, "The weights change here"), Related(use, "The changed weights are used here")],
        fixes=[_fix(snapshot)],
    )


def _may_hold_graph(model: Value) -> bool:
    """`deepcopy` refuses a computed tensor, such as a kept activation or the weight of the old `weight_norm`."""
    forwards = [
        found for cls in objects.classes_of(model) if (found := classes.method(classes.lineage(cls), "forward"))
    ]
    stores = (each for forward in forwards for each in forward.body.stores)
    files = dict.fromkeys(each.module for each in (model.function, *forwards))
    is_normed = any(file.mentioning(word) for file in files for word in ("weight_norm", "spectral_norm"))
    return is_normed or any(isinstance(each.target, Attr) and kinds.is_tensor(each.value) for each in stores)


def _fix(snapshot: Snapshot) -> Fix | None:
    if snapshot.value is snapshot.model and _may_hold_graph(snapshot.model):
        return None
    deepcopy = imports.spell("copy.deepcopy", snapshot.value)
    edit = expressions.wrap_in_call(snapshot.value, deepcopy.text)
    return unsafe("deepcopy", f"Keep a copy, with `{deepcopy.text}`", edit, deepcopy.changes)
