"""Holds the tables of signatures and attributes, and the declared types, against the installed torch."""

import inspect
import pkgutil
from operator import attrgetter

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

from torchwise.spec.pytorch import python_types as table
from torchwise.spec.tables import signatures
from torchwise.spec.tables.operations import LAYERS, TABLE_VERSION
from torchwise.spec.tables.signatures import Misfit, Problem, Want, former_members, former_signatures, members

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not torch.__version__.startswith(TABLE_VERSION), reason="the tables describe another release"),
]
ROWS = list(signatures._table("signatures.tsv"))
X = torch.ones(2, 2)
EXAMPLES = {
    table.TENSOR: X,
    table.ARRAY: np.ones((2, 2), dtype=np.float32),
    table.LIST: [1.0, 2.0],
    table.TUPLE: (X, X),
    table.DICT: {"x": X},
    table.INT: 2,
    table.FLOAT: 2.0,
    table.STRING: "x",
    table.MODULE: nn.ReLU(),
    table.CLASS: nn.ReLU,
    table.FUNCTION: torch.relu,
}
FILLERS = {Want.TENSOR: X, Want.TENSOR_OR_NUMBER: X, Want.TENSORS: [X, X]}


def _callable(name):
    return (
        getattr(X, name.partition(".")[2]) if name.startswith("Tensor.") else attrgetter(name.partition(".")[2])(torch)
    )


def _natives():
    return [name for name in ROWS if signatures.signatures(name)[0].is_native]


def _is_refused_by_parser(name, *args, **keywords):
    try:
        _callable(name)(*args, **keywords)
    except TypeError:
        return True
    except Exception as error:
        return "Could not infer dtype" in str(error)
    return False


def test_python_signatures_have_the_parameters_that_torch_reports():
    checked = 0
    for name in (each for each in ROWS if each.startswith("torch.")):
        (signature, *_), function = signatures.signatures(name), _callable(name)
        if signature.is_native or signature.rest:
            continue
        actual = inspect.signature(function).parameters.values()
        if not any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in actual):
            assert signature.names == [each.name for each in actual if each.name != "self"], name
            checked += 1
    assert checked > 500


def test_natives_refuse_the_keywords_that_the_table_does():
    closed = [name for name in _natives() if not any(each.takes_any_keyword for each in signatures.signatures(name))]
    assert len(closed) > 1000
    assert [name for name in closed if not _is_refused_by_parser(name, no_such_keyword=1)] == [
        "torch.is_vulkan_available"  # it has no parameters, and never looks at its arguments
    ]


def test_natives_refuse_the_types_that_the_table_does():
    accepted, checked = [], 0
    for name in _natives():
        signature, *others = signatures.signatures(name)
        required = [each for each in signature.positional if not each.has_default]
        for index, parameter in enumerate(() if others else required):
            for kind in table.WANTS[parameter.want][1] & EXAMPLES.keys() if parameter.want in table.WANTS else ():
                args = [FILLERS.get(each.want, 1) for each in required]
                args[index] = EXAMPLES[kind]
                accepted += [] if _is_refused_by_parser(name, *args) else [(name, parameter.name, kind)]
                checked += 1
    assert checked > 3000
    assert accepted == []


@pytest.mark.parametrize(
    ("want", "use"),
    [
        (Want.TENSOR, nn.Linear(2, 2)),
        (Want.TENSOR, nn.Dropout().eval()),
        (Want.TENSOR, nn.Flatten()),
        (Want.TENSOR, lambda value: nn.MSELoss()(X, value)),
        (Want.TENSOR, data.TensorDataset),
        (Want.TENSOR, nn.Parameter),
        (Want.TENSOR, torch.autograd.Variable),
        (Want.INTEGER, lambda value: nn.Linear(value, 2)),
        (Want.STATE_PAIR, lambda value: nn.LSTM(2, 2)(X, value)),
        (Want.MODULE, nn.Sequential),
        (Want.MODULES, nn.ModuleList),
        (Want.PARAMETERS, torch.optim.Adam),
        (Want.RATE, lambda value: torch.optim.Adam([X], value)),
        (Want.OPTIMIZER, lambda value: torch.optim.lr_scheduler.StepLR(value, 1)),
        (Want.STATE_DICT, nn.Linear(2, 2).load_state_dict),
        (Want.FILE, lambda value: torch.save(X, value)),
    ],
)
def test_python_code_raises_on_what_it_is_said_to_refuse(want, use):
    for kind in sorted(table.WANTS[want][1] & EXAMPLES.keys()):
        with pytest.raises((TypeError, AttributeError, ValueError, RuntimeError)):
            use(EXAMPLES[kind])


@pytest.mark.parametrize(
    ("name", "args", "keywords"),
    [
        ("Tensor.view", (4, 1), {}),
        ("Tensor.sum", (), {"axis": 0, "keepdims": True}),
        ("Tensor.float", (), {"memory_format": torch.preserve_format}),
        ("Tensor.add", (0.5, X), {}),
        ("torch.zeros", (2, 3, 4), {"dtype": torch.long}),
        ("torch.nn.RNN", (2, 2, 1, "relu"), {"batch_first": True}),
        ("torch.nn.functional.one_hot", (), {"input": torch.arange(2)}),
        ("torch.nn.functional.max_pool2d", (X[None], 2), {"ceil_mode": True}),
    ],
)
def test_unusual_call_runs_and_fits(name, args, keywords):
    _callable(name)(*args, **keywords)
    assert any(not isinstance(each.bind(len(args), list(keywords)), Misfit) for each in signatures.signatures(name))


def test_binding_names_the_problem():
    (linear,) = signatures.signatures("torch.nn.Linear")
    assert linear.bind(1, ()) == Misfit(Problem.MISSING, ["out_features"])
    assert linear.bind(2, ["in_features"]) == Misfit(Problem.REPEATED, ["in_features"])
    assert linear.bind(2, ["units"]) == Misfit(Problem.UNKNOWN_KEYWORD, ["units"])
    assert linear.bind(9, ()) == Misfit(Problem.TOO_MANY)


def _instances():
    for name in LAYERS:
        required = [each for one in signatures.signatures(name)[:1] for each in one.positional if not each.has_default]
        try:
            yield name, pkgutil.resolve_name(name)(*[2] * len(required))
        except Exception:
            continue
    optimizer, dataset = torch.optim.Adam([nn.Parameter(X)]), data.TensorDataset(X)
    yield from {"torch.optim.Adam": optimizer, table.TENSOR: X, table.ARRAY: EXAMPLES[table.ARRAY]}.items()
    yield from {"torch.utils.data.TensorDataset": dataset, table.LOADER: data.DataLoader(dataset)}.items()
    yield "torch.optim.lr_scheduler.StepLR", torch.optim.lr_scheduler.StepLR(optimizer, 1)


def test_instances_have_no_attribute_beyond_the_table():
    found = {name: set(dir(instance)) - members(name) for name, instance in _instances()}
    assert len(found) > 130
    assert {(name, each) for name in found for each in found[name] if not table.ADDED_MEMBERS.fullmatch(each)} == set()


def test_older_releases_are_listed():
    assert any("verbose" in each.names for each in former_signatures("torch.optim.lr_scheduler.StepLR"))
    assert "refine_names" in former_members(table.TENSOR)


def test_makers_give_the_declared_type():
    sequences = ("stack", "concatenate")
    for name in (each for each in table.MADE_BY if each.startswith("numpy.")):
        args = ([np.ones(2)],) if name.endswith(sequences) else (2, 0)[: 1 + name.endswith(("full", "dims"))]
        assert type(pkgutil.resolve_name(name)(*args)) is np.ndarray, name
    for name, parts in table.PAIR_LAYERS.items():
        layer = pkgutil.resolve_name(name)(2, 2)
        _, second = layer(X, X, X) if name.endswith("Attention") else layer(X)
        assert len(second) == parts if parts else isinstance(second, torch.Tensor), name


def test_operations_that_are_said_to_raise_do():
    for name in table.NUMPY_DELEGATORS:
        with pytest.raises(TypeError):
            pkgutil.resolve_name(name)(X)
    with pytest.raises(TypeError):
        nn.Linear(2, 2).weight = X
    with pytest.raises(TypeError):
        torch.FloatTensor([1], requires_grad=True)
    with pytest.raises(ValueError, match="step"):
        X[::-1]
