from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Attr, Call, Name, Op, Statement, Value
from torchwise.flow.resolve import kinds, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import checks, purity, scalars
from torchwise.rules.misfits import traced_besides
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.shapes import SHAPE_QUERIES
from torchwise.spec.shapes.faults import Flaw
from torchwise.spec.topics import Topic, suggests


@rule(Severity.ERROR, on={"item"}, fixes=["tolist", "reduce"])
def item_on_non_scalar(subject: Call | Function | Statement) -> Iterator[Finding]:
    """`.item()` is called on a tensor with several elements.

    ## Why it matters
    `.item()` turns exactly one element into a Python number, and raises for any other count. Code that was written
    for a batch size of 1 breaks this way when the batch grows.

    ## Example
    ```python
    scores = torch.randn(8, 3)
    print(scores.argmax(dim=1).item())
    ```

    ## Instead
    ```python
    scores = torch.randn(8, 3)
    print(scores.argmax(dim=1).tolist())
    ```

    ## Fix
    Uses `.tolist()` where the result is only printed or collected, and sums first where it is added to a total.

    ## When to ignore
    When the DataLoader's dataset has a single sample, so that its batches are smaller than they say.
    """
    if isinstance(subject, Call):
        return _by_its_sources(subject)
    return traced_besides(subject, Flaw.ITEM, _by_its_sources, _fixes)


def _by_its_sources(call: Call) -> Iterator[Finding]:
    if call.receiver is None or call.arguments:
        return
    origin = scalars.several_elements(call.receiver)
    if origin and not (purity.is_tried(call) or _is_size_tested(call, origin.value)):
        is_loader = callee_name(origin).endswith("DataLoader")
        yield Finding(
            call,
            f"{quote(call.receiver)} has {'an element for each sample of a batch' if is_loader else 'several elements'}"
            ", but `.item()` needs exactly one",
            related=[Related(origin, "The batch size is set here" if is_loader else "It gets its size here")],
            fixes=_fixes(call),
        )


def _is_size_tested(call: Call, origin: Value) -> bool:
    """A condition looks at a shape, or at what the maker of the tensor or of its loader was given as a size."""
    given = origin.arguments if isinstance(origin, Call) else []
    sizes = {each.name for each in given if isinstance(each, Name | Attr) and kinds.kind(each) is Kind.NUMBER}
    names = checks.names_tested(call)
    return any(name in sizes or name in SHAPE_QUERIES or suggests(name, Topic.BATCH_SIZE) for name in names)


def _fixes(call: Call) -> list[Fix | None]:
    taken = [use.consumer for use in uses.follow(call).uses]
    if call.receiver and taken and all(isinstance(each, Op) and each.operator in ("+", "/", "*") for each in taken):
        return [unsafe("reduce", "Sum the elements first", expressions.append(call.receiver, ".sum()"))]
    if all(callee_name(each) in ("print", "str", "len") or _is_plain_field(each.node) for each in taken):
        return [unsafe("tolist", "Use `.tolist()`", expressions.rename(call, "tolist"))]
    return []


def _is_plain_field(node: cst.CSTNode) -> bool:
    """A format such as `:.3f` does not take a list."""
    from libcst import matchers as m

    plain = m.FormattedStringText() | m.FormattedStringExpression(format_spec=None)
    return m.matches(node, m.FormattedString(parts=[m.ZeroOrMore(plain)]))
