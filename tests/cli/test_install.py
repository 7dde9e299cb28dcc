"""Installs the product as users do: outside the checkout, and with no torch."""

import shutil
import subprocess
import sys

import pytest

from tests.support.commands import empty_environment, rules_by_file
from tests.support.editor import Editor, source_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, notebook, write_files

NO_SOURCE = {"PYTHONPATH": ""}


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
def test_it_checks_and_serves_after_an_install(tmp_path, clone, source):
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", clone], check=True, capture_output=True)
        (requirement,) = clone.glob("dist/*.whl")
    python, site = empty_environment(tmp_path / "environment")
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", requirement], check=True
    )
    assert not (site / "torch").exists()
    command, project = [python.with_name("torchwise")], write_files(tmp_path / "project", {"a.py": DROPPED})
    assert rules_by_file(project, command=command, env=NO_SOURCE) == [("a.py", "discarded-result")]
    with Editor(project, command=[*command, "server"], env=source_environment() | NO_SOURCE) as editor:
        assert len(editor.diagnostics(editor.open(project / "a.py"))) == 1


def test_the_pre_commit_hook(tmp_path, clone):
    config = f"repos: [{{repo: '{clone}', rev: copy, hooks: [{{id: torchwise}}]}}]"
    project = write_files(
        tmp_path / "project", {".pre-commit-config.yaml": config, "a.py": DROPPED, "b.ipynb": notebook(DROPPED)}
    )
    _git(project, "init")
    _git(project, "add", ".")
    environment = source_environment() | NO_SOURCE | {"PRE_COMMIT_HOME": str(tmp_path / "hooks")}
    done = subprocess.run(
        [sys.executable, "-m", "pre_commit", "run"], cwd=project, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("warning[discarded-result]")) == (1, 2), done.stdout
