"""The cases of `ineffective-cuda-env` that only a notebook can hold."""

import pytest

from tests.support.projects import document_of, path_of, workspace_of


def _fixed(cell):
    workspace = workspace_of({"main.ipynb": [cell]}, ["ineffective-cuda-env"])
    count = len(workspace.check(path_of("main.ipynb")))
    return count, workspace.fix(document_of("main.ipynb", [cell]), allow_unsafe=True)[0].cells[0]


@pytest.mark.parametrize("line", ["!export CUDA_LAUNCH_BLOCKING=1", '!CUDA_LAUNCH_BLOCKING="1"'])
@pytest.mark.parametrize("rest", ["", "\nimport torch\n"])
def test_shell_setting_becomes_a_magic(line, rest):
    assert _fixed(line + rest) == (1, "%env CUDA_LAUNCH_BLOCKING=1" + rest)


@pytest.mark.parametrize(
    "line",
    [
        "%env CUDA_LAUNCH_BLOCKING=1",
        "!CUDA_VISIBLE_DEVICES=0 python train.py",
        "!export CUDA_VISIBLE_DEVICES=0 && python train.py",
    ],
)
def test_setting_that_works_is_left_alone(line):
    assert _fixed(line) == (0, line)
