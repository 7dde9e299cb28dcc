from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from torchwise.fixes import statements
from torchwise.fixes.fix import safe
from torchwise.flow.devices import device_tests
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Branch, Call, Definition, Delete, Handler, Loop, Statement, Value
from torchwise.flow.resolve import callers, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import effects
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.tables.operations import TENSOR_METHODS

_BATCH_HOOKS = ("training_step", "validation_step", "on_train_batch_start", "on_train_batch_end", "on_step_end")
_CACHE_GAUGES = ("memory_reserved", "max_memory_reserved", "memory_stats", "memory_summary", "mem_get_info")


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

    ## Fix
    Removes the call, and an `if` around it that does nothing else. It is unsafe where the call may have a purpose: in
    a helper that may also run outside a loop, or in a file that reads how much memory is reserved.

    ## When to ignore
    When another process needs the memory between turns, or you have measured that it helps against fragmentation.
    """
    if callee_name(call) != "torch.cuda.empty_cache" or not call.is_discarded or _is_occasional(call):
        return
    sites = [call] if call.loops() else [frame.call for frame in callers.callers(call.function).frames if frame.call]
    repeated = [
        site
        for site in sites
        if site.loops() and not _is_occasional(site) and not _has_purpose(site.loops()[0].contents())
    ]
    is_hook = call.function.name in _BATCH_HOOKS and roles.is_framework_method(call.function)
    if not (repeated or is_hook) or (not call.loops() and _has_purpose(call.function.body.values)):
        return
    is_always = len(repeated) == len(sites) and (call.loops() or callers.callers(call.function).is_complete)
    is_gauged = any(map(call.function.module.mentioning, _CACHE_GAUGES))
    yield Finding(
        call,
        f"{quote(call)} on every turn makes later allocations slower, and frees no tensor that is still in use",
        related=[Related(site, "called in a loop here") for site in repeated[:1]],
        fixes=[safe("remove", "Remove the call", statements.remove(_with_its_guard(call)))],
        certainty=proven_if((is_hook or is_always) and not is_gauged),
    )


def _is_occasional(call: Call) -> bool:
    """A handler or a condition, other than that there is a GPU, stands between it and its loop."""
    for block in call.blocks():
        if isinstance(block, Loop):
            return False
        if isinstance(block, Handler) or (isinstance(block, Branch) and not _tests_for_gpu(block)):
            return True
    return False


def _tests_for_gpu(branch: Branch) -> bool:
    tests = [(Ref(test), outcome) for test, outcome in constants.implied(branch.test, branch.taken)]
    is_about_gpu = all(device_tests.reads_device(test) for test, _ in tests)
    return is_about_gpu and any(device_tests.outcome_on_gpu(test) is outcome for test, outcome in tests)


def _has_purpose(turn: Sequence[Value]) -> bool:
    """The turn replaces a model, measures memory, or probes how much of it there is."""
    return any(
        isinstance(value, Handler)
        or (isinstance(value, Delete) and _may_hold_model(value.target))
        or (isinstance(value, Call) and "mem" in callee_name(value).partition("torch.")[2])
        or (isinstance(value, Definition) and isinstance(value.value, Call) and _builds_model(value))
        for value in turn
    )


def _may_hold_model(deleted: Value) -> bool:
    """A batch, or what a model made of it, does not."""
    if kinds.kind(deleted) is not Kind.UNKNOWN:
        return kinds.kind(deleted) is not Kind.TENSOR
    made = [each.value for each in sources.local_sources(deleted)]
    return any(
        isinstance(each, Call) and each.name not in TENSOR_METHODS and not kinds.is_module(each.func) for each in made
    )


def _builds_model(assignment: Definition) -> bool:
    loop = next(iter(assignment.loops()), None)
    made = objects.objects(assignment) if kinds.is_module(assignment) else ()
    return any(each.frame or loop is None or loop.holds(each.value) for each in made)


def _with_its_guard(call: Call) -> Statement:
    """The `if` around it, where that would be left empty and its test has no effect."""
    statement, outer = call.statement, call.statement.parent
    is_alone = len(statement.siblings) == 1 and outer and isinstance(outer.node, cst.If) and not outer.node.orelse
    is_spare = outer and is_alone and statements.is_on_own_line(outer) and effects.only_reads(outer.values)
    return outer if outer and is_spare else statement
