"""Steps that put new weights in the place of a Module's, so that whoever holds the old ones no longer trains it."""

from __future__ import annotations

from typing import NamedTuple

from torchwise.flow.control import nesting
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Definition, Name, Read, Store, Value
from torchwise.flow.models import members
from torchwise.flow.resolve import calls, constants, kinds, layers, objects, sources
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.frameworks import injects_adapter
from torchwise.spec.training_stack import KEEPS_PARAMETERS, WEIGHT_REPLACERS, WEIGHT_REPLACING_METHODS

_COPIES = ("copy.deepcopy", "torch.load")


class Replacement(NamedTuple):
    at: Ref
    #: What it puts in, if that has no name in the code.
    added: str = ""
    #: The holder's name comes to stand for another model.
    is_rebinding: bool = False


def replacement(step: Ref, holder: Ref) -> Replacement | None:
    value = step.value
    if isinstance(value, Call):
        module, added = _changed_by(step, value)
        return Replacement(step, added) if module and _overlaps(step.at(module), holder) else None
    if not isinstance(value, Definition) or not (written := _written_call(value.value)):
        return None
    if isinstance(value, Store) and not _is_named_alike(step, holder):
        is_new = _may_hold(value) and any(map(_has_new_weights, _made_by(step.at(written))))
        return Replacement(step) if is_new and objects.is_part_of(step.at(value.target.base), holder) else None
    is_other = _is_named_alike(step, holder) and _is_other_model(step.at(written), value)
    return Replacement(step, is_rebinding=True) if is_other else None


def _changed_by(step: Ref, call: Call) -> tuple[Value | None, str]:
    if injects_adapter(callee_name(call)):
        return call.argument(0, "model"), "the adapter"
    if found := WEIGHT_REPLACERS.get(callee_name(call)):
        kept = call.keywords.get(KEEPS_PARAMETERS)
        is_replaced = not call.has_unpacking and (kept is None or constants.truth(step.at(kept)) is False)
        return call.argument(*found[:2]) if is_replaced else None, found[2]
    if call.name in WEIGHT_REPLACING_METHODS and not calls.callees(step):
        return call.receiver, WEIGHT_REPLACING_METHODS[call.name]
    if call.name == "load_state_dict" and "assign" in call.keywords:
        return call.receiver if constants.truth(step.at(call.keywords["assign"])) else None, "the loaded tensors"
    is_added = call.name in ("add_module", "register_module") and len(call.args) == 2
    is_new = is_added and any(map(_has_new_weights, _made_by(step.at(call.args[1]))))
    return call.receiver if is_new else None, "the new layer"


def _overlaps(module: Ref, holder: Ref) -> bool:
    """Also for a layer that a loop takes from the holder."""
    made = [each.value for each in sources.local_sources(module)]
    listed = [module.at(each.base) for each in made if hasattr(each, "base") and each.function is module.value.function]
    return any(objects.is_part_of(each, holder) for each in (module, *listed)) or objects.is_part_of(holder, module)


def _may_hold(store: Store) -> bool:
    return not isinstance(store.target, Attr) or store.target.name not in ("data", "grad")


def _written_call(value: Value) -> Call | None:
    """The call that an assignment stores, directly or through a variable."""
    only = value.definitions[0] if isinstance(value, Name) and len(value.definitions) == 1 else None
    written = only.value if only else value
    return written if isinstance(written, Call) else None


def _made_by(call: Ref) -> list[Ref]:
    """The objects that a call gives, if it makes them all itself."""
    made = objects.objects(call)
    sites = [nesting.site_beside(each, call) for each in made]
    is_own = all(each and each.value.statement is call.value.statement for each in sites)
    return [each for each in made if is_own and isinstance(each.value, Call)]


def _has_new_weights(made: Ref) -> bool:
    if callee_name(made) == layers.SEQUENTIAL:
        stages = (each for each in layers.possible_stages(made) if isinstance(each.value, Call))
        return any(_has_new_weights(each) for stage in stages for each in _made_by(stage))
    if cls := objects.class_of(made):
        return members.builds_weights(cls)
    is_frozen = "requires_grad" in getattr(made.value, "keywords", ())
    return not is_frozen and members.content(made) is members.Content.WEIGHTS


def _is_named_alike(assignment: Ref, holder: Ref) -> bool:
    """It assigns a variable or an attribute through which the holder was reached."""
    step = assignment.value
    assert isinstance(step, Definition)
    for each in sources.trail(holder):
        value = each.value
        if step.path and isinstance(value, Read | Definition) and value.path == step.path:
            is_own = isinstance(step, Store) and objects.is_self(step.target.base) and step.function.owner
            if value.function is step.function or (is_own and value.function.owner is step.function.owner):
                return True
    return False


def _is_other_model(call: Ref, assignment: Definition) -> bool:
    made = _made_by(call)
    if not made or not all(callee_name(each) in _COPIES or kinds.is_module(each) for each in made):
        return False
    is_built_from_old = any(getattr(each, "path", None) == assignment.path for each in call.value.walk())
    is_given_module = any(kinds.is_module(call.at(each)) for each in call.value.walk() if isinstance(each, Read))
    return all(callee_name(each) in _COPIES for each in made) or not (is_built_from_old or is_given_module)
