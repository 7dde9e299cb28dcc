"""After any series of edits, incremental and cached results equal those of a fresh run."""

import random
from itertools import count

import pytest

from tests.support.projects import REPOSITORY, document_of, path_of, workspace_of
from tests.support.samples import write_files
from torchwise.engine import checker
from torchwise.flow.ir.inquiry import Interruption, interruptible
from torchwise.project.batch import Setup
from torchwise.project.environment import Environment
from torchwise.project.records import record_of
from torchwise.project.results import Kept, ResultCache
from torchwise.project.tasks import check_file

NEW_LINES = [
    *("model.eval()", "model.train()", "model.cpu()", "optimizer.zero_grad()", "loss.backward()", "return total"),
    *("with torch.no_grad(): evaluate(model, loader)", "evaluate(model, loader).backward()", "images = images.cuda()"),
    *("import numpy as torch", "from torch import nn as other", "device = 'gpu'", "global device", "@torch.no_grad()"),
    *(
        "def evaluate(a, b): pass",
        "class Other(Classifier): pass",
        "from model import *",
        "broken(",
        "'''",
        "# note",
        "",
    ),
]


def _project():
    """The example, split over three files."""
    text = (REPOSITORY / "examples/train.py").read_text()
    model, steps, main = (text.index(start) for start in ("class Classifier", "def train_epoch", "def main"))
    head = text[:model]
    return {
        "model.py": head + text[model:steps],
        "steps.py": head + text[steps:main],
        "main.py": f"{head}from model import Classifier\nfrom steps import evaluate, train_epoch\n{text[main:]}",
    }


def _edits(seed, turns):
    original, choose = _project(), random.Random(seed)
    files = dict(original)
    for _ in range(turns):
        name = choose.choice(sorted(files))
        lines = files[name].split("\n")
        row, other = choose.randrange(len(lines)), choose.randrange(len(lines))
        indent = lines[row][: len(lines[row]) - len(lines[row].lstrip())]
        action = choose.choice(["insert", "insert", "delete", "delete", "copy", "cut", "restore", "restore"])
        if action in ("insert", "copy"):
            lines.insert(row, indent + (choose.choice(NEW_LINES) if action == "insert" else lines[other].strip()))
        elif action != "restore":
            lines[row] = lines[row][: len(lines[row]) // 2] if action == "cut" else ""
        files[name] = original[name] if action == "restore" else "\n".join(lines)
        yield name, dict(files)


def _records(workspace, names):
    return {name: [record_of(each) for each in workspace.check(path_of(name))] for name in names}


@pytest.mark.parametrize("seed", range(6))
def test_incremental_equals_fresh(seed):
    workspace, outcomes = workspace_of(_project()), set()
    for name, files in _edits(seed, 50):
        workspace.set_text(path_of(name), document_of(name, files[name]))
        incremental = _records(workspace, files)
        assert incremental == _records(workspace_of(files), reversed(files)), files
        outcomes.add(str([each["rule"] for found in incremental.values() for each in found]))
    assert len(outcomes) > 3


@pytest.mark.parametrize("seed", range(2))
def test_cached_equals_fresh(seed, tmp_path):
    hits = 0
    for _, files in _edits(seed, 50):
        write_files(tmp_path, files | {"bystander.py": "import torch\ntorch.ones(1).data\n"})
        workspace = Setup(Environment([])).workspace()
        cache = ResultCache(workspace)
        for path in sorted(map(str, tmp_path.glob("*.py"))):
            cached, fresh = cache.get(path), check_file(workspace, path)
            assert cached in (None, (fresh.records, fresh.limits)), files
            hits += cached is not None
            cache.put(path, Kept(fresh.records, fresh.limits), fresh.reads)
        cache.save()
    assert hits > 40


def test_a_keystroke_redoes_only_what_read_the_function(monkeypatch):
    text = "import torch\n" + "".join(f"def f{number}(x):\n    x.unsqueeze(0)\n    return x\n" for number in range(20))
    workspace, redone, run_rules = workspace_of({"a.py": text}), [], checker.run_rules
    assert len(workspace.check(path_of("a.py"))) == 20
    monkeypatch.setattr(checker, "run_rules", lambda *given: redone.append(given[1].root.name) or run_rules(*given))
    workspace.set_text(path_of("a.py"), document_of("a.py", "# moved down\n" + text.replace("f7(x)", "f7(x, y)")))
    assert len(workspace.check(path_of("a.py"))) == 20
    assert redone == ["f7"]


def _large_file(guard):
    """`report` is the only caller of a long function, which keeps a graph unless that caller prevents it."""
    padding = "".join(f"    size{number} = len(loader)\n" for number in range(200))
    helper = f"def score(model, loader):\n{padding}    model.eval()\n    return [model(x).argmax() for x in loader]\n"
    return f"import torch\n{helper}def report(net, data):\n    with {guard}:\n        print(score(net, data))\n"


def test_a_preview_puts_off_only_what_is_neither_edited_nor_near():
    path, workspace = path_of("a.py"), workspace_of({"a.py": _large_file("timer()")})
    (before,) = workspace.check(path)
    edited = "# moved down\n" + _large_file("torch.no_grad()") + "    torch.ones(1).to('gpu')\n"
    workspace.set_text(path, document_of("a.py", edited))
    kept, new = workspace.preview(path)
    assert (kept.rule, kept.repairs, new.rule) == ("missing-no-grad", [], "invalid-device-string")
    assert kept.location.span.start == before.location.span.start + len("# moved down\n")
    assert workspace.preview(path, near=kept.location.span) == workspace.check(path) == [new]


@pytest.mark.parametrize("patience", [1, 40, 400])
def test_an_interrupted_check_loses_nothing(patience):
    files, polls, interruptions = _project(), count(1), 0
    workspace = workspace_of(files)
    for name in [*files] * 20:
        try:
            with interruptible(lambda: next(polls) % patience == 0):
                workspace.check(path_of(name))
        except Interruption:
            interruptions += 1
    assert interruptions
    assert _records(workspace, files) == _records(workspace_of(files), files)


@pytest.mark.parametrize("shown", ["x.softmax(0)", "torch.exp(x)\nx"])
def test_a_cell_marker_in_a_script_makes_the_lines_above_it_displayed_values(shown):
    text = f"import torch\nx = torch.ones(2)\n{shown}\n{{}}\nprint(x)\n"
    workspace, counts = workspace_of({"a.py": text}), []
    for comment in ("# note", "# %%", "# In[3]:", "# note"):
        workspace.set_text(path_of("a.py"), document_of("a.py", text.format(comment)))
        counts.append(len(workspace.check(path_of("a.py"))))
    assert counts == [1, 0, 0, 1]


def test_typing_during_the_first_check_does_not_start_it_over(monkeypatch):
    readers = "".join(f"def read{number}(x):\n    return helper(x).numpy()\n" for number in range(20))
    rest = "".join(f"def later{number}(x):\n    return torch.relu(x)\n" for number in range(300))
    text = f"import torch\n{readers}def helper(x):\n    x.{{}}(0)\n    return x\n{rest}"
    path, workspace = path_of("a.py"), workspace_of({"a.py": text.format("unsqueeze")})
    monkeypatch.setattr(checker, "_PATIENCE_SECONDS", -1)
    assert "unsqueeze" in next(workspace.stages(path))[0].message

    checked, run_rules = [], checker.run_rules
    monkeypatch.setattr(checker, "_PATIENCE_SECONDS", 3600)
    monkeypatch.setattr(checker, "run_rules", lambda *given: checked.append(given[1].root.name) or run_rules(*given))
    workspace.set_text(path, document_of("a.py", text.format("softmax")))
    assert "softmax" in next(workspace.stages(path))[0].message
    assert checked == ["helper"]
