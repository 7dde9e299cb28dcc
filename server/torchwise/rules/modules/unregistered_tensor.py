from __future__ import annotations

from collections.abc import Iterator

from torchwise.fixes import expressions
from torchwise.fixes.fix import Fix, unsafe
from torchwise.flow.devices import clashes, exposure, placement, targets
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import current
from torchwise.flow.ir.values import Attr, Call, Store, Value
from torchwise.flow.models import members
from torchwise.flow.resolve import attributes, classes, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind
from torchwise.spec.pytorch.devices import MAKER_WORDS


@rule(Severity.WARNING, needs={"__init__"}, fixes=["register"])
def unregistered_tensor(store: Store) -> Iterator[Finding]:
    """A Module keeps a tensor in a plain attribute, so `.to()` leaves it behind.

    ## Why it matters
    Moving a Module moves its parameters and buffers, and nothing else. The tensor stays on the CPU, and raises
    "Expected all tensors to be on the same device" where it meets the input.

    ## Example
    ```python
    class Scale(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.factors = torch.linspace(0, 1, size)

        def forward(self, x):
            return x.float() * self.factors
    ```

    ## Instead
    ```python
    class Scale(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.register_buffer("factors", torch.linspace(0, 1, size), persistent=False)

        def forward(self, x):
            return x.float() * self.factors
    ```

    ## Fix
    Registers a buffer. `persistent=False` keeps it out of `state_dict()`, so existing checkpoints still load. It is
    unsafe because a buffer also follows `.half()`. A tensor that should be learned needs `nn.Parameter` instead.

    ## When to ignore
    When the Module only ever runs on the CPU.
    """
    target, function = store.target, store.function
    if function.name != "__init__" or not isinstance(target, Attr) or not _may_be_tensor(store):
        return
    cls = roles.module_class(function) if objects.is_self(target.base) else None
    if cls is None or not any(each is store for each in function.body.final.get(store.path or "", ())):
        return
    made = (each.origin for each in placement.devices(store) if clashes.is_default_made(each))
    for maker in dict.fromkeys(each.value for each in made if each):
        for clash in clashes.clashes_of_made(maker):
            is_ours = clash.cpu.held_by is not None and clash.cpu.held_by.value is store
            if is_ours and exposure.exposed_in(clash):
                if not _is_moved_by_hand(cls, target.name):
                    yield _finding(store, target, clash, cls)
                return


def _finding(store: Store, target: Attr, clash: clashes.Clash, cls: Class) -> Finding:
    return Finding(
        store,
        f"{quote(store)} is not a buffer, so it stays on the CPU when `{cls.name}` is moved",
        [Related(clash.meeting.at, f"it meets {quote(clash.other)} here")],
        [_register(store, target, cls)],
    )


def _may_be_tensor(store: Store) -> bool:
    """A cheap look at the text, before the device is asked for."""
    value = store.value
    if isinstance(value, Call) and callee_name(value).startswith("torch.nn.") and value.name[:1].isupper():
        return False
    is_helper = any(
        isinstance(each, Call) and not callee_name(each) and not each.name[:1].isupper() for each in value.walk()
    )
    return is_helper or not MAKER_WORDS.isdisjoint(store.function.unit.words)


def _is_moved_by_hand(cls: Class, name: str) -> bool:
    family = members.family(cls)
    if any(classes.method(family, method) for method in ("to", "cuda", "_apply")):
        return True
    program = current().program
    others = filter(None, map(program.module, first(Budget.FILES, program.files_mentioning(name))))
    roots = (root for module in (cls.module, *others) for root in module.mentioning(name))
    stores = (store for root in roots for inner in root.with_nested() for store in inner.body.stores)
    return any(_moves_attribute(store, name, family) for store in stores)


def _moves_attribute(store: Store, name: str, family: list[Class]) -> bool:
    target = store.target
    if isinstance(target, Attr) and target.name == "data":
        target = target.base if isinstance(target.base, Attr) else target
    if not isinstance(target, Attr) or target.name != name:
        return False
    is_foreign = objects.is_self(target.base) and attributes.enclosing_class(store.function) not in family
    assigned = [each.value for each in getattr(store.value, "definitions", ()) if each]
    return not is_foreign and any(_is_move(each) for value in (store.value, *assigned) for each in value.walk())


def _is_move(value: Value) -> bool:
    return isinstance(value, Call) and (
        value.name == "type_as" or (targets.is_move(value) and targets.destination(value) is not None)
    )


def _register(store: Store, target: Attr, cls: Class) -> Fix | None:
    """Withheld where `register_buffer` would raise, or where the tensor is meant to be learned."""
    from libcst import matchers as m

    node, function = store.statement.node, store.function
    if (
        not m.matches(node, m.AnnAssign() | m.Assign([m.AssignTarget()]))
        or getattr(node, "value", None) is not store.value.node
    ):
        return None
    is_ready = any(call.name == "__init__" and call.order < store.order for call in function.body.calls)
    # The name must be free, and can hold only tensors afterwards. Python does not mangle a name in a string.
    is_taken = target.name.startswith("__") or any(
        each.function.name == "__init__" or not kinds.kinds(each) <= {Kind.TENSOR, Kind.NONE, Kind.UNKNOWN}
        for each in members.rivals(store)
        if each.function is not function or each.order < store.order or not kinds.is_tensor(each)
    )
    is_taken |= bool(classes.class_attribute(classes.lineage(cls), target.name))
    if not is_ready or is_taken or "requires_grad" in store.value.text or not kinds.is_tensor(store):
        return None
    value = expressions.with_parentheses(store.value)
    head = store.statement.place._replace(end=value.start)
    return unsafe(
        "register",
        "Register it as a buffer",
        expressions.replace(head, f'{target.base.text}.register_buffer("{target.name}", '),
        expressions.insert_after(value, ", persistent=False)"),
    )
