"""Long chains and many callers hide no fault, and a budget that runs out is named."""

import pytest

from tests.support.commands import torchwise
from tests.support.projects import path_of, workspace_of
from tests.support.samples import write_files
from torchwise.flow.ir.budgets import Budget


def rules_in(code):
    return [each.rule for each in workspace_of({"main.py": f"import torch\n{code}"}).check(path_of("main.py"))]


def helper_chain(depth):
    links = "".join(f"def f{index}(x):\n    return f{index + 1}(x)\n" for index in range(depth))
    return f"{links}def f{depth}(x):\n    return x.cuda()\nprint(f0(torch.ones(2)).numpy())\n"


@pytest.mark.parametrize("harmless", [8, 30])
def test_the_last_of_many_callers(harmless):
    calls = "".join(f"show(torch.ones({size}))\n" for size in range(harmless))
    assert rules_in(f"def show(t):\n    return t.numpy()\n{calls}") == []
    assert rules_in(f"def show(t):\n    return t.numpy()\n{calls}show(torch.ones(2, device='cuda'))\n") == [
        "numpy-on-cuda"
    ]


def test_a_chain_of_helpers():
    assert rules_in(helper_chain(8)) == ["numpy-on-cuda"]


def test_a_long_chain_of_steps():
    assert rules_in("x = torch.ones(2, device='cuda')\n" + "x = x.relu() + 1\n" * 500 + "print(x.numpy())\n") == [
        "numpy-on-cuda"
    ]


def test_statistics_name_a_budget_that_ran_out(tmp_path):
    files = {"deep.py": helper_chain(Budget.CALL_DEPTH.limit + 3), "shallow.py": helper_chain(2)}
    write_files(tmp_path, {name: f"import torch\n{code}" for name, code in files.items()})
    for _ in ("fresh", "cached"):
        said = torchwise(tmp_path, "check", "--statistics").err
        assert f"stopped short in deep.py: {Budget.CALL_DEPTH}" in said


def test_a_suppression_of_a_rule_that_is_off_is_not_unused():
    assert rules_in("x = 1  # torchwise: ignore[cat-in-loop]\n") == []
    assert rules_in("x = 1  # torchwise: ignore[discarded-result]\n") == ["unused-suppression"]
