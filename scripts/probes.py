"""Observes what a torch callable or layer does by running it on small generic arguments."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Row = dict[str, Any]
Arguments = tuple[Any, ...]


def observe(function: Callable[..., Any], *, is_method: bool) -> Row | None:
    """The behaviour of `function` on the first arguments that it accepts, or None if it accepts none."""
    for make in _patterns(is_method=is_method):
        torch.default_generator.manual_seed(0)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _run(function, make())
        except Exception:
            continue
    return None


def warnings_of(function: Callable[..., Any], *, is_method: bool) -> list[str]:
    """What `function` warns of on the first arguments that it accepts."""
    for make in _patterns(is_method=is_method):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                function(*make())
            except Exception:
                continue
        return [str(each.message) for each in caught]
    return []


def observe_layer(layer: type[torch.nn.Module]) -> Row | None:
    """Whether a layer has weights, and whether its output depends on `train()` and `eval()`."""
    required = [
        parameter.name
        for parameter in inspect.signature(layer).parameters.values()
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    for arguments in ([_LAYER_ARGUMENTS.get(name, 4) for name in required], [4, 4]):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                module = layer(*arguments)
                has_weights = any(True for _ in module.parameters())
                return {"weights": has_weights, **_observe_forward(module)}
        except Exception:
            continue
    return None


_LAYER_ARGUMENTS: dict[str, Any] = {
    "kernel_size": 1,
    "cutoffs": [2],
    "dim": 1,
    "unflattened_size": (2, 2),
    "padding": 1,
}


def _observe_forward(module: torch.nn.Module) -> Row:
    shapes = [(4,) * rank for rank in (2, 3, 4, 5)]
    for count in (1, 2, 3):
        for shape in shapes:
            for dtype in (torch.float32, torch.long):
                torch.default_generator.manual_seed(0)
                inputs = [(torch.rand(shape) * 3 - 1).to(dtype).abs() if dtype is torch.long else torch.randn(shape)]
                try:
                    trained = module.train()(*inputs * count)
                    evaluated = module.eval()(*inputs * count)
                except Exception:
                    continue
                first, second = tree_leaves(trained)[0], tree_leaves(evaluated)[0]
                differs = not torch.allclose(first, second, atol=1e-5, equal_nan=True)
                return {"mode": differs, "several": isinstance(trained, tuple)}
    return {"mode": False, "several": False}


class _SyncWatcher(TorchDispatchMode):
    """Sees the operations whose result the host must read before it can go on."""

    synced = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        self.synced |= bool(waits) and func is not torch.ops.aten.index.Tensor
        return func(*args, **(kwargs or {}))


def _run(function: Callable[..., Any], arguments: Arguments) -> Row:
    inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    before = [(tensor._version, tensor.shape, tensor.stride()) for tensor in inputs]
    state = torch.get_rng_state()
    with _SyncWatcher() as watcher:
        result = function(*arguments)
    if result is NotImplemented:
        raise TypeError
    outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if before != [(tensor._version, tensor.shape, tensor.stride()) for tensor in inputs]:
        outcome = "in-place"
    elif not outputs:
        outcome = "nothing" if result is None else "python"
    else:
        outcome = "view" if any(_shares_storage(outputs[0], tensor) for tensor in inputs) else "new"
    row: Row = {
        "result": outcome,
        "syncs": watcher.synced,
        "random": not torch.equal(state, torch.get_rng_state()),
        "factory": not inputs and bool(outputs),
    }
    if outputs:
        row["several"] = not isinstance(result, torch.Tensor)
        row["graph"] = any(tensor.requires_grad for tensor in outputs)
        if inputs and inputs[0].is_floating_point() and not outputs[0].is_floating_point():
            row["dtype"] = "bool" if outputs[0].dtype is torch.bool else "complex" if outputs[0].is_complex() else "int"
    elif outcome == "python":
        row["scalar"] = isinstance(result, bool | int | float)
    return row


def _shares_storage(first: torch.Tensor, second: torch.Tensor) -> bool:
    strided = first.layout is second.layout is torch.strided
    return strided and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _floats(*shape: int) -> torch.Tensor:
    """Attached but not a leaf, so that in-place operations are allowed and the graph can be seen."""
    values = torch.rand(shape, generator=torch.Generator().manual_seed(1)) * 0.1 + 0.1
    if shape == (2, 2):
        values = (values + values.T) / 2 + torch.eye(2) * 0.5
    return values.requires_grad_().clone()


def _patterns(*, is_method: bool) -> Iterator[Callable[[], Arguments]]:
    def index(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.long)

    def rests(shape: tuple[int, ...]) -> Iterator[Callable[[], Arguments]]:
        def like() -> torch.Tensor:
            return _floats(*shape)

        def mask() -> torch.Tensor:
            return torch.ones(shape, dtype=torch.bool)

        yield from (tuple, lambda: (like(),), lambda: (1,), lambda: (0,), lambda: (0, 1), lambda: (shape,))
        yield from (lambda: ((1, 0),), lambda: (like(), like()), lambda: (mask(),), lambda: (mask(), 0.5))
        yield from (lambda: (mask(), like()), lambda: (index(2),), lambda: (index(*shape),), lambda: (0, index(2)))
        yield from (lambda: (0, index(*shape)), lambda: (0, index(*shape), like()), lambda: (0, index(2), like()))
        yield from (lambda: (0, index(2), 0.5), lambda: ((index(2),), like()), lambda: (0, 0, 1), lambda: (0, 1, 1))
        yield from (lambda: (0, (1, 2)), lambda: (2, 0, 1.0), lambda: ((1, 1),), lambda: ((1, 1), (1, 1)))
        yield from (lambda: (like(), 0), lambda: (like(), like(), like()), lambda: (torch.float64,))
        yield from (lambda: (0, index(*shape), like(), "sum"), lambda: (0, index(2), like(), "prod"))
        yield from (lambda: (index(*shape), like()), lambda: (like(), like().detach()), lambda: (like().detach(),))

    for shape in ((2, 2), (2,), (), (2, 2, 2), (2, 2, 2, 2), (2, 2, 2, 2, 2), (3,)):
        for rest in rests(shape):
            yield lambda shape=shape, rest=rest: (_floats(*shape), *rest())  # type: ignore[misc]
    yield from (lambda: (index(2),), lambda: (index(2), index(2) + 1), lambda: (index(2, 2), _floats(2, 2)))
    yield from (lambda: (_floats(2, 2).detach(),), lambda: (_floats(2, 2).detach().to(torch.cfloat),))
    if not is_method:
        yield from (lambda: ([_floats(2, 2), _floats(2, 2)],), lambda: ("ij,jk", _floats(2, 2), _floats(2, 2)))
        yield lambda: (_floats(2, 2) > 0, _floats(2, 2), _floats(2, 2))
        yield from (lambda: (2,), lambda: (2, (2,)), lambda: ((2,), 0.5), lambda: (0, 1, 2), lambda: (2, 2))
