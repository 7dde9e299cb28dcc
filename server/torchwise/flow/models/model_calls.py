"""Which calls run a Module."""

from __future__ import annotations

from torchwise.flow.control.nesting import sites
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.inquiry import Ref, current, remembered
from torchwise.flow.ir.values import Attr, Call, Item, Name, Value
from torchwise.flow.models import trainable
from torchwise.flow.resolve import kinds, objects
from torchwise.flow.resolve.names import callee_name, is_attribute_in_project, is_defined_in_project
from torchwise.spec.kinds import Kind
from torchwise.spec.tables.operations import TENSOR_METHODS
from torchwise.text.words import attribute_word

_PLAIN_METHODS = {*dir(str), *dir(list), *dir(dict), *dir(set), *TENSOR_METHODS} - {"backward", "update"}


def may_be_model_call(value: Value) -> bool:
    """A cheap test: it calls neither a library's function nor a method of a tensor or a builtin."""
    return isinstance(value, Call) and value.name not in _PLAIN_METHODS and not callee_name(value)


def called_module(ref: Ref) -> Ref | None:
    """`model` for `model(x)` and `model.forward(x)`, if it is known to be a Module."""
    call = ref.value
    if not isinstance(call, Call) or callee_name(call):
        return None
    func = call.receiver if call.name == "forward" and call.receiver else call.func
    is_tensor_method = call.receiver and call.name in TENSOR_METHODS and not objects.is_self(call.receiver)
    if is_tensor_method or objects.is_own_method(func):
        return None
    if func is call.func and call.receiver and not objects.is_self(call.receiver) and _is_only_method(call.name):
        return None
    kind = kinds.kind(ref.at(func))
    if kind is not Kind.UNKNOWN:
        return ref.at(func) if kind is Kind.MODULE else None
    is_entry = isinstance(func, Item) or (isinstance(func, Attr) and not objects.is_self(func.base))
    if is_entry and trainable.is_switched_nearby(func):
        return ref.at(func)
    if isinstance(func, Attr) and is_entry:
        return ref.at(func.base) if call.args and _is_part_of_unseen_model(ref.at(func)) else None
    return ref.at(func) if isinstance(func, Name | Attr) and trainable.is_model_if_called(ref.at(func)) else None


def _is_part_of_unseen_model(part: Ref) -> bool:
    """`model.encoder`, where we cannot tell the model's class, but the project's classes have such a layer."""
    read = part.value
    assert isinstance(read, Attr)
    if read.name in _PLAIN_METHODS or not (isinstance(read.base, Name | Attr) and is_attribute_in_project(read.name)):
        return False
    is_unseen = kinds.is_module(part.at(read.base)) and not objects.classes_of(part.at(read.base))
    return is_unseen and _names_layer(read.name)


@remembered(on_cycle=False, in_any_run=True)
def _names_layer(attribute: str) -> bool:
    inquiry = current()
    paths = first(Budget.FILES, inquiry.program.files_mentioning(attribute_word(attribute)))
    modules = filter(None, (inquiry.home, *map(inquiry.program.module, paths)))
    constructors = (root for each in modules for root in each.mentioning(attribute) if root.name == "__init__")
    stores = (store for each in constructors for store in each.body.stores)
    return any(getattr(each.target, "name", "") == attribute and kinds.is_module(each.value) for each in stores)


def _is_only_method(name: str) -> bool:
    return is_defined_in_project(name) and not is_attribute_in_project(name)


def model_call_of(origin: Ref) -> Ref:
    """An origin inside a Module's `forward`, seen from outside: the call of that Module."""
    found = origin
    for site in sites(origin):
        if site.frame and site.frame.call and site.frame.function.name == "forward":
            found = Ref(site.frame.call, site.frame.caller)
    return found
