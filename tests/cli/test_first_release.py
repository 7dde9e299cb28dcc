"""The commands, flags, settings, comments and JSON fields of release 2065a17. Users' scripts rest on them."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.commands import findings, rules_by_file, torchwise
from tests.support.editor import SERVER, Editor
from tests.support.samples import DROPPED, EMPTIES, EMPTIES_FIXED, notebook, write_files

NAMES = (Path(__file__).parent / "fixtures/names-of-first-release.txt").read_text().split()
BOTH = EMPTIES + DROPPED
RETAINS = """import torch
weight = torch.ones(2, requires_grad=True)
total = 0
for step in range(9):
    loss = weight.sum()
    loss.backward()
    total += loss
print(total)
"""
SETTINGS = """
select = ["tensors"]
extend-select = ["performance"]
ignore = ["api"]
exclude = ["legacy/", "*_pb2.py"]
unsafe-fixes = true
torch-version = "2.6"
per-file-ignores = { "tests/**" = ["discarded-result"] }
severity = { empty-cache-in-loop = "error", create-then-move = "off" }
"""


def test_commands_and_names(tmp_path):
    assert torchwise(tmp_path, "--version").out.startswith("torchwise ")
    assert set(NAMES) <= set(torchwise(tmp_path, "rule").out.split())
    assert torchwise(tmp_path, "rule", "discarded-result").out.startswith("# discarded-result")
    names = ",".join(["ALL", *NAMES])
    assert findings(tmp_path, "--select", names, "--extend-select", names, "--ignore", names) == []


@pytest.mark.parametrize(
    ("flags", "code", "printed"),
    [
        ("", 1, "warning[discarded-result]"),
        ("--output-format full --exit-zero --jobs 2 --no-cache", 0, "--> a.py:7:1"),
        ("--output-format concise --select performance a.py", 0, "a.py:4:5: hint[empty-cache-in-loop] "),
        ("--output-format github --ignore performance", 1, "::warning title=torchwise (discarded-result),file=a.py,"),
        ("--output-format sarif --isolated", 1, '"ruleId": "discarded-result"'),
        (f"--statistics --python {sys.executable}", 1, "1  warning  discarded-result"),
        ("--diff", 1, "-    torch.cuda.empty_cache()"),
        ("--diff --unsafe-fixes", 1, "-x.to('cuda')"),
        ("--config other.toml --force-exclude a.py --output-format json", 0, "[]"),
        ("--fix - --stdin-filename b.py", 0, EMPTIES_FIXED),
        ("--select no-such-rule", 2, ""),
    ],
)
def test_flags(tmp_path, flags, code, printed):
    write_files(tmp_path, {"a.py": BOTH, "other.toml": "exclude = ['a.py']"})
    done = torchwise(tmp_path, "check", *flags.split(), stdin=EMPTIES.encode())
    assert (done.returncode, printed in done.out) == (code, True), done.out + done.err


@pytest.mark.parametrize(
    ("flag", "after"),
    [
        ("--fix", EMPTIES_FIXED + DROPPED),
        ("--add-ignore", "x.to('cuda')  # torchwise: ignore[discarded-result]\n"),
    ],
)
def test_flags_that_write(tmp_path, flag, after):
    torchwise(write_files(tmp_path, {"a.py": BOTH}), "check", flag)
    assert after in (tmp_path / "a.py").read_text()


@pytest.mark.parametrize(("name", "header"), [("torchwise.toml", ""), ("pyproject.toml", "[tool.torchwise]")])
def test_settings(tmp_path, name, header):
    files = dict.fromkeys(["a.py", "tests/a.py", "legacy/a.py", "a_pb2.py"], BOTH) | {name: header + SETTINGS}
    found = [(each["filename"], each["severity"]) for each in findings(write_files(tmp_path, files))]
    assert found == [("a.py", "error"), ("a.py", "warning"), ("tests/a.py", "error")]
    assert findings(tmp_path, "--fix") == []


def test_comments(tmp_path):
    moves = {
        "named.py": "x.to('cuda')  # torchwise: ignore[discarded-result]",
        "bare.py": "x.to('cuda')  # torchwise: ignore",
        "first_line.py": "x.to(  # torchwise: ignore[discarded-result]\n'cuda')",
        "last_line.py": "x.to(\n'cuda')  # torchwise: ignore[discarded-result]",
        "file.py": "x.to('cuda')\n# torchwise: ignore-file[discarded-result, unused-suppression]",
        "unused.py": "pass  # torchwise: ignore[discarded-result]",
        "with_noqa.py": "x.to('cuda')  # noqa",
    }
    write_files(tmp_path, {name: DROPPED.replace("x.to('cuda')", move) for name, move in moves.items()})
    found = rules_by_file(tmp_path, "--select", "discarded-result,unused-suppression")
    assert found == [("unused.py", "unused-suppression"), ("with_noqa.py", "discarded-result")]


def test_json_fields(tmp_path):
    script, book = findings(write_files(tmp_path, {"a.py": RETAINS, "b.ipynb": notebook("", DROPPED)}))
    place, fix = {"cell", "location", "end_location"}, script["fixes"][0]
    assert set(script) == place | {"rule", "severity", "message", "filename", "related", "fixes"}
    assert set(script["related"][0]) == place | {"filename", "message"}
    assert (set(fix), set(fix["edits"][0])) == ({"title", "safety", "edits"}, place | {"content"})
    assert (script["cell"], book["cell"], book["end_location"]) == (None, 2, {"row": 3, "column": 13})
    counts = json.loads(torchwise(tmp_path, "check", "b.ipynb", "--statistics", "--output-format", "json").out)
    assert counts == [{"rule": "discarded-result", "severity": "warning", "count": 1}]


def test_the_servers_options_actions_and_command(tmp_path):
    options = {"interpreter": sys.executable, "select": ["tensors"], "extendSelect": ["performance"]}
    with Editor(tmp_path, options=options, command=[*SERVER, "--stdio"]) as editor:
        offered = editor.server["capabilities"]
        kinds = {"quickfix", "source.fixAll.torchwise", "notebook.source.fixAll.torchwise"}
        assert kinds <= set(offered["codeActionProvider"]["codeActionKinds"])
        assert "torchwise.runWorkspaceCheck" in offered["executeCommandProvider"]["commands"]
        uri = editor.open(tmp_path / "a.py", BOTH)
        assert {each["source"] for each in editor.codes(uri, ["empty-cache-in-loop", "discarded-result"])} == {
            "torchwise"
        }
        editor.notify("workspace/didChangeConfiguration", settings={"ignore": ["tensors"], "inlayHints": False})
        assert editor.codes(uri, ["empty-cache-in-loop"])
        assert editor.request("textDocument/inlayHint", textDocument={"uri": uri}, range=editor.whole(uri)) == []
