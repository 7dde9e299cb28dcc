"""Top-level code is rechecked statement by statement. After any edits, the results equal those of a fresh run.

`TORCHWISE_DRAWS=60 scripts/test tests/engine` runs it at length.
"""

import os
import random

import pytest

from tests.support.experiments import cells
from tests.support.projects import document_of, path_of, workspace_of
from tests.support.samples import write_files
from torchwise.engine import checker
from torchwise.project.batch import Setup
from torchwise.project.environment import Environment
from torchwise.project.records import record_of

SEEDS = range(int(os.environ.get("TORCHWISE_DRAWS", "2")))
HELPERS = """def report(net):
    return [net(x.to(device)).argmax(1).numpy() for x, _ in test_loader]
class Net(nn.Module):
    def forward(self, x):
        return x.softmax(1) + torch.ones(3)
"""
NEW_LINES = [
    *("model.eval()", "model.train()", "model.cpu()", "model = Net()", "model.requires_grad_(False)", "report(model)"),
    *("optimizer.zero_grad()", "optimizer.step()", "loss.backward()", "total.backward()", "losses.append(loss)"),
    *("torch.set_grad_enabled(False)", "device = 'cpu'", "device = 'gpu'", "out.numpy()", "x.cuda()", "print(x)"),
    *("best = model.state_dict()", "model.load_state_dict(best)", "assert device.type == 'cpu'", "raise SystemExit"),
    *("if flag: model.cpu()", "if flag: raise SystemExit", "show = lambda: report(model)", "from helpers import *"),
    *("criterion = nn.NLLLoss()", "def report(net): pass", "del model", "pass", "broken(", "# %%", "model", ""),
]


def _edited(sources, choose):
    sources = list(sources)
    cell, other = choose.randrange(len(sources)), choose.randrange(len(sources))
    lines = sources[cell].splitlines(keepends=True) or [""]
    row = choose.randrange(len(lines))
    indent = lines[row][: len(lines[row]) - len(lines[row].lstrip(" "))]
    action = choose.choice(["insert", "insert", "append", "delete", "delete", "detach", "move", "copy"])
    if action in ("insert", "append"):
        new = choose.choice(NEW_LINES) + "\n"
        lines.insert(row, indent + new) if action == "insert" else lines.append(new)
    elif action == "delete" and not lines[row].endswith(":\n"):
        del lines[row]
    elif action == "detach":
        lines = [each.replace(".item()", "").replace(".to(device)", "") for each in lines]
    sources[cell] = "".join(lines)
    if action in ("move", "copy"):
        sources.insert(other, sources.pop(cell) if action == "move" else sources[cell])
    return sources


def _records(workspace, path):
    return [record_of(each) for each in workspace.check(path)]


@pytest.mark.parametrize("seed", SEEDS)
def test_edits_of_a_script_or_notebook(seed):
    name, spell = ("a.ipynb", list) if seed % 2 else ("a.py", "".join)
    choose, sources = random.Random(seed), cells(2)
    sources.insert(1, HELPERS)
    workspace, outcomes = workspace_of({name: spell(sources)}), set()
    for _ in range(30):
        sources = _edited(sources, choose)
        workspace.set_text(path_of(name), document_of(name, spell(sources)))
        incremental = _records(workspace, path_of(name))
        assert incremental == _records(workspace_of({name: spell(sources)}), path_of(name)), "".join(sources)
        outcomes.add(str([each["rule"] for each in incremental]))
    assert len(outcomes) > 1


FILES = {
    "make.py": "import torch\ndef make():\n    return torch.ones(2)\n",
    "app/make.py": "import torch\ndef make():\n    return torch.nn.ReLU()\n",
    "app/__init__.py": "from .show import *\n",
    "app/show.py": "def show(t):\n    return t.unsqueeze(0).numpy()\n",
    "app/use.py": "from make import make\nx = make()\nx.to('cuda')\nprint(x)\n",
    "call.py": "import torch\nfrom app import show\nshow(torch.ones(2).cuda())\n",
    "direct.py": "import torch\nfrom app.show import show\nshow(torch.ones(2, requires_grad=True))\n",
}


@pytest.mark.parametrize("seed", SEEDS)
def test_files_that_come_and_go(seed, tmp_path):
    choose, outcomes = random.Random(seed), set()
    setup = Setup(Environment([]), folders=[str(write_files(tmp_path, FILES))])
    workspace = setup.workspace()
    for _ in range(30):
        name = choose.choice(sorted(FILES))
        (tmp_path / name).unlink() if (tmp_path / name).exists() else write_files(tmp_path, {name: FILES[name]})
        workspace.refresh([str(tmp_path / name)])
        paths = sorted(map(str, tmp_path.rglob("*.py")))
        incremental = [_records(workspace, path) for path in paths]
        assert incremental == [_records(setup.workspace(), path) for path in paths], paths
        outcomes.add(str(incremental))
    assert len(outcomes) > 3


def test_a_keystroke_in_a_long_script_redoes_no_more_than_in_a_short_one(monkeypatch):
    redone, run_rules = [], checker.run_rules
    monkeypatch.setattr(checker, "run_rules", lambda *given: redone.append(given[1]) or run_rules(*given))
    counts = []
    for size in (8, 20):
        sources = cells(size)
        workspace = workspace_of({"a.py": "".join(sources)})
        assert workspace.check(path_of("a.py")) == []
        redone.clear()
        sources[-7] += "    print(total)\n"
        workspace.set_text(path_of("a.py"), document_of("a.py", "".join(sources)))
        assert workspace.check(path_of("a.py")) == []
        counts.append(len(redone))
    assert counts[1] <= counts[0] + 2


def _stages_after(old, new):
    """The rules in each publication after an edit of a long script's last training loop."""
    sources = cells(20)
    head, tail = "".join(sources[:-2]), "".join([*sources[-2:], "probe = torch.ones(2)\nprobe.cuda()\nprint(probe)\n"])
    workspace, path = workspace_of({"main.py": head + old + tail}), path_of("main.py")
    earlier = {each.rule for each in workspace.check(path)}
    workspace.set_text(path, document_of("main.py", head + new + tail))
    return earlier, [{each.rule for each in found} for found in workspace.stages(path)]


def test_a_quick_finding_comes_first_beside_the_earlier_ones():
    slow = "    losses.append(loss)\n"
    earlier, stages = _stages_after("", f"    loss.item().detach()\n{slow}")
    assert "discarded-result" in earlier
    assert stages[0] == earlier | {"method-on-python-scalar"}
    assert stages[-1] == stages[0] | {"graph-retention"}


@pytest.mark.parametrize("comment", ["", "  # torchwise: ignore[graph-retention]"])
def test_no_early_stage_lets_a_finding_or_a_suppression_flicker(comment):
    slow = f"    losses.append(loss){comment}\n"
    earlier, stages = _stages_after(slow, f"    loss.item().detach()\n{slow}")
    assert ("graph-retention" in earlier) == (not comment)
    assert stages == [earlier | {"method-on-python-scalar"}] * 2
