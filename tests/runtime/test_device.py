"""What the proofs rely on must hold on the stand-in and on a real GPU alike."""

import pytest

PRELUDE = "import torch\nfrom torch import nn\nx = torch.ones(2, 3, device='cuda')\n"
TRAINS = """
model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.1))
optimizer = torch.optim.Adam(model.parameters())
first = model[0].weight.detach().clone()
model.cuda()
scaler = torch.amp.GradScaler("cuda")
scaler.scale(model(x.cumsum(0)).relu().sum()).backward()
scaler.step(optimizer)
scaler.update()
"""


@pytest.mark.parametrize(
    ("program", "claim"),
    [
        ("y = x * torch.tensor(2.0)", "on_gpu(y)"),
        ("y = x[torch.tensor([0])]", "on_gpu(y)"),
        ("x.sum().item(); x.cpu(); x + 1", "(seen.syncs, seen.copies) == (2, 1)"),
        ("x.tolist()", "seen.syncs == 1"),
        ("with torch.cuda.device(0) as bound: pass", "bound is None"),
        ("torch.cuda.synchronize(); torch.cuda.empty_cache()", "seen.synchronize_calls == seen.empty_cache_calls == 1"),
        (
            "torch.manual_seed(1); a = torch.rand(4); torch.manual_seed(1); b = torch.rand(4, device='cuda')",
            "not a.equal(b.cpu())",
        ),
        (
            "y = nn.Linear(3, 1).cuda()(x).sum(); y.backward()",
            "seen.saved_bytes and seen.backward_passes == 1 < graph_nodes(y)",
        ),
        (TRAINS, "not first.equal(model[0].weight.cpu())"),
        *[
            (
                f"rnn = nn.{name}(3, 2); a = rnn(x.cpu()[None])[0]; b = rnn.cuda()(x[None])[0]; b.sum().backward()",
                "torch.allclose(a, b.cpu(), atol=1e-3)",
            )
            for name in ("LSTM", "GRU")
        ],
    ],
)
def test_behaves_like_cuda(runner, program, claim):
    assert runner.run(PRELUDE + program, f"same = bool({claim})").get("same") is True


@pytest.mark.parametrize(
    "program",
    [
        "x + torch.ones(3)",
        "nn.Linear(3, 1)(x)",
        "x.numpy()",
        "torch.cat([x, x.cpu()])",
        "torch.randperm(3, generator=torch.Generator(), device='cuda')",
    ],
)
def test_refuses_like_cuda(runner, program):
    assert "device" in runner.run(PRELUDE + program)["error"]
