"""Whether a Module has layers that behave differently in train and eval mode."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torchwise.flow.control import conditions
from torchwise.flow.ir.allowance import first
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.derived import element_of
from torchwise.flow.ir.inquiry import Frame, Ref, fact, remembered
from torchwise.flow.ir.installed import is_installed
from torchwise.flow.ir.values import Attr, Branch, Call, Element, Item, Name, Op, Param, Store, Value
from torchwise.flow.models import trainable
from torchwise.flow.resolve import (
    attributes,
    calls,
    classes,
    constants,
    installed,
    layers,
    objects,
    registries,
    roles,
    sources,
)
from torchwise.flow.resolve.names import callee_name, is_mentioned, qualified_name, resolve
from torchwise.spec.pytorch import modes as spec

_HOLDERS = frozenset({"Sequential", "ModuleList", "ModuleDict", "TransformerEncoder", "TransformerDecoder"})
_ADDERS = frozenset({"add_module", "append", "extend", "insert"})


class ModeLayer(NamedTuple):
    #: "dropout", "batch norm" or the like.
    what: str
    #: The call that builds or applies it. None for a model whose layers we cannot see.
    origin: Value | None


@fact(on_cycle=None)
def mode_layer(ref: Ref) -> ModeLayer | None:
    """One layer that makes a Module depend on its mode, in any of the objects that the value may be."""
    made = objects.prototypes(ref)
    return _any(_in_object(each) for each in made if len(made) == 1 or not conditions.never_runs(each, ref))


def possible_mode_layer(ref: Ref) -> ModeLayer | None:
    """Like `mode_layer`, but a model that is built out of our sight, as from a registry, may have any."""
    if found := mode_layer(ref):
        return found
    made = objects.prototypes(ref)
    if not made:
        return None
    if any(map(_is_seen, made)):
        part = next(filter(None, map(_picked_part, made)), None)
        return ModeLayer(spec.EITHER, part) if part and _may_be_project_model(ref) else None
    is_picked = all(registries.candidates(each) is not None for each in made) and _may_be_project_model(ref)
    return ModeLayer(spec.EITHER, made[0].value if is_picked else None)


def _may_be_project_model(ref: Ref) -> bool:
    """The user chooses among the project's models, of which some have such layers. A loss is picked in the same way."""
    if not any(map(is_mentioned, spec.LAYER_WORDS)):
        return False
    return trainable.weights(ref) is not trainable.Weights.UNKNOWN or any(trainable.loadings(ref))


@fact(on_cycle=None)
def _picked_part(instance: Ref) -> Value | None:
    """A part, at any depth, that is built by a name that we cannot look up."""
    cls = objects.class_of(instance)
    if cls is None or not classes.is_module_class(cls) or classes.method(classes.lineage(cls), "train"):
        return None
    for frame in attributes.construction(instance):
        built = (each for each in frame.function.body.stores if isinstance(each.value, Call))
        for store in (each for each in built if not (callee_name(each.value) or _is_unused(each.value))):
            for maker in objects.objects(Ref(store.value, frame)):
                if found := maker.value if registries.candidates(maker) == () else _picked_part(maker):
                    return found
    return None


def _is_seen(source: Ref) -> bool:
    is_known = callee_name(source).startswith(spec.KNOWN_LIBRARIES)
    return is_known or objects.class_of(source) is not None or bool(registries.candidates(source))


def _any(options: Iterable[ModeLayer | None]) -> ModeLayer | None:
    return next(filter(None, options), None)


@fact(on_cycle=None)
def _in_object(source: Ref) -> ModeLayer | None:
    if cls := objects.class_of(source):
        return _in_instance(source, cls) if classes.is_module_class(cls) else None
    call = source.value
    if not isinstance(call, Call):
        return None
    if options := first(Budget.SUBCLASSES, registries.candidates(source) or ()):
        return _any(
            _in_instance(source, each) for each in options if isinstance(each, Class) and classes.is_module_class(each)
        )
    if callee_name(call).removeprefix("torch.nn.") in _HOLDERS:
        return _any(map(mode_layer, _held(source, call)))
    return _in_library_call(source, call) or _in_installed_source(source, call)


def _in_installed_source(source: Ref, call: Call) -> ModeLayer | None:
    """For a name whose declaration says nothing of its layers, or whose result we cannot follow."""
    name = callee_name(call)
    is_judged = not name or spec.dropout_rate(name) or spec.builds_by_name(name) or spec.mode_dependent_layers(name)
    found = None if is_judged else installed.any_definition(name)
    if isinstance(found, Class):
        constructor = classes.method(classes.lineage(found), "__init__")
        frames = [calls.enter(constructor, call, source.frame, source)] if constructor else []
        return _in_instance(source, found, frames)
    return _built_in(calls.enter(found, call, source.frame, None)) if found else None


def _held(source: Ref, call: Call) -> Iterator[Ref]:
    added = [call]
    for read in getattr(call.parent, "reads", ()):
        if isinstance(use := read.parent, Attr) and use.name in _ADDERS and isinstance(use.parent, Call):
            added.append(use.parent)
    for argument in (argument for each in added for argument in each.arguments):
        yield source.at(argument)
        if not isinstance(argument, Element):
            yield element_of(source.at(argument))
    if callee_name(call) == "torch.nn.Sequential":
        yield from layers.stages(source)


def _in_library_call(ref: Ref, call: Call) -> ModeLayer | None:
    name = callee_name(call) or _name_behind(ref, call)
    if rate := spec.dropout_rate(name):
        given = call.argument(rate.position, rate.keyword)
        drops = _may_be_on(ref.at(given)) if given else rate.is_on_by_default
        return ModeLayer(spec.DROPOUT, call) if drops and not _is_single_recurrent_layer(ref, call, name) else None
    tracks = call.keywords.get("track_running_stats")
    if tracks:
        return ModeLayer("running statistics", call) if constants.truth(ref.at(tracks)) and name else None
    if spec.builds_by_name(name):
        chosen = call.argument(0, "model_name") or call.keywords.get("name")
        literal = constants.constant(ref.at(chosen)) if chosen else None
        if literal is None:
            return ModeLayer(spec.EITHER, call)  # the user chooses the architecture, and most have one
        return ModeLayer(spec.BATCH_NORM, call) if spec.names_model_with_batch_norm(str(literal.value)) else None
    if is_picked_from_zoo(call):
        return ModeLayer(spec.EITHER, call)
    what = spec.mode_dependent_layers(name)
    return ModeLayer(what, call) if what and not _lacks_usual_layers(ref, call, what) else None


def _may_be_on(setting: Ref) -> bool:
    """A library offers dropout everywhere, and mostly leaves it off. There a setting counts if the user gives it."""
    verdict = constants.truth(setting)
    if verdict is not None or not is_installed(setting.value.function.module):
        return verdict is not False
    return any(not is_installed(each.value.function.module) for each in sources.local_sources(setting))


def _lacks_usual_layers(ref: Ref, call: Call, what: str) -> bool:
    """Its norm is another or keeps no statistics beyond the last batch, or the head with its dropout is replaced."""
    momentum = call.keywords.get("momentum")
    if "norm_layer" in call.keywords or (momentum and getattr(constants.constant(ref.at(momentum)), "value", 0) == 1):
        return True
    heads = attributes.outside_stores(ref, spec.DROPOUT_HEAD) if what == spec.DROPOUT else ()
    return any(not mode_layer(each) for each in heads)


def _is_single_recurrent_layer(ref: Ref, call: Call, name: str) -> bool:
    """A recurrent network applies dropout only between its layers."""
    if name not in ("torch.nn.RNN", "torch.nn.LSTM", "torch.nn.GRU") or call.has_unpacking:
        return False
    depth = call.argument(2, "num_layers")
    return depth is None or getattr(constants.constant(ref.at(depth)), "value", None) == 1


def is_picked_from_zoo(call: Call) -> bool:
    """`models.__dict__[name]()` or `getattr(models, name)()`."""
    func = call.func
    if isinstance(func, Item):
        return qualified_name(func.base) == f"{spec.MODEL_ZOO}.__dict__"
    is_lookup = isinstance(func, Call) and callee_name(func) == "getattr" and bool(func.args)
    return is_lookup and isinstance(func, Call) and qualified_name(func.args[0]) == spec.MODEL_ZOO


def _name_behind(ref: Ref, call: Call) -> str:
    """The layer class that a parameter such as `norm_layer` holds."""
    if not isinstance(call.func, Name | Attr) or (isinstance(call.func, Attr) and not objects.is_self(call.func.base)):
        return ""
    held = (each.value for each in sources.local_sources(ref.at(call.func)))
    names = (_partial_of(each) if isinstance(each, Call) else qualified_name(each) for each in held)
    return next(filter(spec.mode_dependent_layers, names), "")


def _partial_of(call: Call) -> str:
    is_plain = callee_name(call) == "functools.partial" and call.args and "track_running_stats" not in call.keywords
    return qualified_name(call.args[0]) if is_plain else ""


def _in_instance(instance: Ref, cls: Class, frames: Sequence[Frame] = ()) -> ModeLayer | None:
    lineage = classes.lineage(cls)
    override = classes.method(lineage, "train")
    if override and (override.mentions("eval") or override.mentions("False")):
        return None  # it pins some of its layers, and we cannot tell which
    constructor = classes.method(lineage, "__init__")
    frames = frames or (calls.callees(instance) if isinstance(instance.value, Call) else ())
    if not frames and constructor:
        frames = [calls.enter(constructor, None, None, instance)]
    given = instance.value.arguments if isinstance(instance.value, Call) else ()
    return (
        _any(map(_built_in, frames))
        or _any(_applied_in(function, instance) for function in roles.forward_path(cls))
        or _inherited_layer(instance, cls)
        or _any(mode_layer(instance.at(each)) for each in given if isinstance(each, Name | Attr | Call))
    )


def _inherited_layer(instance: Ref, cls: Class) -> ModeLayer | None:
    """Of a declared base class whose source we do not read."""
    if any(is_installed(each.module) for each in classes.lineage(cls)):
        return None
    forward = classes.method(classes.lineage(cls), "forward")
    # A frozen batch norm keeps only the fields of torch's.
    is_kept = forward is None or forward.mentions("training") or forward.mentions("super")
    bases = (base for base in classes.library_bases(cls) if is_kept or not base.startswith("torch."))
    what = next(filter(None, map(spec.mode_dependent_layers, bases)), None)
    is_replaced = any(attributes.methods_mentioning(classes.lineage(cls), "norm_layer"))
    return ModeLayer(what, instance.value) if what == spec.BATCH_NORM and not is_replaced else None


@remembered(on_cycle=None)
def _built_in(frame: Frame) -> ModeLayer | None:
    """A layer that a constructor, or a function that it calls, builds."""
    made = [Ref(call, frame) for call in frame.function.body.calls]
    # A library's layers are cheaper to judge than the project's, so they go first.
    for ref in sorted(made, key=lambda each: not callee_name(each)):
        found = _built_by(ref)
        if found and not _is_ruled_out(ref) and not _is_unused(ref.value):
            return found
    return None


def _is_ruled_out(ref: Ref) -> bool:
    """By an `if` around it. An `assert` that seems to fail only shows that a setting is changed elsewhere."""
    branches = [block for block in ref.value.blocks() if isinstance(block, Branch)]
    options = (ref.at(_subject_of(each.test)) for each in branches if each.taken)
    if is_installed(ref.value.function.module) and not all(map(_may_be_on, options)):
        return True
    return any(constants.truth(ref.at(each.test)) is (not each.taken) for each in branches)


def _subject_of(test: Value) -> Value:
    """`rate` in `rate > 0`."""
    return test.operands[0] if isinstance(test, Op) and test.operator == ">" else test


def _built_by(ref: Ref) -> ModeLayer | None:
    call = ref.value
    assert isinstance(call, Call)
    if objects.class_of(ref):
        return (_in_library_call(ref, call) if callee_name(call) else None) or _in_object(ref)
    if name := callee_name(call):
        return None if ".functional." in name else _in_library_call(ref, call) or _in_installed_source(ref, call)
    if picked := registries.constructions(ref):
        return _any(map(mode_layer, picked))
    if isinstance(call.func, Call | Item) and registries.candidates(ref):
        return _in_object(ref)
    if isinstance(call.func, Name) and resolve(call.func) is None and (found := _any(map(_built_in, _builders(ref)))):
        return found
    is_helper = call.name == "__init__" or isinstance(resolve(call.func), Function)
    if is_helper or (call.receiver and objects.is_self(call.receiver)):
        return _any(map(_built_in, calls.callees(ref))) or _in_library_call(ref, call)
    return _in_library_call(ref, call)


def _builders(ref: Ref) -> Iterator[Frame]:
    """The functions that a variable may hold, as one that is taken from a table of factories does."""
    return (frame for frame in calls.callees(ref) if frame.function.owner is None)


def _is_unused(call: Value) -> bool:
    """It is put into eval mode for good, or its class never reads it, or only when an argument asks for it."""
    holder, owner = call.parent, call.function.owner
    while holder and callee_name(holder) == layers.SEQUENTIAL:
        holder = holder.parent
    if isinstance(holder, Attr):
        return holder.name == "eval"
    if not (isinstance(holder, Store) and isinstance(holder.target, Attr) and owner):
        return False
    if not objects.is_self(holder.target.base) or not classes.method([owner], "forward"):
        return False
    reads = attributes.self_reads(classes.lineage(owner), holder.target.name)
    return all(read is holder.target or is_on_request(read) for read in reads)


def is_on_request(read: Value) -> bool:
    """It stands under `if is_training`, where that is a parameter of the method, or a mode of the class's own."""
    flags = [test for test, outcome in constants.conditions(read) if outcome]
    names = (each for each in flags if isinstance(each, Name))
    is_argument = any(isinstance(each.value, Param) for name in names for each in sources.local_sources(name))
    return is_argument or any(map(_is_own_mode, flags))


def _is_own_mode(flag: Value) -> bool:
    """An attribute that a method other than the constructor switches off."""
    owner = flag.function.owner
    if not (owner and isinstance(flag, Attr) and objects.is_self(flag.base)):
        return False
    stores = (each for each in attributes.assignments(classes.lineage(owner), flag.name) if isinstance(each, Store))
    return any(each.function.name != "__init__" and getattr(each.value, "value", None) is False for each in stores)


def _applied_in(function: Function, instance: Ref) -> ModeLayer | None:
    """Dropout or noise that a method applies by function, and switches with `self.training`."""
    if not function.mentions("training"):
        return None
    frame = calls.enter(function, None, None, instance)
    for call in function.body.calls:
        is_switched = any(isinstance(each, Attr) and each.name == "training" for each in call.arguments)
        if is_switched and spec.dropout_rate(callee_name(call)) and (found := _in_library_call(Ref(call, frame), call)):
            return found
        if call.name in spec.NOISE and _runs_only_in_training(call):
            return ModeLayer("random sampling", call)
    return None


def _runs_only_in_training(call: Call) -> bool:
    """`self.training` alone decides whether it runs."""
    tests = list(constants.conditions(call))
    return bool(tests) and all(
        outcome and isinstance(test, Attr) and test.name == "training" and objects.is_self(test.base)
        for test, outcome in tests
    )
