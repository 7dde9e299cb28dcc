"""The Modules of installed packages are read like the project's own."""

import textwrap

import pytest

from tests.support.projects import row_of
from tests.support.samples import install_package, write_files
from torchwise.engine.selection import Choice
from torchwise.project.batch import Setup
from torchwise.project.environment import Environment
from torchwise.project.installed import InstalledPackages

PARTS = """
import torch
from torch import nn

open("imported", "w")

class Block(nn.Module):
    def __init__(self, width, rate):
        super().__init__()
        self.layer, self.drop = nn.Linear(width, width), nn.Dropout(rate)

    def forward(self, x):
        x.to("cuda")
        return self.drop(self.layer(x))
"""
NETS = """
from torch import nn
from ..parts import Block

class Backbone(nn.Module):
    def __init__(self, rate=0.5):
        super().__init__()
        self.block, self.head = Block(8, rate), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.block(x))

    @classmethod
    def named(cls, name):
        return cls()

class Classifier(Backbone):
    def forward(self, x):
        return super().forward(x).softmax(1)

def build():
    return Backbone()

def ready():
    net = Backbone()
    net.eval()
    return net
"""
PREDICT = 'net.load_state_dict(torch.load("weights.pt"))\nwith torch.no_grad():\n    print(net(x).argmax(1))\n'
RULES = ["missing-eval", "softmax-before-cross-entropy", "discarded-result"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    site = tmp_path_factory.mktemp("environment") / "site-packages"
    install_package(site, "zoo", "import torch\nfrom .models.nets import Backbone, Classifier, build, ready\n")
    install_package(site, "starry", "import torch\nfrom .nets import *\n")
    write_files(site, {"starry/nets.py": NETS.replace("..parts", "zoo.parts")})
    write_files(site, {"zoo/parts.py": PARTS, "zoo/models/__init__.py": "", "zoo/models/nets.py": NETS})
    return Environment([str(site)])


def check(environment, folder, code):
    write_files(folder, {"main.py": f"import torch, zoo\n{textwrap.dedent(code)}"})
    workspace = Setup(environment, Choice(RULES)).workspace()
    try:
        return workspace.check(str(folder / "main.py"))
    finally:
        workspace.installed.close()


@pytest.mark.parametrize(
    ("making", "is_reported"),
    [
        ("net = zoo.Backbone()", True),
        ("net = zoo.build()", True),
        ("net = zoo.Backbone.named('small')", True),
        ("class Mine(zoo.Backbone): ...\nnet = Mine()", True),
        ("net = torch.nn.Sequential(zoo.Backbone())", True),
        ("net = {'a': zoo.Backbone, 'b': zoo.Classifier}[name]()", True),
        ("import starry\nnet = starry.Backbone()", True),
        ("net = zoo.Backbone(rate=settings.rate)", True),
        ("net = zoo.Backbone(**settings)", False),
        ("net = zoo.Backbone(rate=0)", False),
        ("net = zoo.ready()", False),
    ],
)
def test_dropout_is_seen_where_the_arguments_leave_it_on(environment, tmp_path, making, is_reported):
    found = check(environment, tmp_path, f"{making}\n{PREDICT}")
    assert [each.rule for each in found] == ["missing-eval"] * is_reported
    assert check(Environment([]), tmp_path, f"{making}\n{PREDICT}") == []


def test_the_last_activation_is_seen_and_no_fix_edits_the_package(environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "for net in (zoo.Backbone(),):\n    torch.nn.functional.cross_entropy(net(x), y).backward()\n"
    code += "torch.nn.functional.cross_entropy(zoo.Classifier()(x), y).backward()\n"
    (found,) = check(environment, tmp_path, code)
    assert (found.rule, row_of(found), found.repairs) == ("softmax-before-cross-entropy", 4, [])
    assert not list(tmp_path.rglob("imported"))


def test_a_second_run_asks_jedi_nothing(environment, tmp_path, monkeypatch):
    code = f"net = zoo.build()\n{PREDICT}"
    first = check(environment, tmp_path, code)
    monkeypatch.setattr(InstalledPackages, "_ask", lambda _, callee: pytest.fail(callee))
    assert [each.message for each in check(environment, tmp_path, code)] == [each.message for each in first] != []


def test_a_package_that_is_checked_as_a_project_keeps_its_own_callers(environment):
    workspace = Setup(environment, Choice(RULES)).workspace()
    found = workspace.check(f"{environment.search_path[0]}/zoo/parts.py")
    workspace.installed.close()
    assert [each.rule for each in found] == ["discarded-result"]
