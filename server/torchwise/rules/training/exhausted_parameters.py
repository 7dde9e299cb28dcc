from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import unsafe
from torchwise.flow.control import nesting, paths
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Collection, Definition, Element, Loop, Read, Return, Value
from torchwise.flow.resolve import calls, kinds, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.names import LOOKALIKES

_LAZY = frozenset({"filter", "map", "zip", "enumerate", "iter", "itertools.chain"})
_DRAINING = frozenset(
    {"list", "tuple", "set", "dict", "sum", "sorted", "max", "min", "collections.OrderedDict", "torch.autograd.grad"}
    | {"torch.nn.ParameterList", "torch.nn.utils.parameters_to_vector", "torch.nn.utils.vector_to_parameters"}
    | {"torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_norm", "torch.nn.utils.clip_grad_value_"}
)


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
    iterator = _outermost(call)
    if call.receiver is None or callee_name(call) or not _is_only_source(call, iterator):
        return
    taker = iterator.parent
    if isinstance(taker, Element) or (isinstance(taker, Call) and callee_name(taker) not in ("", "dict")):
        return
    found = uses.follow(iterator, lambda use: [use.ref.at(lazy)] if (lazy := _wrapper_of(use.ref.value)) else [])
    drains = sorted(filter(_drains, found.uses), key=lambda use: use.consumer.order)
    if not drains or not _is_generator(call):
        return
    for use in drains:
        is_fresh = use.consumer.statement is iterator.statement or isinstance(taker, Return)
        if not isinstance(use.ref.value, Read) and is_fresh:
            continue  # it is made anew for this use
        if iterator.guards() and use.ref.frame is None and use.consumer.function is not iterator.function:
            continue  # this call of the function may not have made it
        if not _may_be_converted(use.ref) and (first := _earlier_drain(use, drains, iterator)):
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


def _outermost(value: Value) -> Value:
    while wrapper := _wrapper_of(value):
        value = wrapper
    return value


def _wrapper_of(value: Value) -> Value | None:
    """The lazy iterator that is built directly on this one."""
    use = value.parent
    if isinstance(use, Call):
        return use if value in use.args and callee_name(use) in _LAZY else None
    loop = _loop_over(use)
    if loop and isinstance(loop.node, cst.CompFor):
        for each in loop.statement.values:
            if (
                isinstance(each, Collection)
                and each.form == "generator"
                and getattr(each.node, "for_in", 0) is loop.node
            ):
                return each
    return None


def _loop_over(element: Value | None) -> Loop | None:
    loops = element.statement.values if isinstance(element, Element) else ()
    return next((each for each in loops if isinstance(each, Loop) and each.element is element), None)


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


def _drains(use: uses.Use) -> bool:
    consumer = use.consumer
    if isinstance(consumer, Call) and use.passed_to:
        if kinds.kind(use.ref.at(consumer)) is Kind.OPTIMIZER or consumer.name == "add_param_group":
            return not use.wrapping or use.wrapping[0] == "params"
        return not use.wrapping and callee_name(consumer) in _DRAINING
    if use.wrapping or not isinstance(consumer, Element) or _wrapper_of(use.ref.value):
        return False
    loop = _loop_over(consumer)
    return loop is None or not _may_stop_early(loop)


def _may_stop_early(loop: Loop) -> bool:
    returns = any(isinstance(each, Return) and not each.is_yield for each in loop.contents())
    return returns or (loop.function.mentions("break") and "break" in loop.statement.place.text)


def _earlier_drain(use: uses.Use, drains: Sequence[uses.Use], iterator: Value) -> uses.Use | None:
    """The use that has run through the same iterator on some path to this one."""
    start, made = _step(use), paths.step_of(iterator)
    # A loop's head comes round on each of its turns, so the search cannot tell whether the loop starts again.
    others = [each for each in drains if each is not use or not isinstance(start.value, Loop)]

    def drained_at(step: Ref) -> uses.Use | None:
        here = (each for each in others if _step(each).value is step.value)
        return next((each for each in here if each.ref.frame in (None, step.frame)), None)

    def is_hit(step: Ref) -> bool:
        return step.value is made or bool(drained_at(step)) or _replaces(step, use.ref.value, iterator)

    hits = paths.look_back(start, is_hit).hits
    if earlier := next(filter(None, map(drained_at, hits)), None):
        return earlier
    if len(sources.local_sources(use.ref)) != 1:
        return None
    if isinstance(start.value, Loop) and _starts_again(start, use.ref, iterator):
        return use
    if hits or use.ref.frame or use.consumer.function is iterator.function:
        return None
    # An attribute or a global outlives the function that made it, whoever calls this one.
    at_once = (each for each in drains if each.consumer.function is iterator.function)
    return next((each for each in at_once if set(each.consumer.guards()) <= set(iterator.guards())), None)


def _may_be_converted(ref: Ref) -> bool:
    """`if not isinstance(params, list): params = list(params)` leaves no path for the iterator itself."""
    assigned = [each for each in getattr(ref.value, "definitions", ()) if each and each.guards()]
    return any(callee_name(each.value) in ("list", "tuple") for each in assigned)


def _step(use: uses.Use) -> Ref:
    return use.ref.at(_loop_over(use.consumer) or paths.step_of(use.consumer))


def _starts_again(loop: Ref, read: Ref, iterator: Value) -> bool:
    """A loop around it repeats it, and makes no new iterator."""
    makers = [iterator, *(each.value for each in sources.trail(read) if isinstance(each.value, Call | Collection))]
    around = (outer for site in nesting.sites(loop) for outer in site.value.loops())
    return any(not any(map(outer.holds, makers)) for outer in around)


def _replaces(step: Ref, read: Value, iterator: Value) -> bool:
    """It gives the name that is read another value, as `params = list(params)` does."""
    definition = step.value
    if not (isinstance(definition, Definition) and isinstance(read, Read) and definition.path == read.path):
        return False
    origins = [each.value for each in sources.sources(step)]
    return iterator not in origins and not any(callee_name(each) in _LAZY for each in origins)
