"""What a traced Module holds, takes and gives."""

from __future__ import annotations

from typing import Any

from torchwise.flow.resolve import classes
from torchwise.flow.tensors.tracing import instances, modules
from torchwise.flow.tensors.tracing.machine import AFTER_ALL, Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Scope
from torchwise.spec.shapes.abstract import Many, Tensor, Unknown
from torchwise.spec.shapes.sizes import Formula, product


def example(m: Machine, module: Instance) -> tuple[Any, Any]:
    """The input and output of its first call. Without one, its output for any input."""
    if module.example is None and module.made_at:
        with m.apart(AFTER_ALL):
            m.seen, seen = None, m.seen
            instances.call(m, Scope(module.made_at.function), module, Arguments([Unknown()]), module.made_at)
            m.seen = seen
    return module.example or (None, None)


def children(m: Machine, module: Instance) -> list[tuple[str, Instance]]:
    state = m.state(module)
    listed = state.get(Key.ITEMS)
    named = enumerate(listed) if isinstance(listed, tuple) else state.items()
    return [(str(name), each) for name, each in named if isinstance(each, Instance) and each.is_module]


def spelling(m: Machine, module: Instance) -> str:
    """`Linear(20, 32)`."""
    given = m.get(module, modules.ARGUMENTS, ())
    sizes = [str(each) for each in given[:2] if isinstance(each, int | Formula)] if isinstance(given, tuple) else []
    return f"{module.name}({', '.join(sizes)})" if sizes else module.name


def parameter_count(m: Machine, module: Instance) -> int | None:
    """None unless all that it holds is known."""
    weights: dict[int, Tensor] = {}
    for part in modules.parts(m, module):
        state = m.state(part)
        is_plain = part.base == "torch.nn.Module" or (modules.is_known(part.base) and "models" not in part.base)
        held = [each for value in state.values() for each in (value if isinstance(value, tuple) else [value])]
        if not is_plain or part.optional or Key.OPEN in state or any(isinstance(each, Unknown | Many) for each in held):
            return None
        buffers = [value for name, value in state.items() if (modules.BUFFER, name) in state]
        weights |= {id(x): x for x in held if isinstance(x, Tensor) and x.is_registered and x not in buffers}
    counts = [None if x.is_open else product(x.shape) for x in weights.values()]
    known = [each for each in counts if isinstance(each, int)]
    return sum(known) if len(known) == len(counts) else None


def has_no_parameters(m: Machine, module: Instance) -> bool:
    """Its own constructor has run, and left nothing that is or may hold a parameter."""
    if not (module.is_module and module.cls and module.base == "torch.nn.Module") or module.is_supposed:
        return False
    state, lineage = m.state(module), classes.lineage(module.cls)
    is_plain = all(each is None or isinstance(each, int | float | str | Tensor | Instance) for each in state.values())
    has_own = classes.method(lineage, "__init__") and not classes.method(lineage, "parameters")
    return (
        bool(is_plain and has_own)
        and Key.OPEN not in state
        and not module.unseen.members.keys() - {"parameters"}
        and parameter_count(m, module) == 0
    )
