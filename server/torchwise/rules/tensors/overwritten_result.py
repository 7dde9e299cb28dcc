from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.ir.values import Binding, Call, Name, Read, Value
from torchwise.flow.resolve import roles
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.shapes import BARE_REDUCTIONS, CONVERSIONS, REARRANGING, REDUCTIONS, TAKE_ONLY_SHAPE

_SORTS = (REARRANGING, REDUCTIONS | BARE_REDUCTIONS)


@rule(Severity.WARNING)
def overwritten_result(binding: Binding) -> Iterator[Finding]:
    """A result is overwritten unread, by a statement that starts again from the same input.

    ## Why it matters
    The first step is skipped without a sign. This is the usual slip in a chain of steps: the second line reads the
    original input where it should read the result of the first.

    It is only a hint where the lost step is a conversion, or of the same sort as the step that replaces it.

    ## Example
    ```python
    def forward(self, features):
        x = F.dropout(features, training=self.training)
        x = self.linear(features)
        return x
    ```

    ## Instead
    ```python
    def forward(self, features):
        x = F.dropout(features, training=self.training)
        x = self.linear(x)
        return x
    ```

    ## When to ignore
    When the two lines show alternatives. Naming the first result `_` says so.
    """
    value = binding.value
    if binding.reads or binding.name.startswith("_") or not isinstance(value, Call) or not _is_plain(binding):
        return
    later = next((each for each in binding.function.body.bindings_of(binding.name) if each.order > binding.order), None)
    if later is None or later.statement.siblings is not binding.statement.siblings or not _is_plain(later):
        return
    subject = purity.input_of(value) if purity.is_pure(value) else purity.layer_input(value)
    if subject is None or subject.path == binding.name or _may_be_read_elsewhere(binding):
        return
    again = next((each for each in later.value.walk() if _reads_same(each, subject)), None)
    lost = {getattr(each, "name", "") for each in purity.steps_of(value)}
    redone = {each.name for each in later.value.walk() if isinstance(each, Call)}
    if again and value.name not in redone and not _is_placeholder(lost):
        is_left_over = lost <= {*CONVERSIONS, "contiguous"} or any(
            lost <= sort and redone and redone <= sort for sort in _SORTS
        )
        yield Finding(
            binding,
            f"{quote(binding)} is overwritten before it is read, so the result of {quote(value)} is lost",
            related=[Related(again, f"This reads {quote(again)} again, and the result overwrites {quote(binding)}")],
            severity=Severity.HINT if is_left_over else None,
        )


def _is_plain(binding: Binding) -> bool:
    """Scripts often show one call after another under the same name."""
    node = binding.statement.node
    is_single = isinstance(node, cst.Assign) and len(node.targets) == 1 and node.value is binding.value.node
    return is_single and (not binding.function.is_module_level or bool(binding.loops()))


def _is_placeholder(steps: set[str]) -> bool:
    """They only copy the input, or take no more than its shape."""
    return bool(steps & TAKE_ONLY_SHAPE) or ("clone" in steps and steps <= CONVERSIONS)


def _reads_same(value: Value, subject: Read) -> bool:
    is_same = isinstance(value, Read) and value.path == subject.path and value.definitions == subject.definitions
    is_described = getattr(value.parent, "name", "") in ("shape", "size", "device", "dtype")
    return is_same and subject.path is not None and not is_described


def _may_be_read_elsewhere(binding: Binding) -> bool:
    function = binding.function
    if binding.name in function.body.shared_names or function.body.reads_of("locals"):
        return True
    nested = (inner for inner in function.with_nested() if inner is not function)
    is_captured = any(isinstance(read, Name) for inner in nested for read in inner.body.reads_of(binding.name))
    return is_captured or purity.is_tried(binding) or roles.is_test(function)
