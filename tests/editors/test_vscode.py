"""The packaged extension in real VS Code, on a Python with no packages."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.editors.vscode import Installation, wait_until
from tests.support.commands import empty_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, EMPTIES, EMPTIES_FIXED, notebook, write_files

# They share one build of the extension, so they run in one process.
pytestmark = pytest.mark.xdist_group("vscode")


@pytest.fixture(scope="module")
def vscode(need, tmp_path_factory):
    launcher, chromium, npm, home = (
        need("code-server"),
        need("chromium"),
        need("npm"),
        tmp_path_factory.mktemp("vscode"),
    )
    if not (REPOSITORY / "node_modules").exists():
        subprocess.run([npm, "ci"], cwd=REPOSITORY, check=True)
    subprocess.run([sys.executable, REPOSITORY / "scripts/package_extension.py", "--out", home], check=True)
    return Installation(launcher, chromium, next(home.glob("*.vsix")), home)


@pytest.fixture
def bare_path(tmp_path):
    return str(empty_environment(tmp_path / "bare")[0].parent)


def test_squiggles_hovers_hints_and_both_signature_fixes(vscode, bare_path, tmp_path):
    project = write_files(
        tmp_path / "project", {"types.py": "raise SystemExit('a project file shadowed the standard library')"}
    )
    script = project / "train.py"
    shutil.copy(REPOSITORY / "examples/train.py", script)
    with vscode.window(project, bare_path) as window:
        window.open("train.py")
        window.see(".squiggly-warning")
        window.click("|features = self.stem")
        window.page.keyboard.press("PageDown")
        window.see(".view-line", "waits for GPU")
        assert "discarded-result" in window.hover("images.|to(device)", "returns a copy")
        window.screenshot("tensor-hover")
        assert "may be a GPU" in window.hover("|loss.backward", "carries an autograd graph")
        window.screenshot("value-hover")
        window.quick_fix("images.|to(device)", "Assign the result to")
        window.quick_fix("predictions = |model", "no_grad")
        window.save_until(script, lambda text: "no_grad" in text)
        window.page.keyboard.press("Control+End")
        assert "no assignment is needed" in window.hover("model.|to(device)", "Module")
    saved = script.read_text()
    assert "        images = images.to(device)\n" in saved
    assert "    for images, labels in loader:\n        with torch.no_grad():\n            predictions" in saved


def test_notebook_fix_on_save_commands_and_settings_in_a_workspace_of_two_roots(vscode, bare_path, tmp_path):
    cells = ("%matplotlib inline\nimport torch\nbatch = torch.ones(2)", "batch.to('cuda')\nprint(batch)")
    files = {"one/book.ipynb": notebook(*cells), "two/loop.py": EMPTIES, "two/closed.py": DROPPED}
    files["both.code-workspace"] = json.dumps({"folders": [{"path": "one"}, {"path": "two"}]})
    project = write_files(tmp_path / "project", files)
    on_save = {"editor.codeActionsOnSave": {"source.fixAll.torchwise": "explicit"}}
    with vscode.window(project / "both.code-workspace", bare_path, on_save) as window:
        # Until its extensions have loaded, VS Code opens a notebook as JSON.
        window.open("loop.py")
        window.see(".squiggly-hint")
        window.open("book.ipynb")
        window.see(".notebookOverlay .squiggly-warning")
        window.hover("batch.|to(", "returns a copy")
        window.screenshot("notebook")
        window.quick_fix("batch.|to(", "Assign the result to")
        window.save_until(project / "one/book.ipynb", lambda text: "batch = batch.to('cuda')" in text)
        window.open("loop.py")
        window.see(".squiggly-hint")
        window.save_until(project / "two/loop.py", lambda text: text == EMPTIES_FIXED)
        window.command("torchwise: Restart Server")
        window.command("torchwise: Check Workspace")
        window.see(".notification-list-item-message", "2 findings in 3 files")
        window.open("closed.py")
        window.see(".squiggly-warning")
        (project / "two/torchwise.toml").write_text('severity.discarded-result = "error"')
        window.see(".squiggly-error")
        window.command("torchwise: Show Log")
        window.see(".view-line", "Running on")
        (project / "both.code-workspace").write_text(
            json.dumps(json.loads(files["both.code-workspace"]) | {"settings": {"torchwise.ignore": ["tensors"]}})
        )
        wait_until(lambda: window.page.locator(".squiggly-error").count() == 0)


def test_problems_outlast_a_preview_follow_the_disk_and_ignore_a_git_diff(vscode, bare_path, tmp_path):
    project = write_files(tmp_path / "project", {"first.py": "x = 1\n" + DROPPED, "second.py": DROPPED})
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run([*git, *arguments], cwd=project, check=True)
    (project / "first.py").write_text("x = 2\n" + DROPPED)
    with vscode.window(project, bare_path, {"git.path": shutil.which("git")}) as window:
        rows = window.page.locator(".markers-panel .monaco-list-row", has_text="returns a")
        window.open("first.py")
        window.see(".squiggly-warning")
        window.command("View: Close All Editors")
        window.command("torchwise: Check Workspace")
        window.see(".notification-list-item-message", "2 findings")
        window.command("View: Focus Problems")
        for index, name in enumerate(("first.py", "second.py")):
            rows.nth(index).click()
            window.see(f".tab.active[data-resource-name='{name}']")
        window.see(".squiggly-warning")
        assert rows.count() == 2
        window.open("first.py")
        window.page.locator(".editor-actions [aria-label^='Open Changes']").click()
        window.see(".monaco-diff-editor .squiggly-warning")
        (project / "third.py").write_text(DROPPED)
        window.see(".markers-panel .monaco-list-row", "third.py")
        assert rows.count() == 3


def test_squiggles_stay_while_a_line_is_typed(vscode, bare_path, tmp_path):
    loop = "import torch\nfor step in range(3):\n    x = torch.ones(2)\n    x.to('cuda')\n    print(x)\n    "
    with vscode.window(write_files(tmp_path / "project", {"a.py": loop}), bare_path) as window:
        window.open("a.py")
        window.see(".squiggly-warning")
        window.page.keyboard.press("Control+End")
        for key in "y = x.sum() + 1":
            window.page.keyboard.type(key)
            window.page.wait_for_timeout(150)
            assert window.page.locator(".squiggly-warning").count() == 1, key


def test_restricted_mode_works_and_never_runs_the_workspaces_interpreter(vscode, bare_path, tmp_path):
    project = tmp_path / "project"
    settings = json.dumps({"torchwise.interpreter": str(project / "bin/python3")})
    write_files(
        project, {"a.py": DROPPED, ".vscode/settings.json": settings, "bin/python3": f"#!/bin/sh\n: > {project}/ran\n"}
    )
    (project / "bin/python3").chmod(0o755)
    with vscode.window(project, f"{project / 'bin'}:{bare_path}", is_trusted=False) as window:
        window.open("a.py")
        window.see(".statusbar-item", "Restricted Mode")
        window.see(".squiggly-warning")
        window.screenshot("restricted")
    assert not (project / "ran").exists()


def test_one_clear_message_when_no_python_fits(vscode, tmp_path):
    with vscode.window(write_files(tmp_path / "project", {"a.py": DROPPED}), str(tmp_path)) as window:
        window.open("a.py")
        window.see(".notification-list-item-message", "needs Python 3.10")
        assert window.page.locator(".notification-list-item-message", has_text="torchwise").count() == 1
