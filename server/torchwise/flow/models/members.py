"""What a Module or a plain container holds: weights, layers that follow the mode, or nothing of either."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence

from torchwise.flow.control import conditions
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class
from torchwise.flow.ir.inquiry import Ref, fact, remembered
from torchwise.flow.ir.values import Attr, Call, Collection, Defined, Element, Item, Op, Param, Store
from torchwise.flow.resolve import (
    attributes,
    callers,
    calls,
    classes,
    constants,
    containers,
    kinds,
    layers,
    objects,
    sources,
)
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve
from torchwise.spec.names import makes_module
from torchwise.spec.pytorch.modules import (
    CONTAINER_METHODS,
    REPARAMETRISERS,
    WEIGHTLESS_CALLABLES,
    affine_position,
    is_library_layer,
)
from torchwise.spec.tables.operations import LAYERS, Layer

PARAMETER = "torch.nn.Parameter"
_AFFINE = frozenset({"affine", "elementwise_affine"})
_PLAIN = frozenset({"list", "tuple", "dict", "collections.OrderedDict", "collections.defaultdict", "collections.deque"})


class Content(enum.IntEnum):
    """Ordered so that the highest of its parts describes a whole."""

    NOTHING = 0
    UNKNOWN = 1
    MODE = 2  # no weights, but it acts differently in training
    BUFFERS = 3
    HIDDEN_LAYERS = 4  # a Module that builds and calls layers whose class we cannot see
    WEIGHTS = 5


@fact(on_cycle=Content.NOTHING)
def content(source: Ref) -> Content:
    """For one of `objects`."""
    call = source.value
    if not isinstance(call, Call):
        return Content.UNKNOWN
    name = callee_name(call)
    if name in REPARAMETRISERS or name == PARAMETER or makes_module(name) or is_library_layer(name):
        return Content.WEIGHTS
    if name in ("copy.deepcopy", "copy.copy") and call.args:
        copied = source.at(call.args[0])
        found = content_of(copied)
        return Content.HIDDEN_LAYERS if found is Content.UNKNOWN and kinds.is_module(copied) else found
    if name == layers.SEQUENTIAL or name in CONTAINER_METHODS:
        return _container_content(source, call)
    if cls := objects.class_of(source):
        return _instance_content(source, cls) if classes.is_module_class(cls) else Content.UNKNOWN
    if name:
        return _layer_content(source, LAYERS[name]) if name in LAYERS else Content.UNKNOWN
    return _highest(_made_by(each, source) for each in _factories(source.at(call.func)))


def content_of(ref: Ref) -> Content:
    return _highest(map(content, objects.objects(ref)))


def is_plain_container(source: Ref) -> bool:
    """It makes a list, tuple or dict, whose members a Module does not register."""
    value = source.value
    if isinstance(value, Op) and value.operator in ("+", "*"):
        operands = value.operands[:1] if value.in_place else value.operands
        found = [sources.local_sources(source.at(operand)) for operand in operands]
        return any(_are_plain(each, source) for each in (found[:1] if value.operator == "+" else found))
    if isinstance(value, Item) and containers.is_slice(value.index):
        return _are_plain(sources.local_sources(source.at(value.base)), source)
    if isinstance(value, Collection):
        return value.form in ("list", "tuple", "dict")
    return value.star == "*" if isinstance(value, Param) else callee_name(value) in _PLAIN


@fact(on_cycle=())
def entries(container: Ref) -> Sequence[containers.Entry]:
    """What is put into a container, with what is in the lists that it is joined from."""
    value = container.value
    found = list(containers.entries(container))
    if isinstance(value, Param):
        found += _starred(container, value)
    operands = value.operands if isinstance(value, Op) else [value.base] if isinstance(value, Item) else []
    for operand in operands:
        joined = (each for each in sources.local_sources(container.at(operand)) if is_plain_container(each))
        found += (entry for each in joined for entry in entries(each))
    return list(dict.fromkeys(found))


def leaves(held: Iterable[Ref]) -> tuple[list[Ref], list[Ref]]:
    """The objects among the values, at any depth of plain containers, and those inner containers."""
    found: list[Ref] = []
    inner: list[Ref] = []
    queue = list(held)
    for ref in queue:
        for each in objects.objects(ref):
            if not is_plain_container(each):
                found.append(each)
            elif each not in inner:
                inner.append(each)
                queue += (entry.value for entry in entries(each))
    return list(dict.fromkeys(found)), inner


def family(owner: Class) -> list[Class]:
    """The classes whose methods can run on one of its objects."""
    return [*classes.lineage(owner), *first(Budget.SUBCLASSES, classes.subclasses(owner))]


def rivals(store: Store) -> list[Store]:
    """The other assignments to the same attribute that can run on one object, before or after this one."""
    owner = attributes.enclosing_class(store.function)
    methods = attributes.methods_mentioning(family(owner), getattr(store.target, "name", "")) if owner else ()
    stores = (each for function in dict.fromkeys([store.function, *methods]) for each in function.body.stores)
    others = (each for each in stores if each is not store and each.path == store.path)
    return [
        each for each in others if each.function is not store.function or not conditions.exclude_each_other(each, store)
    ]


def _are_plain(found: Sequence[Ref], outer: Ref) -> bool:
    earlier = [
        each
        for each in found
        if each.value.function is not outer.value.function or each.value.order < outer.value.order
    ]
    return bool(earlier) and all(map(is_plain_container, earlier))


def _starred(ref: Ref, param: Param) -> Iterator[containers.Entry]:
    """The arguments that `*args` collects."""
    named = sum(each.index is not None and not each.star for each in param.function.body.params)
    for frame in (each.frame for each in callers.contexts(ref)):
        if frame and frame.call:
            extra = frame.call.args[named - (frame.receiver is not None) :]
            yield from (containers.Entry(containers.ANY_KEY, Ref(each, frame.caller), frame.call) for each in extra)


def _highest(found: Iterable[Content]) -> Content:
    highest = Content.NOTHING
    for each in found:
        if each is Content.WEIGHTS:
            return each
        highest = max(highest, each)
    return highest


def _factories(callee: Ref) -> Iterator[Ref]:
    """What a callee such as `norm_layer` may be. A parameter's default counts, whatever the known callers pass."""
    for each in sources.trail(callee):
        value = each.value
        if isinstance(value, Param) and value.default and not (each.frame and each.frame.call):
            yield from _factories(each.at(value.default))
        elif isinstance(value, Call) and callee_name(value) == "functools.partial" and value.args:
            yield from _factories(each.at(value.args[0]))
        elif each in sources.upstream(each):
            yield each


def _made_by(factory: Ref, construction: Ref) -> Content:
    name, value = qualified_name(factory), factory.value
    if name in LAYERS:
        return _layer_content(construction, LAYERS[name])
    cls = value.target if isinstance(value, Defined) else None
    return (
        Content.WEIGHTS
        if is_library_layer(name) or (isinstance(cls, Class) and builds_weights(cls))
        else Content.UNKNOWN
    )


@remembered(on_cycle=False)
def builds_weights(cls: Class) -> bool:
    """A Module class whose constructors name a layer with weights. This reads no arguments, and so is cheap."""
    if not classes.is_module_class(cls):
        return False
    constructors = [each for base in classes.lineage(cls) if (each := classes.method([base], "__init__"))]
    made = [call for each in constructors for call in each.body.calls]
    names = [
        *classes.library_bases(cls),
        *(callee_name(call) for call in made if not _AFFINE.intersection(call.keywords)),
    ]
    if any(
        name == PARAMETER or is_library_layer(name) or (name in LAYERS and LAYERS[name].has_weights) for name in names
    ):
        return True
    return any(isinstance(inner := resolve(call.func), Class) and builds_weights(inner) for call in made)


def _layer_content(source: Ref, layer: Layer) -> Content:
    call = source.value
    assert isinstance(call, Call)
    affine = next((value for key, value in call.keywords.items() if key in _AFFINE), None)
    affine = affine or call.argument(affine_position(layer.name))
    has_weights = layer.has_weights if affine is None else constants.truth(source.at(affine)) is not False
    return Content.WEIGHTS if has_weights else Content.MODE if layer.depends_on_mode else Content.NOTHING


def _container_content(source: Ref, call: Call) -> Content:
    if callee_name(call) == layers.SEQUENTIAL:
        held = layers.possible_stages(source)
    else:
        held = [entry.value for entry in entries(source)]
    found = _highest(map(content, leaves(held)[0]))
    return Content.HIDDEN_LAYERS if found is Content.UNKNOWN or not held else found


def _instance_content(instance: Ref, cls: Class) -> Content:
    if builds_weights(cls):
        return Content.WEIGHTS
    bases = classes.library_bases(cls)
    found = _highest(_constructed_parts(instance, cls))
    forward = classes.method(classes.lineage(cls), "forward")
    follows_mode = any(base in LAYERS and LAYERS[base].depends_on_mode for base in bases)
    if follows_mode or (forward and forward.mentions("training")):
        return max(found, Content.MODE)
    if layers.SEQUENTIAL in bases and isinstance(instance.value, Call):
        return max(found, _highest(content_of(instance.at(each)) for each in instance.value.args))
    return found


def _constructed_parts(instance: Ref, cls: Class) -> Iterator[Content]:
    for frame in attributes.construction(instance):
        body = frame.function.body
        for store in body.stores:
            if isinstance(store.target, Attr) and objects.is_self(store.target.base):
                yield _stored_content(Ref(store.value, frame), store.target.name, cls)
        for call in body.calls:
            if call.name in ("register_parameter", "register_buffer") and call.arguments:
                yield Content.WEIGHTS if call.name == "register_parameter" else Content.BUFFERS
            elif call.name in ("add_module", "register_module", "setattr", "__init__", "append"):
                made = (each for each in call.arguments if not isinstance(each, Element) or call.name == "__init__")
                yield _highest(content_of(Ref(each, frame)) for each in made if not calls.callees(Ref(call, frame)))


def _is_made_out_of_sight(source: Ref) -> bool:
    return isinstance(source.value, Call) and objects.class_of(source) is None


def _stored_content(stored: Ref, name: str, cls: Class) -> Content:
    held = objects.objects(stored)
    found = _highest(map(content, held))
    if found is not Content.UNKNOWN or not any(map(_is_made_out_of_sight, held)):
        return found
    reads = attributes.self_reads(classes.lineage(cls), name)
    is_called = any(isinstance(read.parent, Call) and read.parent.func is read for read in reads)
    is_foreign = any(callee_name(each).startswith(WEIGHTLESS_CALLABLES) for each in held)
    return Content.HIDDEN_LAYERS if is_called and not is_foreign else found
