"""The packaged extension in real VS Code, on a Python with no packages."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.editors.vscode import Installation, wait_until
from tests.support.commands import empty_environment
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, EMPTIES, EMPTIES_FIXED, install_package, notebook, write_files

# They share one build of the extension, so they run in one process.
pytestmark = pytest.mark.xdist_group("vscode")


#: conda-forge's build of Microsoft's Python extension.
PYTHON_EXTENSION = "vscode-python=2023.14.0"


@pytest.fixture(scope="module")
def install(need, tmp_path_factory):
    launcher, chromium, npm, out = need("code-server"), need("chromium"), need("npm"), tmp_path_factory.mktemp("vsix")
    if not (REPOSITORY / "node_modules").exists():
        subprocess.run([npm, "ci"], cwd=REPOSITORY, check=True)
    subprocess.run([sys.executable, REPOSITORY / "scripts/package_extension.py", "--out", out], check=True)
    (vsix,) = out.glob("*.vsix")
    return lambda *others: Installation(launcher, chromium, vsix, tmp_path_factory.mktemp("vscode"), others)


@pytest.fixture(scope="module")
def vscode(install):
    return install()


@pytest.fixture
def python_extension(need):
    prefix = REPOSITORY / ".tools/extensions"
    folder = prefix / "share/code-server/extensions"
    if not folder.exists():
        flags = ["--quiet", "--yes", "--no-deps", "--channel", "conda-forge", "--prefix", prefix]
        subprocess.run([need("micromamba"), "create", *flags, PYTHON_EXTENSION], check=True)
    return next(folder.glob("ms-python.*"))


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


def test_squiggles_stay_while_a_line_is_typed_and_an_unfit_python_is_passed_over(vscode, bare_path, tmp_path):
    unfit = write_files(tmp_path / "unfit", {"python3": f"#!/bin/sh\necho $4 >> {tmp_path}/asked\nexit 1\n"})
    (unfit / "python3").chmod(0o755)
    loop = "import torch\nfor step in range(3):\n    x = torch.ones(2)\n    x.to('cuda')\n    print(x)\n    "
    with vscode.window(write_files(tmp_path / "project", {"a.py": loop}), f"{unfit}:{bare_path}") as window:
        window.open("a.py")
        window.see(".squiggly-warning")
        window.page.keyboard.press("Control+End")
        for key in "y = x.sum() + 1":
            window.page.keyboard.type(key)
            window.page.wait_for_timeout(150)
            assert window.page.locator(".squiggly-warning").count() == 1, key
    assert (tmp_path / "asked").read_text() == "--probe\n"


def test_a_new_users_first_steps_beside_the_python_extension(install, python_extension, bare_path, tmp_path):
    chosen, site = empty_environment(tmp_path / "chosen")
    install_package(site, "pictures", "import torch\ndef load() -> torch.Tensor: ...\n")
    files = {
        "a.py": EMPTIES + DROPPED,
        "b.py": "import pictures\nimage = pictures.load()\nimage.to('cuda')\nprint(image)\n",
        "pyproject.toml": '[project]\nname = "a"\n\n[tool.torchwise]\n',
    }
    project = write_files(tmp_path / "project", files)
    settings = {
        "torchwise.ignore": ["performance", "missing-evil"],
        "python.defaultInterpreterPath": f"{bare_path}/python",
        "python.languageServer": "None",
        "python.experiments.enabled": False,
        "editor.wordBasedSuggestions": "off",
        "editor.autoClosingBrackets": "never",
        "editor.autoClosingQuotes": "never",
        "editor.autoIndent": "none",
    }
    with install(python_extension).window(project, bare_path, settings) as window:
        page = window.page
        window.open("a.py")
        window.see(".notification-list-item-message", "missing-evil")
        window.see(".squiggly-warning")
        assert page.locator(".squiggly-hint").count() == 0
        window.command("Notifications: Clear All Notifications")

        window.hover("x.|to(", "discarded-result")
        page.locator(".monaco-hover:visible a.code-link").click()
        preview = page.frame_locator("iframe.webview").frame_locator("#active-frame")
        preview.locator("h2", has_text="Why it matters").wait_for()
        window.screenshot("rule-page")
        window.command("View: Close All Editors")

        window.open("b.py")
        window.see(".view-line", "pictures")
        assert page.locator(".squiggly-warning").count() == 0
        window.command("Python: Select Interpreter")
        window.pick("Enter interpreter path")
        page.locator(".quick-input-box input[placeholder^='Enter path']").fill(str(chosen))
        page.keyboard.press("Enter")
        window.see(".squiggly-warning")
        window.screenshot("interpreter")

        window.open("pyproject.toml")
        window.click("[tool.|torchwise]")
        page.keyboard.press("Control+End")
        window.complete("extend-s", "extend-select")
        window.complete(' = [\n"api", "cat-in', "cat-in-loop")
        window.complete('"]\nseverity = { discarded-r', "discarded-result")
        window.complete(" = err", "error")
        page.keyboard.type(" }\nfail_on = 1\n")
        window.save_until(project / "pyproject.toml", lambda text: "fail_on" in text)
        window.see(".squiggly-error")
        window.screenshot("pyproject")
        written = 'extend-select = [\n"api", "cat-in-loop"]\nseverity = { discarded-result = "error" }\n'
        assert written in (project / "pyproject.toml").read_text()

        window.command("Notifications: Clear All Notifications")
        window.command("Preferences: Open User Settings")
        page.keyboard.type("@id:torchwise.ignore")
        page.locator(".setting-item-list", has_text="missing-evil").get_by_text("Add Item").click()
        page.locator(".setting-item-list select option", has_text="missing-no-grad").wait_for(state="attached")
        window.screenshot("setting")
        page.keyboard.press("Escape")
        window.command("View: Close All Editors")

        window.command("Welcome: Open Walkthrough")
        window.pick("Get Started with torchwise")
        page.locator(".getting-started-step .monaco-button", has_text="Open Example").click()
        window.see(".view-line", "class Classifier")
        window.see(".squiggly-warning")
        window.screenshot("walkthrough")


def test_shape_hints_and_a_mismatch(vscode, bare_path, tmp_path):
    project = write_files(
        tmp_path / "project", {"shapes.py": (REPOSITORY / "tests/editors/misfit_model.py").read_text()}
    )
    with vscode.window(project, bare_path) as window:
        window.open("shapes.py")
        window.see(".view-line", "(batch, 16, 6, 6)")
        window.see(".squiggly-error")
        window.command("View: Toggle Primary Side Bar Visibility")
        assert "takes 400 features, but gets 576" in window.hover("fc = nn.|Linear", "shape-mismatch")
        window.screenshot("shapes")
        assert "parameters" in window.hover("scores = |net(", "Module")
        window.screenshot("module-hover")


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
