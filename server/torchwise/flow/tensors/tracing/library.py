"""Calls into a library, by the callee's qualified name."""

from __future__ import annotations

from typing import Any

from torchwise.flow.ir.values import Call, Name, Value
from torchwise.flow.tensors.tracing import (
    applying,
    calling,
    data,
    expressions,
    modules,
    options,
    python,
    refusals,
    statements,
    summaries,
)
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Key, Scope
from torchwise.spec.names import MODULE_WRAPPERS, PARALLEL_WRAPPERS, canonical
from torchwise.spec.pytorch.modules import REPARAMETRISERS
from torchwise.spec.pytorch.python_types import TRACERS
from torchwise.spec.shapes import outputs
from torchwise.spec.shapes.abstract import Dtype, Record, Tensor, Unknown
from torchwise.spec.shapes.catalogue import OPERATIONS
from torchwise.spec.shapes.faults import Flaw, MisfitError
from torchwise.spec.shapes.promotion import FLOATING
from torchwise.spec.tables.operations import OPERATIONS as KNOWN_OPERATIONS

_EMBEDDING = "torch.nn.Embedding"


def call(m: Machine, scope: Scope, written: str, given: Arguments, site: Value) -> Any:
    dotted, first = canonical(written), given.get(0)
    if dotted in OPERATIONS:
        if refusals.by_function(m, dotted, given, site):
            return Unknown()
        return applying.operation(m, dotted, given, site)
    if modules.is_known(dotted):
        return modules.construct(m, dotted, given, site)
    if dotted in python.FUNCTIONS and given.is_exact:
        return python.FUNCTIONS[dotted](python.Invocation(m, scope, given, site))
    if dotted in data.MAKERS:
        return data.make(m, dotted, given, site)
    if dotted == f"{_EMBEDDING}.from_pretrained" and isinstance(first, Tensor) and first.rank == 2:
        return modules.construct(m, _EMBEDDING, Arguments(list(first.shape), {"dtype": first.dtype or Unknown()}), site)
    if dotted == "torchvision.transforms.Lambda" and len(given.args) == 1:
        return first
    if dotted.startswith("torch.optim.") and isinstance(site, Call):
        _check_parameters(m, scope, site)
    if given.is_exact and outputs.gives_outputs(dotted, set(given.kwargs)):
        calling.unseen(m, dotted, given, site)
        model = Instance(m.now, None, dotted.removesuffix(".from_pretrained"), site)
        model.is_module = True
        m.put(model, Key.LAYER, outputs.GIVING_OUTPUTS)
        return model
    if dotted == options.PARSER:
        return Record(options.PARSER, site.function)
    if dotted.endswith(".autocast"):
        return Record(statements.AUTOCAST, _autocast_dtype(dotted, given))
    if isinstance(first, Instance) and first.is_module:
        if dotted in PARALLEL_WRAPPERS or dotted == "torch.compile" or dotted in REPARAMETRISERS:
            m.put(first, modules.WRAPPED, dotted in MODULE_WRAPPERS)
            return first
        if dotted.endswith(".__init__") and first.base == dotted.removesuffix(".__init__"):
            return modules.initialise(m, first, Arguments(given.args[1:], given.kwargs), site)
        if examples := _examples(dotted, given, site):
            calling.call(m, scope, first, Arguments(examples), site)
        if dotted in MODULE_WRAPPERS or "quantiz" in dotted:
            return calling.unseen(m, "", given, site)
    if dotted.startswith("torch.nn.init.") and "calculate" not in dotted and isinstance(first, Tensor):
        first.top = first.meaning = None
        return first
    if dotted == "torch.utils.checkpoint.checkpoint" and given.is_exact:
        return calling.call(m, scope, first, Arguments(given.args[1:]), site)
    if dotted in KNOWN_OPERATIONS:
        return applying.operation(m, dotted, given, site)
    return calling.unseen(m, dotted, given, site)


def _check_parameters(m: Machine, scope: Scope, optimizer: Call) -> None:
    given = optimizer.argument(0, "params")
    owner = given.receiver if isinstance(given, Call) and given.name == "parameters" else None
    model = expressions.look_up(m, scope, owner) if isinstance(owner, Name) else None
    if isinstance(model, Instance) and summaries.has_no_parameters(m, model):
        text = f"gets no parameters: `{model.name}` keeps no layer with weights and no `nn.Parameter` as an attribute"
        m.report(MisfitError(Flaw.CALL, text), optimizer, None, None)


def _examples(dotted: str, given: Arguments, site: Value) -> list[Tensor]:
    """The inputs on which a tool runs the Module that it is given."""
    second = given.get(1, "input_size")
    parts = list(second) if isinstance(second, tuple) else [second]
    if dotted in TRACERS:
        return parts if all(isinstance(each, Tensor) for each in parts) and "kwargs" not in given.kwargs else []
    if dotted == "torchsummary.summary" and isinstance(second, tuple) and all(isinstance(each, int) for each in parts):
        # A fork of this name takes `dtypes` and `batch_dim`.
        is_plain = given.kwargs.keys() <= {"input_size", "batch_size", "device"}
        return [Tensor((2, *parts), "float32", origin=site, dtype_origin=site)] if is_plain else []
    return []


def _autocast_dtype(dotted: str, given: Arguments) -> str:
    dtype = given.kwargs.get("dtype")
    is_cuda = ".cuda." in dotted or given.get(0, "device_type") == "cuda"
    is_half = dtype == Dtype("float16") or (dtype is None and is_cuda and len(given.args) <= (".cuda." not in dotted))
    return "float16" if is_half and given.kwargs.get("enabled", True) is True else FLOATING
