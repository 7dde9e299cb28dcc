"""Hovers and inlay hints."""

import pytest

from tests.support.editor import Editor
from tests.support.projects import path_of, workspace_of
from tests.support.samples import PAIR, write_files
from torchwise.engine.explanations import hover_at, inlay_hints
from torchwise.explain.markdown import code
from torchwise.spec.tables.operations import TENSOR_METHODS, Result
from torchwise.text.document import Span

PROGRAM = """\
import os, pathlib
import torch
from torch import nn

os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Linear(3, 1)
model.to(device)
optimizer = torch.optim.SGD(model.parameters())
x = torch.ones(2, 3)
x.to(device)
for step in range(3):
    model.train()
    moved = x.to(device)
    loss = model(moved).sum()
    optimizer.zero_grad()
    loss.backward()
    number = loss.item()
    kept = loss.detach().cpu().numpy()
print(x.data, x.clone(), x.view(6), x.reshape(6), x.expand(4, 2, 3), x.cuda(), x.add_(1), x.nonzero(), x.sum().item())
model.eval()
with torch.no_grad(), torch.inference_mode(), torch.cuda.device(0) as gpu:
    nn.DataParallel(model).cpu()
torch.cuda.empty_cache()

def helper(thing, other):
    thing.to(device)
    pathlib.Path().to(1)
    {}.to(2)
    return other  # torchwise: ignore[missing-eval]
"""


@pytest.mark.parametrize(
    ("where", "phrases"),
    [
        ("x.t|o(device)\nfor", ["Tensor", "returns a copy", "`x = x.to(device)`", "`x` is on the CPU"]),
        ("model.t|o(", ["Module", "in place", "no assignment"]),
        ("thing.t|o(", ["cannot tell", "A **Tensor** returns a copy", "A **Module** moves in place"]),
        ("x.c|uda()", ["Tensor", "returns a copy"]),
        ("detach().c|pu()", ["Tensor", "waits for the GPU"]),
        ("(model).c|pu()", ["Module", "in place"]),
        ("loss.i|tem()", ["Python number", "waits for the GPU", "cuts the graph", "`loss` is on `device`"]),
        ("loss.d|etach()", ["same storage", "does not wait", "carries an autograd graph"]),
        ("x.d|ata", ["does not notice"]),
        (".n|umpy()", ["must be on the CPU"]),
        ("x.c|lone", ["new memory"]),
        ("x.v|iew", ["same storage"]),
        ("x.r|eshape", ["copy otherwise"]),
        ("x.e|xpand", ["share their memory"]),
        ("loss.b|ackward", ["gradients of `loss`"]),
        ("model.e|val", ["Autograd stays on"]),
        ("model.t|rain", ["switches dropout on"]),
        ("optimizer.z|ero_grad", ["`optimizer` owns"]),
        ("x.a|dd_", ["changes `x` in place"]),
        ("x.n|onzero", ["new tensor"]),
        ("n|o_grad", ["stops autograd"]),
        ("i|nference_mode", ["stricter"]),
        ("e|mpty_cache", ["changes no result"]),
        ("D|ataParallel", ["`.module`"]),
        ("cuda.d|evice(0)", ["`gpu` is None here"]),
        ("CUDA_L|AUNCH", ["environment variable"]),
        ("l|oss.item", ["**Tensor** with no dimensions", "may be a GPU", "carries an autograd graph", "#L15"]),
        ("m|oved = ", ["shape (2, 3)", "is on `device`", "carries no graph", "[line 14]"]),
        ("m|odel(moved)", ["**Module** `Linear`", "training mode ([line 13]", "[line 8]"]),
        ("DataParallel(m|odel)", ["evaluation mode ([line 21]"]),
        ("n|umber", ["Python number", "[line 18]"]),
        ("ignore[m|issing-eval]", ["# missing-eval", "## Why it matters"]),
    ],
)
def test_hover(editor, tmp_path, where, phrases):
    shown = editor.hover(editor.open(tmp_path / "a.py", PROGRAM), where)
    assert [phrase for phrase in phrases if phrase not in shown] == [], shown


@pytest.mark.parametrize("where", ["Path().t|o", "{}.t|o", "return o|ther", "for s|tep", "p|rint"])
def test_nothing_where_nothing_is_known(editor, tmp_path, where):
    assert editor.hover(editor.open(tmp_path / "a.py", PROGRAM), where) is None


def test_nothing_on_an_unknown_receiver_in_code_without_torch(editor, tmp_path):
    assert editor.hover(editor.open(tmp_path / "a.py", "def f(length):\n    length.to('km')\n"), "length.t|o") is None


def test_links_lead_to_other_files(editor, tmp_path):
    uri = editor.open(write_files(tmp_path, PAIR) / "use.py")
    assert f"[`make.py`, line 4](<{(tmp_path / 'make.py').as_uri()}#L4>)" in editor.hover(uri, "print(|x)")


def test_the_users_text_stays_text():
    assert code("a['`](http://x)\n\n# b']") == "`` a['`](http://x) # b'] ``"


def test_every_tensor_method_in_the_table_has_a_hover():
    names = [name for name, row in TENSOR_METHODS.items() if row.result is not Result.UNKNOWN]
    text = "import torch\nx = torch.ones(1)\n" + "".join(f"def f{name}(): x.{name}()\n" for name in names)
    workspace, path = workspace_of({"a.py": text}), path_of("a.py")
    offsets = {name: text.index(f" x.{name}()") + 3 for name in names}
    hovers = {
        name: hover_at(workspace.checker(path), workspace.module(path), Span(0, at, at)) for name, at in offsets.items()
    }
    assert [name for name, hover in hovers.items() if not hover] == []
    assert len(names) > 500


def test_inlay_hints_are_sparse_and_can_be_turned_off(tmp_path):
    with Editor(tmp_path) as editor:
        uri = editor.open(tmp_path / "a.py", PROGRAM)

        def hints():
            found = editor.request("textDocument/inlayHint", textDocument={"uri": uri}, range=editor.whole(uri))
            return [(each["position"]["line"] + 1, each["label"]) for each in found]

        assert hints() == [(14, "CPU → GPU"), (18, "waits for GPU"), (19, "GPU → CPU"), (20, "CPU → GPU")]
        editor.notify("workspace/didChangeConfiguration", settings={"inlayHints": False})
        assert hints() == []


MODEL = """\
import torch
from torch import nn
from torch.utils.data import DataLoader
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 32, 3)
    def forward(self, images):
        maps = self.conv(images)
        maps = maps.relu()
        return maps
head = nn.Sequential(nn.Linear(20, 4), nn.ReLU())
print(head)
head.to("cuda")
for rows in DataLoader(torch.rand(100, 20), batch_size=32):
    print(rows.sum().item(), rows.to(torch.float16))
"""


@pytest.mark.parametrize(
    ("where", "said", "unsaid"),
    [
        ("m|aps = self", ["(batch, 32, H - 2, W - 2)"], []),
        ("print(h|ead", ["on the CPU", "84 parameters", "Linear(20, 4)", "gives (…, 4)"], ["cuda", "GPU"]),
        ("print(r|ows", ["(batch, 20), float32", "is 32, or less"], ["(32, 20)"]),
        (".i|tem", ["Python number"], ["waits"]),
        ("rows.t|o(", ["The result is float16", "65504"], []),
    ],
)
def test_hovers_on_traced_values(where, said, unsaid):
    workspace, path = workspace_of({"a.py": MODEL}), path_of("a.py")
    at = MODEL.index(where.replace("|", "")) + where.index("|")
    shown = "".join(
        each
        for each in hover_at(workspace.checker(path), workspace.module(path), Span(0, at, at)).parts
        if isinstance(each, str)
    )
    assert [each for each in said if each not in shown] == [each for each in unsaid if each in shown] == [], shown


def test_hints_show_the_shapes_that_change():
    workspace, path = workspace_of({"a.py": MODEL}), path_of("a.py")
    found = inlay_hints(workspace.checker(path), workspace.module(path), Span(0, 0, len(MODEL)))
    assert sorted(each.label for each in found) == ["(batch, 20)", "(batch, 32, H - 2, W - 2)"]
