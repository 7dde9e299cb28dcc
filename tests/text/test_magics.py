import pytest

from tests.support.projects import path_of, text_of, workspace_of
from torchwise.syntax.validity import syntax_errors

SET_UP = "import torch\nx = torch.ones(2)"
DROP = "x.to('cuda')\nprint(x)"


@pytest.mark.parametrize(
    ("cell", "found"),
    [
        (f"if True:\n    !ls -l (\n{DROP}", 1),
        (f"files = !ls\n%cd ..\npip install torch\n{DROP}", 1),
        (f"x = %time torch.zeros(2)\n{DROP}", 1),
        (f"x = %time torch.nn.ReLU()\n{DROP}", 0),
        (f"x?\n??x.to\n{DROP}", 1),
        (f"%%bash\necho '\n{DROP}", 0),
        (f"%%time\n{DROP}", 1),
        (f"y = (7\n% 2)\n{DROP}", 1),
        (f"y = '''\n!not a command\n'''\n{DROP}", 1),
        (f"await something()\n{DROP}", 1),
        ("  x.to('cuda')\n  print(x)", 1),
        ("%timeit x.to('cuda')\n%time x.to('cuda')\nprint(x)", 0),
        ("x.to('cuda')  # shown\n", 0),
        ("x + x, x * x\ntorch.cat((x, x))\ntorch.exp(x)", 0),
        ("x.to('cuda')\nx", 1),
    ],
)
def test_magics_and_shell_lines(cell, found):
    workspace, path = workspace_of({"a.ipynb": [SET_UP, cell]}), path_of("a.ipynb")
    assert [text_of(each.location) for each in workspace.check(path)] == ["x.to('cuda')"] * found
    assert not list(syntax_errors(workspace.module(path).document))
