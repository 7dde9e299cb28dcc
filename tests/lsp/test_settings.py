import pytest

from tests.support.commands import findings
from tests.support.editor import Editor
from tests.support.projects import REPOSITORY
from tests.support.samples import DROPPED, EMPTIES, PAIR, notebook, write_files

BOTH = ["empty-cache-in-loop", "discarded-result"]


def test_nested_and_multiple_roots(tmp_path):
    files = {
        "one/pyproject.toml": '[tool.torchwise]\nignore = ["tensors"]',
        "one/inner/torchwise.toml": 'select = ["tensors"]',
    }
    write_files(tmp_path, {**files, "two/.keep": ""})
    with Editor(tmp_path / "one", tmp_path / "two") as editor:
        for folder, expected in (("one", BOTH[:1]), ("one/inner", BOTH[1:]), ("two", BOTH)):
            uri = editor.open(tmp_path / folder / "a.py", EMPTIES + DROPPED)
            assert [each["code"] for each in editor.diagnostics(uri)] == expected


def test_a_config_is_created_broken_and_deleted_live(editor, tmp_path):
    uri, config = editor.open(tmp_path / "a.py", EMPTIES + DROPPED), tmp_path / "torchwise.toml"
    editor.codes(uri, BOTH)
    for kind, text, expected in (
        (1, 'ignore = ["tensors"]', BOTH[:1]),
        (2, 'ignore = ["discarded-results"]', BOTH),
        (2, 'select = ["tensors"]', BOTH[1:]),
        (3, None, BOTH),
    ):
        config.write_text(text) if text else config.unlink()
        editor.notify("workspace/didChangeWatchedFiles", changes=[{"uri": config.as_uri(), "type": kind}])
        editor.codes(uri, expected)
    (complaint,) = [
        each["params"]["message"] for each in editor.notifications if each["method"] == "window/showMessage"
    ]
    assert "Did you mean `discarded-result`?" in complaint


def test_the_editors_settings_apply_live(tmp_path):
    with Editor(tmp_path, options={"ignore": ["performance"]}) as editor:
        uri = editor.open(tmp_path / "a.py", EMPTIES + DROPPED)
        assert editor.codes(uri, BOTH[1:])
        editor.notify("workspace/didChangeConfiguration", settings={"torchwise": {"ignore": ["tensors"]}})
        assert editor.codes(uri, BOTH[:1])


def test_the_server_reports_what_the_command_line_does(editor):
    path = REPOSITORY / "examples" / "train.py"
    shown = [
        (each["code"], each["range"]["start"]["line"] + 1, each["message"])
        for each in editor.diagnostics(editor.open(path))
    ]
    assert shown
    assert shown == [(each["rule"], each["location"]["row"], each["message"]) for each in findings(REPOSITORY, path)]


def test_check_workspace_reports_closed_files_with_progress(tmp_path):
    write_files(tmp_path, {**PAIR, "book.ipynb": notebook("", DROPPED)})
    with Editor(tmp_path) as editor:
        editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
        summary = editor.wait_for(lambda message: message.get("method") == "window/showMessage")
        assert summary["params"]["message"] == "torchwise: 2 findings in 3 files."
        assert editor.codes((tmp_path / "use.py").as_uri(), ["discarded-result"])
        assert editor.diagnostics((tmp_path / "book.ipynb").as_uri())[0]["message"].startswith("Cell 2, line 3")
        kinds = [each["params"]["value"]["kind"] for each in editor.notifications if each["method"] == "$/progress"]
        assert kinds == ["begin", "report", "report", "report", "end"]


def _complaints(editor):
    return [each["params"]["message"] for each in editor.notifications if each["method"] == "window/showMessage"]


def test_a_mistyped_name_in_the_editors_settings_costs_only_itself(tmp_path):
    options = {"ignore": ["discarded-reslut", "performance"], "select": ["nonsense"], "extendSelect": "ALL"}
    with Editor(tmp_path, options=options) as editor:
        assert editor.codes(editor.open(tmp_path / "a.py", EMPTIES + DROPPED), BOTH[1:])
        select, extend, ignore = _complaints(editor)
        assert "`nonsense`" in select and "must be a list" in extend
        assert "`discarded-reslut`. Did you mean `discarded-result`? (setting `torchwise.ignore`)" in ignore


@pytest.mark.parametrize(
    ("table", "culprit"),
    [('ignore = ["api", "tensor"]', "tensor"), ("fail_on = 1", "fail_on"), ("select = ]", "select = ]")],
)
def test_a_fault_in_the_settings_is_a_squiggle_in_their_file(editor, tmp_path, table, culprit):
    config = tmp_path / "pyproject.toml"
    uri, changes = config.as_uri(), [{"uri": config.as_uri(), "type": 2}]
    editor.texts[uri] = f'[project]\nname = "tensor"\n[tool.torchwise]\n{table}\n'
    config.write_text(editor.texts[uri])
    editor.notify("workspace/didChangeWatchedFiles", changes=changes)
    (fault,) = editor.diagnostics(uri)
    assert (editor.text_in(uri, fault["range"]), fault["range"]["start"]["line"]) == (culprit, 3)
    config.write_text("[tool.torchwise]\n")
    editor.notify("workspace/didChangeWatchedFiles", changes=changes)
    assert editor.diagnostics(uri, lambda found: not found) == []


def test_a_baseline_hides_its_findings_in_the_editor_and_is_followed(tmp_path):
    files = {"torchwise.toml": 'baseline = "known"', "a.py": EMPTIES + DROPPED, "closed.py": DROPPED}
    assert findings(write_files(tmp_path, files), "--update-baseline") == []
    with Editor(tmp_path) as editor:
        uri = editor.open(tmp_path / "a.py")
        assert editor.diagnostics(uri) == editor.actions(uri) == editor.actions(uri, only=["source.fixAll"]) == []
        editor.change(uri, len(files["a.py"]), len(files["a.py"]), "x.to('cuda')\nprint(x)\n")
        (second_copy,) = editor.diagnostics(uri)
        assert second_copy["range"]["start"]["line"] == 8
        editor.request("workspace/executeCommand", command="torchwise.runWorkspaceCheck")
        editor.wait_for(lambda message: message.get("method") == "window/showMessage")
        assert _complaints(editor) == ["torchwise: 1 finding in 2 files."]
        (tmp_path / "known").write_text("# torchwise baseline, format 1\n<<<<<<< ours\n")  # and nobody tells the server
        editor.codes(uri, [*BOTH, "discarded-result"])
        assert "Line 2 of the baseline is damaged" in _complaints(editor)[-1]
