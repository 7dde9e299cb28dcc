from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Collection, Const, Op, Store, Value
from torchwise.flow.models import members
from torchwise.flow.models.members import Content
from torchwise.flow.resolve import attributes, containers, roles, sources, uses
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.modules.unregistered_submodule import registration
from torchwise.rules.modules.unregistered_submodule.conversion import convert, registering_class
from torchwise.rules.modules.unregistered_submodule.registration import Unregistered
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.pytorch.modules import CONTAINER_METHODS

_DAMAGE = {
    Content.MODE: "`eval()` does not reach the layers in it",
    Content.BUFFERS: "the buffers in it are not moved or saved",
}


@rule(Severity.WARNING, on={"ModuleList", "ModuleDict", "Sequential"}, fixes=["register"])
def unregistered_submodule(subject: Store | Call) -> Iterator[Finding]:
    """A Module keeps layers or parameters in a plain list, tuple or dict.

    ## Why it matters
    A Module registers only what is assigned to it directly. What lies in a plain container is missing from
    `parameters()` and `state_dict()`, and `.to()` and `.eval()` pass it by. On the CPU the model runs and seems to
    learn, while those layers keep their random weights. A plain list inside a `ModuleList` raises a TypeError.

    ## Example
    ```python
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = [nn.Linear(8, 8) for _ in range(3)]
    ```

    ## Instead
    ```python
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(8, 8) for _ in range(3)])
    ```

    ## Fix
    Uses `ModuleList`, `ModuleDict`, `ParameterList` or `ParameterDict`. Checkpoints saved before then lack the new
    keys. There is no fix if the container holds anything else, has keys that are not strings, is assigned again, or
    is used in a way that those classes do not support. The fix is unsafe: the layers then train.

    ## When to ignore
    When you hide a Module on purpose, such as a frozen teacher, and move it yourself. A list of one Module that is
    kept for this is not reported. It is a hint in a class with an unseen base that is never used as a Module.
    """
    if isinstance(subject, Call):
        yield from _rejected(subject)
        return
    found = registration.unregistered(subject)
    if found is None or roles.is_test(subject.function):
        return
    first = found.containers[0]
    form = "dict" if containers.is_mapping(first) else getattr(first.value, "form", "list")
    damage = _DAMAGE.get(max(map(members.content, found.lost)), "the weights in it are not trained, moved or saved")
    owner = attributes.enclosing_class(subject.function)
    is_doubtful = owner is not None and registration.is_only_like_module(owner)
    yield Finding(
        subject,
        f"{quote(subject)} is a plain {form}, so {damage}",
        [
            *(Related(each, "Not registered", is_witness=each is found.lost[0]) for each in found.lost),
            *(Related(each, f"The {form} is made here", is_witness=False) for each in found.containers),
        ],
        [_register(subject, found)],
        severity=Severity.HINT if is_doubtful else None,
    )


def _rejected(call: Call) -> Iterator[Finding]:
    for container in registration.rejected_lists(call):
        value = container.value
        if roles.expects_failure(call) or roles.expects_failure(value):
            continue
        name = callee_name(call).rpartition(".")[2]
        is_here = value.function.module is call.function.module
        is_written_in = isinstance(value.parent, Call | Collection) and name != "Sequential"
        yield Finding(
            value if is_here else call,
            f"A plain container of layers is put into a `{name}`, which takes only Modules and raises a TypeError",
            [Related(call, f"The `{name}`"), Related(value, "The plain container")],
            [_conversion(value, container, members.leaves([container]), ()) if is_written_in else None],
        )


def _register(store: Store, found: Unregistered) -> Fix | None:
    is_early = any(call.name == "__init__" and call.order > store.order for call in store.function.body.calls)
    # The new container is a copy, so it would miss what is added to the old one under another name.
    is_filled_later = store.value is not found.containers[0].value and any(
        entry.where.function is store.function and entry.where.order > store.order for entry in found.entries
    )
    # A Module refuses a plain container under a name that it has registered.
    is_replaced = any(not getattr(each.value, "in_place", False) for each in members.rivals(store))
    is_optional = any(isinstance(each.value, Const) for each in sources.sources(store.value))
    if (
        is_early
        or is_filled_later
        or is_replaced
        or is_optional
        or len({containers.is_mapping(each) for each in found.containers}) > 1
    ):
        return None
    return _conversion(store.value, found.containers[0], (found.held, found.inner), found.reads)


def _conversion(
    value: Value, container: Ref, contents: tuple[Sequence[Ref], Sequence[Ref]], reads: Sequence[Value]
) -> Fix | None:
    held, inner = contents[0], [each for each in contents[1] if each != container]
    dotted = registering_class(container, held)
    if dotted is None or not all(
        _supports(dotted, use.consumer) for read in reads for use in uses.follow(read).uses if not use.wrapping
    ):
        return None
    parts = [convert(value, dotted)]
    for each in inner:
        nested = registering_class(each, held)
        is_convertible = nested and "Module" in dotted and isinstance(each.value.parent, Call | Collection | Store)
        parts.append(convert(each.value, nested) if nested and is_convertible else None)
    return unsafe("register", f"Use `{dotted.removeprefix('torch.')}`", *parts)


def _supports(dotted: str, taker: Value) -> bool:
    if isinstance(taker, Attr):
        return taker.name in CONTAINER_METHODS[dotted]
    if isinstance(taker, Op):
        return taker.operator in ("not", "in", "not in", "is", "is not") or (taker.operator == "+" and taker.in_place)
    return callee_name(taker) not in ("isinstance", "type")
