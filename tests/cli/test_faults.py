"""Failures inside a run, and the disk cache."""

import os
import signal
import subprocess

import psutil

from tests.support.commands import findings, patched, rules_by_file, torchwise
from tests.support.editor import source_environment
from tests.support.samples import DROPPED, EMPTIES, PAIR, write_files

MANY = {f"file{number:02}.py": DROPPED for number in range(30)}
NO_ANALYSIS = patched("import torchwise.engine.checker as it; it.run_rules = None")


def _on_file_07(action):
    return patched(
        "import os, signal, time, torchwise.project.workspace as it; check = it.Workspace.check\n"
        f"it.Workspace.check = lambda self, path: {action} if '07' in os.path.basename(path) else check(self, path)"
    )


def test_a_rule_that_raises_is_an_internal_failure_and_the_others_report(tmp_path):
    write_files(tmp_path, {"a.py": EMPTIES + DROPPED})
    fault = patched("import torchwise.rules.performance.empty_cache_in_loop as it; it.quote = None")
    done = torchwise(tmp_path, "check", command=fault, env={"TORCHWISE_STRICT": ""})
    assert (done.returncode, "empty-cache-in-loop failed" in done.err, "discarded-result" in done.out) == (
        2,
        True,
        True,
    )
    assert len(findings(tmp_path)) == 2, "the incomplete result was cached"


def test_a_batch_worker_that_dies_costs_one_file(tmp_path):
    dying = _on_file_07("os.kill(os.getpid(), signal.SIGKILL)")
    done = torchwise(write_files(tmp_path, MANY), "check", "--jobs", "2", "--output-format", "concise", command=dying)
    assert (done.returncode, len(done.out.splitlines())) == (2, 29)
    assert "file07.py died" in done.err


def test_ctrl_c_during_fix_leaves_no_process_and_no_changed_file(tmp_path):
    stalling = _on_file_07("(print('stalled', flush=True), time.sleep(600))")
    command = [*stalling, "check", "--fix", "--unsafe-fixes", "--jobs", "2"]
    with subprocess.Popen(
        command, cwd=write_files(tmp_path, MANY), stdout=subprocess.PIPE, env=source_environment()
    ) as run:
        assert run.stdout.readline() == b"stalled\n"
        workers = psutil.Process(run.pid).children()
        run.send_signal(signal.SIGINT)
    assert (run.returncode, len(workers), psutil.wait_procs(workers, timeout=60)[1]) == (130, 2, [])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == MANY


def test_the_cache_answers_until_content_dependencies_settings_or_version_change(tmp_path):
    def is_cached(*arguments, command=NO_ANALYSIS):
        return torchwise(tmp_path, "check", "use.py", *arguments, command=command).returncode != 2

    write_files(tmp_path, PAIR | {"other.py": "unrelated = 1"})
    assert rules_by_file(tmp_path) == [("use.py", "discarded-result")]
    write_files(tmp_path, {"other.py": "unrelated = 2"})
    assert is_cached()
    assert not is_cached("--no-cache")
    assert not is_cached("--ignore", "api")
    assert not is_cached(command=patched("import torchwise; torchwise.__version__ = '9'\n" + NO_ANALYSIS[2]))
    write_files(tmp_path, {"make.py": PAIR["make.py"].replace("ones(2)", "nn.ReLU()")})
    assert findings(tmp_path) == []


def test_a_corrupt_or_unwritable_cache_changes_nothing(tmp_path):
    project, cache = write_files(tmp_path / "project", PAIR), {"TORCHWISE_CACHE_DIR": str(tmp_path / "cache")}
    expected = findings(project, env=cache)
    (stored,) = (tmp_path / "cache").rglob("*.json")
    for damaged in (
        stored.read_bytes()[:-9],
        stored.read_bytes().replace(b"discarded-", b"different-"),
        os.urandom(99),
    ):
        stored.write_bytes(damaged)
        assert findings(project, env=cache) == expected
    assert findings(project, env={"TORCHWISE_CACHE_DIR": str(project / "use.py")}) == expected
