from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions, statements
from torchwise.fixes.fix import Changes, Fix, safe, unsafe
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Definition, Read, Value
from torchwise.flow.resolve import calls, kinds, objects, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.names import MODULE_WRAPPERS

_REPORT_FIELDS = frozenset({"missing_keys", "unexpected_keys", "count", "index"})
_RETURN_NOTHING = (Kind.OPTIMIZER, Kind.SCHEDULER, Kind.SCALER)


@rule(Severity.ERROR, on={"load_state_dict"}, fixes=["unassign", "split"])
def load_state_dict_assigned(call: Call) -> Iterator[Finding]:
    """The result of `load_state_dict` is used as if it were the model.

    ## Why it matters
    `load_state_dict` changes the Module in place and returns a report of missing and unexpected keys. For an
    optimizer or a scheduler it returns None. Calling that result, or one of the model's methods on it, raises.

    ## Example
    ```python
    model = nn.Linear(4, 2)
    model = model.load_state_dict(torch.load("weights.pt"))
    model.eval()
    ```

    ## Instead
    ```python
    model = nn.Linear(4, 2)
    model.load_state_dict(torch.load("weights.pt"))
    model.eval()
    ```

    ## Fix
    Keeps the model in the variable. It is safe only if we see the model made, and every use of the result raises.

    ## When to ignore
    When a library's class overrides `load_state_dict` to return itself.
    """
    if call.is_discarded or call.receiver is None or callee_name(call):
        return
    if any(calls.returned(frame) for frame in calls.callees(call)):
        return
    followed = uses.follow(call)
    found = [use for use in followed.uses if not use.wrapping]
    misuses = [use for use in found if _treats_as_object(use)]
    if not misuses:
        return
    kind = kinds.kind(call.receiver)
    is_known = kind is Kind.MODULE or kind in _RETURN_NOTHING
    if not is_known and kind is not Kind.UNKNOWN:
        return
    is_certain = is_known and any(Ref(call) in sources.sources(Ref(use.ref.value)) for use in misuses)
    always_raises = len(misuses) == len(followed.uses) and not any(purity.is_tried(use.consumer) for use in misuses)
    is_safe = always_raises and not followed.escapes and _is_made_in_sight(call.receiver)
    result = "None" if kind in _RETURN_NOTHING else "a report of the keys"
    yield Finding(
        call,
        f"`load_state_dict` returns {result}, not {quote(call.receiver)}, so using the result in its place fails",
        related=[Related(misuses[0].consumer, "The result is used here")],
        fixes=[_fix(call, found, is_safe=is_safe)],
        certainty=proven_if(is_certain),
    )


def _is_made_in_sight(model: Value) -> bool:
    """Otherwise its class may override the method."""
    made = objects.objects(model)
    return bool(made) and all(callee_name(each).startswith("torch.") or objects.class_of(each) for each in made)


def _treats_as_object(use: uses.Use) -> bool:
    consumer = use.consumer
    if isinstance(consumer, Attr):
        return consumer.name not in _REPORT_FIELDS and not consumer.name.startswith("_")
    return isinstance(consumer, Call) and (consumer.func is use.ref.value or callee_name(consumer) in MODULE_WRAPPERS)


def _fix(call: Call, found: list[uses.Use], *, is_safe: bool) -> Fix | None:
    holder, receiver, node = call.parent, call.receiver, call.statement.node
    if not (isinstance(holder, Definition) and holder.path and receiver and isinstance(node, cst.Assign)):
        return None
    is_whole = node.value is call.node and len(node.targets) == 1
    if not is_whole or any(getattr(use.consumer, "name", "") in _REPORT_FIELDS for use in found):
        return None
    make = safe if is_safe else unsafe
    if isinstance(receiver, Read) and receiver.path == holder.path:
        target = call.statement.place._replace(end=expressions.with_parentheses(call).start)
        return make("unassign", "Drop the assignment", expressions.replace(target, ""))
    return make("split", f"Assign the model to {quote(holder)}, then load it", _split(call, holder))


def _split(call: Call, holder: Definition) -> Changes:
    """`net = Net().load_state_dict(..)` to two statements."""
    assert call.receiver is not None
    is_read_by_arguments = any(getattr(each, "path", None) == holder.path for each in call.walk())
    is_plain = statements.is_on_own_line(call.statement) and expressions.with_parentheses(call) == call.place
    if is_read_by_arguments or not is_plain:
        return None
    line = f"\n{statements.indentation(call.statement)}{holder.text}"
    return expressions.insert_after(expressions.with_parentheses(call.receiver), line)
