"""Runs every entry of `spec/pytorch/saving.py` against the installed torch."""

import operator

import pytest

from torchwise.spec.pytorch import saving
from torchwise.spec.pytorch.saving import Saves

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

OPERATORS = {"*": operator.mul, "/": operator.truediv, "**": operator.pow, "@": operator.matmul}
INDEX = torch.tensor([0, 1, 2, 3])


def _data(*shape):
    return torch.rand(shape or (4, 4)) * 0.8 + 0.1


def _attached(*shape):
    """It has a graph, in which nothing is saved."""
    return _data(*shape).requires_grad_().clone()


def _arguments(name):
    if name in ("cross_entropy", "nll_loss", "CrossEntropyLoss", "NLLLoss"):
        return _attached(), INDEX.clone()
    if name in ("softmax", "log_softmax", "logsumexp", "pow", "clamp", "clip", "**"):
        return _attached(), 1
    special = {
        "dot": (_attached(4), _data(4)),
        "conv2d": (_attached(1, 1, 4, 4), _data(1, 1, 2, 2)),
        "max_pool2d": (_attached(1, 4, 4), 2),
        "MaxPool2d": (_attached(1, 4, 4),),
        "Embedding": (INDEX,),
        "MultiheadAttention": (_attached(),) * 3,
    }
    if name in special:
        return special[name]
    if name[-2:] in ("1d", "2d", "3d"):
        return (_attached(*[4] * (2 + int(name[-2]))),)
    is_binary = name.lower().endswith("loss") or name.startswith(("binary", "cosine", "kl", "div", "mul"))
    is_binary |= name in ("mm", "bmm", "matmul", "linear", *OPERATORS)
    shape = (2, 4, 4) if name == "bmm" else ()
    return (_attached(*shape), _data(*shape)) if is_binary else (_attached(),)


def _layer(name):
    if name.startswith("Conv"):
        return getattr(nn, name)(4, 4, 1)
    if name.startswith(("Batch", "LayerNorm", "MaxPool")):
        return getattr(nn, name)(4)
    sizes = (4, 4) if "RNN" in name or name.startswith(("GRU", "LSTM", "Lin", "Emb", "Group", "Multi", "Trans")) else ()
    return getattr(nn, name)(*((1,) if name.endswith("Softmax") else sizes))


def _callables():
    for name, saves in saving.OPERATIONS.items():
        for home in (torch, functional, torch.Tensor):
            if hasattr(home, name):
                yield pytest.param(name, getattr(home, name), saves, id=f"{home.__name__}.{name}")
    yield from (pytest.param(name, OPERATORS[name], saves, id=name) for name, saves in saving.OPERATORS.items())
    yield from (pytest.param(name, _layer(name), saves, id=name) for name, saves in saving.LAYERS.items())


def _first(result):
    return result[0] if isinstance(result, tuple) else result


def _change_is_noticed(result, changed):
    loss = _first(result).sum()
    with torch.no_grad():
        changed.mul_(1)
    try:
        loss.backward()
    except RuntimeError as error:
        return "modified by an inplace operation" in str(error)
    return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "function", "saves"), list(_callables()))
def test_saves(name, function, saves):
    loss = _first(function(*_arguments(name))).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    for flag, position in ((Saves.INPUT, 0), (Saves.FACTORS | Saves.DIVISOR | Saves.TARGET, 1)):
        if saves & flag:
            arguments = _arguments(name)
            assert _change_is_noticed(function(*arguments), arguments[position])
    if saves & Saves.RESULT:
        result = function(*_arguments(name))
        assert _change_is_noticed(result, result)
    if saves & (Saves.WEIGHT | Saves.WEIGHT_ALWAYS):
        argument = _arguments(name)[0]
        result = function(argument.detach() if saves & Saves.WEIGHT_ALWAYS else argument)
        assert _change_is_noticed(result, next(function.parameters()))


@pytest.mark.parametrize("name", "*/")
def test_scaling_by_a_number_saves_it(name):
    loss = OPERATORS[name](_attached(), 2).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_first_linear_layer_does_not_save_its_weight():
    layer = nn.Linear(4, 4)
    assert not _change_is_noticed(layer(_data()), layer.weight)


@pytest.mark.parametrize("name", sorted(saving.VIEWS))
def test_views(name):
    arguments = {"view": (16,), "view_as": (_data(16),), "unsqueeze": (0,), "narrow": (0, 0, 2)}
    arguments |= dict.fromkeys(("transpose", "permute", "select"), (1, 0))
    view = getattr(_data().requires_grad_(), name)(*arguments.get(name, ()))
    with pytest.raises(RuntimeError, match="view of a leaf"):
        view.add_(1)


@pytest.mark.parametrize(("name", "twin"), saving.MUTATORS.items())
def test_mutators(name, twin):
    patterns = [(), (0.5,), (_data(),), (_data(), _data()), (_data() > 0.5, 0), (0, INDEX, 1.0), (0, INDEX, _data())]
    for arguments in [*patterns, (0, INDEX[None], _data())]:
        try:
            before = _data()
            after = getattr(before.clone(), name)(*arguments)
        except (TypeError, RuntimeError, IndexError):
            continue
        assert twin is None or torch.equal(getattr(before, twin)(*arguments), after)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            getattr(before.requires_grad_(), name)(*arguments)
        return
    pytest.fail("no arguments fit")
