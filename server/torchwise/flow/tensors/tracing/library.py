"""Calls into a library, by the callee's qualified name."""

from __future__ import annotations

from typing import Any

from torchwise.flow.ir.values import Value
from torchwise.flow.tensors.tracing import applying, calling, data, modules, options, python, statements
from torchwise.flow.tensors.tracing.machine import Machine
from torchwise.flow.tensors.tracing.objects import Arguments, Instance, Scope
from torchwise.spec.names import MODULE_WRAPPERS, PARALLEL_WRAPPERS, canonical
from torchwise.spec.pytorch.modules import REPARAMETRISERS
from torchwise.spec.shapes.abstract import Dtype, Record, Tensor
from torchwise.spec.shapes.catalogue import OPERATIONS
from torchwise.spec.shapes.promotion import FLOATING
from torchwise.spec.tables.operations import OPERATIONS as KNOWN_OPERATIONS


def call(m: Machine, scope: Scope, written: str, given: Arguments, site: Value) -> Any:
    dotted, first = canonical(written), given.get(0)
    if dotted in OPERATIONS:
        return applying.operation(m, dotted, given, site)
    if modules.is_known(dotted):
        return modules.construct(m, dotted, given, site)
    if dotted in python.FUNCTIONS and given.is_exact:
        return python.FUNCTIONS[dotted](python.Invocation(m, scope, given, site))
    if dotted in data.MAKERS:
        return data.make(m, dotted, given, site)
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
        if dotted in MODULE_WRAPPERS or "quantiz" in dotted:
            return calling.unseen(m, "", given, site)
    if dotted.startswith("torch.nn.init.") and isinstance(first, Tensor):
        first.top = first.meaning = None
        return first
    if dotted == "torch.utils.checkpoint.checkpoint" and given.is_exact:
        return calling.call(m, scope, first, Arguments(given.args[1:]), site)
    if dotted in KNOWN_OPERATIONS:
        return applying.operation(m, dotted, given, site)
    return calling.unseen(m, dotted, given, site)


def _autocast_dtype(dotted: str, given: Arguments) -> str:
    dtype = given.kwargs.get("dtype")
    is_cuda = ".cuda." in dotted or given.get(0, "device_type") == "cuda"
    is_half = dtype == Dtype("float16") or (dtype is None and is_cuda and len(given.args) <= (".cuda." not in dotted))
    return "float16" if is_half and given.kwargs.get("enabled", True) is True else FLOATING
