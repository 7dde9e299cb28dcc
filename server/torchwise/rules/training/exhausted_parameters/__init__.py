from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.ir.values import Call, Element, Read, Return, Value
from torchwise.flow.resolve import calls, kinds, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.rules.training.exhausted_parameters import iterators
from torchwise.spec.kinds import Kind
from torchwise.spec.names import LOOKALIKES


@rule(Severity.WARNING, on={"parameters", "named_parameters"}, fixes=["list"])
def exhausted_parameters(call: Call) -> Iterator[Finding]:
    """An iterator over a model's parameters is used again after it has run out.

    ## Why it matters
    `parameters()` returns a generator, and `filter`, `chain` and generator expressions over it are one-shot too. The
    second user gets nothing: gradient clipping clips no gradient, a loop does not run, and an optimizer raises or
    gets an empty group.

    ## Example
    ```python
    params = filter(lambda p: p.requires_grad, model.parameters())
    optimizer = torch.optim.Adam(params)
    nn.utils.clip_grad_norm_(params, 1.0)
    ```

    ## Instead
    ```python
    params = list(filter(lambda p: p.requires_grad, model.parameters()))
    optimizer = torch.optim.Adam(params)
    nn.utils.clip_grad_norm_(params, 1.0)
    ```

    ## When to ignore
    When the model's class overrides `parameters` to return a list.
    """
    iterator = iterators.outermost(call)
    if call.receiver is None or callee_name(call) or not _is_only_source(call, iterator):
        return
    taker = iterator.parent
    if isinstance(taker, Element) or (isinstance(taker, Call) and callee_name(taker) not in ("", "dict")):
        return
    found = uses.follow(
        iterator, lambda use: [use.ref.at(lazy)] if (lazy := iterators.wrapper_of(use.ref.value)) else []
    )
    drains = sorted(filter(iterators.drains, found.uses), key=lambda use: use.consumer.order)
    if not drains or not _is_generator(call):
        return
    for use in drains:
        is_fresh = use.consumer.statement is iterator.statement or isinstance(taker, Return)
        if not isinstance(use.ref.value, Read) and is_fresh:
            continue  # it is made anew for this use
        if iterator.guards() and use.ref.frame is None and use.consumer.function is not iterator.function:
            continue  # this call of the function may not have made it
        if not iterators.may_be_converted(use.ref) and (first := iterators.earlier_drain(use, drains, iterator)):
            yield _finding(iterator, use, first, is_stepped=any(map(_needs_iterator, found.uses)))
            return


def _finding(iterator: Value, use: uses.Use, first: uses.Use, *, is_stepped: bool) -> Finding:
    value = use.ref.value
    is_here = value.function.module is iterator.function.module
    when = "an earlier turn of the loop" if first.consumer is use.consumer else "an earlier use"
    is_generator = isinstance(iterator.node, cst.GeneratorExp) and iterator.node.lpar
    wrapped = expressions.with_parentheses(iterator)
    edit = expressions.insert_before(wrapped, "list") if is_generator else expressions.wrap_in_call(iterator, "list")
    return Finding(
        value if is_here else iterator,
        f"{quote(value)} yields no parameters: it is a one-shot iterator, and {when} has run through it",
        related=[
            Related(iterator, "The iterator is made here"),
            Related(first.ref, "It runs out here"),
            Related(value, "It is used again here"),
        ],
        fixes=[unsafe("list", "Keep the parameters in a list", None if is_stepped else edit)],
    )


def _needs_iterator(use: uses.Use) -> bool:
    """A list has neither `next` nor a generator's methods."""
    return not use.wrapping and (callee_name(use.consumer) == "next" or use.method_call is not None)


def _is_only_source(call: Call, iterator: Value) -> bool:
    """Of `chain(a.parameters(), b.parameters())`, the first call speaks for both."""
    inner = (each for each in iterator.walk() if isinstance(each, Call) and each.name == call.name)
    return next(inner, call) is call


def _is_generator(call: Call) -> bool:
    assert call.receiver is not None
    if frames := calls.callees(call):
        return all(frame.function.body.is_generator for frame in frames)
    is_torch = not any(call.function.module.mentioning(word) for word in LOOKALIKES)
    return is_torch and kinds.kind(call.receiver) in (Kind.MODULE, Kind.UNKNOWN)
