from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes.modernise import modernise
from torchwise.flow.control.retired import RetiredUse, retired_uses
from torchwise.flow.ir.values import Attr, Name
from torchwise.rules.rule import Finding, Severity, quote, rule
from torchwise.spec.releases.api_change import Form
from torchwise.spec.releases.deprecations import CHANGES, trigger_words


@rule(
    Severity.HINT,
    on={change.last_name for change in CHANGES},
    needs=trigger_words(CHANGES),
    fixes=["replace", "arguments", "unwrap"],
    yields_to=["graph-broken"],
)
def deprecated_api(read: Name | Attr) -> Iterator[Finding]:
    """A function, class or argument is deprecated in the torch, torchvision, transformers or Lightning that you use.

    ## Why it matters
    It still works, often with a warning, but a later release may remove it. The rule follows the `torch-version`
    setting, else the installed torch, else the project's pins, so that it suggests no replacement that you lack.

    ## Example
    ```python
    scaler = torch.cuda.amp.GradScaler()
    criterion = nn.MSELoss(size_average=False)
    ```

    ## Instead
    ```python
    scaler = torch.amp.GradScaler("cuda")
    criterion = nn.MSELoss(reduction="sum")
    ```

    ## Fix
    There is one where the replacement is mechanical. `Variable(t)` becomes `t.detach()`, since that is what it does.
    `pretrained=True` becomes the weights that it has always loaded, which are not always the `DEFAULT` ones.
    `autocast` is given its old dtype wherever another `autocast` may stand around it.

    It is safe where the results are the same. It is unsafe for `weight_norm`, `torch.norm` and `stft`, for an object
    that another library is given, and, if nothing gives the version of torch, for all that was deprecated from 1.0 on.
    There is none where other code needs the old API: an `isinstance` test, `remove_weight_norm`, or `weight_g`.

    ## When to ignore
    When the code must also run on a torch that lacks the replacement. Set `torch-version` to the oldest one that you
    support. Code under a test of the version, `hasattr` or `except AttributeError` is not reported.
    """
    uses = [use for use in retired_uses(read) if not use.is_removed]
    # `size_average` and `reduce` share one replacement.
    for use in {use.change.advice: use for use in reversed(uses)}.values():
        message = f"{_fault(use)}; {use.change.advice}"
        yield Finding(use.argument or read, message, fixes=modernise(use), certainty=use.certainty)


def _fault(use: RetiredUse) -> str:
    change, name = use.change, quote(use.read)
    if "._utils." in change.name:
        return f"{name} comes from a private module"
    subject = {
        Form.ARGUMENT: f"`{change.keyword}` of {name}",
        Form.OMISSION: f"{name} without `{change.keyword}`",
        Form.SIGNATURE: f"This order of arguments to `{change.last_name}`",
    }
    return f"{subject.get(change.form, name)} is deprecated since {change.release(change.deprecated)}"
