"""A project with old findings fails only on new ones."""

import shutil
from pathlib import Path

import pytest

from tests.support.commands import findings, ruff_format, rules_by_file, torchwise
from tests.support.projects import REPOSITORY, path_of, row_of, workspace_of
from tests.support.samples import DROPPED, EMPTIES, notebook, write_files
from torchwise.engine.fingerprints import are_listed, fingerprint

#: Written once from `OLD_PROJECT`, and never again: every release must read it.
FORMAT_1 = Path(__file__).parent / "fixtures/baseline-format-1.txt"
BASELINE = ("--baseline", "known.txt")
UNTIDY = """import torch

def first(ready):
    x=torch.ones( 2 )
    if ready: print(x); x.to( device = u'cuda' , non_blocking = (True) )
    return x

class Second:
    def method(self):
        x = torch.ones(2)
        x.clamp(.5, 1.) ; print(x)
        x.clamp(min=0XFF,  # why
          max=1E+5)
        x \\
          .to('cu' "da:" f'{1+1}')
        return x
"""
OLD_PROJECT = {
    "src/untidy.py": UNTIDY,
    "twice.py": DROPPED + "x.to('cuda')\nprint(x)\n",
    "caf\u00e9 100%.ipynb": notebook("%matplotlib inline", DROPPED),
    "broken.py": "print 'Python 2'\n",
    "binary.py": b"\0",
}


def _update(folder, *arguments):
    done = torchwise(folder, "check", *BASELINE, "--update-baseline", *arguments)
    assert (done.returncode, done.out) == (0, ""), done.err
    return (folder / "known.txt").read_text(encoding="utf-8")


def test_format_1_is_read_and_written(tmp_path):
    shutil.copy(FORMAT_1, write_files(tmp_path, OLD_PROJECT) / "known.txt")
    done = torchwise(tmp_path, "check", *BASELINE, "--select", "discarded-result")
    assert (done.returncode, done.err) == (0, "Checked 5 files: no new findings. The baseline hides 9.\n")
    (tmp_path / "known.txt").unlink()
    assert _update(tmp_path, "--select", "discarded-result") == FORMAT_1.read_text(encoding="utf-8")


def test_it_holds_after_a_formatter_moved_functions_crlf_and_another_checkout(tmp_path):
    example = (REPOSITORY / "examples/train.py").read_text()
    one = write_files(tmp_path / "one", {"src/untidy.py": UNTIDY, "train.py": example, "b.ipynb": notebook(DROPPED)})
    before, listed = findings(one), _update(one)
    assert len(before) == listed.count("\n") - 1 > 8
    other = shutil.copytree(one, tmp_path / "somewhere/else")
    head, *definitions, tail = example.split("\n\n\n")
    write_files(other, {"train.py": "\n\n\n".join([head, *reversed(definitions), tail])})
    ruff_format(other, "line-length = 30", "indent-width = 2", "format.line-ending = 'cr-lf'")
    write_files(other, {"known.txt": "\ufeff" + listed.replace("\n", "\r\n")})
    assert b"x.to(\r\n" in (other / "src/untidy.py").read_bytes()
    assert len(findings(other)) == len(before)
    assert findings(other, *BASELINE) == findings(other / "src", "--baseline", "../known.txt") == []
    ruff_format(other, "line-length = 200", "format.skip-magic-trailing-comma = true")
    assert findings(other, *BASELINE) == []


def _function(name, *lines):
    return f"def {name}():\n    x = torch.ones(2)\n" + "".join(f"    {line}\n    print(x)\n" for line in lines)


MOVE = "x.to('cuda')"


@pytest.mark.parametrize(
    ("before", "after", "new_rows"),
    [
        (_function("f", MOVE), _function("f", MOVE, MOVE), [6]),
        (_function("f", MOVE), _function("f", "x.to('cuda:1')", MOVE), [4]),
        (_function("f", MOVE), _function("g", MOVE) + _function("f", MOVE), [4]),
        (_function("f", MOVE), _function("f", "pass") + _function("g", MOVE), [8]),
        (_function("f", MOVE), _function("renamed", MOVE), []),
        (_function("f", MOVE), _function("g", MOVE) + _function("h", MOVE), [8]),
        (DROPPED, _function("main", MOVE), []),
    ],
    ids=["copy", "alike", "copy-above", "mended-and-made-again", "renamed", "renamed-and-copied", "wrapped"],
)
def test_which_findings_are_new(before, after, new_rows):
    def marked(code):
        workspace, path = workspace_of({"a.py": f"import torch\n{code}"}, ["discarded-result"]), path_of("a.py")
        module, found = workspace.module(path), workspace.check(path)
        return module, found, [fingerprint(module, each) for each in found]

    module, found, marks = marked(after)
    hidden = are_listed(module, marks, marked(before)[2])
    assert [row_of(each) for each, is_hidden in zip(found, hidden, strict=True) if not is_hidden] == new_rows


def test_the_setting_applies_to_every_output_and_to_fixes(tmp_path):
    write_files(tmp_path, {"pyproject.toml": "tool.torchwise.baseline = 'ci/known'", "a.py": EMPTIES + DROPPED})
    assert "ci/known now lists 2 findings" in torchwise(tmp_path, "check", "--update-baseline").err
    for arguments in (["--fix", "--unsafe-fixes"], ["--add-ignore"], ["--statistics"], ["--output-format", "github"]):
        done = torchwise(tmp_path, "check", *arguments)
        assert (done.returncode, done.out) == (0, "")
    assert (tmp_path / "a.py").read_text() == EMPTIES + DROPPED
    assert findings(tmp_path, "-", "--stdin-filename", "a.py", stdin=DROPPED.encode()) == []
    assert len(findings(tmp_path, "--no-baseline")) == 2
    write_files(tmp_path, {"a.py": EMPTIES, "b.py": DROPPED})
    done = torchwise(tmp_path, "check", "--output-format", "concise")
    assert (done.returncode, done.out.partition(":")[0]) == (1, "b.py")
    assert "The baseline hides 1. `--update-baseline` drops 1 finding that the code no longer has." in done.err


def test_an_update_keeps_what_the_run_did_not_look_at(tmp_path):
    write_files(tmp_path, {"a.py": EMPTIES + DROPPED, "b\t.py": DROPPED, "gone.py": DROPPED})
    _update(tmp_path)
    write_files(tmp_path, {"a.py": EMPTIES, "new.py": DROPPED})
    (tmp_path / "gone.py").unlink()
    entries = [line.split("\t")[:2] for line in _update(tmp_path, "a.py", "--select", "tensors").splitlines()[1:]]
    assert entries == [["a.py", "empty-cache-in-loop"], ["b%09.py", "discarded-result"]]
    assert rules_by_file(tmp_path, *BASELINE) == [("new.py", "discarded-result")]


@pytest.mark.parametrize(
    ("content", "words", "can_update"),
    [
        (None, "no such baseline", True),
        (b"", "not a torchwise baseline", True),
        (FORMAT_1.read_bytes()[:-5], "Line 10 of the baseline is damaged", True),
        (b"# torchwise baseline, format 1\n<<<<<<< HEAD\n", "Line 2 of the baseline is damaged", True),
        (b"# torchwise baseline, format 2\nanything\n", "format 2, which is newer", False),
        (b"torch==2.6\n\xff", "not a torchwise baseline", False),
    ],
    ids=["missing", "empty", "truncated", "conflict", "newer", "foreign"],
)
def test_a_bad_baseline_is_a_clear_error_and_only_ours_is_overwritten(tmp_path, content, words, can_update):
    files = {"a.py": EMPTIES} | ({} if content is None else {"known.txt": content})
    done = torchwise(write_files(tmp_path, files), "check", *BASELINE, "--fix")
    assert (done.returncode, "known.txt: " in done.err, words in done.err) == (2, True, True), done.err
    assert (tmp_path / "a.py").read_text() == EMPTIES
    updated = torchwise(tmp_path, "check", *BASELINE, "--update-baseline")
    assert (updated.returncode, (tmp_path / "known.txt").read_bytes() != content) == (
        0 if can_update else 2,
        can_update,
    )


def test_an_update_needs_a_file(tmp_path):
    done = torchwise(write_files(tmp_path, {"a.py": DROPPED}), "check", "--update-baseline")
    assert (done.returncode, "needs --baseline FILE" in done.err) == (2, True)
