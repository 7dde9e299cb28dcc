"""Which of the project's functions a call runs, and what goes in and comes out."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from weakref import WeakValueDictionary

from torchwise.flow.ir.allowance import allows
from torchwise.flow.ir.budgets import Budget
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.derived import Proxy
from torchwise.flow.ir.inquiry import Frame, Ref, fact
from torchwise.flow.ir.installed import is_installed
from torchwise.flow.ir.values import Attr, Call, Choice, Defined, Element, Imported, Item, Name, Param, Value
from torchwise.flow.resolve import classes, containers, installed, kinds, objects, sources
from torchwise.flow.resolve.names import callee_name, is_defined_in_project, resolve
from torchwise.spec.kinds import Kind
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch.modules import is_declared
from torchwise.spec.tables.operations import TENSOR_METHODS

_frames: WeakValueDictionary[Hashable, Frame] = WeakValueDictionary()


@fact(on_cycle=())
def callees(ref: Ref) -> Sequence[Frame]:
    """The frames that a call may enter: a function, a method, `__init__`, `__call__` or a Module's `forward`.

    Empty for a library's code other than its Modules, for an unknown callee, past the limit of depth or in recursion.
    """
    call = ref.value
    if not isinstance(call, Call) or (ref.frame and not allows(Budget.CALL_DEPTH, ref.frame.depth + 1)):
        return ()
    entered = dict.fromkeys(_targets(ref, call))
    return [enter(function, call, ref.frame, receiver) for function, receiver in entered if _is_fresh(function, ref)]


def helpers_called(ref: Ref) -> Sequence[Frame]:
    """The project's functions, methods and constructors that a call names. A Module's call is not among them."""
    call = ref.value
    if not isinstance(call, Call):
        return ()
    if _picks_function(ref, call.func):
        return callees(ref)
    if not call.name:
        return ()
    is_named = is_defined_in_project(call.name) or not isinstance(resolve(call.func), str | None)
    return [frame for frame in callees(ref) if not _is_modules_forward(frame.function)] if is_named else ()


def _is_modules_forward(function: Function) -> bool:
    return function.name == "forward" and not (function.owner and classes.is_plain(function.owner))


def _picks_function(ref: Ref, func: Value) -> bool:
    """`steps[name]`, or a variable that holds such an entry or a named function, where all are the project's."""
    given = [each.value for each in func.definitions if each] if isinstance(func, Name) else [func]
    is_handed_in = ref.frame is not None and any(isinstance(each, Param) for each in given)
    if not (is_handed_in or any(isinstance(each, Item | Choice) or _is_function_name(each) for each in given)):
        return False
    found = [each.value for each in sources.local_sources(ref.at(func))]
    return bool(found) and all(isinstance(each, Defined) and isinstance(each.target, Function) for each in found)


def _is_function_name(value: Value) -> bool:
    return isinstance(value, Name | Attr) and isinstance(resolve(value), Function)


def enter(function: Function, call: Call | None, caller: Frame | None, receiver: Ref | None) -> Frame:
    key = function, call, caller, receiver
    frame = _frames.get(key)
    if frame is None:
        frame = _frames[key] = Frame(*key)
    return frame


def results(ref: Ref) -> Sequence[Ref]:
    """The upstream of a call."""
    found: list[Ref] = []
    for frame in callees(ref):
        function = frame.function
        is_made_here = function.name == "__init__" or function.body.is_generator or function.body.is_broken
        found += (ref,) if is_made_here or function.returns_int else returned(frame) or (ref,)
    if found and callee_name(ref) and not all(map(_is_seen_module, found)):
        return (ref,)  # an installed function's name says more than the place where we lose sight of its result
    if found and (_may_be_other_callback(ref) or _is_overridden_by_some(ref)):
        found.append(ref)
    return list(dict.fromkeys(found)) or (ref,)


def _is_seen_module(result: Ref) -> bool:
    return all(isinstance(each.value, Call) and kinds.is_module(each) for each in sources.local_sources(result))


def _is_overridden_by_some(ref: Ref) -> bool:
    """One of the receiver's classes overrides a method of `nn.Module`, and another does not."""
    call = ref.value
    if not (isinstance(call, Call) and call.receiver and call.name in RETURN_THEIR_MODULE) or is_super_call(call):
        return False
    entered = {frame.receiver for frame in callees(ref)}
    return any(each not in entered for each in objects.prototypes(ref.at(call.receiver)))


def _may_be_other_callback(ref: Ref) -> bool:
    """It calls a variable that may hold one of the project's functions, or something that we cannot enter."""
    func = getattr(ref.value, "func", None)
    if not isinstance(func, Name | Item | Call) or resolve(func) is not None:
        return False
    held = [each.value for each in objects.prototypes(ref.at(func))]
    is_open = sum(isinstance(each, Param) for each in held) > 1 or any(isinstance(each, Imported) for each in held)
    return is_open and any(isinstance(each, Defined) for each in held)


def returned(frame: Frame) -> Sequence[Ref]:
    steps = frame.function.body.returns
    return sources.live([Ref(step.value, frame) for step in steps if step.value and not step.is_yield])


def yielded(ref: Ref) -> list[Ref]:
    """What a call of a generator or a context manager yields."""
    steps = ((frame, step) for frame in callees(ref) for step in frame.function.body.returns)
    return [Ref(step.value, frame) for frame, step in steps if step.is_yield and step.value]


def argument_for(param: Param, frame: Frame) -> Ref | None:
    """What a frame's call passes for a parameter, or its default. None where unpacking hides it."""
    call = frame.call
    if call is None or param.star:
        return None
    if written := _written_argument(param, frame, call):
        return written
    if call.has_unpacking:
        return _unpacked(Ref(call, frame.caller), param.name)
    return Ref(param.default, frame) if param.default else None


def parameter_for(argument: Value, frame: Frame) -> Param | None:
    """The parameter that receives one of the frame's arguments. None for `*args` and `**kwargs`."""
    if isinstance(argument, Element) or frame.call is None:
        return None
    passed, params = Ref(argument, frame.caller), frame.function.body.params
    return next(
        (each for each in params if not each.star and _written_argument(each, frame, frame.call) == passed), None
    )


def option(ref: Ref, position: int | None, keyword: str) -> Ref | None:
    """An argument of a call, also from a `**options` that is written out."""
    assert isinstance(ref.value, Call)
    given = ref.value.argument(position, keyword)
    return ref.at(given) if given else _unpacked(ref, keyword)


def _written_argument(param: Param, frame: Frame, call: Call) -> Ref | None:
    position = None if param.index is None else param.index - (frame.receiver is not None)
    if position == -1:
        return frame.receiver
    argument = call.argument(position, param.name)
    return Ref(argument, frame.caller) if argument else None


def _unpacked(ref: Ref, name: str) -> Ref | None:
    """What a call's `**options` holds under a name, if that is put in at the start and never changed."""
    options = getattr(ref.value, "keywords", {}).get("**")
    made = sources.local_sources(ref.at(options.base)) if isinstance(options, Element) else ()
    if len(made) != 1:
        return None
    value, frame = made[0]
    if isinstance(value, Param) and value.star == "**" and frame and frame.call:
        if len(value.function.body.reads_of(value.name)) > 1:
            return None
        given = frame.call.keywords.get(name)
        return Ref(given, frame.caller) if given else _unpacked(Ref(frame.call, frame.caller), name)
    entries = containers.entries(made[0]) if containers.is_mapping(made[0]) else ()
    held = [each for each in entries if each.key in (name, containers.ANY_KEY)]
    return held[0].value if len(held) == 1 and held[0].key == name and held[0].where is value else None


def is_super_call(call: Call) -> bool:
    return isinstance(call.receiver, Call) and callee_name(call.receiver) == "super"


def _is_fresh(function: Function, ref: Ref) -> bool:
    frame = ref.frame
    while frame and frame.function is not function:
        frame = frame.caller
    return frame is None


_Entry = tuple[Function, Ref | None]


def _targets(ref: Ref, call: Call) -> Iterator[_Entry]:
    func = call.func
    target = resolve(func) if isinstance(func, Name | Attr | Proxy) else None
    if isinstance(target, str):
        yield from _installed_targets(ref, func, target)
        return
    if isinstance(target, Function) and target.owner is None:
        yield target, None
    elif cls := objects.class_of(ref):
        yield from _bound(classes.method(classes.lineage(cls), "__init__"), ref)
    elif target is not None and not isinstance(target, Function):
        return
    elif isinstance(func, Attr):
        yield from _attribute_targets(ref, call, func)
    else:
        yield from _callable_targets(ref.at(func))


def _installed_targets(ref: Ref, func: Value, name: str) -> Iterator[_Entry]:
    """A Module's constructor, a function that builds one, or a class method such as `Net.from_name`."""
    reader = ref.value.function.module
    found = installed.definition(name, reader)
    if isinstance(found, Class):
        yield from _bound(classes.method(classes.lineage(found), "__init__"), ref)
    elif found:
        yield found, None
    elif isinstance(func, Attr) and not is_declared(name):
        owner = name.rpartition(".")[0]
        cls = installed.definition(owner, reader) if owner.rpartition(".")[2][:1].isupper() else None
        if isinstance(cls, Class) and (function := classes.method(classes.lineage(cls), func.name)):
            yield function, ref.at(func.base) if function.is_decorated("classmethod") else None


def _attribute_targets(ref: Ref, call: Call, func: Attr) -> Iterator[_Entry]:
    base = ref.at(func.base)
    if not (is_defined_in_project(func.name) or is_installed(func.function.module) or _may_be_inherited(call, func)):
        return
    if is_super_call(call):
        yield from _inherited(ref, func.name)
    elif isinstance(cls := resolve(func.base), Class):
        if function := classes.method(classes.lineage(cls), func.name):
            yield function, base if function.is_decorated("classmethod") else None
    elif func.name not in TENSOR_METHODS or objects.is_self(func.base) or kinds.kind(base) is not Kind.TENSOR:
        yield from _callable_targets(ref.at(func))


def _may_be_inherited(call: Call, func: Attr) -> bool:
    """From an installed base class, whose members the project's index does not list."""
    owner = func.function.owner
    if owner is None or not (objects.is_self(func.base) or is_super_call(call)):
        return False
    return any(is_installed(each.module) for each in classes.lineage(owner)[1:])


def _callable_targets(func: Ref) -> Iterator[_Entry]:
    for source in objects.prototypes(func):
        value = source.value
        if isinstance(value, Defined) and isinstance(value.target, Function):
            yield value.target, None
        elif isinstance(value, Attr):
            for instance in objects.prototypes(source.at(value.base)):
                yield from _methods(instance, value.name)
        elif cls := objects.class_of(source):
            has_own = classes.method(classes.lineage(cls), "__call__") or not classes.is_module_class(cls)
            yield from _methods(source, "__call__" if has_own else "forward")


def _methods(instance: Ref, name: str) -> Iterator[_Entry]:
    cls = objects.class_of(instance)
    if cls is None:
        return
    function = classes.method(classes.lineage(cls), name)
    if function and not classes.is_abstract(function):
        yield from _bound(function, instance)
    elif not isinstance(instance.value, Call):
        overrides = [each for child in classes.subclasses(cls) if (each := classes.method([child], name))]
        for override in overrides if allows(Budget.ALTERNATIVES, len(overrides)) else ():
            yield from _bound(override, instance)


def _inherited(ref: Ref, name: str) -> Iterator[_Entry]:
    function = ref.value.function
    if function.owner is None or not function.body.params:
        return
    receiver = ref.frame.receiver if ref.frame and ref.frame.receiver else ref.at(function.body.params[0])
    lineage = list(classes.lineage(objects.class_of(receiver) or function.owner))
    if function.owner not in lineage:
        lineage = list(classes.lineage(function.owner))
    yield from _bound(classes.method(lineage[lineage.index(function.owner) + 1 :], name), receiver)


def _bound(function: Function | None, instance: Ref) -> Iterator[_Entry]:
    if function and not function.is_decorated("property"):
        yield function, None if function.is_decorated("staticmethod") else instance
