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
