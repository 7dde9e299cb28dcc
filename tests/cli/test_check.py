"""The command line's contract."""

import json
import os
import pty
import subprocess

import pytest

from tests.support.commands import empty_environment, findings, on_terminal, patched, rules_by_file, torchwise
from tests.support.editor import source_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, EMPTIES, PAIR, install_package, notebook, write_files
from torchwise.engine.catalogue import catalogue


def test_json(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED.replace("x.to", "'🔥'; x.to"), "b.ipynb": notebook("", DROPPED)})
    script, book = findings(tmp_path)
    start = {"row": 3, "column": 6}
    assert list(script) == [
        "rule",
        "severity",
        "message",
        "filename",
        "cell",
        "location",
        "end_location",
        "related",
        "fixes",
    ]
    assert (script["filename"], script["cell"], script["location"]) == ("a.py", None, start)
    assert script["end_location"] == {"row": 3, "column": 18}
    edit = {"cell": None, "location": start, "end_location": start, "content": "x = "}
    assert script["fixes"] == [{"title": "Assign the result to `x`", "safety": "unsafe", "edits": [edit]}]
    assert (book["cell"], book["location"]["row"]) == (2, 3)


@pytest.mark.parametrize(
    ("text", "arguments", "code", "words"),
    [
        (EMPTIES, [], 0, "1 hint"),
        (DROPPED, [], 1, "1 warning"),
        (DROPPED, ["--exit-zero"], 0, "1 warning"),
        (DROPPED, ["--fail-on", "error"], 0, "1 warning"),
        ("def broken(:\n", ["--fail-on", "error"], 1, "1 error"),
        (EMPTIES, ["--fail-on", "hint"], 1, "1 hint"),
        (DROPPED, ["--select", "discarded-reslut"], 2, "Did you mean `discarded-result`?"),
        (DROPPED, ["missing.py"], 2, "missing.py: no such file"),
        (DROPPED, ["--python", "nowhere"], 2, "Cannot use the interpreter nowhere"),
        (DROPPED, ["--config", "nowhere.toml"], 2, "nowhere.toml: No such file"),
        (DROPPED, ["--jobs", "0"], 2, "at least 1"),
        ("def broken(:\n", ["--select", "tensors"], 1, "1 error"),
    ],
)
def test_exit_codes(tmp_path, text, arguments, code, words):
    done = torchwise(write_files(tmp_path, {"a.py": text}), "check", *arguments)
    assert (done.returncode, words in done.err) == (code, True), done.err


def test_frames_are_coloured_only_on_request_and_hold_no_control_characters(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED.replace("x.to('cuda')", "'漢\x1b[2J'; x.to('cuda')")})
    plain = torchwise(tmp_path, "check").out
    assert "3 | '漢\ufffd[2J'; x.to('cuda')\n  |           ^^^^^^^^^^^^\n" in plain
    assert "\x1b" not in plain
    assert (
        "\x1b[1;33mwarning[discarded-result]"
        in torchwise(tmp_path, "check", env={"FORCE_COLOR": "1", "TERM": "xterm"}).out
    )
    assert torchwise(tmp_path, "check", "--output-format", "concise").out.startswith(
        "a.py:3:10: warning[discarded-result] "
    )


def test_a_terminal_gets_many_hints_as_counts_after_what_matters(tmp_path):
    write_files(tmp_path, {f"{number}.py": EMPTIES for number in range(11)} | {"z.py": DROPPED})
    frame = "hint[empty-cache-in-loop]"
    shown = on_terminal(tmp_path, "check")
    assert shown.startswith("warning[discarded-result]") and "3 | x.to('cuda')" in shown and frame not in shown
    assert "11 hints. `--show-hints` lists them" in shown and "    11  empty-cache-in-loop  " in shown
    assert on_terminal(tmp_path, "check", "1.py", "z.py").count(frame) == 1
    for flag in ("--show-hints", "--fail-on=hint", "--select=empty-cache-in-loop", "--output-format=concise"):
        assert on_terminal(tmp_path, "check", flag).count(frame) == 11
    assert torchwise(tmp_path, "check", env={"FORCE_COLOR": "1"}).out.count(frame) == 11


def test_statistics(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED, "b.py": DROPPED + EMPTIES})
    rows = [line.split() for line in torchwise(tmp_path, "check", "--statistics").out.splitlines()]
    assert rows == [["2", "warning", "discarded-result"], ["1", "hint", "empty-cache-in-loop"]]


def test_a_progress_bar_shows_on_a_terminal(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED, "b.py": DROPPED})
    ours, theirs = pty.openpty()
    command = [*patched("import torchwise.cli.terminal as it; it._QUIET_SECONDS = -1"), "check"]
    subprocess.run(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=theirs, env=source_environment() | {"TERM": "xterm"}
    )
    assert b"Checking" in os.read(ours, 10_000)


def test_stdin_stands_for_a_file_of_the_project(tmp_path):
    write_files(tmp_path, {**PAIR, "use.py": ""})
    found = rules_by_file(tmp_path, "-", "--stdin-filename", "use.py", stdin=PAIR["use.py"].encode())
    assert found == [("use.py", "discarded-result")]


def test_findings_do_not_depend_on_which_files_are_named_or_on_jobs(tmp_path):
    write_files(tmp_path, PAIR | {f"use{number}.py": PAIR["use.py"] for number in range(30)})
    together = findings(tmp_path, "--no-cache", "--jobs", "2")
    assert len(together) == 31
    assert together == findings(tmp_path, "--no-cache", "--jobs", "1")
    assert together[:1] == findings(tmp_path, "--no-cache", "use.py")


def test_a_finding_that_exists_only_because_jedi_read_an_installed_package(tmp_path):
    python, site = empty_environment(tmp_path / "environment")
    source = """
import torch
open("imported", "w")
class Encoding:
    def to(self, device): ...
class Backbone(torch.nn.Module): ...
def load(path) -> torch.Tensor: ...
def tokenize(text) -> Encoding: ...
def build() -> Backbone: ...
"""
    install_package(site, "pictures", source)
    calls = "".join(
        f"{name} = pictures.{name}()\n{name}.to('cuda')\nprint({name})\n" for name in ("load", "tokenize", "build")
    )
    head = "class Net(pictures.Backbone):\n    def __init__(self):\n        super().__init__()\n"
    head += "        self.all = [torch.nn.Linear(1, 1) for _ in range(2)]\n"
    project = write_files(tmp_path / "project", {"a.py": f"import pictures, torch\n{calls}{head}"})
    assert findings(project) == []
    found = [(each["rule"], each["location"]["row"]) for each in findings(project, "--python", python)]
    assert found == [("discarded-result", 3), ("unregistered-submodule", 14)]
    assert not list(tmp_path.rglob("imported"))


def test_the_users_code_is_never_run(tmp_path):
    trap = "open('ran', 'w')\n"
    write_files(tmp_path, {**PAIR, "make.py": trap + PAIR["make.py"], "conftest.py": trap, "sitecustomize.py": trap})
    assert rules_by_file(tmp_path) == [("use.py", "discarded-result")]
    assert not (tmp_path / "ran").exists()


def test_values_takes_a_file_a_format_and_an_interpreter(tmp_path):
    write_files(tmp_path, {"a.py": DROPPED})
    assert "x = torch.ones(2)" in torchwise(tmp_path, "values", "a.py").out
    (value,) = json.loads(torchwise(tmp_path, "values", "a.py", "--output-format", "json").out)
    assert (value["name"], value["kind"]) == ("x", "tensor")
    for arguments, words in ((["missing.py"], "missing.py: "), (["a.py", "--python", "nowhere"], "Cannot use")):
        done = torchwise(tmp_path, "values", *arguments)
        assert (done.returncode, words in done.err) == (2, True), done.err


def test_rule_lists_the_catalogue_and_shows_a_page(tmp_path):
    listed = {line.split()[0] for line in torchwise(tmp_path, "rule").out.splitlines() if line.startswith(" ")}
    assert listed == set(catalogue())
    assert "## When to ignore" in torchwise(tmp_path, "rule", "discarded-result").out
    assert "Did you mean `missing-eval`?" in torchwise(tmp_path, "rule", "missing-evil").err


def test_the_example_has_pitfalls_and_its_twin_has_none():
    found = json.loads(torchwise(REPOSITORY, "check", "examples", "--output-format", "json").out)
    assert {each["filename"] for each in found} == {os.path.join("examples", "train.py")}
    assert {"discarded-result", "graph-retention", "missing-no-grad"} <= {each["rule"] for each in found}
