from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.modernise import modernise
from torchwise.flow.control.retired import RetiredUse, retired_uses
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.values import Attr, Imported, Name, Value
from torchwise.flow.resolve import constants
from torchwise.rules.repeats import hint_if_repeated
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.releases.api_change import Form
from torchwise.spec.releases.deprecations import REMOVALS, trigger_words


@rule(
    Severity.ERROR,
    on={change.last_name for change in REMOVALS},
    needs=trigger_words(REMOVALS),
    fixes=["replace", "arguments"],
)
def removed_api(read: Name | Attr | Imported) -> Iterator[Finding]:
    """A function, module or argument is gone from the torch, torchvision, transformers or Lightning that you use.

    ## Why it matters
    The line raises when it runs. A few removed functions, such as `torch.symeig`, can still be imported and pass
    `hasattr`, and fail only when they are called.

    The version comes from the `torch-version` setting, else the installed torch, else the project's pins. For a range,
    the API must be gone from all of it. If nothing gives a version, the newest is assumed. The first use of an API
    in a file is then a warning, and the others are hints. For transformers and Lightning it is the installed version,
    unless the project's pins rule that out.

    ## Example
    ```python
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, verbose=True)
    ```

    ## Instead
    ```python
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    ```

    ## Fix
    There is one where the replacement takes the same arguments and gives the same results. Otherwise the message says
    how it differs. It is safe if the version is known, except for `stft`, whose signal may be complex.

    ## When to ignore
    When the code runs on an older torch than the one installed: set `torch-version`. Code under a test of the version,
    `hasattr` or `except AttributeError` is not reported.
    """
    for use in _failing_uses(read):
        change = use.change
        assert change.removed is not None
        message = f"{_subject(use)} was removed in {change.release(change.removed)}; {change.advice}"
        # `stft` still takes a complex signal without `return_complex`.
        certainty = min(use.certainty, proven_if(change.form is not Form.OMISSION))
        level = None if use.certainty is Certainty.PROVEN else _level_if_presumed(use)
        yield Finding(use.argument or read, message, fixes=modernise(use), severity=level, certainty=certainty)


def _failing_uses(read: Value) -> list[RetiredUse]:
    """Of the names in one import, the first that is gone."""
    assert isinstance(read, Name | Attr | Imported)
    found = [use for use in retired_uses(read) if use.is_removed]
    earlier = (each for each in read.statement.values if isinstance(each, Imported) and each.order < read.order)
    return [] if not found or constants.is_dead(read) or any(map(retired_uses, earlier)) else found


def _level_if_presumed(use: RetiredUse) -> Severity | None:
    name = use.change.last_name
    if use.call and use.argument and use.argument is not _failing_uses(use.read)[0].argument:
        return Severity.HINT  # one call, written for an older release

    def has_same_cause(other: Value) -> bool:
        found = _failing_uses(other) if isinstance(other, Name | Attr) and other.name == name else ()
        return any(each.change is use.change for each in found)

    return hint_if_repeated(use.read, name, has_same_cause)


def _subject(use: RetiredUse) -> str:
    if use.change.form is Form.ARGUMENT:
        return f"`{use.change.keyword}` of {quote(use.read)}"
    if use.change.form is Form.OMISSION:
        return f"The default of `{use.change.keyword}` in {quote(use.read)}"
    return f"`{use.change.name}`" if isinstance(use.read, Imported) else quote(use.read)
