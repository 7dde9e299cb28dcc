"""The type of what a call gives."""

from __future__ import annotations

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Call, Const
from torchwise.flow.resolve import calls, classes, constants, layers, objects
from torchwise.flow.resolve.names import callee_name
from torchwise.flow.tensors.python_types import batches, inference, targets
from torchwise.flow.tensors.python_types.targets import Role, Target
from torchwise.flow.tensors.python_types.typed import Typed, Types, agreed
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch import python_types as table
from torchwise.spec.pytorch.vision_data import COMPOSE, LABELLED_IMAGES, TRANSFORMS, missing_parts
from torchwise.spec.tables.signatures import Misfit, Want, members, signatures


def of_call(ref: Ref, call: Call) -> Types:
    if call.keywords and not table.CHANGE_THE_RESULT.isdisjoint(call.keywords) and not call.name[:1].isupper():
        return None
    name = callee_name(call)
    if name and (found := _of_library(ref, call, name)):
        return found
    if not name and call.receiver and (found := _of_method(ref, call, ref.at(call.receiver))):
        return found
    target = targets.target(ref)
    if target is None:
        return None
    if target.role is Role.CONSTRUCTOR:
        is_known = target.cls or members(target.name) or target.name in (COMPOSE, *TRANSFORMS)
        name = table.INSTANCE if target.cls else target.name
        if name == table.MODULE:  # a bare Module is a placeholder, or a holder of anything
            return None
        return (Typed(name, ref, target.cls),) if is_known and not targets.is_given_data(ref, target) else None
    if target.function:
        return _returned(ref, target.function)
    return of_layer(ref, target.instances) if target.role is Role.FORWARD else _declared(ref, call, target)


def of_layer(ref: Ref, instances: tuple[Typed, ...]) -> Types:
    """What a call of one of torch's layers, or of a transform, gives."""
    name = instances[0].name
    if name == table.SEQUENTIAL:
        chains = (layers.stages(each.origin) for each in instances)
        lasts = agreed(inference.types(each[-1]) if each else None for each in chains)
        return of_layer(ref, lasts) if lasts and lasts[0].name != table.SEQUENTIAL else None
    if name == COMPOSE or name in TRANSFORMS:
        made = {batches.transformed(each.origin, "") for each in instances}
        return (Typed(made.pop(), ref),) if len(made) == 1 and "" not in made else None
    if name in table.PAIR_LAYERS:
        tensor = Typed(table.TENSOR, ref)
        state = Typed(table.TUPLE, ref, parts=(tensor, tensor)) if table.PAIR_LAYERS[name] else None
        return (Typed(table.TUPLE, ref, parts=(tensor if name.endswith("Attention") else None, state)),)
    makers = (each.origin.value for each in instances)
    if name.endswith("Identity") or ("MaxPool" in name and any(map(_may_return_indices, makers))):
        return None
    gives_tensor = any(each.result == table.TENSOR for each in signatures(f"{name}.forward")) or "MaxPool" in name
    return (Typed(table.TENSOR, ref),) if gives_tensor else None


def _may_return_indices(maker: object) -> bool:
    if not isinstance(maker, Call) or maker.has_unpacking or "return_indices" in maker.keywords:
        return True
    return len(maker.args) > (4 if maker.name.startswith("MaxPool") else 1)


def _of_library(ref: Ref, call: Call, name: str) -> Types:
    if name in table.MADE_BY:
        return (Typed(table.MADE_BY[name], ref),)
    if name in table.SIZE_POSITIONS and call.argument(table.SIZE_POSITIONS[name], "size"):
        return (Typed(table.ARRAY, ref),)
    if name in LABELLED_IMAGES or missing_parts(name):
        return (Typed(name, ref),)
    first = call.argument(0)
    if first and name in table.KEEP_TYPE:
        found = inference.types(ref.at(first))
        return found if found and (name.startswith("copy.") or found[0].name == table.ARRAY) else None
    if first and name == "next" and len(call.args) == 1:
        return batches.element(ref.at(first), ref)
    return _loaded(ref, call) if first and name == "torch.load" else None


def _loaded(ref: Ref, call: Call) -> Types:
    """A dict, if that is all that this file saves under the same path, or if transformers gives files this name."""
    if isinstance(named := call.args[0] if call.args else None, Const) and str(named.value).endswith(
        table.WEIGHTS_FILE
    ):
        return (Typed(table.DICT, ref),)
    roots = call.function.module.mentioning("save")
    path = constants.constant(call.args[0]) if roots else None
    functions = (inner for root in roots for inner in root.with_nested()) if path else ()
    saves = (read.parent for each in functions for read in each.body.reads_of("save"))
    are_dicts = []
    for save in (each for each in saves if isinstance(each, Call) and callee_name(each) == "torch.save"):
        saved, file = save.argument(0, "obj"), save.argument(1, "f")
        written = constants.constant(file) if file else None
        if saved and path and written and written.value == path.value:
            is_later = save.function is call.function and save.order > call.order
            is_dict = getattr(saved, "name", "") == "state_dict" or inference.name_of(saved) == table.DICT
            are_dicts.append(is_dict and not is_later)
    return (Typed(table.DICT, ref),) if are_dicts and all(are_dicts) else None


def _of_method(ref: Ref, call: Call, receiver: Ref) -> Types:
    found = None if objects.is_self(receiver.value) else inference.types(receiver)
    if not found:
        return (Typed(table.ARRAY, ref),) if call.name == "numpy" and _is_detached(receiver) else None
    owner = found[0]
    if owner.cls and (owner.name == table.CLASS or not targets.inherits(owner.cls, call.name)):
        return None
    if owner.family == table.MODULE and call.name in RETURN_THEIR_MODULE:
        return found
    name = table.METHOD_RESULTS.get(owner.family, {}).get(call.name)
    return (Typed(name, ref),) if name else None


def _is_detached(receiver: Ref) -> bool:
    """Only a tensor goes through `.detach().cpu()` or `.data.cpu()`."""
    value = receiver.value
    while isinstance(value, Call | Attr) and value.name not in ("detach", "data"):
        value = value.func if isinstance(value, Call) else value.base
    return isinstance(value, Call | Attr)


def _returned(ref: Ref, function: Function) -> Types:
    frames = calls.callees(ref)
    body = function.body
    if not frames or any(each.function is not function for each in frames) or body.is_generator or function.is_async:
        return None
    if not any(step.value for step in body.returns):
        is_final = function.name == "forward" or function.owner is None
        returns_at_all = body.exit.before and not classes.is_abstract(function)
        return (Typed(table.NONE, Ref(body.entry)),) if returns_at_all and is_final else None
    return agreed(inference.types(each) for frame in frames for each in calls.returned(frame)) or None


def _declared(ref: Ref, call: Call, target: Target) -> Types:
    """What the overloads that fit the arguments agree on."""
    overloads = signatures(target.name)
    if len({each.result for each in overloads}) > 1:
        overloads = [each for each in overloads if not call.has_unpacking and _may_fit(ref, call, each)]
    made = {each.result for each in overloads}
    if len(made) != 1 or "" in made or call.name == "as_subclass":
        return None
    return (Typed(made.pop(), ref),)


def _may_fit(ref: Ref, call: Call, signature: targets.Signature) -> bool:
    bound = signature.bind(len(call.args), list(call.keywords))
    if isinstance(bound, Misfit):
        return False
    given = zip(bound, call.arguments, strict=True)
    return not any(each.want is Want.TENSOR and inference.name_of(ref.at(value)) == table.INT for each, value in given)
