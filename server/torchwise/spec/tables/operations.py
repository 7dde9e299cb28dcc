"""Looks up the generated tables of torch's operations and layers."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from importlib import resources
from typing import NamedTuple

from torchwise.spec.tables import corrections


class Result(enum.Enum):
    NEW = "new"
    VIEW = "view"  # shares, or may share, the storage of its input
    IN_PLACE = "in-place"
    PYTHON = "python"
    NOTHING = "nothing"
    UNKNOWN = "unknown"


class Operation(NamedTuple):
    name: str
    result: Result
    keeps_graph: bool
    syncs: bool
    is_random: bool
    is_factory: bool  # takes no tensor
    returns_several: bool
    returns_scalar: bool
    writes_arguments: bool
    dtype: str | None  # "int", "bool" or "complex", where that does not follow a float input

    @property
    def is_pure(self) -> bool:
        """Its only effect is the tensor that it returns."""
        return self.result in (Result.NEW, Result.VIEW) and not self.writes_arguments

    @property
    def returns_tensor(self) -> bool:
        return self.result in (Result.NEW, Result.VIEW, Result.IN_PLACE) and not self.returns_several


class Layer(NamedTuple):
    name: str
    has_weights: bool
    depends_on_mode: bool
    returns_several: bool
    is_loss: bool


def table_rows(table: str) -> Iterator[tuple[str, list[str]]]:
    for line in _read(table)[1:]:
        name, *fields = line.split()
        yield name, fields


def _rows(table: str, corrections: Mapping[str, str]) -> Iterator[tuple[str, list[str]]]:
    yield from table_rows(table)
    for name, row in corrections.items():
        yield name, row.split()


def _read(table: str) -> list[str]:
    return resources.files("torchwise.spec.tables").joinpath(table).read_text(encoding="utf-8").splitlines()


def _operation(name: str, fields: list[str]) -> Operation:
    return Operation(
        name,
        Result(fields[0]),
        keeps_graph="graph" in fields,
        syncs="syncs" in fields,
        is_random="random" in fields,
        is_factory="factory" in fields,
        returns_several="several" in fields,
        returns_scalar="scalar" in fields,
        writes_arguments="writes" in fields,
        dtype=fields[-1] if fields[-1] in ("int", "bool", "complex") else None,
    )


TABLE_VERSION = _read("layers.tsv")[0].split()[2].rstrip(";")
OPERATIONS = {name: _operation(name, fields) for name, fields in _rows("operations.tsv", corrections.OPERATIONS)}
TENSOR_METHODS = {name[len("Tensor.") :]: row for name, row in OPERATIONS.items() if name.startswith("Tensor.")}
LAYERS = {
    name: Layer(name, "weights" in fields, "mode" in fields, "several" in fields, "loss" in fields)
    for name, fields in _rows("layers.tsv", corrections.LAYERS)
}
