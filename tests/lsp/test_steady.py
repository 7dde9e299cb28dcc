"""Findings stay put while a line is typed, and follow the disk and the environment."""

from tests.support.commands import empty_environment, patched
from tests.support.editor import Editor
from tests.support.samples import DROPPED, PAIR, install_package, write_files

LOOP = """import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total = 0
for x in torch.ones(3, 2):
    x.to("cuda")
    loss = model(x).sum()
    # here
    loss.backward()
    optimizer.step()
    total += loss
print(total)
"""
PLACED = """import torch
class Trainer:
    def __init__(self):
        self.model = torch.nn.Linear(2, 2)
        self.place()
    def place(self):
        self.model.to("cuda")
    def run(self):
        return self.model(torch.ones(2, device="cuda"))
Trainer().run().sum().backward()
"""


def _shown(editor, uri):
    return [(each["code"], editor.text_in(uri, each["range"])) for each in editor.diagnostics(uri)]


def test_squiggles_stay_on_their_code_while_a_line_is_typed(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", LOOP)
    before = _shown(editor, uri)
    assert len(before) == 3
    editor.replace(uri, "# here", "")
    for offset, key in enumerate("if (rate := [1,\n 2]): pass", LOOP.index("# here")):
        editor.change(uri, offset, offset, key)
        assert _shown(editor, uri) == before, editor.texts[uri]


def test_an_attribute_is_judged_only_once_typing_pauses(tmp_path):
    for seconds, typed, last in ((600, "su", []), (0, "s", ["unknown-attribute"])):
        server = patched(f"import torchwise.lsp.session as it; it._TYPING_PAUSE_SECONDS = {seconds}")
        with Editor(command=[*server, "server"]) as editor:
            uri = editor.open(tmp_path / "a.py", "import torch\nx = torch.ones(2)\ny = x.")
            for offset, key in enumerate(typed, len(editor.texts[uri])):
                editor.change(uri, offset, offset, key)
                assert editor.diagnostics(uri) == []
            assert [each["code"] for each in editor.codes(uri, last)] == last


def test_no_alarm_flashes_while_the_line_that_prevents_it_is_retyped(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", PLACED)
    assert _shown(editor, uri) == []
    editor.replace(uri, 'self.model.to("cuda")', 'self.model.to("cuda"')
    assert _shown(editor, uri) == []
    editor.replace(uri, 'self.model.to("cuda"', "pass")
    assert editor.codes(uri, ["device-mismatch"])


def test_other_code_is_checked_hovered_and_fixed_while_a_line_stays_broken(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", f"def first():\n    pass\n{DROPPED}")
    editor.replace(uri, "pass", "y = = 1\n    z = 2")
    assert "Tensor" in editor.hover(uri, "print(|x)")
    fixed = editor.edited(editor.actions(uri, editor.diagnostics(uri)[0]["range"])[0])[uri]
    assert fixed == editor.texts[uri].replace("x.to", "x = x.to")
    editor.replace(uri, "x.to('cuda')", "")
    assert editor.codes(uri, []) == []


def test_a_git_diff_shows_each_finding_once(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", DROPPED)
    old = editor.open(uri.replace("file:", "git:") + "?%7B%22ref%22%3A%22HEAD%22%7D", DROPPED)
    assert (len(editor.diagnostics(uri)), editor.diagnostics(old)) == (1, [])
    assert editor.hover(old, "print(|x)")


#: Each fix-all runs until something interrupts it, as long as the file says so.
ENDLESS = """
from torchwise.flow.ir.inquiry import give_way
from torchwise.project import workspace
fix = workspace.fix_document
def endless(document, *given, **options):
    while "endless" in document.cells[0]:
        give_way()
    return fix(document, *given, **options)
workspace.fix_document = endless
"""


def test_a_code_action_gives_way_to_a_hover_a_cancellation_and_an_edit(tmp_path):
    with Editor(command=[*patched(ENDLESS), "server"]) as editor:
        uri = editor.open(tmp_path / "a.py", f"{DROPPED}# endless\n")
        context = {"diagnostics": [], "only": ["source.fixAll"]}
        params = {"textDocument": {"uri": uri}, "range": editor.whole(uri), "context": context}
        editor.send(id="first", method="textDocument/codeAction", params=params)
        assert editor.hover(uri, "print(|x)")
        editor.notify("$/cancelRequest", id="first")
        assert editor.wait_for(lambda message: message.get("id") == "first")["error"]["code"] == -32800
        editor.send(id="second", method="textDocument/codeAction", params=params)
        editor.replace(uri, "endless", "")
        assert editor.wait_for(lambda message: message.get("id") == "second")["error"]["code"] == -32801
        assert editor.actions(uri)


def test_imports_resolve_in_an_ignored_folder(tmp_path):
    write_files(tmp_path, {".gitignore": "runs/\n", **{f"runs/a/{name}": PAIR[name] for name in PAIR}})
    with Editor(tmp_path) as editor:
        assert editor.codes(editor.open(tmp_path / "runs/a/use.py"), ["discarded-result"])


def test_imports_resolve_past_the_limit_of_files(tmp_path):
    write_files(tmp_path, {f"a/{n}.py": "" for n in range(5)} | {f"z/{name}": PAIR[name] for name in PAIR})
    command = patched("from torchwise.project import files; files.MAX_PROJECT_FILES = 4")
    with Editor(tmp_path, command=[*command, "server"]) as editor:
        assert editor.codes(editor.open(tmp_path / "z/use.py"), ["discarded-result"])


def test_without_a_file_watcher_a_save_notices_changed_deleted_and_new_files(tmp_path):
    write_files(tmp_path, PAIR)
    with Editor(tmp_path) as editor:
        uri, maker = editor.open(tmp_path / "use.py"), tmp_path / "make.py"
        for text in (PAIR["make.py"].replace("ones(2)", "nn.ReLU()"), PAIR["make.py"], None, PAIR["make.py"]):
            maker.write_text(text) if text else maker.unlink()
            editor.notify("textDocument/didSave", textDocument={"uri": uri})
            editor.codes(uri, ["discarded-result"] if text == PAIR["make.py"] else [])


def test_an_upgrade_of_torch_is_noticed_unasked(tmp_path):
    python, site = empty_environment(tmp_path / "env")
    (site / "torch-1.8.0.dist-info").mkdir()
    with Editor(options={"interpreter": str(python)}) as editor:
        uri = editor.open(tmp_path / "a.py", "import torch\nprint(torch.symeig(torch.eye(2)))\n")
        assert editor.diagnostics(uri) == []
        (site / "torch-1.8.0.dist-info").rename(site / "torch-2.6.0.dist-info")
        assert editor.codes(uri, ["removed-api"])


def test_an_edit_of_an_editable_install_is_noticed_on_save(tmp_path):
    python, site = empty_environment(tmp_path / "env")
    (site / "parts.pth").write_text(str(tmp_path / "parts"))
    install_package(site, "other", "")
    loader = "import torch\ndef load() -> {}: ...\n"
    write_files(tmp_path, {"parts/kit/__init__.py": "import torch\nfrom kit.part import load\n", "work/a.py": ""})
    write_files(tmp_path, {"parts/kit/part.py": loader.format("torch.Tensor")})
    with Editor(tmp_path / "work", options={"interpreter": str(python)}) as editor:
        uri = editor.open(tmp_path / "work/a.py", "import torch, kit\nx = kit.load()\nx.to('cuda')\nprint(x)\n")
        assert editor.codes(uri, ["discarded-result"])
        (tmp_path / "parts/kit/part.py").write_text(loader.format("str"))
        editor.notify("textDocument/didSave", textDocument={"uri": uri})
        assert editor.codes(uri, []) == []
