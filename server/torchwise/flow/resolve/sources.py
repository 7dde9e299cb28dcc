"""Where a value comes from. Every fact about values is built on `upstream`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.derived import Proxy, list_of
from torchwise.flow.ir.inquiry import Frame, Ref, as_ref, current, fact
from torchwise.flow.ir.values import (
    Attr,
    Call,
    Choice,
    Defined,
    Definition,
    Element,
    Entered,
    Imported,
    Item,
    Loop,
    Name,
    Param,
    Part,
    Read,
    Store,
    Value,
)
from torchwise.flow.resolve import (
    assumptions,
    attributes,
    callers,
    calls,
    configured,
    constants,
    containers,
    kinds,
    layers,
    registries,
)
from torchwise.flow.resolve.names import imported_definitions, outer_definitions, qualified_name


@fact(on_cycle=())
def upstream(ref: Ref) -> Sequence[Ref]:
    """One step back to the same object: a read to its assignments, a parameter to its arguments, a call to its results.

    `ref` itself is among them if it makes the object, or if the object may come from code that we cannot see.
    """
    value = ref.value
    if isinstance(value, Definition):
        return (ref.at(value.value),)
    if isinstance(value, Read):
        found = _read(ref, value)
        return _without_modules(ref, found) if value.statement.guards and kinds.is_shown_no_module(value) else found
    if isinstance(value, Call):
        found = containers.next_result(ref) or layers.sequential_result(ref) or registries.constructions(ref)
        return found or configured.asked_for(ref) or calls.results(ref)
    if isinstance(value, Param):
        return _parameter(ref, value)
    if isinstance(value, Part | Element):
        return containers.selected(ref)
    if isinstance(value, Choice):
        verdict = _chosen(ref, value.test) if value.test else None
        return [ref.at(option) for option in (value.options if verdict is None else [value.options[not verdict]])]
    if isinstance(value, Imported):
        return [Ref(definition) for definition in imported_definitions(value)] or (ref,)
    if isinstance(value, Entered):
        return calls.yielded(ref.at(value.context)) or (ref,)
    return (value.target if isinstance(value, Proxy) else ref,)


@fact(on_cycle=())
def sources(ref: Ref) -> Sequence[Ref]:
    """The expressions that may have made the value, and the parameters or reads at which we lose sight of it."""
    return _ends(ref, into_callers=True)


@fact(on_cycle=())
def local_sources(ref: Ref) -> Sequence[Ref]:
    """Like `sources`, but stops at a parameter instead of searching for its callers."""
    return _ends(ref, into_callers=False)


def trail(subject: Value | Ref, *, into_callers: bool = True) -> Iterator[Ref]:
    """Everything from the value back to its sources, nearest first: reads, assignments, parameters and calls."""
    queue = [as_ref(subject)]
    seen = set(queue)
    for ref in queue:
        yield ref
        if into_callers or not is_open_parameter(ref):
            fresh = [each for each in upstream(ref) if each not in seen]
            seen.update(fresh)
            queue += fresh


def live(refs: Sequence[Ref]) -> Sequence[Ref]:
    """Drops the alternatives that constant arguments, or the run that is assumed, rule out."""
    if len(refs) > 1 and (run := current().run):
        return assumptions.surviving(run, refs)[0] or refs
    if len(refs) < 2 or refs[0].frame is None:
        return refs
    return [ref for ref in refs if not constants.is_dead(ref)] or refs


def _chosen(choice: Ref, test: Value) -> bool | None:
    if run := current().run:
        return assumptions.choose(run, choice, test)
    return constants.truth(choice.at(test)) if choice.frame else None


def _ends(start: Ref, *, into_callers: bool) -> list[Ref]:
    queue, seen, found = [start], {start}, []
    for ref in queue:
        for each in upstream(ref) if into_callers or not is_open_parameter(ref) else (ref,):
            if each not in seen:
                seen.add(each)
                queue.append(each)
            elif each == ref:
                found.append(ref)
    return found


def is_open_parameter(ref: Ref) -> bool:
    return isinstance(ref.value, Param) and (
        ref.frame is None or (ref.frame.call is None and not ref.value.is_receiver)
    )


def _read(ref: Ref, read: Read) -> Sequence[Ref]:
    if (rewrites := read.function.body.rewrites) and (
        loops := [each for each in rewrites.get(read.path, ()) if _is_rewritten(read, each)]
    ):
        return (_converted(ref, read, loops[-1]) or ref,)
    if isinstance(read, Item) and any(read.definitions) and containers.may_be_column(ref.at(read)):
        return (ref,)
    if len(read.definitions) == 1 and not read.carried and (only := read.definitions[0]):
        return (ref.at(only),)
    assigned = [ref.at(each) for each in (*read.definitions, *read.carried) if each]
    run = current().run if assigned else None
    local, is_assigned = assumptions.surviving(run, assigned, read) if run else (live(assigned), False)
    if is_assigned or None not in read.definitions:
        return local or assigned
    if isinstance(read, Name):
        return [*local, *live(_outer(ref, read))] or assigned or (ref,)
    if isinstance(read, Attr) and qualified_name(read):
        return (ref,)
    found = containers.selected(ref) if isinstance(read, Item) else attributes.assigned(ref)
    return list(dict.fromkeys([*local, *found]))


def _without_modules(ref: Ref, options: Sequence[Ref]) -> Sequence[Ref]:
    """What may be a Module is unknown."""
    made = (each for option in options for each in ((ref,) if option == ref else local_sources(option)))
    return [each for each in made if each != ref and kinds.is_tensor(each)] or (ref,)


def _is_rewritten(read: Read, loop: Loop) -> bool:
    """Since it was assigned, a loop has replaced its entries, so what was put into it no longer counts."""
    return loop.end < read.order and all(each is None or each.order < loop.order for each in read.definitions)


def _converted(ref: Ref, read: Read, loop: Loop) -> Ref | None:
    """The list that a loop over its indices leaves, if that is sure to replace each item."""
    if getattr(loop.iterable, "name", "") not in ("range", "enumerate") or not isinstance(loop.iterable, Call):
        return None
    stores = [each for each in loop.contents() if isinstance(each, Store) and isinstance(each.target, Item)]
    own = [each for each in stores if getattr(each.target.base, "path", None) == read.path]
    is_sure = len(own) == 1 and own[0].block is loop and set(own[0].guards()) <= set(read.guards())
    return list_of(ref.at(own[0].value)) if is_sure else None


def _outer(ref: Ref, name: Name) -> list[Ref]:
    definitions = outer_definitions(name)
    if not definitions:
        return []
    scope = definitions[0].function
    entry = _entered_from(ref.frame, scope)
    moment = _definition_around(name, scope) or (entry.call if entry else None)
    moments = [moment] if moment else _calls_from_scope(name, definitions[0])
    if moments and len(bindings := scope.body.bindings_of(name.name)) > 1:
        # The name is assigned again later, as notebooks do: a call sees what came before it.
        visible = dict.fromkeys(each for moment in moments for each in _last_before(moment, bindings))
        definitions = [*visible, *(each for each in definitions if each.function is not scope)]
    return [Ref(each, entry.caller if entry and each.function is scope else None) for each in definitions]


def _calls_from_scope(name: Name, last: Definition) -> Sequence[Value]:
    """The calls of the function that reads an outer name, if only the code of that outer scope calls it."""
    function, scope = name.function, last.function
    if function.parent is not scope or isinstance(last.value, Imported | Defined):
        return ()
    if scope.is_module_level:
        others = set(scope.module.mentioning(function.name))
    else:
        others = {each for each in scope.with_nested() if each.body.reads_of(function.name)}
    if others - {scope, function} or (scope.is_module_level and function.root is not function):
        return ()
    reads = scope.body.reads_of(function.name)
    return reads if all(isinstance(each.parent, Call) and each.parent.func is each for each in reads) else ()


def _last_before(moment: Value, bindings: Sequence[Definition]) -> Sequence[Definition]:
    earlier = [each for each in bindings if each.order < moment.order]
    around = (None, *moment.blocks())
    return earlier[max((index for index, each in enumerate(earlier) if each.block in around), default=0) :]


def _definition_around(name: Name, scope: Function) -> Value | None:
    """For a parameter's default: the `def` at which it is evaluated."""
    function = name.function
    if name.statement is not function.body.entry.statement or function.parent is not scope:
        return None
    return next((each for each in scope.body.defined if each.target is function), None)


def _entered_from(frame: Frame | None, scope: Function) -> Frame | None:
    while frame and not (frame.call and frame.call.function is scope):
        frame = frame.caller
    return frame


def _parameter(ref: Ref, param: Param) -> Sequence[Ref]:
    frame = ref.frame
    if param.is_receiver and (frame is None or frame.receiver):
        return (frame.receiver if frame and frame.receiver else ref,)
    if param.star:
        return (ref,)
    if frame and frame.call:
        return (calls.argument_for(param, frame) or ref,)
    if frame:
        return (Ref(param),)
    known = callers.callers(param.function)
    passed = [calls.argument_for(param, each) or ref for each in known.frames]
    unseen = [] if passed and known.is_complete else [ref]
    default = [Ref(param.default)] if param.default and not passed else []
    return list(dict.fromkeys([*passed, *default, *unseen]))
