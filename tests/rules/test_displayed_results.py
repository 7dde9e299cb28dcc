"""A notebook shows a cell's last expression, so its result is not discarded."""

import pytest

from tests.support.projects import path_of, workspace_of


@pytest.mark.parametrize(
    ("cell", "is_reported"),
    [
        ("x.view(2)", False),
        ("x.view(2)  # a comment\n\n", False),
        ("x.float(), x.long()", False),
        ("%time x.cuda()\nx", False),
        ("x.view(2);", True),
        ("x.view(2)\nx", True),
        ("x.view(2); x", True),
        ("if gpu:\n    x.cuda()", True),
    ],
)
def test_cell(cell, is_reported):
    workspace = workspace_of({"main.ipynb": ["import torch\nx = torch.ones(2)", cell, "x"]}, ["discarded-result"])
    assert bool(workspace.check(path_of("main.ipynb"))) is is_reported
