from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from torchwise.fixes import statements
from torchwise.fixes.fix import Fix, safe, unsafe
from torchwise.flow.ir.certainty import proven_if
from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.values import Attr, Call, Name, Param, Statement, Store, Value
from torchwise.flow.models import members
from torchwise.flow.resolve import activations, calls, classes, kinds, objects, roles
from torchwise.flow.resolve.names import callee_name, qualified_name, resolve
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.kinds import Kind, kind_made_by

_MODULE = "torch.nn.Module"
_TAKE_NO_ARGUMENTS = (_MODULE, "lightning.LightningModule", "torch.jit.ScriptModule")
#: A constructor that names one of these sets the object up in its own way.
_OWN_SETUP = ("__dict__", "__setstate__", "_modules", "_parameters", "__class__", "vars")
_INERT_BASES = ("abc.ABC", "typing.Generic", "object")


@rule(Severity.ERROR, needs={"__init__"}, fixes=["insert", "move"])
def missing_super_init(function: Function) -> Iterator[Finding]:
    """A Module's constructor does not call the base constructor, or calls it too late.

    ## Why it matters
    `nn.Module.__init__` makes the tables of layers, parameters and hooks. Without them, assigning a layer raises
    "cannot assign module before Module.__init__() call", and so do calling the Module, `.to()` and `parameters()`.
    Unless the constructor always assigns a layer, the failure depends on how the object is used, and this is a warning.
    It is a hint if the program only ever calls `forward` directly.

    ## Example
    ```python
    class Net(nn.Module):
        def __init__(self):
            self.fc = nn.Linear(8, 2)
    ```

    ## Instead
    ```python
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(8, 2)
    ```

    ## Fix
    Inserts or moves the call. It is not inserted if the base constructor needs arguments. Inserting is safe where the
    finding is an error and no constructor of the project's own comes to run. Moving is unsafe.

    ## When to ignore
    When a metaclass or a subclass calls the base constructor in a way that is not visible.
    """
    cls = function.owner
    if function.name != "__init__" or cls is None or not function.body.params:
        return
    if isinstance(getattr(function.body.statements[-1].node, "value", None), cst.Ellipsis):
        return  # a stub
    base_calls = [call for call in function.body.calls if _may_initialise(call)]
    first = base_calls[0].order if base_calls else len(function.body.values)
    early = [store for store in function.body.stores if store.order < first and _is_own_attribute(store)]
    if (base_calls and not early) or not _needs_base_constructor(function, cls):
        return
    layer = next((store for store in early if _must_be_registered(store)), None)
    is_always = layer is not None and not (layer.block or layer.guards() or Kind.NONE in kinds.kinds(layer.value))
    related = [Related(layer, "This assignment raises")]
    if not base_calls:
        forward = classes.method(classes.lineage(cls), "forward")
        is_runnable = (forward or _has_library_forward(cls)) and not classes.method(classes.lineage(cls), "__call__")
        if not (layer or is_runnable):
            return  # nothing uses it as a Module
        runs = (
            [each.call.name for each in activations.activations(forward) if each.call] if forward and not layer else []
        )
        yield Finding(
            function,
            f"`{cls.name}.__init__` never calls `super().__init__()`, so the Module cannot hold layers or be called",
            related,
            [_insert(function, cls)],
            severity=Severity.HINT if set(runs) == {"forward"} else None,
            certainty=proven_if(is_always),
        )
    elif layer and not _calls_constructor_elsewhere(cls):
        yield Finding(
            layer,
            f"{quote(layer)} is assigned before the base constructor has run, which raises an AttributeError",
            [Related(base_calls[0], "It runs only here")],
            [_move(base_calls[0], function) if is_always else None],
            certainty=proven_if(is_always),
        )


def _has_library_forward(cls: Class) -> bool:
    return any(base != _MODULE and kind_made_by(base) is Kind.MODULE for base in classes.library_bases(cls))


def _may_initialise(call: Call) -> bool:
    if call.name == "__init__":
        return not _skips_base(call)
    is_given_self = any(map(objects.is_self, call.arguments)) and callee_name(call) not in ("super", "setattr", "print")
    if not (is_given_self or (call.receiver and (objects.is_self(call.receiver) or calls.is_super_call(call)))):
        return False
    frames = calls.callees(call)
    return any(each.function.mentions("__init__") for each in frames) if frames else is_given_self


def _skips_base(call: Call) -> bool:
    """`super(Net).__init__()` initialises the `super` object, and `super(nn.Module, self)` starts after the base."""
    start = call.receiver
    if not (calls.is_super_call(call) and isinstance(start, Call) and start.args):
        return False
    return len(start.args) == 1 or qualified_name(start.args[0]) == _MODULE


def _is_own_attribute(store: Store) -> bool:
    return isinstance(store.target, Attr) and objects.is_self(store.target.base)


def _must_be_registered(store: Store) -> bool:
    made = objects.objects(store.value) if isinstance(store.value, Call | Name) else ()
    return bool(made) and all(
        isinstance(each.value, Call) and (callee_name(each) == members.PARAMETER or kinds.is_module(each))
        for each in made
    )


def _needs_base_constructor(function: Function, cls: Class) -> bool:
    bases = classes.library_bases(cls)
    is_known = all(kind_made_by(base) is Kind.MODULE or base in _INERT_BASES for base in bases)
    if not (is_known and classes.is_module_class(cls)) or function.body.decorators or roles.is_test(function):
        return False
    if any(map(function.mentions, _OWN_SETUP)) or not function.body.exit.before:
        return False
    lineage = classes.lineage(cls)
    has_hook = any(classes.method(lineage, name) for name in ("__new__", "__init_subclass__", "__setattr__"))
    if has_hook or any(_has_metaclass(each) for each in lineage):
        return False
    has_call = any(map(_may_initialise, function.body.calls))
    return has_call or not _calls_constructor_elsewhere(cls)


def _has_metaclass(cls: Class) -> bool:
    node = cls.scope.node
    keywords = node.keywords if isinstance(node, cst.ClassDef) else ()
    return bool(keywords) and "ABCMeta" not in cls.scope.unit.words


def _calls_constructor_elsewhere(cls: Class) -> bool:
    """A mixin leaves that to its subclasses."""
    for child in classes.subclasses(cls):
        constructor = classes.method([child], "__init__")
        called = [call for call in constructor.body.calls if call.name == "__init__"] if constructor else []
        if len(child.scope.body.bases) > 1 or len(called) > 1 or any(_names_module(call) for call in called):
            return True
    return False


def _names_module(call: Call) -> bool:
    """`nn.Module.__init__(self)`, or a `super(Base, self)` that starts further up than its own class."""
    start = call.receiver
    if isinstance(start, Call):
        return bool(start.args) and resolve(start.args[0]) is not call.function.owner
    return start is not None and qualified_name(start) == _MODULE


def _insert(function: Function, cls: Class) -> Fix | None:
    inherited = classes.method(classes.lineage(cls)[1:], "__init__")
    if inherited:
        if any(each.default is None and not each.star for each in inherited.body.params[1:]):
            return None
    elif any(
        kind_made_by(base) is Kind.MODULE and base not in _TAKE_NO_ARGUMENTS for base in classes.library_bases(cls)
    ):
        return None
    first = _first_statement(function)
    inserted = statements.insert_above(first, "super().__init__()") if first else None
    return (unsafe if inherited else safe)("insert", "Call `super().__init__()` first", inserted)


def _move(call: Call, function: Function) -> Fix | None:
    first = _first_statement(function)
    is_movable = call.name == "__init__" and call.is_discarded and call.statement.parent is None
    if not (first and is_movable and all(map(_is_known_at_entry, call.arguments))):
        return None
    return unsafe("move", "Call the base constructor first", statements.move(call.statement, above=first))


def _is_known_at_entry(argument: Value) -> bool:
    for part in argument.walk():
        if part is not argument and objects.is_self(part):
            return False
        assignments = [each for each in getattr(part, "definitions", ()) if each]
        if any(not isinstance(each.value, Param) for each in assignments):
            return False
    return True


def _first_statement(function: Function) -> Statement | None:
    """The first after the docstring."""
    from libcst import matchers as m

    body = (each for each in function.body.statements if each is not function.body.entry.statement)
    return next((each for each in body if not m.matches(each.node, m.Expr(m.SimpleString()))), None)
