"""Arguments of a type that the callee refuses, itself or in the first thing that it does with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from torchwise.flow.ir.derived import call_of
from torchwise.flow.ir.inquiry import Frame, Ref
from torchwise.flow.ir.values import Attr, Call, Collection, Element, Store, Value
from torchwise.flow.resolve import calls, containers, layers
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.python_types import batches, inference, members, proof, targets
from torchwise.flow.tensors.python_types.targets import Role, Target
from torchwise.flow.tensors.python_types.typed import Typed
from torchwise.rules.api.wrong_call import operations, repairs, transforms
from torchwise.rules.rule import Finding, Related, quote
from torchwise.rules.wording import described, origin_of
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.tables.signatures import Misfit, Want

#: These are followed into any function, and the others only into a Module.
_FOREIGN = frozenset({table.ARRAY, table.ARRAY_ITEM, table.IMAGE, table.FRAME, table.SERIES})
_NO_INPUTS = _FOREIGN | {table.LIST, table.TUPLE, table.DICT, table.NONE, table.LOADER, table.NAMED, table.STRING}


class Refusal(NamedTuple):
    #: What raises.
    site: Ref
    #: Completes "`x` is a list, but".
    reason: str
    want: Want = Want.TENSOR


def fault(ref: Ref, target: Target) -> Finding | None:
    call = ref.value
    assert isinstance(call, Call)
    if any(isinstance(each, Element) for each in call.args):
        spread = [each.base for each in call.args if isinstance(each, Element) and target.name == table.SEQUENTIAL]
        return next(filter(None, (_item_fault(ref, each, Want.MODULES) for each in spread)), None)
    is_followed = target.function is not None or target.role is Role.FORWARD
    wanted = _wants(target.name, len(call.args), tuple(call.keywords))
    for index, argument in enumerate(call.arguments if wanted or is_followed else ()):
        wants = wanted[index] if wanted else ()
        if found := (wants or is_followed) and _argument_fault(ref, target, argument, wants):
            return found if proof.is_callee_proven(ref) else None
    return _stage_fault(ref, target) if target.name == f"{table.SEQUENTIAL}.forward" else None


@lru_cache(maxsize=4096)
def _wants(name: str, count: int, keywords: tuple[str, ...]) -> Sequence[Sequence[Want]]:
    """For each argument, what the overloads that fit want of it. Nothing if one takes anything."""
    bound = (each.bind(count, keywords) for each in targets.library_signatures(name))
    columns = zip(*(each for each in bound if not isinstance(each, Misfit)), strict=True)
    wants = [list(dict.fromkeys(each.want for each in column)) for column in columns]
    found = [() if Want.ANYTHING in each else each for each in wants]
    return found if any(found) else ()


def _argument_fault(ref: Ref, target: Target, argument: Value, wants: Sequence[Want]) -> Finding | None:
    call = ref.value
    assert isinstance(call, Call)
    typed = inference.type_of(argument)
    if typed is None:
        return _quotient_fault(call, argument) if wants == [Want.INTEGER] else None
    if refusal := _refusal(ref, target, argument, typed):
        if not proof.is_proven(argument):
            return None
        return Finding(
            argument,
            f"{quote(argument)} is {described(typed)}, but {refusal.reason}",
            [origin_of(typed), Related(refusal.site if refusal.site != ref else None, "It fails here")],
            [repairs.for_argument(call, target, argument, typed, refusal.want)],
        )
    is_list = typed.name in (table.LIST, table.TUPLE) and len(wants) == 1
    return _item_fault(ref, argument, wants[0]) if is_list else None


def _quotient_fault(call: Call, argument: Value) -> Finding | None:
    """Whatever numbers a layer's size is divided from, `/` makes no integer of them."""
    if getattr(argument, "operator", "") != "/":
        return None
    return Finding(argument, f"{quote(argument)} is a float, but {quote(call.func)} needs integers; divide with `//`")


def _refusal(ref: Ref, target: Target, argument: Value, typed: Typed) -> Refusal | None:
    call = ref.value
    assert isinstance(call, Call)
    if members.is_literal_none(typed):
        return None
    if target.function:
        is_odd = typed.name in (_NO_INPUTS if target.role is Role.FORWARD else _FOREIGN)
        frames = calls.callees(ref) if is_odd else ()
        return _refusal_inside(frames[0], argument, typed) if len(frames) == 1 else None
    if target.name == f"{table.SEQUENTIAL}.forward":
        chain = _stages(target) if typed.name in _NO_INPUTS else ()
        return _stage_refusal(chain[0], ref.at(argument), ref, typed) if chain else None
    if target.role is Role.FORWARD and (reason := transforms.refusal(target, typed)):
        return Refusal(ref, reason, Want.ANYTHING)
    wanted = _wants(target.name, len(call.args), tuple(call.keywords))
    wants = wanted[call.arguments.index(argument)] if wanted else ()
    if not wants or not all(_refuses(each, table.WANTS[each][1], typed) for each in wants):
        return None
    needs = " or ".join(table.WANTS[each][0] for each in wants)
    callee = quote(call.func) if call.name or call.func.children() else f"`{target.name.split('.')[-2]}`"
    return Refusal(ref, f"{callee} needs {needs}", wants[0])


def _refuses(want: Want, refused: frozenset[str], typed: Typed) -> bool:
    if typed.family not in refused:
        return False
    if typed.family == table.MODULE and want in (Want.MODULES, Want.PARAMETERS):
        is_iterable = members.has_protocol(typed, "__getitem__") or members.has_protocol(typed, "__iter__")
        return not is_iterable or (want is Want.PARAMETERS and typed.name == table.SEQUENTIAL)
    if typed.name == table.DICT and want is Want.PARAMETERS:  # its keys may be the tensors
        return isinstance(typed.origin.value, Call) or batches.has_string_keys(typed)
    return True


def _refusal_inside(frame: Frame, argument: Value, typed: Typed) -> Refusal | None:
    param = calls.parameter_for(argument, frame)
    binding = frame.function.body.bindings_of(param.name)[0] if param else None
    for read in binding.reads if binding else ():
        ref, taker = Ref(read, frame), read.parent
        if read.definitions != (binding,) or read.guards():
            continue
        found = None
        if isinstance(taker, Attr) and not isinstance(taker.parent, Store):
            reason = operations.member_complaint(typed, taker)
            found = Refusal(ref.at(taker), f"`{frame.function.name}` uses it as a tensor") if reason else None
        elif isinstance(taker, Call) and read is not taker.func and not taker.has_unpacking:
            target = targets.target(ref.at(taker))
            found = _refusal(ref.at(taker), target, read, typed) if target else None
            found = found if found and proof.is_callee_proven(ref.at(taker)) else None
        if found and proof.must_run_as_written(ref):
            return found
    return None


def _stages(target: Target) -> Sequence[Ref]:
    """Those of one Sequential, if its constructor lists them all."""
    made = target.instances[0].origin
    chain = layers.stages(made) if len(target.instances) == 1 else ()
    return chain if [each.value for each in chain] == list(getattr(made.value, "args", ())) else ()


def _stage_refusal(stage: Ref, given: Ref, where: Ref, typed: Typed) -> Refusal | None:
    step = call_of(stage, given, where)
    target = targets.target(step)
    assert isinstance(step.value, Call)
    found = _refusal(step, target, step.value.args[0], typed) if target and proof.is_proven(stage) else None
    return found._replace(site=stage) if found and found.site == step else found


def _stage_fault(ref: Ref, target: Target) -> Finding | None:
    """A Sequential hands a recurrent layer's pair to the next layer."""
    call = ref.value
    assert isinstance(call, Call)
    for stage, following in pairwise(_stages(target)):
        if callee_name(stage) in table.PAIR_LAYERS:
            refusal = _stage_refusal(following, stage, ref, Typed(table.TUPLE, stage))
            if refusal and proof.is_callee_proven(ref):
                message = f"In {quote(call.func)}, {quote(stage)} gives a tuple, but {refusal.reason}"
                return Finding(call, message, [Related(stage, "This gives its output and its state")])
    return None


def _item_fault(ref: Ref, argument: Value, want: Want) -> Finding | None:
    call = ref.value
    assert isinstance(call, Call)
    if want is Want.PARAMETERS and isinstance(argument, Collection) and not argument.items:
        return Finding(argument, f"{quote(call.func)} gets an empty list, and raises unless it has parameters to train")
    if want not in table.ITEM_WANTS:
        return None
    needs, refused = table.ITEM_WANTS[want]
    for item in _items(Ref(argument), is_nested=want is Want.NUMBERS):
        typed = inference.type_of(item)
        if (
            typed is None
            or typed.family not in refused
            or (members.is_literal_none(typed) and want is not Want.NUMBERS)
        ):
            continue
        if proof.is_proven(item) and proof.is_proven(argument):
            subject = "one item" if members.is_literal_none(typed) else quote(item)
            message = f"{quote(call.func)} needs {needs}, but {subject} is {described(typed)}"
            is_written_here = item.value.statement is call.statement and item.frame is None
            fix = repairs.for_item(item.value, typed, want) if is_written_here else None
            return Finding(item if is_written_here else argument, message, [Related(item, "It is put in here")], [fix])
    return None


def _items(ref: Ref, *, is_nested: bool) -> Iterator[Ref]:
    """Those of a list or tuple that is written out and added to, but none of whose items is replaced."""
    found = inference.types(ref)
    source = found[0].origin if found and len(found) == 1 else None
    if source is None or not isinstance(source.value, Collection) or source.value.form not in ("list", "tuple"):
        return
    entries = containers.entries(source)
    takers = (read.parent for read in getattr(source.value.parent, "reads", ()))
    if any(isinstance(each, Attr) and each.name in ("pop", "remove", "clear") for each in takers):
        return
    for entry in () if any(isinstance(each.where, Store) for each in entries) else entries:
        is_later = entry.where.function is ref.value.function and entry.where.order > ref.value.order
        if not is_later and not isinstance(entry.value.value, Element):
            yield entry.value
            yield from _items(entry.value, is_nested=False) if is_nested else ()
