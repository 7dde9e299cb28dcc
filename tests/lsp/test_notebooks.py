import random
from itertools import count

import pytest

from tests.support.editor import Editor
from tests.support.samples import EMPTIES, EMPTIES_FIXED

_numbers = count()


class Notebook:
    def __init__(self, editor, path, texts):
        self.editor, self.uri, self.version = editor, path.as_uri(), 1
        self.cells = [self._new_uri() for _ in texts]
        editor.notify(
            "notebookDocument/didOpen",
            notebookDocument={
                "uri": self.uri,
                "notebookType": "jupyter-notebook",
                "version": 1,
                "cells": _listed(self.cells),
            },
            cellTextDocuments=[editor.item(uri, text) for uri, text in zip(self.cells, texts, strict=True)],
        )

    def insert(self, index, text):
        uri = self._new_uri()
        self._splice(index, 0, [uri], didOpen=[self.editor.item(uri, text)])

    def delete(self, index):
        self._splice(index, 1, [], didClose=[{"uri": self.cells[index]}])

    def move(self, index, to):
        uri = self.cells[index]
        self._splice(index, 1, [])
        self._splice(to, 0, [uri])

    def retype(self, index, text):
        uri = self.cells[index]
        document, changes = self.editor.edit(uri, 0, len(self.editor.texts[uri]), text)
        self._change(textContent=[{"document": document, "changes": changes}])

    def findings(self):
        """From the quick fixes, since a request is answered after all earlier changes."""
        listed = ((uri, self.editor.actions(uri)) for uri in self.cells)
        return [sorted((each["title"], str(each["diagnostics"][0]["range"])) for each in found) for _, found in listed]

    def _splice(self, start, removed, added, **texts):
        self.cells[start : start + removed] = added
        self._change(structure={"array": {"start": start, "deleteCount": removed, "cells": _listed(added)}, **texts})

    def _change(self, **cells):
        self.version += 1
        document = {"uri": self.uri, "version": self.version}
        self.editor.notify("notebookDocument/didChange", notebookDocument=document, change={"cells": cells})

    def _new_uri(self):
        return f"{self.uri.replace('file:', 'vscode-notebook-cell:')}#W{next(_numbers)}"


def _listed(uris):
    return [{"kind": 2, "document": uri} for uri in uris]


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
