"""State that takes its graph from one call of a framework's training hook into the next."""

from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.autograd import ancestry
from torchwise.flow.control import conditions, nesting
from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref, current
from torchwise.flow.ir.values import Attr, Definition
from torchwise.flow.resolve import objects
from torchwise.flow.resolve.names import is_mentioned
from torchwise.spec.training_stack import STARTING_HOOKS


def carried_by_hook(loss: Ref) -> Iterator[tuple[Ref, Ref]]:
    """Each read of an attribute on the way to a loss, with the assignment that leaves the same graph in it."""
    reached = ancestry.history(loss)
    for read in (node[0] for node in reached if len(node) == 1):
        value = read.value
        if not (isinstance(value, Attr) and value.path and objects.is_self(value.base)):
            continue
        left = [each for each in value.function.body.final.get(value.path, ()) if each]
        if len(left) != 1 or left[0].order < value.order or conditions.extra_guards(read.at(left[0]), loss):
            continue
        common = ancestry.shared(ancestry.history(read.at(left[0])), reached)
        is_used_up = any(each is not Certainty.UNKNOWN for _, each in ancestry.with_buffers(common))
        if is_used_up and not (nesting.loops_around(read) or _may_be_reset(value, left[0])):
            yield read, read.at(left[0])


def _may_be_reset(read: Attr, own: Definition) -> bool:
    """Other code, which may run for each batch, assigns an attribute of that name."""
    if is_mentioned("detach_") or read.function.module.mentioning("setattr"):
        return True
    program = current().program
    paths = program.files_mentioning(read.name)
    if not allows(Budget.FILES, len(paths)):
        return True
    files = dict.fromkeys([read.function.module, *filter(None, map(program.module, paths))])
    functions = (inner for file in files for root in file.mentioning(read.name) for inner in root.with_nested())
    stores = (each for function in functions if not _runs_rarely(function) for each in function.body.stores)
    others = (each for each in stores if each is not own and not ancestry.is_guarded_by_none(each))
    return any(getattr(part, "name", "") == read.name for each in others for part in each.target.walk())


def _runs_rarely(function: Function) -> bool:
    return function.name in ("__init__", "setup", "on_train_epoch_end", *STARTING_HOOKS)
