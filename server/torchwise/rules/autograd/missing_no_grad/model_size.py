"""Whether a model's activations for one sample are next to nothing."""

from __future__ import annotations

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Call
from torchwise.flow.resolve import classes, kinds, layers, objects
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.pytorch.modules import is_light_layer


@fact(on_cycle=True, in_any_run=True)
def is_light(module: Ref) -> bool:
    """We see all its layers, and they work on vectors: none on images, and none is attention."""
    made = objects.prototypes(module)
    return bool(made) and all(map(_is_made_light, made))


def _is_made_light(source: Ref) -> bool:
    if cls := objects.class_of(source):
        given = map(source.at, source.value.arguments if isinstance(source.value, Call) else ())
        return _is_light_class(cls) and all(is_light(each) for each in given if kinds.is_module(each))
    if callee_name(source) == layers.SEQUENTIAL:
        return all(map(is_light, layers.possible_stages(source)))
    return is_light_layer(callee_name(source))


def _is_light_class(cls: Class) -> bool:
    constructors = filter(None, (classes.method([each], "__init__") for each in classes.lineage(cls)))
    is_plain = {"torch.nn.Module", "object"}.issuperset(classes.library_bases(cls))
    return is_plain and all(map(_builds_only_light, constructors))


@remembered(on_cycle=True, in_any_run=True)
def _builds_only_light(function: Function) -> bool:
    for call in function.body.calls:
        target, owner = resolve(call.func), function.owner
        if target is None and owner and call.receiver and objects.is_self(call.receiver):
            target = classes.method(classes.lineage(owner), call.name)
        if isinstance(target, Function | Class):
            if not (_builds_only_light(target) if isinstance(target, Function) else _is_light_class(target)):
                return False
        elif isinstance(target, str) and kinds.is_module(call) and not is_light_layer(callee_name(call)):
            return False
    return True
