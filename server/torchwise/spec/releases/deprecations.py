"""Looks up deprecated and removed APIs: the generated table, with the overlays on top."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from torchwise.spec.releases import library_changes, torch_changes, torchvision_changes
from torchwise.spec.releases.api_change import NEWEST_TORCH, ApiChange, Form, Repair
from torchwise.spec.tables.operations import table_rows

#: These export the names that the files in them define.
_EXPORTING = (
    "torchvision.models.",
    "torchvision.transforms.transforms.",
    "torch.cuda.memory.",
    "torch.nn.utils.weight_norm.",
)


@lru_cache(maxsize=4096)
def changes_to(dotted: str) -> Sequence[ApiChange]:
    return _BY_NAME.get(dotted) or _BY_NAME.get(_exported(dotted), ())


def _exported(dotted: str) -> str:
    """`torchvision.models.resnet18` for `torchvision.models.resnet.resnet18`: without the file that defines it."""
    parts = dotted.split(".")
    is_in_file = dotted.startswith(_EXPORTING) and len(parts) > 3
    return ".".join([*parts[:-2], parts[-1]]) if is_in_file else dotted


def _generated() -> Iterator[ApiChange]:
    """A row that no overlay dates counts from the version that the table was made with."""
    curated = {change.name for change in _CURATED}
    for name, (sign, *parameters) in table_rows("deprecations.tsv"):
        if sign == "signature":
            scalars = " and ".join(f"`{each}`" for each in parameters if each.endswith("="))
            since, edits = torch_changes.SIGNATURES_DEPRECATED, (Repair.NAME_SCALARS,)
            advice = f"pass {scalars} after the tensors"
            yield ApiChange(name, since, advice, edits, form=Form.SIGNATURE, parameters=tuple(parameters))
        elif name not in curated and not name.startswith(torch_changes.IGNORED_PREFIXES):
            removed = NEWEST_TORCH if sign == "raises" else None
            yield ApiChange(name, NEWEST_TORCH, "see its documentation", removed=removed, form=Form.CALL)


def _by_name(changes: Sequence[ApiChange]) -> dict[str, list[ApiChange]]:
    found: dict[str, list[ApiChange]] = {}
    for change in changes:
        found.setdefault(change.name, []).append(change)
    return found


def trigger_words(changes: Sequence[ApiChange]) -> set[str]:
    """Code that one of the changes concerns holds one of these words."""
    return {
        each.keyword if each.form is Form.ARGUMENT and each.position is None else each.last_name for each in changes
    }


_CURATED = [*torch_changes.CHANGES, *torchvision_changes.CHANGES, *library_changes.CHANGES]
CHANGES = [*_CURATED, *_generated()]
REMOVALS = [change for change in CHANGES if change.removed]
_BY_NAME = _by_name(CHANGES)
