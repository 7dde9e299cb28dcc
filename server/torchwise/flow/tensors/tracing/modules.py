"""What torch's own Modules do: layers, containers, and the methods that every Module has."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torchwise.flow.ir.values import Value
from torchwise.flow.tensors.tracing import applying, builtin_methods, calling, instances, iterating, joining, refusals
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Bound, Closure, Instance, Key, Mutable, Scope, Table
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch.vision_data import missing_parts
from torchwise.spec.shapes.abstract import Layer, Many, Tensor, Unknown
from torchwise.spec.shapes.catalogue import EXPOSED_SETTINGS, LAYERS, OPERATIONS
from torchwise.spec.shapes.elementwise import dtype_after
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.promotion import CASTS, FLOATING, chosen, is_float
from torchwise.spec.shapes.sizes import Role, fresh
from torchwise.spec.shapes.vision import CLASSIFIERS, COMPOSERS, Classifier, need_pictures

SEQUENTIAL = "torch.nn.Sequential"
LISTS = (SEQUENTIAL, "torch.nn.ModuleList", "torch.nn.ParameterList", *COMPOSERS)
DICTS = ("torch.nn.ModuleDict", "torch.nn.ParameterDict")
#: Keys of an instance's state that no attribute can have.
WRAPPED, BUFFER, HOOKED, ARGUMENTS, _TRUNK = "<wrapped>", "<buffer>", "<hooked>", "<arguments>", "<trunk>"
_REGISTERING = ("add_module", "register_module", "register_buffer", "register_parameter")
_HOOKING = ("register_forward_hook", "register_forward_pre_hook")
METHODS = RETURN_THEIR_MODULE | {
    *("__init__", "forward", "children", "append", "extend", "insert", "pop", "update", "items", "values", "keys"),
    *_REGISTERING,
    *_HOOKING,
}
#: Assigning these leaves a layer's shapes as they are.
_HARMLESS_SETTINGS = frozenset(
    {"requires_grad", "training", "p", "eps", "momentum", "inplace", "name", "track_running_stats", "bias"}
    | {"in_features", "out_features"}
)
_ONLY_READING = frozenset({"parameters", "named_parameters", "state_dict", "load_state_dict", "zero_grad"})


def is_known(dotted: str) -> bool:
    return dotted in LAYERS or dotted in LISTS or dotted in DICTS or dotted in CLASSIFIERS


def construct(m: Machine, dotted: str, given: Arguments, site: Value) -> Instance:
    instance = Instance(m.now, None, dotted, site)
    instance.is_module = "transforms" not in dotted
    initialise(m, instance, given, site)
    return instance


def initialise(m: Machine, instance: Instance, given: Arguments, site: Value) -> None:
    """The constructor of its library class."""
    base = instance.base
    if base in LAYERS:
        _build_layer(m, instance, given, site)
    elif base in LISTS:
        _fill_container(m, instance, given, site)
    elif base in DICTS:
        builtin_methods.update(m, instance, given, site)
    elif base in CLASSIFIERS:
        _build_classifier(m, instance, CLASSIFIERS[base], given, site)
    elif given.values or not given.is_exact:
        calling.unseen(m, "", given, site)


def forward(m: Machine, scope: Scope, module: Instance, given: Arguments, site: Value) -> Any:
    if isinstance(layer := m.get(module, Key.LAYER), Layer):
        return applying.run_layer(m, module, layer, given, site)
    if isinstance(trunk := m.get(module, _TRUNK), Classifier):
        images = given.get(0)
        if not refusals.by_layer(m, module, given, site):
            _check_pictures(m, scope, module, images, site)
        is_batch = isinstance(images, Tensor) and images.rank == 4
        features = Tensor((images.shape[0] if is_batch else fresh("batch", Role.BATCH), trunk.features))
        features.dtype, features.origin = m.get(module, Key.DTYPE), module.made_at
        features.dtype = features.dtype if isinstance(features.dtype, str) and not m.autocast else FLOATING
        return _through(m, scope, module, (m.get(module, trunk.head),), features, site)
    children = m.get(module, Key.ITEMS)
    if module.base in (SEQUENTIAL, *COMPOSERS) and len(given.args) == 1 and isinstance(children, tuple):
        return _through(m, scope, module, children, given.args[0], site)
    m.lose(module)
    return Unknown()


def method(m: Machine, scope: Scope, module: Instance, name: str, given: Arguments, site: Value) -> Any:
    first, children = given.get(0), m.state(module).get(Key.ITEMS)
    if name == "__init__":
        return initialise(m, module, given, site)
    if name == "forward":
        return forward(m, scope, module, given, site)
    if name in RETURN_THEIR_MODULE and module.is_module:
        _convert_by(m, module, name, given)
        if name == "apply" and isinstance(first, Closure | Bound) and not module.is_supposed:
            _apply(m, scope, module, first, site)
        return module
    if name in _REGISTERING:
        return _register(m, module, name, given.get(0, "name"), given.values[1] if len(given.values) > 1 else Unknown())
    if name in _HOOKING:
        m.put(module, HOOKED, True)
    elif name == "children" and module.is_module:
        return _children_of_classifier(m, module) if children is None else children
    elif module.base in DICTS:
        return builtin_methods.table_method(m, module, name, given, site)
    elif children is not None:
        builtin_methods.list_method(m, module, name, given, site)
        return module if name != "pop" else Unknown()
    m.lose(first)
    return calling.unseen(m, "", given, site)


def note_assignment(m: Machine, module: Instance, name: str, value: Any) -> None:
    """What `module.name = value` does beside that."""
    state = m.state(module)
    if Key.LAYER in state and name not in _HARMLESS_SETTINGS and (module.cls is None or name in state):
        if not (name in state and isinstance(value, Tensor) and joining.covers(m, state[name], value)):
            m.put(module, Key.LAYER, _with_weight(module, state.get(name), value) if name == "weight" else Unknown())
    elif isinstance(trunk := state.get(_TRUNK), Classifier) and name != trunk.head:
        if name != "conv1" and name not in missing_parts(module.base):
            m.put(module, _TRUNK, Unknown())
    elif module.base == SEQUENTIAL and isinstance(children := state.get(Key.ITEMS), tuple | Many):
        names = state.get(Key.NAMES)
        if isinstance(names, tuple) and isinstance(children, tuple) and name in names:
            at = names.index(name)
            m.put(module, Key.ITEMS, (*children[:at], value, *children[at + 1 :]))
        elif (isinstance(value, Instance) and value.is_module) or (isinstance(value, Unknown) and not value.name):
            _add_child(m, module, name, value)


def _with_weight(layer: Instance, old: Any, new: Any) -> Layer | Unknown:
    """A Linear follows its new weight. A convolution whose kernels have lost a dimension can take nothing."""
    if layer.base == "torch.nn.Linear" and not layer.cls and isinstance(new, Tensor) and new.rank == 2:
        return Layer(lambda input: OPERATIONS["torch.nn.functional.linear"](input, Tensor(new.shape)))
    is_known = isinstance(old, Tensor) and isinstance(new, Tensor) and ".Conv" in layer.base and not layer.cls
    if not (is_known and new.rank is not None and new.rank < 3 <= len(old.shape)):
        return Unknown()

    def run(input: Any) -> None:
        raise MisfitError(Flaw.SHAPE, f"needs a weight like {old.text}, but was given {new.text}", new)

    return Layer(run)


def set_children(m: Machine, holder: Mutable, children: iterating.Items) -> None:
    names = m.state(holder).get(Key.NAMES)
    m.put(holder, Key.ITEMS, children)
    if isinstance(names, tuple):
        held = children if isinstance(children, tuple) else [Unknown() for _ in names]
        for name, child in zip(names, held, strict=False):
            if isinstance(name, str):
                m.put(holder, name, child)


def like_container(m: Machine, container: Instance, children: iterating.Items, site: Value) -> Instance:
    part = Instance(m.now, None, container.base, site)
    part.is_module = container.is_module
    m.put(part, Key.ITEMS, children)
    return part


def parts(m: Machine, module: Instance) -> Iterator[Instance]:
    """It and all the Modules that are registered in it."""
    found = {module: None}
    queue = [module]
    for each in queue:
        yield each
        for key, held in m.state(each).items():
            inner = ([held.item] if isinstance(held, Many) else held) if key is Key.ITEMS else [held]
            fresh_parts = [
                part for part in inner if isinstance(part, Instance) and part.is_module and part not in found
            ]
            found |= dict.fromkeys(fresh_parts)
            queue += dict.fromkeys(fresh_parts)


def convert(m: Machine, module: Instance, dtype: str) -> None:
    for part in parts(m, module):
        for key, held in list(m.state(part).items()):
            if key is Key.DTYPE:
                m.put(part, key, dtype)
            elif isinstance(held, Tensor) and held.is_registered and is_float(held.dtype):
                m.put(part, key, _weight(held.shape, dtype, held.origin, is_open=held.is_open))


def _apply(m: Machine, scope: Scope, module: Instance, function: Closure | Bound, site: Value) -> None:
    """One part of each kind shows whether an initialiser can take them all."""
    kinds = {(each.base, each.cls, m.state(each).get("bias", each) is None): each for each in parts(m, module)}
    for part in kinds.values():
        calling.call(m, scope, function, Arguments([part]), site)


def _convert_by(m: Machine, module: Instance, name: str, given: Arguments) -> None:
    if name in ("to", "type"):
        found = chosen(applying.plain(m, given.get(0 if name == "type" else None, "dtype")), "")
        dtype = dtype_after("", tuple(given.args)) if found == "" else found
    else:
        dtype = CASTS.get(name, "")
    if name == "apply":
        m.lose(given.get(0))
    elif dtype != "":
        convert(m, module, dtype if dtype and is_float(dtype) else FLOATING)


def _weight(shape: Any, dtype: str | None, site: Value, *, is_open: bool = False) -> Tensor:
    return Tensor(shape, dtype, is_open, is_registered=True, origin=site, dtype_origin=site)


def _default_dtype(m: Machine, given: Arguments) -> str:
    default = "float32" if applying.has_plain_default(m) else FLOATING
    return chosen(applying.plain(m, given.kwargs.get("dtype")), default) or FLOATING


@cache
def _parameter_names(declaration: Callable[..., Layer]) -> list[str]:
    found = inspect.signature(declaration).parameters.values()
    return [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


def _build_layer(m: Machine, module: Instance, given: Arguments, site: Value) -> None:
    declaration = LAYERS[module.base]
    layer = applying.declared(m, "", declaration, given, site)
    m.put(module, Key.LAYER, layer)
    m.put(module, ARGUMENTS, tuple(applying.plain(m, each) for each in given.values))
    if not (isinstance(layer, Layer) and layer.weights):
        return
    m.put(module, Key.DTYPE, dtype := _default_dtype(m, given))
    for name, shape in layer.weights.items():
        m.put(module, name, _weight(shape, dtype, site))
    if "bias" not in layer.weights and module.base.startswith(("torch.nn.Conv", "torch.nn.Linear")):
        m.put(module, "bias", None)
    for name, held in (dict(zip(_parameter_names(declaration), given.args, strict=False)) | given.kwargs).items():
        if name in EXPOSED_SETTINGS:
            m.put(module, name, held)


def _fill_container(m: Machine, container: Instance, given: Arguments, site: Value) -> None:
    first = given.args[0] if given.args else next(iter(given.kwargs.values()), None)
    named = m.entries(first) if isinstance(first, Table) else None
    children: iterating.Items
    if not given.is_exact or (container.base == SEQUENTIAL and isinstance(first, Table) and named is None):
        calling.unseen(m, "", given, site)
        children = Many(Unknown())
    elif container.base == SEQUENTIAL:
        children = tuple(given.args if named is None else named.values())
        m.put(container, Key.NAMES, tuple(named or [None] * len(children)))
    else:
        if container.base in COMPOSERS and isinstance(first, Instance) and first.base in LAYERS:
            m.report(MisfitError(Flaw.CALL, "needs a list of transforms, but gets one"), site, None, None)
        children = () if first is None else iterating.items_of(m, first, site)
    set_children(m, container, children)


def _add_child(m: Machine, container: Instance, name: str | None, child: Any) -> None:
    state = m.state(container)
    children, names = state[Key.ITEMS], state.get(Key.NAMES)
    if isinstance(names, tuple) and isinstance(children, tuple):
        m.put(container, Key.NAMES, (*names, *[None] * (len(children) - len(names)), name))
    m.put(container, Key.ITEMS, iterating.chained(m, children, (child,)))


def _register(m: Machine, module: Instance, method: str, name: Any, held: Any) -> None:
    if method == "register_buffer" and isinstance(held, Tensor):
        meaning, held = held.meaning, _weight(held.shape, held.dtype, held.origin, is_open=held.is_open)
        held.meaning = meaning
        m.put(module, (BUFFER, name), True)
    is_child = method.endswith("module") and Key.ITEMS in m.state(module)
    names = m.state(module).get(Key.NAMES)
    if is_child and not (isinstance(names, tuple) and name in names):
        _add_child(m, module, name if isinstance(name, str) else None, held)
    if isinstance(name, str):
        instances.set_attribute(m, module, name, held)
    elif not is_child:
        m.lose(held)
        m.put(module, Key.OPEN, True)


def _build_classifier(m: Machine, model: Instance, known: Classifier, given: Arguments, site: Value) -> None:
    if not (given.is_exact and given.kwargs.keys() <= {"pretrained", "weights", "progress", "num_classes"}):
        return
    classes, width, stages = given.kwargs.get("num_classes", 1000), known.features, list[Instance]()
    for at, size in enumerate(known.stages or (1000,), 1 - max(len(known.stages), 1)):
        made = Arguments([width, size if at else classes]) if size else Arguments()
        stages.append(construct(m, "torch.nn.Linear" if size else "torch.nn.Identity", made, site))
        width = size or width
    m.put(model, known.head, construct(m, SEQUENTIAL, Arguments(list(stages)), site) if known.stages else stages[0])
    m.put(model, Key.DTYPE, _default_dtype(m, given))
    m.put(model, _TRUNK, known)


def _is_as_built(m: Machine, model: Instance) -> bool:
    """Nothing has reached into the classifier's trunk."""
    return model.unseen.members.keys() <= _ONLY_READING and "conv1" not in m.state(model) and not model.cls


def _check_pictures(m: Machine, scope: Scope, model: Instance, images: Any, site: Value) -> None:
    if isinstance(stem := m.get(model, "conv1"), Instance) and stem.base == "torch.nn.Conv2d" and "resn" in model.base:
        calling.call(m, scope, stem, Arguments([images]), site)
    # Code that we do not follow leaves the dtype vague, and may have replaced the first layer.
    is_sure = _is_as_built(m, model) and m.get(model, Key.DTYPE) != FLOATING
    if is_sure or "conv1" not in m.state(model):
        applying.check(m, site, need_pictures, images, 3 if is_sure else None)


def _children_of_classifier(m: Machine, model: Instance) -> iterating.Items:
    known = m.get(model, _TRUNK)
    if not (isinstance(known, Classifier) and known.trunk and _is_as_built(m, model)):
        return Many(Unknown())
    stages = [Instance(m.now, None, "torchvision.models.Stage", model.made_at) for _ in known.trunk]
    for stage, layer in zip(stages, known.trunk, strict=True):
        stage.is_module = True
        m.put(stage, Key.LAYER, layer)
    return (*stages, m.get(model, known.head))


def _through(m: Machine, scope: Scope, container: Instance, children: tuple[Any, ...], held: Any, site: Value) -> Any:
    """A layer of a container has no call of its own, so it is known by the call that made it."""
    m.sites.append(site)
    outer, m.handed = m.handed, (m.handed if site is container.made_at else (site, Arguments([held])))
    try:
        for child in children:
            place = child.made_at if isinstance(child, Instance) and child.made_at else site
            held = calling.call(m, scope, child, Arguments([held]), place)
    finally:
        m.sites.pop()
        m.handed = outer
    return held
