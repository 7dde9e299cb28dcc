from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.ir.values import Binding, Call, Name, Read, Value
from torchwise.flow.resolve import layers
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule


@rule(Severity.WARNING)
def overwritten_result(binding: Binding) -> Iterator[Finding]:
    """A result is overwritten unread, by a statement that starts again from the same input.

    ## Why it matters
    The first step is skipped without a sign. This is the usual slip in a chain of steps: the second line reads the
    original input where it should read the result of the first.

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
    later = _overwriter(binding)
    subject = _input(value) if later else None
    if later is None or subject is None or subject.path == binding.name or _is_alternative(value, later.value):
        return
    again = next((each for each in later.value.walk() if _reads_same(each, subject)), None)
    is_placeholder = value.name.endswith("_like") or value.name.startswith(("new", "clone"))
    if (
        again
        and not is_placeholder
        and (purity.is_pure(value) or _is_layer(value))
        and not _may_be_read_elsewhere(binding)
    ):
        yield Finding(
            binding,
            f"{quote(binding)} is overwritten before it is read, so {quote(value)} has no effect",
            related=[Related(again, f"This reads {quote(again)} again, and the result overwrites {quote(binding)}")],
        )


def _is_plain(binding: Binding) -> bool:
    """Scripts often show one call after another under the same name."""
    node = binding.statement.node
    is_single = isinstance(node, cst.Assign) and len(node.targets) == 1 and node.value is binding.value.node
    return is_single and (not binding.function.is_module_level or bool(binding.loops()))


def _overwriter(binding: Binding) -> Binding | None:
    """The next assignment to the name, if it stands in the same suite."""
    later = next((each for each in binding.function.body.bindings_of(binding.name) if each.order > binding.order), None)
    return later if later and later.statement.siblings is binding.statement.siblings and _is_plain(later) else None


def _input(call: Call) -> Read | None:
    first = call.argument(0)
    return purity.input_of(call) or (first if isinstance(first, Read) and _is_layer(call) else None)


def _is_layer(call: Call) -> bool:
    layer = layers.called_layer(call)
    makers = [each.value for each in layers.called_objects(call)]
    may_write = any(isinstance(each, Call) and not (layer and layer.has_weights) and _has_flag(each) for each in makers)
    return layer is not None and not may_write


def _has_flag(maker: Call) -> bool:
    return "inplace" in maker.keywords or any(getattr(each, "value", None) is True for each in maker.args)


def _is_alternative(first: Call, second: Value) -> bool:
    """The second line redoes the same step, so the first is only left over."""
    return any(isinstance(each, Call) and each.name == first.name for each in second.walk())


def _reads_same(value: Value, subject: Read) -> bool:
    is_same = isinstance(value, Read) and value.path == subject.path and value.definitions == subject.definitions
    is_described = getattr(value.parent, "name", "") in ("shape", "size", "device", "dtype")
    return is_same and subject.path is not None and not is_described


def _may_be_read_elsewhere(binding: Binding) -> bool:
    function = binding.function
    if binding.name in function.body.shared_names or purity.may_probe(binding) or function.body.reads_of("locals"):
        return True
    nested = (inner for inner in function.with_nested() if inner is not function)
    return any(isinstance(read, Name) for inner in nested for read in inner.body.reads_of(binding.name))
