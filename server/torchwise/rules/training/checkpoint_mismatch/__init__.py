from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Call, Const, Item
from torchwise.flow.resolve import calls, constants, kinds, roles, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.resolve.uses import Use
from torchwise.rules.rule import Finding, Related, Severity, place_of, quote, rule
from torchwise.rules.training.checkpoint_mismatch.contents import (
    Content,
    content,
    holding_attribute,
    is_left_as_it_is,
    prefixes,
)
from torchwise.rules.training.checkpoint_mismatch.files import saves_for
from torchwise.spec.kinds import Kind
from torchwise.spec.training_stack import LOADERS, TRAINER_STATE_KEY

_MODULE_METHODS = ("eval", "train", "to", "cuda", "cpu", "parameters")


@rule(Severity.ERROR, on={"load", "load_file", "load_state_dict"}, fixes=["select", "unwrap"])
def checkpoint_mismatch(call: Call) -> Iterator[Finding]:
    """What is loaded from a checkpoint is not what was saved to it: a wrapper's prefix, a nested dict, a missing key.

    ## Why it matters

    DataParallel and DDP put `module.` before every key of their state, and `torch.compile` puts `_orig_mod.` there. A
    bare model refuses such keys. It also refuses a dict that holds its state beside other things. The error comes only
    when the file is loaded, often long after training. With `strict=False` there is none, and nothing is loaded.

    It is a warning where the load may read a file that another program has written.

    ## Example

    ```python
    model = nn.Linear(8, 2)
    torch.save({"epoch": 3, "model": model.state_dict()}, "last.pt")
    model.load_state_dict(torch.load("last.pt"))
    ```

    ## Instead

    ```python
    model = nn.Linear(8, 2)
    torch.save({"epoch": 3, "model": model.state_dict()}, "last.pt")
    model.load_state_dict(torch.load("last.pt")["model"])
    ```

    ## Fix

    Selects the entry that holds the state, or loads into the Module inside a wrapper. Both are unsafe, since another
    program may write the file. There is none for a prefix in the file: save `model.module.state_dict()` instead.

    ## When to ignore

    When another program replaces the file between the save and the load.
    """
    if roles.is_test(call.function):
        return
    if callee_name(call) in LOADERS:
        found = (finding for each in nesting.contexts(call) for finding in _from_file(each))
        yield from {place_of(each.at): each for each in found}.values()
    elif call.name == "load_state_dict" and isinstance(given := call.argument(0, "state_dict"), Call):
        saved = content(given) if given.name == "state_dict" else None
        yield from filter(None, [saved and _into_state(Ref(given), call, saved)])


def _from_file(load: Ref) -> Iterator[Finding]:
    """What goes wrong with each of the saves that may have written the file."""
    saves = saves_for(load)
    contents = [content(each.content) if each.content else Content(state_key=TRAINER_STATE_KEY) for each in saves]
    if not saves or not all(contents):
        return
    first, *others = (list(_misuses(load, each)) for each in contents if each)
    for finding in first:
        if all(any(each.at == finding.at for each in other) for other in others):
            is_here = place_of(finding.at).unit.path == load.value.function.module.path
            yield replace(
                finding,
                at=finding.at if is_here else load,
                related=[Related(saves[0].at, "The file is written here", saves[0].certainty is Certainty.PROVEN)],
                certainty=min(finding.certainty, max(each.certainty for each in saves)),
                witnesses=[load, finding.at],
            )


def _misuses(loaded: Ref, saved: Content) -> Iterator[Finding]:
    found = uses.follow(loaded)
    direct = [use for use in found.uses if not use.wrapping]
    if not is_left_as_it_is(direct):
        return
    for use in direct:
        step = use.ref.at(use.consumer)
        if conditions.may_be_caught(use.consumer) or _is_checked(use, direct) or not conditions.may_run(step):
            continue
        if use.passed_to and use.passed_to.name == "load_state_dict":
            yield from filter(None, [_into_state(use.ref, use.passed_to, saved)])
        elif isinstance(step.value, Item) and step.value.base is use.ref.value:
            yield from _by_key(step, step.value, saved)
        elif use.method_call and use.method_call.name in _MODULE_METHODS and not saved.is_module:
            yield Finding(step, f"{quote(use.ref)} is a dict of saved state, not a model; give it to `load_state_dict`")


def _is_checked(use: Use, others: list[Use]) -> bool:
    """A test of the loaded object decides whether it is used so."""
    tests = map(nesting.test_of, nesting.guards_around(use.ref.at(use.consumer)))
    tested = {each for test in tests for part in nesting.ingredients(test) for each in part.value.walk()}
    return any(each.ref.value in tested for each in others if not isinstance(each.consumer, Item))


def _by_key(ref: Ref, read: Item, saved: Content) -> Iterator[Finding]:
    key = read.index.value if isinstance(read.index, Const) else None
    if not isinstance(key, str):
        return
    if saved.entries is not None and key in saved.entries:
        inner = content(saved.entries[key])
        yield from _misuses(ref, inner) if inner and not inner.is_module else ()
    elif saved.entries is not None and saved.is_closed:
        known = ", ".join(f"`{each}`" for each in saved.entries)
        yield Finding(ref, f"{quote(read.index)} is never saved, so this raises KeyError; the file holds {known}")
    elif saved.owner and any(getattr(use.passed_to, "name", "") == "load_state_dict" for use in uses.follow(ref).uses):
        yield Finding(ref, f"The file holds the state of {quote(saved.owner)} itself, with no key {quote(read.index)}")


def _into_state(given: Ref, call: Call, saved: Content) -> Finding | None:
    if call.receiver is None or calls.callees(given.at(call)):
        return None
    receiver, strict = given.at(call.receiver), call.argument(1, "strict")
    is_lenient = strict is not None and constants.truth(given.at(strict)) is not True
    harm = "nothing is loaded" if is_lenient else "loading raises"
    lowered = Severity.WARNING if is_lenient else None
    if saved.is_module:
        return Finding(given.at(call), f"{quote(given)} is a whole model, not its `state_dict()`, so loading raises")
    if saved.entries is not None or saved.state_key:
        entries = (saved.entries or {}).items()
        states = {key: inner.owner for key, each in entries if (inner := content(each)) and inner.owner}
        states |= {saved.state_key: receiver} if saved.state_key else {}
        kind = kinds.kind(receiver)
        if not states or kind not in (Kind.MODULE, Kind.OPTIMIZER, Kind.UNKNOWN):
            return None
        keys = [key for key, owner in states.items() if kinds.kind(owner) is kind and isinstance(key, str)]
        added = expressions.append(given.value, f'["{keys[0]}"]') if len(keys) == 1 and keys[0].isidentifier() else None
        return Finding(
            given.at(call),
            f"{quote(given)} is the whole checkpoint, which holds the state under a key, so {harm}",
            fixes=[unsafe("select", "Load the entry that holds the state", added)],
            severity=lowered,
            certainty=Certainty.PRESUMED if kind is Kind.UNKNOWN else Certainty.PROVEN,
        )
    theirs, ours = prefixes(saved.owner) if saved.owner else None, prefixes(receiver)
    are_bare = theirs == ours == frozenset({()})
    if are_bare and saved.owner and not is_lenient and (name := holding_attribute(saved.owner, receiver)):
        theirs = frozenset({(name,)})
    if not (theirs and ours) or theirs & ours:
        return None
    return Finding(
        given.at(call),
        f"The saved keys {_described(min(theirs))} and those of {quote(receiver)} {_described(min(ours))}, so {harm}",
        fixes=[_unwrap(receiver, *ours) if theirs == {()} and len(ours) == 1 else None],
        severity=lowered,
    )


def _described(prefix: tuple[str, ...]) -> str:
    return f"start with `{'.'.join(prefix)}.`" if prefix else "have no prefix"


def _unwrap(wrapper: Ref, prefix: tuple[str, ...]) -> Fix | None:
    changes = expressions.append(wrapper.value, "".join(f".{each}" for each in prefix))
    return unsafe("unwrap", "Load into the Module inside the wrapper", changes)
