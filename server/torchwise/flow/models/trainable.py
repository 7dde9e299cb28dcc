"""Whether a Module has weights that require grad, so that its output carries a graph."""

from __future__ import annotations

import enum
from collections.abc import Iterator

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Call, Defined, Element, Param, Value
from torchwise.flow.models import freezing
from torchwise.flow.resolve import (
    classes,
    constants,
    containers,
    kinds,
    layers,
    objects,
    roles,
    sources,
)
from torchwise.flow.resolve.names import callee_name, resolve
from torchwise.spec.names import makes_module
from torchwise.spec.pytorch.autograd import (
    MODEL_TAKING_HOOK,
    PRETRAINED_KEYWORDS,
    WEIGHT_LOADERS,
    makes_model_without_gradients,
)
from torchwise.spec.tables.operations import LAYERS
from torchwise.spec.topics import Topic, suggests

#: Nobody calls these on a criterion or a transform.
_SHOW_WEIGHTS = frozenset({"eval", "train", "parameters", "named_parameters", "state_dict", "load_state_dict"})


class Weights(enum.IntEnum):
    NONE = 0  # none at all, or all frozen
    UNKNOWN = 1
    LIKELY = 2  # a model whose layers we cannot see
    TRAINABLE = 3


@fact(on_cycle=Weights.UNKNOWN)
def weights(module: Ref) -> Weights:
    """Takes a Module, or a Parameter. A model that is frozen at one time and not at another is unknown."""
    held = _held_weights(module)
    if held < Weights.LIKELY:
        return held
    frozen = freezing.is_frozen(module)
    return Weights.UNKNOWN if frozen is None else Weights.NONE if frozen else held


@fact(on_cycle=False)
def is_model_if_called(ref: Ref) -> bool:
    """For a value of unknown kind: it is unpickled by torch, or some function that holds it calls its `eval()`."""
    made = objects.objects(ref)
    if any(objects.class_of(each) or isinstance(each.value, Defined) for each in made):
        return False
    if any(map(_is_given_to_hook, made)) or (made and all(callee_name(each) == "torch.load" for each in made)):
        return True
    methods = (read.value.parent for read in freezing.names_of(ref))
    return any(
        isinstance(each, Attr) and each.name == "eval" and not getattr(each.parent, "args", True) for each in methods
    )


def is_switched_nearby(value: Value) -> bool:
    """Its own function calls `eval()` on the same expression, such as `trainer.model` or `nets["critic"]`."""
    path = getattr(value, "path", None)
    calls = value.function.body.calls_near(value) if path and value.function.mentions("eval") else ()
    return any(each.name == "eval" and getattr(each.receiver, "path", None) == path for each in calls)


def _is_given_to_hook(source: Ref) -> bool:
    """A framework hands its model to the hook that computes the loss."""
    value, function = source.value, source.value.function
    is_first = isinstance(value, Param) and value.index == 1 and function.name == MODEL_TAKING_HOOK
    return is_first and roles.is_framework_method(function)


def is_copy_of_another(module: Ref) -> bool:
    """It is a deep copy, or loads another Module's `state_dict()`, as a target network does."""
    if any(callee_name(each) == "copy.deepcopy" for each in objects.objects(module)):
        return True
    methods = (read.value.parent for read in freezing.names_of(module))
    loads = (each.parent for each in methods if isinstance(each, Attr) and each.name == "load_state_dict")
    return any(isinstance(each, Call) and getattr(each.argument(0), "name", "") == "state_dict" for each in loads)


def builds_weights(ref: Ref) -> bool:
    return _built_weights(ref) is Weights.TRAINABLE


def loadings(module: Ref) -> Iterator[Ref]:
    """The calls that give a Module, or one that holds it, trained weights."""
    for source in objects.prototypes(module):
        call = source.value
        if isinstance(call, Call):
            asked = (
                constants.constant(source.at(call.keywords[each])) for each in PRETRAINED_KEYWORDS & {*call.keywords}
            )
            if call.name in WEIGHT_LOADERS or any(each is None or each.value for each in asked):
                yield source
    for read in freezing.names_of(module):
        use = read.value.parent
        is_call = isinstance(use, Call) or (isinstance(use, Attr) and isinstance(use.parent, Call))
        if use and is_call and suggests(getattr(use, "name", ""), Topic.LOADING):
            yield read.at(use)
    if isinstance(module.value, Attr) and kinds.is_module(holder := module.at(module.value.base)):
        yield from loadings(holder)


def _held_weights(module: Ref) -> Weights:
    made = objects.prototypes(module)
    found = [_made_with(each) for each in made]
    is_open = Weights.UNKNOWN in found and Weights.TRAINABLE not in found
    if is_open and (all(map(_is_loaded, made)) or _is_used_as_model(module)):
        return Weights.LIKELY
    highest = max(found, default=Weights.UNKNOWN)
    return min(highest, Weights.UNKNOWN) if Weights.NONE in found else highest


def _is_loaded(source: Ref) -> bool:
    """A Module that comes with trained weights has some, whatever its class."""
    call = source.value
    return isinstance(call, Call) and call.name == "from_pretrained"


@fact(on_cycle=Weights.NONE)
def _made_with(source: Ref) -> Weights:
    call, name = source.value, callee_name(source)
    if cls := objects.class_of(source):
        own = _class_weights(cls)
        given = call.arguments if isinstance(call, Call) and own is Weights.UNKNOWN else []
        return max([own, *(_built_weights(source.at(each)) for each in given)])
    if not isinstance(call, Call):
        return Weights.LIKELY if _is_given_to_hook(source) else Weights.UNKNOWN
    if name in (layers.SEQUENTIAL, "torch.nn.ModuleList", "torch.nn.ModuleDict"):
        parts = layers.stages(source) if name == layers.SEQUENTIAL else [e.value for e in containers.entries(source)]
        return max([*map(_built_weights, parts), *_borrowed_weights(source)], default=Weights.UNKNOWN)
    if layer := layers.layer_of(source):
        return Weights.TRAINABLE if layer.has_weights else Weights.NONE
    if name == "torch.nn.Parameter":
        wanted = call.argument(1, "requires_grad")
        verdict = constants.truth(source.at(wanted)) if wanted else True
        return Weights.UNKNOWN if verdict is None else Weights.TRAINABLE if verdict else Weights.NONE
    if makes_model_without_gradients(name):
        return Weights.NONE
    if name in ("torch.load", "torch.jit.load"):
        return Weights.LIKELY
    return Weights.TRAINABLE if makes_module(name) else Weights.UNKNOWN


def _borrowed_weights(container: Ref) -> Iterator[Weights]:
    """`nn.Sequential(*list(resnet.children())[:-1])` takes over the layers of another model."""
    given = (
        each
        for value in container.value.walk()
        if isinstance(value, Element)
        for each in _listings(container.at(value.base))
    )
    yield from (min(weights(each), Weights.LIKELY) for each in given)


def _listings(ref: Ref) -> Iterator[Ref]:
    for source in sources.local_sources(ref):
        for call in source.value.walk():
            if isinstance(call, Call) and call.name == "children" and call.receiver:
                yield source.at(call.receiver)


@fact(on_cycle=Weights.NONE)
def _built_weights(ref: Ref) -> Weights:
    """For a value that need not be a Module at all."""
    made = [each for each in sources.local_sources(ref) if callee_name(each) != "torch.load"]
    found = (_built_weights(inner) if (inner := objects.unwrapped(each)) else _made_with(each) for each in made)
    return max(found, default=Weights.UNKNOWN)


@shared(on_cycle=Weights.NONE)
def _class_weights(cls: Class) -> Weights:
    """By what the constructors of its lineage build, and the functions that they call."""
    bases = classes.library_bases(cls)
    if any(base in LAYERS and LAYERS[base].has_weights for base in bases):
        return Weights.TRAINABLE
    constructors = [function for each in classes.lineage(cls) if (function := classes.method([each], "__init__"))]
    inherited = Weights.LIKELY if any(map(makes_module, bases)) else Weights.UNKNOWN
    return max([inherited, *map(_weights_built_in, constructors)])


@remembered(on_cycle=Weights.UNKNOWN)
def _weights_built_in(function: Function) -> Weights:
    found = Weights.UNKNOWN
    for call in sorted(function.body.calls, key=lambda each: not callee_name(each)):
        target, owner = resolve(call.func), function.owner
        if target is None and owner and call.receiver and objects.is_self(call.receiver):
            target = classes.method(classes.lineage(owner), call.name)
        if isinstance(target, Function):
            found = max(found, _weights_built_in(target))
        elif isinstance(target, Class):
            found = max(found, _class_weights(target))
        elif target and callee_name(call) not in ("torch.load", layers.SEQUENTIAL):
            found = max(found, _made_with(Ref(call)))
        if found is Weights.TRAINABLE:
            break
    return found


def _is_used_as_model(module: Ref) -> bool:
    return is_switched_nearby(module.value) or any(
        isinstance(read.value.parent, Attr) and read.value.parent.name in _SHOW_WEIGHTS
        for read in freezing.names_of(module)
    )
