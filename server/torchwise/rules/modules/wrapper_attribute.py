from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torchwise.fixes import expressions
from torchwise.fixes.fix import safe, unsafe
from torchwise.flow.control import conditions, paths
from torchwise.flow.ir.certainty import Certainty, proven_if
from torchwise.flow.ir.inquiry import Ref
from torchwise.flow.ir.values import Attr, Branch, Call, Const, Definition, Name, Op, Store, Value
from torchwise.flow.resolve import attributes, objects, roles, sources, uses
from torchwise.flow.resolve.names import callee_name, qualified_name
from torchwise.flow.tensors import changes, checks, purity
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.names import RETURN_THEIR_MODULE
from torchwise.spec.pytorch.modules import WRAPPER_ATTRIBUTES

_SETTERS = ("setattr", "__setattr__", "add_module", "register_module", "register_buffer", "register_parameter")


@rule(Severity.ERROR, on={"DataParallel", "DistributedDataParallel"}, fixes=["module"])
def wrapper_attribute(wrap: Call) -> Iterator[Finding]:
    """A model's own attribute is read from its `DataParallel` or `DistributedDataParallel` wrapper.

    ## Why it matters
    The wrapper is a Module of its own, and keeps the model under `.module`. It does not hand on other attributes,
    so the read raises an AttributeError. If the model is wrapped only sometimes, as with several GPUs, this is a
    warning at the first such read in a function, and a hint at the others.

    ## Example
    ```python
    model = nn.DataParallel(build_model())
    model.save_pretrained("out")
    ```

    ## Instead
    ```python
    model = nn.DataParallel(build_model())
    model.module.save_pretrained("out")
    ```

    ## Fix
    Inserts `.module` where the model is always wrapped. Otherwise keep a name for the model from before it is
    wrapped. A method that is called through `.module` runs on one device. The fix is safe only if the wrapper
    is held in a plain name, and is not given to code that we cannot see.

    ## When to ignore
    When the wrapper's class has been patched in another file to hand attributes on.
    """
    own = WRAPPER_ATTRIBUTES.get(callee_name(wrap))
    if own is None:
        return
    found = uses.follow(wrap, _same_wrapper)
    carriers = {use.ref.value for use in found.passages}
    known = own | _assigned_names(found.uses)
    if None in known or _is_class_patched(wrap):
        return
    is_kept = not changes.escapes(Ref(wrap), found)
    reported: list[Value] = []
    for use in found.uses:
        read = use.consumer
        if not isinstance(read, Attr) or use.wrapping or read in reported:
            continue
        is_missing = read.name not in known and not read.name.startswith("_")
        if is_missing and (finding := _finding(use.ref.at(read), read, wrap, carriers, is_kept=is_kept)):
            is_repeat = any(
                each.function is read.function and not conditions.extra_guards(each, read) for each in reported
            )
            reported.append(read)
            yield (
                replace(finding, severity=Severity.HINT)
                if is_repeat and finding.certainty < Certainty.PROVEN
                else finding
            )


def _is_class_patched(wrap: Call) -> bool:
    roots = wrap.function.module.mentioning(wrap.name)
    targets = (store.target for root in roots for inner in root.with_nested() for store in inner.body.stores)
    return any(qualified_name(each.base) == callee_name(wrap) for each in targets)


def _assigned_names(found: list[uses.Use]) -> set[object]:
    """The attributes that the program sets on the wrapper itself. None stands for one whose name is computed."""
    names: set[object] = set()
    for use in found:
        taker, call = use.consumer, use.method_call or use.passed_to
        if isinstance(taker, Attr) and isinstance(taker.parent, Store) and taker.parent.target is taker:
            names.add(taker.name)
        elif call and call.name in _SETTERS:
            name = call.argument(0 if use.method_call else 1, "name")
            names.add(name.value if isinstance(name, Const) else None)
        elif isinstance(taker, Attr | Call) and taker.name in ("__dict__", "__class__", "vars"):
            names.add(None)
    return names


def _finding(ref: Ref, read: Attr, wrap: Call, carriers: set[Value], *, is_kept: bool) -> Finding | None:
    options = _options(ref.at(read.base))
    wrappers = [each.value for each in options if callee_name(each) in WRAPPER_ATTRIBUTES]
    if not wrappers or wrappers[0] is not wrap or roles.expects_failure(read):
        return None
    trail = [each.value for each in sources.trail(ref.at(read.base))]
    if any(_is_checked(each, wrappers) for each in trail if each is read.base or each in carriers):
        return None
    is_certain = len(wrappers) == len(options)
    if not is_certain and any(map(_may_be_bare_model, trail)):
        return None
    if (not is_certain or _is_reassigned(trail, read)) and not _runs_after(ref, wrap):
        return None
    is_always = is_certain and all(callee_name(each) in WRAPPER_ATTRIBUTES for each in _options(Ref(read.base)))
    name = callee_name(wrap).rpartition(".")[2]
    is_here = read.function.module is wrap.function.module
    is_reached = is_here or not read.guards()
    if not (is_certain or is_reached):
        return None  # a shared helper's branch may be meant for another kind of model
    make = safe if changes.is_in_sight(Ref(read.base)) and not purity.is_caught(read) else unsafe
    return Finding(
        read if is_here else wrap,
        f"{quote(read.base)} {'is' if is_always else 'may be'} a `{name}`, so `{read.name}` is on its `.module`",
        [Related(wrap, "Wrapped here"), Related(ref, "Read here")],
        [make("module", "Read it from `.module`", expressions.append(read.base, ".module")) if is_always else None],
        certainty=proven_if(is_certain and is_reached and is_kept),
    )


def _same_wrapper(use: uses.Use) -> Iterator[Ref]:
    call = use.method_call
    if call and not use.wrapping and call.name in RETURN_THEIR_MODULE:
        yield use.ref.at(call)


def _may_be_bare_model(step: Value) -> bool:
    """It takes the model out where it is wrapped, or is a second attribute that may keep it from before."""
    return (
        isinstance(step, Definition)
        and isinstance(step.value, Attr)
        and (isinstance(step, Store) or step.value.name == "module")
    )


def _options(ref: Ref, seen: frozenset[Ref] = frozenset()) -> list[Ref]:
    """The sources of a value, seen through `.to()` and its kin but not through wrappers."""
    found: list[Ref] = []
    for each in sources.sources(ref):
        value = each.value
        if isinstance(value, Call) and value.name in RETURN_THEIR_MODULE and value.receiver:
            found += _options(each.at(value.receiver), seen | {each}) if each not in seen else ()
        elif not (isinstance(value, Const) and value.value is None):
            found.append(each)
    return found


def _is_checked(read: Value, wrappers: list[Value]) -> bool:
    """A `try`, or a condition around the read, may rule the wrapper out in a way that we cannot work out."""
    own = [guard for guard in read.guards() if not all(guard in each.guards() for each in wrappers)]
    if purity.is_tried(read) or any(map(_has_unwrapping_side, own)):
        return True
    # `n_gpus == 1` and `n_gpus > 1` exclude each other.
    settings = {name for each in wrappers for guard in each.guards() for name in _last_names(guard.test)}
    return bool(own) and (
        checks.is_checked(read, checks.TYPE_TESTS) or any(settings & _last_names(each.test) for each in own)
    )


def _last_names(test: Value) -> set[str]:
    behind = (each.value for part in test.walk() if isinstance(part, Name) for each in part.definitions if each)
    parts = (part for whole in (test, *(each for each in behind if isinstance(each, Op))) for part in whole.walk())
    return {each.name for each in parts if isinstance(each, Name | Attr) and not isinstance(each.parent, Attr)}


def _has_unwrapping_side(guard: Branch) -> bool:
    sides = (each for each in guard.function.body.values if isinstance(each, Branch) and each.test is guard.test)
    unwrapping = guard.function.body.reads_of("module")
    return any(side is not guard and side.holds(read) for side in sides for read in unwrapping)


def _is_reassigned(trail: list[Value], read: Attr) -> bool:
    """It comes through an attribute or a global that another function assigns more than once."""
    for step in (each for each in trail if isinstance(each, Definition) and each.function is not read.function):
        others = (each for each in step.function.body.values if isinstance(each, Definition) and each is not step)
        if (isinstance(step, Store) or step.function.is_module_level) and any(
            each.path == step.path for each in others
        ):
            return True
    return False


def _runs_after(ref: Ref, wrap: Call) -> bool:
    """An attribute or a global may be read before it is wrapped, too."""
    if paths.look_back(ref, lambda step: step.value is wrap).hits:
        return True
    cls, reader = wrap.function.owner, ref.value.function
    if wrap.function.name != "__init__" or cls is None or reader is wrap.function:
        return False
    earlier = (call for call in wrap.function.body.calls if call.order < wrap.order and call.receiver)
    is_alone = not any(call.receiver and objects.is_self(call.receiver) for call in earlier)
    return is_alone and attributes.enclosing_class(reader) is cls
