"""What a function is there for: a Module's forward path, a test, or a hook that a framework calls."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from torchwise.flow.ir.definitions import Class, Function
from torchwise.flow.ir.sharing import shared
from torchwise.flow.ir.values import Attr, Collection, Handler, Param, Try, Value, With
from torchwise.flow.resolve import attributes, classes, configured, objects
from torchwise.flow.resolve.names import callee_name
from torchwise.spec.names import FRAMEWORKS, is_framework_class
from torchwise.spec.pytorch.modules import FRAMEWORK_HANDLES, FRAMEWORK_HOOKS, STEP_HOOKS, forward_methods


def module_class(function: Function) -> Class | None:
    """The Module subclass that the function is a method of, or is nested in a method of."""
    cls = attributes.enclosing_class(function)
    return cls if cls and classes.is_module_class(cls) else None


def is_on_forward_path(function: Function) -> bool:
    """It is a Module's `forward`, a method that `forward` reaches through `self`, or is nested in one of those."""
    cls = module_class(function)
    while cls and function.parent and not function.owner:
        function = function.parent
    return cls is not None and function in forward_path(cls)


@shared(on_cycle=())
def forward_path(cls: Class) -> Sequence[Function]:
    lineage = classes.lineage(cls)
    names = forward_methods(classes.library_bases(cls))
    found = [function for each in lineage for name in names if (function := classes.method([each], name))]
    for function in found:
        for inner in function.with_nested():
            for read in inner.body.values:
                if isinstance(read, Attr) and objects.is_self(read.base):
                    method = classes.method(lineage, read.name)
                    found += [method] if method and method not in found else []
    return found


def is_test(function: Function) -> bool:
    """It is written for pytest or unittest. `test()` and `test_model(net, loader)` in a script are evaluations."""
    cls = attributes.enclosing_class(function)
    if cls and any(base.endswith("TestCase") for base in classes.library_bases(cls)):
        return True
    module = function.module
    if function.mentions("assert") and PurePath(module.path).parent.name == "tests":
        return True
    if not module.is_test or function.is_module_level:
        return False
    return module.stem == "conftest" or any(
        root.name.startswith("test") and (root.mentions("assert") or not module.mentioning(root.name)[1:])
        for root in module.roots
    )


def is_framework_method(function: Function) -> bool:
    """Its class belongs to a training framework, which sets modes, devices and gradients."""
    cls = attributes.enclosing_class(function)
    if cls is None:
        return False
    bases = classes.library_bases(cls)
    if any(map(is_framework_class, bases)):
        return True
    has_hooks = any(classes.method(classes.lineage(cls), hook) for hook in FRAMEWORK_HOOKS)
    return has_hooks and any(not base.startswith("torch.") and base != "object" for base in bases)


def is_hooks_batch(value: Value) -> bool:
    """It is the parameter through which a framework gives a step its batch."""
    function = value.function
    is_step = isinstance(value, Param) and value.index == 1 and function.name in STEP_HOOKS
    return is_step and function.owner is not None and configured.is_driven(function.owner)


def uses_framework(function: Function) -> bool:
    """Its file names a training framework."""
    return any(function.module.mentioning(word) for word in (*sorted(FRAMEWORKS), *FRAMEWORK_HANDLES))


def expects_failure(value: Value) -> bool:
    """It stands under `pytest.raises`, `assertRaises` or their kin."""
    contexts = (block.context for block in value.blocks() if isinstance(block, With))
    return any(
        callee_name(context) in ("pytest.raises", "pytest.warns", "contextlib.suppress")
        or getattr(context, "name", "").startswith(("assertRaises", "assertWarns"))
        for context in contexts
    )


def caught_names(block: Try | Handler) -> set[str]:
    """The last names of the exceptions that a `try` statement handles."""
    caught = [each.caught for each in block.statement.values if isinstance(each, Handler)]
    options = [part for each in caught for part in (each.items if isinstance(each, Collection) else [each])]
    return {getattr(each, "name", "BaseException") for each in options}


def is_fallback_for_torch(value: Value) -> bool:
    """It stands in the handler of a `try` that calls torch."""
    handlers = (block for block in value.blocks() if isinstance(block, Handler))
    tries = (each for handler in handlers for each in handler.statement.values if isinstance(each, Try))
    return any(callee_name(each).startswith("torch.") for block in tries for each in block.contents())
