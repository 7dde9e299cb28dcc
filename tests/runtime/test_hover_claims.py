"""What the written hovers say is true of torch. Each claim quotes its hover, so that neither changes alone."""

import pytest

from tests.support.projects import REPOSITORY

PRELUDE = """
import torch
from torch import nn
def raises(action):
    try:
        action()
    except (RuntimeError, TypeError, AttributeError):
        return True
    return False
def shares(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
x = torch.ones(2, 3)
leaf = torch.ones(3, requires_grad=True)
gpu = torch.ones(3, device="cuda", requires_grad=True) * 2
net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
batch = torch.randn(8, 3)
"""

CLAIMS = [
    ("returns a copy, and", "y = x.to('cuda')", "on_gpu(y) and not on_gpu(x)"),
    ("it returns the same tensor", "", "x.to('cpu') is x and x.float() is x"),
    ("It keeps the graph", "y = gpu.cpu()", "seen.syncs == 1 and y.grad_fn"),
    (
        "in place, and returns",
        "same = net.cuda()",
        "same is net and on_gpu(net[0].weight) and on_gpu(net[1].running_mean)",
    ),
    (
        "stay behind",
        "net.a = x; net.b = [nn.Linear(1, 1)]; net.cuda()",
        "not on_gpu(net.a) and not on_gpu(net.b[0].weight)",
    ),
    ("gives a Python number", "y = gpu.sum().item()", "type(y) is float and seen.syncs == 1 and raises(x.item)"),
    ("Fractions are cut off", "y = (x + 0.5).long()", "y.equal((x + 0.5).trunc().long()) and not y.requires_grad"),
    (
        "Anything above 65504 becomes infinite",
        "y = torch.tensor([65504.0, 65520.0]).half()",
        "y.isinf().tolist() == [False, True]",
    ),
    ("It does not wait for the GPU", "y = gpu.detach()", "shares(y, gpu) and not y.grad_fn and seen.syncs == 0"),
    (
        "may then compute wrong gradients",
        "y = leaf.exp(); y.data.zero_(); y.sum().backward(); z = leaf.exp(); z.detach().zero_()",
        "leaf.grad.sum() == 0 and raises(z.sum().backward)",
    ),
    (
        "an array on the same memory",
        "x.numpy()[0] = 5",
        "x[0, 0] == 5 and raises(leaf.numpy) and raises(gpu.detach().numpy)",
    ),
    (
        "Gradients still flow back",
        "y = leaf.clone(); y.sum().backward()",
        "leaf.grad.sum() == 3 and not shares(y, leaf)",
    ),
    ("It raises if the layout", "y = x.view(6)", "shares(y, x) and x.dim() == 2 and raises(lambda: x.t().view(6))"),
    ("and a copy otherwise", "", "shares(x.reshape(6), x) and not shares(x.t().reshape(6), x)"),
    (
        "the repeats share their memory",
        "y = x[:1].expand(4, 3); y[0] = 7",
        "y[3, 0] == 7 and raises(lambda: y.add_(1))",
    ),
    (
        "frees what the graph had saved",
        "y = leaf.exp().sum(); y.backward(); leaf.exp().sum().backward()",
        "leaf.grad.allclose(2 * leaf.exp()) and raises(y.backward) and raises(leaf.exp().backward)",
    ),
    (
        "Autograd stays on",
        "net.eval(); y = net(batch)",
        "y.equal(net(batch)) and y.grad_fn and not net[1].running_mean.any()",
    ),
    (
        "It trains nothing by itself",
        "net.eval().requires_grad_(False).train(); y = net(batch)",
        "not y.equal(net(batch)) and net[1].running_mean.any() and not net.train(False).training",
    ),
    (
        "every parameter of",
        "net(batch).sum().backward(); net.zero_grad()",
        "all(p.grad is None for p in net.parameters())",
    ),
    (
        "owns to None",
        "net(batch).sum().backward(); torch.optim.SGD(net[0].parameters()).zero_grad()",
        "net[0].weight.grad is None and net[1].weight.grad is not None",
    ),
    (
        "stops autograd from recording",
        "with torch.no_grad(): y = net(batch)",
        "seen.saved_bytes == 0 and (y == 0).any()",
    ),
    (
        "can never be saved",
        "with torch.inference_mode(): y = net(batch)",
        "(y == 0).any() and raises(lambda: y * leaf) and raises(lambda: y.add_(1))",
    ),
    ("It frees no tensor", "torch.cuda.empty_cache()", "gpu.sum() == 6"),
    (
        "Your model becomes its",
        "net.extra = 1; both = nn.DataParallel(net)",
        "both.module.extra and raises(lambda: both.extra) and 'module.0.bias' in both.state_dict()",
    ),
    ("Its `as` binds None", "with torch.cuda.device(0) as bound: pass", "bound is None and x.to(None) is x"),
]


@pytest.mark.parametrize(("words", "program", "claim"), CLAIMS, ids=[claim[0] for claim in CLAIMS])
def test_claim(runner, words, program, claim):
    assert any(
        words in file.read_text(encoding="utf-8") for file in (REPOSITORY / "server/torchwise/explain").glob("*.py")
    )
    assert runner.run(PRELUDE + program, f"same = bool({claim})").get("same") is True
