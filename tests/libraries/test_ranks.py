"""What `spec/` declares about several processes is true of two gloo ranks. torch.compile's limits are tried too."""

import inspect
import re
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from torchwise.spec import frameworks

pytestmark = pytest.mark.libraries
needs_accelerate = pytest.mark.skipif(not find_spec("accelerate"), reason="needs accelerate")
needs_lightning = pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")

#: Every exchange passes through the process group's Python functions, so the program counts those.
PRELUDE = """
import sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
def exchanges(action):
    names = set()
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.endswith("distributed_c10d.py"):
            names.add(frame.f_code.co_name)
    sys.setprofile(note)
    action()
    sys.setprofile(None)
    return any(name.startswith(("all_", "barrier", "broadcast")) for name in names)
x, data = torch.ones(2, requires_grad=True) * 2, torch.arange(16)
"""
ACCELERATE = """
from accelerate import Accelerator
own = Accelerator(cpu=True)
calls = {name: lambda name=name: getattr(own, name)(x.detach()) for name in
         ("gather", "gather_for_metrics", "reduce", "pad_across_processes", "print", "unwrap_model")}
calls["unwrap_model"] = lambda: own.unwrap_model(torch.nn.Linear(1, 1))
calls |= {"wait_for_everyone": own.wait_for_everyone, "check_trigger": own.check_trigger}
facts = {"waits": {f"accelerate.Accelerator.{name}": exchanges(call) for name, call in calls.items()}}
facts["keeps graph"] = own.gather(x).requires_grad
facts["samples"] = len(own.prepare(DataLoader(data, sampler=DistributedSampler(data))))
facts["wrapper"] = type(own.prepare(torch.nn.Linear(1, 1))).__name__
"""
FABRIC = """
import lightning as L, torchmetrics
own = L.Fabric(accelerator="cpu", devices=2, strategy="ddp")
own.launch()
calls = {name: lambda name=name: getattr(own, name)(x.detach()) for name in
         ("broadcast", "all_gather", "all_reduce", "to_device")}
calls |= {"barrier": own.barrier, "save": lambda: own.save("state.pt", {})}
facts = {"waits": {f"lightning.Fabric.{name}": exchanges(call) for name, call in calls.items()}}
metric = torchmetrics.MeanMetric()
facts["waits"]["torchmetrics.Metric.update"] = exchanges(lambda: metric.update(1.0))
facts["waits"]["torchmetrics.Metric.compute"] = exchanges(metric.compute)
facts["keeps graph"] = own.all_gather(x).requires_grad or not own.all_gather(x, sync_grads=True).requires_grad
facts["samples"] = len(own.setup_dataloaders(DataLoader(data, sampler=DistributedSampler(data))))
facts["wrapper"] = type(own.setup(torch.nn.Linear(1, 1))._forward_module).__name__
"""


@pytest.mark.parametrize(
    ("program", "sharder"),
    [
        pytest.param(ACCELERATE, "accelerate.Accelerator.prepare", marks=needs_accelerate, id="Accelerate"),
        pytest.param(FABRIC, "lightning.Fabric.setup_dataloaders", marks=needs_lightning, id="Fabric"),
    ],
)
def test_frameworks(program, sharder, runner):
    outcome = runner.run(PRELUDE + program, "same = facts", ranks=2)
    assert "error" not in outcome, outcome["trace"]
    facts = dict(outcome["same"][0])
    assert dict(facts["waits"]) == {name: frameworks.collective(name) is not None for name, _ in facts["waits"]}
    assert facts["samples"] == (8 if frameworks.loader_sharder(sharder).respects_sampler else 4)
    assert facts["wrapper"] == "DistributedDataParallel" and not facts["keeps graph"]


def test_where_torchs_collectives_take_their_group():
    declared = {name: found for name in dir(dist) if (found := frameworks.collective(f"torch.distributed.{name}"))}
    assert len(declared) > 15
    for name, found in declared.items():
        assert list(inspect.signature(getattr(dist, name)).parameters).index("group") == found.group, name


@pytest.mark.parametrize(
    ("body", "raises", "breaks"),
    [
        ("x + 1 if x.sum() > 0 else x", True, True),
        ("x + 1 if x.sum().item() > 0 else x", True, True),
        ("x.sin() * x.sum().item() + 1", False, True),
        ("x.sin() * float(x.sum()) + 1", False, True),
        ("x.sin() * x.tolist()[0] + 1", True, True),
        ("(x + 1, print(x))[0] * 2", True, True),
        ("x + 1 if x.size(0) > 1 else x", False, False),
    ],
)
def test_what_breaks_a_graph(body, raises, breaks):
    function, graphs = eval(f"lambda x: {body}"), []
    torch.compiler.reset()
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(2))
    assert (len(graphs) > 1) is breaks
    torch.compiler.reset()
    try:
        torch.compile(function, fullgraph=True, backend="eager")(torch.ones(2))
    except torch._dynamo.exc.TorchDynamoException as error:
        assert raises and re.search("(?i)data.dependent|tolist|builtin", str(error))
    else:
        assert not raises
