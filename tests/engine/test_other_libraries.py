"""Libraries that are spelled like torch follow other rules."""

import pytest

from tests.support.projects import path_of, workspace_of

EVALUATION = """
def score(model, batches):
    model.eval()
    return [model(x).argmax().item() for x in batches]
"""


def test_an_autograd_of_its_own_is_left_alone():
    node = "import numpy\nclass Sum:\n    def backward(self, delta): ...\n"
    assert workspace_of({"main.py": node + EVALUATION}).check(path_of("main.py")) == []


@pytest.mark.parametrize(("imports", "count"), [("paddle", 0), ("jittor", 0), ("paddle, torch", 1), ("os", 1)])
def test_a_file_for_another_library_is_left_alone(imports, count):
    workspace = workspace_of({"main.py": f"import {imports}\n{EVALUATION}"})
    assert len(workspace.check(path_of("main.py"))) == count
