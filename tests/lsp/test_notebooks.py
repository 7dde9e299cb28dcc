import random

import pytest

from tests.support.editor import Editor
from tests.support.notebooks import Notebook
from tests.support.samples import EMPTIES, EMPTIES_FIXED


@pytest.fixture(scope="module")
def editor():
    with Editor() as editor:
        yield editor


def test_values_flow_across_cells_and_a_broken_cell_silences_no_other(editor, tmp_path):
    texts = [
        "!pip install torch\nimport torch\nx = torch.ones(2)",
        "def broken(:",
        "x.to('cuda')\nprint(x)",
        "x.to('cuda')",
    ]
    notebook = Notebook(editor, tmp_path / "a.ipynb", texts)
    assert [len(editor.diagnostics(uri)) for uri in notebook.cells] == [0, 0, 1, 0]
    notebook.retype(0, "import torch\nx = torch.nn.ReLU()")
    assert editor.codes(notebook.cells[2], []) == []


def test_random_changes_of_cells_equal_a_fresh_open(editor, tmp_path):
    texts = [
        "import torch",
        "x = torch.ones(2)",
        "x = torch.nn.ReLU()",
        "x.to('cuda')\nprint(x)",
        "(",
        "%time x.cuda()",
        EMPTIES,
    ]
    notebook, choose, seen = Notebook(editor, tmp_path / "a.ipynb", texts), random.Random(0), set()
    for turn in range(40):
        index, other = (choose.randrange(len(notebook.cells)) for _ in range(2))
        action = choose.choice(["insert", "move", "retype", "delete" if len(notebook.cells) > 4 else "insert"])
        arguments = {"move": [other], "delete": []}.get(action, [choose.choice(texts)])
        getattr(notebook, action)(index, *arguments)
        fresh = Notebook(editor, tmp_path / f"{turn}.ipynb", [editor.texts[uri] for uri in notebook.cells])
        assert notebook.findings() == fresh.findings()
        seen.add(str(fresh.findings()))
    assert len(seen) > 5


def test_fix_all_asked_once_per_cell_edits_each_cell_once(editor, tmp_path):
    notebook = Notebook(editor, tmp_path / "a.ipynb", [EMPTIES, EMPTIES])
    answers = [editor.actions(uri, only=["source.fixAll"]) for uri in notebook.cells]
    assert [editor.edited(action) for (action,) in answers] == [{uri: EMPTIES_FIXED} for uri in notebook.cells]
    (whole,) = editor.actions(notebook.cells[0], only=["notebook.source.fixAll"])
    assert editor.edited(whole) == dict.fromkeys(notebook.cells, EMPTIES_FIXED)
