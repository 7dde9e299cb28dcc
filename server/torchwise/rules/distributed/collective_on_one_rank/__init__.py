from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.flow.control import ranks
from torchwise.flow.control.ranks import Side
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Branch, Call, Defined, Value
from torchwise.flow.resolve import roles
from torchwise.flow.resolve.library_objects import member_name
from torchwise.rules.distributed.collective_on_one_rank.collectives import Reach, may_lead_to_collective, reached
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec import frameworks as spec


@rule(Severity.WARNING, needs={"if", *spec.ONE_RANK_DECORATOR_NAMES})
def collective_on_one_rank(scope: Branch | Function) -> Iterator[Finding]:
    """A call that needs every rank is reached by only some of them.

    ## Why it matters
    `all_reduce`, `barrier` and the other collectives return only when every process has called them. Under a test of
    the rank, one process waits until the timeout, or pairs up with an unrelated call and exchanges the wrong data.
    The error, if there is one, shows on an innocent line of another process.

    Many calls hold a collective: Accelerate's `gather`, Lightning's `log(..., sync_dist=True)` and `save_checkpoint`,
    a metric's `compute`, and the full `state_dict` of an FSDP model.

    ## Example
    ```python
    import torch.distributed as dist

    if dist.get_rank() == 0:
        dist.all_reduce(total)
        print(total)
    ```

    ## Instead
    ```python
    import torch.distributed as dist

    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(total)
    ```

    ## When to ignore
    When the other ranks make the matching call in another file. One in the `else`, or under the opposite test in the
    same file, is seen. A call with a process group is not reported.
    """
    if not ranks.has_ranks():
        return
    if isinstance(scope, Function):
        cause = next(filter(_is_one_rank_decorator, scope.body.decorators), None)
        calls, side = scope.body.calls if cause else [], Side.FIRST
    elif (calls := _calls_under(scope)) and (only := ranks.only_side(Ref(scope))):
        cause, side = scope.test, only
    else:
        return
    found = [each for each in reached(calls, side) if not _is_matched(each, scope, side)]
    if found and cause and not roles.is_test(cause.function):
        site, collective = found[0]
        inner = "" if site is collective.value else f" calls {quote(collective)}, which"
        who = "only the first rank gets" if side is Side.FIRST else "the first rank never gets"
        yield Finding(
            site,
            f"{quote(site)}{inner} waits for every rank, but {who} here; call it on all ranks",
            related=[Related(cause, "The ranks part here", is_witness=False), Related(collective, "The collective")],
        )


def _is_one_rank_decorator(value: Value) -> bool:
    is_named = getattr(value, "name", "") in spec.ONE_RANK_DECORATOR_NAMES
    return is_named and spec.runs_on_one_rank(member_name(Ref(value)))


def _calls_under(branch: Branch) -> list[Call]:
    """Those inside it, and those after it where the other way leaves. A way that raises states a precondition."""
    statement = branch.statement
    if isinstance(statement.node, cst.Assert):
        return []
    calls = [each for each in branch.contents() if isinstance(each, Call)]
    if isinstance(statement.node, cst.If) and not _raises(statement.node):
        for later in statement.and_later():
            if later is not statement and branch not in later.guards:
                break
            calls += [each for each in later.walk() if isinstance(each, Call)] if later is not statement else []
    return list(filter(may_lead_to_collective, calls))


def _deferred(branch: Branch) -> list[Call]:
    """The calls in the functions that it defines, which a server or a thread may run."""
    defined = (each.target for each in branch.contents() if isinstance(each, Defined))
    functions = (inner for each in defined if isinstance(each, Function) for inner in each.with_nested())
    return [call for each in functions for call in each.body.calls if may_lead_to_collective(call)]


def _raises(node: cst.If) -> bool:
    suites = (each for each in (node.body, node.orelse and node.orelse.body) if each)
    lines = (each.body[-1] for each in suites)
    return any(
        isinstance(line.body[-1] if isinstance(line, cst.SimpleStatementLine) else line, cst.Raise) for line in lines
    )


def _is_matched(reach: Reach, scope: Branch | Function, side: Side) -> bool:
    """The other side runs a collective in the same `if`, or one of the same name under a test of its own."""
    other = Side.OTHERS if side is Side.FIRST else Side.FIRST
    function = scope if isinstance(scope, Function) else scope.function
    if isinstance(scope, Branch):
        twins = (each for each in scope.statement.values if isinstance(each, Branch) and each.test is scope.test)
        possible = (call for each in twins if each is not scope for call in (*_calls_under(each), *_deferred(each)))
        if any(reached(possible, other, is_certain=False)):
            return True
    name = getattr(reach.collective.value, "name", "")
    roots = (root for word in (name, reach.site.name) for root in function.module.mentioning(word))
    for inner in dict.fromkeys([function, *(each for root in roots for each in root.with_nested())]):
        for branch in (each for each in inner.body.values if isinstance(each, Branch)):
            if (calls := _calls_under(branch)) and ranks.only_side(Ref(branch)) is other:
                theirs = reached(calls, other, is_certain=False)
                if any(getattr(each.collective.value, "name", "") == name for each in theirs):
                    return True
    return False
