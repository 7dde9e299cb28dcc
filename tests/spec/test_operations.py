"""Runs the tables of operations and layers, and their overlay, against the installed torch."""

import json
import pkgutil
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support.projects import REPOSITORY
from torchwise.spec.tables import corrections
from torchwise.spec.tables.operations import LAYERS, OPERATIONS, TABLE_VERSION, Result, table_rows

#: In a process of its own, since generic arguments crash a few native functions.
PROBE = """
import json, sys, torch
from generate_spec import layer_rows, observe, observe_all, public_callables
torch.set_num_threads(1)
wanted = set(json.load(sys.stdin))
callables = {name: each for name, each in public_callables().items() if name in wanted}
observe(torch.abs, is_method=False)
print(json.dumps({**observe_all(callables, observe), **dict(layer_rows())}))
"""
#: Another torch may lack a few rows, or differ in a few.
IS_TABLES_TORCH = torch.__version__.startswith(TABLE_VERSION)
X = torch.tensor([[1.0, 2.0], [3.0, 5.0]])
pytestmark = pytest.mark.filterwarnings("ignore")


def _observed(table, corrections):
    return [name for name, row in table_rows(table) if "observed" in row and name not in corrections]


@pytest.fixture(scope="module")
def seen():
    wanted = json.dumps(_observed("operations.tsv", corrections.OPERATIONS))
    command = [sys.executable, "-c", PROBE]
    done = subprocess.run(command, cwd=REPOSITORY / "scripts", input=wanted, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _comparable(names, seen):
    found = [name for name in names if seen.get(name)]
    assert len(found) >= len(names) * (0.99 if IS_TABLES_TORCH else 0.9)
    return found


def test_operations_behave_as_their_rows_say(seen):
    wrong = []
    for name in _comparable(_observed("operations.tsv", corrections.OPERATIONS), seen):
        row, run = OPERATIONS[name], seen[name]
        # One run cannot refute that an operation may alias, draw or write.
        may_be = {Result.VIEW: {"view", "new"}, Result.IN_PLACE: {"in-place", run["result"]}}
        agrees = {
            "result": run["result"] in may_be.get(row.result, {row.result.value}),
            "random": row.is_random or not run["random"],
            "graph": row.keeps_graph == run.get("graph", row.keeps_graph),
            "several": row.returns_several == run.get("several", row.returns_several),
            "factory": row.is_factory == run["factory"],
            "syncs": row.syncs == run["syncs"],
            "dtype": row.dtype == run.get("dtype"),
        }
        wrong += [f"{name}: {field}" for field, holds in agrees.items() if not holds]
    assert len(wrong) <= (0 if IS_TABLES_TORCH else len(seen) // 100), wrong


def test_layers_behave_as_their_rows_say(seen):
    for name in _comparable(_observed("layers.tsv", corrections.LAYERS), seen):
        assert LAYERS[name] == (name, *(seen[name].get(flag, False) for flag in ("weights", "mode", "several", "loss")))


@pytest.mark.parametrize("name", [*corrections.OPERATIONS, *corrections.LAYERS])
def test_overlay_names_something_that_exists(name):
    assert callable(pkgutil.resolve_name(f"torch.{name}" if name.startswith("Tensor.") else name))


@pytest.mark.parametrize("name", [name for name in corrections.OPERATIONS if name.endswith("Tensor")])
def test_legacy_constructor_has_its_dtype(name):
    made = pkgutil.resolve_name(name)([1])
    dtype = "bool" if made.dtype is torch.bool else None if made.is_floating_point() else "int"
    assert OPERATIONS[name].dtype == dtype


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("Tensor.cpu", lambda x: x.cpu()),
        ("Tensor.type", lambda x: x.type(torch.float32)),
        ("Tensor.new_full", lambda x: x.new_full((2,), 1.0)),
        ("torch.where", lambda x: torch.where(x > 2, x, 0)),
        ("torch.autograd.Variable", torch.autograd.Variable),
        ("torch.nn.Parameter", nn.Parameter),
        ("torch.nn.utils.parameters_to_vector", lambda x: nn.utils.parameters_to_vector([x])),
        ("torch.nn.utils.rnn.pad_sequence", lambda x: nn.utils.rnn.pad_sequence([x])),
    ],
)
def test_overlay_tells_storage_and_graph(name, run):
    x = X.clone().requires_grad_() * 2
    result = run(x)
    assert (result.data_ptr() == x.data_ptr()) == (OPERATIONS[name].result is Result.VIEW)
    assert (result.grad_fn is not None) == OPERATIONS[name].keeps_graph


@pytest.mark.parametrize("name", ["torch.nn.functional.batch_norm", "torch.nn.functional.instance_norm"])
def test_normalisation_writes_its_statistics(name):
    mean = torch.zeros(2)
    pkgutil.resolve_name(name)(X[None], mean, torch.ones(2), None, None, True)
    assert mean.any()
    assert OPERATIONS[name].writes_arguments


@pytest.mark.parametrize(
    ("name", "make", "inputs"),
    [
        ("Transformer", lambda: nn.Transformer(2, 1, 1, 1, 4, dropout=0.5), 2),
        ("TransformerEncoder", lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 4, 0.5), 1), 1),
        ("TransformerDecoder", lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(2, 1, 4, 0.5), 1), 2),
        ("LazyInstanceNorm1d", lambda: nn.LazyInstanceNorm1d(track_running_stats=False), 1),
    ],
)
def test_overlay_tells_weights_and_mode(name, make, inputs):
    torch.manual_seed(0)
    layer, row, batch = make(), LAYERS[f"torch.nn.{name}"], [torch.randn(8, 2, 2)] * inputs
    assert (not torch.equal(layer.train()(*batch), layer.eval()(*batch))) == row.depends_on_mode
    assert bool(list(layer.parameters())) == row.has_weights
