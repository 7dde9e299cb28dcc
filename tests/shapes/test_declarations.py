"""Runs the declarations on torch's own sample and error inputs. `pytest -s` prints what share they cover."""

import warnings
from collections import Counter
from itertools import islice

import pytest
import torch

from tests.shapes.oracle import abstract, agrees, declared, is_complete
from torchwise.spec.shapes.abstract import Layer
from torchwise.spec.shapes.catalogue import LAYERS, OPERATIONS
from torchwise.spec.shapes.faults import MisfitError

SAMPLES = 15
pytestmark = pytest.mark.xdist_group("samples")


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _declaration(info):
    return OPERATIONS.get(f"torch.{info.name}") or OPERATIONS.get(f"Tensor.{info.name}")


def _is_ordinary(*values):
    """Empty and sparse tensors have rules of their own."""
    leaves = [each for each in torch.utils._pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]
    return all(each.numel() and each.layout is torch.strided for each in leaves)


def test_operations_agree_with_their_samples():
    from torch.testing._internal.common_methods_invocations import op_db

    wrong, counts = {}, Counter()
    for info in (each for each in op_db if _declaration(each)):
        for dtype in info.supported_dtypes("cpu") & {torch.float64, torch.int64, torch.bool}:
            for sample in islice(info.sample_inputs("cpu", dtype), SAMPLES):
                args = (sample.input, *sample.args)
                if info.name in ("einsum", "where", "nn.functional.embedding"):  # their samples swap two arguments
                    args = (args[1], args[0], *args[2:])
                if not _is_ordinary(args, sample.kwargs):
                    continue
                claim = declared(_declaration(info), args, sample.kwargs)
                real = info(sample.input, *sample.args, **sample.kwargs)
                counts.update(samples=1, known=is_complete(claim))
                if not agrees(claim, real):
                    wrong.setdefault(info.name, (_shown(args), _shown(sample.kwargs), _shown(claim), _shown(real)))
    names = {each.name for each in op_db if not each.name.startswith("_")}
    print(f"{len({each.name for each in op_db if _declaration(each)})} of {len(names)} operations; {dict(counts)}")
    assert not wrong, "\n".join(f"{name}: {each}" for name, each in wrong.items())
    assert counts["known"] > 0.8 * counts["samples"] > 1000


def test_errors_about_shapes_are_foreseen():
    from torch.testing._internal.common_methods_invocations import op_db

    chosen = ("cat", "gather", "view", "reshape", "t", "dot", "nn.functional.conv2d", "nn.functional.mse_loss")
    caught = Counter()
    for info in (each for each in op_db if each.name in chosen and each.error_inputs_func):
        for sample in (each.sample_input for each in info.error_inputs("cpu")):
            claim = declared(_declaration(info), (sample.input, *sample.args), sample.kwargs)
            caught[info.name] += isinstance(claim, MisfitError)
    assert caught.keys() >= {"cat", "gather", "view"} and all(caught.values()), caught


def test_layers_agree_with_their_samples():
    from torch.testing._internal.common_modules import module_db

    wrong, counts = {}, Counter()
    infos = {f"torch.{each.name}": each for each in module_db}
    for name, info in ((name, each) for name, each in infos.items() if name in LAYERS):
        given = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=False)
        for sample in islice(given, SAMPLES):
            made, called = sample.constructor_input, sample.forward_input
            layer = declared(LAYERS[name], made.args, made.kwargs)
            if not (isinstance(layer, Layer) and called and _is_ordinary(called.args)):
                continue
            if "_random_samples" in made.kwargs:
                continue  # torch itself refuses them in float32
            module = info.module_cls(*made.args, **made.kwargs).eval()
            claim, real = declared(layer.run, called.args, called.kwargs), module(*called.args, **called.kwargs)
            counts.update(samples=1, known=is_complete(claim))
            sizes = [
                torch.Size(each).numel() for each in layer.weights.values() if all(isinstance(n, int) for n in each)
            ]
            is_counted = len(sizes) < len(layer.weights) or sum(sizes) == sum(
                each.numel() for each in module.parameters()
            )
            if not (agrees(claim, real) and is_counted):
                wrong.setdefault(
                    name, (_shown(made.args), made.kwargs, _shown(called.args), _shown(claim), _shown(real))
                )
    print(f"{len(infos.keys() & LAYERS.keys())} of {len(infos)} layers; {dict(counts)}")
    assert not wrong, "\n".join(f"{name}: {each}" for name, each in wrong.items())
    assert counts["known"] > 0.8 * counts["samples"] > 300


def _shown(value):
    if isinstance(value, tuple | list):
        return [_shown(each) for each in value]
    if isinstance(value, dict):
        return {key: _shown(each) for key, each in value.items()}
    value = abstract(value) if isinstance(value, torch.Tensor) else value
    return f"{value.text} {getattr(value, 'dtype', '')}" if hasattr(value, "text") else value
