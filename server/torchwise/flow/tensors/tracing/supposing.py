"""The `self` of a method that is traced by itself. It stands for any instance of its class."""

from __future__ import annotations

from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import TooComplexError
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Call, Op, Store, Value
from torchwise.flow.resolve import attributes, classes
from torchwise.flow.tensors.tracing import instances, modules, script
from torchwise.flow.tensors.tracing.machine import BEFORE_ALL, Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Listing, Table
from torchwise.spec.shapes.abstract import Tensor, Unknown
from torchwise.spec.shapes.promotion import FLOATING


def supposed(m: Machine, cls: Class) -> Instance:
    """It is constructed, from unknown arguments, when one of its attributes is first needed."""
    with m.apart(BEFORE_ALL):
        instance = instances.blank(m, cls, None)
    instance.is_supposed = True
    return instance


def adopt(whole: Instance, part: Instance) -> None:
    """What the constructor of a supposed instance makes may have had any of its own methods called since."""
    part.settled, part.constructors = set(), whole.constructors


def has_unseen_past(instance: Instance) -> bool:
    return instance.is_supposed or instance.settled is not None


def settle(m: Machine, instance: Instance, name: str) -> None:
    """Readies an attribute to be read or assigned. What the class's other methods may change is unknown."""
    assert instance.cls is not None
    if m.supposing and m.supposing.constructors is instance.constructors:
        return
    if instance.settled is None:
        is_in_full = m.seen is not None or any(each.name == "forward" for each in m.functions)
        if not is_in_full and (survey := _survey(instance.cls)) is not None and not survey.get(name):
            if name in survey and name not in m.state(instance):
                with m.apart(m.epoch):
                    m.put(instance, name, Unknown(f"self.{name}"))
            return
        _construct(m, instance)
    assert instance.settled is not None
    if name in instance.settled or name not in m.state(instance):
        return
    instance.settled.add(name)
    if _may_change(m, instance, name):
        with m.apart(m.epoch):
            m.put(instance, name, _after_any_change(m, instance, name))


def _after_any_change(m: Machine, instance: Instance, name: str) -> Tensor | Unknown:
    """A parameter stays one, unless it is set to None."""
    assert instance.cls is not None
    held, steps = m.state(instance)[name], attributes.assignments(classes.lineage(instance.cls), name)
    is_kept = all(isinstance(each, Store) and isinstance(each.value, Call | Op) for each in steps)
    if isinstance(held, Tensor) and held.is_registered and is_kept:
        return Tensor(is_open=True, is_registered=True)
    return Unknown(f"self.{name}")


def _construct(m: Machine, instance: Instance) -> None:
    seen, instance.settled = m.seen, set()
    with m.apart(BEFORE_ALL):
        m.supposing, m.seen = instance, None
        try:
            instances.initialise(m, instance, Arguments(has_more_args=True, has_more_kwargs=True), None)
        finally:
            m.seen = seen
        modules.convert(m, instance, FLOATING)
        made = m.state(instance)
    # The method may have assigned other attributes by now.
    if (state := m.state(instance)) is not made and Key.OPEN not in state:
        instance.settled.update(each for each in state if isinstance(each, str))
        state.update(made | state)


def _may_change(m: Machine, instance: Instance, name: str) -> bool:
    assert instance.cls is not None
    lineage, held = classes.lineage(instance.cls), m.state(instance)[name]
    steps: list[Value] = [each for each in attributes.assignments(lineage, name) if isinstance(each, Store)]
    if isinstance(held, Listing | Table) or (isinstance(held, Instance) and Key.ITEMS in m.state(held)):
        steps += (each for each in attributes.self_reads(lineage, name) if script.changes_in_place(each))
    return held is None or any(each.function not in instance.constructors for each in steps)


@shared(on_cycle=None, searches=True)
def _survey(cls: Class) -> dict[str, bool] | None:
    """Whether each attribute that the constructor sets is known to a method. Most methods read none that is."""
    m = Machine(cls.scope.module)
    m.budget, m.steps = Budget.TRACED_ALONE, Budget.TRACED_ALONE.limit
    instance = supposed(m, cls)
    try:
        _construct(m, instance)
    except TooComplexError:
        return None
    held = {name: each for name, each in m.state(instance).items() if isinstance(name, str)}
    return {name: not (isinstance(each, Unknown) or _may_change(m, instance, name)) for name, each in held.items()}
