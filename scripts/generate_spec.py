"""Writes `operations.tsv`, `layers.tsv` and `deprecations.tsv` in `spec/tables/` from the installed torch.

Each row starts from the operator's schema. Where generic arguments can run it, what was observed wins.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from deprecations import deprecation_lines
from probes import Row, observe, observe_layer, warnings_of

T = TypeVar("T")

SPEC = Path(__file__).resolve().parents[1] / "server" / "torchwise" / "spec" / "tables"
FLAGS = ("graph", "syncs", "random", "factory", "several", "scalar", "observed")


def main() -> None:
    torch.set_num_threads(1)
    header = f"# torch {torch.__version__.partition('+')[0]}; written by scripts/generate_spec.py"
    operations = [_operation_line(name, row) for name, row in sorted(operation_rows().items())]
    layers = [f"{name}\t{' '.join(flag for flag in row if row[flag]) or '-'}" for name, row in sorted(layer_rows())]
    (SPEC / "operations.tsv").write_text("\n".join([header, *operations, ""]))
    (SPEC / "layers.tsv").write_text("\n".join([header, *layers, ""]))
    torch.set_warn_always(True)
    deprecations = deprecation_lines(observe_all(public_callables(), warnings_of))
    (SPEC / "deprecations.tsv").write_text("\n".join([header, *deprecations, ""]))


def public_callables() -> dict[str, Callable[..., Any]]:
    native = set(dir(torch._C._VariableFunctions)) | set(torch.functional.__all__)
    namespaces: dict[str, Any] = {
        "Tensor": torch.Tensor,
        "torch": torch,
        "torch.nn.functional": torch.nn.functional,
        "torch.linalg": torch.linalg,
        "torch.fft": torch.fft,
        "torch.special": torch.special,
    }
    return {
        f"{prefix}.{name}": member
        for prefix, namespace in namespaces.items()
        for name in dir(namespace)
        if not name.startswith("_")
        and callable(member := getattr(namespace, name))
        and not isinstance(member, type)
        and (prefix != "torch" or name in native)
        and (prefix == "Tensor" or str(getattr(member, "__module__", None) or "torch").startswith("torch"))
    }


def operation_rows() -> dict[str, Row]:
    callables = public_callables()
    observed = observe_all(callables, observe)
    rows = {}
    for name in callables:
        declared, seen = _from_schema(name), observed.get(name)
        row = {**declared, **seen, "observed": True} if seen else declared
        if seen:
            # One run cannot show that an operation never aliases, draws or writes.
            row["random"] |= declared.get("random", False)
            if declared["result"] == "in-place" or (declared["result"] == "view" and row["result"] == "new"):
                row["result"] = declared["result"]
        rows[name] = row
    return rows


def layer_rows() -> Iterator[tuple[str, Row]]:
    for name in dir(torch.nn):
        layer = getattr(torch.nn, name)
        if isinstance(layer, type) and issubclass(layer, torch.nn.Module):
            seen = observe_layer(layer)
            is_loss = issubclass(layer, torch.nn.modules.loss._Loss)
            yield f"torch.nn.{name}", {**(seen or {}), "loss": is_loss, "observed": seen is not None}


def observe_all(callables: dict[str, Callable[..., Any]], probe: Callable[..., T]) -> dict[str, T]:
    """Observes in a child process, since nonsense arguments crash a few native functions."""
    context = multiprocessing.get_context("fork")
    pending, observed = list(callables), {}
    while pending:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_observe_each, args=(callables, probe, pending, sender))
        child.start()
        sender.close()
        try:
            while pending:
                observed[pending[0]] = receiver.recv()
                pending.pop(0)
        except EOFError:
            pending.pop(0)
        child.join()
    return observed


def _observe_each(
    callables: dict[str, Callable[..., Any]],
    probe: Callable[..., Any],
    names: list[str],
    sender: multiprocessing.connection.Connection,
) -> None:
    for name in names:
        sender.send(probe(callables[name], is_method=name.startswith("Tensor.")))


def _from_schema(name: str) -> Row:
    prefix, _, short = name.rpartition(".")
    family = prefix.removeprefix("torch.") + "_" if prefix in ("torch.linalg", "torch.fft", "torch.special") else ""
    packet = getattr(torch.ops.aten, family + short, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    functional = [op for op in overloads if not any(argument.is_out for argument in op._schema.arguments)]
    if short.endswith("_"):
        return {"result": "in-place", "graph": True}
    if not functional:
        return {"result": "unknown"}
    schema = functional[0]._schema
    tensors = [result for result in schema.returns if "Tensor" in str(result.type)]
    if schema.is_mutable:
        result = "in-place"
    elif tensors:
        result = "view" if tensors[0].alias_info else "new"
    else:
        result = "python" if schema.returns else "nothing"
    return {
        "result": result,
        "graph": bool(tensors),
        "several": len(tensors) > 1 or any("List" in str(tensor.type) for tensor in tensors),
        "random": torch.Tag.nondeterministic_seeded in functional[0].tags,
    }


def _operation_line(name: str, row: Row) -> str:
    flags = [flag for flag in FLAGS if row.get(flag)] + ([row["dtype"]] if "dtype" in row else [])
    return f"{name}\t{row['result']}\t{' '.join(flags) or '-'}"


if __name__ == "__main__":
    main()
