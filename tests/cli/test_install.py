"""Installs the product as users do: outside the checkout, and with no torch."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.support.commands import empty_environment, rules_by_file, torchwise
from tests.support.editor import Editor, source_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, notebook, write_files

NO_SOURCE = {"PYTHONPATH": ""}
PLACEHOLDER = "URL_OF_TORCHWISE"


def _documented(start):
    """The block of YAML in the manual that starts like this."""
    return re.search(rf"(?s)```yaml\n({start}.*?)```", (REPOSITORY / "docs/usage.md").read_text(encoding="utf-8"))[1]


def _git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.fixture
def clone(tmp_path):
    """A repository that holds the working tree's package."""
    folder = tmp_path / "clone"
    shutil.copytree(
        REPOSITORY / "server", folder / "server", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
    )
    for name in ("pyproject.toml", "README.md", ".pre-commit-hooks.yaml"):
        shutil.copy(REPOSITORY / name, folder)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"], ["tag", "copy"]):
        _git(folder, *arguments)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_finds_the_examples_faults_and_serves_after_an_install(tmp_path, clone, source):
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", clone], check=True, capture_output=True)
        (requirement,) = clone.glob("dist/*.whl")
    python, site = empty_environment(tmp_path / "environment")
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement], check=True
    )
    assert not (site / "torch").exists()
    command, project = [python.with_name("torchwise")], shutil.copytree(REPOSITORY / "examples", tmp_path / "project")
    found = rules_by_file(project, command=command, env=NO_SOURCE)
    assert ("train.py", "discarded-result") in found
    assert found == rules_by_file(project, "--python", python)
    with Editor(project, command=[*command, "server"], env=source_environment() | NO_SOURCE) as editor:
        assert editor.codes(editor.open(project / "train.py"), [rule for _, rule in found])


def test_the_pre_commit_hook(tmp_path, clone):
    config = _documented("repos:").replace(PLACEHOLDER, str(clone)).replace("COMMIT", "copy")
    files = {".pre-commit-config.yaml": config, "torchwise.toml": 'baseline = "known"\nexclude = ["legacy.py"]'}
    project = write_files(tmp_path / "project", files | {"old.py": DROPPED, "legacy.py": DROPPED})
    torchwise(project, "check", "--update-baseline")
    write_files(project, {"a.py": DROPPED, "b.ipynb": notebook(DROPPED)})
    _git(project, "init")
    _git(project, "add", ".")
    environment = source_environment() | NO_SOURCE | {"PRE_COMMIT_HOME": str(tmp_path / "hooks")}
    done = subprocess.run(
        [sys.executable, "-m", "pre_commit", "run"], cwd=project, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("warning[discarded-result]")) == (1, 2), done.stdout


def test_the_documented_workflow_annotates_new_findings_and_fails(tmp_path):
    (job,) = yaml.safe_load(_documented("name:"))["jobs"].values()
    install, check = (shlex.split(step["run"]) for step in job["steps"] if "run" in step)
    assert (install, check[0]) == (["pip", "install", f"git+{PLACEHOLDER}@COMMIT"], "torchwise")
    write_files(tmp_path, {"torchwise.toml": 'baseline = "known"', "old.py": DROPPED})
    torchwise(tmp_path, "check", "--update-baseline")
    assert torchwise(tmp_path, *check[1:]).returncode == 0
    done = torchwise(write_files(tmp_path, {"new.py": DROPPED}), *check[1:])
    assert (done.returncode, re.findall(r"(?m)^::warning .*file=([^,]+)", done.out)) == (1, ["new.py"])
