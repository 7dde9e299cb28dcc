import json

from tests.support.commands import torchwise
from tests.support.samples import notebook, write_files

SCRIPT = "import torch\nnet = torch.nn.Linear(3, 2)\né, n = net(torch.ones(5, 3)), 1\n"


def test_json_has_an_entry_for_each_tensor_and_module(tmp_path):
    done = torchwise(write_files(tmp_path, {"a.py": SCRIPT}), "values", "a.py", "--output-format", "json")
    module, tensor = json.loads(done.out)
    assert (module["name"], module["kind"], module["shape"]) == ("net", "module", None)
    assert tensor == {
        "name": "é",
        "cell": None,
        "location": {"row": 3, "column": 1},
        "kind": "tensor",
        "shape": [5, 2],
        "dtype": "float32",
        "device": "cpu",
        "requires_grad": True,
    }


def test_a_notebook_is_listed_by_cell(tmp_path):
    write_files(tmp_path, {"a.ipynb": notebook("import torch", "x = torch.ones(2)[None]")})
    assert "x = torch.ones(2)[None]  # x: (1, 2) float32 cpu\n" in torchwise(tmp_path, "values", "a.ipynb").out


def test_a_missing_file_is_named(tmp_path):
    done = torchwise(tmp_path, "values", "gone.py")
    assert (done.returncode, done.out, "gone.py" in done.err, "Traceback" in done.err) == (2, "", True, False)
