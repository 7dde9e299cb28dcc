"""Where a fix puts the import that it needs."""

import pytest

from tests.support.projects import document_of, workspace_of

EVALUATES = "def predict(model, x):\n    model.eval()\n    return model(x).argmax(1)\n"
WRAPPED = "def predict(model, x):\n    model.eval()\n{}    with torch.no_grad():\n        return model(x).argmax(1)\n"
LOG = "torch.log(torch.sigmoid(torch.ones(3)))"


def _fixed(content, rule="missing-no-grad"):
    name = "main.py" if isinstance(content, str) else "main.ipynb"
    cells = workspace_of({name: content}, [rule]).fix(document_of(name, content), allow_unsafe=True)[0].cells
    return cells[0] if isinstance(content, str) else list(cells)


@pytest.mark.parametrize(
    "head",
    [
        "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\nfrom torch import nn\n{}",
        "import os; from torch import nn; import sys\n{}",
        "import os\nfrom settings import *\n{}print(os.name)\n",
    ],
)
def test_it_goes_where_torch_is_already_loaded(head):
    assert _fixed(head.format("") + EVALUATES) == head.format("import torch\n") + WRAPPED.format("")


def test_it_stays_below_pip_install():
    cells = ["import os\n", "!pip install torch\n", "from torch import nn\n", EVALUATES]
    assert _fixed(cells) == [*cells[:2], "from torch import nn\nimport torch\n", WRAPPED.format("")]


@pytest.mark.parametrize("head", ["", "if TYPE_CHECKING:\n    import torch\n", "def load():\n    import torch\n"])
def test_a_file_that_loads_without_torch_still_does(head):
    assert _fixed(head + EVALUATES) == head + WRAPPED.format("    import torch\n")


def test_a_lazy_import_stays_lazy():
    lazy = "def predict(model, x):\n    from torch import nn\n"
    assert _fixed(EVALUATES.replace("def predict(model, x):\n", lazy)).startswith(f"{lazy}    import torch\n")


def test_an_import_below_the_first_call_does_not_count():
    tail = "predict(nn.Linear(2, 2), data)\nimport torch\n"
    expected = f"from torch import nn\nimport torch\n{WRAPPED.format('')}{tail}"
    assert _fixed(f"from torch import nn\n{EVALUATES}{tail}") == expected


@pytest.mark.parametrize("rebinding", ["torch = 'a light'\n", "def light():\n    global torch\n    torch = 1\n"])
def test_a_name_that_is_rebound_is_not_used(rebinding):
    program = f"from torch import nn\n{rebinding}{EVALUATES}"
    assert _fixed(program) == program


@pytest.mark.parametrize(
    "use",
    [
        f"class Config:\n    F = 4\n    prior = {LOG}\n",
        f"priors = [{LOG} for F in range(3)]\n",
        f"import torchvision.transforms.functional as F\nprior = {LOG}\n",
        f"del F\nprior = {LOG}\n",
    ],
)
def test_an_alias_that_means_something_else_there_is_not_used(use):
    fixed = _fixed(f"import torch\nimport torch.nn.functional as F\n{use}", "unstable-math")
    assert "torch.nn.functional.logsigmoid(" in fixed
