"""What the hovers on `.to()` and `.item()` add for the libraries' objects."""

import pytest

from tests.support.projects import path_of, workspace_of
from torchwise.explain import libraries
from torchwise.flow.ir.inquiry import inquire

PRELUDE = """\
import torch
from accelerate import Accelerator
from transformers import AutoTokenizer
words, net = AutoTokenizer.from_pretrained("base"), torch.nn.Linear(2, 2)
"""
STEP = "def step(x):\n    return x / x.max().item()\n"


@pytest.mark.parametrize(
    ("code", "name", "expected"),
    [
        ("batch = words(texts, return_tensors='pt')\nbatch.to('cuda')", "to", "in place"),
        ("words.encode(text, return_tensors='pt').to('cuda')", "to", None),
        ("net, loader = Accelerator().prepare(net, loader)\nnet.to('cuda')", "to", "has placed `net`"),
        ("net = Accelerator().prepare(net, device_placement=[False])\nnet.to('cuda')", "to", None),
        ("net.to('cuda')", "to", None),
        (f"{STEP}fast = torch.compile(step)", "item", "breaks the graph"),
        (f"@torch.compile(fullgraph=True)\n{STEP}", "item", "a branch on it raises"),
        (f"{STEP}fast = torch.compile(net)", "item", None),
    ],
)
def test_hover(code, name, expected):
    workspace = workspace_of({"main.py": f"{PRELUDE}{code}\n"})
    module = workspace.module(path_of("main.py"))
    with inquire(workspace.checker(path_of("main.py")).program, module):
        (member,) = (each for root in module.mentioning(name) for each in root.body.attributes_named(name))
        text = "".join(each for each in libraries.explain(member, ["usual"]) if isinstance(each, str))
    assert expected in text if expected else text == "usual"
