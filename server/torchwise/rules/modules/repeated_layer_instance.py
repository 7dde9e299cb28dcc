from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Element, Name, Op, Param, Store, Value
from torchwise.flow.models import members
from torchwise.flow.models.members import Content
from torchwise.flow.resolve import activations, constants, kinds, objects, roles, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors import purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.modules import CONTAINER_METHODS

_SHARING = re.compile(r"(?:^|_)(?:shar(?:e|ed|ing)|tied?|tying)(?:_|$)")


@rule(Severity.WARNING, fixes=["comprehension"])
def repeated_layer_instance(subject: Op | Collection) -> Iterator[Finding]:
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
    """
    listed, count = _repetition(subject)
    if listed is None or (isinstance(count, Const) and count.value in (0, 1)) or _is_condition(count):
        return
    shared = [each for each in listed.items if members.content_of(Ref(each)) >= Content.HIDDEN_LAYERS]
    if not shared or _is_one_alternative(subject) or not _becomes_layers(subject) or roles.is_test(subject.function):
        return
    if _is_asked_for(subject):
        return
    yield Finding(
        subject,
        f"{quote(subject)} repeats one object, so every position shares the same weights",
        [Related(each, "Built only once") for each in objects.objects(shared[0])[:1] if each.value is not shared[0]],
        [_comprehension(subject, listed, count) if count else None],
    )


def _repetition(subject: Op | Collection) -> tuple[Collection | None, Value | None]:
    """The repeated items and, for `items * count`, the count."""
    if isinstance(subject, Collection):
        return subject if _repeats_one_name(subject) else None, None
    if subject.operator == "*" and not subject.in_place:
        for listed, count in (subject.operands, subject.operands[::-1]):
            if isinstance(listed, Collection) and listed.form in ("list", "tuple") and listed.items:
                return listed, count
    return None, None


def _repeats_one_name(listed: Collection) -> bool:
    """`[layer for _ in range(n)]`."""
    if not (isinstance(listed.node, cst.ListComp | cst.GeneratorExp) and isinstance(item := listed.items[0], Name)):
        return False
    counter = item.loops()[0].iterable
    is_target = any(each and each.statement is item.statement for each in item.definitions)
    return not is_target and counter is not None and callee_name(counter) == "range"


def _is_condition(count: Value | None) -> bool:
    """`[layer] * (n > 0)` includes the layer or leaves it out."""
    is_test = count is not None and isinstance(count.node, cst.Comparison | cst.UnaryOperation)
    return is_test or (count is not None and (callee_name(count) in ("bool", "int") or _is_flag(count)))


def _is_flag(count: Value) -> bool:
    made = (each.value for each in sources.local_sources(count))
    given = (each.default if isinstance(each, Param) else each for each in made)
    return any(isinstance(each, Const) and isinstance(each.value, bool) for each in given)


def _is_one_alternative(subject: Value) -> bool:
    """An option chooses between this and layers that are built one by one."""
    tests = [guard.test for guard in subject.guards()]
    for call in subject.function.body.calls if tests else ():
        others = [guard for guard in call.guards() if guard.test in tests and guard not in subject.guards()]
        if others and call.loops() != subject.loops() and kinds.is_module(call):
            return True
    return False


def _is_asked_for(subject: Value) -> bool:
    """It stands under an option such as `shared` or `tie_weights`."""
    tests = (test for test, outcome in constants.conditions(subject) if outcome and isinstance(test, Name | Attr))
    return any(_SHARING.search(test.name) for test in tests)


def _becomes_layers(subject: Value) -> bool:
    """It is not just iterated to make copies, or to run one Module several times."""
    found = activations.module_uses(Ref(subject))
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


def _comprehension(subject: Value, listed: Collection, count: Value) -> Fix | None:
    if listed.form != "list" or not listed.is_exact or not all(isinstance(each, Call) for each in listed.items):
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
