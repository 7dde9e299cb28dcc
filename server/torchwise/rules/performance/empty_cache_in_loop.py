from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import statements
from torchwise.fixes.fix import safe
from torchwise.flow.names import callee_name
from torchwise.flow.values import Branch, Call, Delete, Handler
from torchwise.rules.rule import Finding, Severity, quote, rule


@rule(Severity.HINT, on={"empty_cache"}, fixes=["remove"])
def empty_cache_in_loop(call: Call) -> Iterator[Finding]:
    """`torch.cuda.empty_cache()` runs on every turn of a loop.

    ## Why it matters
    It hands torch's cached blocks back to the driver, so the next turn has to allocate them again, which is slow.
    It frees no tensor that is still referred to, and it changes no result.

    ## Example
    ```python
    for batch in loader:
        train_step(batch)
        torch.cuda.empty_cache()
    ```

    ## Instead
    ```python
    for batch in loader:
        train_step(batch)
    ```

    ## When to ignore
    When another process needs the memory between turns, or you have measured that it helps against fragmentation.
    """
    loops = call.loops()
    if callee_name(call) != "torch.cuda.empty_cache" or not call.is_discarded or not loops:
        return
    is_occasional = any(isinstance(block, Branch | Handler) and loops[0].holds(block) for block in call.blocks())
    if is_occasional or any(isinstance(value, Delete) for value in loops[0].contents()):
        return
    yield Finding(
        call,
        f"{quote(call)} on every turn makes later allocations slower, and frees no tensor that is still in use",
        fixes=[safe("remove", "Remove the call", statements.remove(call.statement))],
    )
