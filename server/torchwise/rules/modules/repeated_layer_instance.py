from __future__ import annotations

from collections.abc import Iterator, Sequence

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.control import conditions
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Collection,
    Const,
    Definition,
    Element,
    Loop,
    Name,
    Op,
    Param,
    Store,
    Value,
)
from torchwise.flow.models import members
from torchwise.flow.models.members import Content
from torchwise.flow.resolve import activations, calls, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.remarks import comments_at
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.modules import CONTAINER_METHODS
from torchwise.spec.topics import Topic, suggests


@rule(Severity.WARNING, on={"append"}, fixes=["comprehension"])
def repeated_layer_instance(subject: Op | Collection | Call) -> Iterator[Finding]:
    """A list repeats one layer instead of holding several.

    ## Why it matters
    `[layer] * n` holds the same object `n` times. The model is as deep as intended, but every position shares one
    set of weights, and nothing raises.

    ## Example
    ```python
    tower = nn.ModuleList([nn.Linear(64, 64)] * 4)
    ```

    ## Instead
    ```python
    tower = nn.ModuleList([nn.Linear(64, 64) for _ in range(4)])
    ```

    ## Fix
    Builds each layer in a comprehension. A checkpoint saved before still loads, with equal weights at every position.
    It is unsafe, and there is none where an argument such as `next(widths)` must be evaluated only once.

    ## When to ignore
    When the layers are meant to share their weights, as in ALBERT. Calling one layer in a loop says so more plainly.
    It is not reported where an option chooses between this and layers that are built one by one.
    """
    items, count = _repetition(subject)
    if isinstance(count, Const) and count.value in (0, 1):
        return
    shared = [each for each in items if members.content_of(Ref(each)) >= Content.HIDDEN_LAYERS]
    if not shared or (count and _is_condition(count)) or not _becomes_layers(subject):
        return
    if roles.is_test(subject.function) or _is_one_alternative(subject) or _is_called_shared(subject):
        return
    built = next((each for each in objects.objects(shared[0]) if each.value is not shared[0]), None)
    yield Finding(
        subject,
        f"{quote(subject)} repeats one object, so every position shares the same weights",
        [Related(built, "Built only once")],
        [_comprehension(subject, items[0].parent, count) if count else None],
    )


def _repetition(subject: Op | Collection | Call) -> tuple[Sequence[Value], Value | None]:
    """The repeated items and, for `items * count`, the count."""
    if isinstance(subject, Call):
        return list(filter(_is_same_on_every_turn, subject.args)), None
    if isinstance(subject, Collection):
        is_comprehension = isinstance(subject.node, cst.ListComp | cst.GeneratorExp)
        return list(filter(_is_same_on_every_turn, subject.items if is_comprehension else ())), None
    if subject.operator == "*" and not subject.in_place:
        for listed, count in (subject.operands, subject.operands[::-1]):
            if isinstance(listed, Collection) and listed.form in ("list", "tuple"):
                return listed.items, count
    return (), None


def _is_same_on_every_turn(item: Value) -> bool:
    """`layer` in `[layer for _ in range(n)]`, or in a loop of that kind which does `layers.append(layer)`."""
    loop = item.block
    if not (isinstance(item, Name) and isinstance(loop, Loop) and loop.iterable):
        return False
    is_assigned_inside = any(each and loop.holds(each) for each in (*item.definitions, *item.carried))
    return not is_assigned_inside and callee_name(loop.iterable) == "range"


def _is_condition(count: Value) -> bool:
    """`[layer] * (n > 0)` includes the layer or leaves it out."""
    from libcst import matchers as m

    test = m.Comparison() | m.UnaryOperation(m.Not()) | m.Name("True") | m.Name("False")
    flag = test | m.Call(m.Name("bool")) | m.Call(m.Name("int"), [m.Arg(test | m.Name() | m.Attribute())])
    made = (each.value for each in sources.local_sources(count))
    given = (each.default if isinstance(each, Param) else each for each in made)
    return any(each and m.matches(each.node, flag) for each in given)


def _is_one_alternative(subject: Value) -> bool:
    """An option chooses between this and layers that are built one by one."""
    if not subject.guards():
        return False
    targets = _targets(subject)
    for call in subject.function.body.calls:
        is_replaced = bool(targets & _targets(call)) and bool(conditions.extra_guards(subject, call))
        if (is_replaced or conditions.exclude_each_other(subject, call)) and _builds_in_turn(Ref(call), subject):
            return True
    return False


def _targets(value: Value) -> set[str]:
    return {each.path for each in value.statement.values if isinstance(each, Definition) and each.path} - {"_"}


def _builds_in_turn(call: Ref, subject: Value) -> bool:
    """It, or a helper that it calls, makes or copies a Module on each turn of a loop that `subject` is not in."""
    is_repeated = not set(call.value.loops()) <= set(subject.loops())
    if is_repeated and (callee_name(call) == "copy.deepcopy" or kinds.is_module(call)):
        return True
    inner = (
        Ref(each, frame)
        for frame in calls.helpers_called(call)
        if frame.function.name != "__init__"
        for each in frame.function.body.calls
    )
    return any(_builds_in_turn(each, subject) for each in inner)


def _is_called_shared(subject: Value) -> bool:
    """The code leaves open what an option is for, so a name such as `tie_weights`, or a comment, may tell."""
    names = [getattr(each, "name", "") for each in subject.walk() if isinstance(each, Name | Attr)]
    names += (getattr(test, "name", "") for test, outcome in constants.conditions(subject) if outcome)
    return any(suggests(each, Topic.SHARING) for each in (*names, comments_at(subject)))


def _becomes_layers(subject: Value) -> bool:
    """It is not just iterated to make copies, or to run one Module several times."""
    if isinstance(subject, Call) and subject.receiver and kinds.is_module(subject.receiver):
        return True
    found = activations.module_uses(Ref(subject.args[0] if isinstance(subject, Call) else subject))
    takers = [use.consumer for use in (*found.uses, *found.passages)]
    if isinstance(subject.parent, Element) and subject.parent.parent:
        takers.append(subject.parent.parent)
    names = {callee_name(each) for each in takers}
    if "copy.deepcopy" in names:
        return False
    is_added = any(isinstance(each, Call) and each.name == "extend" for each in takers)
    return is_added or bool(names & {*CONTAINER_METHODS, "torch.nn.Sequential"}) or any(map(_is_kept, takers))


def _is_kept(taker: Value) -> bool:
    return isinstance(taker, Op) or (isinstance(taker, Store) and isinstance(taker.target, Attr))


def _comprehension(subject: Value, listed: Value | None, count: Value) -> Fix | None:
    if not (isinstance(listed, Collection) and listed.form == "list" and listed.is_exact):
        return None
    if not all(isinstance(each, Call) for each in listed.items):
        return None
    arguments = (argument for each in listed.items if isinstance(each, Call) for argument in each.arguments)
    if not all(map(purity.is_inert, arguments)) or ":=" in count.text:
        return None
    used = {each.name for each in subject.walk() if isinstance(each, Name)}
    if used & {"_", "layer"} or subject.function.body_of:
        return None
    turns = f"for _ in range({count.text})"
    is_single = len(listed.items) == 1
    text = f"[{listed.items[0].text} {turns}]" if is_single else f"[layer {turns} for layer in {listed.text}]"
    return unsafe("comprehension", "Build each layer separately", expressions.replace(subject, text))
