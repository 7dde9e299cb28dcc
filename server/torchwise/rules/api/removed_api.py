from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.modernise import modernise
from torchwise.flow.control.retired import RetiredUse, retired_uses
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.values import Attr, Imported, Name
from torchwise.flow.resolve import constants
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
    """A function, module or argument no longer exists in the torch or torchvision that you use.

    ## Why it matters
    The line raises when it runs. A few removed functions, such as `torch.symeig`, can still be imported and pass
    `hasattr`, and fail only when they are called.

    The version comes from the `torch-version` setting, else the installed torch, else the project's pins. For a range,
    the API must be gone from all of it. If nothing gives a version, the newest is assumed and this is a warning.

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
    for use in retired_uses(read):
        change = use.change
        if not (change.removed and use.is_removed) or constants.is_dead(read) or _is_repeated(read):
            continue
        message = f"{_subject(use)} was removed in {change.release(change.removed)}; {change.advice}"
        # `stft` still takes a complex signal without `return_complex`.
        certainty = min(use.certainty, proven_if(change.form is not Form.OMISSION))
        yield Finding(use.argument or read, message, fixes=modernise(use), certainty=certainty)


def _is_repeated(read: Name | Attr | Imported) -> bool:
    """An earlier name of the same import already fails."""
    earlier = (each for each in read.statement.values if isinstance(each, Imported) and each.order < read.order)
    return any(map(retired_uses, earlier))


def _subject(use: RetiredUse) -> str:
    if use.change.form is Form.ARGUMENT:
        return f"`{use.change.keyword}` of {quote(use.read)}"
    if use.change.form is Form.OMISSION:
        return f"The default of `{use.change.keyword}` in {quote(use.read)}"
    return f"`{use.change.name}`" if isinstance(use.read, Imported) else quote(use.read)
