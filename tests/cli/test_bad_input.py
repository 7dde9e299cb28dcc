"""Bad and extreme input, under a memory cap. The other files are still checked."""

import os
import resource

import pytest

from tests.support.commands import findings
from tests.support.samples import DROPPED, notebook, write_files

MEMORY_CAP = 2 * 1024**3


def _capped(folder):
    write_files(folder, {"good.py": DROPPED})
    found = findings(
        folder, "--jobs", "1", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP,) * 2)
    )
    assert [each["rule"] for each in found if each["filename"] == "good.py"] == ["discarded-result"]
    return [each for each in found if each["filename"] != "good.py"]


def _nested(header, depth, body):
    return "".join(f"{' ' * level}{header}\n" for level in range(depth)) + "".join(
        f"{' ' * depth}{line}\n" for line in body
    )


def _ladder(rungs):
    return "if a: x = torch.ones(1)\n" + "elif a: x = x + 1\n" * rungs


def _call_tree(depth):
    calls = (f"def f{n}(x):\n    return f{n + 1}(x) + f{n + 1}(x) + f{n + 1}(x)\n" for n in range(depth))
    return "".join(calls) + f"def f{depth}(x):\n    return x.to('cuda').sum().item()\nx = f0(torch.ones(1))\n"


REFUSED = {
    "brackets.py": ("x = " + "(" * 5000 + ")" * 5000, "input-too-large", "Brackets"),
    "sum.py": ("x = 1" + " + 1" * 50_000, "input-too-large", "chains"),
    "chain.py": ("x = a" + ".b()" * 50_000, "input-too-large", "chains"),
    "unary.py": ("x = " + "-" * 50_000 + "1", "input-too-large", "chains"),
    "lambdas.py": ("x = " + "lambda a, b: " * 5000 + "1", "input-too-large", "chains"),
    "field.py": ("x = f'{1" + "+1" * 9000 + "}'", "input-too-large", "chains"),
    "ladder.py": (_ladder(20_000), "input-too-large", "elif"),
    "blocks.py": (_nested("if a:", 500, ["pass"]), "input-too-large", "Blocks"),
    "huge.py": ("x = 1\n" * 1_000_000, "input-too-large", "characters"),
    "binary.py": (bytes(range(256)), "unreadable-file", "binary"),
    "utf16.py": (DROPPED.encode("utf-16"), "unreadable-file", "UTF-16"),
    "latin.py": (b"x = 1\ny = 2\nz = '\xe9'", "unreadable-file", "encoding"),
    "cookie.py": ("# coding: klingon\n", "unreadable-file", "encoding"),
    "cut.ipynb": (notebook(DROPPED)[:50], "unreadable-file", "not valid JSON"),
    "deep.ipynb": ("[" * 200_000, "unreadable-file", "not valid JSON"),
    "SHOUTED.IPYNB": ('{"cells": 1}', "unreadable-file", "nbformat 4"),
    "old.ipynb": ('{"worksheets": []}', "unreadable-file", "nbformat 4"),
    "cell.ipynb": ('{"cells": [{"cell_type": "code", "source": [1]}]}', "unreadable-file", "not text"),
    "python2.py": ("print 'a'\n", "syntax-error", "print"),
    "indent.py": ("x = 1\n  y = 2\n", "syntax-error", "indent"),
}


def test_each_bad_file_gets_a_finding_that_names_the_cause(tmp_path):
    write_files(tmp_path, {name: content for name, (content, _, _) in REFUSED.items()})
    (tmp_path / "loop.py").symlink_to("loop.py")
    (tmp_path / "dangling.py").symlink_to("nowhere")
    (tmp_path / "folder-loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe.py")
    with open(tmp_path / "sparse.ipynb", "wb") as sparse:
        sparse.truncate(3 * 1024**3)
    expected = {name: (rule, words) for name, (_, rule, words) in REFUSED.items()} | {
        "loop.py": ("unreadable-file", "symbolic links"),
        "dangling.py": ("unreadable-file", "No such file"),
        "pipe.py": ("unreadable-file", "not a regular file"),
        "sparse.ipynb": ("input-too-large", "bytes"),
    }
    found = _capped(tmp_path)
    assert {each["filename"]: each["rule"] for each in found} == {name: rule for name, (rule, _) in expected.items()}
    for each in found:
        assert expected[each["filename"]][1] in each["message"]


def test_a_file_without_read_permission(tmp_path, monkeypatch):
    from torchwise.project import disk
    from torchwise.text.document import InputError

    def refuse(_):  # as root, no mode would refuse us
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(disk.Path, "read_bytes", refuse)
    with pytest.raises(InputError, match="Permission denied"):
        disk.read_bytes(str(write_files(tmp_path, {"a.py": ""}) / "a.py"))


EXTREME = {
    "chain": {"a.py": "x = torch.ones(1)" + ".float()" * 450 + "\n"},
    "sum": {"a.py": "x = torch.ones(1)\nx = x" + " + x" * 900 + "\n"},
    "brackets": {"a.py": "x = " + "torch.relu(" * 60 + "torch.ones(1)" + ")" * 60 + "\n"},
    "ladder": {"a.py": _ladder(900)},
    "assignments": {"a.py": "x = torch.ones(1)\n" + "x = x.float() + x\n" * 3000},
    "loops": {
        "a.py": "x = torch.ones(1)\n" + _nested("for i in a:", 19, ["x = x + net(x)", "x.backward()", "opt.step()"])
    },
    "doubled lists": {"a.py": "x = [torch.ones(1)]\n" + "x = x + x\n" * 60 + "x[0].float()\nprint(x)\n"},
    "call tree": {"a.py": _call_tree(40)},
    "import cycle": {
        "a.py": "from b import *\nfrom b import x, B\nclass A(B): ...\nA()(x).item()\n",
        "b.py": "from a import *\nfrom a import x, A\nclass B(A): ...\n",
    },
    "large outputs": {"a.py": "", "b.ipynb": notebook("x = 1").replace("1.10", "A" * 50_000_000)},
    "newer syntax": {"a.py": "type T[U] = list[U]\nprint(f'{a['b']}', t'{a}')\n"},
}


@pytest.mark.parametrize("files", EXTREME.values(), ids=EXTREME)
def test_extreme_input_below_the_limits_is_checked(tmp_path, files):
    tail = "x.to('cuda')\nlast = torch.ones(1)\nlast.to('cuda')\nprint(x, last)\n"
    found = _capped(write_files(tmp_path, files | {"a.py": f"import torch\n{files['a.py']}{tail}"}))
    assert any("`last" in each["message"] for each in found)
    assert not {each["rule"] for each in found} & {"input-too-large", "syntax-error", "unreadable-file"}


@pytest.mark.parametrize("tail", ["\r\n" * 200, "# note\r\n" * 200], ids=["blank lines", "comments"])
def test_a_long_tail_without_code_in_a_windows_file(tmp_path, tail):
    (tmp_path / "a.py").write_bytes(f"import torch\r\nx = torch.ones(1)\r\nx.to('cuda')\r\nprint(x)\r\n{tail}".encode())
    assert [each["rule"] for each in _capped(tmp_path)] == ["discarded-result"]
